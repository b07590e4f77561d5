"""Running a gray network on color, and a color network on gray."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from monai.inferers import Inferer


class AnyChannelsInferer(Inferer):
    """Lets a network that keeps its `channels` restore an image with another number of them, one channel at a time.

    Args:
        inferer: what runs the network.
        channels: the network's. If it has several, each of the image's is repeated for it, and its outputs averaged.
        spatial_dims: the number of axes after the channel axis.
    """

    def __init__(self, inferer: Callable[..., torch.Tensor], channels: int, spatial_dims: int) -> None:
        self.inferer, self.channels, self.axis = inferer, channels, -1 - spatial_dims

    def __call__(self, inputs: torch.Tensor, network: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        if inputs.shape[self.axis] == self.channels:
            return self.inferer(inputs, network, *args, **kwargs)
        parts = (torch.cat([channel] * self.channels, self.axis) for channel in inputs.split(1, self.axis))
        outputs = [self.inferer(part, network, *args, **kwargs).mean(self.axis, keepdim=True) for part in parts]
        return torch.cat(outputs, self.axis)
