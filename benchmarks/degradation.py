"""The degradation transforms beside their peers, on one thread, taking turns. See docs/benchmarks.md for the peers.

Every call draws anew, on both sides, kernels included; times are means, since the work varies with the draw.
"""

import argparse
import importlib.util
import random
from unittest import mock

import numpy as np
import torch
from monai import transforms as stock
from scipy import ndimage
from timing import describe_machine, interleaved

from monai_ext import transforms as ours
from monai_ext.degradation import compiled

POOL = 176  # the published 180, as a multiple of the batch, which the peer needs


def smooth(*shape):
    field = ndimage.gaussian_filter(np.random.randn(*shape), (0, 0, *[2] * (len(shape) - 2)))
    return torch.tensor((field - field.min()) / np.ptp(field), dtype=torch.float32)


def is_installed(peer):
    found = importlib.util.find_spec(peer) is not None
    if not found:
        print(f"  {peer} is not installed, and is left out.")
    return found


def basicsr(images, *pool):
    if not is_installed("basicsr"):
        return {}
    from basicsr_peer import BasicSRPeer

    peer = BasicSRPeer(images.device, *pool)
    return {"BasicSR": lambda: peer(images)}


def real_esrgan(device):
    images = smooth(8, 3, 256, 256).to(device)
    transform = ours.RandRealESRGANd("image").set_random_state(0)
    return {"monai_ext": lambda: transform.batch({"image": images}), **basicsr(images)}


def diffbir(device):
    images = smooth(8, 3, 256, 256).to(device)
    transform = ours.RealESRGANBatchTransform(use_sharpener=True, queue_size=POOL).set_random_state(0)
    kernels = ours.RandRealESRGANKernelsd().set_random_state(0)

    def run():
        drawn = torch.utils.data.default_collate([kernels({"txt": ""}) for _ in images])
        return transform({"hq": images, **drawn})

    for _ in range(POOL // len(images)):
        run()
    return {"monai_ext": run, **basicsr(images, POOL)}


def torchio(images):
    if not is_installed("torchio"):
        return {}
    import torchio as tio

    names = ("Blur", "Anisotropy", "Ghosting", "Spike", "BiasField", "Noise")
    peer = tio.Compose([getattr(tio, f"Random{name}")() for name in names])
    return {"TorchIO (6, CPU only)": lambda: [peer(image) for image in images.cpu()]}


def every_mri_effect(device):
    images, transform = smooth(4, 1, 96, 96, 96).to(device), ours.RandMRIDegradationd("image", 1).set_random_state(0)
    monai = stock.Compose(
        [
            stock.RandGaussianSmooth(prob=1),
            stock.RandSimulateLowResolution(prob=1),
            stock.RandGibbsNoise(prob=1),
            stock.RandKSpaceSpikeNoise(prob=1),
            stock.RandBiasField(prob=1),
            stock.RandRicianNoise(prob=1, std=0.05),
        ]
    )
    return {
        "monai_ext (8 effects)": lambda: transform.batch({"image": images}),
        "MONAI (6)": lambda: [monai(image) for image in images],
        **torchio(images),
    }


def batchgenerators(images):
    if not is_installed("batchgeneratorsv2"):
        return {}
    from batchgeneratorsv2.transforms.intensity.gaussian_noise import GaussianNoiseTransform
    from batchgeneratorsv2.transforms.noise.gaussian_blur import GaussianBlurTransform
    from batchgeneratorsv2.transforms.spatial.low_resolution import SimulateLowResolutionTransform
    from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms

    peer = ComposeTransforms(  # with nnU-Net's ranges, and its search for the faster convolution
        [
            GaussianBlurTransform((0.5, 1.0), benchmark=True),
            SimulateLowResolutionTransform((0.5, 1.0), False, True, ()),
            GaussianNoiseTransform((0, 0.1)),
        ]
    )

    def run_peer():
        return [peer(image=image.clone()) for image in images.cpu()]  # it works in place

    for _ in range(5):
        run_peer()
    return {"batchgeneratorsv2 (CPU only)": run_peer}


def three_mri_effects(device):
    images = smooth(4, 1, 96, 96, 96).to(device)
    transform = ours.RandMRIDegradationd("image", 1, effects=["blur", "thick_slices", "noise"]).set_random_state(0)
    return {"monai_ext": lambda: transform.batch({"image": images}), **batchgenerators(images)}


ROWS = {
    "real-esrgan": ("8x3x256x256, x4plus, no unsharp mask, no pool", real_esrgan, 120),
    "diffbir": ("DiffBIR's form, with unsharp mask and pool", diffbir, 10),
    "mri": ("4x1x96^3, every MRI effect", every_mri_effect, 10),
    "mri-3": ("4x1x96^3, blur + thick slices + noise", three_mri_effects, 30),
}


def without_numba(contestants):
    """Ours once more, if the compiled loops would take it."""
    run = mock.patch.object(compiled, "load", lambda: None)(next(iter(contestants.values())))
    return {"monai_ext without numba": run} if compiled.load() else {}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    describe_machine()
    for key in arguments.only:
        title, build, rounds = ROWS[key]
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        print(title)
        contestants = build(arguments.device)
        contestants |= without_numba(contestants) if arguments.device == "cpu" else {}
        times = interleaved(contestants, rounds, arguments.device, np.mean)
        for name, seconds in times.items():
            print(f"  {name:<30}{1000 * seconds:8.1f} ms {seconds / next(iter(times.values())):7.2f}x", flush=True)


if __name__ == "__main__":
    main()
