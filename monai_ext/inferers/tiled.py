"""Running an upscaler on a 2D image or a volume of any size, one tile at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from monai.inferers import Inferer

from monai_ext.errors import SettingError
from monai_ext.inferers.progress import Progress
from monai_ext.utils import settings
from monai_ext.utils.weights import unwrap

_UNKNOWN = 32  # the margin and the multiple for a network that does not state its own

Tile = tuple[Sequence[int], torch.Tensor]  # a corner in the input, and the output for the middle that begins there


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def multiple_of(network: Any) -> int:
    """What the sides of a network's input must be multiples of."""
    return getattr(network, "multiple", _UNKNOWN)


class TiledInferer(Inferer):
    """Gives the network tiles with a margin of context, and keeps only their middles, so that no seam shows.

    For a network that sees no farther than the margin, the result is that of one pass over the whole image, which
    blending overlapping windows, as MONAI's sliding window does, cannot give. It is put together on the CPU.
    An image that takes long has its progress logged.

    Args:
        scale: how much the network enlarges each of the input's last axes.
        tile_size: the side of a tile's middle, in input pixels.
        margin: the context on each side of a tile, in input pixels; by default the network's `reach`, else 32.
        multiple: tiles start at multiples of this, and are padded to them. By default the network's, else 32.

    Example:
        >>> TiledInferer([2, 2], tile_size=32)(torch.rand(1, 1, 50, 70), torch.nn.Upsample(scale_factor=2)).shape
        torch.Size([1, 1, 100, 140])
    """

    def __init__(
        self, scale: Sequence[int], tile_size: int, margin: int | None = None, multiple: int | None = None
    ) -> None:
        self.scale = [settings.integer("scale", factor) for factor in scale]
        self.tile_size = settings.integer("tile_size", tile_size)
        self.margin = None if margin is None else settings.integer("margin", margin, 0)
        self.multiple = None if multiple is None else settings.integer("multiple", multiple)

    def __call__(self, inputs: torch.Tensor, network: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        return self._joined(self._tiles(inputs, network, args, kwargs), inputs.shape[-len(self.scale) :])

    def strips(self, inputs: torch.Tensor, network: Callable[..., Any]) -> Iterator[torch.Tensor]:
        """The same result in pieces, one for each of the input's rows. Only one row of tiles is held at a time."""
        axes = len(self.scale)
        for _, row in itertools.groupby(self._tiles(inputs, network, (), {}), lambda tile: tile[0][0]):
            yield from map(torch.clone, self._joined(row, inputs.shape[-axes:][1:]).split(self.scale[0], -axes))

    def _joined(self, tiles: Iterable[Tile], sides: Sequence[int]) -> torch.Tensor:
        """Put tiles together along the last axes, in which the input has these `sides`."""
        axes = range(-len(sides), 0)
        result = None
        for corner, output in tiles:
            if result is None:
                shape = list(output.shape)
                for axis in axes:
                    shape[axis] = sides[axis] * self.scale[axis]
                result = torch.empty(shape)
            place = result
            for axis in axes:
                place = place.narrow(axis, corner[axis] * self.scale[axis], output.shape[axis])
            place.copy_(output)
        assert result is not None
        return result

    def _tiles(
        self, inputs: torch.Tensor, network: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Iterator[Tile]:
        bare = unwrap(network) if isinstance(network, torch.nn.Module) else network
        multiple = self.multiple or multiple_of(bare)
        margin = _round_up(getattr(bare, "reach", _UNKNOWN) if self.margin is None else self.margin, multiple)
        step = _round_up(self.tile_size, multiple)
        axes = range(-len(self.scale), 0)
        sides = inputs.shape[axes[0] :]
        starts = [range(0, side, step) for side in sides]
        progress = Progress(math.prod(map(len, starts)), "tile")
        for corner in itertools.product(*starts):
            tile = inputs
            for axis in axes:
                first = max(0, corner[axis] - margin)
                end = _round_up(min(sides[axis], corner[axis] + step + margin), multiple)
                tile = tile.index_select(axis, torch.arange(first, end, device=tile.device).clamp(max=sides[axis] - 1))
            output = network(tile, *args, **kwargs)
            if any(output.shape[axis] != tile.shape[axis] * self.scale[axis] for axis in axes):
                raise SettingError(
                    f"The network turns {tuple(tile.shape)} into {tuple(output.shape)}, which is not the scale "
                    f"{self.scale}. Use the network that the model was trained with."
                )
            for axis in axes:
                start = corner[axis]
                length = min(step, sides[axis] - corner[axis])
                output = output.narrow(axis, min(start, margin) * self.scale[axis], length * self.scale[axis])
            progress.add(1)
            yield corner, output
        progress.close()
