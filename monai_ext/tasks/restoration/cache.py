"""Images decoded once into the run's `cache_dir`, from where patches cost next to nothing."""

from __future__ import annotations

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.cases.copies import fingerprint_of
from monai_ext.cases.scans.statistics import is_label_like
from monai_ext.cases.scans.units import profile_of
from monai_ext.errors import DataError
from monai_ext.io.appearance import has_transparency
from monai_ext.io.arrays import mapped, save_note
from monai_ext.io.formats import Image, file_stamp, read_image
from monai_ext.io.geometry import ras_extent, to_ras
from monai_ext.io.pixels import shows_air
from monai_ext.utils.files import read_json

_VERSION = 4
SAMPLED_VALUES = 2**16


def _range(values: np.ndarray) -> list[float]:
    low = min(0.0, float(values.min()))
    high = float(values.max())
    sample = values.ravel()[:: values.size // SAMPLED_VALUES | 1].astype(np.float64) - low
    level = float(sample @ sample / sample.sum()) if sample.any() else high - low
    return [low, high - low or 1.0, 2 * level or 1.0]


def value_range(values: np.ndarray) -> list[list[float]]:
    """For each channel its low end, its span, and a robust span. An 8-bit image has 0, 255 and 255.

    Other data fills no known range, so it has its own, stretched to include 0: one for an image, and one for each
    channel of a volume. The robust span is twice the mean value, weighted by value. Unlike the highest value, that
    hardly changes with blur, noise, a bright vessel or an empty background.
    """
    if values.ndim == 3:
        return [[0.0, 255.0, 255.0] if values.dtype == np.uint8 else _range(values)] * len(values)
    return [_range(channel) for channel in values]


def oriented(image: Image) -> np.ndarray:
    """An image's values as they are; a volume's with the axes in R, A, S order."""
    return image.values.numpy() if image.grid is None else to_ras(image.values.numpy(), image.grid)


@dataclasses.dataclass
class Facts:
    """What planning needs to know of a file. `shape` has the channels first; an image's pixels count as 1 mm."""

    shape: list[int]
    dtype: str
    spacing: list[float]
    range: list[list[float]]
    has_air: bool
    digest: str
    notes: list[str] = dataclasses.field(default_factory=list)
    fingerprint: list[Any] = dataclasses.field(default_factory=list)
    profile: list[float] = dataclasses.field(default_factory=list)
    is_label_like: bool = False


def _decode(path: Path) -> tuple[Facts, np.ndarray]:
    image = read_image(path)
    values = np.ascontiguousarray(oriented(image))
    spacing = [1.0, 1.0] if image.grid is None else ras_extent(image.grid)[1]
    digest = hashlib.sha256(values.data)
    digest.update(repr((values.shape, values.dtype.str, np.round(spacing, 5).tolist())).encode())
    has_air = shows_air(float(np.quantile(values.ravel()[:: values.size // SAMPLED_VALUES | 1], 0.01)))
    facts = Facts(list(values.shape), values.dtype.name, spacing, value_range(values), has_air, digest.hexdigest()[:24])
    facts.fingerprint = list(fingerprint_of(values))
    if image.grid is not None:
        facts.profile = profile_of(values)
        facts.is_label_like = is_label_like(values)
        facts.notes = list(image.grid.notes)
    elif has_transparency(path):
        facts.notes.append(f"{path} has transparent pixels. Training and scores take its colors alone, without alpha.")
    return facts, values


class CachedImage:
    """A file's `facts`, and its values on demand. Both are kept in `folder` for as long as the file stays as it is.

    Unless it `is_used`, the values are not written there before they are asked for.
    """

    def __init__(self, path: Path, folder: Path, is_used: bool = True) -> None:
        self.path = path
        self.folder = folder
        note = folder / f"{file_stamp([path], 'image', _VERSION)}.json"
        try:
            self.facts = Facts(**read_json(note))
        except (DataError, TypeError):
            self.facts, values = _decode(path)
            if is_used:
                mapped(self._files(), lambda: {"values": values}, verify=True)
            save_note(note, dataclasses.asdict(self.facts))
        else:
            if is_used:
                mapped(self._files(), self._build, verify=True)

    def _files(self) -> dict[str, Path]:
        return {"values": self.folder / f"{self.facts.digest}.values.npy"}

    def _build(self) -> dict[str, np.ndarray]:
        facts, values = _decode(self.path)
        if facts.digest != self.facts.digest:
            raise DataError(f"{self.path} changed during the run. Restore it, or start a new run.")
        return {"values": values}

    def values(self) -> np.ndarray:
        """A memory map of what `oriented` gives."""
        return mapped(self._files(), self._build)["values"]
