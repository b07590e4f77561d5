"""Test-time augmentation: averaging a network's outputs over flips of its input."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from monai.inferers import Inferer

from monai_ext.utils import settings


class MirroredInferer(Inferer):
    """Runs `inferer` on every combination of flips along `axes`, and averages the results, flipped back.

    Args:
        inferer: such as a sliding window.
        axes: spatial axes, counted from 0. With none, this is `inferer` itself.
    """

    def __init__(self, inferer: Callable[..., Any], axes: Sequence[int] = ()) -> None:
        self.inferer = inferer
        dims = sorted({2 + settings.integer("mirror_axes", axis, 0) for axis in axes})
        self._flips = [flip for count in range(len(dims)) for flip in itertools.combinations(dims, count + 1)]

    def __call__(self, inputs: torch.Tensor, network: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        total = self.inferer(inputs, network, *args, **kwargs)
        if not self._flips:
            return total
        total = total.clone() if total.requires_grad or total is inputs else total
        for flip in self._flips:
            logits = self.inferer(inputs.flip(flip), network, *args, **kwargs)
            for channel in range(logits.shape[1]):  # flipping all at once would make a third copy
                total.narrow(1, channel, 1).add_(logits.narrow(1, channel, 1).flip(flip).to(total.device))
            del logits
        return total.div_(len(self._flips) + 1)
