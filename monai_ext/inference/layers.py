"""Steps of exported graphs, in operators that TorchScript and ONNX both have."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn


def check_input(images: torch.Tensor, channels: list[int], in_unit_range: bool) -> None:
    """Refuse what would give a wrong result in silence. An ONNX graph cannot raise, so only TorchScript does."""
    if torch.jit.is_scripting():
        if images.shape[1] not in channels:
            raise ValueError(f"The input has {images.shape[1]} channels, and the model takes {channels}.")
        if not bool(images.isfinite().all()):
            raise ValueError("The input has NaN or infinite values. Replace them.")
        if in_unit_range and (float(images.min()) < -0.5 or float(images.max()) > 1.5):
            raise ValueError("The model takes values in 0..1. Divide them by the value of white.")


def _averaging(old: int, new: int, like: torch.Tensor) -> torch.Tensor:
    """(old, new): the weights of a bilinear resize with antialiasing."""
    places = torch.arange(old, device=like.device, dtype=torch.float32)[:, None] + 0.5
    ratio = (places[-1] + 0.5) / new
    centers = (torch.arange(new, device=like.device, dtype=torch.float32) + 0.5) * ratio
    weights = (1 - (places - centers).abs() / ratio.clamp(min=1.0)).clamp(min=0.0)
    return weights / weights.sum(0)


def is_whole(levels: torch.Tensor) -> torch.Tensor:
    """For each of a batch of 2D images, whether 8 bits hold it. The shape is (batch, 1, 1, 1)."""
    return (levels - levels.round().clamp(0.0, 255.0)).abs().amax([1, 2, 3], keepdim=True) < 1e-3


def resized_levels(levels: torch.Tensor, size: list[int]) -> torch.Tensor:
    """`io.pixels.resized` for a batch in 0..255. As there, an 8-bit image is rounded after each axis."""
    is_rounded = is_whole(levels)
    for axis in (1, 0):
        levels = levels @ _averaging(levels.shape[3], size[axis], levels)
        levels = torch.where(is_rounded, (levels + 0.501).floor(), levels).transpose(2, 3)
    return levels


def padded(images: torch.Tensor, multiple: int) -> torch.Tensor:
    """Repeat the far edges until each spatial side is a `multiple`, as `TiledInferer` does."""
    for axis in range(2, images.dim()):
        side = images.shape[axis]
        index = torch.arange((side + multiple - 1) // multiple * multiple, device=images.device)
        images = images.index_select(axis, index.clamp(max=side - 1))
    return images


def cropped(enlarged: torch.Tensor, like: torch.Tensor, scale: list[int]) -> torch.Tensor:
    """Undo `padded` on the result for the images `like`."""
    for axis in range(len(scale)):
        index = torch.arange(like.shape[2 + axis] * scale[axis], device=enlarged.device)
        enlarged = enlarged.index_select(2 + axis, index)
    return enlarged


class MeanOfMembers(nn.Module):
    """The mean of the outputs of an ensemble's `members`."""

    def __init__(self, members: Sequence[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return torch.stack([member(image) for member in self.members]).mean(0)


class OneOfMembers(nn.Module):
    """The output of that one of an ensemble's `members` whose number is given."""

    def __init__(self, members: Sequence[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, image: torch.Tensor, member: int = 0) -> torch.Tensor:
        outputs: list[torch.Tensor] = []
        for number, graph in enumerate(self.members):  # TorchScript cannot index modules by a variable
            if number == member:
                outputs.append(graph(image))
        return outputs[0]
