"""One numbering over the items of several parts."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable


class Offsets:
    """Numbers the items of parts of the given `sizes`, one part after the other.

    Attributes:
        starts: the number of each part's first item.
        total: the count of all items.
    """

    def __init__(self, sizes: Iterable[int]) -> None:
        *self.starts, self.total = itertools.accumulate(sizes, initial=0)

    def locate(self, index: int) -> tuple[int, int]:
        """The part that holds an item, and the item's number within it. `index` counts as in a list."""
        index = range(self.total)[index]
        part = bisect.bisect_right(self.starts, index) - 1
        return part, index - self.starts[part]
