"""Budgets for the device's memory, and who holds what is kept there."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from gpufeed.base import devices

#: Guards all accounts and the caches' bookkeeping. It is re-entrant because a finalizer can run under it.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]


class Budget:
    """The bytes that resident and cached data may take."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0

    @property
    def left(self) -> int:
        return max(self.limit - self.used, 0)

    def charge(self, size: int, holder: object) -> None:
        """Count `size` bytes for as long as `holder` lives."""
        self._add(size)
        weakref.finalize(holder, self._add, -size).atexit = False

    def _add(self, size: int) -> None:
        with lock:
            self.used += size


_shared_budgets: dict[torch.device, Budget] = {}


def shared_budget(device: torch.device) -> Budget:
    """A quarter of what was free when the first loader asked."""
    if device not in _shared_budgets:
        _shared_budgets[device] = Budget(devices.free_bytes(device) // 4)
    return _shared_budgets[device]


class Holding:
    """Something on the device that several loaders can share."""

    def __init__(self) -> None:
        self.users: weakref.WeakSet[Holdings] = weakref.WeakSet()


H = TypeVar("H", bound=Holding)

_everything: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
#: By the id of the object whose data it is. Frameworks build loaders anew, and the data must not be read again.
_kept: dict[int, dict[Hashable, Holding]] = {}


class Holdings:
    """One loader's claim on what is on the device."""

    def __init__(self, limit: int | None) -> None:
        self._own_budget = None if limit is None else Budget(limit)
        self._held: dict[Hashable, Any] = {}

    def budget(self, device: torch.device) -> Budget:
        return self._own_budget or shared_budget(device)

    @property
    def limit(self) -> int | None:
        return self._own_budget and self._own_budget.limit  # type: ignore[return-value]

    def find(self, key: Hashable) -> Any:
        return _everything.get(key)

    def get(self, key: Hashable, make: Callable[[], H], owner: object = None) -> H:
        """The holding with this key, made if there is none. With an `owner`, it lives as long as that does."""
        holding = _everything.get(key)
        if holding is None:
            holding = _everything[key] = make()
        holding.users.add(self)
        self._held[key] = holding
        if owner is not None and id(owner) not in _kept:
            try:
                weakref.finalize(owner, _forget, id(owner)).atexit = False
            except TypeError:  # a plain list, say
                return holding
            _kept[id(owner)] = {}
        if owner is not None:
            _kept[id(owner)][key] = holding
        return holding

    def keep_only(self, keys: set[Hashable]) -> None:
        """Give up all other claims, and free what no other loader claims."""
        for key in self._held.keys() - keys:
            holding = self._held.pop(key)
            holding.users.discard(self)
            if not holding.users:
                _everything.pop(key, None)
                for kept in list(_kept.values()):
                    kept.pop(key, None)


def _forget(owner_id: int) -> None:
    for key in _kept.pop(owner_id, {}):
        _everything.pop(key, None)  # a key may hold the id, which the next object can get
