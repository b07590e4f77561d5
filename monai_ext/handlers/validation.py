"""Validation that does not miss the last epoch."""

from __future__ import annotations

from ignite.engine import Engine, Events
from monai import handlers


class ValidationHandler(handlers.ValidationHandler):
    """MONAI's `ValidationHandler`, which also validates after the last epoch when `interval` does not divide it.

    `validator`, `epoch_level` and `exec_at_start` are as in MONAI.
    """

    def attach(self, engine: Engine) -> None:
        super().attach(engine)
        engine.add_event_handler(Events.EPOCH_COMPLETED, self._catch_up)

    def _catch_up(self, engine: Engine) -> None:
        state = engine.state
        if state.epoch == state.max_epochs and (state.epoch if self.epoch_level else state.iteration) % self.interval:
            self(engine)
