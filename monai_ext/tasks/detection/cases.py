"""The rows of a detection data set that a run trains on and scores."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from monai_ext.cases.problems import Problem
from monai_ext.cases.splits import choose_split
from monai_ext.datasets.masks import MaskedImages, MaskFolders, image_folders, read_mask
from monai_ext.datasets.mvtec import MVTecImages, mvtec_splits
from monai_ext.datasets.parquet.split_files import SPLIT_WORDS, configurations, find_splits, split_indices, split_name
from monai_ext.datasets.parquet.tables import ParquetImages
from monai_ext.datasets.work import map_shared
from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.io.raster import file_bytes, read_raster
from monai_ext.tasks.detection.plan import Plan
from monai_ext.tasks.detection.stages import Stage
from monai_ext.utils import settings
from monai_ext.utils.files import PathLike
from monai_ext.utils.indexing import Offsets
from monai_ext.utils.logs import job_logger
from monai_ext.utils.paths import existing_path, visible
from monai_ext.workflow.run import Run, from_settings
from monai_ext.workflow.selection import announce_split, check_problems, namesakes, pixel_digest, split_for

_LOUPES_SHARE = 0.1
_COMPARED_ROWS = 500  # of those with a namesake in another split

logger = logging.getLogger(__name__)


def short(key: str) -> str:
    """A key as plans hold it, which leaves room for ten million."""
    return hashlib.blake2b(key.encode(errors="replace"), digest_size=6).hexdigest()


def split_places(root: Path) -> dict[str, Path | None]:
    """The splits that a data set has, each with its folder, or None if it is parquet."""
    if image_folders(root):
        return {"train": root}
    folders = [entry for entry in visible(root) if image_folders(entry)] if root.is_dir() else []
    named = {split_name(folder.name): folder for folder in folders if split_name(folder.name) in SPLIT_WORDS}
    return dict.fromkeys(find_splits(root)) or dict(named) or dict(mvtec_splits(root))


def _no_data_set(root: Path) -> DataError:
    if categories := [entry.name for entry in (visible(root) if root.is_dir() else ()) if mvtec_splits(entry)]:
        return DataError(f"{root} holds the categories {abbreviate(categories)}. Give the folder of one.")
    return DataError(
        f"{root} holds neither parquet files nor an images/ folder, nor MVTec's test/ and ground_truth/. Give the "
        "data set's folder."
    )


def _refuse_configurations(root: Path, splits: Sequence[str]) -> None:
    for split, files in find_splits(root).items():
        if split in splits and len(found := configurations(root, files)) > 1:
            raise DataError(
                f"{root} has the split {split} in several configurations or folders: {abbreviate(found)}. Give one as "
                f"--dataset_dir {root / found[-1]}, or join them with --merge_configurations true."
            )


def _open(root: Path, split: str, folder: Path | None, options: Mapping[str, Any]) -> MaskedImages:
    if folder is None:
        return ParquetImages(root, split, **options)
    return MaskFolders(folder) if image_folders(folder) else MVTecImages(root, split)


def table_settings(run: Run, given: Mapping[str, Any] | None) -> dict[str, Any]:
    """The options of `ParquetImages`: those `given`, or else the run's settings."""
    names = ("image_column", "mask_column", "label_column", "name_column", "picture_root")
    return {**{name: run.settings[name] for name in names if name in run.settings}, **(given or {})}


class Rows:
    """All rows of some splits, under one numbering."""

    def __init__(self, splits: Mapping[str, MaskedImages]) -> None:
        self.splits, self._sources = dict(splits), list(splits.values())
        self._offsets = Offsets(map(len, self._sources))
        self.keys = [f"{split}:{source.name(i)}" for split, source in splits.items() for i in range(len(source))]
        self.labels = np.concatenate([source.labels for source in self._sources])
        self.has_mask = np.concatenate([source.has_mask for source in self._sources])

    def digest(self) -> str:
        """Of the rows' names alone, so that labels can be corrected."""
        return short("\0".join(self.keys))

    def image(self, row: int) -> torch.Tensor:
        source, index = self.locate(row)
        return read_raster(source.source(index, "image"))

    def has_empty_mask(self, row: int) -> bool:
        source, index = self.locate(row)
        return not read_mask(source.source(index, "mask")).any()

    def encoded(self, row: int) -> bytes:
        source, index = self.locate(row)
        return file_bytes(source.source(index, "image"))

    def of(self, split: str) -> list[int]:
        start = self._offsets.starts[list(self.splits).index(split)]
        return list(range(start, start + len(self.splits[split])))

    def locate(self, row: int) -> tuple[MaskedImages, int]:
        place, index = self._offsets.locate(row)
        return self._sources[place], index

    def name(self, row: int) -> str:
        return self.keys[row].split(":", 1)[1]

    def blocks(self, rows: Sequence[int]) -> tuple[np.ndarray, np.ndarray] | None:
        """See `ParquetImages.blocks`. Blocks that these rows do not touch take no room."""
        parts = [source.blocks() for source in self._sources if isinstance(source, ParquetImages)]
        if not parts:
            return None
        firsts = np.cumsum([0, *(len(shares) for _, shares in parts)])
        block_of = np.concatenate([blocks + first for (blocks, _), first in zip(parts, firsts, strict=False)])[rows]
        return block_of, np.concatenate([shares for _, shares in parts]) * np.isin(np.arange(firsts[-1]), block_of)


class LabeledImages:
    """Opens a data set, and picks the rows of the run's stage.

    Args:
        run: the bundle's run.
        stage: its stage.
        dataset_dir: parquet files; `images/` and `masks/`, alone or in a folder for each split; or a category of MVTec.
        table_options: for `ParquetImages`.
        held_out: a count or share of the validation split, picked with `held_out_seed`, to validate on.
        split_file: names under `train` and `val`, in place of the data set's own splits.
        fold: which split of several.
        split: in evaluation, the one to score whole.

    Attributes:
        train: numbers among `rows`; `validation` likewise.
        seen: the `short` keys of all rows whose masks the model has been trained on.
        empty_masks: the setting, or else the model's own. Configs of the first release lack it, and have Loupe's rule.
    """

    @from_settings
    def __init__(
        self,
        run: Run,
        stage: Stage,
        dataset_dir: PathLike | None,
        table_options: Mapping[str, Any] | None = None,
        held_out: float | None = None,
        held_out_seed: int = 42,
        split_file: PathLike | None = None,
        fold: int | None = None,
        split: str | None = None,
    ) -> None:
        self.run, self.stage, self.saved_plan = run, stage, run.saved_plan(Plan)
        self.root = root = existing_path("dataset_dir", dataset_dir)
        places, split = split_places(root), settings.literal(split) and split_name(str(split))
        if not places:
            raise _no_data_set(root)
        if split and split not in places:
            raise SettingError(f"split is {split}, but {root} has {', '.join(places)}.")
        wanted = [split] if split else [name for name in ("train", "validation") if name in places] or list(places)[:1]
        self._is_mvtec = any(folder and not image_folders(folder) for folder in places.values())
        if self._is_mvtec and not split:
            wanted = list(places)
        is_new = run.mode == "train" and not run.resumed
        if is_new and None in places.values() and not run.settings.get("merge_configurations", True):
            _refuse_configurations(root, wanted)
        options = table_settings(run, table_options)
        self.rows = rows = Rows({name: _open(root, name, places[name], options) for name in wanted})
        numbers = {key: row for row, key in enumerate(rows.keys)}
        self._new = namesakes(run, self.saved_plan, rows.keys, lambda key: pixel_digest(rows.image(numbers[key])))
        held_out, split_file, fold = map(settings.literal, (held_out, split_file, fold))
        explicit = any(value is not None for value in (held_out, split_file, fold)) or stage.name != "joint"
        is_own = self.saved_plan and run.mode != "train" and self.saved_plan.data_digest == rows.digest()
        is_own = is_own and 2 * len(self._new) <= len(numbers)
        known = set(self.saved_plan.validation_cases) if self.saved_plan and is_own else set()
        if split:
            self.train, self.validation, source = list[int](), rows.of(split), f"the split {split}"
        elif not explicit and (same := [row for row, key in enumerate(rows.keys) if short(key) in known]):
            self.train, self.validation, source = [], same, "those that the model was validated on"
        elif not explicit and run.mode != "train":
            self.train, self.validation, source = [], rows.of(wanted[-1]), f"the split {wanted[-1]}"
        else:
            source = self._split(split_file, fold)
            source += self._hold_out(held_out, held_out_seed)
        announce_split(run, root, len(self.train), len(self.validation), source, "rows")
        self.empty_masks = self._rule_for_empty_masks()
        if not settings.literal(options.get("label_column")):
            self._judge_empty_masks()
        self._check()

    def _supervised(self) -> list[int]:
        return self.train if self.run.mode == "train" and not self.stage.adapts else []

    def _rule_for_empty_masks(self) -> str:
        if (given := self.run.settings.get("empty_masks")) is not None:
            return settings.choice("empty_masks", given, ("negative", "positive"))
        if (before := self.saved_plan or (None if self.stage.name == "joint" else self.stage.earlier)) is not None:
            return before.empty_masks
        return "negative" if "empty_masks" in self.run.settings else "positive"

    def _judge_empty_masks(self) -> None:
        """Make their images negatives, or say that the model's own rule keeps them positives."""
        rows, is_negative = self.rows, self.empty_masks == "negative"
        if not is_negative and self.run.settings.get("empty_masks", "positive") == "positive":
            return  # the config asks for Loupe's rule, or knows no other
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

    def _split(self, split_file: PathLike | None, fold: int | None) -> str:
        rows = self.rows
        if self._is_mvtec and self.run.mode == "train":
            job_logger.warning(
                "MVTec's train/ has no defects to learn from, so it is pooled with test/ and split anew. The scores "
                "cannot be compared with published ones of methods that see good images only."
            )
        elif split_file is None and fold is None and len(rows.splits) == 2 and not self._is_mvtec:
            self.train, self.validation = rows.of("train"), rows.of("validation")
            return "the data set's own"
        names = [rows.name(row) for row in range(len(rows.keys))]
        unique = list(dict.fromkeys(names))
        if split_file is None and fold is None:  # a stage is scored on the rows that it validated on
            chosen = choose_split(self.root, unique, None, None, self.run.seed)
        else:
            chosen = split_for(self.run, self.root, unique, split_file, fold)
        check_problems(self.root, [Problem(None, text) for text in chosen.problems], False)
        self.train, self.validation = ([i for i, n in enumerate(names) if n in side] for side in map(set, chosen[:2]))
        return chosen.source

    def _hold_out(self, size: float | None, seed: int) -> str:
        whole, stage = self.validation, self.stage
        size = _LOUPES_SHARE if size is None and stage.name != "joint" else size
        if size is None or not whole:
            return ""
        kept, held = ([whole[i] for i in sorted(side)] for side in split_indices(len(whole), size, seed))
        self.train = kept if stage.trains_on_validation else self.train
        self.validation = whole if stage.name == "test" else held
        if not self.train and self.run.mode == "train":
            raise SettingError(f"held_out leaves stage {stage.name} no rows. Lower it, or set train_on_trainset.")
        return f"; {len(held)} of its {len(whole)} validation rows are held out"

    def _check(self) -> None:
        rows, supervised = self.rows, self._supervised()
        if unlabeled := [rows.name(row) for row in (*supervised, *self.validation) if rows.labels[row] < 0]:
            raise DataError(f"{self.root} has no label for {abbreviate(unlabeled)}. Use inference for such rows.")
        if supervised and not rows.labels[supervised].any():
            raise DataError(f"No training row of {self.root} has a marked mask or a positive label. Check the masks.")
        if len(set((rows.labels[self.validation] > 0).tolist())) < 2:
            job_logger.warning("The validation rows are all of one kind, so they have no AUC.")
        earlier = self.saved_plan or self.stage.earlier
        self.seen = list(
            dict.fromkeys([*(earlier.train_cases if earlier else ()), *(short(rows.keys[r]) for r in supervised)])
        )
        seen = set(self.seen) - set(map(short, self._new))
        trained = {rows.name(row): row for row in supervised}
        suspects = [(row, trained[rows.name(row)]) for row in self.validation if rows.name(row) in trained]
        copies = {row for row, other in suspects[:_COMPARED_ROWS] if rows.encoded(row) == rows.encoded(other)}
        if leaked := [rows.name(row) for row in self.validation if short(rows.keys[row]) in seen or row in copies]:
            job_logger.warning(
                "Going by their names, %d of the %d scored rows were trained on, so the scores are optimistic: %s.",
                *(len(leaked), len(self.validation), abbreviate(leaked)),
            )
