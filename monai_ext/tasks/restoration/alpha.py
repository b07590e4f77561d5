"""Taking an image's transparency past a network that knows only colors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from monai_ext.io.pixels import to_type
from monai_ext.networks.upscaler import enlarge

_SPREAD = 4  # pixels
_CONTEXT = 2  # the rows that bicubic interpolation reads on each side


def spread_colors(colors: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Let the visible colors run a little way into the fully transparent pixels.

    Those often hold black, which enlarging would otherwise mix into the edge as a dark fringe.
    """
    is_known = alpha[0] > 0
    if is_known.all():
        return colors
    colors = colors.copy()
    head = slice(None, -1)
    tail = slice(1, None)
    whole = slice(None)
    for _ in range(_SPREAD):
        for one, other in ((head, tail), (tail, head)):
            for source, target in (((one, whole), (other, whole)), ((whole, one), (whole, other))):
                is_new = is_known[source] & ~is_known[target]
                np.copyto(colors[(whole, *target)], colors[(whole, *source)], where=is_new)
                is_known[target] |= is_new
    return colors


def enlarged_alpha(alpha: torch.Tensor, scale: Sequence[int], rows: slice = slice(None)) -> torch.Tensor:
    """Some `rows` of (1, rows, columns), enlarged bicubically and in their own type. What is opaque stays so."""
    start, stop, _ = rows.indices(alpha.shape[1])
    above = min(start, _CONTEXT)
    plain = alpha.as_subclass(torch.Tensor)
    part = plain[:, start - above : stop + _CONTEXT].cpu()
    enlarged = enlarge(part[None].float(), list(scale))[0].narrow(1, above * scale[0], (stop - start) * scale[0])
    enlarged = enlarged.clamp(0, 1) if alpha.is_floating_point() else enlarged
    return torch.from_numpy(to_type(enlarged.numpy(), part.numpy().dtype))
