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
from monai_ext.errors import DataError, abbreviate, require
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


def _names_rows(table: Any, column: str) -> bool:
    """Whether a column has text or numbers that tell most rows apart, and not, say, the names of classes."""
    is_plain = re.fullmatch(r"(large_)?string|u?int\d+", str(table.schema_arrow.field(column).type))
    return bool(is_plain) and 2 * len(table.read([column]).column(0).unique()) > table.metadata.num_rows


class _Shard:
    def __init__(self, path: Path, columns: dict[str, str | None], cache: BoundedCache) -> None:
        self.path = path
        with opened_table(path) as table:
            known = {name.lower(): name for name in table.schema_arrow.names} | {n: n for n in table.schema_arrow.names}
            found = {role: known.get(name) or known.get(name.lower()) for role, name in columns.items() if name}
            for role in (role for role, name in found.items() if name is None):
                fix = "mask_column, to null if there are no masks" if role == "mask" else f"{role}_column"
                present = ", ".join(table.schema_arrow.names)
                raise DataError(f"{path} has no column {columns[role]!r}; it has {present}. Set {fix}.")
            self.columns: dict[str, ImageColumn] = {
                r: ImageColumn(path, table, str(found[r]), cache) for r in ("image", "mask") if r in found
            }
            count = len(self.columns["image"].present)
            image = str(found["image"])
            self.has_mask = self.columns["mask"].present if "mask" in found else np.zeros(count, bool)
            self.labels = self.has_mask.astype(np.int64)
            if "label" in found:
                labels = table.read([found["label"]]).column(0)
                if not re.match("u?int|bool", str(labels.type)):
                    raise DataError(f"{path}: the column {found['label']!r} holds {labels.type}, not class numbers.")
                self.labels = np.array(labels.cast("int64").fill_null(-1))
            usual = (known[n] for n in _NAME_COLUMNS if known.get(n, image) != image)
            name = found.get("name") or next((column for column in usual if _names_rows(table, column)), None)
            is_struct = require("pyarrow", "Reading parquet").types.is_struct(table.schema_arrow.field(image).type)
            leaf = name or (f"{image}.path" if is_struct else None)
            self.names: Any = None
            if leaf:
                self.names = table.read([leaf]).flatten().column(0).cast("large_string").combine_chunks()
                self.names.validate(full=True)
        if {len(self.has_mask), len(self.labels), len(self.names) if leaf else count} != {count}:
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
        columns = {role: settings.literal(name) and str(name) for role, name in given.items()}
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
        where = f"{shard.path}, row {row}, {shard.columns[kind].name}"
        cell = shard.columns[kind].cell(row)
        if not cell:
            raise DataError(f"{where} holds neither an image nor a path. Remove the row.")
        return self._outside(cell, where) if isinstance(cell, str) else Encoded(cell, where)

    def blocks(self) -> tuple[np.ndarray, np.ndarray]:
        """For `KeyedLoader`: each row's block, and the share of the cache that each block takes."""
        counts = []
        costs = []
        for shard in self._shards:
            row_costs = np.zeros(len(shard.labels))
            for block in (block for column in shard.columns.values() for block in column.blocks if not block.direct):
                row_costs[block.first : block.first + block.rows] += block.cost / block.rows
            for block in shard.columns["image"].blocks:
                counts.append(block.rows)
                costs.append(row_costs[block.first : block.first + block.rows].sum())
        return np.repeat(np.arange(len(counts)), counts), np.array(costs) / (_MIXED_MB * 2**20)
