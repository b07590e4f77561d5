"""The directions in which the axes of a network's input run.

An order is three letters that say where each axis runs to, as "RAS" or "LPS" do. A model that was trained on files as
they are stored has the order FILE, or UNKNOWN until a setting confirms that.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from nibabel import aff2axcodes

from monai_ext.errors import DataError, SettingError
from monai_ext.io.geometry import Grid
from monai_ext.io.planes import grid_of
from monai_ext.io.volumes import own_ending

FILE = "file"
UNKNOWN = "unknown"
_PAIRS = ("RL", "AP", "SI")
ORDERS = (*map("".join, itertools.product(*_PAIRS)), FILE, UNKNOWN)
_ANY_ORDER = {"".join(order) for own in itertools.product(*_PAIRS) for order in itertools.permutations(own)}
_WAY_ON = (
    "The model knows only the axis order of its training files, and does not say which that is. Give one of those "
    "files as --axis_order, or their order, as in --axis_order LPS."
)
_AS_STORED = " To predict each as it is stored, as nnU-Net does, give --axis_order file."


def order_of(path: Path) -> str:
    """That of a scan as it is stored."""
    return "".join(aff2axcodes(grid_of(path).affine))


def stated_order(given: Any) -> str:
    """The order that the setting `axis_order` gives: itself, or that of the scan at this path."""
    if given is None:
        return UNKNOWN
    if str(given).lower() == FILE:
        return FILE
    if str(given).upper() in _ANY_ORDER:
        return str(given).upper()
    path = Path(str(given)).expanduser()
    if not path.is_file() or own_ending(path) == ".dicom":
        raise SettingError(
            f"axis_order must be three letters such as LPS, one of its training files, or file; got {given}"
        )
    return order_of(path)


def in_usual_sequence(order: str) -> tuple[str, list[int]]:
    """The order with its left-right axis first and its upright one last, and the places that those had in it."""
    if order in (FILE, UNKNOWN):
        return order, [0, 1, 2]
    places = [next(place for place, letter in enumerate(order) if letter in pair) for pair in _PAIRS]
    return "".join(order[place] for place in places), places


def seen_as(grid: Grid, order: str) -> Grid:
    """The grid in a space in which `to_ras` gives one of the `ORDERS`."""
    if order in (FILE, UNKNOWN):
        return replace(grid, affine=np.diag([*grid.spacing, 1]))
    signs = [1 if letter in "RAS" else -1 for letter in order]
    return replace(grid, affine=np.diag([*signs, 1]) @ grid.affine)


def shared_order(paths: Iterable[Path], advice: str = _AS_STORED) -> str:
    """The one order in which some scans are stored, for a model whose own is not known.

    Raises:
        DataError: if they differ in it, or one is a DICOM series, which has none until it is converted. The
            message on differing ones ends with the `advice`.
    """
    examples: dict[str, Path] = {}
    for path in paths:
        if own_ending(path) == ".dicom":
            raise DataError(f"{path} is a DICOM series. {_WAY_ON}")
        with contextlib.suppress(DataError):  # reported when the scan is read
            examples.setdefault(order_of(path), path)
    if len(examples) > 1:
        (one, first), (other, second), *_ = examples.items()
        raise DataError(f"{first} is stored as {one}, and {second} as {other}. {_WAY_ON}{advice}")
    return next(iter(examples), UNKNOWN)
