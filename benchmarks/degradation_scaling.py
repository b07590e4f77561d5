"""Time and extra memory per value as images grow, on one thread. Each size gets the same draws."""

import numpy as np
import torch
from timing import describe_machine, extra_memory, interleaved

from monai_ext import transforms

DRAWS = 3
VOLUMES = [(1, 240, 240, 136), (1, 512, 512, 300)]
WORK = {
    "Real-ESRGAN with unsharp mask": (
        transforms.RandRealESRGANd("image", sharpen=True),
        [(3, 648, 648), (3, 2048, 2048)],
    ),
    "every MRI effect": (transforms.RandMRIDegradationd("image", 1), VOLUMES),
    "every CT effect": (transforms.RandCTDegradationd("image", 1), VOLUMES),
}


def runner(transform, shape):
    sample = {"image": torch.rand(shape)}

    def run():
        for seed in range(DRAWS):
            transform.set_random_state(seed)(sample)

    return run


def main():
    torch.set_num_threads(1)
    describe_machine()
    for title, (transform, shapes) in WORK.items():
        runs = {shape: runner(transform, shape) for shape in shapes}
        print(title)
        for shape, seconds in interleaved(runs, rounds=1).items():
            count = np.prod(shape)
            time, memory = 1e9 * seconds / DRAWS / count, extra_memory(runs[shape]) * 2**20 / count
            print(f"  {'x'.join(map(str, shape)):<16}{time:6.1f} ns {memory:6.1f} bytes per value", flush=True)


if __name__ == "__main__":
    main()
