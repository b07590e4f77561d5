"""Real-ESRGAN's x4plus degradation, driven through BasicSR's own functions. See docs/benchmarks.md to install it."""

import importlib.util
import math
import random
import sys
import types
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

FAMILIES = ["iso", "aniso", "generalized_iso", "generalized_aniso", "plateau_iso", "plateau_aniso"]
# largest sigma, weights of up, down and keep, smallest and largest factor, largest noise sigma and Poisson scale
STAGES = [(3.0, (0.2, 0.7, 0.1), 0.15, 1.5, 30, 3.0), (1.5, (0.3, 0.4, 0.3), 0.3, 1.2, 25, 2.5)]


def _load(relative):
    """`import basicsr` fails on current torch, so its three files are loaded by path."""
    path = Path(importlib.util.find_spec("basicsr").origin).parent / relative
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _gray(images, num_output_channels):
    return 0.2989 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]


def _resize(images, **size):
    return F.interpolate(images, mode=random.choice(["area", "bilinear", "bicubic"]), **size)


class BasicSRPeer:
    """With a `pool` it takes DiffBIR's form: unsharp mask, resize back, and a pool that is permuted at each call."""

    def __init__(self, device, pool=0):
        sys.modules["torchvision.transforms.functional_tensor"] = types.SimpleNamespace(rgb_to_grayscale=_gray)
        self.noise, self.filters = _load("data/degradations.py"), _load("utils/img_process_util.py")
        del sys.modules["torchvision.transforms.functional_tensor"]
        self.jpeg = _load("utils/diffjpeg.py").DiffJPEG(differentiable=False).to(device)
        self.sharpen, self.device = self.filters.USMSharp().to(device), device
        self.pool = [torch.rand(pool, 3, 256, 256, device=device) for _ in range(2)] if pool else None

    def _kernel(self, stage):
        size = random.randrange(7, 22, 2)
        if random.random() < (0.8 if stage == 2 else 0.1):
            cutoff = random.uniform(math.pi / (3 if stage == 2 or size < 13 else 5), math.pi)
            kernel = self.noise.circular_lowpass_kernel(cutoff, size)
        elif stage == 2:
            kernel = np.ones((1, 1))
        else:
            sigma, weights = (0.2, STAGES[stage][0]), [0.45, 0.25, 0.12, 0.03, 0.12, 0.03]
            kernel = self.noise.random_mixed_kernels(
                FAMILIES, weights, size, sigma, sigma, (-math.pi, math.pi), (0.5, 4), (1, 2)
            )
        return np.pad(kernel, (21 - len(kernel)) // 2)

    def _blur(self, images, stage):
        kernels = torch.tensor(np.array([self._kernel(stage) for _ in images]), dtype=torch.float32, device=self.device)
        return self.filters.filter2D(images.contiguous(), kernels)

    def _resize_and_noise(self, images, stage, side):
        _, weights, low, high, sigma, scale = STAGES[stage]
        factor = random.uniform(*random.choices([(1, high), (low, 1), (1, 1)], weights)[0])
        images = _resize(images, size=int(side * factor))
        if random.random() < 0.5:
            return self.noise.random_add_gaussian_noise_pt(images, (1, sigma), gray_prob=0.4)
        return self.noise.random_add_poisson_noise_pt(images, (0.05, scale), gray_prob=0.4)

    def _compress(self, images):
        return self.jpeg(images.clamp(0, 1), quality=images.new_empty(len(images)).uniform_(30, 95))

    @torch.no_grad()
    def __call__(self, clean):
        side = clean.shape[-1]
        target = self.sharpen(clean) if self.pool else clean
        images = self._compress(self._resize_and_noise(self._blur(target, 0), 0, side))
        images = self._resize_and_noise(self._blur(images, 1) if random.random() < 0.8 else images, 1, side // 4)
        if random.random() < 0.5:
            images = self._compress(self._blur(_resize(images, size=side // 4), 2))
        else:
            images = self._blur(_resize(self._compress(images), size=side // 4), 2)
        if self.pool:
            images = F.interpolate(images, size=side, mode="bicubic")
        pair = [(images * 255).round().clamp(0, 255) / 255, target]
        if self.pool:
            order = torch.randperm(len(self.pool[0]))
            for which, new in enumerate(pair):
                self.pool[which] = self.pool[which][order]
                pair[which] = self.pool[which][: len(new)].clone()
                self.pool[which][: len(new)] = new
        return pair
