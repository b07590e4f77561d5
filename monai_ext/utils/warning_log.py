"""Keeps the package's warnings in a run's folder, so that the report has those of every rank and every start."""

from __future__ import annotations

import contextlib
import json
import logging
import time
from pathlib import Path
from typing import Any, NamedTuple

_MOST_MESSAGES = 10_000  # different ones, of one process

_package_logger = logging.getLogger("monai_ext")


class LoggedWarning(NamedTuple):
    """A `message`, with the `time` and `mode` in which it was last raised and all `ranks` that raised it."""

    message: str
    time: float
    mode: str
    ranks: list[int]
    is_current: bool


class _Recorder(logging.Handler):
    """Holds warnings back until it has a file, since a run that is refused must leave its folder as it was."""

    def __init__(self, mode: str) -> None:
        super().__init__(logging.WARNING)
        self.mode = mode
        self.start = time.time()
        self.rank = 0
        self.path: Path | None = None
        self._seen: set[str] = set()
        self._pending: list[dict[str, Any]] = []

    def emit(self, record: logging.LogRecord) -> None:
        if _package_logger.handlers == [self] and not logging.root.handlers and logging.lastResort is not None:
            logging.lastResort.handle(record)  # which Python itself does only while there is no handler at all
        message = record.getMessage()
        if len(self._seen) == _MOST_MESSAGES:
            message = f"There are over {_MOST_MESSAGES:,} different warnings. The others are only in the job's log."
        if message not in self._seen and len(self._seen) <= _MOST_MESSAGES:
            self._seen.add(message)
            self._pending.append({"time": record.created, "mode": self.mode, "message": message})
            self.flush()

    def flush(self) -> None:
        if self.path is None or not self._pending:
            return
        # The break comes first, so that it ends a line which a kill has cut short.
        lines = "".join(f"\n{json.dumps({**entry, 'rank': self.rank})}" for entry in self._pending)
        with contextlib.suppress(OSError):  # a full disk must not end the run here; the next warning tries again
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with open(self.path, "ab", buffering=0) as file:
                file.write(lines.encode())
            self._pending = []


def _recorders() -> list[_Recorder]:
    return [handler for handler in _package_logger.handlers if isinstance(handler, _Recorder)]


def start_recording(mode: str) -> None:
    """Begin to collect the warnings of a run in this `mode`, in place of any earlier run's. Inference has no report."""
    stop_recording()
    if mode != "inference":
        _package_logger.addHandler(_Recorder(mode))


def save_recording(log_dir: Path, rank: int) -> None:
    """Append what was collected, and from now on each new warning, to this rank's file. Forked workers do so too."""
    for recorder in _recorders():
        recorder.path = log_dir / f"warnings_{rank}.jsonl"
        recorder.rank = rank
        recorder.flush()


def stop_recording() -> None:
    for recorder in _recorders():
        _package_logger.removeHandler(recorder)
        recorder.path = None


def read_warnings(log_dir: Path) -> list[LoggedWarning]:
    """Each message once, in the order of their latest times. Those since `start_recording` are current."""
    start = min((recorder.start for recorder in _recorders()), default=time.time())
    entries = []
    for path in log_dir.glob("warnings_*.jsonl"):
        for line in path.read_bytes().splitlines():
            with contextlib.suppress(ValueError, KeyError, TypeError):
                entry = json.loads(line)
                entries.append((float(entry["time"]), str(entry["message"]), str(entry["mode"]), int(entry["rank"])))
    found: dict[str, LoggedWarning] = {}
    for when, message, mode, rank in sorted(entries):
        ranks = found.pop(message).ranks if message in found else []
        found[message] = LoggedWarning(message, when, mode, sorted({*ranks, rank}), when >= start)
    return list(found.values())
