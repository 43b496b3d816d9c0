"""Results that are kept for reuse, within a budget of memory."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")

_BYTES_OF_A_KEY = 2000


class Memo(Generic[T]):
    """Drops what was used longest ago. Its largest result, such as logits, comes on top."""

    def __init__(self, most_bytes: int) -> None:
        self._kept: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._most_bytes, self._bytes, self._largest = most_bytes, 0, 0

    def get(self, key: Hashable) -> T | None:
        if (found := self._kept.get(key)) is None:
            return None
        self._kept.move_to_end(key)
        return found[0]

    def keep(self, key: Hashable, result: T, size: int) -> None:
        """For a key that is not there yet."""
        size += _BYTES_OF_A_KEY
        self._kept[key] = result, size
        self._bytes, self._largest = self._bytes + size, max(self._largest, size)
        while self._bytes > self._most_bytes + self._largest:
            self._bytes -= self._kept.popitem(last=False)[1][1]

    def clear(self) -> None:
        self._kept.clear()
        self._bytes = 0
