"""The nearest neighbors and the duplicates in a set of embeddings, by an exact search in tiles."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from pathlib import Path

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


class Embeddings:
    """The rows of a `.npy` file, which stay on the disk.

    Attributes:
        names: from the `.csv` of the same stem, if there is one; else the rows' numbers.
        threshold: the model's, if inference has left it beside them.
    """

    def __init__(self, source: Path) -> None:
        places = (source, source / "embeddings.npy", source / "predictions" / "embeddings.npy")
        if (path := next(filter(Path.is_file, places), None)) is None:
            raise DataError(f"{source} has no embeddings.npy. Run the embedding bundle's inference.json first.")
        try:
            self.path = path
            self._rows = np.lib.format.open_memmap(path, "r")
        except Exception as error:  # a damaged header makes NumPy raise many kinds
            raise DataError(f"{path} is not a whole .npy file of numbers ({error}). Save it with np.save.") from error
        shape = self._rows.shape
        dtype = self._rows.dtype
        if len(shape) != 2 or dtype.kind not in "fiu" or shape[0] < 2 or not 0 < shape[1] <= MAX_SIZE:
            raise DataError(f"{path} holds {shape} of {dtype}. Give two rows or more, of up to {MAX_SIZE} numbers.")
        self.names = self._read_names(path.with_suffix(".csv"))
        self.threshold = self._read_threshold(path.with_name("threshold.json")) if path.stem == "embeddings" else None

    def __len__(self) -> int:
        return len(self._rows)

    def _read_names(self, table: Path) -> list[str]:
        if not table.is_file():
            return [str(number) for number in range(len(self))]
        header, body = read_table(table, ["name"], ["row"]) or ([], [])
        keys = list(map(column_key, header))
        if keys.count("name") != 1 or len(body) != len(self):
            raise DataError(f"{table} must have one column `name`, and the {len(self)} rows of {self.path.name}.")
        name = keys.index("name")
        for number, (line, cells) in enumerate(body):
            if "row" in keys and cells[keys.index("row")] != str(number):
                raise DataError(f"{table}, line {line} must have {number} as its `row`. Keep the rows in their order.")
            if not cells[name]:
                raise DataError(f"{table}, line {line} has no `name`. Give each row one.")
        return [cells[name] for _, cells in body]

    @staticmethod
    def _read_threshold(path: Path) -> float | None:
        if not path.is_file():
            return None
        content = read_json(path)
        return settings.number(f"The value in {path}", content.get("value") if isinstance(content, dict) else content)

    def tile(self, first: int) -> torch.Tensor:
        """The rows from `first` on, at unit length."""
        rows = torch.from_numpy(np.array(self._rows[first : first + _TILE], np.float64))
        rows /= torch.linalg.vector_norm(rows, dim=1, keepdim=True)
        if not (is_sound := rows.sum(1).isfinite()).all():
            number = first + int(is_sound.int().argmin())
            raise DataError(f"{self.path}, row {number} ({self.names[number]}) is zero or not finite. Remove it.")
        return rows.float()


class Search:
    """Compares every row with every other. Memory holds a few tiles, and some numbers for each row.

    Attributes:
        groups: for each row, a number that it shares with those that a chain of duplicates links it to.
    """

    def __init__(self, embeddings: Embeddings, count: int, duplicates: float) -> None:
        self.embeddings = embeddings
        self.count = min(count, len(embeddings) - 1)
        self.limit = duplicates - _ROUNDING
        self.groups = np.arange(len(embeddings))

    def _link(self, cosines: torch.Tensor, first: int, other: int) -> None:
        rows, columns = np.nonzero(cosines.numpy() >= self.limit)
        ends = np.stack([self.groups[first + rows], self.groups[other + columns]])
        if (ends := ends[:, ends[0] != ends[1]]).size:
            links = coo_array((np.ones(ends.shape[1], bool), ends), shape=(len(self.groups),) * 2)
            self.groups = connected_components(links, directed=False)[1][self.groups]

    def tiles(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """For each tile of rows: the first one's number, and their neighbors' cosines and numbers, nearest first."""
        starts = range(0, len(self.embeddings), _TILE)
        for first in starts:
            own = self.embeddings.tile(first)
            best = own[:, :0]
            numbers = own[:, :0].long()
            for other in starts:
                cosines = own @ self.embeddings.tile(other).T
                if other == first:
                    cosines.fill_diagonal_(-torch.inf)
                near, places = cosines.topk(min(self.count, cosines.shape[1]))
                if other >= first and near.max() >= self.limit:
                    self._link(cosines, first, other)
                best, order = torch.cat([best, near], 1).sort(dim=1, descending=True, stable=True)
                best = best[:, : self.count]
                numbers = torch.cat([numbers, places + other], 1).gather(1, order[:, : self.count])
            yield first, best.clamp(-1, 1).double().numpy(), numbers.numpy()


def _write_nearest(path: Path, search: Search) -> tuple[np.ndarray, np.ndarray]:
    """Return the cosine and the number of each row's nearest."""
    names = search.embeddings.names
    threshold = search.embeddings.threshold
    logged = time.monotonic()
    highest = np.zeros(len(names))
    nearest = np.zeros(len(names), np.int64)
    with open(path, "w", encoding="utf-8", newline="") as file:
        file.write(csv_line(["name", "rank", "neighbor", "cosine", *([] if threshold is None else ["same"])]))
        for first, cosines, numbers in search.tiles():
            done = first + len(cosines)
            highest[first:done] = cosines[:, 0]
            nearest[first:done] = numbers[:, 0]
            for (row, rank), cosine in np.ndenumerate(cosines):
                same = [] if threshold is None else [int(cosine > threshold)]
                file.write(csv_line([names[first + row], rank + 1, names[numbers[row, rank]], round(cosine, 6), *same]))
            if time.monotonic() - logged > _LOG_SECONDS:
                logged = time.monotonic()
                logger.info("Searching: %d of %d", done, len(names))
    return highest, nearest


def write_neighbors(source: Path, output: Path, count: int = 5, duplicates: float = 0.99) -> str:
    """Write `neighbors.csv` and `duplicates.csv`, and return a summary.

    Args:
        source: a `.npy` file (rows, size), or a folder with `embeddings.npy` or `predictions/embeddings.npy`.
        output: a new or empty folder.
        count: of neighbors for each row.
        duplicates: the cosine from which two rows are duplicates.
    """
    count = int(settings.number("--count", count, 1, MAX_COUNT))
    search = Search(Embeddings(source), count, settings.number("--duplicates", duplicates, -1, 1))
    names = search.embeddings.names
    numbers: dict[int, int] = {}
    with atomic_folder(output) as folder:
        highest, nearest = _write_nearest(folder / "neighbors.csv", search)
        members = np.flatnonzero(np.bincount(search.groups)[search.groups] > 1)
        groups = np.array([numbers.setdefault(group, len(numbers) + 1) for group in search.groups[members]], int)
        with open(folder / "duplicates.csv", "w", encoding="utf-8", newline="") as file:
            file.write(csv_line(["group", "name", "nearest", "cosine"]))
            for place in np.argsort(groups, kind="stable"):
                row = members[place]
                file.write(csv_line([groups[place], names[row], names[nearest[row]], round(highest[row], 6)]))
    return (
        f"Of {len(names):,} embeddings, {len(members):,} have a duplicate at a cosine of {duplicates:g} or more, in "
        f"{counted(len(numbers), 'group')}. neighbors.csv and duplicates.csv are in {output}."
    )
