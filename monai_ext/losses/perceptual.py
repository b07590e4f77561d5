"""The distance of two images in a VGG's features, without torchvision."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import nn

from monai_ext.errors import DataError, SettingError
from monai_ext.utils import settings
from monai_ext.utils.files import PathLike
from monai_ext.utils.hub import weights_file
from monai_ext.utils.weights import read_weights

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


def _layer_numbers(state: Mapping[str, torch.Tensor]) -> list[list[int]]:
    """Of each block's convolutions; none if this is no plain VGG. One after a pooling is three past the last."""
    numbers = sorted(int(found[1]) for key in state if (found := re.fullmatch(r"features\.(\d+)\.weight", key)))
    blocks: list[list[int]] = []
    channels = 3
    for previous, number in itertools.pairwise([-3, *numbers]):
        shape = state[f"features.{number}.weight"].shape
        if f"features.{number}.bias" not in state or shape[1:] != (channels, 3, 3) or number - previous not in (2, 3):
            return []
        if number - previous == 3:
            blocks.append([])
        blocks[-1].append(number)
        channels = shape[0]
    return blocks


class VGGPerceptualLoss(nn.Module):
    """The weighted mean absolute differences of each block's last features, before their activation.

    It takes batches of 2D images in 0..1, RGB or gray. The VGG is no part of the state dict, and so of no checkpoint.

    Args:
        weights: a file or a Hugging Face name of a VGG for ImageNet, with torchvision's keys.
        block_weights: from the first block on. The default is Real-ESRGAN's.

    Attributes:
        least_side: of the images that it takes.
    """

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(
        self, weights: PathLike = "timm/vgg19.tv_in1k", block_weights: Sequence[float] = (0.1, 0.1, 1, 1, 1)
    ) -> None:
        super().__init__()
        self.block_weights = [settings.number("block_weights", weight, 0) for weight in block_weights]
        state = next(iter(read_weights(weights_file(weights)).values()))
        blocks = _layer_numbers(state)
        if not blocks:
            raise DataError(
                f"{weights} is no VGG without batch normalization. Give torchvision's or timm's vgg19 or vgg16."
            )
        if not 0 < len(self.block_weights) <= len(blocks):
            raise SettingError(f"{weights} has {len(blocks)} blocks. Give 1 to that many block_weights.")
        self._blocks = blocks[: len(self.block_weights)]
        self.least_side = 2 ** (len(self._blocks) - 1)
        for name, values in (("mean", _IMAGENET_MEAN), ("std", _IMAGENET_STD)):
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1), persistent=False)
        for number, kind in itertools.product(itertools.chain(*self._blocks), ("weight", "bias")):
            self.register_buffer(f"{kind}{number}", state[f"features.{number}.{kind}"].float(), persistent=False)

    def _features(self, images: torch.Tensor) -> Iterator[torch.Tensor]:
        features = (images.as_subclass(torch.Tensor) - self.mean) / self.std
        for block in self._blocks:
            if block[0] > 0:
                features = F.max_pool2d(features, 2)
            for number in block:
                raw = F.conv2d(
                    features, self.get_buffer(f"weight{number}"), self.get_buffer(f"bias{number}"), padding=1
                )
                features = raw.relu()
            yield raw

    def forward(self, pred: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        is_fit = pred.ndim == 4 and pred.shape[1] in (1, 3) and min(pred.shape[2:]) >= self.least_side
        if not is_fit or pred.shape != target.shape:
            raise DataError(
                f"pred {tuple(pred.shape)} and target {tuple(target.shape)} must be equal batches of gray or RGB 2D "
                f"images, with sides of at least {self.least_side}."
            )
        levels = zip(self.block_weights, self._features(pred), self._features(target.detach()), strict=True)
        return torch.stack([weight * F.l1_loss(ours, theirs).float() for weight, ours, theirs in levels]).sum()
