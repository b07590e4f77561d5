"""Write BasicSR's outputs for a generated image, which tests/degradation/test_golden.py holds our functions to."""

import argparse
import io

import numpy as np
import torch
from basicsr_peer import BasicSRPeer
from PIL import Image

# family (0 generalized Gaussian, 1 plateau, 2 sinc), size, sigma_x, sigma_y, angle, beta, cutoff
KERNELS = np.array(
    [
        [0, 7, 0.4, 0.4, 0, 1, 0],
        [0, 21, 2.9, 0.7, 0.6, 1, 0],
        [0, 13, 1.2, 2.2, -2.1, 0.6, 0],
        [0, 17, 2.5, 2.5, 0, 3.5, 0],
        [1, 11, 1.1, 1.1, 0, 1, 0],
        [1, 19, 0.8, 2.6, 1.3, 1.8, 0],
        [2, 9, 0, 0, 0, 0, 2.7],
        [2, 21, 0, 0, 0, 0, 0.8],
    ]
)
FILTERED, QUALITIES = [1, 5, 7], [30, 62, 95]


def generated_image(side=64):
    """(3, side, side) bytes, with gradients, edges and grain."""
    rows, columns = np.mgrid[:side, :side] / side
    disc = np.hypot(rows - 0.4, columns - 0.6) < 0.25
    planes = [0.2 + 0.5 * rows + 0.25 * disc, 0.5 + 0.3 * np.sin(9 * columns + 4 * rows), 0.7 - 0.4 * disc * columns]
    grain = np.random.default_rng(0).normal(0, 0.02, (side, side))
    return np.rint(255 * np.clip(np.stack(planes) + grain, 0, 1)).astype(np.uint8)


def kernel(functions, family, size, sigma_x, sigma_y, angle, beta, cutoff):
    if family == 2:
        values = functions.circular_lowpass_kernel(cutoff, int(size))
    else:
        make = functions.bivariate_plateau if family else functions.bivariate_generalized_Gaussian
        values = make(int(size), sigma_x, sigma_y, angle, beta, isotropic=False)
    return np.pad(values, (21 - len(values)) // 2)


def through_libjpeg(pixels, quality):
    file = io.BytesIO()
    Image.fromarray(pixels.transpose(1, 2, 0)).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file)).transpose(2, 0, 1)


@torch.no_grad()
def main(path):
    peer, pixels = BasicSRPeer("cpu"), generated_image()
    image = torch.from_numpy(pixels)[None] / 255
    three, kernels = image.repeat(3, 1, 1, 1), np.stack([kernel(peer.noise, *row) for row in KERNELS])
    lopsided = torch.arange(25.0).view(1, 5, 5) / 300
    gray = peer.noise.rgb_to_grayscale(image, num_output_channels=1)
    arrays = {
        "image_u8": pixels,
        "kernel_params": KERNELS,
        "kernels": kernels,
        "filter_index": FILTERED,
        "filter_out": peer.filters.filter2D(three, torch.tensor(kernels[FILTERED]).float()),
        "asym_kernel": lopsided[0],
        "asym_out": peer.filters.filter2D(image, lopsided)[0],
        "usm_out": peer.sharpen(image)[0],
        "jpeg_quality": np.float32(QUALITIES),
        "jpeg_out": peer.jpeg(three, quality=torch.tensor(QUALITIES).float()),
        "jpeg_odd_out": peer.jpeg(image[..., :37, :50], quality=60)[0],
        "libjpeg_out_u8": np.stack([through_libjpeg(pixels, quality) for quality in QUALITIES]),
        "poisson_distinct": [len((255 * values).round().unique()) for values in (image, gray)],
    }
    np.savez_compressed(path, **{name: np.asarray(values) for name, values in arrays.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", default="tests/fixtures/basicsr_degradation.npz")
    main(parser.parse_args().path)
