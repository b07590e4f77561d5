"""The predictions of a run: which input gave which file, keeping what they replace, and going on after a kill."""

from __future__ import annotations

import contextlib
import csv
import hashlib
import json
import logging
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events
from monai.data import MetaTensor

from monai_ext.handlers.savers import set_aside
from monai_ext.io.formats import file_stamp
from monai_ext.utils.files import PathLike, read_text, write_csv, write_error
from monai_ext.utils.locking import locked
from monai_ext.workflow.run import Run
from monai_ext.workflow.schema import COMMON

Row = dict[str, Any]

logger = logging.getLogger(__name__)


def _digest(*parts: Any) -> str:
    return hashlib.blake2b(json.dumps(parts, default=str).encode(), digest_size=8).hexdigest()


class Outputs:
    """Claims the files in `predictions/` that some inputs will get, and lists them in `predictions.csv`.

    What stands there from other inputs, weights or settings is moved to `earlier/`. Every rank must build this.

    Args:
        run: the bundle's run, with its weights loaded.
        inputs: by the stem of its output, an input's file or folder, or its name in a table.

    Attributes:
        done: by name, the rows of the items that a killed run of the same command has saved.
    """

    def __init__(self, run: Run, inputs: Mapping[str, PathLike]) -> None:
        self.folder, self._table = run.output_dir / "predictions", run.output_dir / "predictions.csv"
        self._progress, self._world = run.output_dir / ".progress", run.world
        self._task, self._inputs, self.stems = run.task, inputs, list(inputs)
        self._journal, self.done = run.world.on_first(lambda: self._claim(run))
        self._own_journal = self._journal / f"{uuid.uuid4().hex}.jsonl"
        if self.done:
            logger.info("Going on after the %d prediction(s) that an earlier call has saved.", len(self.done))

    def _files(self, stem: str) -> list[Path]:
        suffixes = [""] if stem in self._task.tables else self._task.suffixes
        return [path for suffix in suffixes if (path := self.folder / f"{stem}{suffix}").exists()]

    def _listed(self) -> dict[str, Row]:
        rows = csv.DictReader(read_text(self._table).splitlines(keepends=True)) if self._table.exists() else ()
        return {row.get("stem", "").removeprefix("'"): row for row in rows}

    def _claim(self, run: Run) -> tuple[Path, dict[str, Row | None]]:
        source, weights = Path(str(run.settings.get("dataset_dir"))).absolute(), "; ".join(map(str, run.weights))
        general = {setting.name for setting in COMMON}
        method = _digest(file_stamp(run.weights), {k: v for k, v in run.config.raw().items() if k not in general})
        keys = {
            stem: _digest(method, file_stamp([given]) if isinstance(given, Path) else [source, given])
            for stem, given in self._inputs.items()
        }
        job = _digest(keys)
        rows = {stem: {"input": given, "key": keys[stem]} for stem, given in self._inputs.items()}
        rows |= {name: {"input": source, "key": job} for name in self._task.tables}
        with locked(self._progress):
            listed = self._listed()
            stale = [stem for stem, row in rows.items() if listed.get(stem, {}).get("key") != row["key"]]
            if files := [path for stem in stale for path in self._files(stem)]:
                kept = set_aside(run.output_dir, files)
                write_csv(kept / self._table.name, [listed[stem] for stem in stale if stem in listed])
            listed |= {stem: {"output": None, "weights": weights, "stem": stem, **rows[stem]} for stem in stale}
            self._save(listed)
        journal = self._progress / job
        if stale or not self.folder.exists():
            shutil.rmtree(journal, ignore_errors=True)
        done = dict(entry for path in journal.glob("*.jsonl") for entry in _entries(path))
        deleted = {stem for stem in done.keys() & rows if done[stem] is None and not self._files(stem)}
        return journal, {name: row for name, row in done.items() if name not in deleted}

    def _save(self, listed: Mapping[str, Row]) -> None:
        columns = ("input", "output", "weights", "stem", "key")
        write_csv(self._table, [{name: row.get(name) for name in columns} for row in listed.values()])

    def pending(self, names: Sequence[str]) -> list[int]:
        """The numbers of the items that are still to do. An engine needs one, so if none is, the last is repeated."""
        return [number for number, name in enumerate(names) if name not in self.done] or [len(names) - 1]

    def record(self, rows: Sequence[tuple[str, Row | None]]) -> None:
        """Note that these items are saved."""
        try:
            self._journal.mkdir(parents=True, exist_ok=True)
            with open(self._own_journal, "a") as file:
                file.writelines(json.dumps(entry) + "\n" for entry in rows)
        except OSError as error:
            raise write_error(self._own_journal, error) from error

    def finish(self) -> None:
        """Once every rank is done, enter the files in the table, and forget the progress."""

        def close() -> None:
            with locked(self._progress):
                listed = self._listed()
                for stem in listed.keys() & {*self._inputs, *self._task.tables}:
                    names = [path.relative_to(self.folder).as_posix() for path in self._files(stem)]
                    listed[stem]["output"] = "; ".join(names or self._task.tables)
                self._save(listed)
            shutil.rmtree(self._journal, ignore_errors=True)

        self._world.sum([0])
        self._world.on_first(close)


def placed(prediction: torch.Tensor, filename: PathLike, affine: Any = None) -> MetaTensor:
    """A prediction as stock transforms and writers expect it."""
    affine = torch.eye(4, dtype=torch.float64) if affine is None else torch.as_tensor(affine)
    return MetaTensor(prediction.as_subclass(torch.Tensor), affine, {"filename_or_obj": str(filename)})


def _entries(journal: Path) -> Iterator[tuple[str, Row | None]]:
    with open(journal) as lines, contextlib.suppress(ValueError):  # a kill may have cut the last line
        yield from map(json.loads, lines)


class PredictionSaver:
    """Saves each prediction of an evaluator, after all postprocessing. A subclass says how.

    Args:
        folder: where the files go.

    Attributes:
        outputs: if set, it is told of each item, so that a killed run can go on.
    """

    def __init__(self, folder: PathLike) -> None:
        self.folder, self._rows = Path(folder), list[tuple[str, Row | None]]()
        self.outputs: Outputs | None = None

    def save(self, sample: dict[str, Any]) -> Row | None:
        """Write the file of one item, whose `pred` is in `sample`. Return its row for `write_tables`, as JSON data."""
        raise NotImplementedError

    def write_tables(self, rows: list[Row]) -> None:
        """Write the files that cover all items."""

    def attach(self, engine: Any) -> None:
        engine.add_event_handler(Events.STARTED, self._rows.clear)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._add)
        engine.add_event_handler(Events.COMPLETED, self._finish)

    def _add(self, engine: Any) -> None:
        batch, output = engine.state.batch, engine.state.output
        if isinstance(output, list):
            samples = [{**item, **own} for item, own in zip(batch, output, strict=True)]
        else:
            samples = [{**{key: batch[key][n] for key in batch}, "pred": pred} for n, pred in enumerate(output["pred"])]
        rows = [(sample.get("stem") or sample["name"], self.save(sample)) for sample in samples]
        self._rows += [(name, row) for name, row in rows if row is not None]
        if self.outputs is not None:
            self.outputs.record(rows)

    def _finish(self, engine: Any) -> None:
        rows = [entry for rank in engine.world.gather_on_first(self._rows) for entry in rank]
        if self.outputs is not None and self.outputs.done:
            rows = list((dict.fromkeys(self.outputs.stems) | self.outputs.done | dict(rows)).items())
        engine.world.on_first(lambda: self.write_tables([row for _, row in rows if row is not None]))
