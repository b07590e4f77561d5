"""Verification pairs, in any of their three formats."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.datasets.identity.bcolz import BcolzArray, is_bcolz
from monai_ext.datasets.identity.identities import NormalizedImages
from monai_ext.datasets.identity.pair_lists import read_pair_list
from monai_ext.datasets.identity.pickled_pairs import read_pickled_pairs
from monai_ext.errors import DataError
from monai_ext.io.depth import sampled_white
from monai_ext.io.raster import Encoded, read_raster
from monai_ext.utils import settings
from monai_ext.utils.files import PathLike, read_at
from monai_ext.utils.logs import job_logger
from monai_ext.utils.paths import existing_path, locate


def _read_flags(path: Path) -> np.ndarray:
    try:
        flags = np.load(path, mmap_mode="r", allow_pickle=False)
        if flags.ndim != 1 or flags.dtype.kind not in "biu":
            raise ValueError("it is no list of booleans")
        return np.array(flags, bool)
    except Exception as error:  # a damaged header makes NumPy raise many kinds
        raise DataError(f"{path} must hold the pairs' flags, but cannot be read: {error}. Restore it.") from error


class VerificationPairs(NormalizedImages, Sequence[dict[str, Any]]):
    """2P items with `image` (3, rows, columns) and `name`: pair i is the items 2i and 2i + 1.

    Args:
        path: an InsightFace `.bin`; a bcolz folder, with `<folder>_list.npy` beside it; or a pair list. A bcolz
            array holds B, G, R, and is turned to RGB like the rest.
        picture_root: where a list's paths start; by default the list's folder, or one there of the list's name.
        flip: mirror left to right with a chance of one half.
        normalize: true gives float32 in -1..1, and false uint8.
        channel_order: "bgr" exchanges red and blue.
        allow_truncated: read a cut-off JPEG as far as it goes, and log it.

    Attributes:
        same: P flags, true where both images show one identity.
    """

    def __init__(
        self,
        path: PathLike,
        picture_root: PathLike | None = None,
        *,
        flip: bool = False,
        normalize: bool = True,
        channel_order: str = "rgb",
        allow_truncated: bool = False,
    ) -> None:
        super().__init__(flip=flip, normalize=normalize, channel_order=channel_order, allow_truncated=allow_truncated)
        path = existing_path("path", path)
        self.path = path
        self._images: Any
        if path.is_dir():
            if not is_bcolz(path):
                raise DataError(f"{path} is a folder, but no bcolz array. Give a .bin, such an array or a pair list.")
            self._images = BcolzArray(path)
            self.same = _read_flags(locate(path.parent, f"{path.name}_list.npy"))
            if blank := self._images.blank_rows():
                job_logger.warning(
                    "The last %d image(s) of %s are blank: its writer did not flush. Prefer the .bin.", blank, path
                )
        elif path.suffix.lower() == ".bin" or read_at(path, 0, 1) == b"\x80":
            self._images, self.same = read_pickled_pairs(path)
        else:
            root = None if settings.literal(picture_root) is None else existing_path("picture_root", picture_root)
            self._images, self.same = read_pair_list(path, root)
        if len(self) != 2 * len(self.same) or not len(self):
            raise DataError(f"{path} has {len(self)} images for {len(self.same)} pairs. Each needs two: restore it.")

    def __len__(self) -> int:
        return len(self._images)

    def source(self, index: int) -> Any:
        """An image's `Path` or `Encoded` bytes; None in a bcolz array, which has only pixels."""
        if isinstance(self._images, BcolzArray):
            return None
        image = self._images[index]
        return image if isinstance(image, Path) else Encoded(bytes(image), f"{self.path}, image {index}")

    @functools.cached_property
    def _white_level(self) -> int:
        return sampled_white(lambda index: read_raster(self.source(index)), range(len(self)))

    def name(self, index: int) -> str:
        image = self.source(index)
        return f"{image.parent.name}/{image.name}" if isinstance(image, Path) else str(index)

    def record(self, index: int) -> dict[str, Any]:
        return {"name": self.name(index), "image": self.path}

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        source = self.source(index)
        image = self._images[index] if source is None else self.decode(source)
        return {"image": self.finish(image), "name": self.name(index)}
