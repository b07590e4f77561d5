"""The splits of a detection data set, opened as numbered rows."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from monai_ext.cases.folders import side_folders
from monai_ext.cases.layouts.masked import image_folders, mvtec_splits
from monai_ext.cases.manifests import is_list, read_list
from monai_ext.cases.table import TEST, TRAIN, VALIDATION
from monai_ext.datasets.masks import MaskedImages, MaskFiles, MaskFolders, MVTecImages, read_mask
from monai_ext.datasets.parquet.split_files import SPLIT_WORDS, configurations, find_splits, split_name
from monai_ext.datasets.parquet.tables import ParquetImages
from monai_ext.errors import DataError, abbreviate
from monai_ext.io.raster import read_raster
from monai_ext.utils.indexing import Offsets
from monai_ext.utils.paths import visible
from monai_ext.workflow.run import Run


def short(key: str) -> str:
    """A key as plans hold it, which leaves room for ten million."""
    return hashlib.blake2b(key.encode(errors="replace"), digest_size=6).hexdigest()


def split_places(root: Path) -> dict[str, Path | None]:
    """The splits that a data set has, each with its folder or manifest, or None if it is parquet."""
    if is_list(root):
        sides = {case.split or TRAIN for case in read_list(root).cases}
        return {side: root for side in (TRAIN, VALIDATION, TEST) if side in sides}
    if image_folders(root):
        return {TRAIN: root}
    folders = [entry for entry in visible(root) if image_folders(entry)] if root.is_dir() else []
    named = {side: folder for side, folder in side_folders(root).items() if folder in folders}
    named |= {split_name(folder.name): folder for folder in folders if split_name(folder.name) in SPLIT_WORDS}
    return dict.fromkeys(find_splits(root)) or dict(named) or dict(mvtec_splits(root))


def no_data_set(root: Path) -> DataError:
    """The error for a folder that has no splits."""
    if categories := [entry.name for entry in (visible(root) if root.is_dir() else ()) if mvtec_splits(entry)]:
        return DataError(f"{root} holds the categories {abbreviate(categories)}. Give the folder of one.")
    return DataError(
        f"{root} holds neither parquet files nor an images/ folder, nor MVTec's test/ and ground_truth/. Give the "
        "data set's folder."
    )


def refuse_configurations(root: Path, splits: Sequence[str]) -> None:
    """Raise `DataError` if any of these splits has tables in sibling folders."""
    for split, files in find_splits(root).items():
        if split in splits and len(found := configurations(root, files)) > 1:
            raise DataError(
                f"{root} has the split {split} in several configurations or folders: {abbreviate(found)}. Give one as "
                f"--dataset_dir {root / found[-1]}, or join them with --merge_configurations true."
            )


def open_split(root: Path, split: str, folder: Path | None, options: Mapping[str, Any]) -> MaskedImages:
    """One of the `split_places`. The `options` are for `ParquetImages`."""
    if folder is None:
        return ParquetImages(root, split, **options)
    if is_list(root):
        return MaskFiles([case for case in read_list(root).cases if (case.split or TRAIN) == split])
    return MaskFolders(folder) if image_folders(folder) else MVTecImages(root, split)


def table_settings(run: Run) -> dict[str, Any]:
    """The run's settings that are options of `ParquetImages`."""
    names = ("image_column", "mask_column", "label_column", "name_column", "picture_root")
    return {name: run.settings[name] for name in names if name in run.settings}


class Rows:
    """All rows of some splits, under one numbering."""

    def __init__(self, splits: Mapping[str, MaskedImages]) -> None:
        self.splits = dict(splits)
        self._sources = list(splits.values())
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

    def pair(self, row: int) -> tuple[torch.Tensor, torch.Tensor]:
        source, index = self.locate(row)
        return source.pair(index)

    def has_empty_mask(self, row: int) -> bool:
        source, index = self.locate(row)
        return not read_mask(source.source(index, "mask")).any()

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
