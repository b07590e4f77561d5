"""Generated abdominal CT phantoms with named organs, for demos and tests."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import ndimage

from monai_ext.utils.files import PathLike, atomic_write, write_json

# name: label value, Hounsfield units, then the center and radii of each part, as shares of the half field of view
_ORGANS = {
    "liver": (1, 110, [((0.38, 0.18, 0.25), (0.40, 0.42, 0.55))]),
    "spleen": (2, 160, [((-0.52, 0.12, 0.35), (0.22, 0.28, 0.38))]),
    "kidney": (5, 220, [((0.42, -0.36, -0.42), (0.17, 0.19, 0.36)), ((-0.42, -0.36, -0.36), (0.17, 0.19, 0.36))]),
    "spine": (8, 600, [((0.0, -0.48, 0.0), (0.16, 0.17, 4.0))]),
}
PHANTOM_LABELS = {"background": 0, **{name: organ[0] for name, organ in _ORGANS.items()}}


def make_phantom(seed: int, shape: Sequence[int] = (36, 32, 24), noise: float = 12.0) -> tuple[np.ndarray, np.ndarray]:
    """Return an image in Hounsfield units (int16) and its label map (uint8), both (X, Y, Z) in RAS+ order."""
    rng = np.random.RandomState(seed)
    axes = np.stack(np.meshgrid(*[np.linspace(-1, 1, side) for side in shape], indexing="ij"), axis=-1)

    def ellipsoid(center: Sequence[float], radii: Sequence[float]) -> np.ndarray:
        moved = (axes - center - rng.uniform(-0.05, 0.05, 3)) / (radii * rng.uniform(0.88, 1.12, 3))
        return np.square(moved).sum(axis=-1) < 1

    body = ellipsoid((0, 0, 0), (0.95, 0.85, 6.0))
    image = np.where(body, -60.0, -1000.0)
    label = np.zeros(shape, np.uint8)
    texture = ndimage.gaussian_filter(rng.standard_normal(shape), max(shape) / 40)
    for value, units, parts in _ORGANS.values():
        for center, radii in parts:
            inside = ellipsoid(center, radii) & body
            image[inside] = units + rng.uniform(-15, 15)
            label[inside] = value
    image = ndimage.gaussian_filter(image + 15 * body * texture / texture.std(), 0.5)
    return np.rint(image + noise * rng.standard_normal(shape)).astype(np.int16), label


def write_scan(folder: Path, name: str, image: np.ndarray, label: np.ndarray, spacing: Sequence[float]) -> None:
    """Write `images/<name>.nii` and `labels/<name>.nii`."""
    for kind, array in (("images", image), ("labels", label)):
        with atomic_write(folder / kind / f"{name}.nii", durable=False) as file:
            file.write(nib.Nifti1Image(array, np.diag([*spacing, 1.0])).to_bytes())


def write_phantoms(
    folder: PathLike, count: int, shape: Sequence[int] = (36, 32, 24), spacing: float = 8.0, modality: str = "CT"
) -> Path:
    """Write phantoms as `images/`, `labels/` and a dataset.json, and return the folder.

    For a `modality` other than CT, the same anatomy gets the positive intensities of a magnitude image.
    """
    folder = Path(folder)
    for number in range(count):
        image, label = make_phantom(number, shape, noise=12.0 if modality == "CT" else 2.0)
        if modality != "CT":
            image = np.interp(image, (-950, -100, 250, 600), (0, 250, 1000, 450)).astype(np.int16)
        write_scan(folder, f"phantom_{number:03d}", image, label, [spacing] * 3)
    write_json(folder / "dataset.json", {"channel_names": {"0": modality}, "labels": PHANTOM_LABELS})
    return folder
