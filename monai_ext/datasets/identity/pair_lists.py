"""Pairs of images as text: reading lists, and drawing them."""

from __future__ import annotations

import contextlib
import csv
import os
from pathlib import Path

import numpy as np

from monai_ext.errors import DataError, abbreviate
from monai_ext.io.raster import is_raster
from monai_ext.seeding import derive_seed
from monai_ext.utils.files import read_text
from monai_ext.utils.paths import locate

_SAME = ("1", "1.0", "true", "same")
_DIFFERENT = ("0", "0.0", "-1", "false", "different")
_FORMS = "`path, path, 1 or 0`, or LFW's `name i j` and `name i name j`, with tabs, commas or spaces between"
_SEPARATORS = "\t;, "  # the later ones are the likelier to be part of a name
_TRIES = 20  # draws for each pair that is wanted, before a small set counts as used up


def _lfw_image(name: str, number: str) -> str:
    if not number.isdecimal() or len(number) > 8:
        raise ValueError(number)
    return f"{name}/{name}_{int(number):04d}.jpg"


def _pair(fields: list[str]) -> tuple[str, str, bool]:
    """Two images, and whether they show one identity. Raises `ValueError` if the fields are no pair."""
    if len(fields) == 4:
        return _lfw_image(*fields[:2]), _lfw_image(*fields[2:]), False
    first, second, last = fields
    if is_raster(first) and is_raster(second) and last.lower() in _SAME + _DIFFERENT:
        return first, second, last.lower() in _SAME
    return _lfw_image(first, second), _lfw_image(first, last), True


def _parse(line: str) -> tuple[str, str, bool] | None:
    """The pair in a line, by the first separator that gives one."""
    for separator in _SEPARATORS:
        with contextlib.suppress(csv.Error, ValueError):
            fields = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            return _pair([field.strip() for field in fields if field.strip()])
    with contextlib.suppress(ValueError):
        return _pair(line.split())  # tabs and spaces mixed
    return None


def read_pair_list(path: Path, picture_root: Path | None) -> tuple[list[Path], np.ndarray]:
    """The images, two for each pair, and the pairs' flags. A first line that names no image is a heading."""
    lines = [(number, line) for number, line in enumerate(read_text(path).splitlines(), 1) if line.strip(" \t,;")]
    pairs = []
    for number, line in lines:
        if pair := _parse(line):
            pairs.append(pair)
        elif number != lines[0][0] or "." in line:
            raise DataError(f"{path}, line {number} is no pair: {line[:80]!r}. Write {_FORMS}.")
    if not pairs:
        raise DataError(f"{path} lists no pairs. Write lines of {_FORMS}.")
    roots = [picture_root] if picture_root else [path.parent / name for name in ("", path.stem, "lfw", "images")]
    names = [name.replace("\0", "") for pair in pairs for name in pair[:2]]
    root = next((root for root in roots if any(os.path.isfile(locate(root, name)) for name in names[:8])), roots[0])
    found = {name: locate(root, name) for name in dict.fromkeys(names)}
    if missing := [name for name, file in found.items() if not os.path.isfile(file)]:
        # Dropping their pairs would shift the boundary of every later fold.
        raise DataError(
            f"{path} names images that {root} lacks: {abbreviate(missing)}. Restore them, or set picture_root."
        )
    return [found[name] for name in names], np.array([pair[2] for pair in pairs], bool)


def draw_pairs(labels: np.ndarray, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Up to `count` distinct pairs, as image numbers (pairs, 2) and flags. The kinds alternate, so folds are even."""
    order = np.argsort(labels, kind="stable")
    _, starts, sizes = np.unique(labels[order], return_index=True, return_counts=True)
    several = np.flatnonzero(sizes > 1)
    if len(sizes) < 2 or not len(several):
        raise DataError("Pairs need at least two identities, and one that has two images. Add more.")
    rng = np.random.RandomState(divmod(derive_seed(seed, "pairs"), 2**32))
    draws = _TRIES * count

    def two_of(choices: np.ndarray) -> np.ndarray:
        first = rng.randint(choices)
        return np.stack([first, (first + 1 + rng.randint(choices - 1)) % choices], axis=1)

    one = rng.choice(several, draws)
    two = two_of(np.full(draws, len(sizes)))
    kinds = []
    for places in (starts[one, None] + two_of(sizes[one]), starts[two] + rng.randint(sizes[two])):
        new = np.sort(np.unique(places.min(axis=1) * len(labels) + places.max(axis=1), return_index=True)[1])
        kinds.append(order[places[new]])
    half = min(max(1, count // 2), *map(len, kinds))
    return np.stack([kind[:half] for kind in kinds], axis=1).reshape(-1, 2), np.arange(2 * half) % 2 == 0
