"""Reading single image cells from a parquet file, in place."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from monai_ext.datasets.parquet.pages import locate_values
from monai_ext.errors import DataError, MonaiExtError, require
from monai_ext.utils.caching import BoundedCache
from monai_ext.utils.files import read_at
from monai_ext.utils.indexing import Offsets

BLOCK_BYTES = 128 * 2**20
_BATCH_ROWS = 32


@contextlib.contextmanager
def opened_table(path: Path) -> Iterator[Any]:
    """The file as a `ParquetFile`. Whatever goes wrong while it is open is said to be the file's fault."""
    parquet = require("pyarrow.parquet", "Reading parquet")
    try:
        with open(path, "rb") as file, parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**20) as table:
            yield table
    except MonaiExtError:
        raise
    except Exception as error:  # pyarrow raises many kinds
        reason = "it is a Git LFS pointer" if read_at(path, 0, 8) == b"version " else str(error).strip()[:200]
        raise DataError(f"{path} cannot be read as parquet: {reason.rstrip('.')}. Fetch it again.") from error


class Block(NamedTuple):
    """Rows that are decompressed together: a row group, or a part of a very large one.

    Attributes:
        skip: how many rows of its `group` come before it.
        direct: the offset and size of its bytes if they are stored plainly, so that each can be read by itself.
        row_cost: the bytes that each of its rows takes in the cache.
    """

    group: int
    skip: int
    rows: int
    direct: tuple[int, int] | None = None
    row_cost: float = 0


class ImageColumn:
    """A column of `struct<bytes, path>` cells, or of plain bytes or paths, in one file.

    Attributes:
        present: for each row, whether its cell is not null.
        is_struct: whether the cells have a path beside their bytes.
    """

    def __init__(self, path: Path, table: Any, name: str, cache: BoundedCache) -> None:
        self.path = path
        self.name = name
        self._cache = cache
        kind = table.schema_arrow.field(name).type
        leaves = [column.path for column in table.schema]
        self.is_struct = {f"{name}.bytes", f"{name}.path"} <= set(leaves)
        if self.is_struct:  # the small leaf shows which structs are null without reading any image
            leaf = f"{name}.bytes"
            batches = table.iter_batches(columns=[f"{name}.path"])
        elif re.match(r"null|(large_)?(binary|string)", str(kind)):
            leaf = name
            batches = table.iter_batches(_BATCH_ROWS, columns=[name])
        else:
            raise DataError(f"{path}: the column {name!r} holds {kind}, and not images. Name another column.")
        self.present = np.concatenate([np.zeros(0, bool), *(batch[0].is_valid() for batch in batches)])
        self.blocks = list(self._plan(table, leaves.index(leaf)))
        self._rows = Offsets(block.rows for block in self.blocks)
        if self._rows.total != len(self.present):
            raise DataError(f"{path} has other row counts in its footer than in {name!r}. Fetch it again.")
        self._places: dict[int, np.ndarray | None] = {}

    def _plan(self, table: Any, leaf: int) -> Iterator[Block]:
        schema = table.schema.column(leaf)
        is_optional_bytes = schema.max_definition_level and schema.logical_type.type == "NONE"
        for number in range(table.num_row_groups):
            group = table.metadata.row_group(number)
            chunk = group.column(leaf)
            rows = group.num_rows
            if not 0 <= rows <= len(self.present):
                break
            if is_optional_bytes and chunk.compression == "UNCOMPRESSED" and not chunk.has_dictionary_page:
                yield Block(number, 0, rows, direct=(chunk.data_page_offset, chunk.total_compressed_size))
            else:
                cost = max(0, chunk.total_uncompressed_size)
                step = max(1, rows if cost <= 1.5 * BLOCK_BYTES else rows * BLOCK_BYTES // cost)
                for skip in range(0, rows, step):
                    count = min(step, rows - skip)
                    yield Block(number, skip, count, row_cost=cost * count // rows / count)

    def _locate(self, block: Block, first: int) -> np.ndarray | None:
        """The offset and length of each cell in a block that starts at row `first`, if it is stored plainly."""
        present = self.present[first : first + block.rows]
        values = block.direct and locate_values(self.path, *block.direct, present.sum())
        if not values:
            return None
        places = np.zeros((block.rows, 2), np.int64)
        places[present] = values
        return places

    def _decompress(self, block: Block) -> tuple[list[Any], int]:
        with opened_table(self.path) as table:
            batches = table.iter_batches(_BATCH_ROWS, [block.group], [self.name], use_threads=False)
            group = (cell for batch in batches for cell in batch[0])
            cells = [cell.as_py() for cell in itertools.islice(group, block.skip, block.skip + block.rows)]
        if len(cells) != block.rows:
            raise DataError(
                f"{self.path}, row group {block.group} has fewer rows than it claims. Fetch the file again."
            )
        cells = [cell["bytes"] or cell["path"] if isinstance(cell, dict) else cell for cell in cells]
        return cells, sum(len(cell or "") + 64 for cell in cells)

    def cell(self, row: int) -> bytes | str | None:
        """An image file's bytes, or its path."""
        number, place = self._rows.locate(row)
        block = self.blocks[number]
        if number not in self._places:
            self._places[number] = self._locate(block, row - place)
        if (places := self._places[number]) is not None:
            return read_at(self.path, *places[place].tolist())
        return self._cache.get((self.path, self.name, number), lambda: self._decompress(block))[place]
