"""Images that may have a mask: the common base, and readers of files."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from monai_ext.cases.layouts.masked import read_mask_folders, read_mvtec
from monai_ext.cases.table import Case
from monai_ext.datasets.parquet.split_files import split_name
from monai_ext.errors import DataError
from monai_ext.io.depth import FULL_WHITE, sampled_white
from monai_ext.io.pixels import any_to_unit
from monai_ext.io.raster import Source, opened, read_raster, upright
from monai_ext.io.soft_edges import CLASS_NUMBERS, flat_values
from monai_ext.utils.files import PathLike
from monai_ext.utils.paths import existing_path

_FEW_LEVELS = 6


def _has_blends(values: np.ndarray) -> bool:
    """Whether there are many levels above 0, of which most fill no area."""
    levels, _, is_flat = flat_values(values)
    is_flat = is_flat[levels > 0]
    return len(is_flat) >= _FEW_LEVELS and 2 * is_flat.sum() < len(is_flat)


def _without_ground(image: Image.Image) -> Image.Image:
    """Black where it is transparent, whatever color is stored there. One of a single color, or black, is its alpha."""
    pixels = np.array(image)
    colors = pixels[..., :-1]
    alpha = pixels[..., -1]
    if alpha.min() == alpha.max():
        return image
    is_one_color = (colors == colors[0, 0]).all()
    colors[alpha == 0] = 0
    if is_one_color or not colors.any():
        return Image.fromarray(alpha)
    return Image.fromarray(pixels)


def read_mask(source: Source) -> torch.Tensor:
    """A mask (1, rows, columns) of 0 and 1, as uint8.

    Palette indices, small numbers, a handful of levels and levels that fill areas are classes, and all but 0 count.
    Otherwise the edges are soft, or JPEG's, and what is over half the highest value counts.
    """
    with opened(source) as file:
        image = upright(file)
        is_lossy = file.format == "JPEG"
        if image.mode == "P":
            colors = [color for _, color in image.convert("RGB").getcolors(256)]
            if all(r == g == b for r, g, b in colors) and len(colors) == len(image.getcolors(256)) and max(colors)[0]:
                image = image.convert("L")  # an optimizer's gray palette, whose order means nothing
        elif image.mode in ("RGBA", "LA"):
            image = _without_ground(image)
        values = np.asarray(image if len(image.getbands()) == 1 else image.convert("RGB"))
    values = values if values.ndim == 2 else values.max(axis=2)
    highest = float(values.max())
    marked = values[values > 0]
    may_be_soft = image.mode != "P" and (highest >= CLASS_NUMBERS or values.dtype.kind == "f")
    is_soft = may_be_soft and (marked != highest).any() and (is_lossy or _has_blends(values))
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

    def case(self, index: int) -> Case:
        """Its row in a table of cases."""
        return Case(self.name(index), ())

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

    @functools.cached_property
    def _white_level(self) -> int:
        return sampled_white(lambda index: read_raster(self.source(index, "image")), range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        image, mask = self.pair(index)
        white = self._white_level if image.dtype == torch.uint16 else FULL_WHITE
        image = any_to_unit(image.expand(3, -1, -1), white)
        return {"image": image, "mask": mask, "label": int(self.labels[index]), "name": self.name(index)}


class MaskFiles(MaskedImages):
    """The rows of a table of cases, whose images and masks are files."""

    def __init__(self, cases: Sequence[Case]) -> None:
        self._cases = cases
        self.has_mask = np.array([case.label is not None for case in cases], bool)
        self.labels = self.has_mask.astype(np.int64)

    def name(self, index: int) -> str:
        return self._cases[index].name

    def case(self, index: int) -> Case:
        return self._cases[index]

    def source(self, index: int, kind: str) -> Path:
        case = self._cases[index]
        return case.label if kind == "mask" and case.label else case.images[0]


class MaskFolders(MaskFiles):
    """Folders of images, of which the positives have masks with the same stems.

    Items have `image` (3, rows, columns) in 0..1, `mask` (1, rows, columns) of 0 and 1, `label` and `name`.

    Args:
        root: holds `images/` and `masks/`; or Loupe's `real/`, `fake/` and `masks/`.
    """

    def __init__(self, root: PathLike) -> None:
        super().__init__(read_mask_folders(existing_path("root", root)))


class MVTecImages(MaskFiles):
    """The images in `<split>/<kind>/`. Those of `test` may be defects, with masks in `ground_truth/<kind>/`.

    The kind of the negatives is `good` or `ok`.

    Items are those of `MaskFolders`, with names such as `test/crack/000.png`.

    Args:
        root: a category's folder, such as `bottle`.
        split: "train", "validation" or "test".
    """

    def __init__(self, root: PathLike, split: str = "test") -> None:
        super().__init__(read_mvtec(existing_path("root", root), split_name(split)))
