"""The sets of pairs that a run is scored on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.datasets.identity.bcolz import is_bcolz
from monai_ext.datasets.identity.identities import IdentityImages
from monai_ext.datasets.identity.pair_lists import draw_pairs
from monai_ext.datasets.identity.pairs import VerificationPairs
from monai_ext.errors import DataError, SettingError
from monai_ext.metrics.verification import FOLDS, PairSet
from monai_ext.utils.paths import locate

KNOWN_SETS = ("lfw", "cfp_fp", "agedb_30", "calfw", "cplfw")
_DRAWN_PAIRS = 6000


def find_pair_sets(roots: Sequence[Path], pairs: Any) -> dict[str, Path]:
    """The sets that the `pairs` setting names; if it is unset, the `KNOWN_SETS` that lie in the data set's folders."""
    folders = [root if root.is_dir() else root.parent for root in roots]

    def find(name: str, *first: Path) -> Path | None:
        places = [locate(folder, name + ending) for ending in (".bin", "", ".txt", "/pairs.txt") for folder in folders]
        return next((path.absolute() for path in (*first, *places) if path.is_file() or is_bcolz(path)), None)

    if pairs is None:
        return {name: path for name in KNOWN_SETS if (path := find(name))}
    listed = pairs if isinstance(pairs, list | tuple) else [pairs]
    sets: dict[str, Path] = {}
    for name, entry in pairs.items() if isinstance(pairs, Mapping) else [(None, entry) for entry in listed]:
        if (path := find(str(entry), Path(str(entry)).expanduser())) is None:
            raise DataError(f"pairs names {entry}, which does not exist or holds no pairs. Check the path.")
        name = str(name or (path.parent.name if path.name == "pairs.txt" else path.stem))
        if sets.setdefault(name, path) != path:
            raise SettingError(f"Two sets of pairs are called {name}. Name them, as in \"{{'a': PATH, 'b': PATH}}\".")
    return sets


class ScoredPairs:
    """Sets of pairs over one list of images, in which each file stands once.

    Attributes:
        images: for each, its source and its number there.
        sets: by name.
        folders: those that pair lists point into.
    """

    def __init__(self) -> None:
        self.images: list[tuple[Any, int]] = []
        self.sets: dict[str, PairSet] = {}
        self.folders: set[Path] = set()

    def _add(self, name: str, source: Any, numbers: Sequence[int], same: np.ndarray) -> None:
        if len(same) < FOLDS:
            raise DataError(f"The set {name} has {len(same)} pairs, and its {FOLDS} folds need one each. Add images.")
        places = {number: len(self.images) + place for place, number in enumerate(dict.fromkeys(numbers))}
        self.images += [(source, number) for number in places]
        self.sets[name] = PairSet(np.array([places[number] for number in numbers]).reshape(-1, 2), same)

    def add_listed(self, name: str, pairs: VerificationPairs) -> None:
        firsts: dict[Path, int] = {}
        sources = enumerate(map(pairs.source, range(len(pairs))))
        self._add(name, pairs, [firsts.setdefault(s, n) if isinstance(s, Path) else n for n, s in sources], pairs.same)
        self.folders |= {path.parent for path in firsts}

    def add_drawn(self, images: IdentityImages, members: np.ndarray, root: Path) -> str:
        """Draw the set `held_out` from these images, alike for every seed of the run, and describe it."""
        labels = images.labels[members]
        count = len(np.unique(labels))
        try:
            drawn, same = draw_pairs(labels, _DRAWN_PAIRS, 0)
        except DataError as error:
            raise DataError(f"{root} has {count} identities to validate on. {error}") from error
        self._add("held_out", images, members[drawn.ravel()].tolist(), same)
        return f"{len(same)} pairs of {count} identities"
