import numpy as np
import torch
from scipy import ndimage


def make_image(channels=3, rows=48, columns=64, seed=0):
    """Smooth color, edges and fine grain, in 8-bit steps of 0..1."""
    rng = np.random.RandomState(seed)
    smooth = ndimage.gaussian_filter(rng.randn(channels, rows, columns), (0, 4, 4)) * 2
    edges = ndimage.gaussian_filter(rng.randn(rows, columns), 3) > 0
    values = 0.35 + smooth + 0.3 * edges + 0.02 * rng.randn(rows, columns)
    return torch.tensor(values.clip(0, 1) * 255).round().float() / 255
