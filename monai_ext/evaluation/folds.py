"""`monai-ext cross-validate`: which folds a data set has, and training them one after the other."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from monai_ext.cases.manifests import is_list, read_list
from monai_ext.cases.splits import FOLDS, SPLIT_FILES
from monai_ext.cases.table import TEST
from monai_ext.errors import DataError, ResumeError, SettingError
from monai_ext.evaluation.fold_sizes import first_begun, settings_like
from monai_ext.evaluation.last_weights import is_finished
from monai_ext.evaluation.launching import Bundle, verbatim
from monai_ext.models.files import read_record
from monai_ext.utils.files import read_json
from monai_ext.utils.locking import locked
from monai_ext.utils.paths import locate

_TRY_AGAIN = 75  # the exit code of a training at its time limit

logger = logging.getLogger(__name__)


def _count_in(path: Path) -> int:
    content = read_json(path)
    return len(content) if isinstance(content, list) else 1


def find_folds(data: Path, split_file: str | None) -> tuple[list[int], str | None]:
    """The folds' numbers, and the `split_file` that gives them: the given one, the data set's own, or seeded ones."""
    if split_file not in (None, "seeded"):
        path = Path(str(split_file)).expanduser()
        beside = (data.parent if data.is_file() else data) / path
        if (count := _count_in(path if path.exists() or not beside.exists() else beside)) < 2:
            raise SettingError(f"{split_file} holds one split. Give a list of folds, or --split_file seeded.")
        return list(range(count)), split_file
    if split_file is None:
        files = [file for name in SPLIT_FILES if (file := locate(data, name)).is_file()]
        if files and (count := _count_in(files[0])) > 1:
            return list(range(count)), str(files[0].absolute())
        source = data if data.is_file() else locate(data, "dataset.json")
        entries = read_list(source).cases if is_list(source) and not files else []
        numbers = sorted({e.fold for e in entries if e.fold is not None and e.fold >= 0 and e.split != TEST})
        if len(numbers) > 1:
            return numbers, None
        logger.info("%s has no folds, so %d seeded ones are used, in place of any single split.", data, FOLDS)
    return list(range(FOLDS)), "seeded"


@dataclass
class CrossValidation:
    """The folds of a `bundle` on `data`, each in `output/fold_<number>`, trained with the command-line `flags`.

    The first fold to begin is planned as any run is. The others take its number of steps and its plan's sizes.
    """

    bundle: Bundle
    data: Path
    output: Path
    split_file: str | None = None
    flags: Sequence[str] = ()
    processes: int = 1

    def __post_init__(self) -> None:
        self.numbers, self.split_file = find_folds(self.data, self.split_file)
        self.folders = {number: self.output / f"fold_{number}" for number in self.numbers}
        given = {flag.partition("=")[0].replace("-", "_") for flag in self.flags}
        if own := sorted(given & {"__fold", "__config_file", "__model_dir", "__weights"}):
            raise SettingError(f"--{own[0][2:]} is set for each fold. Use --folds for some, and --overlay for configs.")
        has_cache = "cache_dir" in read_record(self.bundle.files("train")[0]) and "__cache_dir" not in given
        self._cache = self.output / "cache" if has_cache else None

    def _launch(self, number: int, end: float | None, like: Path | None = None) -> int:
        """Run a fold's training until the monotonic time `end`, as long and as large as the fold `like`."""
        paths = {"dataset_dir": self.data, "output_dir": self.folders[number], "cache_dir": self._cache}
        quoted = {name: verbatim(path) for name, path in {**paths, "split_file": self.split_file}.items() if path}
        settings: dict[str, object] = {**quoted, "fold": number}
        if end is not None:
            settings["time_limit"] = max(1e-3, round(end - time.monotonic(), 3))
        if like is not None:
            logger.info("It takes its number of steps and its plan's sizes from %s.", like)
            settings |= {name: verbatim(value) for name, value in settings_like(like).items()}
        flags = [f"--{name}={value}" for name, value in settings.items()]
        return self.bundle.run("train", flags=[*flags, *self.flags], processes=self.processes)

    def _train(self, number: int, end: float | None, may_be_parallel: bool) -> int:
        """Resume a fold, or begin it like one that has begun. Of jobs that find none, one plans and the others wait."""
        own = self.folders[number]
        if any((own / "models").glob("*.pt")):
            return self._launch(number, end)
        # A fold that stopped before its first checkpoint is planned anew, unless another job may be following it.
        others = [folder for folder in self.folders.values() if folder != own or may_be_parallel]
        while (like := first_begun(others)) is None:
            with contextlib.suppress(ResumeError), locked(self.output / ".planning"):
                return self._launch(number, end, first_begun(others))
            if end is not None and time.monotonic() > end:
                return _TRY_AGAIN
        return self._launch(number, end, like)

    def train(self, numbers: Sequence[int] | None = None, time_limit: float | None = None) -> int:
        """Start or resume these folds, by default all, within `time_limit` seconds. Return the exit code."""
        if unknown := [number for number in numbers or () if number not in self.numbers]:
            raise SettingError(f"--folds has {unknown[0]}, and {self.data} has the folds {self.numbers}.")
        end = None if time_limit is None else time.monotonic() + time_limit
        has_worked = False
        for number in numbers or self.numbers:
            if end is not None and time.monotonic() >= end and has_worked:  # every call makes progress
                return _TRY_AGAIN
            logger.info("Fold %d, in %s.", number, self.folders[number])
            with contextlib.suppress(DataError):  # training gets round a damaged checkpoint
                has_worked |= not is_finished(self.folders[number])
            if code := self._train(number, end, may_be_parallel=bool(numbers)):
                return code
        return 0

    def unfinished(self) -> list[int]:
        return [number for number, folder in self.folders.items() if not is_finished(folder)]
