"""Finding the value of white in 16-bit images, which often use only 10, 12 or 14 of their bits."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch

from monai_ext.errors import DataError

Item = TypeVar("Item")

WHITES = (255, 1023, 4095, 16383, 65535)
LOWEST_WHITE = WHITES[0]
FULL_WHITE = WHITES[-1]

_PROBED_IMAGES = 32
_SAMPLED_IMAGES = 512


def white_of(images: Iterable[torch.Tensor], least: int = LOWEST_WHITE) -> int:
    """The lowest of `WHITES`, from `least` up, that holds all values of those `images` that are uint16."""
    white = least
    for image in images:
        if white == FULL_WHITE:
            break
        if image.dtype == torch.uint16:
            white = WHITES[bisect.bisect_left(WHITES, max(white, image.numpy().max()))]
    return white


def _sample(read: Callable[[Item], torch.Tensor], items: Sequence[Item], count: int) -> Iterator[torch.Tensor]:
    for item in items[:: len(items) // count + 1]:
        with contextlib.suppress(DataError):  # which is reported when the image is used
            yield read(item)


def _bright_level(image: torch.Tensor) -> torch.Tensor:
    """Its highest value but for the brightest thousandth, so that a hot pixel does not darken a whole data set."""
    if image.dtype != torch.uint16:
        return image
    values = image.numpy().ravel()
    place = max(0, len(values) - 2 - len(values) // 1000)
    return torch.from_numpy(np.partition(values, place)[place : place + 1])


def sampled_white(read: Callable[[Item], torch.Tensor], items: Sequence[Item]) -> int:
    """`white_of` a data set, judged by some hundred of its `items`. Of one without 16 bits, few are `read`."""
    if not any(image.dtype == torch.uint16 for image in _sample(read, items, _PROBED_IMAGES)):
        return LOWEST_WHITE
    return white_of(map(_bright_level, _sample(read, items, _SAMPLED_IMAGES)))
