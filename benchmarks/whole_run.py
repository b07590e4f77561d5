"""Whole runs of the segmentation bundle beside a stock MONAI bundle with the same network, data and steps.

whole_run.py HIPPOCAMPUS [speed] [scaling]. The stock bundle, stock_bundle.json, follows the model zoo's spleen bundle.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np
from timing import describe_machine

HERE = Path(__file__).resolve().parent
OURS = HERE.parent / "bundles" / "segmentation" / "configs" / "train.json"
STEPS = {"max_epochs": 5, "epoch_length": 52}
LIKE_STOCK = {  # the network, batch, optimizer and augmentation of the stock bundle
    "network_name": "UNet",
    "patch_size": [32, 48, 32],
    "batch_size": 4,
    "normalization": "volume",
    "mirror_axes": [],
    "val_interval": 5,
    "optimizer#_target_": "torch.optim.AdamW",
    "plan#augmentation": "loader",
}


def run(title, config, data, output, **settings):
    """Print and return the wall time. Memory is the peak of the largest process."""
    command = [sys.executable, "-m", "monai.bundle", "run", "--config_file", config, "--dataset_dir", data]
    for name, value in {"output_dir": output, **settings}.items():
        command += [f"--{name}", str(value)]
    start = time.perf_counter()
    with open(f"{output}.log", "w") as log:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=log, stderr=log).pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit(Path(f"{output}.log").read_text())
    print(f"{title}: {seconds:.1f} s, {usage.ru_maxrss / 1024:.0f} MB", flush=True)
    return seconds


def plan_of(output):
    plan = json.loads((output / "models" / "plan.json").read_text())
    return {key: plan[key] for key in ("patch_size", "spacing", "network_args")}


def copies(source, target, count):
    """The data set with each training case `count` times, each time with other values."""
    split = json.loads((source / "split.json").read_text())
    names = {side: [name.removesuffix(".nii.gz") for name in split[side]] for side in ("train", "validation")}
    listed = {"train": [], "validation": []}
    for folder in ("imagesTr", "labelsTr"):
        (target / folder).mkdir(parents=True)
    for side, name in [(key, name) for key in names for name in names[key]]:
        image = nib.load(source / "imagesTr" / f"{name}.nii.gz")
        for copy in range(count if side == "train" else 1):
            listed[side].append(new := f"{name}x{copy}")
            nib.save(
                nib.Nifti1Image(image.get_fdata(dtype=np.float32) + copy, image.affine),
                target / "imagesTr" / f"{new}.nii.gz",
            )
            (target / "labelsTr" / f"{new}.nii.gz").symlink_to(source / "labelsTr" / f"{name}.nii.gz")
    (target / "split.json").write_text(json.dumps(listed))
    return target


def speed(source, root):
    data = copies(source, root / "data", 1)
    ours = run("ours", OURS, data, root / "ours", **STEPS, **LIKE_STOCK)
    for number, options in enumerate(({}, {"num_workers": 2}, {"train_metric": False})):
        stock = run(
            f"stock {options or ''}",
            HERE / "stock_bundle.json",
            data,
            root / str(number),
            plan=plan_of(root / "ours"),
            **STEPS,
            **options,
        )
        print(f"  ours is {stock / ours:.2f}x as fast")


def scaling(source, root):
    """Five steps and one validation, so nearly all of the time is start-up."""
    for count in (1, 10):
        data, steps = copies(source, root / f"data{count}", count), {"max_epochs": 5, "epoch_length": 1}
        run(f"ours, {208 * count} cases", OURS, data, root / f"ours{count}", **steps, **LIKE_STOCK)
        run(
            f"stock, {208 * count} cases",
            HERE / "stock_bundle.json",
            data,
            root / f"stock{count}",
            plan=plan_of(root / "ours1"),
            **steps,
        )


if __name__ == "__main__":
    describe_machine()
    for part in (speed, scaling):
        if part.__name__ in (sys.argv[2:] or [part.__name__]):
            with tempfile.TemporaryDirectory() as folder:
                part(Path(sys.argv[1]).resolve(), Path(folder))
