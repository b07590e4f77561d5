"""Fused loops for one sample on a CPU, compiled by numba when this module is imported. See `compiled`.

They check no index. Every array is contiguous, and the callers see to the shapes.
"""

from __future__ import annotations

import functools
from typing import Any

import numba
import numpy as np

_ZERO = np.float32(0)
_ONE = np.float32(1)
_WHITE = np.float32(255)
_CHUNK = 1024  # values of a line that are summed at a time, so that the sums stay in the first cache

_compile = functools.partial(numba.njit, cache=True, nogil=True, fastmath={"contract"}, error_model="numpy")


@numba.njit(inline="always")
def _combine(out: Any, at: Any, count: Any, values: Any, base: Any, offsets: Any, weights: Any) -> None:
    """out[at + x] = the sum over k of weights[k] * values[base + offsets[k] + x], for x up to `count`.

    Unsigned indices spare numba's test for negative ones, which would keep the loops from being vectorized.
    """
    start = np.uint64(at)
    length = np.uint64(count)
    taps = len(weights)
    for x in range(length):
        out[start + x] = 0
    for k in range(0, taps - 3, 4):
        a = np.uint64(base + offsets[k])
        b = np.uint64(base + offsets[k + 1])
        c = np.uint64(base + offsets[k + 2])
        d = np.uint64(base + offsets[k + 3])
        p = weights[k]
        q = weights[k + 1]
        r = weights[k + 2]
        s = weights[k + 3]
        for x in range(length):
            out[start + x] += p * values[a + x] + q * values[b + x] + r * values[c + x] + s * values[d + x]
    for k in range(taps - taps % 4, taps):
        a = np.uint64(base + offsets[k])
        p = weights[k]
        for x in range(length):
            out[start + x] += p * values[a + x]


@numba.njit(inline="always")
def _mirror(position: Any, side: Any) -> Any:
    return 0 if side == 1 else side - 1 - abs(position % (2 * side - 2) - (side - 1))


@numba.njit(inline="always")
def _clip(value: Any, high: Any) -> Any:
    return _ZERO if value < _ZERO else (high if value > high else value)


@_compile("void(f4[:, :, ::1], i8[:, ::1], f4[:, ::1], f4[:, :, ::1])")
def apply_taps(lines: Any, source: Any, weight: Any, out: Any) -> None:
    """Apply a `Taps` along the middle axis."""
    _, side, after = lines.shape
    values = lines.ravel()
    target = out.ravel()
    offsets = source * after
    for before in range(len(lines)):
        for start in range(0, after, _CHUNK):
            count = min(_CHUNK, after - start)
            base = before * side * after + start
            for i in range(len(source)):
                _combine(target, (before * len(source) + i) * after + start, count, values, base, offsets[i], weight[i])


@_compile("void(f4[:, :, ::1], f4[:, ::1], f4[:, ::1], i8[:, ::1], f4[:, ::1], i8[:, ::1], f4[:, ::1], f4[:, :, ::1])")
def blur_and_resize(
    planes: Any,
    down: Any,
    across: Any,
    row_source: Any,
    row_weight: Any,
    column_source: Any,
    column_weight: Any,
    out: Any,
) -> None:
    """Blur by the outer products of `down` and `across`, and resize by two `Taps`, one row of the result at a time."""
    _, rows, columns = planes.shape
    terms, taps = down.shape
    radius = taps // 2
    width = columns + taps - 1
    span = taps + row_source.shape[1] - 1
    folded = np.zeros((len(row_source), terms, span), np.float32)
    offsets = np.empty((len(row_source), span), np.int64)
    mirrored = np.array([_mirror(row - radius, rows) * columns for row in range(rows + span)])
    for i in range(len(row_source)):
        first = row_source[i, 0]  # a resize reads a run of neighbors, in rising order
        for k in range(span):
            offsets[i, k] = mirrored[first + k]
        for s in range(row_source.shape[1]):
            for term in range(terms):
                for k in range(taps):
                    folded[i, term, row_source[i, s] - first + k] += row_weight[i, s] * down[term, k]
    left = np.array([_mirror(k - radius, columns) + radius for k in range(taps)])
    right = np.array([_mirror(columns + k, columns) + radius for k in range(taps)])
    shifts = np.array([term * width + k for term in range(terms) for k in range(taps)])
    lines = np.empty(terms * width, np.float32)
    blurred = np.empty(columns, np.float32)
    values = planes.ravel()
    weights = across.ravel()
    for plane in range(len(planes)):
        for i in range(len(row_source)):
            for term in range(terms):
                at = term * width
                _combine(lines, at + radius, columns, values, plane * rows * columns, offsets[i], folded[i, term])
                for k in range(radius):
                    lines[at + k] = lines[at + left[k]]
                    lines[at + radius + columns + k] = lines[at + right[k]]
            _combine(blurred, 0, columns, lines, 0, shifts, weights)
            for j in range(len(column_source)):
                total = _ZERO
                for s in range(column_source.shape[1]):
                    total += column_weight[j, s] * blurred[np.uint64(column_source[j, s])]
                out[plane, i, j] = total


@_compile("void(f4[:, :, ::1], f4[:, :, ::1], u2[:, :, ::1], i2[:, :, ::1], f4, f4[:, :, ::1])")
def poisson_noise(images: Any, source: Any, bits: Any, table: Any, scale: Any, out: Any) -> None:
    """Add shot noise to (frames, channels, pixels), from a `table` (photon scales, levels, quantiles).

    The counts follow `source`. It and `bits` have as many channels as the images, or one for all.
    """
    levels = np.empty(source.shape[1:], np.uint8)
    noise = np.empty(images.shape[2], np.float32)
    spare = np.uint16(16 - np.log2(table.shape[2]))
    for frame in range(len(images)):
        is_seen = np.zeros(256, np.uint8)
        for channel in range(len(levels)):
            for x in range(len(noise)):
                levels[channel, x] = np.int32(np.rint(_clip(source[frame, channel, x] * _WHITE, _WHITE)))
            for x in range(len(noise)):
                is_seen[levels[channel, x]] = 1
        power = int(np.ceil(np.log2(is_seen.sum())))
        strength = scale * np.float32(1 / (255 * 2**power))
        for channel in range(images.shape[1]):
            if channel < len(levels):
                for x in range(len(noise)):
                    noise[x] = table[power, levels[channel, x], np.uint16(bits[frame, channel, x] >> spare)]
            for x in range(len(noise)):
                out[frame, channel, x] = _clip(images[frame, channel, x] + noise[x] * strength, _ONE)


@_compile("void(f4[::1], u2[::1], i4[::1], f4)")
def rician_noise(values: Any, bits: Any, points: Any, sigma: Any) -> None:
    """In place, add the complex normal `points` that `bits` choose, times `sigma`, and take the magnitude."""
    packed = np.empty(_CHUNK, np.int32)
    shifted = np.empty(_CHUNK, np.int32)
    real = packed.view(np.float32)
    imaginary_squared = shifted.view(np.float32)
    for start in range(0, len(values), _CHUNK):
        line = values[start : start + _CHUNK]
        chosen = bits[start:]
        for x in range(len(line)):
            packed[x] = points[chosen[x]]
        for x in range(len(line)):
            shifted[x] = packed[x] << 16
        for x in range(len(line)):
            signal = line[x] + real[x] * sigma
            line[x] = np.sqrt(signal * signal + imaginary_squared[x] * (sigma * sigma))
