"""Verification pairs, in any of their three formats."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from monai_ext import settings
from monai_ext.data.bcolz import BcolzArray, is_bcolz
from monai_ext.data.identities import SignedPictures
from monai_ext.data.pair_lists import read_pair_list
from monai_ext.data.pickled_pairs import read_pickled_pairs
from monai_ext.data.pictures import Encoded, Source
from monai_ext.errors import DataError
from monai_ext.files import PathLike, read_at
from monai_ext.logs import job_logger
from monai_ext.paths import existing_path, locate


def _read_flags(path: Path) -> np.ndarray:
    try:
        flags = np.load(path, mmap_mode="r", allow_pickle=False)
        if flags.ndim != 1 or flags.dtype.kind not in "biu":
            raise ValueError("it is no list of booleans")
        return np.array(flags, bool)
    except Exception as error:  # a damaged header makes NumPy raise many kinds
        raise DataError(f"{path} must hold the pairs' flags, but cannot be read: {error}. Restore it.") from error


class VerificationPairs(SignedPictures, Sequence[dict[str, Any]]):
    """2P items with `image` and `name`: pair i is the items 2i and 2i + 1.

    Args:
        path: an InsightFace `.bin`; a bcolz folder, with `<folder>_list.npy` beside it; or a pair list.
        picture_root: where a list's paths start; by default the list's folder, or one there of the list's name.
        options: see `SignedPictures`. A bcolz array holds B, G, R, and is turned to RGB like the rest.

    Attributes:
        same: P flags, true where both pictures show one identity.
    """

    def __init__(self, path: PathLike, picture_root: PathLike | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.path = path = existing_path("path", path)
        self._pictures: Any
        if path.is_dir():
            if not is_bcolz(path):
                raise DataError(f"{path} is a folder, but no bcolz array. Give a .bin, such an array or a pair list.")
            self._pictures, self.same = BcolzArray(path), _read_flags(locate(path.parent, f"{path.name}_list.npy"))
            if blank := self._pictures.blank_rows():
                job_logger.warning(
                    "The last %d picture(s) of %s are blank: its writer did not flush. Prefer the .bin.", blank, path
                )
        elif path.suffix.lower() == ".bin" or read_at(path, 0, 1) == b"\x80":
            self._pictures, self.same = read_pickled_pairs(path)
        else:
            root = None if settings.literal(picture_root) is None else existing_path("picture_root", picture_root)
            self._pictures, self.same = read_pair_list(path, root)
        if len(self) != 2 * len(self.same) or not len(self):
            raise DataError(f"{path} has {len(self)} pictures for {len(self.same)} pairs. Each needs two: restore it.")

    def __len__(self) -> int:
        return len(self._pictures)

    def source(self, index: int) -> Source | None:
        """A picture's file or bytes; None in a bcolz array, which has only pixels."""
        if isinstance(self._pictures, BcolzArray):
            return None
        picture = self._pictures[index]
        return picture if isinstance(picture, Path) else Encoded(bytes(picture), f"{self.path}, picture {index}")

    def name(self, index: int) -> str:
        picture = None if isinstance(self._pictures, BcolzArray) else self._pictures[index]
        return f"{picture.parent.name}/{picture.name}" if isinstance(picture, Path) else str(index)

    def record(self, index: int) -> dict[str, Any]:
        return {"name": self.name(index), "image": self.path}

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        if (source := self.source(index)) is not None:
            return {"image": self.finish(self.decode(source)), "name": self.name(index)}
        row = self._pictures[index][::-1]
        picture = torch.from_numpy(row.astype(np.uint8 if row.dtype == np.uint8 else np.float32))
        return {"image": self.finish(picture), "name": self.name(index)}
