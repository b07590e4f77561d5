"""Running a gray network on color, and a color network on gray."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from monai.inferers import Inferer

from monai_ext.inferers.tiled import TiledInferer


class AnyChannelsInferer(Inferer):
    """Lets a network that keeps its `channels` restore an image with another number of them, one channel at a time.

    Args:
        inferer: what runs the network.
        channels: the network's. If it has several, each of the image's is repeated for it, and its outputs averaged.
        spatial_dims: the number of axes after the channel axis.
    """

    def __init__(self, inferer: Callable[..., torch.Tensor], channels: int, spatial_dims: int) -> None:
        self.inferer = inferer
        self.channels = channels
        self.axis = -1 - spatial_dims

    def __call__(self, inputs: torch.Tensor, network: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        if inputs.shape[self.axis] == self.channels:
            return self.inferer(inputs, network, *args, **kwargs)
        return self._joined(self.inferer(part, network, *args, **kwargs) for part in self._parts(inputs))

    def strips(self, inputs: torch.Tensor, network: Callable[..., Any]) -> Iterator[torch.Tensor]:
        """The same result in pieces, if the `inferer` is a `TiledInferer`."""
        assert isinstance(self.inferer, TiledInferer)
        if inputs.shape[self.axis] == self.channels:
            return self.inferer.strips(inputs, network)
        return map(
            self._joined, zip(*(self.inferer.strips(part, network) for part in self._parts(inputs)), strict=True)
        )

    def _parts(self, inputs: torch.Tensor) -> Iterator[torch.Tensor]:
        for channel in inputs.split(1, self.axis):
            yield channel if self.channels == 1 else torch.cat([channel] * self.channels, self.axis)

    def _joined(self, outputs: Iterable[torch.Tensor]) -> torch.Tensor:
        return torch.cat([output.mean(self.axis, keepdim=True) for output in outputs], self.axis)
