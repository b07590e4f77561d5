"""Where the modules and names of earlier releases are now. Users' programs and configs keep working through this."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

# A module that is gone, and those that hold its contents.
MOVED = {
    "data.arrays": "io.arrays",
    "data.bcolz": "datasets.identity.bcolz",
    "data.caching": "utils.caching",
    "data.cases": "data.fingerprints",
    "data.check": "datasets.volumes.check cases.problems",
    "data.class_folders": "datasets.identity.class_folders",
    "data.clips": "datasets.video.clips cases.layouts.clips",
    "data.conversion": "datasets.identity.conversion",
    "data.drawings": "datasets.synthetic.drawings",
    "data.geometry": "io.geometry",
    "data.identities": "datasets.identity.identities",
    "data.images": "io.formats",
    "data.layouts": "cases.layouts.labeled cases.problems cases.table",
    "data.masks": "datasets.masks",
    "data.nifti": "io.volumes io.nifti",
    "data.pair_lists": "datasets.identity.pair_lists",
    "data.pairs": "datasets.identity.pairs",
    "data.parquet": "datasets.parquet.tables",
    "data.parquet_cells": "datasets.parquet.cells",
    "data.parquet_pages": "datasets.parquet.pages",
    "data.parquet_splits": "datasets.parquet.split_files",
    "data.phantoms": "datasets.synthetic.phantoms",
    "data.pickled_pairs": "datasets.identity.pickled_pairs",
    "data.pictures": "io.raster",
    "data.pixels": "io.pixels",
    "data.recordio": "datasets.identity.recordio",
    "data.splits": "cases.splits",
    "data.survey": "datasets.volumes.statistics io.pixels io.formats",
    "data.windows": "datasets.video.windows",
    "data.work": "datasets.work",
    "degradation.pictures": "degradation.images",
    "devices": "utils.devices",
    "failures": "utils.failures",
    "files": "utils.files",
    "locking": "utils.locking",
    "paths": "utils.paths",
    "reports.pictures": "reports.figures",
    "settings": "utils.settings",
    "tasks.degrader": "workflow.degrader",
    "tasks.detection.data": "tasks.detection.cases tasks.detection.rows",
    "tasks.detection.export": "tasks.detection.transforms",
    "tasks.detection.sources": "tasks.detection.datasets",
    "tasks.embedding.data": "tasks.embedding.cases",
    "tasks.embedding.export": "tasks.embedding.outputs",
    "tasks.embedding.sources": "tasks.embedding.datasets",
    "tasks.inputs": "workflow.inputs",
    "tasks.networks": "workflow.networks",
    "tasks.plans": "workflow.plan",
    "tasks.recorder": "workflow.recorder",
    "tasks.report": "workflow.report",
    "tasks.restoration.data": "tasks.restoration.cases",
    "tasks.restoration.export": "tasks.restoration.transforms",
    "tasks.restoration.sources": "tasks.restoration.datasets",
    "tasks.run": "tasks.released workflow.run",
    "tasks.schedule": "workflow.schedule",
    "tasks.segmentation.cache": "tasks.segmentation.datasets",
    "tasks.segmentation.data": "tasks.segmentation.cases",
    "tasks.segmentation.export": "tasks.segmentation.transforms",
    "tasks.selection": "workflow.selection",
    "tasks.video_sr.data": "tasks.video_sr.cases",
    "tasks.video_sr.export": "tasks.video_sr.transforms",
    "tasks.video_sr.sources": "tasks.video_sr.datasets",
    "tasks.warps": "transforms.warps",
    "transforms.pictures": "transforms.images",
    "weights": "utils.weights",
}
# A package that has handed names on to others.
SPLIT = {"data": "datasets io", "tasks": "tasks.released workflow", "engines.parallel": "engines.ddp"}
# Whole names, and then parts of names.
REPLACED = {
    "PICTURE_SUFFIXES": "RASTER_SUFFIXES",
    "Share": "RankBatch",
    "cached_survey": "cached_statistics",
    "colour_of": "color_of",
    "fold": "casefold",
    "is_picture": "is_raster",
    "list_pictures": "list_rasters",
    "picture": "render",
    "picture_path": "raster_path",
    "some": "abbreviate",
    "survey_case": "case_statistics",
    "tolerate": "check_problems",
}
RENAMED = {
    "read_picture": "read_raster",
    "write_picture": "write_raster",
    "find_pack": "find_recordio",
    "pack_to_folders": "recordio_to_folders",
    "SignedPictures": "NormalizedImages",
    "Survey": "CaseStatistics",
    "Picture": "Image",
    "picture": "image",
    "PICTURE": "IMAGE",
    "abelled": "abeled",
}
RENAMED_ARGUMENTS = {"picture": "image", "pictures": "images", "centre": "center"}


def _look_up(module: str, homes: str, name: str) -> Any:
    if f"{module}.{name}".removeprefix("monai_ext.") in MOVED:
        return importlib.import_module(f"{module}.{name}")
    renamed = REPLACED.get(name) or functools.reduce(lambda text, pair: text.replace(*pair), RENAMED.items(), name)
    for home in () if name.startswith("__") else homes.split():
        contents = vars(importlib.import_module(f"monai_ext.{home}"))
        if renamed in contents:
            return contents[renamed]
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def released_names(package: str) -> Callable[[str], Any]:
    """A `__getattr__` for a package or module whose contents have been moved or renamed."""
    short = package.partition(".")[2]
    return functools.partial(_look_up, package, SPLIT.get(short, short))


def released_arguments(function: Function) -> Function:
    """Let a function take its arguments by their earlier names too."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{RENAMED_ARGUMENTS.get(name, name): value for name, value in kwargs.items()})

    return call  # type: ignore[return-value]


class _MovedModules:
    """Imports a module of `MOVED` as one that forwards to the new homes."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        is_moved = name.startswith("monai_ext.") and name.removeprefix("monai_ext.") in MOVED
        return ModuleSpec(name, self) if is_moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        homes = MOVED[module.__name__.removeprefix("monai_ext.")]
        for home in reversed(homes.split()):
            contents = vars(importlib.import_module(f"monai_ext.{home}"))
            vars(module).update({name: item for name, item in contents.items() if not name.startswith("_")})
        vars(module)["__getattr__"] = functools.partial(_look_up, module.__name__, homes)


def install() -> None:
    sys.meta_path.insert(0, _MovedModules())
