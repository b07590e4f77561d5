"""A model that finds bright and dark boxes by their values alone, and scans for it."""

import nibabel
import numpy as np
import torch

from monai_ext.tasks.segmentation import Plan
from monai_ext.utils.files import write_json
from monai_ext.utils.weights import save_weights

LABELS = {"background": 0, "bright": 1, "dark": 2}
BRIGHT = np.s_[6:16, 4:10, 5:13]
DARK = np.s_[6:16, 14:20, 5:13]


def box_model(folder, labels=LABELS, gain=12.0, **fields):
    plan = Plan(labels, ["t1"], [1.0] * 3, [{"kind": "none"}], [16] * 3, "ResidualUNet", {}, **fields)
    network = {"_target_": "monai.networks.blocks.Convolution", "spatial_dims": 3, "in_channels": 1}
    network |= {"out_channels": len(plan.outputs), "kernel_size": 1, "conv_only": True}
    plan.overlays = {"network_def": network}
    plan.save(folder / "models")
    built = plan.build_network()
    rows = slice(len(plan.regions) > 0, None)
    built.conv.weight.data = gain * torch.tensor([0.0, 1, -1])[rows].view(-1, 1, 1, 1, 1)
    built.conv.bias.data = gain * torch.tensor([0.0, -0.5, -0.5])[rows]
    save_weights(built, folder / "models" / "model.pt")
    return folder


def boxes(seed=0, bright=(BRIGHT,), dark=(DARK,), contrast=1.0, noise=0.05):
    """A scan and its labels."""
    label = np.zeros((24, 24, 18), np.uint8)
    for value, places in ((1, bright), (2, dark)):
        for place in places:
            label[place] = value
    image = contrast * np.array([0, 1, -1])[label] + np.random.default_rng(seed).normal(0, noise, label.shape)
    return image.astype(np.float32), label


def save(path, array, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array, np.eye(4) if affine is None else affine), path)
    return path


def write_boxes(folder, count=6, first_seed=0, affine=None):
    for seed in range(first_seed, first_seed + count):
        bright = np.s_[4 + seed % 3 : 16, 4:10, 5 : 12 + seed % 2]
        image, label = boxes(seed, [bright], [np.s_[6:16, 14 : 19 + seed % 6 // 2, 5:13]])
        save(folder / "imagesTr" / f"case_{seed}.nii", image, affine)
        save(folder / "labelsTr" / f"case_{seed}.nii", label, affine)
    write_json(folder / "dataset.json", {"labels": LABELS, "channel_names": {"0": "t1"}})
    return folder
