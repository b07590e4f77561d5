"""Reading single image cells from a parquet file, in place."""

from __future__ import annotations

import contextlib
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
        first: the file's row number of its first row; `skip` counts its group's rows before that.
        direct: the offset and size of its bytes if they are stored plainly, so that each can be read by itself.
        cost: the bytes that reading it whole takes.
    """

    group: int
    first: int
    skip: int
    rows: int
    direct: tuple[int, int] | None
    cost: int


class ImageColumn:
    """A column of `struct<bytes, path>` cells, or of plain bytes or paths, in one file.

    Attributes:
        present: for each row, whether its cell is not null.
    """

    def __init__(self, path: Path, table: Any, name: str, cache: BoundedCache) -> None:
        self.path = path
        self.name = name
        self._cache = cache
        types = require("pyarrow", "Reading parquet").types
        kind = table.schema_arrow.field(name).type
        self._is_struct = types.is_struct(kind) and {"bytes", "path"} <= {field.name for field in kind}
        if not (self._is_struct or types.is_null(kind) or any(word in str(kind)[:12] for word in ("binary", "string"))):
            raise DataError(f"{path}: the column {name!r} holds {kind}, and not images. Name another column.")
        # The small leaf shows which structs are null without reading any image.
        leaf, batch_rows = (f"{name}.path", 2**16) if self._is_struct else (name, _BATCH_ROWS)
        leaves = table.iter_batches(batch_rows, columns=[leaf])
        self.present = np.concatenate([np.zeros(0, bool), *(np.array(b.column(0).is_valid()) for b in leaves)])
        self.blocks = list(self._plan(table))
        self._rows = Offsets(block.rows for block in self.blocks)
        if self._rows.total != len(self.present):
            raise DataError(f"{path} has other row counts in its footer than in {name!r}. Fetch it again.")
        self._places: dict[int, np.ndarray | None] = {}

    def _plan(self, table: Any) -> Iterator[Block]:
        leaf = [column.path for column in table.schema].index(f"{self.name}.bytes" if self._is_struct else self.name)
        schema = table.schema.column(leaf)
        first = 0
        size = self.path.stat().st_size
        for number in range(table.num_row_groups):
            group = table.metadata.row_group(number)
            chunk = group.column(leaf)
            rows = group.num_rows
            if not 0 <= rows <= len(self.present) - first:
                break
            plain = chunk.compression == "UNCOMPRESSED" and not chunk.has_dictionary_page
            plain = plain and schema.max_definition_level > 0 and schema.logical_type.type == "NONE"
            direct = (chunk.data_page_offset, chunk.total_compressed_size)
            cost = max(0, chunk.total_uncompressed_size)
            if plain and min(direct) >= 0 and sum(direct) <= size:
                yield Block(number, first, 0, rows, direct, cost)
            else:
                step = max(1, rows if cost <= 1.5 * BLOCK_BYTES else rows * BLOCK_BYTES // cost)
                for skip in range(0, rows, step):
                    count = min(step, rows - skip)
                    yield Block(number, first + skip, skip, count, None, cost * count // rows)
            first += rows

    def _locate(self, block: Block) -> np.ndarray | None:
        present = self.present[block.first : block.first + block.rows]
        if block.direct is None or (values := locate_values(self.path, *block.direct, int(present.sum()))) is None:
            return None
        places = np.zeros((block.rows, 2), np.int64)
        places[present] = values
        return places

    def _decompress(self, block: Block) -> tuple[list[Any], int]:
        cells: list[Any] = []
        seen = 0
        with opened_table(self.path) as table:
            for batch in table.iter_batches(_BATCH_ROWS, [block.group], [self.name], use_threads=False):
                if seen + len(batch) > block.skip:
                    cells += batch.column(0).slice(max(0, block.skip - seen), block.rows - len(cells)).to_pylist()
                seen += len(batch)
                if len(cells) == block.rows:
                    break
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
            self._places[number] = self._locate(block)
        if (places := self._places[number]) is not None:
            return read_at(self.path, *places[place].tolist())
        return self._cache.get((self.path, self.name, number), lambda: self._decompress(block))[place]
