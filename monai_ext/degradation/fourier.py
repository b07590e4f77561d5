"""Real Fourier transforms. On a CPU large ones are SciPy's, which measured nearly twice as fast as torch's."""

from __future__ import annotations

from collections.abc import Sequence

import scipy.fft
import torch

_SMALL = 2**15  # values; below this SciPy's overhead outweighs its speed


def rfft(images: torch.Tensor, dims: Sequence[int]) -> torch.Tensor:
    if not images.is_cpu or images.requires_grad or images.numel() < _SMALL:
        return torch.fft.rfftn(images, dim=dims)
    return torch.from_numpy(scipy.fft.rfftn(images.numpy(), axes=dims, workers=torch.get_num_threads()))


def irfft(spectrum: torch.Tensor, sides: Sequence[int], dims: Sequence[int]) -> torch.Tensor:
    """Undo `rfft`; `spectrum` is overwritten."""
    if not spectrum.is_cpu or spectrum.requires_grad or 2 * spectrum.numel() < _SMALL:
        return torch.fft.irfftn(spectrum, sides, dim=dims)
    values = spectrum.numpy()
    workers = torch.get_num_threads()
    if len(dims) > 1:  # irfftn would take a copy of the whole spectrum for this
        values = scipy.fft.ifftn(values, axes=dims[:-1], overwrite_x=True, workers=workers)
    return torch.from_numpy(scipy.fft.irfft(values, sides[-1], axis=dims[-1], workers=workers))
