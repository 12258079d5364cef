"""A cache that is bounded in bytes."""

import os
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, Generic, TypeVar
from weakref import WeakSet

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class BoundedCache(Generic[Key, Value]):
    """Drops the least recently used values once their sizes add up to more than `limit`.

    The newest value stays however large it is, or a very large model would be planned anew at
    every step. Any thread may use it.
    """

    def __init__(self, limit: int) -> None:
        self.nbytes = 0
        self._limit = limit
        self._items: OrderedDict[Key, tuple[Key, Value, int]] = OrderedDict()
        self._lock = threading.Lock()
        _caches.add(self)

    def get(self, key: Key) -> Value | None:
        with self._lock:
            if (cached := self._items.get(key)) is None:
                return None
            # The stored key is found by identity, which saves comparing a large key again.
            self._items.move_to_end(cached[0])
            return cached[1]

    def put(self, key: Key, value: Value, nbytes: int) -> Value:
        with self._lock:
            if (earlier := self._items.pop(key, None)) is not None:
                self.nbytes -= earlier[2]
            self._items[key] = key, value, nbytes
            self.nbytes += nbytes
            while self.nbytes > self._limit and len(self._items) > 1:
                self.nbytes -= self._items.popitem(last=False)[1][2]
        return value


def _after_fork() -> None:
    for cache in _caches:
        cache._lock = threading.Lock()  # another thread may have held it


_caches: WeakSet[BoundedCache[Any, Any]] = WeakSet()
os.register_at_fork(after_in_child=_after_fork)
