"""The identities that a run trains on, and the pairs that it is scored on."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.cases.folders import VALIDATION_FOLDERS, first_folder
from monai_ext.cases.problems import Problem
from monai_ext.cases.splits import Split
from monai_ext.datasets.identity.class_folders import as_paths, open_identities
from monai_ext.datasets.identity.pairs import VerificationPairs
from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.tasks.embedding.pair_sets import KNOWN_SETS, ScoredPairs, find_pair_sets
from monai_ext.tasks.embedding.plan import Plan
from monai_ext.utils import settings
from monai_ext.utils.files import PathLike
from monai_ext.utils.logs import job_logger
from monai_ext.utils.paths import locate
from monai_ext.workflow.run import Run, from_settings
from monai_ext.workflow.selection import announce_split, check_problems, namesakes, pixel_digest, split_for


class Identities:
    """Opens the training images and the sets of pairs. Without any set, it holds out identities and pairs those.

    Args:
        run: the bundle's run.
        dataset_dir: class folders, a pack or a folder with one; or a list of any of these.
        pairs: a path, a name in `dataset_dir`, a list of these, or name -> path.
        picture_root: for pair lists.
        class_depth: the `depth` of `ClassFolders`.
        split_file: names of identities under `train` and `val`: those of their folders, or a pack's class numbers.
        fold: which split of several.
        channel_order, allow_truncated: as in `ClassFolders`. The first is for `dataset_dir` alone.

    Attributes:
        images: the data set, as uint8; missing where only sets of pairs are scored.
        train: the numbers of its training images.
        classes: for each of its classes, the class that the network learns.
        held_out: for each identity that is set aside, the name of its first image.
        scored: the pairs; `sets` are theirs.
    """

    @from_settings
    def __init__(
        self,
        run: Run,
        dataset_dir: Any,
        pairs: Any = None,
        picture_root: PathLike | None = None,
        class_depth: int | None = None,
        split_file: PathLike | None = None,
        fold: int | None = None,
        *,
        channel_order: str = "rgb",
        allow_truncated: bool = False,
    ) -> None:
        options: dict[str, Any] = {"channel_order": channel_order, "allow_truncated": allow_truncated}
        self.run, self.saved_plan, training = run, run.saved_plan(Plan), run.mode == "train"
        pairs, split_file, fold = map(settings.literal, (pairs, split_file, fold))
        needs_data = training or pairs is None or settings.literal(dataset_dir)
        roots = as_paths("dataset_dir", dataset_dir) if needs_data else []
        is_split = split_file is not None or fold is not None
        if pairs and is_split:
            raise SettingError("Give pairs, or split_file or fold, but not both.")
        self.scored, self.held_out = ScoredPairs(), list[str]()
        self.sets = self.scored.sets
        self.train: Any = range(0)
        for name, path in ({} if is_split else find_pair_sets(roots, pairs)).items():
            self.scored.add_listed(name, VerificationPairs(path, picture_root, allow_truncated=allow_truncated))
        where, own_classes = ", ".join(self.sets), set[str]()
        divided = {root: folder for root in roots if (folder := first_folder(root, ["train"]))}
        own = [folder for root in divided if (folder := first_folder(root, VALIDATION_FOLDERS))]
        if own and not self.sets and not is_split:
            others = open_identities(own, class_depth, normalize=False, **options)
            where = self.scored.add_drawn(others, np.arange(len(others)), roots[0]) + ", the data set's own"
            own_classes = set(map(others.class_name, range(others.num_classes)))
        if training or not self.sets:
            apart = [*self.scored.folders, *run.written_folders(), *(locate(r, n) for r in roots for n in KNOWN_SETS)]
            inner = [divided.get(root, root) for root in roots]
            self.images = open_identities(inner, class_depth, apart, normalize=False, **options)
            self.train, self.classes = range(len(self.images)), np.arange(self.images.num_classes)
            where = where or self._hold_out(roots[0], split_file, fold)
            if own_classes and (both := own_classes & set(map(self.images.class_name, self.classes.tolist()))):
                job_logger.warning(
                    "Identities on both sides make the scores optimistic, and these names are: %s.",
                    abbreviate(sorted(both)),
                )
        where += f"; {self.classes.max() + 1} identities to train on" if training else ""
        announce_split(run, (roots or [Path()])[0], len(self.train), len(self.scored.images), where, "images")
        if training and self.classes.max() < 1:
            raise DataError(f"{roots[0]} leaves one identity to train on. Add more, or check class_depth.")

    def _hold_out(self, root: Path, split_file: PathLike | None, fold: int | None) -> str:
        images, labels = self.images, self.images.labels
        present, firsts = np.unique(labels, return_index=True)
        marks = [images.name(int(first)) for first in firsts]
        evaluated = None if self.run.mode == "train" else self.saved_plan
        numbers = dict(zip(marks, firsts.tolist(), strict=True))
        new = namesakes(self.run, evaluated, marks, lambda mark: pixel_digest(images[numbers[mark]]["image"]))
        known = set(evaluated.validation_cases if evaluated else ()) - new
        # Without a file the split goes by place, and not by name, so that a pack and its folders are split alike.
        names = [images.class_name(int(label)) if split_file else str(n) for n, label in enumerate(present)]
        if evaluated and split_file is None and fold is None:
            recalled = [name for name, mark in zip(names, marks, strict=True) if mark in known]
            split = Split([], recalled or names, "those that were held out" if recalled else "all there are")
        else:
            split = split_for(self.run, root, names, split_file or "seeded", fold)
        check_problems(root, [Problem(None, text) for text in split.problems], False)
        trained, held = (np.isin(names, side) for side in split[:2])
        self.held_out = [mark for mark, is_held in zip(marks, held, strict=True) if is_held]
        self.train, members = (np.flatnonzero(np.isin(labels, present[side])) for side in (trained, held))
        self.classes = np.full(images.num_classes, -1)
        self.classes[present[trained]] = np.arange(trained.sum())
        is_own = evaluated and not new and any(part.fingerprint() in evaluated.data_digest for part in images.parts)
        if is_own and not known.issuperset(self.held_out):
            job_logger.warning("The model was trained on identities that are scored, so the scores are optimistic.")
        return f"{self.scored.add_drawn(images, members, root)}, {split.source}"
