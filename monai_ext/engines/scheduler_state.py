"""Resuming a learning rate scheduler, also in a run that has been made longer."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from typing import Any

from torch.optim.lr_scheduler import LambdaLR, LRScheduler

SCHEDULE_LENGTHS = ("T_max", "total_iters", "total_steps", "t_total")
_FROM_LENGTH = ("milestones", "_milestones", "step_size", "gamma", "T_0", "T_mult")  # as scripts often derive these


def _settings_of(state: dict[str, Any], names: Sequence[str]) -> list[Any]:
    """Those entries of a scheduler's state, and of the schedulers within it."""
    values = [state[name] for name in names if name in state]
    own = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    return own + [_settings_of(inner, names) for inner in state.get("_schedulers", ())]


def _steps_of(state: dict[str, Any]) -> int:
    return state["last_epoch"] if "last_epoch" in state else _steps_of(state["_schedulers"][0])


class SchedulerState:
    """A learning rate scheduler that may have been built for a longer run than the one it resumes.

    Its saved state would bring back the old length, and with it a rate of zero. So a scheduler of another length is
    stepped from its own start to the saved position instead.

    Attributes:
        is_replayed: that has been done, which undoes what any other scheduler has done to the rate.
    """

    def __init__(self, scheduler: LRScheduler) -> None:
        self.scheduler = scheduler
        self.is_replayed = False
        self._start = copy.deepcopy(scheduler.state_dict())
        self._built_with = _settings_of(self._start, _FROM_LENGTH)
        self._was_built_with = self._built_with  # the saved one, before any handler changed it
        self._rates = [group["lr"] for group in scheduler.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {**self.scheduler.state_dict(), "built_with": self._was_built_with}

    def _replay(self, steps: int) -> None:
        self.is_replayed = True
        self._was_built_with = self._built_with
        self.scheduler.load_state_dict(copy.deepcopy(self._start))
        for group, rate in zip(self.scheduler.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # about stepping without the optimizer
            for _ in range(steps - _steps_of(self._start)):
                self.scheduler.step()

    def follow_new_length(self) -> None:
        """After loading, in a run with another `max_epochs`, which a setting or a `LambdaLR`'s function may follow."""
        scheduler = self.scheduler
        loaded = scheduler.state_dict()
        holds_functions = any("lr_lambdas" in inner for inner in loaded.get("_schedulers", ()))
        is_built_alike = self._built_with in (self._was_built_with, _settings_of(loaded, _FROM_LENGTH))
        if holds_functions or not is_built_alike:
            self._replay(_steps_of(loaded))
        elif isinstance(scheduler, LambdaLR):
            groups = zip(scheduler.optimizer.param_groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True)
            for group, base, factor in groups:
                group["lr"] = base * factor(scheduler.last_epoch)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        saved = copy.deepcopy(saved)
        self._was_built_with = saved.pop("built_with", _settings_of(saved, _FROM_LENGTH))
        if _settings_of(saved, SCHEDULE_LENGTHS) == _settings_of(self._start, SCHEDULE_LENGTHS):
            self.scheduler.load_state_dict(saved)
        else:
            self._replay(_steps_of(saved))
