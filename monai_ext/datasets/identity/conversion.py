"""Writing identity data in its plainest forms. Each function returns a line on what it did."""

from __future__ import annotations

import csv
import io
import os
from collections.abc import Iterable
from pathlib import Path

import torch
from tqdm import tqdm

from monai_ext.datasets.identity.class_folders import ClassFolders
from monai_ext.datasets.identity.pair_lists import draw_pairs
from monai_ext.datasets.identity.pairs import VerificationPairs
from monai_ext.datasets.identity.recordio import RecordIOImages
from monai_ext.errors import SettingError
from monai_ext.io.raster import Source, file_bytes, opened, write_raster
from monai_ext.utils import settings
from monai_ext.utils.files import atomic_folder, write_text

MAX_PAIRS = 10**6


def _copy(source: Source, stem: Path) -> Path:
    with opened(source, 0) as image:
        path = stem.with_name(f"{stem.name}.{'jpg' if image.format in ('JPEG', 'MPO') else image.format.lower()}")
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(file_bytes(source))
    return path


def _write_list(path: Path, images: list[str], same: Iterable[bool]) -> None:
    """A line for each two `images`."""
    rows = zip(images[::2], images[1::2], map(int, same), strict=True)
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(rows)
    write_text(path, text.getvalue())


def recordio_to_folders(records: RecordIOImages, target: Path) -> str:
    """`<class>/<key>.jpg`. The numbers are padded with zeros, so that their order as text is the file's."""
    class_digits = len(str(records.num_classes - 1))
    key_digits = len(str(records.keys[-1]))
    with atomic_folder(target) as folder:
        for index in tqdm(range(len(records)), unit="image", disable=None):
            image, label = records.entry(index)
            _copy(image, folder / str(label).zfill(class_digits) / records.name(index).zfill(key_digits))
    return f"Wrote {len(records)} images to {target}."


def pairs_to_images(pairs: VerificationPairs, target: Path) -> str:
    """`images/<number>.jpg` and `pairs.txt`. The rows of a bcolz array become PNG files."""
    names = []
    with atomic_folder(target) as folder:
        for index in tqdm(range(len(pairs)), unit="image", disable=None):
            stem = folder / "images" / str(index).zfill(len(str(len(pairs) - 1)))
            source = pairs.source(index)
            path = write_raster(stem, pairs[index]["image"], torch.uint8) if source is None else _copy(source, stem)
            names.append(f"images/{path.name}")
        _write_list(folder / "pairs.txt", names, pairs.same)
    return f"Wrote {len(pairs.same)} pairs to {target / 'pairs.txt'}."


def folders_to_pairs(folders: ClassFolders, target: Path, count: int, seed: int) -> str:
    """A list with as many same as different pairs, whose paths start at its own folder."""
    if os.path.lexists(target):
        raise SettingError(f"{target} exists. Give the name of a new file for the list, such as pairs.txt.")
    pairs, same = draw_pairs(folders.labels, int(settings.number("pairs", count, 2, MAX_PAIRS)), seed)
    start = target.parent.resolve()
    files = [folders.entry(index)[0] for index in pairs.ravel().tolist()]
    paths = [os.path.relpath(file.parent.resolve() / file.name, start) for file in files]
    _write_list(target, paths, same)
    fewer = ", which is all that these images give" if len(same) < count - 1 else ""
    return f"Wrote {len(same)} pairs of {folders.num_classes} identities to {target}{fewer}."
