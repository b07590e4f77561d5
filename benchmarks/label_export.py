"""From logits to a saved label map on the scan's grid, beside MONAI's Invertd and, if installed, nnU-Net's export.

The logits are those of a blurred label map with noise, and the scan has voxels of half their size in plane.
"""

import argparse
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
import torch.nn.functional as F
from monai import transforms
from monai.data import MetaTensor
from timing import describe_machine

from monai_ext.tasks.segmentation import Plan, RestoreLabelMapd, SaveLabelMapd

SPACING = [1.5, 1.5, 1.5]


def make_logits(shape, labels):
    """The labels fill a ball in the middle, as cells around random points."""
    torch.manual_seed(0)
    places = torch.stack(torch.meshgrid(*(torch.linspace(-1, 1, side) for side in shape), indexing="ij"))
    points = F.normalize(torch.randn(labels, 3), dim=1) * torch.rand(labels, 1) ** (1 / 3) * 0.8
    logits = torch.stack([-40 * (places - point.view(3, 1, 1, 1)).norm(dim=0) for point in points])
    logits[0] = logits[1:].amax(0) + 40 * (places.norm(dim=0) - 0.9)
    return logits.add_(torch.randn_like(logits), alpha=0.2)


def ours(logits, scan, folder):
    labels = {f"l{value}": value for value in range(len(logits))}
    plan = Plan(labels, ["CT"], SPACING, [{"kind": "none"}], [96] * 3, "", {}, recipe="full")
    SaveLabelMapd(folder)(RestoreLabelMapd(plan)({"pred": logits, "path": scan, "name": "ours"}))
    return folder / "ours.nii.gz"


def with_invertd(scan, folder):
    before = transforms.Compose(
        [transforms.LoadImaged("image", ensure_channel_first=True), transforms.Spacingd("image", SPACING)]
    )
    sample = before({"image": scan})
    after = transforms.Compose(
        [
            transforms.Invertd("pred", before, "image", nearest_interp=False),
            transforms.AsDiscreted("pred", argmax=True),
            transforms.SaveImaged(
                "pred",
                output_dir=folder,
                output_postfix="monai",
                separate_folder=False,
                output_dtype=np.uint8,
                print_log=False,
            ),
        ]
    )
    # Invertd passes over a plain tensor.
    return sample["image"].shape[1:], lambda logits: after({**sample, "pred": MetaTensor(logits)})


def with_nnunet(logits, scan, folder):
    from nnunetv2.imageio.nibabel_reader_writer import NibabelIO
    from nnunetv2.inference.export_prediction import export_prediction_from_logits
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    image, properties = NibabelIO().read_images([str(scan)])
    shape = list(image.shape[1:])
    properties |= {"shape_before_cropping": shape, "shape_after_cropping_and_before_resampling": shape}
    properties["bbox_used_for_cropping"] = [[0, side] for side in shape]
    configuration = {
        "spacing": SPACING,
        "architecture": {},
        "resampling_fn_probabilities": "resample_data_or_seg_to_shape",
    }
    configuration["resampling_fn_probabilities_kwargs"] = {
        "is_seg": False,
        "order": 1,
        "order_z": 0,
        "force_separate_z": None,
    }
    order = {"transpose_forward": [0, 1, 2], "transpose_backward": [0, 1, 2]}
    plans = PlansManager({**order, "image_reader_writer": "NibabelIO", "configurations": {"3d": configuration}})
    description = {"file_ending": ".nii.gz", "labels": {"background": 0, **{f"l{n}": n for n in range(1, len(logits))}}}
    arguments = logits.permute(0, 3, 2, 1).contiguous(), properties, plans.get_configuration("3d"), plans, description
    return lambda: export_prediction_from_logits(
        *arguments, str(folder / "nnunet"), num_threads_torch=torch.get_num_threads()
    )


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def compare(peer, function, path, own):
    theirs = seconds(function)
    maps = [np.asarray(nib.load(file).dataobj) for file in (path, path.with_name("ours.nii.gz"))]
    differing = np.count_nonzero(maps[0] != maps[1])
    print(f"{peer}: {theirs:.1f} s, {theirs / own:.1f}x. {differing:,} of {maps[0].size:,} voxels differ from ours.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, default=[256, 256, 64])
    parser.add_argument("--labels", type=int, default=118)
    arguments = parser.parse_args()
    describe_machine()
    with tempfile.TemporaryDirectory() as name:
        folder, scan = Path(name), Path(name, "scan.nii.gz")
        nib.save(nib.Nifti1Image(np.zeros(arguments.shape, np.int16), np.diag([0.75, 0.75, 1.5, 1])), scan)
        shape, invert = with_invertd(scan, folder)
        logits = make_logits(shape, arguments.labels)
        own = np.median([seconds(lambda: ours(logits, scan, folder)) for _ in range(3)])
        print(f"{arguments.labels} labels, from {tuple(shape)} to {tuple(arguments.shape)}: ours {own:.2f} s")
        compare("Invertd", lambda: invert(logits), folder / "scan_monai.nii.gz", own)
        try:
            export = with_nnunet(logits, scan, folder)
        except ImportError:
            return print("nnunetv2 is not installed.")
        compare("nnU-Net", export, folder / "nnunet.nii.gz", own)


if __name__ == "__main__":
    main()
