"""Preprocessed cases on disk, shared by ranks and runs, and read in patches."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from monai_ext.cases.scans.reading import read_label, read_scan
from monai_ext.cases.scans.statistics import digest_of
from monai_ext.cases.table import Case
from monai_ext.errors import DataError
from monai_ext.io.arrays import mapped
from monai_ext.io.geometry import resampled_shape, resize_labels, to_ras
from monai_ext.io.planes import grid_of
from monai_ext.regions import bit_of
from monai_ext.shared_work import map_shared
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.training.label_resampling import resample_labels
from monai_ext.utils.paths import safe_name
from monai_ext.volumes.preprocessing import index_of
from monai_ext.workflow.run import Run

_VERSION = 1
_POINTS_PER_LABEL = 256


def _foreground_points(ranks: np.ndarray, count: int) -> np.ndarray:
    """(labels present, points, 3): voxels spread evenly through each foreground label."""
    flat = ranks.ravel()
    where = np.flatnonzero((flat > 0) & (flat < count))
    where = where[np.argsort(flat[where], kind="stable")]
    sizes = np.bincount(flat[where])
    sizes = sizes[sizes > 0]
    picks = (np.cumsum(sizes) - sizes)[:, None] + np.arange(_POINTS_PER_LABEL) * sizes[:, None] // _POINTS_PER_LABEL
    return np.stack(np.unravel_index(where[picks], ranks.shape[-3:]), axis=-1).astype(np.int32)


def _unknown_outputs(case: Case, plan: Plan) -> torch.Tensor:
    return torch.tensor([name in case.unknown for name in plan.outputs])


def truth_of(case: Case, plan: Plan, cached: Mapping[str, np.ndarray] | None = None) -> dict[str, Any]:
    """What scoring needs beside the image: the true `label` with its `spacing`, on the grid of the file at `path`.

    `covered` has the voxels that overlapping labels hide there, and `unknown` says for each of the `plan`'s outputs
    whether it is not drawn. The truth is read from the case's files unless it is among the `cached` arrays.
    """
    grid = grid_of(case.images[0])
    if cached is None or "truth" not in cached:
        truth = read_label(case, grid)
        cached = {"truth": truth.array, "covered": truth.covered}
    item = {
        "label": torch.from_numpy(np.array(cached["truth"], np.int32, order="C")),
        "spacing": torch.tensor(grid.spacing, dtype=torch.float64),
        "voxel_edges": torch.tensor(grid.voxel_edges, dtype=torch.float64),
        "unknown": _unknown_outputs(case, plan),
        "name": case.name,
        "path": str(case.images[0]),
    }
    if len(cached.get("covered", ())):
        item["covered"] = torch.from_numpy(np.array(cached["covered"]))
    return item


class PreprocessedCases(Sequence[dict[str, Any]]):
    """One side of the run's cases as the `plan` prepares them, made once and kept in the `run`'s `cache_dir`.

    An entry is named by a digest of the case's voxels and the plan's settings, so a change to either makes a new one.

    For `training` an item has `image` and `label` (channel numbers; the ignore label is one past the last; or the
    codes of regions) as memory maps, which cost nothing until they are sliced, and `foreground` for `RandPatchd`.
    If some labels are partly drawn, it has `unknown` too.
    Otherwise it has the whole `image` with its `box`, and what `truth_of` gives.
    """

    def __init__(self, run: Run, plan: Plan, training: bool = False) -> None:
        cases = run.cases.train if training else run.cases.validation
        self.plan = plan
        self.training = training
        self.folder = run.cache_dir
        self.cases = [case for case, _ in cases]
        self._digests = [stats.digest for _, stats in cases]
        self._covered_digests = [stats.covered_digest for _, stats in cases]
        shapes = [(stats.content if plan.crop else stats.shape, stats.spacing) for _, stats in cases]
        self.sizes = [math.prod(resampled_shape(*extent, plan.spacing)) for extent in shapes]
        more = (plan.flat_axis, plan.crop, plan.regions, plan.ignore_label, plan.keeps_thick_slices, *plan.conventions)
        self._settings = repr(
            (_VERSION, plan.spacing, plan.normalization, plan.table.values, *more, plan.interpolates_labels)
        )
        map_shared(self._ensure, range(len(self)), run.world, "Preprocessing")

    def __len__(self) -> int:
        return len(self.cases)

    def fingerprint(self) -> str:
        texts = [digest + "".join(case.unknown) for digest, case in zip(self._digests, self.cases, strict=True)]
        if self.plan.keeps_overlaps:
            texts += self._covered_digests
        return hashlib.sha256("".join(texts).encode()).hexdigest()[:12]

    def record(self, index: int) -> dict[str, Any]:
        case = self.cases[index]
        return {"name": case.name, "image": list(case.images), "label": case.label}

    def inputs(self) -> dict[str, Sequence[Path]]:
        """The files, by the stems of their predictions."""
        return {safe_name(case.name): case.images for case in self.cases}

    def _paths(self, index: int) -> dict[str, Path]:
        contents = self._digests[index] + self._covered_digests[index]
        if self.plan.regions:  # those that are unknown get no points in `foreground`
            contents += "".join(self.cases[index].unknown)
        key = hashlib.sha256((contents + self._settings).encode()).hexdigest()[:24]
        parts = ["image", "label", "foreground"] if self.training else ["image", "box"]
        if self.cases[index].structures and not self.training:  # such as a hundred masks, which are slow to read
            parts += ["truth", "covered"] if self._covered_digests[index] else ["truth"]
        return {part: self.folder / f"{key}.{part}.npy" for part in parts}

    def _build(self, index: int) -> dict[str, np.ndarray]:
        case = self.cases[index]
        table = self.plan.table
        images = read_scan(case.images)
        grid = images[0].grid
        label = read_label(case, grid)
        if (digest_of([*images, label]), label.covered_digest) != (self._digests[index], self._covered_digests[index]):
            raise DataError(f"The files of {case.name} changed during the run. Restore them, or start a new run.")
        preprocessing = self.plan.preprocessing
        box = np.array(preprocessing.box_of(images))
        image = preprocessing.image(images, case.images[0], box).numpy()
        arrays = {"image": image, "truth": label.array, "covered": label.covered, "box": box}
        if not self.training:
            return arrays
        regions = self.plan.region_table
        whole = label.array if regions is None else regions.codes(label.array[0], label.covered, self.plan.ignore_label)
        inside = to_ras(whole, preprocessing.oriented(grid))[index_of(box)]
        if self.plan.interpolates_labels:
            values = resample_labels(inside, image.shape[1:], preprocessing.thick_axis(grid, is_way_back=False))
        else:
            values = resize_labels(inside, image.shape[1:])
        if regions is not None:
            drawn = [number for number, name in enumerate(regions.names) if name not in case.unknown]
            points = [_foreground_points(bit_of(values, number) * (values[0] >= 0), 2) for number in drawn]
            foreground = np.concatenate([np.empty((0, _POINTS_PER_LABEL, 3), np.int32), *points])
            return {**arrays, "label": np.ascontiguousarray(values), "foreground": foreground}
        ranks = table.ranks(torch.from_numpy(values.astype(np.int32, order="C"))).numpy()
        ranks = ranks.astype(np.uint8 if len(table) < 256 else np.int16)
        return {**arrays, "label": ranks, "foreground": _foreground_points(ranks, len(table))}

    def _open(self, index: int, verify: bool = False) -> dict[str, Any]:
        return mapped(self._paths(index), lambda: self._build(index), verify)

    def _ensure(self, index: int) -> None:
        self._open(index, verify=True)

    def __getitem__(self, index: Any) -> Any:
        case = self.cases[index]
        item = self._open(index)
        if self.training:
            unknown = {"unknown": _unknown_outputs(case, self.plan)} if self.plan.partly_drawn else {}
            return {**item, **unknown, "name": case.name}
        image = torch.from_numpy(np.array(item["image"]))
        prepared = self.plan.preprocessing.as_item(image, grid_of(case.images[0]), item["box"])
        if self.plan.other_plans:  # whose preprocessing is not cached
            prepared = self.plan.prepare(read_scan(case.images), case.images[0])
        return prepared | truth_of(case, self.plan, item)
