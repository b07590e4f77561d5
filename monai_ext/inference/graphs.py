"""From a network in Python to TorchScript and ONNX."""

from __future__ import annotations

import contextlib
import io
import os
import zipfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from monai_ext.errors import ExportError, require
from monai_ext.models.network_io import first_output

_OPSET = 17


def _reason(error: BaseException) -> str:
    return next(filter(None, map(str.strip, str(error).splitlines())), type(error).__name__)


class _FirstOutput(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.module = network

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return first_output(self.module(images))


def compiled(network: nn.Module, example: torch.Tensor) -> tuple[nn.Module, Any]:
    """A module that gives the network's prediction alone, and the same in TorchScript.

    A script is preferred, since a trace keeps the branches and the device that it met with the `example`.
    """
    with contextlib.suppress(Exception):  # the compiler raises many kinds
        script: Any = torch.jit.script(network)
        if str(script.forward.schema.returns[0].type) == "Tensor":
            return network, script
    single = _FirstOutput(network).eval()
    try:
        return single, torch.jit.trace(single, example, check_trace=False)
    except Exception as error:
        raise ExportError(
            f"TorchScript can neither script nor trace {type(network).__name__}: {_reason(error)}"
        ) from error


def archive(script: Any, files: Mapping[str, str]) -> bytes:
    """A TorchScript file with these extra `files`, and without source locations, which name the user's folders."""
    whole = io.BytesIO()
    lean = io.BytesIO()
    torch.jit.save(script, whole, files)
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(lean, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(name, source.read(name))
    return lean.getvalue()


def is_tied_to_cpu(script: Any) -> bool:
    """Whether a trace makes tensors on the device that it was made on."""
    return 'Device = prim::Constant[value="cpu"]' in str(script.inlined_graph)


def onnx_runtime() -> Any:
    """ONNX Runtime, with its telemetry off. It and the exporter are an extra."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it reports its own start, so the call below alone comes too late
    require("onnx", "An export to ONNX", "onnx")
    runtime = require("onnxruntime", "An export to ONNX", "onnx")
    runtime.disable_telemetry_events()  # for builds that ignore the variable, and if the user has imported it already
    return runtime


def to_onnx(graph: nn.Module, example: torch.Tensor, free_axes: Sequence[int]) -> bytes:
    """A model from `image` to `pred`, in which the batch and the input's `free_axes` may have any size.

    It is traced, since torch.export cannot solve the conditions that a U-Net's strides put on free sizes.
    """
    buffer: Any = io.BytesIO()
    names: Any = {"input_names": ["image"], "output_names": ["pred"]}
    try:
        sides = {"image": free_axes, "pred": free_axes if graph(example).ndim == example.ndim else ()}
        axes = {name: {0: "batch", **{axis: f"{name}_{axis}" for axis in free}} for name, free in sides.items()}
        torch.onnx.export(graph, (example,), buffer, dynamo=False, dynamic_axes=axes, opset_version=_OPSET, **names)
    except Exception as error:
        raise ExportError(f"The network has no ONNX form: {_reason(error)}\nLeave out --onnx.") from error
    return buffer.getvalue()


def onnx_function(model: bytes) -> Callable[[torch.Tensor], torch.Tensor]:
    """The model in ONNX Runtime."""
    session = onnx_runtime().InferenceSession(model, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"image": images.numpy()})[0])
