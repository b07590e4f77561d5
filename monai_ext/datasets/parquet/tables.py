"""Hugging Face image tables, read in place."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.datasets.masks import MaskedImages
from monai_ext.datasets.parquet.cells import ImageColumn, opened_table
from monai_ext.datasets.parquet.split_files import configurations, find_splits, split_name
from monai_ext.errors import DataError, abbreviate
from monai_ext.io.raster import Encoded, Source
from monai_ext.utils import settings
from monai_ext.utils.caching import BoundedCache
from monai_ext.utils.files import PathLike
from monai_ext.utils.indexing import Offsets
from monai_ext.utils.logs import job_logger
from monai_ext.utils.paths import existing_path, locate

_NAME_COLUMNS = ("path", "name", "file_name", "filename", "image_id", "id")
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_CACHE_MB = 640
_MIXED_MB = 400  # the cache has room for the blocks that are mixed, and for one more


def _name_column(table: Any, image: ImageColumn) -> str | None:
    """A usual column whose values tell most rows apart, which those of classes do not; else the image's path."""
    fields = {field.name.lower(): field for field in table.schema_arrow if field.name != image.name}
    for field in filter(None, map(fields.get, _NAME_COLUMNS)):
        is_plain = re.fullmatch(r"(large_)?string|u?int\d+", str(field.type))
        if is_plain and 2 * len(table.read([field.name])[0].unique()) > len(image.present):
            return field.name
    return f"{image.name}.path" if image.is_struct else None


def _find_column(path: Path, table: Any, role: str, wanted: str) -> str:
    """The table's own spelling of the column that is `wanted` for a `role`, such as the mask."""
    names = table.schema_arrow.names
    if wanted in names:
        return wanted
    if name := {name.lower(): name for name in names}.get(wanted.lower()):
        return name
    fix = "mask_column, to null if there are no masks" if role == "mask" else f"{role}_column"
    raise DataError(f"{path} has no column {wanted!r}; it has {', '.join(names)}. Set {fix}.")


class _Shard:
    """One file: its `columns` of images by role, and each row's `has_mask`, `labels` and, if it has any, `names`."""

    def __init__(self, path: Path, wanted: dict[str, str], cache: BoundedCache) -> None:
        self.path = path
        with opened_table(path) as table:
            found = {role: _find_column(path, table, role, name) for role, name in wanted.items()}
            image = ImageColumn(path, table, found["image"], cache)
            self.columns = {"image": image}
            self.has_mask = np.zeros_like(image.present)
            if "mask" in found:
                self.columns["mask"] = ImageColumn(path, table, found["mask"], cache)
                self.has_mask = self.columns["mask"].present
            self.labels = self.has_mask.astype(np.int64)
            if "label" in found:
                labels = table.read([found["label"]])[0]
                if not re.match("u?int|bool", str(labels.type)):
                    raise DataError(f"{path}: the column {found['label']!r} holds {labels.type}, not class numbers.")
                self.labels = np.array(labels.cast("int64").fill_null(-1))
            self.names: Any = None
            if leaf := found.get("name") or _name_column(table, image):
                self.names = table.read([leaf]).flatten()[0].cast("large_string").combine_chunks()
                self.names.validate(full=True)
        if any(len(own) != len(image.present) for own in (self.has_mask, self.labels, self.names) if own is not None):
            raise DataError(f"{path} has columns of different lengths. Fetch it again.")


class ParquetImages(MaskedImages):
    """One split of a folder of parquet files.

    Items have `image` (3, rows, columns) in 0..1, `mask` (1, rows, columns) of 0 and 1, `label` and `name`.

    Nothing is copied. Images that are stored plainly, as `datasets` 5 writes them, are read one by one from their
    places in the file. Compressed row groups are read whole into a bounded cache, and `KeyedLoader` then shuffles a few
    of them together at a time.

    Args:
        folder: the data set, or one parquet file.
        split: "train", "validation", "test", or the name of any other that the shards have.
        image_column: holds `struct<bytes, path>` cells, bytes or paths.
        mask_column: likewise; a null cell marks a negative. None if the table has no masks.
        label_column: class numbers to use in place of that rule. A null is -1.
        name_column: by default `path`, `name` or the like; else the image's own path; else the row's number.
        picture_root: for cells that hold only a path: the folder where it starts, or where any tail of it does. By
            default `folder`, or the one above.
    """

    def __init__(
        self,
        folder: PathLike,
        split: str = "train",
        *,
        image_column: str = "image",
        mask_column: str | None = "mask",
        label_column: str | None = None,
        name_column: str | None = None,
        picture_root: PathLike | None = None,
    ) -> None:
        root = existing_path("folder", folder)
        self.split = split_name(split)
        splits = {self.split: [root]} if root.is_file() else find_splits(root)
        if self.split not in splits:
            has = f"the splits {', '.join(splits)}" if splits else "no parquet files"
            raise DataError(f"{root} has no split {split!r}: it has {has}. Check the path and the name.")
        if len(joined := configurations(root, splits[self.split])) > 1:
            job_logger.warning(
                "%s: the split %s joins the folders %s. If those are configurations, give the folder of one.",
                *(root, self.split, abbreviate(joined)),
            )
        self._has_root = settings.literal(picture_root) is not None
        base = root.absolute().parent if root.is_file() else root.absolute()
        self._roots = [existing_path("picture_root", picture_root)] if self._has_root else [base, base.parent]
        self._folders: dict[str, list[Path]] = {}
        given = {"image": image_column or "image", "mask": mask_column, "label": label_column, "name": name_column}
        columns = {role: str(name) for role, name in given.items() if settings.literal(name)}
        cache = BoundedCache(_CACHE_MB)
        self._shards = [_Shard(path, columns, cache) for path in splits[self.split]]
        self._rows = Offsets(len(shard.labels) for shard in self._shards)
        self.has_mask = np.concatenate([shard.has_mask for shard in self._shards])
        self.labels = np.concatenate([shard.labels for shard in self._shards])

    def _locate(self, index: int) -> tuple[_Shard, int]:
        which, row = self._rows.locate(index)
        return self._shards[which], row

    def name(self, index: int) -> str:
        shard, row = self._locate(index)
        return (shard.names is not None and shard.names[row].as_py()) or f"{self.split}_{index:06d}"

    def _outside(self, written: str, where: str) -> Path:
        if _URL.match(written):
            raise DataError(f"{where} is the URL {written}, and nothing is fetched. Download it, and give its path.")
        folder, slash, file = written.replace("\\", "/").replace("\0", "").rpartition("/")
        if folder not in self._folders:
            parts = [part for part in folder.split("/") if part]
            tails = ["/".join(parts[cut:]) for cut in range(len(parts) + 1)] if self._has_root else [folder + slash]
            places = [locate(root, tail) for tail in (*tails[:-1], folder + slash, tails[-1]) for root in self._roots]
            self._folders[folder] = [place for place in places if os.path.isdir(place)][: len(self._roots)] or places
        if path := next(filter(os.path.isfile, (locate(place, file) for place in self._folders[folder])), None):
            return path
        raise DataError(
            f"{where} is only the path {written}, and {self._folders[folder][0]} lacks it. Set picture_root."
        )

    def source(self, index: int, kind: str) -> Source:
        shard, row = self._locate(index)
        column = shard.columns[kind]
        where = f"{shard.path}, row {row}, {column.name}"
        cell = column.cell(row)
        if not cell:
            raise DataError(f"{where} holds neither an image nor a path. Remove the row.")
        return self._outside(cell, where) if isinstance(cell, str) else Encoded(cell, where)

    def blocks(self) -> tuple[np.ndarray, np.ndarray]:
        """For `KeyedLoader`: each row's block, and the share of the cache that each block takes."""
        counts = [block.rows for shard in self._shards for block in shard.columns["image"].blocks]
        block_of = np.repeat(np.arange(len(counts)), counts)
        costs = np.zeros(len(counts))
        for role in self._shards[0].columns:
            blocks = [block for shard in self._shards for block in shard.columns[role].blocks]
            np.add.at(
                costs, block_of, np.repeat([block.row_cost for block in blocks], [block.rows for block in blocks])
            )
        return block_of, costs / (_MIXED_MB * 2**20)
