"""From a network in Python to TorchScript and ONNX."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import zipfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from monai_ext.errors import ExportError, MissingExtraError, require
from monai_ext.models.network_io import first_output

_OPSET = 17
_NAMES: dict[str, Any] = {"input_names": ["image"], "output_names": ["pred"]}


def _reason(error: BaseException) -> str:
    return next(filter(None, map(str.strip, str(error).splitlines())), type(error).__name__)


class FirstOutput(nn.Module):
    """Gives the prediction alone of a `network` that may have further outputs."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.module = network

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return first_output(self.module(images))


def scripted(graph: nn.Module) -> Any:
    """A graph of ours in TorchScript."""
    try:
        return torch.jit.script(graph)
    except Exception as error:  # the compiler raises many kinds, and a torch without it others
        raise ExportError(f"TorchScript cannot script {type(graph).__name__}: {_reason(error)}") from error


def compiled(network: nn.Module, example: torch.Tensor) -> Any:
    """TorchScript that gives the network's prediction alone.

    A script is preferred, since a trace keeps the branches and the device that it met with the `example`.
    """
    with contextlib.suppress(ExportError):
        script = scripted(network)
        if str(script.forward.schema.returns[0].type) == "Tensor":
            return script
    try:
        return torch.jit.trace(FirstOutput(network).eval(), example, check_trace=False)
    except Exception as error:
        raise ExportError(
            f"The TorchScript of torch {torch.__version__} is missing, or can neither script nor trace "
            f"{type(network).__name__}: {_reason(error)}"
        ) from error


def archive(script: Any, files: Mapping[str, str]) -> bytes:
    """A TorchScript file with these extra `files`, which is the same whenever and wherever it is made.

    So it has no dates, no source locations, which name the user's folders, and not torch's digest of those.
    """
    whole = io.BytesIO()
    lean = io.BytesIO()
    torch.jit.save(script, whole, files)
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(lean, "w") as target:
        for name in source.namelist():
            if not name.endswith((".debug_pkl", "/serialization_id")):
                target.writestr(zipfile.ZipInfo(name), source.read(name))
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


def traced_onnx(graph: nn.Module, example: torch.Tensor, free_axes: Sequence[int]) -> bytes:
    """A model from `image` to `pred`, in which the batch and the input's `free_axes` may have any size.

    This converter is the quicker one, and is part of TorchScript.
    """
    buffer: Any = io.BytesIO()
    try:
        sides = {"image": free_axes, "pred": free_axes if graph(example).ndim == example.ndim else ()}
        axes = {name: {0: "batch", **{axis: f"{name}_{axis}" for axis in free}} for name, free in sides.items()}
        torch.onnx.export(graph, (example,), buffer, dynamo=False, dynamic_axes=axes, opset_version=_OPSET, **_NAMES)
    except Exception as error:
        raise ExportError(f"Tracing fails: {_reason(error)}") from error
    return buffer.getvalue()


def exported_onnx(graph: nn.Module, example: torch.Tensor, free_axes: Sequence[int]) -> bytes:
    """The same as `traced_onnx` by torch.export, which needs no TorchScript."""
    logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)  # it misses torchvision
    try:
        require("onnxscript", "ONNX without TorchScript", "onnx")
        free = dict.fromkeys([0, *free_axes], torch.export.Dim.AUTO)
        batch = torch.cat([example, example])  # a size of 1 would count as fixed
        program: Any = torch.onnx.export(graph, (batch,), dynamo=True, dynamic_shapes=[free], verbose=False, **_NAMES)
    except MissingExtraError as error:
        raise ExportError(str(error)) from error
    except Exception as error:
        raise ExportError(f"torch.export fails: {_reason(error.__cause__ or error)}") from error
    model = program.model_proto
    for body in (model.graph, *model.functions):
        for node in body.node:
            del node.metadata_props[:]  # stack traces, which name the user's folders
    return model.SerializeToString()


def onnx_function(model: bytes) -> Callable[[torch.Tensor], torch.Tensor]:
    """The model in ONNX Runtime."""
    session = onnx_runtime().InferenceSession(model, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"image": images.numpy()})[0])
