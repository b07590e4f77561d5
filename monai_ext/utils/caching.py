"""A cache with a bound in bytes."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any


class BoundedCache:
    """Holds values up to `megabytes`; the one unused for longest goes first. A spawned worker's copy starts empty.

    The setting `cache_mb` promises a bound in bytes, and `functools.lru_cache` can only count entries.
    """

    def __init__(self, megabytes: float) -> None:
        self.megabytes = megabytes
        self.bytes = 0
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    def __reduce__(self) -> Any:
        return type(self), (self.megabytes,)

    def get(self, key: Hashable, load: Callable[[], tuple[Any, int]]) -> Any:
        """The value under `key`. If there is none, `load` gives it with its size in bytes."""
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key][0]
        entry = load()
        with self._lock:
            if self._entries.setdefault(key, entry) is entry:
                self.bytes += entry[1]
            while self.bytes > self.megabytes * 2**20:
                self.bytes -= self._entries.popitem(last=False)[1][1]
        return entry[0]

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self.bytes -= self._entries.pop(key, (None, 0))[1]
