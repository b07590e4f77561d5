"""The predictions of a run: listing which input gave which file, and keeping what they replace."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from monai.data import MetaTensor

from monai_ext.cases.problems import Problem
from monai_ext.errors import DataError, abbreviate
from monai_ext.handlers.savers import set_aside
from monai_ext.reports.wording import counted
from monai_ext.utils.files import PathLike, remove_partial_versions, write_csv, write_error
from monai_ext.utils.locking import locked
from monai_ext.workflow.input_faults import NO_MEMORY
from monai_ext.workflow.run import Run
from monai_ext.workflow.saved_outputs import Origin, Row, SavedOutputs, left_out_id
from monai_ext.workflow.verdicts import NO_CHECKS, Verdict, VerdictFolder, tally_of

_PATIENCE_SECONDS = 600.0  # another job may be moving or listing very many files

logger = logging.getLogger(__name__)


def _delete(path: Path, kept: set[Path]) -> None:
    """Delete a file, or a folder of frames. What is `kept` there, and any inner folder, is of another clip."""
    if not path.is_dir():
        path.unlink()
        return
    for inner in list(path.iterdir()):
        if inner not in kept and not inner.is_dir():
            inner.unlink()
    with contextlib.suppress(OSError):
        path.rmdir()


class Outputs(SavedOutputs):
    """The files in `predictions/` that some inputs will get, and their list in `predictions.csv`.

    Attributes:
        earlier: the folder to which this call has moved what it replaces, if any.
        faults: by its stem, why an input failed after its check. Each rank has only its own until `share_faults`.
        notes: by its stem, the warnings about an input.
        tally: once it is finished, says how many of this call's results a person should look at.
    """

    def __init__(
        self, run: Run, inputs: Mapping[str, Origin], notes: Mapping[str, Sequence[str]] | None = None
    ) -> None:
        super().__init__(run, inputs)
        self.notes = {stem: own for stem, own in (notes or {}).items() if own}
        self.tally = ""
        self._verdicts = VerdictFolder(run.output_dir, run.task.judges_results)
        self._unchecked = NO_CHECKS if run.task.judges_results else ""
        if self.done:
            logger.info("Going on after the %d prediction(s) that an earlier call has saved.", len(self.done))
        self._world = run.world
        self.earlier: Path | None = None
        self.faults: dict[str, str] = {}
        self._own_journal = self._journal / f"{uuid.uuid4().hex}.jsonl"
        run.outputs = self
        if run.mode == "inference" and not str(run.config.raw("evaluator#_target_")).endswith("make_evaluator"):
            self.claim()  # which that evaluator does when it starts

    @contextlib.contextmanager
    def claimed(self, stems: Iterable[str]) -> Iterator[None]:
        """Move what other inputs, weights or settings gave under these stems to `earlier/`, and keep other jobs out."""
        with locked(self._progress, _PATIENCE_SECONDS):
            listed = self._listed()
            stale = self._stale(listed, stems)
            files = [path for stem in stale for path in self._files(stem)]
            if not listed and self._table.exists():  # somebody else's
                files += [self._table, *self._verdicts.summaries()]
            elif not self._verdicts.folder.is_dir():  # so they cannot be written again
                files += self._verdicts.summaries()
            rows = [listed[stem] for stem in stale if stem in listed]
            if files:
                self.earlier = kept = set_aside(self.folder.parent, files)
                if rows:
                    write_csv(kept / self._table.name, rows)
                    self._verdicts.write_summaries(rows, self._verdicts.read(rows), kept)
            self._verdicts.forget([row["key"] for row in rows])
            if stale:
                write_csv(self._table, list((listed | {stem: self._rows[stem] for stem in stale}).values()))
            yield

    def claim(self) -> None:
        """Make room for all outputs. Every rank must call this."""

        def claim_all() -> None:
            with self.claimed(self._rows):
                for stem, notes in self.notes.items():
                    if not self._verdicts.has(self._rows[stem]["key"]):
                        self.keep_verdict(stem, Verdict(list(notes), self._unchecked))

        self._world.on_first(claim_all)

    def has_namesakes(self) -> bool:
        """Whether inputs in different folders have the same name."""
        return len({Path(self._rows[stem]["input"]).name for stem in self.stems}) < len(self.stems)

    def pending(self, names: Sequence[str]) -> list[int]:
        """The numbers of the items that are still to do. An engine needs one, so if none is, the last is repeated."""
        return [number for number, name in enumerate(names) if name not in self.done] or [len(names) - 1]

    def record(self, rows: Sequence[tuple[str, Row | None]]) -> None:
        """Note that these items are saved."""
        entries = [(name, self._rows[self._stem_of(name)]["key"], row, bool(self._files(name))) for name, row in rows]
        try:
            self._journal.mkdir(parents=True, exist_ok=True)
            with open(self._own_journal, "a") as file:
                file.writelines(json.dumps(entry) + "\n" for entry in entries)
        except OSError as error:
            raise write_error(self._own_journal, error) from error

    def keep_verdict(self, stem: str, verdict: Verdict) -> None:
        """For the tables and the report, which `finish` writes."""
        if stem in self._rows:
            self._verdicts.keep(self._rows[stem]["key"], verdict)

    def leave_out(self, stem: str, fault: str) -> None:
        """Note that an input has failed. `finish` deletes what has been written for it."""
        if stem not in self.done:
            self.faults[stem] = f"{self._rows[stem]['input']}: {fault}" if fault == NO_MEMORY else fault
            logger.warning("%s is left out. %s", stem, self.faults[stem])

    def share_faults(self) -> None:
        """Give each rank the `faults` of all, in the inputs' order. Every rank must call this."""
        found: dict[str, str] = {}
        for faults in self._world.gather(self.faults):
            found = faults | found
        self.faults = {stem: found[stem] for stem in self.stems if stem in found}

    def _discard_failed(self, listed: dict[str, Row]) -> None:
        """Delete the files and rows of the inputs that failed, but not a whole result of an earlier, equal call."""
        kept = {path for stem in self._rows if stem not in self.faults for path in self._files(stem)}
        for stem in self.faults:
            whole = {self.folder / name for name in listed[stem]["output"].split("; ") if name}
            for path in set(self._files(stem)) - kept - whole:
                _delete(path, kept)
            if not whole:
                self._verdicts.forget([listed.pop(stem)["key"]])

    def _tidy(self) -> None:
        """Delete the half-written files of killed calls."""
        written = [path for stem in self._rows for path in self._files(stem)]
        frames = [path for folder in written if folder.is_dir() for path in folder.iterdir()]
        remove_partial_versions([self._table, *written, *frames])

    def _left_out_rows(self, problems: Sequence[Problem], origins: Mapping[str, Any]) -> Iterator[Row]:
        for stem, text in problems:
            given = self._rows[stem]["input"] if stem in self._rows else origins.get(stem or "")
            verdict = Verdict([f"There is no prediction. {text}"])
            yield {"input": given or stem, "output": None, **verdict.cells(), "stem": stem or "", "key": None}

    def _enter_left_out(self, listed: dict[str, Row], left_out: Iterable[Row]) -> None:
        """Such a row stays until its input gets a prediction, or is gone."""
        predicted = {left_out_id(self._rows[stem]) for stem in self.stems if stem not in self.faults}
        for name, row in list(listed.items()):
            if not row["key"] and (name in predicted or not os.path.exists(row["input"])):
                del listed[name]
        for row in left_out:
            listed[left_out_id(row)] = listed.get(left_out_id(row), {}) | row

    def _write_tables(self, listed: dict[str, Row]) -> str:
        """Enter this call's verdicts, and return their `tally`."""
        verdicts = self._verdicts.read(listed.values())
        lacking = Verdict(caveat=self._unchecked)
        own = {stem: verdicts.get(listed[stem]["key"], lacking) for stem in self.stems if stem not in self.faults}
        for stem, verdict in own.items():
            listed[stem] |= verdict.cells()
        write_csv(self._table, list(listed.values()))
        self._verdicts.write_summaries(listed.values(), verdicts, self._table.parent)
        return tally_of(own.values())

    def _close(self, left_out: Iterable[Row]) -> str:
        with locked(self._progress, _PATIENCE_SECONDS):
            listed = self._listed()
            if taken := self._stale(listed, self.stems):
                raise DataError(
                    f"Another job has claimed {abbreviate(taken)} in {self.folder} meanwhile, so those files may be "
                    "from either. Run both again, each with an output_dir of its own."
                )
            if self.faults:
                self._discard_failed(listed)
            tables = [table for table in self.tables if self._files(table)]
            for stem in self._rows.keys() - self.faults.keys() - set(self._stale(listed, self.tables)):
                names = [path.relative_to(self.folder).as_posix() for path in self._files(stem)]
                listed[stem]["output"] = "; ".join(names or tables)
                if stem in self.tables and not names:
                    del listed[stem]
            self._enter_left_out(listed, left_out)
            tally = self._write_tables(listed)
            self._tidy()
        shutil.rmtree(self._journal, ignore_errors=True)
        return tally

    def finish(self, problems: Sequence[Problem] = (), origins: Mapping[str, Any] | None = None) -> list[Problem]:
        """Once every rank is done, enter the files and verdicts in the tables, and forget the progress.

        Args:
            problems: of the inputs that failed their check. They are returned, with those that failed later.
            origins: by its stem, the file of such an input.
        """
        self.share_faults()
        problems = [*problems, *(Problem(stem, fault) for stem, fault in self.faults.items())]
        self.tally = self._world.on_first(lambda: self._close(self._left_out_rows(problems, origins or {})))
        if problems:
            self.tally += f", and {counted(len({one.case for one in problems}), 'input')} got none"
        return problems


def placed(prediction: torch.Tensor, filename: PathLike, affine: Any = None) -> MetaTensor:
    """A prediction as stock transforms and writers expect it."""
    affine = torch.eye(4, dtype=torch.float64) if affine is None else torch.as_tensor(affine)
    return MetaTensor(prediction.as_subclass(torch.Tensor), affine, {"filename_or_obj": str(filename)})
