"""The files in which an export holds its networks: weights, plans, TorchScript and ONNX."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from monai_ext.errors import ExportError
from monai_ext.inference import graphs
from monai_ext.inference.export_check import check_graph
from monai_ext.inference.task_export import TaskExport, blotches
from monai_ext.utils.weights import save_weights
from monai_ext.workflow.thresholds import store_threshold


def _checked_onnx(convert: Callable[..., bytes], graph: nn.Module, shapes: Sequence[Sequence[int]]) -> bytes:
    """A model that gives the graph's results, with those axes free on which the shapes differ."""
    free = [1 + axis for axis, sides in enumerate(zip(*shapes, strict=True)) if len(set(sides)) > 1]
    model = convert(graph, torch.from_numpy(blotches(shapes[-1]))[None], free)
    check_graph("ONNX", graphs.onnx_function(model), graph, shapes)
    return model


def _single_output(task: TaskExport) -> nn.Module:
    """The task's graph in Python."""
    return task.graph(graphs.FirstOutput(task.network)).eval()


class ModelFiles:
    """Writes the networks of the `members` of an export's `task`, of which a single model has one.

    An ensemble's members lie in `fold_0/models` and so on, where `Predictor` finds them as in a cross-validation.

    Attributes:
        folders: of each member's weights and plan, relative to the export.
        has_script: whether `models/model.ts` is written.
        onnx_files: relative to the export, once they are written.
        limits: sentences on what the conversions have shown.
    """

    def __init__(self, root: Path, task: TaskExport, members: Sequence[TaskExport]) -> None:
        self.root = root
        self.task = task
        self.members = members
        self.folders = [f"fold_{number}/models" for number in range(len(members))] if members[1:] else ["models"]
        self.has_script = False
        self.onnx_files: list[str] = []
        self.limits: list[str] = []
        (root / "models").mkdir()

    def _whole(self, parts: Sequence[nn.Module]) -> nn.Module:
        return self.task.ensemble_graph(parts).eval() if parts[1:] else parts[0]

    def compile(self) -> tuple[Any, list[nn.Module]]:
        """The TorchScript of the whole, and each member's part in that."""
        parts = []
        for member in self.members:
            names, sides = member.plan.network_io()["inputs"]
            network = graphs.compiled(member.network, torch.zeros(1, len(names), *sides))
            parts.append(graphs.scripted(member.graph(network).eval()))
        return graphs.scripted(self._whole(parts)), parts

    def write_members(self, parts: Sequence[nn.Module]) -> None:
        """Each member's plan, threshold and limits, and the weights of its part."""
        for member, part, name in zip(self.members, parts, self.folders, strict=True):
            folder = self.root / name
            member.public_plan().save(folder)
            save_weights(part, folder / "model.pt")
            if not self.members[1:]:
                store_threshold(folder, ["model.pt"], member.network, member.threshold)
        self.task.store_limits(self.root / self.folders[0], [member.network for member in self.members])

    def write_script(self, script: Any, configs: Mapping[str, Any]) -> None:
        """`models/model.ts`, with the `configs` inside it by their file names."""
        path = self.root / "models" / "model.ts"
        path.write_bytes(graphs.archive(script, {name: json.dumps(config) for name, config in configs.items()}))
        self.has_script = True
        if self.task.window is None:  # else the check of the whole bundle meets the only size that it gets
            graph = self._whole([_single_output(member) for member in self.members])
            check_graph("TorchScript", torch.jit.load(path), graph, self.task.shapes())

    def _onnx(self, graph: nn.Module, task: TaskExport) -> bytes:
        """By the first converter that succeeds: with free sizes, or else with those of the `task`'s window."""
        choices = [task.shapes()] if task.window is None else [task.shapes(), [task.window]]
        reasons = {}
        for convert, shapes in itertools.product((graphs.traced_onnx, graphs.exported_onnx), choices):
            try:
                model = _checked_onnx(convert, graph, shapes)
            except ExportError as error:
                reasons[convert] = str(error)
                continue
            limit = f"The network's sizes are fixed in its graph, so the ONNX model takes only windows of {shapes[0]}."
            if len(shapes) == 1 and limit not in self.limits:
                self.limits.append(limit)
            return model
        raise ExportError("\n".join(["The network has no ONNX form. Leave out --onnx.", *reasons.values()]))

    def write_onnx(self) -> None:
        """One file of the whole. Members that take windows, which need not be alike, get a file each."""
        if self.task.window is None:
            graph = self._whole([_single_output(member) for member in self.members])
            self.onnx_files = ["models/model.onnx"]
            (self.root / self.onnx_files[0]).write_bytes(self._onnx(graph, self.task))
            return
        self.onnx_files = [f"{folder}/model.onnx" for folder in self.folders]
        for member, name in zip(self.members, self.onnx_files, strict=True):
            (self.root / name).write_bytes(self._onnx(_single_output(member), member))
