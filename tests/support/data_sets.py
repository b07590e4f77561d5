"""Small data sets for any bundle, case by case, and what a run makes of them before it trains."""

import contextlib
import importlib
import json
import zlib

import nibabel
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from monai_ext.workflow import Run

BUNDLES = ["segmentation", "restoration", "video_sr", "detection", "embedding"]
every_bundle = pytest.mark.parametrize("bundle", BUNDLES)
CUBE = np.pad(np.ones((4, 4, 4), np.uint8), 4)


def texture(seed, shape=(32, 32)):
    """Smooth noise in 0..255, which differs with the seed."""
    noise = np.random.default_rng(zlib.crc32(str(seed).encode())).normal(size=shape)
    smooth = ndimage.gaussian_filter(noise, 1.5)
    return np.interp(smooth, (smooth.min(), smooth.max()), (0, 255)).astype(np.uint8)


def save(path, array, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".nii", ".gz"):
        nibabel.save(nibabel.Nifti1Image(array, np.eye(4) if affine is None else affine), path)
    else:
        Image.fromarray(array).save(path)
    return path


def halved(array):
    return (
        array.reshape([part for side in array.shape for part in (side // 2, 2)])
        .mean(tuple(range(1, 2 * array.ndim, 2)))
        .round()
        .astype(array.dtype)
    )


def write_case(bundle, folder, name, seed=None, is_reduced=False):
    """Cases with one seed, which is by default the name, have the same pixels. Returns what a manifest would list."""
    seed = name if seed is None else seed
    size = halved if is_reduced else np.asarray
    if bundle == "segmentation":
        save(folder / f"{name}_seg.nii", size(CUBE))
        return save(folder / f"{name}.nii", size(texture(seed, CUBE.shape)))
    if bundle == "restoration":
        return save(folder / f"{name}.png", size(texture(seed)))
    if bundle == "detection":
        save(folder / "masks" / f"{name}.png", size(np.pad(np.full((8, 8), 255, np.uint8), 12)))
        return save(folder / "images" / f"{name}.png", size(texture(seed)))
    for number in range(5):
        save(folder / name / f"{number}.png", size(texture((seed, number))))
    return folder / name


def write_cases(bundle, folder, names):
    for name in names:
        write_case(bundle, folder, name)
    return folder


def write_manifest(bundle, root, rows):
    """From (name, patient, split). Each row of an embedding data set is an identity of its own."""
    lines = ["case,image,label,identity,patient,split"]
    for name, patient, side in rows:
        image = write_case(bundle, root, name).relative_to(root)
        label = {"segmentation": f"{name}_seg.nii", "detection": f"masks/{name}.png"}.get(bundle, "")
        lines.append(f"{name},{image},{label},{name if bundle == 'embedding' else ''},{patient},{side}")
    (root / "cases.csv").write_text("\n".join(lines))
    return root / "cases.csv"


def opened(bundle, data, output, mode="train", **settings):
    """The run, once its cases are chosen. Its `split` has them."""
    task = importlib.import_module(f"monai_ext.tasks.{bundle}").TASK
    defaults = {name: setting.default for name, setting in task.declared.items() if mode in setting.modes}
    run = Run(task, mode, defaults | {"dataset_dir": data, "output_dir": output, "device": "cpu", **settings})
    with contextlib.closing(run):
        task.open_cases(run)
    return run


def short_name(name):
    """As `write_case` was given it."""
    return name.rpartition("/")[2].removesuffix(".png")


def sides(run):
    """The names of the cases that train, and of those that validate."""
    return [{short_name(name) for name in side} for side in run.split[:2]]


def read_plan(output):
    return json.loads((output / "models" / "plan.json").read_text())
