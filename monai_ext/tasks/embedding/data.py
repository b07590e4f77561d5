"""The identities that a run trains on, and the pairs that it is scored on."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext import settings
from monai_ext.data.bcolz import is_bcolz
from monai_ext.data.class_folders import as_paths, open_identities
from monai_ext.data.identities import IdentityPictures
from monai_ext.data.layouts import Problem
from monai_ext.data.pair_lists import draw_pairs
from monai_ext.data.pairs import VerificationPairs
from monai_ext.data.splits import choose_split, seeded_split
from monai_ext.errors import DataError, SettingError, some
from monai_ext.files import PathLike
from monai_ext.metrics.verification import FOLDS, PairSet
from monai_ext.paths import locate
from monai_ext.tasks.embedding.plan import Plan
from monai_ext.tasks.inputs import first_folder
from monai_ext.tasks.run import Run
from monai_ext.tasks.selection import VALIDATION_FOLDERS, announce_split, tolerate

KNOWN_SETS = ("lfw", "cfp_fp", "agedb_30", "calfw", "cplfw")
_DRAWN_PAIRS = 6000

logger = logging.getLogger(__name__)


def find_pair_sets(roots: list[Path], pairs: Any) -> dict[str, Path]:
    """The sets that the `pairs` setting names; if it is unset, the `KNOWN_SETS` that lie in the data set's folders."""
    folders = [root if root.is_dir() else root.parent for root in roots]

    def find(name: str) -> Path | None:
        places = [locate(folder, name + ending) for ending in (".bin", "", ".txt", "/pairs.txt") for folder in folders]
        return next((path for path in places if path.is_file() or is_bcolz(path)), None)

    if pairs is None:
        return {name: path for name in KNOWN_SETS if (path := find(name))}
    listed = pairs.values() if isinstance(pairs, Mapping) else pairs if isinstance(pairs, list | tuple) else [pairs]
    paths = [
        path.absolute()
        if (path := Path(str(entry)).expanduser()).is_file() or is_bcolz(path)
        else find(str(entry)) or path
        for entry in listed
    ]
    sets = dict(
        zip(
            map(str, pairs)
            if isinstance(pairs, Mapping)
            else (p.parent.name if p.name == "pairs.txt" else p.stem for p in paths),
            paths,
            strict=True,
        )
    )
    if len(sets) < len(paths):
        raise SettingError(f"Two of the pairs have one name. Name them, as in {json.dumps({'a': str(paths[0])})}.")
    if missing := [str(path) for path in paths if not path.exists()]:
        raise DataError(f"pairs names {missing[0]}, which does not exist. Check the path.")
    return sets


class Identities:
    """Opens the training pictures and the sets of pairs. Without any set, it holds out identities and pairs those.

    Args:
        run: the bundle's run.
        dataset_dir: class folders, a pack or a folder with one; or a list of any of these.
        pairs: a path, a name in `dataset_dir`, a list of these, or name -> path.
        picture_root: for pair lists.
        class_depth: the `depth` of `ClassFolders`.
        split_file: names of identities under `train` and `val`: those of their folders, or a pack's class numbers.
        fold: which split of several.
        options: `channel_order` and `allow_truncated`, as in `SignedPictures`. The first is for `dataset_dir` alone.

    Attributes:
        pictures: the data set, as uint8; None where only sets of pairs are scored.
        train: the numbers of its training pictures.
        classes: for each of its classes, the class that the network learns.
        scored: for each picture to embed, its source and its number there.
        sets: the pairs among those.
    """

    def __init__(
        self,
        run: Run,
        dataset_dir: Any,
        pairs: Any = None,
        picture_root: PathLike | None = None,
        class_depth: int | None = None,
        split_file: PathLike | None = None,
        fold: int | None = None,
        **options: Any,
    ) -> None:
        self.run, self.saved_plan, training = run, run.saved_plan(Plan), run.mode == "train"
        pairs, split_file, fold = map(settings.literal, (pairs, split_file, fold))
        roots = (
            as_paths("dataset_dir", dataset_dir) if training or pairs is None or settings.literal(dataset_dir) else []
        )
        if pairs and (split_file is not None or fold is not None):
            raise SettingError("Give pairs, or split_file or fold, but not both.")
        found = find_pair_sets(roots, pairs) if split_file is None and fold is None else {}
        self.scored: list[tuple[Any, int]] = []
        self.sets: dict[str, PairSet] = {}
        self.held_out: list[str] = []
        for name, path in found.items():
            source = VerificationPairs(path, picture_root, allow_truncated=options.get("allow_truncated", False))
            self._add(
                name,
                source,
                [p if isinstance(p := source.source(i), Path) else i for i in range(len(source))],
                source.same,
            )
        self.train: Any = range(0)
        where = ", ".join(found)
        apart = {p.parent for source, i in self.scored if isinstance(p := source.source(i), Path)}
        apart |= {*run.written_folders(), *(locate(root, name) for root in roots for name in KNOWN_SETS)}
        own = [first_folder(root, VALIDATION_FOLDERS) for root in roots if first_folder(root, ["train"])]
        inner = [first_folder(root, ["train"]) or root for root in roots]
        uses_own = any(own) and not found and split_file is None and fold is None
        if uses_own:
            others = open_identities([folder for folder in own if folder], class_depth, normalize=False, **options)
            where = self._pair_up(others, np.arange(len(others)), roots[0]) + ", the data set's own"
        if training or not (found or uses_own):
            self.pictures = open_identities(inner, class_depth, list(apart), normalize=False, **options)
            self.train, self.classes = range(len(self.pictures)), np.arange(self.pictures.num_classes)
            where = where or self._hold_out(roots[0], split_file, fold)
        if training and uses_own:
            ours, theirs = ({*map(side.class_name, range(side.num_classes))} for side in (self.pictures, others))
            if both := sorted(ours & theirs):
                logger.warning("Identities on both sides flatter the scores, and these names are: %s.", some(both))
        trained = f"; {self.classes.max() + 1} identities to train on" if training else ""
        announce_split(
            run, roots[0] if roots else Path(), len(self.train), len(self.scored), where + trained, "pictures"
        )
        if training and self.classes.max() < 1:
            raise DataError(f"{roots[0]} leaves one identity to train on. Add more, or check class_depth.")

    def _add(self, name: str, source: Any, keys: list[Any], same: np.ndarray, numbers: Any = None) -> None:
        """Add a set, in which pictures with equal keys are embedded once."""
        if len(same) < FOLDS:
            raise DataError(f"The set {name} has {len(same)} pairs, and its {FOLDS} folds need one each. Add pictures.")
        places: dict[Any, int] = {}
        for place, key in enumerate(keys):
            if places.setdefault(key, len(self.scored)) == len(self.scored):
                self.scored.append((source, place if numbers is None else numbers[place]))
        self.sets[name] = PairSet(np.array([places[key] for key in keys]).reshape(-1, 2), same)

    def _hold_out(self, root: Path, split_file: PathLike | None, fold: int | None) -> str:
        pictures, labels = self.pictures, self.pictures.labels
        present, firsts = np.unique(labels, return_index=True)
        marks = [pictures.name(int(first)) for first in firsts]
        known = set(self.saved_plan.validation_cases) if self.saved_plan and self.run.mode != "train" else None
        if known is not None and split_file is None and fold is None:
            recalled = [place for place, mark in enumerate(marks) if mark in known]
            sides = [[], recalled or list(range(len(present)))]
            source = "the identities that were held out" if recalled else "all identities"
        else:
            # A seeded split goes by place, and not by name, so that a pack and its folders are split alike.
            names = [pictures.class_name(int(label)) if split_file else str(n) for n, label in enumerate(present)]
            if split_file:
                split = choose_split(root, names, split_file, fold, self.run.seed)
            else:
                split = seeded_split(names, fold or 0, self.run.seed)
            tolerate(root, [Problem(None, text) for text in split.problems], False)
            sides, source = (
                [[n for n, name in enumerate(names) if name in side] for side in map(set, split[:2])],
                split.source,
            )
        train, held = (present[side] for side in sides)
        self.held_out = [marks[place] for place in sides[1]]
        self.train, members = (np.flatnonzero(np.isin(labels, side)) for side in (train, held))
        self.classes = np.full(pictures.num_classes, -1)
        self.classes[train] = np.arange(len(train))
        is_own = self.saved_plan and any(part.fingerprint() in self.saved_plan.data_digest for part in pictures.parts)
        if is_own and known is not None and not known.issuperset(self.held_out):
            logger.warning("The model was trained on identities that are scored, so the scores flatter it.")
        return f"{self._pair_up(pictures, members, root)}, {source}"

    def _pair_up(self, pictures: IdentityPictures, members: np.ndarray, root: Path) -> str:
        labels = pictures.labels[members]
        count = len(np.unique(labels))
        try:
            drawn, same = draw_pairs(labels, _DRAWN_PAIRS, 0)
        except DataError as error:
            raise DataError(f"{root} has {count} identities to validate on. {error}") from error
        numbers = members[drawn.ravel()].tolist()
        self._add("held_out", pictures, numbers, same, numbers)
        return f"{len(same)} pairs of {count} identities"
