"""Export runs or ensembles, run each export under a Python that lacks monai_ext, and compare it with `Predictor`.

Volumes are first resampled to other spacings, one with thick slices, and stored on other axes. Exits non-zero if a
label's Dice is under 0.995, or if another result differs by more than rounding.
"""

import argparse
import csv
import subprocess
import sys
import tempfile
from pathlib import Path

import nibabel
import numpy as np
from nibabel.affines import from_matvec
from PIL import Image
from scipy import ndimage

from monai_ext.inference import Predictor, export

FACTORS = [(0.8, 1.25, 0.9), (1.3, 0.7, 1.1), (0.75, 0.75, 2.6)]  # of the voxel size
AXES = ["LPS", "AIL", "SRP"]
# Both graphs of an export at two sizes, with nothing but torch and ONNX Runtime.
GRAPHS = """
import glob, importlib.util, itertools, json, os, sys, torch
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime
onnxruntime.disable_telemetry_events()
assert importlib.util.find_spec("monai_ext") is None, "This Python has monai_ext."
image = json.load(open("configs/metadata.json"))["network_data_format"]["inputs"]["image"]
script = torch.jit.load("models/model.ts")
files = sorted(glob.glob("**/model.onnx", recursive=True))
for (number, file), (free, factor) in itertools.product(enumerate(files), ((37, 1), (90, 2))):
    sides = [free + n if s == "*" else s * factor ** (s > 1) for n, s in enumerate(image["spatial_shape"])]
    images = torch.rand(1, image["num_channels"], *sides)
    ours = (script(images, number) if files[1:] else script(images)).detach().numpy()
    theirs = onnxruntime.InferenceSession(file).run(None, {"image": images.numpy()})[0]
    print(f"  {file} against TorchScript at {sides}: {abs(ours - theirs).max() / abs(ours).max():.1e}")
    assert abs(ours - theirs).max() < 1e-2 * abs(ours).max()
"""


def varied(path, number, folder):
    """A copy of a 2D image at another size, or of a scan on another grid."""
    if not path.name.endswith((".nii", ".nii.gz")):
        image = Image.open(path)
        sides = np.divide(image.size, FACTORS[number % 3][:2]).round().astype(int)
        image.resize(tuple(sides), Image.Resampling.BICUBIC).save(target := folder / f"{number}.png")
        return target
    image = nibabel.load(path)
    voxels = ndimage.zoom(image.get_fdata(), 1 / np.array(FACTORS[number % 3]), order=1, mode="nearest", grid_mode=True)
    ratios = np.divide(image.shape, voxels.shape)
    image = nibabel.Nifti1Image(voxels.astype(np.float32), image.affine @ from_matvec(np.diag(ratios)))
    turns = [nibabel.io_orientation(image.affine), nibabel.orientations.axcodes2ornt(AXES[number // 2 % 3])]
    image.as_reoriented(nibabel.orientations.ornt_transform(*turns)).to_filename(target := folder / f"{number}.nii")
    return target


def read(path):
    if path.suffix == ".png":
        return np.atleast_3d(np.asarray(Image.open(path))).transpose(2, 0, 1).astype(float)
    return nibabel.load(path).get_fdata()[None]


def differences(predictor, paths, output):
    """Pairs of a name and a figure, each with its limit."""
    rows = {}
    for table in output.glob("*.csv"):
        rows = {Path(name).name: np.array(cells, float) for name, *cells in csv.reader(table.read_text().splitlines())}
    if predictor.task == "video_sr":
        clip = np.stack([read(output / f"{path.stem}_pred.png") for path in paths])
        yield "levels", np.abs(predictor(paths[0].parent).numpy() - clip).max(), 1
        return
    for path in paths:
        ours = predictor(path)
        if predictor.task == "embedding":
            yield "embedding", np.abs(ours.numpy() - rows[path.name]).max(), 0.01
            continue
        theirs = read(next(output.glob(f"{path.stem}_pred.*")))
        if predictor.task == "restoration":
            yield "levels", np.abs(ours.numpy() - theirs).max(), 1
        elif predictor.task == "detection":
            yield "score", abs(ours.meta["score"] - rows[path.name][0]), 0.01
            yield "share of the mask's pixels", np.mean(255 * ours.numpy() != theirs), 0.001
        for value in np.union1d(ours.numpy(), theirs)[1:] if predictor.task == "segmentation" else ():
            one, other = ours.numpy() == value, theirs == value
            yield "1 - Dice", 1 - 2 * (one & other).sum() / (one.sum() + other.sum()), 0.005


def agrees(run, inputs, python, count, work):
    bundle, predictor = export(run, work / "export", onnx=True), Predictor(run)
    (work / "inputs").mkdir()
    files = sorted(path for path in inputs.iterdir() if path.is_file() and path.name[0] != ".")[-count:]
    paths = [varied(path, number, work / "inputs") for number, path in enumerate(files)]
    if predictor.task == "video_sr":  # frames must keep one size
        for path, file in zip(paths, files, strict=True):
            Image.open(file).save(path)
    flags = ["--config_file", "configs/inference.json", "--dataset_dir", work / "inputs", "--output_dir", work / "out"]
    print(f"{run}: {predictor.task}, {len(paths)} inputs", flush=True)
    subprocess.run([python, "-m", "monai.bundle", "run", *flags], cwd=bundle, check=True, stdout=subprocess.DEVNULL)
    subprocess.run([python, "-W", "ignore", "-c", GRAPHS], cwd=bundle, check=True)
    found = list(differences(predictor, paths, work / "out"))
    for name in dict.fromkeys(name for name, _, _ in found):
        figures = [figure for own, figure, _ in found if own == name]
        print(f"  {name}: at most {max(figures):.2g} in {len(figures)} comparisons", flush=True)
    return bool(found) and all(figure <= limit for _, figure, limit in found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="with monai, pytorch-ignite, fire, nibabel, pillow, scikit-image, onnxruntime")
    parser.add_argument("--run", nargs=2, action="append", type=Path, metavar=("RUN", "INPUTS"), required=True)
    parser.add_argument("--count", type=int, default=6, help="of the files in each INPUTS")
    arguments, results = parser.parse_args(), []
    for run, inputs in arguments.run:
        with tempfile.TemporaryDirectory() as work:
            results.append(agrees(run, inputs, arguments.python, arguments.count, Path(work)))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
