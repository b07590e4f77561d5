"""Where a transform's draws come from when nobody has seeded it."""

from __future__ import annotations

import traceback
from typing import Any

import numpy as np
import torch
from monai.transforms import Compose, Randomizable
from monai.utils import get_seed


def _position(rng: np.random.RandomState) -> tuple[bytes, int]:
    state: Any = rng.get_state()
    return state[1][:4].tobytes(), state[2]


def _is_compose_being_built() -> bool:
    """It seeds its transforms, which is not the user's wish for the same draws in every worker."""
    return any(frame.f_code is Compose.__init__.__code__ for frame, _ in traceback.walk_stack(None))


class GloballyRandomizable(Randomizable):
    """Follows torch's global generator until it is given a seed, a state or a generator of its own.

    Every loader seeds that generator by worker and epoch, while torch's own copies `R` into each worker unchanged.
    """

    _unseeded_at: tuple[bytes, int] | None = None
    _composed: np.random.RandomState | None = None

    def unseed(self) -> None:
        """Take a generator that is not the class's, which all transforms share, and leave it unused."""
        self.R = np.random.RandomState()
        self._following = np.random.RandomState(0)
        self._unseeded_at = _position(self.R)

    def set_random_state(self, seed: int | None = None, state: np.random.RandomState | None = None) -> Any:
        super().set_random_state(seed, state)
        if _is_compose_being_built():
            self._composed, self._unseeded_at = self.R, _position(self.R) if get_seed() is None else None
        return self

    def _is_unseeded(self) -> bool:
        is_a_workers_copy = self.R is self._composed and torch.utils.data.get_worker_info() is not None
        return is_a_workers_copy or self._unseeded_at == _position(self.R)

    def generator(self) -> np.random.RandomState:
        """For one call's draws."""
        if not self._is_unseeded():
            return self.R
        self._following.seed(torch.randint(2**32, (2,), device="cpu").tolist())
        return self._following

    def own_generator(self) -> np.random.RandomState:
        """`R`, from which all further draws come, so that its state is all that there is to save."""
        if self._is_unseeded():
            with torch.random.fork_rng(devices=[]):
                self.R = np.random.RandomState(self.generator().randint(2**32, size=2))
                self._composed = None
        return self.R
