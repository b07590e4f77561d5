"""Pairs of images as text: reading lists, and drawing them."""

from __future__ import annotations

import csv
import functools
import os
import re
from pathlib import Path

import numpy as np

from monai_ext.errors import DataError, abbreviate
from monai_ext.io.raster import is_raster
from monai_ext.seeding import derive_seed
from monai_ext.utils.files import read_text
from monai_ext.utils.paths import locate

_FLAGS = dict.fromkeys(("1", "1.0", "true", "same"), True) | dict.fromkeys(
    ("0", "0.0", "-1", "false", "different"), False
)
_FORMS = "`path, path, 1 or 0`, or LFW's `name i j` and `name i name j`, with tabs, commas or spaces between"
_SEPARATORS = "\t;, "  # the later ones are the likelier to be part of a name
_WORD = re.compile(f'[^{_SEPARATORS}"]+')
_TRIES = 20  # draws for each pair that is wanted, before a small set counts as used up


def _pair(fields: list[str]) -> tuple[str, str, bool] | None:
    if len(fields) == 3 and is_raster(fields[0]) and is_raster(fields[1]) and fields[2].lower() in _FLAGS:
        return fields[0], fields[1], _FLAGS[fields[2].lower()]
    sides = [fields[:2], [fields[0] if len(fields) == 3 else fields[-2], fields[-1]]] if len(fields) in (3, 4) else []
    if not sides or not all(number.isdecimal() and len(number) < 9 for _, number in sides):
        return None
    first, second = (f"{name}/{name}_{int(number):04d}.jpg" for name, number in sides)
    return first, second, len(fields) == 3


@functools.lru_cache
def _separator(outline: str) -> str:
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    return sniffer.sniff(outline, _SEPARATORS).delimiter


def _parse(line: str) -> tuple[str, str, bool] | None:
    """The sniffer sees only the line's outline: it is slow, and would take an apostrophe in a name for a quote."""
    try:
        fields = next(csv.reader([line], delimiter=_separator(_WORD.sub("x", line)), skipinitialspace=True))
    except csv.Error:
        return None
    return _pair([field.strip() for field in fields if field.strip()]) or _pair(line.split())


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
