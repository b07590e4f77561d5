"""The loss of baseline JPEG, without the entropy coding that loses nothing."""

from __future__ import annotations

import functools
import io
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from monai_ext.degradation.batches import Size, Sizes, extend, for_each, new_empty, sizes_of, upload
from monai_ext.utils.interpolation import interpolate_linear

JPEG_MODES = ("libjpeg", "diffjpeg")
_LIBJPEG_SIDE = 65500

# ITU-T T.81, Annex K; a row is one vertical frequency.
_LUMA = np.array(
    [
        [16, 11, 10, 16, 24, 40, 51, 61],
        [12, 12, 14, 19, 26, 58, 60, 55],
        [14, 13, 16, 24, 40, 57, 69, 56],
        [14, 17, 22, 29, 51, 87, 80, 62],
        [18, 22, 37, 56, 68, 109, 103, 77],
        [24, 35, 55, 64, 81, 104, 113, 92],
        [49, 64, 78, 87, 103, 121, 120, 101],
        [72, 92, 95, 98, 112, 100, 103, 99],
    ]
)
_CHROMA = np.full((8, 8), 99)
_CHROMA[:4, :4] = [[17, 18, 24, 47], [18, 21, 26, 66], [24, 26, 56, 99], [47, 66, 99, 99]]
_TO_YCC = np.array([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])
_FROM_CHROMA = np.array([[0, 1.402], [-0.344136, -0.714136], [1.772, 0]])
_DCT = np.cos(np.outer(np.arange(8), np.arange(8) + 0.5) * np.pi / 8) * np.sqrt([[1 / 8]] + [[2 / 8]] * 7)
_DCT_2D = np.kron(_DCT, _DCT)


@functools.lru_cache(maxsize=16)
def _constants(device: torch.device) -> tuple[torch.Tensor, ...]:
    return tuple(upload(matrix, device) for matrix in (_TO_YCC, _FROM_CHROMA, _DCT_2D))


def _steps(table: np.ndarray, quality: float, faithful: bool) -> np.ndarray:
    if faithful:
        whole = round(quality)
        return np.clip((table * (5000 // whole if whole < 50 else 200 - 2 * whole) + 50) // 100, 1, 255)
    return np.maximum(table.T * (50 / quality if quality < 50 else 2 - quality / 50), 1e-3)


def _quantize(planes: torch.Tensor, table: np.ndarray, qualities: Sequence[float], faithful: bool) -> torch.Tensor:
    """Round the DCT of each 8x8 block of (batch, planes, rows, columns), which are centered on 0."""
    batch, count, rows, columns = planes.shape
    steps = upload([_steps(table, quality, faithful).reshape(1, 64) for quality in qualities], planes.device)
    dct = _constants(planes.device)[2]
    blocks = planes.reshape(batch, -1, 8, columns // 8, 8).transpose(2, 3).reshape(batch, -1, 64)
    if faithful:  # libjpeg keeps coefficients in eighths, and rounds halves away from zero
        blocks = (blocks @ (8 * dct.T)).round_().mul_((1 + 2**-20) / (8 * steps)).round_().mul_(steps) @ dct
        blocks.add_(2**-10).round_().clamp_(-128, 127)
    else:
        blocks = (blocks @ dct.T).div_(steps).round_().mul_(steps) @ dct
    return blocks.view(batch, -1, columns // 8, 8, 8).transpose(2, 3).reshape(batch, count, rows, columns)


def _chroma(planes: torch.Tensor, sizes: list[Size], qualities: Sequence[float], faithful: bool) -> torch.Tensor:
    """Halve (batch, frames, 2, rows, columns), compress it, and enlarge it again."""
    pairs = planes[..., ::2, :] + planes[..., 1::2, :]
    small = (pairs[..., ::2] + pairs[..., 1::2]).flatten(1, 2)
    total = (small.shape[-2], small.shape[-1])
    if not faithful:
        small = _quantize(small.div_(4), _CHROMA, qualities, faithful)
        return F.interpolate(small, scale_factor=2.0).view(planes.shape)
    small.add_(upload(np.arange(total[1]) % 2 + 1, small.device)).mul_(0.25).floor_()  # libjpeg rounds up by turns
    halves = [(-(-rows // 2), -(-columns // 2)) for rows, columns in sizes]
    small = extend(small, [(rows, total[1]) for rows, _ in halves], 0, total, "replicate")
    small = extend(_quantize(small, _CHROMA, qualities, faithful), halves, 0, total, "replicate")
    return interpolate_linear(small, [2 * side for side in total]).round_().view(planes.shape)


def simulate_jpeg(images: torch.Tensor, qualities: Sequence[float], faithful: bool, sizes: list[Size]) -> torch.Tensor:
    """`jpeg` in tensor operations. If `faithful`, it is within about 50 dB of libjpeg."""
    channels, rows, columns = images.shape[-3:]
    total = (-(-rows // 16) * 16, -(-columns // 16) * 16)
    pixels = extend(images, sizes, 0, total, "replicate" if faithful else "constant").mul(255).clamp_(0, 255)
    pixels = (pixels.round_() if faithful else pixels).sub_(128).reshape(len(images), -1, channels, *total)
    if channels == 3:
        to_ycc, from_chroma, _ = _constants(images.device)
        ycc = (to_ycc.expand(*pixels.shape[:2], 3, 3) @ pixels.flatten(3)).view(pixels.shape)
        if faithful:
            ycc.round_()
        luma = _quantize(ycc[:, :, 0], _LUMA, qualities, faithful)
        chroma = _chroma(ycc[:, :, 1:], sizes, qualities, faithful)
        pixels = (from_chroma.expand(*pixels.shape[:2], 3, 2) @ chroma.flatten(3)).view(pixels.shape)
        pixels.add_(luma[:, :, None])
        if faithful:
            pixels.round_()
    else:
        pixels = _quantize(pixels.flatten(1, 2), _LUMA, qualities, faithful)
    return pixels.add_(128).clamp_(0, 255).div_(255).view(*images.shape[:-2], *total)[..., :rows, :columns]


def _through_libjpeg(planes: np.ndarray, quality: float) -> np.ndarray:
    """Encode and decode (one or three planes, rows, columns) of whole numbers from 0 to 255, and return bytes."""
    count, rows, columns = planes.shape
    mode, layout = ("RGB", "RGB;L") if count == 3 else ("L", "L")  # Pillow takes the planes line by line
    lines = planes.swapaxes(0, 1).astype(np.uint8, order="C")
    buffer = io.BytesIO()
    Image.frombytes(mode, (columns, rows), lines.data, "raw", layout).save(buffer, "JPEG", quality=round(quality))
    decoded = Image.frombytes(mode, (columns, rows), buffer.getvalue(), "jpeg", mode, "").tobytes("raw", layout)
    return np.frombuffer(decoded, np.uint8).reshape(lines.shape).swapaxes(0, 1)


def jpeg(
    images: torch.Tensor, quality: float | Sequence[float], mode: str = "libjpeg", sizes: Sizes = None
) -> torch.Tensor:
    """Compress and decompress 2D images.

    Args:
        images: (batch, ..., channels, rows, columns) in 0..1. Three channels are RGB, with 4:2:0 chroma; of any other
            number each is compressed as a gray image.
        quality: from 1 to 100, for all samples or for each.
        mode: "libjpeg" is that library itself on a CPU, through Pillow, and follows it closely elsewhere: whole
            qualities, 8-bit planes, repeated edges and smooth chroma.
            "diffjpeg" reproduces Real-ESRGAN's DiffJPEG, with its transposed luma table and black padding.
        sizes: each sample's own rows and columns, if they differ.
    """
    qualities = for_each(quality, len(images))
    sizes = sizes_of(images, sizes)
    faithful = mode == "libjpeg"
    if mode not in JPEG_MODES or not all(1 <= value <= 100 for value in qualities):
        raise ValueError(f"JPEG needs a quality from 1 to 100 and a mode in {JPEG_MODES}; got {quality} and {mode!r}.")
    if not (faithful and images.is_cpu and max(images.shape[-2:]) <= _LIBJPEG_SIDE):
        return simulate_jpeg(images, qualities, faithful, sizes)
    pixels = torch.mul(images, 255, out=new_empty(images, images.shape)).round_().clamp_(0, 255)
    grouped = pixels.numpy().reshape(len(images), -1, 3 if images.shape[-3] == 3 else 1, *images.shape[-2:])
    for group, value, (rows, columns) in zip(grouped, qualities, sizes, strict=True):
        for planes in group[..., :rows, :columns]:
            planes[:] = _through_libjpeg(planes, value)
    return pixels.div_(255)
