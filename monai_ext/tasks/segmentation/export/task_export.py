"""The export of a segmentation model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from monai_ext.errors import ExportError
from monai_ext.inference import Predictor, stock
from monai_ext.inference.layers import OneOfMembers, check_input
from monai_ext.inference.task_export import TaskExport, blotches, entry, write_blotches
from monai_ext.io.geometry import Grid, sides_text
from monai_ext.io.volumes import write_volume
from monai_ext.models.recorded_transforms import own_steps
from monai_ext.models.stored_parts import describe
from monai_ext.regions import bit_of
from monai_ext.tasks.segmentation.axis_order import FILE, UNKNOWN
from monai_ext.tasks.segmentation.export.config import ct_range, stock_config, window_size
from monai_ext.tasks.segmentation.export.ensemble import ensemble_config
from monai_ext.tasks.segmentation.export.nnunet import nnunet_config
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.review.limits import find_limits, store_limits
from monai_ext.utils.logs import job_logger

_MANY_OUTPUTS = 24
_PNG_CHANNELS = 4
_USUAL_STRIDE = 32
_TWO_WINDOWS_BELOW = 2**20  # voxels
_LEAST_LOG = -10.0  # of the probabilities that are compared
_TURNED = np.array([[0, 0, -1, 0], [1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]])  # the file's axes run to A, I and L
_MEMBERS = (
    "The config's inferer runs each member of this ensemble on its own windows, and averages their probabilities. "
    "`models/model.ts` takes a member's number as its second argument. The input below is the first member's, and "
    "`fold_N/models/plan.json` has each one's."
)
_DICOM_RESULTS = (
    "Results are NIfTI files. For a DICOM SEG of each series, give this folder to monai_ext. For an RTSTRUCT, write "
    "`rtstruct` in the place of `seg`.",
    '```bash\npip install "monai_ext[dicom]"\nmonai-ext predict . DATA OUT --output_format seg\n```',
)


class MirroredLogits(nn.Module):
    """The logits of a batch of windows, averaged over the `plan`'s flips."""

    def __init__(self, network: nn.Module, plan: Plan) -> None:
        super().__init__()
        self.module = network
        self.channels = len(plan.channels)
        self.flat_axis = 0 if plan.flat_axis is None or plan.takes_pictures else 2 + plan.flat_axis
        self.mirrored = sum(2**axis for axis in plan.flip_axes if axis in plan.axes)  # a bit for each axis
        self.exchanges = bool(plan.swapped_labels)
        self.order = plan.mirrored_outputs

    def _logits(self, image: torch.Tensor) -> torch.Tensor:
        if self.flat_axis > 0:
            return self.module(image.squeeze(self.flat_axis)).unsqueeze(self.flat_axis)
        return self.module(image)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        check_input(image, [self.channels], False)
        total = self._logits(image)
        count = 1
        for bits in range(1, 8):
            if bits & self.mirrored == bits:
                dims: list[int] = []
                for axis in range(3):
                    if bits >> axis & 1 == 1:
                        dims.append(2 + axis)
                logits = self._logits(image.flip(dims)).flip(dims)
                total = total + (logits[:, self.order] if self.exchanges and bits & 1 == 1 else logits)
                count += 1
        return total / count


def _names_only_monai(recipe: Any) -> bool:
    """Whether every class in a recipe, at any depth, is MONAI's or torch's."""
    if isinstance(recipe, dict):
        is_stock = str(recipe.get("_target_", "monai.")).startswith(("monai.", "torch."))
        return is_stock and _names_only_monai(list(recipe.values()))
    return not isinstance(recipe, list) or all(map(_names_only_monai, recipe))


def _stock_steps(plan: Plan, name: str) -> list[stock.Config]:
    """The user's own transforms in the recorded chain of this `name`, for the exported config."""
    steps = own_steps(plan.overlays.get(name))
    for step in steps:
        if not (isinstance(step, dict) and _names_only_monai(step) and "keys" in step):
            raise ExportError(f"The model was validated with {describe(step)}, which MONAI lacks. Use Predictor.")
    return [step | {"allow_missing_keys": True} for step in steps]


class Export(TaskExport):
    """The graph gives the logits of windows. Stock transforms do all else."""

    plan: Plan
    scores = ("dice", "precision", "recall", "hd95", "surface_dice")
    tolerance = 0.05

    def __init__(self, predictor: Predictor) -> None:
        super().__init__(predictor)
        plan = self.plan
        self.suffixes = stock.IMAGE_SUFFIXES if plan.takes_pictures else stock.VOLUME_SUFFIXES
        self.patch = window_size(plan)
        self.window = [len(plan.channels), *self.patch]
        if plan.keeps_overlaps and plan.takes_pictures and len(plan.outputs) > _PNG_CHANNELS:
            raise ExportError(
                f"An export writes a channel for each structure that may overlap, and a PNG file cannot hold "
                f"{len(plan.outputs)}. Use monai-ext predict, which writes a mask for each."
            )
        if len(plan.outputs) > _MANY_OUTPUTS and not plan.takes_pictures:
            job_logger.warning(self._memory())

    def _memory(self) -> str:
        gigabytes = 3 * 4 * len(self.plan.outputs) * 512 * 512 * 300 / 2**30
        return (
            f"Stock transforms hold all {len(self.plan.outputs)} logits of a scan, about three times over: "
            f"{gigabytes:.0f} GB for 512 x 512 x 300 voxels. monai_ext's own inference does not."
        )

    def store_limits(self, folder: Path, networks: Sequence[nn.Module]) -> None:
        limits = find_limits(self.model, networks)
        if limits is not None:
            store_limits(folder, "model.pt", networks, limits)

    def graph(self, network: nn.Module) -> nn.Module:
        return MirroredLogits(network, self.plan)

    def config(self) -> stock.Config:
        plan = self.plan
        if plan.arithmetic == "nnunet":
            return nnunet_config([plan], _stock_steps(plan, "postprocessing"))
        return stock_config(plan, _stock_steps(plan, "preprocessing"), _stock_steps(plan, "postprocessing"))

    def ensemble_graph(self, graphs: Sequence[nn.Module]) -> nn.Module:
        return OneOfMembers(graphs)

    def ensemble_config(self, members: Sequence[TaskExport]) -> stock.Config:
        plans = [self.plan, *self.plan.other_plans]
        if len({plan.takes_pictures for plan in plans}) > 1:
            raise ExportError("The ensemble has members for 2D images and for volumes. Export those of one kind.")
        if any(plan.arithmetic == "nnunet" for plan in plans):
            return nnunet_config(plans, _stock_steps(self.plan, "postprocessing"))
        if any("steps" in plan.normalization[0] for plan in plans):
            raise ExportError(
                "An ensemble that was fine-tuned from a MONAI bundle cannot be exported. Export one fold."
            )
        recorded = [_stock_steps(plan, "preprocessing") for plan in plans]
        return ensemble_config(plans, recorded, _stock_steps(self.plan, "postprocessing"))

    def check_own_transforms(self) -> None:
        """Stock transforms are repeated, unless they come before the bundle's own postprocessing."""
        steps = self.plan.overlays.get("postprocessing", [])
        if own_steps(steps[:1]) or (steps and self.plan.keeps_overlaps):
            raise ExportError(
                f"The model was validated with the postprocessing {describe(steps)}. An export repeats only steps that "
                "follow the bundle's own, on a map of labels. Use Predictor."
            )

    def _input_format(self) -> dict[str, Any]:
        plan = self.plan
        rules = plan.normalization
        is_ct = all(rule["kind"] == "ct" for rule in rules)
        ends = [end for rule in rules for end in ct_range(rule)] if is_ct else []
        axes = "as the file has them" if plan.axis_order in (FILE, UNKNOWN) else ", ".join(plan.axis_order)
        if plan.takes_pictures:
            is_flipped = plan.axis_order == "RAS"
            axes = "columns from right to left, then rows from bottom to top" if is_flipped else "columns, then rows"
        spacing = sides_text(plan.network_spacing)
        unit = "of the image's pixels" if plan.takes_pictures else "mm"
        kinds = ", ".join(dict.fromkeys(rule["kind"] for rule in rules))
        return entry(
            plan.channels,
            self.patch,
            [min(ends), max(ends)] if ends else [],
            is_patch_data=True,
            **({"modality": "CT", "format": "hounsfield"} if is_ct else {}),
            spacing=[None if axis == plan.flat_axis else plan.spacing[axis] for axis in range(len(self.patch))],
            orientation=axes,
            normalization=rules,
            description=(
                f"Windows of {sides_text(self.patch)}, with the axes {axes}, at {spacing} {unit}, "
                f"normalized as the preprocessing does ({kinds})."
            ),
        )

    def formats(self) -> tuple[dict[str, Any], dict[str, Any]]:
        plan = self.plan
        pred = entry(plan.outputs, self.patch, [], format="segmentation", is_patch_data=True, labels=plan.labels)
        if plan.regions:
            pred |= {"threshold": 0.5, "description": "Logits. A region is where its sigmoid is above 0.5."}
        else:
            pred["description"] = "Logits, in the order of the labels' values. The largest wins."
        if not plan.keeps_overlaps:  # MONAI Label names the values of a result by this
            pred["channel_def"] = {str(value): name for name, value in plan.labels.items()}
        else:
            del pred["labels"]
        pred["channel_names"] = plan.outputs
        return self._input_format(), pred

    def shapes(self) -> list[list[int]]:
        """Small, since a patch may take a GPU. The unit is a multiple of a usual U-Net's stride."""
        units = [math.gcd(side, _USUAL_STRIDE) for side in self.patch]
        if len(strides := self.plan.network_args.get("strides", ())):
            axes = len(self.plan.axes)
            totals = iter(np.prod([np.broadcast_to(stride, axes) for stride in strides], axis=0).tolist())
            units = [next(totals) if axis in self.plan.axes else 1 for axis in range(len(self.patch))]
        return [
            [
                len(self.plan.channels),
                *(1 if side == 1 else unit * n for side, unit, n in zip(self.patch, units, counts, strict=False)),
            ]
            for counts in ((2, 1, 1), (1, 2, 2))
        ]

    def _intensities(self, channel: int) -> tuple[float, float]:
        rule = self.plan.normalization[channel]
        ranges = self.plan.training_ranges
        if ranges:
            return float(np.mean(ranges["low"][channel])), float(np.mean(ranges["high"][channel]))
        return rule.get("low", 0), rule.get("high", 1)

    def write_example(self, folder: Path) -> Path:
        """Padded, on other axes and at another spacing than the plan's, and of about one window."""
        plan = self.plan
        count = len(plan.channels)
        wanted = (np.array(plan.patch_size) - 2).clip(3) | 1  # odd, so that no two slices are equally near
        if math.prod(plan.patch_size) < _TWO_WINDOWS_BELOW:
            wanted[plan.axes[0]] += 6
        if plan.takes_pictures:
            return write_blotches(folder / "example", [count, *wanted[1::-1]])
        sides = (wanted * [0.8, 1.2, 0.9]).astype(int) | 1
        affine = np.diag([*(wanted * plan.spacing / sides), 1]) @ _TURNED
        low, high = np.array([self._intensities(channel) for channel in range(count)]).T[..., None, None, None]
        padding = 4 if plan.crop else 0
        values = np.pad(blotches([count, *sides[[1, 2, 0]]]), [(0, 0), *[(padding, 0)] * 3]) * (high - low) + low
        path = folder / "example.nii"
        write_volume(path, values.astype(np.float32), Grid(values.shape[1:], count, affine))
        return path

    def compared(self, predictor: Predictor, path: Path, results: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """Logarithms of probabilities, which show a fault even where all is background."""
        plan = self.plan
        labels, probabilities = predictor(path, probabilities=True)
        logits, pred = (results[0][key].as_tensor() for key in ("raw", "pred"))
        logits, pred = (logits.mT, pred.mT) if plan.takes_pictures else (logits, pred)
        if plan.keeps_overlaps:
            labels = torch.stack([bit_of(labels.as_tensor(), number) for number in range(len(plan.regions))])
        theirs = nn.functional.logsigmoid(logits) if plan.regions else logits.log_softmax(0)
        ours = probabilities.log()
        if ours.shape == theirs.shape:
            theirs = theirs.where(logits.any(0), ours)  # outside of the crop
        return {
            "probability map": (ours.clamp(min=_LEAST_LOG), theirs.clamp(min=_LEAST_LOG)),
            "label map": (labels, pred),
        }

    def usage(self) -> list[str]:
        blocks = []
        if self.plan.keeps_overlaps:
            blocks.append("The structures may overlap, so a result has a channel of 0 and 1 for each.")
        if self.plan.other_plans and not self.plan.averages_logits:
            blocks.append(_MEMBERS)
        if not self.plan.takes_pictures:
            blocks += _DICOM_RESULTS
        return blocks

    def limits(self) -> list[str]:
        plan = self.plan
        limits = []
        if plan.largest_component:
            names = ", ".join(plan.largest_component)
            limits.append(f"Only the largest part is kept of {names}. Scores from training are without that step.")
        if plan.takes_pictures:
            return limits
        if len(plan.channels) > 1:
            limits.append("A scan is one 4D file, or the files CASE_0000, CASE_0001 and so on, in the channels' order.")
        return [*limits, "NRRD and MetaImage need the package itk.", self._memory()]

    def scored_labels(self) -> list[str]:
        return list(self.plan.regions or self.plan.table.names[1:])

    def packages(self) -> list[str]:
        packages = list(super().packages())
        if self.plan.largest_component or "postprocessing" in self.plan.overlays:
            packages.append("scikit-image")
        if self.plan.arithmetic == "nnunet":
            packages.append("scipy")
        return packages

    def counts(self) -> dict[str, Any]:
        found = super().counts()
        ranges = self.plan.training_ranges
        if ranges and not self.plan.takes_pictures:
            found["Voxel size (side of an equal cube)"] = "{:g} to {:g} mm".format(*ranges["voxel"])
            found["Scan size (likewise)"] = "{:.0f} to {:.0f} mm".format(*ranges["size"])
        for name, low, high in zip(self.plan.channels, ranges.get("low", ()), ranges.get("high", ()), strict=False):
            found[f"Intensities of {name}"] = f"{low[0]:g} to {high[1]:g}"
        return found
