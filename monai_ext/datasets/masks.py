"""Images that may have a mask: the common base, and folders of them."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from monai_ext.errors import DataError, abbreviate
from monai_ext.io.pixels import scaled, to_unit
from monai_ext.io.raster import Source, list_rasters, opened, read_raster, upright
from monai_ext.utils.files import PathLike
from monai_ext.utils.paths import casefold, existing_path, locate

_CLASS_NUMBERS, _FEW_LEVELS = 64, 6
_MASK_SUFFIX = re.compile(r"[_-](mask|gt|label)$")
_POSITIVES = "fake"  # Loupe's raw folders


def read_mask(source: Source) -> torch.Tensor:
    """A mask (1, rows, columns) of 0 and 1, as uint8.

    Palette indices, small numbers and a handful of levels are classes, and all but 0 count. With more levels the edges
    are soft, or JPEG's, and what is over half the highest value counts.
    """
    with opened(source) as file:
        image, is_lossy = upright(file), file.format == "JPEG"
        if image.mode == "P":
            colors = [color for _, color in image.convert("RGB").getcolors(256)]
            if all(r == g == b for r, g, b in colors) and len(colors) == len(image.getcolors(256)) and max(colors)[0]:
                image = image.convert("L")  # an optimizer's gray palette, whose order means nothing
        elif image.mode in ("RGBA", "LA"):
            *is_even, is_opaque = (low == high for low, high in image.getextrema())
            image = image.getchannel("A") if all(is_even) and not is_opaque else image
        values = np.asarray(image if len(image.getbands()) == 1 else image.convert("RGB"))
    values = values if values.ndim == 2 else values.max(axis=2)
    highest, marked = float(values.max()), values[values > 0]
    may_be_soft = image.mode != "P" and (highest >= _CLASS_NUMBERS or values.dtype.kind == "f")
    is_soft = may_be_soft and (marked != highest).any() and (is_lossy or len(np.unique(marked)) >= _FEW_LEVELS)
    return torch.from_numpy((values > (highest / 2 if is_soft else 0)).view(np.uint8))[None]


class MaskedImages(Sequence[dict[str, Any]]):
    """Items have `image` (3, rows, columns) in 0..1, `mask` (1, rows, columns) of 0 and 1, `label` and `name`.

    Attributes:
        has_mask: for every row. Without a mask, `mask` is all 0.
        labels: for every row; unless a table states them, 1 exactly where there is a mask.
    """

    has_mask: np.ndarray
    labels: np.ndarray

    def name(self, index: int) -> str:
        raise NotImplementedError

    def source(self, index: int, kind: str) -> Source:
        """A row's "image" or "mask", not yet decoded."""
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self.labels)

    def record(self, index: int) -> dict[str, Any]:
        return {"name": self.name(index)}

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.labels.tobytes())
        for index in range(len(self)):
            digest.update(ascii(self.name(index)).encode())
        return digest.hexdigest()[:12]

    def pair(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A row's image, with its own channels and type, and its mask."""
        image = read_raster(self.source(index, "image"))
        if not self.has_mask[index]:
            return image, torch.zeros(1, *image.shape[1:], dtype=torch.uint8)
        mask = read_mask(source := self.source(index, "mask"))
        if mask.shape[1:] != image.shape[1:]:
            raise DataError(
                f"{source} is {tuple(mask.shape[1:])}, but its image is {tuple(image.shape[1:])} once it is turned "
                "upright. Resize or turn the mask."
            )
        return image, mask

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        image, mask = self.pair(index)
        image = to_unit(scaled(image).expand(3, -1, -1))
        return {"image": image, "mask": mask, "label": int(self.labels[index]), "name": self.name(index)}


def image_folders(root: Path) -> list[Path]:
    """Those of `images/`, `fake/` and `real/` that exist."""
    folders = [locate(root, name) for name in ("images", _POSITIVES, "real")] if root.is_dir() else []
    return [folder for folder in folders if folder.is_dir()]


def match_masks(images: Mapping[int, Path], folder: Path) -> dict[int, Path]:
    """The masks in `folder`, by the numbers of the `images` that have their stems."""
    rows: dict[str, list[int]] = {}
    for number, path in images.items():
        rows.setdefault(casefold(path.stem), []).append(number)
    masks: dict[int, Path] = {}
    for mask in list_rasters(folder) if folder.is_dir() else ():
        found = rows.get(casefold(mask.stem)) or rows.get(_MASK_SUFFIX.sub("", casefold(mask.stem)), [])
        if len(found) != 1 or masks.setdefault(found[0], mask) != mask:
            raise DataError(f"{mask} must be the only mask of exactly one image with its stem. Rename or remove it.")
    return masks


class MaskFolders(MaskedImages):
    """Folders of images, of which the positives have masks with the same stems.

    Items have `image` (3, rows, columns) in 0..1, `mask` (1, rows, columns) of 0 and 1, `label` and `name`.

    Args:
        root: holds `images/` and `masks/`; or Loupe's `real/`, `fake/` and `masks/`.
    """

    def __init__(self, root: PathLike) -> None:
        root = existing_path("root", root)
        self._paths = [path for folder in image_folders(root) for path in list_rasters(folder)]
        if not self._paths:
            raise DataError(f"{root} has no images in images/. Put them there, and their masks in masks/.")
        maskable = {number: path for number, path in enumerate(self._paths) if casefold(path.parent.name) != "real"}
        self._masks = match_masks(maskable, locate(root, "masks"))
        self.has_mask = np.isin(np.arange(len(self._paths)), list(self._masks))
        self.labels = self.has_mask.astype(np.int64)
        unmasked = (path for number, path in enumerate(self._paths) if number not in self._masks)
        if missing := [path.name for path in unmasked if casefold(path.parent.name) == _POSITIVES]:
            raise DataError(f"{root} has no masks for the fakes {abbreviate(missing)}. Add them to masks/.")

    def name(self, index: int) -> str:
        path = self._paths[index]
        return path.name if casefold(path.parent.name) == "images" else f"{path.parent.name}/{path.name}"

    def source(self, index: int, kind: str) -> Path:
        return self._paths[index] if kind == "image" else self._masks[index]
