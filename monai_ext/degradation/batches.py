"""What the batched functions share.

All of them take one setting per sample as plain Python data, and decide on the host what to run. So on an accelerator
they only queue work, and never read a value back.

Images of different sizes travel as one tensor with a list of `sizes`: each lies in the top left corner, and the rest
is filler that no result depends on.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

_LARGE_BYTES = 2**24
Size = tuple[int, int]
Sizes = Sequence[Size] | None


@contextlib.contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn off autocast and gradients."""
    has_autocast = torch.amp.is_autocast_available(device.type)
    with torch.no_grad(), torch.autocast(device.type, enabled=False) if has_autocast else contextlib.nullcontext():
        yield


def upload(values: Any, device: torch.device, dtype: Any = np.float32) -> torch.Tensor:
    """Send host data to the device without waiting for its queue."""
    tensor = torch.from_numpy(np.ascontiguousarray(values, dtype))
    if device.type == "cpu":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def new_empty(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """An uninitialized tensor. Large ones come from NumPy, which asks for huge pages: with small pages, touching fresh
    memory would double a large image's cost per pixel.
    """
    size = math.prod(shape) * like.element_size()
    if not like.is_cpu or size < _LARGE_BYTES:
        return like.new_empty(shape)
    raw = torch.from_numpy(np.empty(size + 64, np.uint8))
    return raw[-raw.data_ptr() % 64 :][:size].view(like.dtype).view(*shape)  # BLAS rounds by alignment


def per_sample(values: Any, like: torch.Tensor) -> torch.Tensor:
    """One number per sample, shaped to broadcast against `like`."""
    return upload(values, like.device).view(-1, *[1] * (like.ndim - 1))


def for_each(value: Any, count: int) -> list[Any]:
    """Repeat a single setting for all samples, or check that there is one for each."""
    values: Any = value.tolist() if isinstance(value, np.ndarray | torch.Tensor) else value
    if not isinstance(values, list | tuple):
        return [values] * count
    if len(values) != count:
        raise ValueError(f"Give one setting, or one for each of the {count} samples; got {len(values)}.")
    return list(values)


def sizes_of(images: torch.Tensor, sizes: Sizes) -> list[Size]:
    return [(images.shape[-2], images.shape[-1])] * len(images) if sizes is None else list(sizes)


def on_some(
    images: torch.Tensor, chosen: Sequence[Any], function: Callable[[torch.Tensor, list[int]], torch.Tensor]
) -> torch.Tensor:
    """Replace the samples whose entry in `chosen` is true by `function(those samples, their numbers)`."""
    numbers = [number for number, wanted in enumerate(chosen) if wanted]
    if not numbers:
        return images
    if len(numbers) == len(images):
        return function(images, numbers)
    index = upload(numbers, images.device, np.int64)
    return images.index_copy(0, index, function(images.index_select(0, index), numbers))


def border_index(positions: np.ndarray, side: int, mode: str) -> np.ndarray:
    """Where positions outside 0..side-1 read from: the edge ("replicate"), or a mirror that omits it ("reflect")."""
    if mode == "replicate" or side == 1:
        return positions.clip(0, side - 1)
    return side - 1 - np.abs(positions % (2 * side - 2) - (side - 1))


def extend(images: torch.Tensor, sizes: Sizes, before: int, total: Size, mode: str) -> torch.Tensor:
    """Put each image at (`before`, `before`) of a canvas of size `total`, and fill the rest by `mode`.

    `mode` is "reflect", "replicate" or "constant" (zeros). Unlike torch's padding, it takes any size.
    """
    sizes = sizes_of(images, sizes)
    height, width = sizes[0]
    pads = (before, total[1] - width - before, before, total[0] - height - before)
    if len(set(sizes)) == 1 and (mode != "reflect" or (max(pads[:2]) < width and max(pads[2:]) < height)):
        if sizes[0] != images.shape[-2:]:
            images = images[..., :height, :width]
        return F.pad(images.flatten(0, -3), pads, mode).view(*images.shape[:-2], *total) if any(pads) else images
    for axis in (-2, -1):
        positions = np.arange(total[axis]) - before
        shape = [len(images), *[1] * (images.ndim - 1)]
        shape[axis] = -1
        index = [border_index(positions, size[axis], mode) for size in sizes]
        images = images.take_along_dim(upload(index, images.device, np.int64).view(shape), axis)
        if mode == "constant":
            images = images * upload([row == positions for row in index], images.device).view(shape)
    return images
