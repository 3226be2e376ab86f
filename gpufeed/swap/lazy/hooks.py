"""Stand in for a library's functions while a dataset's code runs, on the thread that runs it and on no other."""

from __future__ import annotations

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gpufeed.base.process import process


class _ThisThread(threading.local):
    #: What each stand-in is given. With None, the library's own function runs.
    run: Any = None


this_thread = _ThisThread()


@dataclass(frozen=True, eq=False)
class Hook:
    """A descriptor that gives `original` to other threads."""

    owner: type | types.ModuleType
    name: str
    original: Any
    stand_in: Any

    @classmethod
    def of(cls, owner: Any, name: str, intercept: Callable[..., Any]) -> Hook:
        """`intercept` gets the thread's run, the original function, and the arguments of the call."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def stand_in(*given: Any, **named: Any) -> Any:
            run = this_thread.run  # the user's code may have kept this function
            return original(*given, **named) if run is None else intercept(run, original, *given, **named)

        return cls(owner, name, original, stand_in)

    def __get__(self, instance: Any, kind: type | None = None) -> Any:
        return (self.original if this_thread.run is None else self.stand_in).__get__(instance, kind)


class _ModuleHook(Hook):
    """It lies on the module's class, and leaves the module's own names as they are."""

    def __get__(self, module: Any, kind: type | None = None) -> Any:
        now = vars(self.owner)[self.name]
        return now if this_thread.run is None or now is not self.original else self.stand_in

    def __set__(self, module: Any, value: Any) -> None:
        vars(module)[self.name] = value


class Hooks:
    """A set of hooks that any number of threads can use at once."""

    def __init__(self, hooks: Sequence[Hook]) -> None:
        self._changes: list[tuple[Any, str, Any]] = [
            (hook.owner, hook.name, hook) for hook in hooks if isinstance(hook.owner, type)
        ]
        for module in {hook.owner for hook in hooks if not isinstance(hook.owner, type)}:
            members = {hook.name: _ModuleHook(**vars(hook)) for hook in hooks if hook.owner is module}
            self._changes.append((module, "__class__", type("module", (type(module),), members)))
        self._undo: list[tuple[Any, str, Any]] = []
        self.users = 0

    def __enter__(self) -> None:
        with process.setting_up:
            self.users += 1
            for owner, name, value in self._changes if self.users == 1 else ():
                if type(value) is Hook and getattr(owner, name) is not value.original:
                    continue  # the user has patched it since
                before = type(owner) if name == "__class__" else vars(owner).get(name)
                self._undo.append((owner, name, before))
                setattr(owner, name, value)

    def __exit__(self, *error: object) -> None:
        with process.setting_up:
            self.users -= 1
            while self._undo and not self.users:
                owner, name, before = self._undo.pop()
                delattr(owner, name) if before is None else setattr(owner, name, before)


@contextlib.contextmanager
def running(run: Any) -> Iterator[None]:
    """With None, the libraries behave as they always do."""
    before, this_thread.run = this_thread.run, run
    try:
        yield
    finally:
        this_thread.run = before
