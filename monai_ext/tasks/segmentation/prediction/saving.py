"""Writing a label map, and keeping the verdict on it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from monai.transforms import Transform

from monai_ext.io.label_files import label_ending, write_labels, write_structures
from monai_ext.io.planes import grid_of, read_any
from monai_ext.io.structures import Structure
from monai_ext.regions import bit_of
from monai_ext.tasks.segmentation.prediction.label_maps import label_map_of
from monai_ext.tasks.segmentation.review.drawing import draw_doubt
from monai_ext.tasks.segmentation.review.findings import appearance_of, findings_of
from monai_ext.tasks.segmentation.review.judge import Judge
from monai_ext.tasks.segmentation.review.limits import find_limits
from monai_ext.utils.files import PathLike
from monai_ext.utils.paths import safe_name
from monai_ext.workflow.run import Run
from monai_ext.workflow.saving import PredictionSaver

# By the ending of a label map, that of the file which holds overlapping structures in its format.
_LAYERED = {".nrrd": ".seg.nrrd", ".seg.nrrd": ".seg.nrrd", ".seg.dcm": ".seg.dcm", ".rtstruct.dcm": ".rtstruct.dcm"}


def structures_of(codes: np.ndarray, labels: Mapping[str, int]) -> list[Structure]:
    """The structures of a prediction (channels, X, Y, Z) that has a bit for each of the labels above 0."""
    structures = [Structure(name, value) for name, value in labels.items() if value]
    for number, structure in enumerate(structures):
        structure.add(bit_of(codes, number).astype(bool))
    return structures


def write_label_map(sample: Mapping[Any, Any], folder: Path, output_format: str | None) -> None:
    """Write `<name>` on the grid of the scan at `path`, in the `output_format` or else in that scan's own.

    Structures that may overlap get a folder of masks, in a format that cannot hold them in one file.
    """
    scan = Path(sample["path"])
    stem = folder / safe_name(sample["name"])
    ending = label_ending(scan, output_format)
    are_bits = bool(sample.get("are_bits"))
    label_map = label_map_of(sample["pred"], are_bits)
    grid = grid_of(scan)
    labels = sample.get("label_names", {})
    if not are_bits:
        write_labels(Path(f"{stem}{ending}"), label_map, grid, labels)
    elif ending in _LAYERED:
        write_structures(Path(f"{stem}{_LAYERED[ending]}"), structures_of(label_map, labels), grid)
    else:
        for item in structures_of(label_map, labels):
            write_labels(stem / f"{safe_name(item.name)}{ending}", item.mask(grid.shape), grid, {item.name: 1})


class LabelMapSaver(PredictionSaver):
    """Writes each label map of a `run` into `folder`, and gives the run's outputs the verdict on it."""

    writes_in_background = True

    def __init__(self, run: Run, folder: PathLike) -> None:
        super().__init__(folder)
        self.run = run

    def attach(self, engine: Any) -> None:
        super().attach(engine)
        self.judge = Judge(engine.inferer.members[0].plan, find_limits(self.run.model, engine.inferer.networks))

    def without_image(self, sample: dict[str, Any]) -> dict[str, Any]:
        return super().without_image(sample) | {"appearance": appearance_of(sample["image"])}

    def save(self, sample: Mapping[Any, Any]) -> None:
        write_label_map(sample, self.folder, self.run.settings.get("output_format"))
        if self.outputs is None:
            return
        plan = self.judge.plan
        stem = safe_name(sample["name"])
        scan = Path(sample["path"])
        findings = findings_of(plan, sample, sample["appearance"])
        verdict = self.judge(findings, self.outputs.notes.get(stem, ()))
        if verdict.reasons:
            verdict.drawing = draw_doubt(plan, sample, read_any(scan), verdict.structures)
        self.outputs.keep_verdict(stem, verdict)


class SaveLabelMapd(Transform):
    """Write `pred` to `folder`, on the grid of the scan at `path`, in the `output_format` or that scan's own."""

    def __init__(self, folder: PathLike, output_format: str | None = None) -> None:
        self.folder = Path(folder)
        self.output_format = output_format

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        write_label_map(data, self.folder, self.output_format)
        return dict(data)
