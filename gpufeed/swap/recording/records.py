"""An image that has been recorded: how our backends would make it, and how the user's own libraries would."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from PIL import Image

from gpufeed.swap.recording.hooks import recording_in
from gpufeed.swap.recording.steps import Pixels

if TYPE_CHECKING:
    from gpufeed.swap.recording.findings import Notes
    from gpufeed.swap.recording.kept import OpenerCache

#: Making a value recurses once for each call that led to it.
_MOST_CALLS = 100
#: As `least_pixels`, it lets nothing be recorded.
NOTHING = 2**62


class Recording:
    """The records of one batch, and what decides whether an image gets one."""

    def __init__(self, least_pixels: int, kept: OpenerCache | None, notes: Notes | None = None) -> None:
        """Images with fewer than `least_pixels` are left to their libraries."""
        self.least_pixels, self.kept, self.notes = least_pixels, kept, notes
        #: Whether the code has opened a file of a kind that a cache keeps, and whether the cache has it now.
        self.opens = self.has_kept = False
        #: Whether a Compose of albumentations is running, all of whose steps can be given a recorded array.
        self.in_compose = False
        #: The user's threads may use a value too.
        self.lock = threading.RLock()
        self.records: list[weakref.ref[Record]] = []

    def held(self) -> Iterator[tuple[Record, Any]]:
        """The records for which the user's code still holds an object, each with that object."""
        for reference in self.records:
            if (record := reference()) is not None and (holder := record.holder()) is not None:
                yield record, holder

    def note(self, reason: str) -> None:
        """Say why a call runs as it is, if anybody listens."""
        if self.notes is not None and self.least_pixels != NOTHING:
            self.notes.add(reason)


class Record:
    """The recorded result of one call on an image.

    `replay` makes that call on the value of the `parent`, or on None if there is none.

    Attributes:
        pixels: What our backends would do. None where they cannot.
        form: The class of the real value: Pillow's Image, NumPy's array, or a kind of tensor.
        shares: Whether that value may lie in the parent's memory.
        handle: Refers to the object that stands for it in the user's code.
        mark: A word by which the module that made it knows it again.
    """

    __slots__ = (
        *("__weakref__", "_calls", "_children", "_value", "form", "handle", "mark", "parent", "pixels"),
        *("recording", "replay", "shares"),
    )

    def __init__(
        self,
        recording: Recording,
        pixels: Pixels | None,
        form: type,
        replay: Callable[[Any], Any],
        parent: Record | None = None,
        shares: bool = False,
    ) -> None:
        self.recording, self.pixels, self.form = recording, pixels, form
        self.replay, self.parent, self.shares = replay, parent, shares
        self.handle: weakref.ref[Any] | None = None
        self.mark = ""
        self._calls: int = 0 if parent is None else parent._calls + 1
        self._children: list[weakref.ref[Record]] = []
        self._value: Any = None
        recording.records.append(weakref.ref(self))

    @property
    def is_made(self) -> bool:
        return self._value is not None

    @property
    def stays_ours(self) -> bool:
        """Whether the user's code can never write to its value. A grey image from an array lies in that array."""
        return self.form is Image.Image and not self.shares

    @property
    def may_go_on(self) -> bool:
        """Whether a call on it can be recorded."""
        unchanged = self._value is None or self.stays_ours
        return unchanged and self.pixels is not None and self._calls < _MOST_CALLS

    def holder(self) -> Any:
        return None if self.handle is None else self.handle()

    def then(self, pixels: Pixels | None, form: type, replay: Callable[[Any], Any], shares: bool = False) -> Record:
        """The record of a call on this one."""
        with self.recording.lock:
            child = Record(self.recording, pixels, form, replay, self, shares)
            self._children.append(weakref.ref(child))
            if self.is_made and not self.stays_ours:  # by another thread, just now
                child.value()
        return child

    def value(self) -> Any:
        """The real value, which the libraries' own code makes when it is first asked for.

        If it `stays_ours`, give the user's code a copy of it.
        """
        if self._value is None:
            with self.recording.lock, recording_in(None):
                if self.recording.notes is not None and self.pixels is not None:
                    self.recording.notes.looked_at(self.pixels)
                self._make()
        return self._value

    def _make(self) -> None:
        """Replay the calls that lead to this record.

        The user's code may write to an array or a tensor from now on, so the records that come from one are made with
        it.
        """
        if self._value is None and self.parent is not None:
            self.parent._make()
        if self._value is None:
            self._value = self.replay(None if self.parent is None else self.parent._value)
            for child in () if self.stays_ours else self._living_children():
                child._make()

    def _living_children(self) -> list[Record]:
        return [child for reference in self._children if (child := reference()) is not None]

    @property
    def is_alone_in_memory(self) -> bool:
        """Whether a write to it would show in nothing else that the user's code holds."""
        owner = self
        while owner.shares and owner.parent is not None:
            owner = owner.parent
        for record in (sharing := [owner]):
            sharing += [child for child in record._living_children() if child.shares]
            if record is not self and record.holder() is not None:
                return False
        return True
