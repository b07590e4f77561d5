"""Trained models without training: the stored runs of the first release, and plans with random weights."""

from types import SimpleNamespace

import nibabel
import numpy as np
import torch
from monai.bundle import ConfigParser
from PIL import Image
from scipy import ndimage

from monai_ext.tasks import segmentation
from monai_ext.utils.weights import save_weights
from monai_ext.workflow.schema import find_task
from tests.support.formats import FIXTURES

STORED = FIXTURES / "release_1"
SMALL_UNET = {"features": [4, 8], "strides": [2]}


def saved(plan, folder, seed=0):
    """A run whose network gives every label somewhere."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network = plan.build_network()
        for name, values in network.named_parameters():
            if not values.any() or name.endswith("bias"):
                values.data = torch.randn_like(values) * (0.001 if name.endswith("bias") else 0.05)
    plan.save(folder / "models")
    save_weights(network, folder / "models" / "model.pt")
    return folder


def segmenter(folder, seed=0, **fields):
    usual = {
        "labels": {"background": 0, "left": 1, "right": 2},
        "channels": ["t1"],
        "spacing": [1.5, 1.0, 2.0],
        "normalization": [{"kind": "volume"}],
        "patch_size": [8, 12, 8],
        "network_name": "ResidualUNet",
        "network_args": SMALL_UNET,
        "recipe": "short",
    }
    return saved(segmentation.Plan(**{**usual, **fields}), folder, seed)


def write_scan(path, shape=(13, 19, 11), spacing=(1.1, 0.9, 2.3), axes="PIL", padding=0):
    """Smooth noise of about 100 to 300. A fourth side holds channels."""
    voxels = ndimage.gaussian_filter(np.random.RandomState(1).randn(*shape), [1, 1, 1, 0][: len(shape)]) * 300 + 200
    voxels = np.pad(voxels, [(padding, padding // 2)] * 3 + [(0, 0)] * (len(shape) - 3), constant_values=-5)
    image = nibabel.Nifti1Image(voxels.astype(np.float32), nibabel.affines.from_matvec(np.diag(spacing), [3, -7, 9]))
    turns = [nibabel.orientations.axcodes2ornt(codes) for codes in ("RAS", axes)]
    path.parent.mkdir(exist_ok=True)
    image.as_reoriented(nibabel.orientations.ornt_transform(*turns)).to_filename(path)
    return path


def pixels(path):
    """(channels, rows, columns), by Pillow alone."""
    return np.atleast_3d(np.array(Image.open(path))).transpose(2, 0, 1)


def untrained_export(plan):
    """The task's share of an export for a plan, without a network."""
    model = SimpleNamespace(new_network=torch.nn.Identity)
    roles = find_task(plan.task)
    return roles.export(SimpleNamespace(plan=plan, bundle=None, roles=roles, threshold=None, model=model))


def run_stock(folder, data):
    """Run an export by its own config, and return the folder of its results."""
    config = str(folder / "configs" / "inference.json")
    parser = ConfigParser(ConfigParser.load_config_file(config))
    parser.update({"bundle_root": str(folder), "dataset_dir": str(data), "device": "cpu"})
    parser.get_parsed_content("run")
    return folder / "predictions"
