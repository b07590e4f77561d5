"""Holding a written export to the run that it was made from."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events
from monai.bundle import ConfigParser
from monai.transforms import Invertd, SaveImaged
from torch import nn

from monai_ext.errors import ExportError, causes
from monai_ext.inference.predictor import Predictor
from monai_ext.inference.task_export import TaskExport, blotches

_OUTLIERS = 0.005  # the share of values that may differ by more: rounding can move one over a threshold
_GRAPH_TOLERANCE = 0.005  # of the largest value


def _last_line(error: BaseException) -> str:
    return str(list(causes(error))[-1]).strip().rpartition("\n")[2]


def _require_agreement(what: str, ours: torch.Tensor, theirs: torch.Tensor, tolerance: float) -> None:
    ours, theirs = (side.as_subclass(torch.Tensor).cpu().double() for side in (ours, theirs))
    if ours.shape != theirs.shape:
        raise ExportError(f"{what} has the shape {tuple(theirs.shape)}, and the run gives {tuple(ours.shape)}.")
    distance = (ours - theirs).abs().nan_to_num(torch.inf, torch.inf)
    if (share := float((distance > tolerance).double().mean())) > _OUTLIERS:
        raise ExportError(f"{what} differs from the run's in {share:.1%} of its values, by up to {distance.max():.3g}.")


def check_graph(
    kind: str, converted: Callable[[torch.Tensor], torch.Tensor], graph: nn.Module, shapes: Sequence[Sequence[int]]
) -> None:
    """Compare a graph of some `kind` with the Python `graph` that it was made from. The first shape comes twice."""
    for number, shape in enumerate(shapes):
        images = torch.stack([torch.from_numpy(blotches(shape, seed)) for seed in range(1 if number else 2)])
        try:
            expected = graph(images)
            found = converted(images)
        except Exception as error:  # ONNX Runtime's errors have no common base
            raise ExportError(f"The {kind} model fails on the shape {shape}: {_last_line(error)}") from error
        tolerance = _GRAPH_TOLERANCE * float(expected.abs().max())
        _require_agreement(f"The {kind} model's result for the shape {shape}", expected, found, tolerance)


def _keep_raw(sample: Mapping[str, Any]) -> dict[str, Any]:
    return {**sample, "raw": sample["pred"].clone()}


def _run_export(folder: Path, source: Path, output: Path, device: torch.device) -> list[dict[str, Any]]:
    """Run the config as `monai.bundle run` would, and keep each result."""
    parser = ConfigParser()
    results: list[dict[str, Any]] = []
    parser.read_config(folder / "configs" / "inference.json")
    parser.read_meta(folder / "configs" / "metadata.json")
    parser.update({"bundle_root": folder, "dataset_dir": source, "output_dir": output, "device": device})
    parser["announce"] = "$lambda item: item"
    postprocessing = parser.get_parsed_content("postprocessing")
    steps = list(postprocessing.transforms)
    for saver in (step.saver for step in steps if isinstance(step, SaveImaged)):
        saver.write_kwargs["verbose"] = False
    steps.insert(max((n + 1 for n, step in enumerate(steps) if isinstance(step, Invertd)), default=0), _keep_raw)
    postprocessing.transforms = tuple(steps)
    evaluator = parser.get_parsed_content("evaluator")
    evaluator.add_event_handler(Events.ITERATION_COMPLETED, lambda: results.extend(evaluator.state.output))
    evaluator.run()
    return results


def check_bundle(
    folder: Path, task: TaskExport, predictor: Predictor, source: Path | None, device: torch.device
) -> None:
    """Run the export in `folder` on the `source`, or on a generated input, and compare it with the `predictor`."""
    with tempfile.TemporaryDirectory(dir=folder) as name:  # so that it goes with the remains of a killed export
        (inputs := Path(name, "inputs")).mkdir()
        path = source or task.write_example(inputs)
        try:
            results = _run_export(folder, path, Path(name, "predictions"), device)
        except SystemExit as error:
            raise ExportError(str(error)) from None
        except Exception as error:
            raise ExportError(f"The export fails on {source or 'a generated input'}: {_last_line(error)}") from error
        for what, (ours, theirs) in task.compared(predictor, path, results).items():
            _require_agreement(f"The export's {what}", ours, theirs, task.tolerance)
