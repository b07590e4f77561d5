"""What inference does around any bundle's inputs: naming their outputs, and going on past bad files."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from monai_ext.cases.folders import find_files
from monai_ext.cases.manifests import is_list, read_list
from monai_ext.cases.names import with_unique_names
from monai_ext.cases.problems import Problem, list_problems, warn_of
from monai_ext.cases.table import TEST, TRAIN, Case
from monai_ext.errors import DataError
from monai_ext.io.raster import RASTER_SUFFIXES, Source, is_raster, list_rasters, read_raster
from monai_ext.shared_work import map_shared
from monai_ext.utils.logs import announce, job_logger
from monai_ext.utils.paths import safe_name
from monai_ext.workflow.input_faults import NO_MEMORY, fault_of
from monai_ext.workflow.outputs import Outputs
from monai_ext.workflow.run import Run
from monai_ext.workflow.saved_outputs import Origin, SavedOutputs
from monai_ext.workflow.verdicts import REVIEW_FILE

logger = logging.getLogger(__name__)


def announce_left_out(problems: Sequence[Problem], usable: int) -> None:
    """Log the inputs that failed their check, and stop if none is `usable`."""
    if not usable:
        raise DataError(f"No input can be processed:\n{list_problems(problems)}")
    if problems:
        job_logger.warning("These inputs are left out:\n%s", list_problems(problems))


def finish_inference(
    run: Run, outputs: Outputs, problems: Sequence[Problem], origins: Mapping[str, Any] | None = None
) -> None:
    """Say where the predictions are, and last how many are to be reviewed. Every rank must call this.

    Raises:
        DataError: if there are none, or if inputs were left out without `skip_bad_cases`: those with `problems`, which
            failed their check and have their files among the `origins`, and those that failed later.
    """
    problems = outputs.finish(problems, origins)
    count = len(outputs.stems) - len(outputs.faults)
    if not count:
        raise DataError(f"No input can be processed:\n{list_problems(problems)}")
    logger.info("Wrote the predictions for %d input(s) to %s.", count, outputs.folder)
    report = run.output_dir / REVIEW_FILE
    where = report if report.is_file() else run.output_dir / "predictions.csv"
    tally = f"{outputs.tally}. See {where}."
    if problems:
        summary = f"{len(problems)} input(s) got no prediction; the other {count} did:\n{list_problems(problems)}"
        if not run.settings.get("skip_bad_cases"):
            raise DataError(f"{summary}\nFix them, or accept this with --skip_bad_cases true.\n{tally}")
        job_logger.warning("%s", summary)
    announce("%s", tally)


class CheckedInputs(Sequence[dict[str, Any]]):
    """The `run`'s inputs that can be processed. The others are logged at once, and again by `finish`, which fails.

    Attributes:
        cases: those that are still to do, after a killed run of the same command.
    """

    def __init__(self, run: Run, cases: Sequence[Case], problems: Sequence[Problem] = ()) -> None:
        self.run = run
        self.folder = run.output_dir / "predictions"
        run.protect_inputs([case.images[0] for case in cases])
        cases = with_unique_names(cases)
        examined = self._examine_all(self._unsaved(cases))
        found = [(case, examined.get(case.name, (None, ()))) for case in cases]
        self.cases = [case for case, (fault, _) in found if fault is None]
        self.problems = [*problems, *(Problem(case.name, fault) for case, (fault, _) in found if fault)]
        warn_of([Problem(case.name, note) for case, (_, notes) in found for note in notes], names=None)
        announce_left_out(self.problems, len(self.cases))
        self._left_out = {case.name: self._shown(case) for case, (fault, _) in found if fault}
        notes = {case.name: own for case, (fault, own) in found if fault is None}
        self.outputs = Outputs(run, {case.name: self.origin(case) for case in self.cases}, notes)
        self.cases = [self.cases[number] for number in self.outputs.pending(self.outputs.stems)]

    def _unsaved(self, cases: Sequence[Case]) -> list[Case]:
        """Without those that a killed run has checked and saved, since a check reads all of an input."""
        if not SavedOutputs.has_journal(self.run):
            return list(cases)
        origins = {}
        for case in cases:
            with contextlib.suppress(DataError):  # which its check will report
                origins[case.name] = self.origin(case)
        saved = SavedOutputs(self.run, origins).done
        return [case for case in cases if case.name not in saved]

    def origin(self, case: Case) -> Origin:
        """The input's files, or its name in a table."""
        return case.images

    def _shown(self, case: Case) -> Path | str | None:
        """What `predictions.csv` calls an input; None if even that cannot be read."""
        with contextlib.suppress(DataError, IndexError):
            origin = self.origin(case)
            return origin if isinstance(origin, str) else origin[0].absolute()
        return None

    def check(self, case: Case) -> Sequence[str] | None:
        """Raise `DataError` if the case cannot be processed. Return what to warn of, if anything."""
        raise NotImplementedError

    def _examine(self, case: Case) -> tuple[str | None, Sequence[str]]:
        try:
            return None, self.check(case) or ()
        except Exception as error:
            fault = fault_of(error)
            if fault is None:
                raise
            return fault, ()

    def _examine_all(self, cases: Sequence[Case]) -> dict[str, tuple[str | None, Sequence[str]]]:
        """Each case's fault and notes. One that lacked memory is tried again alone: another may have held it."""
        examined = {}
        for case, outcome in zip(cases, map_shared(self._examine, cases, self.run.world, "Checking"), strict=True):
            if outcome[0] == NO_MEMORY:
                (outcome,) = map_shared(self._examine, [case], self.run.world, "Checking")
            examined[case.name] = outcome
        return examined

    def __len__(self) -> int:
        return len(self.cases)

    def stem_of(self, index: int) -> str:
        """The stem of an item's output."""
        return self.cases[index].name

    def record(self, index: int) -> dict[str, Any]:
        return {"name": self.cases[index].name, "image": list(self.cases[index].images)}

    def finish(self) -> None:
        """Say where the predictions are, and fail if inputs were left out without `skip_bad_cases`."""
        finish_inference(self.run, self.outputs, self.problems, self._left_out)


def _listed_images(source: Path, split: str) -> list[Path]:
    """Those of a manifest's `split`, or all if it has no such rows. A row may be a folder of images."""
    cases = read_list(source).cases
    chosen = [case for case in cases if (case.split or TRAIN) == split] or cases
    paths = [case.images[0] for case in chosen]
    return list(
        dict.fromkeys(file for path in paths for file in (find_files(path, list_rasters) if path.is_dir() else [path]))
    )


def image_files(
    run: Run, root: Path, folders: Sequence[Path] = (), split: str = TEST
) -> tuple[list[str], Callable[[int], Source]]:
    """For `ImageInputs`: the images under `root`, or only under these `folders` of it, or of a manifest's `split`."""
    if is_list(root):
        paths = _listed_images(root, split)
    else:
        skipped = run.written_folders()
        paths = [path for folder in folders or [root] for path in find_files(folder, list_rasters, skipped)]
    if not paths:
        raise DataError(f"{root} holds no images ({', '.join(RASTER_SUFFIXES)}). Give the folder with them.")
    run.protect_inputs(paths)
    home = root if root.is_dir() else root.parent
    return [Path(os.path.relpath(path, home)).as_posix() for path in paths], paths.__getitem__


class ImageInputs(CheckedInputs):
    """Images from files, tables or packs. Each has its own `name`, and a `stem` for its output that no other has.

    Args:
        run: the bundle's run.
        names: of the images.
        source: gives an image, not yet decoded, by its number.
    """

    def __init__(self, run: Run, names: Sequence[str], source: Callable[[int], Source]) -> None:
        stems = self.stems(names)
        self._names = names
        self._source = source
        self._numbers = {stem: n for n, stem in enumerate(stems)}
        self._are_files = bool(names) and isinstance(source(0), Path)
        super().__init__(run, [Case(stem, (Path(stem),)) for stem in stems])

    @staticmethod
    def stems(names: Sequence[str]) -> list[str]:
        paths = [Path(name.replace("\\", "/")) for name in names]
        cases = [Case(safe_name(path.stem if is_raster(path) else path.name)[:200] or "_", (path,)) for path in paths]
        return [case.name for case in with_unique_names(cases)]

    def origin(self, case: Case) -> Origin:
        number = self._numbers[case.name]
        source = self._source(number) if self._are_files else None
        return [source] if isinstance(source, Path) else self._names[number]

    def decode(self, source: Source) -> Any:
        return read_raster(source)

    def check(self, case: Case) -> None:
        self.decode(self._source(self._numbers[case.name]))

    def named(self, index: int) -> tuple[Source, dict[str, str]]:
        """An image, not yet decoded, and the entries of its item that name it."""
        stem = self.cases[index].name
        return self._source(self._numbers[stem]), {"name": self._names[self._numbers[stem]], "stem": stem}

    def record(self, index: int) -> dict[str, Any]:
        return {"name": self._names[self._numbers[self.cases[index].name]]}
