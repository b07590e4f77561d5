"""One category of MVTec AD, or of a data set in its layout."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from monai_ext.cases.problems import mention_unread
from monai_ext.datasets.masks import MaskedImages, match_masks
from monai_ext.datasets.parquet.split_files import SPLIT_WORDS, split_name
from monai_ext.errors import DataError, abbreviate
from monai_ext.io.raster import list_rasters
from monai_ext.utils.files import PathLike
from monai_ext.utils.paths import casefold, existing_path, locate, visible

_GOOD = ("good", "ok")


def mvtec_splits(root: Path) -> dict[str, Path]:
    """The folders of a category's splits; none if `root` is not laid out so."""
    if not root.is_dir() or not all(locate(root, name).is_dir() for name in ("ground_truth", "test")):
        return {}
    folders = {split_name(entry.name): entry for entry in visible(root) if entry.is_dir()}
    return {split: folders[split] for split in SPLIT_WORDS if split in folders}


class MVTecImages(MaskedImages):
    """The images in `<split>/<kind>/`. Those of `test` may be defects, with masks in `ground_truth/<kind>/`.

    The kind of the negatives is `good` or `ok`.

    Items are those of `MaskFolders`, with names such as `test/crack/000.png`.

    Args:
        root: a category's folder, such as `bottle`.
        split: "train", "validation" or "test".
    """

    def __init__(self, root: PathLike, split: str = "test") -> None:
        self._root = root = existing_path("root", root)
        if (folder := mvtec_splits(root).get(split_name(split))) is None:
            raise DataError(f"{root} must hold ground_truth/, test/ and {split}/. Give the folder of one category.")
        self._paths, self._masks, unread = list[Path](), dict[int, Path](), list[Path]()
        for kind in visible(folder):
            images = list_rasters(kind) if kind.is_dir() else []
            unread += sorted(set(visible(kind)) - set(images)) if kind.is_dir() else [kind]
            if images and casefold(kind.name) not in _GOOD:
                if split_name(split) != "test":  # each folder numbers its images from 000, so stems would mislead
                    raise DataError(f"{kind} holds defects, but ground_truth/ is of test/ alone. Move them there.")
                self._add_masks(dict(enumerate(images, len(self._paths))), locate(root, f"ground_truth/{kind.name}"))
            self._paths += images
        mention_unread(unread)
        if not self._paths:
            raise DataError(f"{folder} has no images. Put them into good/, and a folder for each kind of defect.")
        self.has_mask = np.isin(np.arange(len(self._paths)), list(self._masks))
        self.labels = self.has_mask.astype(np.int64)

    def _add_masks(self, images: dict[int, Path], folder: Path) -> None:
        self._masks |= match_masks(images, folder)
        if missing := [path.name for number, path in images.items() if number not in self._masks]:
            raise DataError(f"{folder} has no masks for the defects {abbreviate(missing)}. Add <stem>_mask.png there.")

    def name(self, index: int) -> str:
        return self._paths[index].relative_to(self._root).as_posix()

    def source(self, index: int, kind: str) -> Path:
        return self._paths[index] if kind == "image" else self._masks[index]
