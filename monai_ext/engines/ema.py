"""An exponential moving average of a network's weights."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from monai_ext.utils import settings
from monai_ext.utils.weights import unwrap


class WeightAverage:
    """Keeps an averaged copy of a network, buffers included. Give it to the trainer as `ema`, and validate `.network`.

    After update n (from 0) the average keeps the share min(`decay`, n / (n + 9)) of its old value, so it follows the
    network closely at first and a short run does not average in the random initial weights.

    Args:
        network: the network to follow.
        decay: from 0 (a plain copy) to 1.

    Attributes:
        network: the averaged copy.
    """

    def __init__(self, network: nn.Module, decay: float = 0.999) -> None:
        self.decay = settings.number("The EMA decay", decay, 0, 1)
        self._source = unwrap(network)
        self.network = copy.deepcopy(self._source).requires_grad_(False).eval()
        self.updates = 0

    def reset(self) -> None:
        """Start again from the network's present weights."""
        self.network.load_state_dict(self._source.state_dict())
        self.updates = 0

    @torch.no_grad()
    def update(self) -> None:
        """Fold in the network's present weights."""
        averaged = []
        current = []
        ours, theirs = ([*net.parameters(), *net.buffers()] for net in (self.network, self._source))
        for mean, value in zip(ours, theirs, strict=True):
            if mean.is_floating_point():
                averaged.append(mean)
                current.append(value)
            else:
                mean.copy_(value)
        decay = min(self.decay, self.updates / (self.updates + 9))
        get_ema_multi_avg_fn(decay)(averaged, current, self.updates)
        self.updates += 1

    def state_dict(self) -> dict[str, Any]:
        # Checkpoints hold these keys, which is why this class is not torch's AveragedModel.
        return {"network": self.network.state_dict(), "updates": self.updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        self.updates = state["updates"]
