"""Results that are kept for reuse, within a budget of memory."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")

_BYTES_OF_A_KEY = 2000


class Memo(Generic[T]):
    """Drops what was used longest ago. The newest result stays, however large it is."""

    def __init__(self, most_bytes: int) -> None:
        self._kept: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._room = most_bytes

    def get(self, key: Hashable) -> T | None:
        if (found := self._kept.get(key)) is None:
            return None
        self._kept.move_to_end(key)
        return found[0]

    def keep(self, key: Hashable, result: T, size: int) -> None:
        """For a key that is not there yet."""
        self._kept[key] = result, size + _BYTES_OF_A_KEY
        self._room -= size + _BYTES_OF_A_KEY
        while self._room < 0 and len(self._kept) > 1:
            self._room += self._kept.popitem(last=False)[1][1]
