"""A 3D convolution on a CPU with a fifth of the multiplications, by Winograd's method (Lavin and Gray, 2016).

Along each of the first two axes, 8 inputs and a kernel's 3 taps are turned into 8 values each. Their 8 products give
6 outputs, which directly would take 18. The last axis stays a plain convolution, of oneDNN's.
"""

from __future__ import annotations

import numpy as np
import torch

_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # and infinity. With these, results are off by about 1e-5 of their size
_TAPS = 3
_INPUTS = len(_POINTS) + 1
_OUTPUTS = _INPUTS - _TAPS + 1


def _values_at_points(count: int) -> np.ndarray:
    """(points, count): from a polynomial's coefficients to its values. That at infinity is the highest coefficient."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


_FROM_INPUTS = torch.tensor(np.linalg.inv(_values_at_points(_INPUTS)).T.tolist(), dtype=torch.float32)
_FROM_TAPS = torch.tensor(_values_at_points(_TAPS).tolist(), dtype=torch.float32)
_TO_OUTPUTS = torch.tensor(_values_at_points(_OUTPUTS).T.tolist(), dtype=torch.float32)
_POINT_OF_ONE = _POINTS.index(1)  # whose product is added to every output as it is


class WinogradConvolution:
    """Convolves volumes (X, Y, Z, channels) of one shape, padded by zeros, six planes at a time.

    Args:
        weight: (outputs, channels, 3, 3, an odd number), in float32.
        bias: (outputs), or None.
        sides: X, Y and Z.
    """

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, sides: torch.Size) -> None:
        outputs, channels = weight.shape[:2]
        self._bias = bias
        self._padding = [0, weight.shape[-1] // 2]
        taps = weight.permute(2, 3, 0, 4, 1)
        kernels = torch.kron(_FROM_TAPS, _FROM_TAPS) @ taps.reshape(_TAPS**2, -1)
        self._kernels = kernels.view(_INPUTS, _INPUTS, outputs, 1, -1, channels).movedim(-1, 3)
        self._tiles = -(-sides[1] // _OUTPUTS)
        self._planes = weight.new_zeros(_INPUTS, self._tiles * _OUTPUTS + _TAPS - 1, sides[2] * channels)
        self._rows = weight.new_empty(_INPUTS, self._tiles, sides[2], channels)
        self._row_products = weight.new_empty(_INPUTS, self._tiles, sides[2], outputs)
        self._plane_products = weight.new_empty(_INPUTS, self._tiles, _OUTPUTS, sides[2] * outputs)

    def _multiply_plane(self, point: int) -> None:
        """Convolve the plane of one point, by the same method along its first axis."""
        tiles = self._planes[point].unfold(0, _INPUTS, _OUTPUTS).mT
        torch.bmm(_FROM_INPUTS.expand(self._tiles, -1, -1), tiles, out=self._rows.flatten(2).transpose(0, 1))
        for row_point, kernel in enumerate(self._kernels[point]):
            bias = self._bias if point == row_point == _POINT_OF_ONE else None
            rows = self._rows[row_point, None].movedim(-1, 1)
            products = torch.mkldnn_convolution(rows, kernel, bias, self._padding, [1, 1], [1, 1], 1)
            self._row_products[row_point] = products[0].movedim(0, -1)
        by_tile = self._row_products.flatten(2).transpose(0, 1)
        torch.bmm(_TO_OUTPUTS.expand(self._tiles, -1, -1), by_tile, out=self._plane_products[point])

    def __call__(self, volume: torch.Tensor, result: torch.Tensor) -> None:
        """Fill the `result` (X, Y, Z, outputs). Both are contiguous."""
        within_padding = self._planes[:, 1 : 1 + volume.shape[1]].flatten(1)
        for first in range(0, len(volume), _OUTPUTS):
            planes = volume[max(first - 1, 0) : first + _OUTPUTS + 1].flatten(1)
            skipped = int(first == 0)  # the plane of padding
            torch.mm(_FROM_INPUTS[:, skipped : skipped + len(planes)], planes, out=within_padding)
            for point in range(_INPUTS):
                self._multiply_plane(point)
            wanted = result[first : first + _OUTPUTS].flatten(1)
            torch.mm(_TO_OUTPUTS[: len(wanted)], self._plane_products.flatten(1)[:, : wanted.shape[1]], out=wanted)
