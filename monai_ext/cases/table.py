"""The table of cases."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple


class Case(NamedTuple):
    """One scan: a file per channel, or one file with all channels, and its labels if it has any.

    Where those are named `structures` and not a label map, that holds the value for each name. If it
    `keeps_overlaps`, those values are bits, and a voxel gets the sum of its structures'.
    """

    name: str
    images: tuple[Path, ...]
    label: Path | None = None
    structures: tuple[tuple[str, int], ...] = ()
    keeps_overlaps: bool = False
