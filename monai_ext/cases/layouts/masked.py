"""The rows of a detection data set in folders: images, of which the positives have masks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from monai_ext.cases.folders import side_folders, subfolders
from monai_ext.cases.names import is_label_name
from monai_ext.cases.pairing import pair_by_name
from monai_ext.cases.problems import mention_unread
from monai_ext.cases.table import TEST, Case
from monai_ext.errors import DataError, abbreviate
from monai_ext.io.raster import list_rasters
from monai_ext.utils.paths import casefold, locate, visible

_POSITIVES = "fake"
_NEGATIVES = "real"  # Loupe's raw folders
_GOOD = ("good", "ok")


def image_folders(root: Path) -> list[Path]:
    """Those of `images/`, `fake/` and `real/` that exist."""
    folders = [locate(root, name) for name in ("images", _POSITIVES, _NEGATIVES)]
    return list(filter(Path.is_dir, folders))


def _masks_of(images: Sequence[Path], folder: Path) -> dict[Path, Path]:
    """The masks in `folder`, by the images that have their names."""
    masks = list_rasters(folder) if folder.is_dir() else []
    found = pair_by_name({image: f"{image.parent}/{image.stem}" for image in images}, {m: m.stem for m in masks})
    paired = {image: own[0] for image, own in found.items() if len(own) == 1}
    for mask in sorted(set(masks) - set(paired.values())):
        raise DataError(f"{mask} must be the only mask of exactly one image with its stem. Rename or remove it.")
    return paired


def read_mask_folders(root: Path) -> list[Case]:
    """From `images/` and `masks/`, or from Loupe's `real/`, `fake/` and `masks/`."""
    images = [path for folder in image_folders(root) for path in list_rasters(folder)]
    if not images:
        raise DataError(f"{root} has no images in images/. Put them there, and their masks in masks/.")
    masks = _masks_of([path for path in images if casefold(path.parent.name) != _NEGATIVES], locate(root, "masks"))
    if missing := [path.name for path in images if path not in masks and casefold(path.parent.name) == _POSITIVES]:
        raise DataError(f"{root} has no masks for the fakes {abbreviate(missing)}. Add them to masks/.")
    cases = []
    for path in images:
        name = path.name if casefold(path.parent.name) == "images" else f"{path.parent.name}/{path.name}"
        cases.append(Case(name, (path,), masks.get(path)))
    return cases


def unread_masks(roots: Sequence[Path], all_splits: Sequence[Path]) -> Iterator[str]:
    """Say where the images in these `roots` would be negatives only because their masks are not found."""
    have_masks = any(locate(root, "masks").is_dir() for root in all_splits)
    for root in roots:
        folder = locate(root, "masks")
        if folder.is_dir():
            stems = {casefold(path.stem) for inner in image_folders(root) for path in list_rasters(inner)}
            stems -= {casefold(path.stem) for path in list_rasters(folder)}
            if names := sorted(path.name for path in visible(folder) if casefold(path.stem) in stems):
                yield f"{folder} has masks in a format that is not read: {abbreviate(names)}. Save them as PNG."
        elif have_masks or any(map(is_label_name, subfolders(root))):
            yield f"{root} has no masks/, so all its images would be negatives. Add that folder, empty if they are."


def mvtec_splits(root: Path) -> dict[str, Path]:
    """The folders of the splits of a category of MVTec AD; none if `root` is not laid out so."""
    return side_folders(root) if all(locate(root, name).is_dir() for name in ("ground_truth", "test")) else {}


def read_mvtec(root: Path, split: str) -> list[Case]:
    """From `<split>/<kind>/`. Those of `test` may be defects, with masks in `ground_truth/<kind>/`."""
    folder = mvtec_splits(root).get(split)
    if folder is None:
        raise DataError(f"{root} must hold ground_truth/, test/ and {split}/. Give the folder of one category.")
    cases: list[Case] = []
    unread = [entry for entry in visible(folder) if not entry.is_dir()]
    for kind in subfolders(folder):
        images = list_rasters(kind)
        unread += sorted(set(visible(kind)) - set(images))
        masks = {}
        if images and casefold(kind.name) not in _GOOD:
            if split != TEST:  # each folder numbers its images from 000, so stems would mislead
                raise DataError(f"{kind} holds defects, but ground_truth/ is of test/ alone. Move them there.")
            truth = locate(root, f"ground_truth/{kind.name}")
            masks = _masks_of(images, truth)
            if missing := abbreviate([path.name for path in images if path not in masks]):
                raise DataError(f"{truth} has no masks for the defects {missing}. Add <stem>_mask.png there.")
        cases += [Case(path.relative_to(root).as_posix(), (path,), masks.get(path)) for path in images]
    mention_unread(unread)
    if not cases:
        raise DataError(f"{folder} has no images. Put them into good/, and a folder for each kind of defect.")
    return cases
