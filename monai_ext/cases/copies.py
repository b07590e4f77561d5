"""Finding copies among the cases by their pixels: identical, reduced, or saved again with loss."""

from __future__ import annotations

import base64
import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from monai_ext.cases.groups import group_by
from monai_ext.cases.names import without_scale

IDENTICAL = "identical"
REDUCED = "reduced"
ALIKE = "alike"
MAX_COMPARED = 50_000  # each thumbnail is compared with every other; among more, only identical copies are found
_HASHED_VALUES = 2**22
_THUMBNAIL_SIDE = {2: 16, 3: 8}
_NEAR = 0.2  # between outlines of unit length: a correlation of 0.98
_NEAR_NAMESAKE = 0.5  # resampling moves the outline of an image that is mostly fine texture
_SAME_DETAIL = 0.8  # as a correlation
_NEARER = 0.25  # a copy lies at most this share as far from its original as unrelated cases do
_NEIGHBORS = 8  # of which the last is taken to be unrelated
_TILE = 1024


class Fingerprint(NamedTuple):
    """What tells a case's contents from others', whatever files they came from. It is JSON data.

    Attributes:
        digests: one for each of its images that is not blank.
        shape: the sides of its first image.
        thumbnail: of that image, as float16 in base 64; empty if it is blank.
    """

    digests: Sequence[str] = ()
    shape: Sequence[int] = ()
    thumbnail: str = ""


class Copy(NamedTuple):
    """The case `name` is IDENTICAL to the `original`, a REDUCED version of it, or of its size and much ALIKE."""

    name: str
    original: str
    kind: str


def _sample(channels: Sequence[np.ndarray]) -> np.ndarray:
    """As float32, thinned evenly if it is large. Channels that are all equal count as one."""
    step = math.ceil((channels[0].size / _HASHED_VALUES) ** (1 / channels[0].ndim))
    thinned = [channel[(slice(None, None, step),) * channel.ndim] for channel in channels]
    values = np.array(thinned, np.float32, order="C")
    return values[:1] if (values == values[:1]).all() else values


def _thumbnail(values: np.ndarray, shape: Sequence[int]) -> str:
    """Of the `_sample` of an image of this `shape`. An axis stays even if the sample has only one of its slices."""
    flat_axes = tuple(axis for axis, side in enumerate(shape) if side == 1)
    gray = torch.from_numpy(values.mean(axis=0).squeeze(flat_axes))
    if gray.ndim not in _THUMBNAIL_SIDE:
        return ""
    cells = F.interpolate(gray[None, None].double(), _THUMBNAIL_SIDE[gray.ndim], mode="area").flatten()
    cells = F.normalize(cells - cells.mean(), dim=0)
    return base64.b64encode(cells.half().numpy().tobytes()).decode() if cells.any() and cells.isfinite().all() else ""


def _outlines_and_details(prints: Sequence[Fingerprint]) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows of length 1: the thumbnails at half their size, and what that loses of them."""
    axes = len(prints[0].shape)
    side = _THUMBNAIL_SIDE[axes]
    cells = np.frombuffer(b"".join(base64.b64decode(own.thumbnail) for own in prints), np.float16)
    thumbnails = torch.from_numpy(cells.astype(np.float32)).reshape(-1, 1, *[side] * axes)
    outlines = F.interpolate(thumbnails, side // 2, mode="area")
    details = thumbnails - F.interpolate(outlines, side)
    return F.normalize(outlines.flatten(1)), F.normalize(details.flatten(1))


def fingerprint_of(channels: Sequence[np.ndarray] | np.ndarray) -> Fingerprint:
    """Of one image (rows, columns) or volume (R, A, S), given by its channels."""
    channels = list(channels)
    values = _sample(channels)
    shape = [side for side in channels[0].shape if side > 1]
    if all(channel.min() == channel.max() for channel in values):
        return Fingerprint([], shape)
    digest = hashlib.blake2b(repr(shape).encode(), digest_size=8)
    for own in sorted(hashlib.blake2b(channel.data).digest() for channel in values):  # in any order
        digest.update(own)
    return Fingerprint([digest.hexdigest()], shape, _thumbnail(values, channels[0].shape))


def _identical(prints: Mapping[str, Fingerprint]) -> Iterator[Copy]:
    firsts: dict[str, str] = {}
    for name, own in prints.items():
        for digest in own.digests:
            if firsts.setdefault(digest, name) != name:
                yield Copy(name, firsts[digest], IDENTICAL)


def _near_pairs(outlines: torch.Tensor) -> Iterator[tuple[int, int]]:
    """The rows that lie far nearer to each other than to the rest. Scans of one organ are all alike, and give none."""
    count = min(_NEIGHBORS, len(outlines) - 1)
    for start in range(0, len(outlines), _TILE):
        cosines = outlines[start : start + _TILE] @ outlines.T
        cosines.diagonal(start).fill_(-1)
        cosines, others = cosines.topk(count)
        distances = (2 - 2 * cosines).clamp(min=0).sqrt()
        is_near = (distances < _NEAR) & (distances < _NEARER * distances[:, -1:])
        for row, place in is_near.nonzero().tolist():
            yield start + row, int(others[row, place])


def _smaller_namesakes(shapes: Sequence[Sequence[int]], names: Sequence[str]) -> Iterator[tuple[int, int]]:
    """The images that have the name of a larger one and a whole fraction of its sides, each with that one."""
    for numbers in group_by(range(len(names)), lambda number: without_scale(names[number])).values():
        largest = max(numbers, key=lambda number: math.prod(shapes[number]))
        for number in numbers:
            factor = shapes[largest][0] // shapes[number][0]
            if factor > 1 and [side // factor for side in shapes[largest]] == list(shapes[number]):
                yield number, largest


def _is_reduction(small: Sequence[int], large: Sequence[int]) -> bool:
    """Whether all sides shrink alike, or each by a whole factor."""
    factors = np.divide(large, small)
    is_even = factors.max() < 1.1 * factors.min()
    return bool(factors.max() >= 1.25 and (is_even or np.array_equal(factors, factors.round())))


def _similar(names: Sequence[str], prints: Mapping[str, Fingerprint], file_names: Mapping[str, str]) -> Iterator[Copy]:
    """Among cases with the same number of axes, those that are alike in outline and in detail."""
    shapes = [prints[name].shape for name in names]
    outlines, details = _outlines_and_details([prints[name] for name in names])
    namesakes = set(_smaller_namesakes(shapes, [file_names.get(name, name) for name in names]))
    pairs = set(namesakes)
    if 1 < len(names) <= MAX_COMPARED:
        pairs.update(_near_pairs(outlines))
    for pair in sorted(pairs):
        small, large = sorted(pair, key=lambda number: (math.prod(shapes[number]), number))
        shape = shapes[small]
        has_details = min(shape) >= _THUMBNAIL_SIDE[len(shape)]
        limit = _NEAR_NAMESAKE if has_details and pair in namesakes else _NEAR
        if (outlines[small] - outlines[large]).norm() >= limit:
            continue
        if has_details and details[small] @ details[large] < _SAME_DETAIL:
            continue
        yield Copy(names[small], names[large], REDUCED if _is_reduction(shape, shapes[large]) else ALIKE)


def find_copies(prints: Mapping[str, Fingerprint], file_names: Mapping[str, str]) -> list[Copy]:
    """The copies among some cases.

    Args:
        prints: by the cases' names.
        file_names: by the cases' names, those of their files, without folders and endings.
    """
    copies = list(_identical(prints))
    repeated = {copy.name for copy in copies}
    others = [name for name in prints if prints[name].thumbnail and name not in repeated]
    for names in group_by(others, lambda name: len(prints[name].shape)).values():
        copies += _similar(names, prints, file_names)
    return list(dict.fromkeys(copies))
