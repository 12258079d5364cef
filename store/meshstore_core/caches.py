"""A cache that is bounded in bytes."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class BoundedCache(Generic[Key, Value]):
    """Drops the least recently used values once their sizes add up to more than `limit`.

    The newest value stays however large it is, or a very large model would be planned anew at
    every step.
    """

    def __init__(self, limit: int) -> None:
        self.nbytes = 0
        self._limit = limit
        self._items: OrderedDict[Key, tuple[Key, Value, int]] = OrderedDict()

    def get(self, key: Key) -> Value | None:
        if (found := self._items.get(key)) is None:
            return None
        self._items.move_to_end(found[0])  # by the very same key, which needs no comparing
        return found[1]

    def add(self, key: Key, value: Value, nbytes: int) -> Value:
        """Returns the value that is now cached: an earlier one, if there was one."""
        if (found := self._items.get(key)) is not None:
            return found[1]
        self._items[key] = key, value, nbytes
        self.nbytes += nbytes
        while self.nbytes > self._limit and len(self._items) > 1:
            self.nbytes -= self._items.popitem(last=False)[1][2]
        return value
