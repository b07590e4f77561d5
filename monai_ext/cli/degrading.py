"""The work behind `monai-ext degrade`."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from monai_ext.cases.folders import find_files
from monai_ext.cases.names import with_unique_names
from monai_ext.cases.table import Case
from monai_ext.errors import DataError, SettingError
from monai_ext.io.dicom.folders import joined
from monai_ext.io.formats import VOLUME_ENDINGS, Image, describe_images, list_images, name_of, read_image, write_image
from monai_ext.io.geometry import ras_extent, to_ras
from monai_ext.io.pixels import shows_air
from monai_ext.io.raster import is_raster
from monai_ext.io.volumes import has_volume_ending
from monai_ext.reports.sheet import save_sheet
from monai_ext.seeding import derive_seed
from monai_ext.transforms import RandCTDegradationd, RandImageEffectsd, RandMRIDegradationd, RandRealESRGANd
from monai_ext.utils.allocation import is_out_of_memory
from monai_ext.utils.files import write_json
from monai_ext.utils.paths import existing_path
from monai_ext.workflow.input_faults import NO_MEMORY

_CHAINS: dict[str, Any] = {"image": RandImageEffectsd, "mri": RandMRIDegradationd, "ct": RandCTDegradationd}
_SHEET_SIDE = 160
_SOFT_TISSUE = (-160.0, 300.0)


def _inputs(arguments: argparse.Namespace) -> list[Path]:
    if paths := joined(find_files(existing_path("input", arguments.input), list_images)):
        return paths
    raise DataError(f"{arguments.input} holds no {describe_images()}. Check the path.")


def _kind(image: Image, arguments: argparse.Namespace) -> str:
    if image.grid is None:
        by_effect = arguments.effect or arguments.severity or arguments.sheet
        kind = arguments.kind or ("image" if by_effect else "real-esrgan")
    else:
        kind = arguments.kind or ("ct" if shows_air(float(np.quantile(image.values.numpy(), 0.01))) else "mri")
        if kind not in ("mri", "ct"):
            raise DataError(f"{image.path} is a volume, and --kind {kind} is for 2D images. Use mri or ct.")
    foreign = ("effect", "severity", "sheet") if kind == "real-esrgan" else ("scale", "preset")
    if given := [name for name in foreign if getattr(arguments, name)]:
        raise SettingError(f"--{given[0]} does not go with --kind {kind}. Leave one of them out.")
    return kind


def _options(image: Image, kind: str) -> dict[str, Any]:
    if kind in ("mri", "ct"):
        return {}
    return {"value_range": None if image.values.dtype == torch.uint8 else "image"}  # 16 bits often hold only 12


def write_copies(arguments: argparse.Namespace) -> int:
    """Degrade each input. A file that cannot be read, or is too large, is reported, and does not stop the others."""
    if is_raster(arguments.output) or has_volume_ending(arguments.output):
        raise SettingError(f"The output is a folder for the copies, but {arguments.output} is a file's name.")
    cases = with_unique_names([Case(name_of(path), (path,)) for path in _inputs(arguments)])
    if any(case.images[0].parent.resolve() == arguments.output.resolve() for case in cases):
        raise SettingError(f"{arguments.output} holds the inputs, which would be overwritten. Choose another folder.")
    endings = (".json", ".png", *VOLUME_ENDINGS)
    taken = [path for case in cases for ending in endings if (path := arguments.output / (case.name + ending)).exists()]
    if taken and not arguments.overwrite:
        raise SettingError(f"{taken[0]} exists. Choose another folder, or add --overwrite.")
    failed = 0
    for case in cases:
        try:
            image = read_image(case.images[0])
            kind = _kind(image, arguments)
            for note in () if image.grid is None else image.grid.notes:
                print(f"Note: {note}", file=sys.stderr)
            if kind == "real-esrgan":
                scale = 4 if arguments.scale is None else arguments.scale
                preset = arguments.preset or "x4plus"
                transform = RandRealESRGANd("image", scale, preset=preset, **_options(image, kind))
            else:
                options = {"effects": arguments.effect, "severity": arguments.severity, **_options(image, kind)}
                transform = _CHAINS[kind]("image", effect_prob=1, **options)
            transform.set_random_state(derive_seed(arguments.seed, case.name))
            degraded = transform({"image": image.with_affine()})
        except Exception as error:
            is_refusal = isinstance(error, DataError | SettingError)  # an option may suit only some of a folder's files
            if not (is_refusal or is_out_of_memory(error)):
                raise
            print(f"Error: {case.images[0].name} is left out: {error if is_refusal else NO_MEMORY}", file=sys.stderr)
            failed += 1
            continue
        dtype = image.values.dtype if image.grid is None else torch.float32
        path = write_image(arguments.output / case.name, degraded["image"], image, dtype)
        record = {"source": image.path.name, "transform": type(transform).__name__, **_options(image, kind)}
        write_json(arguments.output / f"{case.name}.json", {**record, "params": transform.recorded(degraded)})
        print(f"{image.path} -> {path} ({kind})")
    return int(failed > 0)


def write_sheet(arguments: argparse.Namespace) -> int:
    """Show the middle of a 2D image, or a volume's middle coronal slice, which cuts across its axial slices."""
    if arguments.output.suffix.lower() != ".png" or (arguments.output.exists() and not arguments.overwrite):
        raise SettingError(f"A sheet needs the name of a new .png file (or --overwrite), got {arguments.output}.")
    if arguments.severity:
        raise SettingError("A sheet shows every severity. Leave out --severity.")
    image = read_image(_inputs(arguments)[0])
    kind = _kind(image, arguments)
    options = _options(image, kind)
    aspect = 1.0
    values = image.values.numpy()
    if image.grid is not None:
        values = to_ras(values[:1], image.grid)
        options["spacing"] = ras_extent(image.grid)[1]
        aspect = options["spacing"][2] / options["spacing"][0]
    side = _SHEET_SIDE if image.grid is None else 2 * _SHEET_SIDE
    values = values[(slice(None), *(slice(max(0, (n - side) // 2), (n + side) // 2) for n in values.shape[1:]))]

    def view(array: np.ndarray) -> np.ndarray:
        return array if image.grid is None else np.rot90(array[:, :, array.shape[2] // 2], axes=(1, 2))

    chain = _CHAINS[kind]
    rows = {}
    for name in chain("image", effects=arguments.effect).settings:
        visible = {"axis": values.ndim - 2} if "axis" in chain.table[name].settings else {}
        rows[name] = [view(values)]
        for severity in range(1, 6):
            transform = chain("image", 1, effects={name: visible}, severity=severity, **options)
            rows[name].append(view(transform.set_random_state(arguments.seed)({"image": values})["image"]))
    window = np.quantile(view(values), (0, 0.998)).tolist()
    if kind == "ct" and shows_air(window[0]):
        window = _SOFT_TISSUE
    elif values.dtype == np.uint8:
        window = (0, 255)
    save_sheet(arguments.output, rows, ["clean", *(f"severity {n}" for n in range(1, 6))], window, aspect)
    print(f"{image.path} -> {arguments.output} ({kind})")
    return 0
