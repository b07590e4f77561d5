"""The rows of a detection data set that a run trains on and scores."""

from __future__ import annotations

import dataclasses
import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from monai_ext.cases.copies import Fingerprint, fingerprint_of
from monai_ext.cases.finishing import finish
from monai_ext.cases.history import pixel_digest
from monai_ext.cases.layouts.masked import image_folders, mvtec_splits, unread_masks
from monai_ext.cases.manifests import is_list, missing_files, read_list
from monai_ext.cases.problems import Problem
from monai_ext.cases.selection import Selection, announce_split
from monai_ext.cases.splits import Split, given_split, seeded_split
from monai_ext.cases.table import TEST, TRAIN, VALIDATION, Case, Table
from monai_ext.datasets.parquet.split_files import split_indices, split_name
from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.shared_work import map_shared
from monai_ext.tasks.detection.plan import Plan
from monai_ext.tasks.detection.rows import (
    Rows,
    no_data_set,
    open_split,
    refuse_configurations,
    short,
    split_places,
    table_settings,
)
from monai_ext.tasks.detection.stages import Stage
from monai_ext.utils import settings
from monai_ext.utils.files import PathLike
from monai_ext.utils.logs import job_logger
from monai_ext.utils.paths import existing_path
from monai_ext.workflow.run import Run

_LOUPES_SHARE = 0.1

logger = logging.getLogger(__name__)


def _without_earlier_rows(stored: Split, given: Split | None) -> Split:
    """A run's own split, from a plan whose `train_cases` also list what its `init_weights` were trained on."""
    held_out = set(stored.validation)
    own = set(given.train) if given and set(given.validation) == held_out else set(stored.train) - held_out
    return stored._replace(train=[name for name in stored.train if name in own])


class LabeledImages:
    """Opens the data set of a `run`, and picks the rows of its stage.

    Attributes:
        train: numbers among `rows`; `validation` likewise.
        seen: the `short` keys of all rows whose masks the model has been trained on.
        empty_masks: the setting, or else the model's own.
        groups_copies: whether a seeded split keeps copies together, which later stages must do alike.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.stage = stage = Stage(run)
        self.saved_plan = run.saved_plan(Plan)
        self.earlier: Plan | None = self.saved_plan or run.source_plan
        self.groups_copies = self.earlier is None or self.earlier.groups_copies
        self.root = existing_path("dataset_dir", run.settings["dataset_dir"])
        split_file, fold, held_out, split = map(run.settings.get, ("split_file", "fold", "held_out", "split"))
        if split_file == "test" and run.mode != "train":
            split = TEST
            split_file = None
        split = split and split_name(str(split))
        options = table_settings(run)
        self._open(split, options)
        table = self._table(is_split_anew=split_file is not None or fold is not None)
        plan = self.saved_plan
        if run.mode == "train" and plan is not None and plan.own_cases:
            plan = dataclasses.replace(plan, train_cases=plan.own_cases)
        is_unsplit = split is split_file is fold is held_out is None and stage.name == "joint"
        if run.mode != "train" and plan is not None and is_unsplit and self._has_unseen_rows(plan):
            plan = dataclasses.replace(
                plan, train_cases=[*plan.train_cases, *plan.validation_cases], validation_cases=[]
            )
        selection = Selection(run, table, plan, self._fingerprint, self._digest, self._keys, short)
        if split:
            chosen = selection.split(
                "all" if split == TRAIN else None, given=Split([], table.names, f"the split {split}")
            )
        elif (stage.name != "joint" or held_out is not None) and "all" not in (split_file, fold):
            chosen = self._staged(selection, split_file, fold, held_out, run.settings["held_out_seed"])
        else:
            chosen = selection.split(
                split_file, fold, self._last_split(selection) if split_file is fold is None else None
            )
            if run.mode == "train" and plan is not None and not plan.own_cases and fold != "all":
                chosen = _without_earlier_rows(chosen, given_split(table, split_file, fold))
        chosen = selection.accept(chosen, unit="")
        self.train = self._rows_of(chosen.train)
        self.validation = self._rows_of(chosen.validation)
        announce_split(run, self.root, len(self.train), len(self.validation), chosen.source, "rows")
        self.empty_masks = self._rule_for_empty_masks()
        if not settings.literal(options.get("label_column")):
            self._judge_empty_masks()
        self._check()

    def _open(self, split: str | None, options: Mapping[str, Any]) -> None:
        """Set the `rows` that the run may use and, for a new run, the test images that must be kept from it."""
        root = self.root
        places = split_places(root)
        if not places:
            raise no_data_set(root)
        if split and split not in places:
            raise SettingError(f"split is {split}, but {root} has {', '.join(places)}.")
        wanted = [split] if split else [name for name in (TRAIN, VALIDATION) if name in places] or list(places)[:1]
        self._is_mvtec = bool(mvtec_splits(root)) and any(own and not image_folders(own) for own in places.values())
        if self._is_mvtec and not split:
            wanted = list(places)
        is_new = self.run.mode == "train" and not self.run.resumed
        if is_new and None in places.values() and not self.run.settings["merge_configurations"]:
            refuse_configurations(root, wanted)
        self.rows = Rows({name: open_split(root, name, places[name], options) for name in wanted})
        sources = dict(self.rows.splits)
        if is_new and TEST in places and TEST not in wanted:
            sources[TEST] = open_split(root, TEST, places[TEST], {**options, "mask_column": None, "label_column": None})
        self._with_tests = self.rows if len(sources) == len(wanted) else Rows(sources)

    def _table(self, is_split_anew: bool) -> Table:
        """A case for each name in each split. Its name begins with the split's where it may occur in several."""
        rows = self._with_tests
        numbers = defaultdict[str, list[int]](list)
        for row, key in enumerate(rows.keys):
            numbers[key].append(row)
        counts = Counter(key.split(":", 1)[1] for key in set(self.rows.keys))
        table = read_list(self.root) if is_list(self.root) else Table(self.root)
        table.cases = []
        table.folders_are_classes = True
        self._keys: dict[str, str] = {}
        self._numbers: dict[str, list[int]] = {}
        for key, own in numbers.items():
            side, name = key.split(":", 1)
            source, index = rows.locate(own[0])
            case = source.case(index)
            if counts[name] > 1 or side not in self.rows.splits:
                name = f"{side}/{name}"
            is_held_out = side == TEST or (side == VALIDATION and TRAIN in self.rows.splits)
            fault = case.fault or (missing_files([*case.images, case.label], self.root) if table.is_listed else "")
            table.cases.append(case._replace(name=name, split=side if is_held_out else "", fault=fault))
            self._keys[name] = key
            self._numbers[name] = own
        if self._is_mvtec and self.run.mode == "train":
            text = (
                "MVTec's train/ has no defects to learn from, so it is pooled with test/ and split anew. The scores "
                "cannot be compared with published ones of methods that see good images only."
            )
            table.notes.append(Problem(None, text))
        finish(table)
        if self._is_mvtec or is_split_anew:
            kept = () if self._is_mvtec else (TEST,)
            table.cases = [case if case.split in kept else case._replace(split="") for case in table.cases]
        table.doubts += self._doubts()
        return table

    def _doubts(self) -> list[Problem]:
        """What would turn positives into negatives, or the reverse, without a word."""
        places = split_places(self.root)
        texts = []
        if None not in places.values() and self.run.settings.get("label_column"):
            texts.append(f"label_column is for Parquet tables, and {self.root} has none. Leave it out.")
        if not self.stage.adapts:
            folders = {side: folder for side, folder in places.items() if folder and image_folders(folder)}
            texts += unread_masks(
                [folders[side] for side in self.rows.splits if side in folders], list(folders.values())
            )
        return [Problem(None, text) for text in texts]

    def _rows_of(self, names: Sequence[str]) -> list[int]:
        return sorted(row for name in names for row in self._numbers[name])

    def _fingerprint(self, case: Case) -> Fingerprint:
        rows = self._with_tests
        prints = []
        for row in self._numbers[case.name]:
            image = rows.image(row) if self.stage.adapts else rows.pair(row)[0]  # which checks the mask
            prints.append(fingerprint_of(image.numpy()))
        return prints[0]._replace(digests=[digest for own in prints for digest in own.digests])

    def _digest(self, case: Case) -> str:
        return pixel_digest(self._with_tests.image(self._numbers[case.name][-1]))

    def _has_unseen_rows(self, plan: Plan) -> bool:
        """Whether this is another data set than the model's, of one split, with rows that are new to it."""
        if len(self.rows.splits) > 1 or plan.data_digest == self.rows.digest():
            return False
        return not {*plan.train_cases, *plan.validation_cases}.issuperset(map(short, self.rows.keys))

    def _last_split(self, selection: Selection) -> Split | None:
        """What an evaluation scores of another data set than the model's, if that has several splits."""
        plan = self.saved_plan
        if self.run.mode == "train" or len(self.rows.splits) < 2:
            return None
        if plan and plan.data_digest == self.rows.digest() and 2 * len(selection.new) <= len(self._keys):
            return None
        last = list(self.rows.splits)[-1]
        return Split([], [name for name, key in self._keys.items() if key.startswith(f"{last}:")], f"the split {last}")

    def _staged(
        self, selection: Selection, split_file: PathLike | None, fold: int | None, size: float | None, seed: int
    ) -> Split:
        """Hold out a part of the validation side. Every stage starts from the same two sides."""
        stage = self.stage
        if (
            self.run.mode == "train"
            and self.saved_plan
            and self.saved_plan.own_cases
            and (stored := selection.stored())
        ):
            return stored
        relations = selection.read() if self.groups_copies else selection.relations
        base = given_split(selection.table, split_file, fold)
        base = base or seeded_split(
            selection.table, fold, self.run.seed, relations.groups() if self.groups_copies else {}
        )
        whole = base.validation
        if not whole:
            return base
        places = split_indices(len(whole), _LOUPES_SHARE if size is None else size, seed)
        kept, held = ([whole[place] for place in sorted(side)] for side in places)
        related = relations.with_relatives(held) if self.groups_copies else set()
        staged = base._replace(
            train=[name for name in kept if name not in related] if stage.trains_on_validation else base.train,
            validation=whole if stage.name == "test" else held,
            source=f"{base.source}; {len(held)} of its {len(whole)} validation rows are held out",
        )
        if not staged.train and self.run.mode == "train":
            raise SettingError(f"held_out leaves stage {stage.name} no rows. Lower it, or set train_on_trainset.")
        chosen = selection.split(given=staged)
        if self.run.mode == "train":
            chosen = chosen._replace(train=staged.train)  # a plan also lists what earlier stages trained on
        if stage.name == "test" and (learned := selection.learned.intersection(chosen.validation)):
            logger.info("%d validation rows are not scored, since an earlier stage trained on them.", len(learned))
            chosen = chosen._replace(validation=[name for name in chosen.validation if name not in learned])
        return chosen

    def _supervised(self) -> list[int]:
        return self.train if self.run.mode == "train" and not self.stage.adapts else []

    def _rule_for_empty_masks(self) -> str:
        if (given := self.run.settings.get("empty_masks")) is not None:
            return settings.choice("empty_masks", given, ("negative", "positive"))
        before = self.saved_plan if self.stage.name == "joint" else self.earlier
        return "negative" if before is None else before.empty_masks

    def _judge_empty_masks(self) -> None:
        """Make their images negatives, or say that the model's own rule keeps them positives."""
        rows = self.rows
        is_negative = self.empty_masks == "negative"
        if self.run.settings["empty_masks"] and not is_negative:
            return  # the setting asks for Loupe's rule
        masked = [row for row in sorted({*self._supervised(), *self.validation}) if rows.has_mask[row]]
        found = map_shared(rows.has_empty_mask, masked, self.run.world, "Reading masks")
        empty = [row for row, is_empty in zip(masked, found, strict=True) if is_empty]
        if not empty:
            return
        finding = f"{len(empty)} of the {len(masked)} masks mark nothing: {abbreviate(list(map(rows.name, empty)))}."
        if is_negative:
            rows.labels[empty] = 0
            logger.info("%s Their images are negatives. For Loupe's rule, set --empty_masks positive.", finding)
        else:
            job_logger.warning(
                "%s Their images stay positives, as in this model's training. An evaluation or a new run can take "
                "--empty_masks negative.",
                finding,
            )

    def _check(self) -> None:
        rows = self.rows
        supervised = self._supervised()
        if unlabeled := [rows.name(row) for row in (*supervised, *self.validation) if rows.labels[row] < 0]:
            raise DataError(f"{self.root} has no label for {abbreviate(unlabeled)}. Use inference for such rows.")
        if supervised and not rows.labels[supervised].any():
            raise DataError(f"No training row of {self.root} has a marked mask or a positive label. Check the masks.")
        if len(set((rows.labels[self.validation] > 0).tolist())) < 2:
            job_logger.warning("The validation rows are all of one kind, so they have no AUC.")
        before = self.earlier.train_cases if self.earlier else []
        self.seen = list(dict.fromkeys(before + [short(rows.keys[row]) for row in supervised]))
