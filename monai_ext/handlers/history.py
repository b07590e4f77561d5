"""A run's curves, with each step exactly once however often the run is resumed."""

from __future__ import annotations

import csv
import importlib.util
import logging
import os
from pathlib import Path
from typing import Any

from ignite.engine import Engine, Events

from monai_ext.handlers.reading import further_losses, latest_loss, scalar_metrics
from monai_ext.utils.files import PathLike, csv_line, write_error

logger = logging.getLogger(__name__)


class _Table:
    """A CSV file that grows by rows and can be cut back to an earlier length."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = 0
        self._pending: list[str] = []
        self._columns: list[str] = []
        self._left_out: set[str] = set()

    def add(self, row: dict[str, Any]) -> None:
        if not self.size and not self._pending:
            self._columns = list(row)
            self._pending.append(csv_line(self._columns))
        elif not self._columns:  # checkpoints hold the file's length, so a resumed run cannot widen it
            with open(self.path, newline="", encoding="utf-8") as file:
                self._columns = [name.removeprefix("'") for name in next(csv.reader(file))]
        if new := [name for name in row if name not in self._columns and name not in self._left_out]:
            logger.warning("%s has no column for %s, which the run began without.", self.path, ", ".join(new))
            self._left_out.update(new)
        self._pending.append(csv_line([row.get(name) for name in self._columns]))

    def cut(self, size: int) -> None:
        self.size = size if self.path.exists() and self.path.stat().st_size >= size else 0
        self._pending = []

    def flush(self) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with open(self.path, "ab") as file:
                file.truncate(self.size)
                file.write("".join(self._pending).encode())
                file.flush()
                os.fsync(file.fileno())
            self.size = self.path.stat().st_size
            self._pending = []
        except OSError as error:
            raise write_error(self.path, error) from error


class HistoryHandler:
    """Writes `train.csv` (a row per step) and `validation.csv`, and TensorBoard events if that is installed.

    What was written after the checkpoint that a run resumes from is dropped, since those steps are made again.

    Args:
        log_dir: the folder for all of them.
        evaluator: its scores are recorded after each validation, at the trainer's step.
        tensorboard: false turns the events off.
    """

    def __init__(self, log_dir: PathLike, evaluator: Engine | None = None, tensorboard: bool = True) -> None:
        self.log_dir = Path(log_dir)
        self.evaluator = evaluator
        self.tensorboard = tensorboard and importlib.util.find_spec("tensorboard") is not None
        self._tables = {name: _Table(self.log_dir / f"{name}.csv") for name in ("train", "validation")}
        self._writer: Any = None

    def attach(self, engine: Any) -> None:
        if engine.state.rank > 0:
            return
        engine.add_event_handler(Events.STARTED, self._open)
        engine.add_event_handler(Events.ITERATION_COMPLETED, self._step)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._flush)
        engine.add_event_handler(Events.COMPLETED | Events.TERMINATE, self._close)
        if self.evaluator is not None:
            self.evaluator.add_event_handler(Events.COMPLETED, self._validated, engine)

    def state_dict(self) -> dict[str, int]:
        self._flush()
        return {name: table.size for name, table in self._tables.items()}

    def load_state_dict(self, state: dict[str, int]) -> None:
        for name, table in self._tables.items():
            table.cut(state[name])

    def _open(self, engine: Any) -> None:
        self._flush()
        if self.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(str(self.log_dir), purge_step=engine.state.iteration + 1)

    def _flush(self) -> None:
        for table in self._tables.values():
            table.flush()
        if self._writer is not None:
            self._writer.flush()

    def _close(self) -> None:
        self._flush()
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def _record(self, table: str, trainer: Any, values: dict[str, float]) -> None:
        step = trainer.state.iteration
        self._tables[table].add({"step": step, "epoch": trainer.state.epoch, **values})
        for name, value in values.items() if self._writer is not None else ():
            self._writer.add_scalar(f"{table}/{name}", value, step)

    def _step(self, engine: Any) -> None:
        rate = float(engine.optimizer.param_groups[0]["lr"])
        self._record("train", engine, {"loss": latest_loss(engine), "learning_rate": rate, **further_losses(engine)})

    def _validated(self, evaluator: Any, trainer: Any) -> None:
        self._record("validation", trainer, scalar_metrics(evaluator))
        self._flush()
