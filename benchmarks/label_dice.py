"""Dice of 105 labels at 128^3 from two label maps: `label_dice` beside MONAI's `MeanDice` on one-hot maps."""

import numpy as np
import torch
from monai.handlers import MeanDice
from monai.transforms import AsDiscrete
from timing import describe_machine, extra_memory, interleaved

from monai_ext.metrics import label_dice

LABELS = {"background": 0, **{f"organ_{value}": value for value in range(1, 105)}}


def main():
    torch.set_num_threads(1)
    describe_machine()
    torch.manual_seed(0)
    label = torch.nn.functional.interpolate(torch.randint(105, (1, 1, 16, 16, 16)).float(), scale_factor=8)[0]
    pred = label.roll((1, 2), (1, 2))

    def stock():
        metric, one_hot = MeanDice(include_background=False, save_details=False), AsDiscrete(to_onehot=105)
        metric.update(([one_hot(pred)], [one_hot(label)]))
        return metric.compute()

    def ours():
        return np.mean(list(label_dice(pred, label, LABELS).values()))

    contestants = {"label_dice": ours, "one-hot MeanDice": stock}
    memory = {name: extra_memory(function) for name, function in contestants.items()}
    np.testing.assert_allclose(ours(), stock(), rtol=1e-5)
    times = interleaved(contestants, rounds=5)
    for name, seconds in times.items():
        print(f"{name:<18}{1000 * seconds:8.1f} ms {seconds / times['label_dice']:7.1f}x {memory[name]:6.0f} MB")


if __name__ == "__main__":
    main()
