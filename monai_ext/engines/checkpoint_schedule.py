"""When a checkpoint is due: often where that is cheap, and never so often that the run waits much."""

from __future__ import annotations

import statistics
import time
from typing import Any

from monai.handlers import ValidationHandler

from monai_ext.engines.parts import attached
from monai_ext.utils import settings

_USUAL_SECONDS = 600.0
_LONGEST_SECONDS = 3600.0  # however slow saving is
_BEFORE_VALIDATION_SECONDS = 30.0  # nothing can be saved during one, and it may outlast a scheduler's grace period
_CHEAP_SECONDS = 0.5  # a checkpoint that takes less is written after every epoch
_SAVING_SHARE = 0.01  # of the time. Saves at a best score, at a stop and at the end come on top
_FREE_SECONDS = 1.0  # of saving, before that share counts


class CheckpointSchedule:
    """Tells between the steps of a `trainer` whether to save. An `interval` in steps, and `seconds`, always hold.

    Attributes:
        saved_step: that of the newest checkpoint; -1 before the first.
    """

    def __init__(self, trainer: Any, interval: int | None, seconds: float | None) -> None:
        self.trainer = trainer
        self.interval = None if interval is None else settings.integer("checkpoint_interval", interval)
        self.seconds = None if settings.literal(seconds) is None else settings.positive("checkpoint_seconds", seconds)
        self.saved_step = -1
        self._start = time.monotonic()
        self._saved_time = self._start
        self._costs: list[float] = []
        self._usual_cost = 0.0

    def mark_saved(self) -> None:
        """Note that the trainer's present state is on the disk."""
        self.saved_step = self.trainer.state.iteration
        self._saved_time = time.monotonic()

    def count_save(self, seconds: float) -> None:
        """Note how long a save took. The median counts, so that one stall of the disk does not hold off the next."""
        self._costs.append(seconds)
        self._usual_cost = statistics.median_low(self._costs)

    def _validation_follows(self) -> bool:
        """Whether the next update is the last of an epoch that will be validated."""
        trainer = self.trainer
        state = trainer.state
        if state.epoch_length is None or state.epoch_length - trainer.steps_in_epoch > trainer.accumulation_steps:
            return False
        for handler in attached(trainer):
            if isinstance(handler, ValidationHandler):
                count = state.epoch if handler.epoch_level else state.epoch * state.epoch_length
                if count % handler.interval == 0 or state.epoch == state.max_epochs:
                    return True
        return False

    def is_due(self) -> bool:
        now = time.monotonic()
        unsaved = now - self._saved_time
        step = self.trainer.state.iteration
        if self.saved_step < 0 or unsaved >= (self.seconds or _LONGEST_SECONDS):
            return True
        if self.interval and step // self.interval > self.saved_step // self.interval:
            return True
        if self._usual_cost * len(self._costs) > _FREE_SECONDS + _SAVING_SHARE * (now - self._start):
            return False
        if not (self.interval or self.trainer.steps_in_epoch) and self._usual_cost < _CHEAP_SECONDS:
            return True
        if unsaved >= _BEFORE_VALIDATION_SECONDS and self._validation_follows():
            return True
        return not self.seconds and unsaved >= _USUAL_SECONDS
