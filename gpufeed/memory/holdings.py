"""Budgets for the device's memory, and the sharing of uploads and caches between loaders."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from gpufeed.base import devices
from gpufeed.base.process import process


class Budget:
    """Counts the bytes that resident and cached data take, against a limit."""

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
        with process.accounts:
            self.used += size


def shared_budget(device: torch.device) -> Budget:
    """The budget of all loaders that have none of their own: a quarter of what was free when the first asked."""
    if device not in process.budgets:
        process.budgets[device] = Budget(devices.free_bytes(device) // 4)
    return process.budgets[device]


class Holding:
    """Base of what is kept on the device and can be shared by several loaders, such as an upload or a cache."""

    def __init__(self) -> None:
        self.users: weakref.WeakSet[Holdings] = weakref.WeakSet()


H = TypeVar("H", bound=Holding)


class Holdings:
    """The uploads and caches that one loader uses, and its budget for them."""

    def __init__(self, limit: int | None) -> None:
        self._own_budget = None if limit is None else Budget(limit)
        self._held: dict[Hashable, Any] = {}

    def budget(self, device: torch.device) -> Budget:
        return self._own_budget or shared_budget(device)

    @property
    def limit(self) -> int | None:
        return None if self._own_budget is None else self._own_budget.limit

    def find(self, key: Hashable) -> Any:
        """The holding with this key, whichever loader has made it, or None."""
        return process.holdings.get(key)

    def get(self, key: Hashable, make: Callable[[], H], owner: object = None) -> H:
        """The holding with this key, made if there is none. With an `owner`, it lives as long as that does.

        Frameworks build loaders anew, and the data must not be read again.
        """
        holding = process.holdings.get(key)
        if holding is None:
            holding = process.holdings[key] = make()
        holding.users.add(self)
        self._held[key] = holding
        if owner is not None and id(owner) not in process.lasting:
            try:
                weakref.finalize(owner, _forget, id(owner)).atexit = False
            except TypeError:  # a plain list, say
                return holding
            process.lasting[id(owner)] = {}
        if owner is not None:
            process.lasting[id(owner)][key] = holding
        return holding

    def keep_only(self, keys: set[Hashable]) -> None:
        """Give up all other claims, and free what no other loader claims."""
        for key in self._held.keys() - keys:
            holding = self._held.pop(key)
            holding.users.discard(self)
            if not holding.users:
                process.holdings.pop(key, None)
                for kept in list(process.lasting.values()):
                    kept.pop(key, None)


def _forget(owner_id: int) -> None:
    """Drop the holdings of an owner that has been garbage-collected."""
    for key in process.lasting.pop(owner_id, {}):
        process.holdings.pop(key, None)  # a key may hold the id, which the next object can get
