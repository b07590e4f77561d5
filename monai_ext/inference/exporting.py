"""A trained model as a bundle that needs only MONAI."""

from __future__ import annotations

import importlib.metadata
import json
import math
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser
from torch import nn

from monai_ext import __version__
from monai_ext.errors import ExportError, SettingError
from monai_ext.inference import graphs, stock
from monai_ext.inference.card import model_card
from monai_ext.inference.export_check import check_bundle, check_graph
from monai_ext.inference.predictor import Predictor
from monai_ext.inference.task_export import TaskExport, blotches
from monai_ext.models.files import BEST_WEIGHTS, find_weights
from monai_ext.models.stored_parts import as_text
from monai_ext.seeding import preserved_globals
from monai_ext.utils.devices import CPU, DeviceSpec
from monai_ext.utils.files import PathLike, atomic_folder, read_json, write_json, write_text
from monai_ext.utils.logs import job_logger
from monai_ext.utils.paths import existing_path
from monai_ext.utils.weights import save_weights
from monai_ext.workflow.thresholds import store_threshold

_LARGE_WINDOW = 2**20


def _network_ids(overlay: PathLike | None) -> dict[str, Any]:
    if overlay is None:
        return {}
    config = ConfigParser.load_config_file(existing_path("overlay", overlay))
    ids = {name.lstrip("+"): config[name] for name in ("imports", "+imports", "network_def") if name in config}
    if not ids:
        raise SettingError(f"{overlay} has no network_def. Give the overlay that the model was trained with.")
    return ids


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package).partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        raise ExportError(f"This model's export needs {package}. Install it with: pip install {package}") from None


def _metadata(task: TaskExport) -> dict[str, Any]:
    metadata = read_json(task.bundle / "configs" / "metadata.json")
    (image, pred) = task.formats()
    metadata.setdefault("task", task.plan.task)
    return metadata | {
        "version": "1.0.0",
        "changelog": {"1.0.0": f"Exported by monai_ext {__version__}."},
        **{f"{name}_version": _version(name.removeprefix("py")) for name in ("monai", "pytorch", "numpy")},
        "required_packages_version": {name: _version(name) for name in ("pytorch-ignite", "fire", *task.packages())},
        "description": f"{metadata['task']}. docs/README.md has the data, scores and limits.",
        "authors": "Not stated",
        "copyright": "Not stated",
        "network_data_format": {"inputs": {"image": image}, "outputs": {"pred": pred}},
    }


def _onnx_for(graph: nn.Module, shapes: Sequence[Sequence[int]]) -> bytes:
    """With those axes free on which the shapes differ."""
    free = [1 + axis for axis, sides in enumerate(zip(*shapes, strict=True)) if len(set(sides)) > 1]
    model = graphs.to_onnx(graph, torch.from_numpy(blotches(shapes[-1]))[None], free)
    check_graph("ONNX", graphs.onnx_function(model), graph, shapes)
    return model


def _write_onnx(path: Path, graph: nn.Module, task: TaskExport) -> list[str]:
    """Return the limits that this has shown."""
    try:
        path.write_bytes(_onnx_for(graph, task.shapes()))
    except ExportError:
        if task.window is None:
            raise
        path.write_bytes(_onnx_for(graph, [task.window]))
        return [f"The network's sizes are fixed in its graph, so the ONNX model takes only windows of {task.window}."]
    return []


def _write_bundle(folder: Path, task: TaskExport, onnx: bool) -> tuple[dict[str, Any], list[str]]:
    """Write the configs and models. Return the former by name, and the limits that the conversion has shown."""
    names, sides = task.plan.network_io()["inputs"]
    network, script = graphs.compiled(task.network, torch.zeros(1, len(names), *sides))
    graph = task.graph(network).eval()
    whole = torch.jit.script(task.graph(script).eval())
    config = stock.inference_config(task.suffixes, task.config())
    limits = []
    if graphs.is_tied_to_cpu(script):
        config["device"] = "cpu"
        limits.append("The network had to be traced, and makes tensors on the CPU. So the TorchScript runs only there.")
    files = {"inference.json": config, "metadata.json": as_text(_metadata(task))}
    models = folder / "models"
    for name, content in files.items():
        write_json(folder / "configs" / name, content)
    save_weights(whole, models / "model.pt")
    task.public_plan().save(models)
    store_threshold(models, ["model.pt"], task.network, task.threshold)
    (models / "model.ts").write_bytes(graphs.archive(whole, {name: json.dumps(one) for name, one in files.items()}))
    if task.window is None:  # else the check of the whole bundle meets the only size that it gets
        check_graph("TorchScript", torch.jit.load(models / "model.ts"), graph, task.shapes())
    if onnx:
        limits += _write_onnx(models / "model.onnx", graph, task)
    return files, limits


def export(
    run: PathLike,
    folder: PathLike,
    *,
    onnx: bool = False,
    weights: str = BEST_WEIGHTS,
    overlay: PathLike | None = None,
    check: PathLike | None = None,
    device: DeviceSpec = None,
    bundle: PathLike | None = None,
) -> Path:
    """Write a bundle that runs where only MONAI is installed, once it has given the run's own results.

    Args:
        run: a run's `output_dir`, its `models` folder, or a weights file in that.
        folder: a new or empty one. It is returned, and stays as it was if the export fails.
        onnx: add `models/model.onnx`, with free spatial axes.
        weights: the file to take from the `models` folder.
        overlay: a config with the `network_def` or its `imports`, for a network that the plan cannot build.
        check: an input on which the export is compared with the run, beside a generated one.
        device: for that comparison; by default CUDA, MPS or the CPU.
        bundle: the folder of a bundle of your own, as for `Predictor`.

    Raises:
        ExportError: when the model cannot be expressed, or the export's results differ from the run's.
    """
    path, *more = find_weights(run, weights)
    if more:
        raise SettingError(f"{run} holds {1 + len(more)} models. Export one, or train on every case with --fold all.")
    sources = [None, *([existing_path("check", check)] if check is not None else [])]
    if onnx:
        graphs.onnx_runtime()
    target = Path(folder).expanduser()
    with atomic_folder(target) as partial, preserved_globals(), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the converters warn of much; the checks decide
        predictor = Predictor(path, device, overrides={**_network_ids(overlay), "amp": False}, bundle=bundle)
        task = (predictor.roles.export or TaskExport)(predictor)
        task.check_own_transforms()
        if predictor.device.type == "cpu" and math.prod(task.window or ()) > _LARGE_WINDOW:
            job_logger.warning("The network is planned for a GPU. On a CPU its check can take half an hour.")
        files, limits = _write_bundle(partial, task, onnx)
        for limit in limits:
            job_logger.warning("%s", limit)
        where = CPU if files["inference.json"]["device"] == "cpu" else predictor.device
        for source in sources:
            check_bundle(partial, task, predictor, source, where)
        write_text(partial / "docs" / "README.md", model_card(task, _metadata(task), path, limits, onnx))
        for name in ("LICENSE", "configs/logging.conf"):
            if (task.bundle / name).is_file():
                shutil.copyfile(task.bundle / name, partial / name)
    return target
