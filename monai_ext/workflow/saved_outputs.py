"""Which predictions a run's folder already holds, by `predictions.csv` and the journals of killed calls."""

from __future__ import annotations

import contextlib
import csv
import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from monai_ext.errors import DataError
from monai_ext.io.formats import file_stamp
from monai_ext.io.spreadsheets import read_table
from monai_ext.utils.files import PathLike
from monai_ext.workflow.run import Run
from monai_ext.workflow.schema import COMMON
from monai_ext.workflow.thresholds import THRESHOLDS_FILE

Row = dict[str, Any]
Origin = str | Sequence[Path]

_COLUMNS = {"input", "output", "weights", "stem", "key"}  # by which the table is known as ours
_CSV: Any = {"newline": "", "encoding": "utf-8-sig"}
_NO_INPUT = re.compile(r"^\.|\.(csv|json|html)$")  # a run writes such files, perhaps among its data
_STAMPED_FILES = 10_000
_PROGRESS = ".progress"


def _digest(*parts: Any) -> str:
    return hashlib.blake2b(json.dumps(parts, default=str).encode(), digest_size=8).hexdigest()


def _stamp_of_tree(root: Path, without: Sequence[Path]) -> str:
    """For inputs that are rows of a table or records of a file, and so have no file of their own."""

    def files() -> Iterator[Path]:
        for folder, inner, names in os.walk(root):
            inner[:] = sorted(name for name in inner if name[0] != "." and Path(folder, name) not in without)
            yield from (Path(folder, name) for name in sorted(names) if not _NO_INPUT.search(name))

    return file_stamp([root] if root.is_file() else list(itertools.islice(files(), _STAMPED_FILES)), str(root))


def _entries(journal: Path) -> Iterator[list[Any]]:
    with open(journal) as lines, contextlib.suppress(ValueError):  # a kill may have cut the last line
        yield from map(json.loads, lines)


def read_rows(table: Path) -> list[Row]:
    """Of the table as we write it, at any size, or as a spreadsheet has saved it again. Empty for another's."""
    with contextlib.suppress(ValueError, csv.Error), open(table, **_CSV) as file:
        rows = csv.DictReader(file, restval="")
        if _COLUMNS.issubset(rows.fieldnames or ()):
            return [row for row in rows if row["input"]]
    with contextlib.suppress(DataError):
        header, body = read_table(table, sorted(_COLUMNS), []) or ([], [])
        if _COLUMNS.issubset(header):
            return [dict(zip(header, cells, strict=True)) for _, cells in body]
    return []


def left_out_id(row: Row) -> str:
    """Of the row of an input that got no prediction. Such a row has no key, and its stem may be another's too."""
    return f"/{row['input']}"


class SavedOutputs:
    """What `predictions/` holds for some inputs. It changes nothing, and every rank must build it.

    Each output has a key, which changes with its input, the model or the config.

    Args:
        run: the bundle's run, with its weights loaded.
        inputs: by the stem of its output, an input's files, or its name in a table.

    Attributes:
        done: by name, the rows of the items that a killed run of the same command has saved.
    """

    def __init__(self, run: Run, inputs: Mapping[str, Origin]) -> None:
        self.folder = run.output_dir / "predictions"
        self._table = run.output_dir / "predictions.csv"
        self._progress = run.output_dir / _PROGRESS
        self.stems = list(inputs)
        self._suffixes = run.task.suffixes
        self.tables = run.task.tables
        self._rows, self._journal = run.world.on_first(lambda: self._describe(run, inputs))
        self.done = run.world.on_first(self._read_journal)

    @staticmethod
    def has_journal(run: Run) -> bool:
        """Whether any call has left predictions unfinished. Every rank must call this."""
        return run.world.on_first(lambda: any((run.output_dir / _PROGRESS).glob("*/*.jsonl")))

    def _describe(self, run: Run, inputs: Mapping[str, Origin]) -> tuple[dict[str, Row], Path]:
        source = Path(str(run.settings.get("dataset_dir"))).expanduser().absolute()
        weights = run.model.files
        general = {"skip_bad_cases", *(setting.name for setting in COMMON)}
        if run.settings.get("weights_key"):
            general.remove("weights_key")
        if run.settings.get("amp", "auto") != "auto":
            general.remove("amp")
        config = {name: value for name, value in run.config.raw().items() if name not in general}
        thresholds = [folder / THRESHOLDS_FILE for folder in (*(path.parent for path in weights), run.model_dir)]
        method = _digest(file_stamp([*weights, run.model_dir / "plan.json", *thresholds]), config)
        are_files = inputs and not any(isinstance(given, str) for given in inputs.values())
        tree = None if are_files else _stamp_of_tree(source, [folder.absolute() for folder in run.written_folders()])
        rows: dict[str, tuple[PathLike, str]] = {}
        for stem, given in inputs.items():
            shown, stamp = (given, tree) if isinstance(given, str) else (given[0].absolute(), file_stamp(given))
            rows[stem] = shown, _digest(method, shown, stamp)
        rows |= dict.fromkeys(self.tables, (source, _digest(method, tree, rows)))
        common = {"output": None, "weights": "; ".join(str(path.absolute()) for path in weights)}
        common |= {"review": None, "reason": None}
        described = {stem: {"input": given, **common, "stem": stem, "key": key} for stem, (given, key) in rows.items()}
        return described, self._progress / _digest(method, source)

    def _files(self, stem: str) -> list[Path]:
        suffixes = [""] if stem in self.tables else self._suffixes
        return [path for suffix in suffixes if (path := self.folder / f"{stem}{suffix}").exists()]

    def _listed(self) -> dict[str, Row]:
        """The table's rows by their stems, or by `left_out_id`; none if the file is somebody else's."""
        rows = read_rows(self._table) if self._table.is_file() else []
        return {self._listed_stem(row) if row["key"] else left_out_id(row): row for row in rows}

    def _listed_stem(self, row: Row) -> str:
        """A spreadsheet saves `0007` as `7`, and leaves the name of its file alone."""
        stem = row["stem"].removeprefix("'")
        output = row["output"].removeprefix("'").partition("; ")[0]
        if output and not output.startswith(stem) and output not in self.tables:
            row["stem"] = stem = min((output.removesuffix(suffix) for suffix in self._suffixes), key=len, default=stem)
        return stem

    def _stale(self, listed: Mapping[str, Row], stems: Iterable[str]) -> list[str]:
        return [stem for stem in stems if listed.get(stem, {}).get("key") != self._rows[stem]["key"]]

    def _stem_of(self, name: str) -> str:
        """A frame's is its clip's."""
        return name if name in self._rows else name.rpartition("/")[0]

    def _read_journal(self) -> dict[str, Row | None]:
        done = {}
        current = self._rows.keys() - set(self._stale(self._listed(), self._rows))
        for name, key, row, has_file in (entry for path in self._journal.glob("*.jsonl") for entry in _entries(path)):
            stem = self._stem_of(name)
            is_there = not has_file or self._files(name) or any(map(Path.is_file, self._files(stem)))
            if stem in current and key == self._rows[stem]["key"] and is_there:
                done[name] = row
        return done
