"""Five-frame training windows from REDS-sized PNG clips: cached, beside decoding every frame of every window."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from timing import describe_machine, interleaved

from monai_ext.datasets import FrameWindows

FRAMES = 12


def write_clips(root):
    scene = ndimage.gaussian_filter(np.random.RandomState(0).randn(720, 1280 + FRAMES, 3), (3, 3, 0)) * 500 + 128
    for number in range(FRAMES):
        frame = Image.fromarray(scene[:, number : number + 1280].clip(0, 255).astype(np.uint8))
        for kind, image in (("sharp", frame), ("small", frame.resize((320, 180), Image.BICUBIC))):
            (root / kind / "000").mkdir(parents=True, exist_ok=True)
            image.save(root / kind / "000" / f"{number:08d}.png")


def main():
    torch.set_num_threads(1)
    describe_machine()
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        write_clips(root)
        options = {"low_quality": root / "small", "scale": 4, "training": True, "crop_size": 256}
        cached = FrameWindows(root / "sharp", 5, **options)

        def decode_all():  # with Pillow alone; it does not even crop
            for center in np.clip(range(FRAMES), 2, FRAMES - 3):
                for kind, number in (("sharp", center), *(("small", center + offset) for offset in range(-2, 3))):
                    np.asarray(Image.open(root / kind / "000" / f"{number:08d}.png"))

        times = interleaved({"FrameWindows, cached": lambda: list(cached), "decoding each time": decode_all}, rounds=7)
    for name, seconds in times.items():
        print(f"{name:<22}{1000 * seconds / FRAMES:7.2f} ms a window {seconds / next(iter(times.values())):6.1f}x")


if __name__ == "__main__":
    main()
