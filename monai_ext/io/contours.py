"""From the closed contours on a slice to its pixels, and back. A contour is (points, 2), in pixel indices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import contourpy
import numpy as np
from matplotlib.path import Path as Polygon

_ROUNDING = 0.02  # of a pixel; files store positions with few digits
_BENDS = np.array([[0.4, 0.25], [-0.4, 0.25]])  # from the two ends of a keyhole's channel, to pass no pixel's center


def _counting(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each index of `counts` as often as its count says, and beside it the numbers from 0 up to that count."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def _edges(contours: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Where all edges start, and where they end."""
    return np.concatenate(contours), np.concatenate([np.roll(points, -1, 0) for points in contours])


def fill_odd(contours: Sequence[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    """The pixels whose centers lie inside an odd number of contours."""
    start, end = _edges(contours)
    is_rising = start[:, :1] < end[:, :1]
    low = np.where(is_rising, start, end)  # so that the two walls of a keyhole's channel round alike, and cancel
    high = np.where(is_rising, end, start)
    first = np.ceil(low[:, 0]).clip(0, shape[0]).astype(int)
    edge, number = _counting(np.ceil(high[:, 0]).clip(0, shape[0]).astype(int) - first)
    line = first[edge] + number  # each crossing of a line of pixels by an edge
    step = (high - low)[edge]
    crossing = low[edge, 1] + (line - low[edge, 0]) / step[:, 0] * step[:, 1]
    flips = np.zeros((shape[0], shape[1] + 1), np.uint8)
    np.bitwise_xor.at(flips, (line, np.ceil(crossing).clip(0, shape[1]).astype(int)), 1)
    return np.bitwise_xor.accumulate(flips, 1)[:, :-1].view(bool)


class _Area(NamedTuple):
    """The pixels inside a contour, as the mask of a box."""

    start: np.ndarray
    mask: np.ndarray

    @classmethod
    def of(cls, points: np.ndarray, shape: Sequence[int]) -> _Area:
        start = np.floor(points.min(0)).clip(0, shape).astype(int)
        end = np.ceil(points.max(0)).clip(0, shape).astype(int)
        return cls(start, fill_odd([points - start], (end - start).tolist()))

    def part_of(self, array: np.ndarray) -> np.ndarray:
        """A view of this box in an array of the whole slice."""
        return array[tuple(map(slice, self.start, self.start + self.mask.shape))]


def _distance(point: np.ndarray, contour: np.ndarray) -> float:
    start, end = _edges([contour])
    step = end - start
    share = ((point - start) * step).sum(1) / np.maximum((step**2).sum(1), 1e-12)
    return float(np.linalg.norm(start + share.clip(0, 1)[:, None] * step - point, axis=1).min())


def _encloses(outer: np.ndarray, inner: np.ndarray) -> bool:
    """Whether the corners of `inner`, and the middles of its edges, all lie inside or on `outer`."""
    points = np.concatenate([inner, np.mean(_edges([inner]), 0)])
    others = points[~Polygon(outer).contains_points(points)]
    return all(_distance(point, outer) <= _ROUNDING for point in others)


def _enclosing(contours: Sequence[np.ndarray]) -> list[set[int]]:
    """For each contour, the others that enclose it. A repeated contour and its copy enclose each other."""
    lows = np.array([points.min(0) for points in contours])
    highs = np.array([points.max(0) for points in contours])
    found = []
    for number, points in enumerate(contours):
        is_around = ((lows <= lows[number] + _ROUNDING) & (highs >= highs[number] - _ROUNDING)).all(1)
        is_around[number] = False
        found.append({other for other in np.flatnonzero(is_around).tolist() if _encloses(contours[other], points)})
    return found


def fill_nested(contours: Sequence[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    """The pixels whose centers lie inside the contours.

    A contour within another is a hole, and one within a hole is an island. Those that cross or repeat are joined.
    """
    if len(contours) == 1:
        return fill_odd(contours, shape)
    areas = [_Area.of(points, shape) for points in contours]
    enclosing = _enclosing(contours)
    outers = [{other for other in others if number not in enclosing[other]} for number, others in enumerate(enclosing)]
    depths: dict[int, int] = {}
    inners: dict[int, list[_Area]] = {}
    for number in sorted(range(len(areas)), key=lambda number: len(outers[number])):
        depths[number] = max((depths.get(outer, 0) + 1 for outer in outers[number]), default=0)
        for outer in outers[number]:
            inners.setdefault(outer, []).append(areas[number])
    filled = np.zeros(shape, bool)
    scratch = np.zeros(shape, bool)
    for number, area in enumerate(areas):
        if depths[number] % 2 == 0:
            area.part_of(scratch)[:] = area.mask
            for inner in inners.get(number, ()):
                inner.part_of(scratch)[inner.mask] = False
            area.part_of(filled)[area.part_of(scratch)] = True
    return filled


def are_traced(contours: Sequence[np.ndarray], is_expected: bool) -> bool:
    """Whether the contours step from the center of one pixel to that of the next, as OpenCV traces a mask.

    Plain boxes may lie on the centers by chance. So unless tracing `is_expected`, it takes a single diagonal step too.
    """
    start, end = _edges(contours)
    if np.abs(start - np.rint(start)).max() > _ROUNDING:
        return False
    steps = np.abs(np.rint(end) - np.rint(start))
    if not ((steps.min(1) == 0) | (steps[:, 0] == steps[:, 1])).all():
        return False
    return is_expected or bool((steps == 1).all(1).any())


def fill_traced(contours: Sequence[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    """The mask from which OpenCV traced these contours. They run through its outer pixels, which belong to it."""
    rounded = [np.rint(points).clip(-shape[0] - shape[1], 2 * max(shape)).astype(int) for points in contours]
    unique = list({points.tobytes(): points for points in rounded}.values())
    filled = fill_odd(unique, shape)
    start, end = _edges(unique)
    edge, number = _counting(np.abs(end - start).max(1) + 1)
    pixels = start[edge] + np.sign(end - start)[edge] * number[:, None]
    filled[tuple(pixels[((pixels >= 0) & (pixels < shape)).all(1)].T)] = True
    return filled


def _with_keyholes(outer: list[Any], holes: dict[Any, list[Any]]) -> np.ndarray:
    """Walk along `outer`, and around each hole at the point that `holes` has it under."""
    path = []
    pending = outer[::-1]
    while pending:
        point = pending.pop()
        path.append(point)
        if hole := holes.pop(point, None):
            bends = list(map(tuple, np.add(_BENDS, [point, hole[0]])))
            pending += [*bends, *hole, hole[0], *bends[::-1], point][::-1]
    return np.array(path)


def outlines(mask: np.ndarray) -> Iterator[np.ndarray]:
    """Contours half way between the pixels inside and outside, so that filling them gives the same pixels.

    There is one for each island. It reaches each of its holes through a channel of no width: a keyhole.
    """
    padded = np.pad(mask, 1)
    tracer: Any = contourpy.contour_generator(z=padded.T, line_type="Separate")
    outers = []
    holes = {}
    for line in tracer.lines(0.5):
        points = list(map(tuple, np.roll(line[:-1], -line[:-1, 0].argmin(), 0).round(1).tolist()))
        x, y = map(int, points[0])  # the pixel before the contour's first point along x
        if padded[x, y]:
            wall = int(padded[x::-1, y].argmin())
            holes[x - wall + 0.5, y] = points
        else:
            outers.append(points)
    for outer in outers:
        yield _with_keyholes(outer, holes) - 1
