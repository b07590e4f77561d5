"""nnU-Net's augmentation by RandAugmentd, beside batchgeneratorsv2 as nnU-Net's trainer sets it up.

The peer needs nnunetv2, and always runs on one CPU thread. Both get the same patches with our margin, and use the same
probabilities.
"""

import argparse
import itertools

import numpy as np
import torch
from timing import describe_machine, interleaved

from monai_ext.tasks.segmentation import RandAugmentd


def peer(size, batch):
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    chain = nnUNetTrainer.get_training_transforms(size, (-np.pi / 6, np.pi / 6), None, (0, 1, 2), False, [False])

    def run():
        with torch.no_grad():
            pairs = zip(batch["image"], batch["label"].short(), strict=True)
            samples = [chain(image=image, segmentation=label) for image, label in pairs]
            return [torch.stack([sample[key] for sample in samples]) for key in ("image", "segmentation")]

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=40)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    np.random.seed(0)
    describe_machine()
    for size, count in (((128, 128, 128), 2), ((40, 56, 40), 9)):
        sides = [side + 2 * (side // 8) for side in size]
        blocks = torch.nn.functional.interpolate(torch.randint(6, (count, 1, 5, 5, 5), dtype=torch.uint8), sides)
        batch = {"image": torch.randn(count, 1, *sides), "label": blocks}
        moved, seeds = {key: value.to(arguments.device) for key, value in batch.items()}, itertools.count()
        transform = RandAugmentd(size, mirror_axes=(0, 1, 2))
        contestants = {"ours": lambda: transform.batch(moved, list(itertools.islice(seeds, count)))}  # noqa: B023
        try:
            contestants["batchgeneratorsv2"] = peer(size, batch)
        except ImportError:
            print("nnunetv2 is not installed.")
        times = interleaved(contestants, arguments.rounds, arguments.device, np.mean)
        print(
            f"{count} x {size}:", *(f"{name} {1e3 * t:.0f} ms ({t / times['ours']:.2f}x)" for name, t in times.items())
        )


if __name__ == "__main__":
    main()
