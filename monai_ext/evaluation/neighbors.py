"""The nearest neighbors and the duplicates in a set of embeddings, by an exact search in tiles."""

from __future__ import annotations

import logging
import time
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from monai_ext.errors import DataError
from monai_ext.io.spreadsheets import column_key, read_table
from monai_ext.reports.wording import counted
from monai_ext.utils import settings
from monai_ext.utils.files import atomic_folder, csv_line, read_json

MAX_COUNT = 1000  # of neighbors
MAX_SIZE = 2**14  # of numbers in an embedding
_TILE = 1024  # rows on each side
_ROUNDING = 1e-5  # in a cosine, so that copies reach 1
_LOG_SECONDS = 15

logger = logging.getLogger(__name__)


def _read_names(path: Path, count: int) -> list[str]:
    """The names of the `count` rows of a `.npy` file: from the `.csv` of the same stem, or else their numbers."""
    numbers = list(map(str, range(count)))
    if not (table := path.with_suffix(".csv")).is_file():
        return numbers
    header, body = read_table(table, ["name"], ["row"]) or ([], [])
    keys = list(map(column_key, header))
    if keys.count("name") != 1 or len(body) != count:
        raise DataError(f"{table} must have one column `name`, and the {count} rows of {path.name}.")
    names = []
    for number, (line, cells) in zip(numbers, body, strict=True):
        row = dict(zip(keys, cells, strict=True))
        if row.get("row", number) != number:
            raise DataError(f"{table}, line {line} must have {number} as its `row`. Keep the rows in their order.")
        if not row["name"]:
            raise DataError(f"{table}, line {line} has no `name`. Give each row one.")
        names.append(row["name"])
    return names


class Embeddings:
    """The rows of a `.npy` file, which stay on the disk.

    Attributes:
        names: one for each row.
        threshold: the model's, if inference has left it beside them.
    """

    def __init__(self, source: Path) -> None:
        places = (source, source / "embeddings.npy", source / "predictions" / "embeddings.npy")
        if (path := next(filter(Path.is_file, places), None)) is None:
            raise DataError(f"{source} has no embeddings.npy. Run the embedding bundle's inference.json first.")
        self.path = path
        try:
            self._rows = np.lib.format.open_memmap(path, "r")
        except Exception as error:  # a damaged header makes NumPy raise many kinds
            raise DataError(f"{path} is not a whole .npy file of numbers ({error}). Save it with np.save.") from error
        shape = self._rows.shape
        dtype = self._rows.dtype
        if len(shape) != 2 or dtype.kind not in "fiu" or shape[0] < 2 or not 0 < shape[1] <= MAX_SIZE:
            raise DataError(f"{path} holds {shape} of {dtype}. Give two rows or more, of up to {MAX_SIZE} numbers.")
        self.names = _read_names(path, shape[0])
        self.threshold = None
        if path.stem == "embeddings" and (record := path.with_name("threshold.json")).is_file():
            content = read_json(record)
            value = content.get("value") if isinstance(content, dict) else content
            self.threshold = settings.number(f"The value in {record}", value)

    def tile(self, first: int) -> torch.Tensor:
        """The rows from `first` on, at unit length."""
        rows = torch.from_numpy(np.array(self._rows[first : first + _TILE], np.float64))
        rows /= torch.linalg.vector_norm(rows, dim=1, keepdim=True)
        if not (is_sound := rows.sum(1).isfinite()).all():
            number = first + int(is_sound.int().argmin())
            raise DataError(f"{self.path}, row {number} ({self.names[number]}) is zero or not finite. Remove it.")
        return rows.float()


def _linked(groups: np.ndarray, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Each row's group, once the groups of the `rows` are joined with those of the `others`, pair by pair."""
    ends = groups[np.stack([rows, others])]
    if not (ends := ends[:, ends[0] != ends[1]]).size:
        return groups
    links = coo_array((np.ones(ends.shape[1], bool), ends), shape=(len(groups), len(groups)))
    return connected_components(links, directed=False)[1][groups]


def _search(embeddings: Embeddings, first: int, count: int, groups: np.ndarray, limit: float) -> tuple[Any, Any]:
    """The cosines and the numbers of the `count` nearest, for the tile of rows from `first` on.

    Rows with a cosine of `limit` or more get one number in `groups`, which is changed in place.
    """
    own = embeddings.tile(first)
    best = own[:, :0]
    numbers = best.long()
    for other in range(0, len(groups), _TILE):
        cosines = own @ embeddings.tile(other).T
        if other == first:
            cosines.fill_diagonal_(-torch.inf)
        near, places = cosines.topk(min(count, cosines.shape[1]))
        if other >= first and near.max() >= limit:
            rows, columns = np.nonzero(cosines.numpy() >= limit)
            groups[:] = _linked(groups, first + rows, other + columns)
        best, order = torch.cat([best, near], 1).sort(dim=1, descending=True, stable=True)
        best = best[:, :count]
        numbers = torch.cat([numbers, places + other], 1).gather(1, order[:, :count])
    return best.clamp(-1, 1).double().numpy(), numbers.numpy()


def _write_nearest(file: TextIO, embeddings: Embeddings, count: int, limit: float) -> tuple[np.ndarray, list[Any]]:
    """Write `neighbors.csv`. Return each row's group of duplicates, and the name and the cosine of its nearest."""
    names = embeddings.names
    threshold = embeddings.threshold
    groups = np.arange(len(names))
    nearest = []
    logged = time.monotonic()
    file.write(csv_line(["name", "rank", "neighbor", "cosine", *([] if threshold is None else ["same"])]))
    for first in range(0, len(names), _TILE):
        cosines, numbers = _search(embeddings, first, min(count, len(names) - 1), groups, limit)
        for (row, rank), cosine in np.ndenumerate(cosines):
            neighbor = names[numbers[row, rank]], round(cosine, 6)
            same = [] if threshold is None else [int(cosine > threshold)]
            file.write(csv_line([names[first + row], rank + 1, *neighbor, *same]))
            if rank == 0:
                nearest.append(neighbor)
        if time.monotonic() - logged > _LOG_SECONDS:
            logged = time.monotonic()
            logger.info("Searching: %d of %d", len(nearest), len(names))
    return groups, nearest


def write_neighbors(source: Path, output: Path, count: int, duplicates: float) -> str:
    """Write `neighbors.csv` and `duplicates.csv`, and return a summary.

    Args:
        source: a `.npy` file (rows, size), or a folder with `embeddings.npy` or `predictions/embeddings.npy`.
        output: a new or empty folder.
        count: of neighbors for each row.
        duplicates: the cosine from which two rows are duplicates.
    """
    count = int(settings.number("--count", count, 1, MAX_COUNT))
    limit = settings.number("--duplicates", duplicates, -1, 1) - _ROUNDING
    embeddings = Embeddings(source)
    names = embeddings.names
    with atomic_folder(output) as folder:
        with open(folder / "neighbors.csv", "w", encoding="utf-8", newline="") as file:
            groups, nearest = _write_nearest(file, embeddings, count, limit)
        members = np.flatnonzero(np.bincount(groups)[groups] > 1)
        distinct, numbers = np.unique(groups[members], return_inverse=True)
        with open(folder / "duplicates.csv", "w", encoding="utf-8", newline="") as file:
            file.write(csv_line(["group", "name", "nearest", "cosine"]))
            for number, row in sorted(zip(numbers + 1, members, strict=True)):
                file.write(csv_line([number, names[row], *nearest[row]]))
    return (
        f"Of {len(names):,} embeddings, {len(members):,} have a duplicate at a cosine of {duplicates:g} or more, in "
        f"{counted(len(distinct), 'group')}. neighbors.csv and duplicates.csv are in {output}."
    )
