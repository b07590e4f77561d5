"""Images decoded once into the run's `cache_dir`, from where patches cost next to nothing."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
from pathlib import Path

import numpy as np

from monai_ext.data.arrays import mapped, save_array
from monai_ext.data.geometry import ras_extent, to_ras
from monai_ext.data.images import Image, read_image
from monai_ext.data.survey import file_stamp, shows_air
from monai_ext.errors import DataError
from monai_ext.files import read_json, write_json

_VERSION = 1


def value_range(values: np.ndarray) -> list[list[float]]:
    """The low end and the span of each channel.

    An 8-bit picture has 0..255. Other data fills no known range, so it has its own, stretched to include 0: one for a
    picture, and one for each channel of a volume.
    """
    if values.ndim == 3 and values.dtype == np.uint8:
        return [[0.0, 255.0]] * len(values)
    parts = [values] if values.ndim == 3 else values
    ends = [(min(0.0, float(part.min())), float(part.max())) for part in parts]
    return [[low, high - low or 1.0] for low, high in ends] * (len(values) // len(ends))


def oriented(image: Image) -> np.ndarray:
    """A picture's values as they are; a volume's with the axes in R, A, S order."""
    return image.values.numpy() if image.grid is None else to_ras(image.values.numpy(), image.grid)


@dataclasses.dataclass
class Facts:
    """What planning needs to know of a file. `shape` has the channels first; a picture's pixels count as 1 mm."""

    shape: list[int]
    dtype: str
    spacing: list[float]
    range: list[list[float]]
    has_air: bool
    digest: str


def _decode(path: Path) -> tuple[Facts, np.ndarray]:
    image = read_image(path)
    values = np.ascontiguousarray(oriented(image))
    spacing = [1.0, 1.0] if image.grid is None else ras_extent(image.grid)[1]
    digest = hashlib.sha256(values)
    digest.update(repr((values.shape, values.dtype.str, np.round(spacing, 5).tolist())).encode())
    has_air = shows_air(float(np.quantile(values.ravel()[:: values.size // 2**16 | 1], 0.01)))
    facts = Facts(list(values.shape), values.dtype.name, spacing, value_range(values), has_air, digest.hexdigest()[:24])
    return facts, values


class CachedImage:
    """A file's `facts`, and its values on demand. Both are kept for as long as the file stays as it is."""

    def __init__(self, path: Path, folder: Path) -> None:
        self.path, self.folder = path, folder
        note = folder / f"{file_stamp([path], 'image', _VERSION)}.json"
        with contextlib.suppress(DataError, TypeError):
            self.facts = Facts(**read_json(note))
            return
        self.facts, values = _decode(path)
        save_array(self._file(), values)
        write_json(note, dataclasses.asdict(self.facts), durable=False)

    def _file(self) -> Path:
        return self.folder / f"{self.facts.digest}.values.npy"

    def _build(self) -> dict[str, np.ndarray]:
        facts, values = _decode(self.path)
        if facts.digest != self.facts.digest:
            raise DataError(f"{self.path} changed during the run. Restore it, or start a new run.")
        return {"values": values}

    def values(self) -> np.ndarray:
        """A memory map of what `oriented` gives."""
        return mapped({"values": self._file()}, self._build)["values"]
