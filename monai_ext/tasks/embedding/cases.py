"""The identities that a run trains on, and the pairs that it is scored on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.cases.copies import Fingerprint, fingerprint_of
from monai_ext.cases.history import pixel_digest
from monai_ext.cases.selection import Selection, announce_split
from monai_ext.cases.splits import Split, holding_out
from monai_ext.cases.table import TRAIN, VALIDATION, Case
from monai_ext.datasets.identity.class_folders import as_paths
from monai_ext.datasets.identity.identities import JoinedIdentities
from monai_ext.datasets.identity.pairs import VerificationPairs
from monai_ext.datasets.identity.recordio import RecordIOImages
from monai_ext.datasets.identity.table import identity_table, open_sides
from monai_ext.errors import DataError, SettingError
from monai_ext.io.depth import FULL_WHITE, LOWEST_WHITE
from monai_ext.tasks.embedding.pair_sets import KNOWN_SETS, ScoredPairs, find_pair_sets
from monai_ext.tasks.embedding.plan import Plan
from monai_ext.utils.files import PathLike
from monai_ext.utils.paths import locate
from monai_ext.workflow.run import Run

_READ_IMAGES = 100_000  # in the search for copies; of a larger data set, the first few of each identity


def reader_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments with which a reader of identities gives uint8 images, by a run's settings."""
    return {"normalize": False, **{name: settings[name] for name in ("channel_order", "allow_truncated")}}


class Identities:
    """Opens a `run`'s training images and sets of pairs. Without any set, it holds out identities and pairs those.

    Attributes:
        images: the data set, as uint8; missing where only sets of pairs are scored.
        train: the numbers of its training images.
        classes: for each of its classes, the class that the network learns.
        held_out: for each identity that is set aside, the name of its first image; `trained` likewise.
        scored: the pairs; `sets` are theirs.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.saved_plan = run.saved_plan(Plan)
        is_training = run.mode == "train"
        given = run.settings
        dataset_dir, pairs, split_file, fold = map(given.get, ("dataset_dir", "pairs", "split_file", "fold"))
        needs_data = is_training or pairs is None or dataset_dir
        roots = as_paths("dataset_dir", dataset_dir) if needs_data else [Path()]
        is_split = split_file is not None or fold is not None
        if pairs and is_split:
            raise SettingError("Give pairs, or split_file or fold, but not both.")
        self.scored = ScoredPairs()
        self.sets = self.scored.sets
        self.train: Any = range(0)
        self.trained: list[str] = []
        self.held_out: list[str] = []
        for name, path in ({} if is_split else find_pair_sets(roots if needs_data else [], pairs)).items():
            self.scored.add_listed(
                name, VerificationPairs(path, given["picture_root"], allow_truncated=given["allow_truncated"])
            )
        where = ", ".join(self.sets)
        if is_training or not self.sets:
            apart = [*self.scored.folders, *run.written_folders(), *(locate(r, n) for r in roots for n in KNOWN_SETS)]
            options = reader_options(given)
            sources = open_sides(roots, given["class_depth"], apart, self._reads_names(roots), **options)
            if is_split:
                sources.pop(VALIDATION, None)
            self.images = sources.get(TRAIN) or next(iter(sources.values()))
            if self.sets and any(isinstance(part, RecordIOImages) for part in self.images.parts):
                self.train = range(len(self.images))  # which spares reading millions of headers
                self.classes = np.arange(self.images.num_classes)
            else:
                where = self._select(roots[0], sources, split_file, fold) or where
        if is_training:
            where += f"; {self.classes.max() + 1} identities to train on"
        announce_split(run, roots[0], len(self.train), len(self.scored.images), where, "images")
        if is_training and self.classes.max() < 1:
            raise DataError(f"{roots[0]} leaves one identity to train on. Add more, or check class_depth.")

    def _reads_names(self, roots: Sequence[Path]) -> bool:
        """Whether folders' names give sides and identities. A model's own data is read as its plan says."""
        plan = self.saved_plan
        if plan is None or plan.reads_folder_names:
            return True
        folders = [folder for root in roots for folder in (root, locate(root, "train"))]
        is_own = any((folder / mark).exists() for folder in folders for mark in plan.validation_cases[:1])
        return self.run.mode != "train" and not is_own

    def _source(self, case: Case, white_level: int) -> JoinedIdentities:
        """The images of a case's side, at a white that does not depend on the other images."""
        side, _ = self._table.places[case.name]
        return self._table.sources[side].with_white_level(white_level)

    def _fingerprint(self, case: Case) -> Fingerprint:
        members = self._table.members[case.name]
        if sum(map(len, self._table.sources.values())) > _READ_IMAGES:
            members = members[: max(1, _READ_IMAGES // len(self._table.cases))]
        images = self._source(case, LOWEST_WHITE)
        prints = [fingerprint_of(images[member]["image"].numpy()) for member in members.tolist()]
        return prints[0]._replace(digests=[digest for own in prints for digest in own.digests])

    def _digest(self, case: Case) -> str:
        return pixel_digest(self._source(case, FULL_WHITE)[int(self._table.members[case.name][0])]["image"])

    def _select(
        self, root: Path, sources: dict[str, JoinedIdentities], split_file: PathLike | None, fold: int | None
    ) -> str:
        """Choose the identities that train and, unless there are sets of pairs, draw and describe some."""
        self._table = table = identity_table(root, sources)
        selection = Selection(self.run, table, self.saved_plan, self._fingerprint, self._digest, table.marks)
        given = None
        if self.sets:
            given = Split([case.name for case in table.cases if not case.split], [], "sets of pairs")
        elif table.validation:
            given = holding_out(table.usable, table.validation, "the data set's own")
        split = selection.accept(selection.split(split_file, fold, given), unit="")
        self.trained = [table.marks[name] for name in split.train]
        self.held_out = [table.marks[name] for name in split.validation]
        self.classes = np.full(self.images.num_classes, -1)
        self.classes[[table.places[name][1] for name in split.train]] = np.arange(len(split.train))
        self.train = np.flatnonzero(self.classes[self.images.labels] >= 0)
        if self.sets or not split.validation:
            return "" if self.sets else split.source
        sides = list(dict.fromkeys(table.places[name][0] for name in split.validation))
        starts = dict(zip(sides, np.cumsum([0, *(len(sources[side]) for side in sides)]), strict=False))
        members = np.concatenate([table.members[name] + starts[table.places[name][0]] for name in split.validation])
        images = sources[sides[0]]
        if len(sides) > 1:
            images = JoinedIdentities([sources[side] for side in sides], **reader_options(self.run.settings))
        return f"{self.scored.add_drawn(images, np.sort(members), root)}, {split.source}"
