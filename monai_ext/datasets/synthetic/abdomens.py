"""Generated CT scans of the upper abdomen, which look enough like real ones to show what a run does."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import ndimage

from monai_ext.datasets.synthetic.phantoms import write_scan
from monai_ext.utils.files import PathLike, write_json

ABDOMEN_LABELS = {"background": 0, "liver": 1, "spleen": 2, "kidneys": 3, "aorta": 4, "vertebrae": 5}
_FIELD = (348, 264, 208)  # mm along R, A and S
_SPACING = (3, 3, 4)
_LEVEL = 32  # mm from one vertebra to the next
_FAT = -100
_MUSCLE = 55
_BONE = 620  # Hounsfield units, as are the numbers that are painted below


class _Body:
    """Paints shapes, later over earlier, in millimeters from the middle of a body that each seed bends differently."""

    def __init__(self, rng: np.random.RandomState) -> None:
        self.rng = rng
        shape = [round(side / size) for side, size in zip(_FIELD, _SPACING, strict=True)]
        sides = zip(shape, _SPACING, rng.uniform(0.96, 1.08, 3), strict=True)
        straight = np.ix_(*(((np.arange(n) - (n - 1) / 2) * size * zoom).astype(np.float32) for n, size, zoom in sides))
        self.x, self.y, self.z = (
            straight[axis] + self._wave(straight[axis - 1]) + self._wave(straight[axis - 2]) for axis in range(3)
        )
        self.image = np.full(shape, -1000, np.float32)
        self.label = np.zeros(shape, np.uint8)

    def _wave(self, along: np.ndarray) -> np.ndarray:
        return (2.5 * np.sin(along / self.rng.uniform(22, 45) + self.rng.uniform(0, 7))).astype(np.float32)

    def distance(self, center: Sequence[float], radii: Sequence[float], shift: float = 0) -> np.ndarray:
        """Squared, in radii, from a center that may move by up to `shift`. With two radii the shape is a tube."""
        center = (center + self.rng.uniform(-shift, shift, len(center))).tolist()
        parts = zip((self.x, self.y, self.z), center, radii, strict=False)
        return np.asarray(sum(np.square((axis - middle) / radius) for axis, middle, radius in parts))

    def texture(self, voxels: float) -> np.ndarray:
        """Smooth noise of deviation 1, in patches of about this size."""
        values = ndimage.gaussian_filter(
            self.rng.random_sample(self.image.shape).astype(np.float32), voxels, truncate=2
        )
        return (values - values.mean()) / values.std()

    def paint(self, where: np.ndarray, units: float, name: str = "background") -> None:
        self.image[where] = units + self.rng.uniform(-6, 6)
        self.label[where] = ABDOMEN_LABELS[name]


def _paint_wall(body: _Body) -> np.ndarray:
    """Skin, fat, muscles and ribs. Returns each voxel's place from the middle, 0, to the skin, 1."""
    outline = (np.abs(body.x / 160) ** 2.5 + np.abs((body.y - 2) / 116) ** 2.5) ** 0.4
    for reach, units in ((1, 10), (0.98, _FAT), (body.rng.uniform(0.87, 0.92), _MUSCLE), (0.79, _FAT)):
        body.paint(outline < reach, units)
    is_rib = ((body.z + 0.5 * body.y) % _LEVEL < 11) & (body.y < body.z + 40) & (np.abs(body.x) > 25)
    body.paint(is_rib & (np.abs(outline - 0.82) < 0.028), 480)
    return outline


def _paint_organs(body: _Body, inside: np.ndarray, grain: np.ndarray) -> None:
    loops = np.where(inside & (body.y > -5 - 0.3 * np.abs(body.x)) & (body.z < 30), body.texture(3), 0)
    for level, units in ((0.35, 95), (0.8, 25), (2.2, -900)):
        body.paint(loops > level, units)
    kidneys = [body.distance((side * 66, -38, -42 - 8 * side), (25, 28, 52), 5) for side in (1, -1)]
    stomach = body.distance((-52, 32, 45), (42, 36, 50), 6)
    spleen = body.distance((-98, -32, 42), (42, 50, 55), 6)
    lobes = np.minimum(body.distance((78, 5, 38), (66, 88, 78), 6), body.distance((15, 58, 55), (68, 30, 40), 5))
    is_free = inside & (np.minimum(*kidneys) > 1.35) & (stomach > 1.25)
    body.paint(inside & (np.minimum(lobes, spleen) < 1.15), _FAT)
    body.paint(liver := is_free & (lobes < 1) & (body.distance((0, -45), (42, 48)) > 1), 110, "liver")
    body.paint(liver & (lobes < 0.7) & (grain > 1.7), 170, "liver")
    body.paint(is_free & (spleen < 1), 135, "spleen")
    for reach, units in ((1.25, _FAT), (1, 80), (0.72, 15)):
        body.paint(inside & (stomach < reach), units)
    body.paint((stomach < 0.72) & (body.y > 45), -950)
    for side, kidney in zip((1, -1), kidneys, strict=True):
        body.paint(inside & (kidney < 1.35), _FAT)
        body.paint(kidney < 1, 210, "kidneys")
        body.paint((kidney < 0.6) & (grain > 0), 140, "kidneys")
        body.paint((kidney < 1) & (body.distance((side * 52, -29, -42 - 8 * side), (17, 9, 19)) < 1), -60)
    diaphragm = 108 - np.square((np.abs(body.x) - 55) / 17) - np.square((body.y - 20) / 14)
    body.paint(lungs := inside & (body.z > diaphragm) & (np.abs(body.x + 8) > 34), -850)
    body.paint(lungs & (grain > 1.8), -450)


def _paint_spine(body: _Body) -> None:
    for side in (1, -1):
        body.paint(body.distance((side * 28, -82), (28, 19)) < 1, _MUSCLE)
        body.paint(body.distance((side * 31, -45, -110), (14, 16, 130)) < 1, _MUSCLE)
    body.paint(body.distance((24, -8), (13, 9), 2) < 1, 140)
    body.paint(body.distance((-12, -9), (13, 13), 2) < 1, 350, "aorta")
    height = (body.z + body.rng.uniform(0, _LEVEL)) % _LEVEL
    column = body.distance((0, -44), (21, 17))
    canal = body.distance((0, -68), (10, 9))
    arch = (canal < 2.4) | (body.distance((0, -87), (4, 14)) < 1) | (body.distance((0, -72), (34, 3.5)) < 1)
    body.paint(column < 1, 85)
    body.paint(((column < 1) & (height < 25)) | (arch & (height < 18)), _BONE, "vertebrae")
    body.paint((column < 0.68) & (height > 2) & (height < 23), 260, "vertebrae")
    body.paint(canal < 1, 25)


def make_abdomen(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return an image in Hounsfield units (int16) and its label map (uint8), both (X, Y, Z) in RAS+ order."""
    body = _Body(np.random.RandomState(seed))
    grain = body.texture(1.2)
    _paint_organs(body, _paint_wall(body) < 0.78, grain)
    _paint_spine(body)
    image = ndimage.gaussian_filter(body.image, (0.5, 0.5, 0.4), truncate=2) + 3 * grain
    return np.rint(image + 8 * body.rng.standard_normal(image.shape)).astype(np.int16), body.label


def write_abdomens(folder: PathLike, count: int) -> Path:
    """Write scans as `images/`, `labels/` and a dataset.json, and return the folder."""
    folder = Path(folder)
    for number in range(count):
        write_scan(folder, f"abdomen_{number:03d}", *make_abdomen(number), _SPACING)
    description = {"name": "generated abdominal CT", "channel_names": {"0": "CT"}, "labels": ABDOMEN_LABELS}
    write_json(folder / "dataset.json", description)
    return folder
