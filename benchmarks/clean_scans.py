"""What an MRI restoration model does to clean and nearly clean scans: the PSNR before and after, by the added noise."""

import argparse
from pathlib import Path

import numpy as np
import torch

from monai_ext.inference import Predictor
from monai_ext.io.formats import read_image
from monai_ext.io.pixels import to_type

SIGMAS = (0, 0.005, 0.01, 0.014, 0.02)  # of Rician noise, as fractions of a scan's highest value


def psnr(values, clean):
    error = np.mean((np.asarray(values, float) - clean) ** 2)
    return 10 * np.log10(clean.max() ** 2 / error) if error else np.inf


def before_and_after(predictor, path, sigma, rng):
    image = read_image(path)
    clean = image.values.numpy().astype(float)
    real, imaginary = rng.normal(0, sigma * clean.max(), (2, *clean.shape))
    noisy = to_type(np.hypot(clean + real, imaginary), image.values.numpy().dtype)
    return psnr(noisy, clean), psnr(predictor(noisy, affine=image.grid.affine).numpy(), clean)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="the output_dir of a model with the scale 1")
    parser.add_argument("images", type=Path, help="the folder of its .nii.gz scans")
    parser.add_argument("--side", choices=["train", "validation"], default="validation")
    parser.add_argument("--every", type=int, default=1, help="take only every n-th scan")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    predictor, rng = Predictor(arguments.run, "cpu"), np.random.default_rng(0)
    names = getattr(predictor.plan, f"{arguments.side}_cases")[:: arguments.every]
    for sigma in SIGMAS:
        scores = [before_and_after(predictor, arguments.images / f"{name}.nii.gz", sigma, rng) for name in names]
        before, after = np.transpose(scores)
        line = f"Noise {sigma:.1%}: from {before.mean():.2f} to {after.mean():.2f} dB; the lowest is {after.min():.2f}"
        gains = after - before
        print(f"{line}. {(gains < 0).sum()} of {len(names)} lose; the least gain is {gains.min():+.2f}.", flush=True)


if __name__ == "__main__":
    main()
