"""Wrap a library's functions while a dataset's code runs, on the thread that runs it and on no other."""

from __future__ import annotations

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gpufeed.base.process import process

_ABSENT = object()


class _ThisThread(threading.local):
    """Holds the recording of each thread."""

    #: The Recording that each intercept is given. With None, the library's own function runs.
    recording: Any = None


this_thread = _ThisThread()


@contextlib.contextmanager
def recording_in(recording: Any) -> Iterator[None]:
    """Let this thread's calls go to `recording`. With None, the libraries behave as they always do."""
    before, this_thread.recording = this_thread.recording, recording
    try:
        yield
    finally:
        this_thread.recording = before


class Hook:
    """Wraps one function of a class, a module or a dict, so that a thread which records calls `intercept` instead.

    `intercept` gets the thread's recording, the original function, and the arguments of the call.
    """

    def __init__(self, owner: Any, name: Any, intercept: Callable[..., Any]) -> None:
        self.owner, self.name = owner, name
        self.original = original = owner[name] if isinstance(owner, dict) else getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*given: Any, **named: Any) -> Any:
            if (recording := this_thread.recording) is None or not given:
                return original(*given, **named)
            return intercept(recording, original, *given, **named)

        vars(wrapper).update(vars(intercept))
        self.wrapper = wrapper

    def __get__(self, instance: Any, kind: type | None = None) -> Any:
        """On a class, give the wrapper to a thread that records, and the original to any other."""
        return (self.original if this_thread.recording is None else self.wrapper).__get__(instance, kind)


class _OnModule:
    """A hook that lies on a module's class, and so leaves the module's own names as they are."""

    def __init__(self, hook: Hook) -> None:
        self._hook = hook

    def __get__(self, module: Any, kind: type | None = None) -> Any:
        hook = self._hook
        now = vars(hook.owner).get(hook.name, hook.original)  # a module may give its names only on demand
        return now if this_thread.recording is None or now is not hook.original else hook.wrapper

    def __set__(self, module: Any, value: Any) -> None:
        hook = self._hook
        vars(module)[hook.name] = hook.original if value is hook.wrapper else value


class Hooks:
    """A context in which some hooks, and some new `members` of classes, are in place. Threads can share it."""

    def __init__(self, hooks: Sequence[Hook], members: Sequence[tuple[type, str, Any]] = ()) -> None:
        self._hooks = [hook for hook in hooks if not isinstance(hook.owner, types.ModuleType)]
        self._members, self.users = members, 0
        #: Each module that has hooks, with its own class and with the one that holds them.
        self._modules = []
        for module in {hook.owner for hook in hooks if isinstance(hook.owner, types.ModuleType)}:
            own = {hook.name: _OnModule(hook) for hook in hooks if hook.owner is module}
            self._modules.append((module, type(module), type("module", (type(module),), own)))

    def __enter__(self) -> None:
        with process.setting_up:
            self.users += 1
            if self.users > 1:
                return
            for hook in self._hooks:
                _exchange(hook, (hook.original,), hook.wrapper if isinstance(hook.owner, dict) else hook)
            for module, _, hooked in self._modules:
                module.__class__ = hooked
            for kind, name, member in self._members:
                setattr(kind, name, member)

    def __exit__(self, *error: object) -> None:
        with process.setting_up:
            self.users -= 1
            if self.users:
                return
            for hook in self._hooks:
                _exchange(hook, (hook, hook.wrapper), hook.original)
            for module, own, _ in self._modules:
                module.__class__ = own
            for kind, name, _ in self._members:
                delattr(kind, name)


def _exchange(hook: Hook, expected: tuple[Any, ...], new: Any) -> None:
    """Put `new` in the hook's place, unless the user's code has put something of its own there."""
    if isinstance(hook.owner, dict):
        if hook.owner.get(hook.name, _ABSENT) in expected:
            hook.owner[hook.name] = new
    elif vars(hook.owner).get(hook.name, _ABSENT) in expected:
        setattr(hook.owner, hook.name, new)
