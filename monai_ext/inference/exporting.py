"""A trained model as a bundle that needs only MONAI."""

from __future__ import annotations

import importlib
import importlib.metadata
import io
import json
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch

from monai_ext import __version__
from monai_ext.errors import ExportError, SettingError
from monai_ext.inference import graphs, stock
from monai_ext.inference.card import model_card
from monai_ext.inference.checking import check_bundle, check_graph
from monai_ext.inference.models import find_weights
from monai_ext.inference.predictor import Predictor
from monai_ext.inference.task_export import TaskExport, blotches
from monai_ext.seeding import preserved_globals
from monai_ext.utils.bundles import BUNDLES
from monai_ext.utils.devices import DeviceSpec
from monai_ext.utils.files import PathLike, atomic_folder, read_json, write_json, write_text
from monai_ext.utils.logs import job_logger
from monai_ext.utils.paths import existing_path
from monai_ext.utils.weights import load_weights, save_weights


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package).partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        raise ExportError(f"This model's export needs {package}. Install it with: pip install {package}") from None


def _metadata(task: TaskExport) -> dict[str, Any]:
    metadata, (image, pred) = read_json(BUNDLES / task.plan.task / "configs" / "metadata.json"), task.formats()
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


def _write_models(folder: Path, task: TaskExport, files: dict[str, Any], onnx: bool) -> list[str]:
    """Return the limits that the conversion has shown."""
    names, sides = task.plan.network_io()["inputs"]
    network, script = graphs.compiled(task.network, torch.zeros(1, len(names), *sides))
    graph, whole = task.graph(network).eval(), torch.jit.script(task.graph(script).eval())
    save_weights(whole, folder / "model.pt")
    task.public_plan().save(folder)
    buffer = io.BytesIO()  # with a path, torch would name the archive's root after a file that may be renamed
    torch.jit.save(whole, buffer, {name: json.dumps(content) for name, content in files.items()})
    (folder / "model.ts").write_bytes(buffer.getvalue())
    check_graph("TorchScript", torch.jit.load(folder / "model.ts"), graph, task)
    if onnx:
        first, second = task.shapes()
        free = [1 + axis for axis in range(len(first)) if first[axis] != second[axis]]
        model = graphs.to_onnx(graph, torch.from_numpy(blotches(second))[None], free)
        check_graph("ONNX", graphs.onnx_function(model), graph, task)
        (folder / "model.onnx").write_bytes(model)
    if not graphs.is_tied_to_cpu(script):
        return []
    job_logger.warning(limit := "The network had to be traced, and makes tensors on the CPU. Run it with --device cpu.")
    return [limit]


def export(
    run: PathLike,
    folder: PathLike,
    *,
    onnx: bool = False,
    weights: str = "model.pt",
    check: PathLike | None = None,
    device: DeviceSpec = None,
) -> Path:
    """Write a bundle that runs where only MONAI is installed, once it has given the run's own results.

    Args:
        run: a run's `output_dir`, its `models` folder, or a weights file in that.
        folder: a new or empty one. It is returned, and stays as it was if the export fails.
        onnx: add `models/model.onnx`, with free spatial axes.
        weights: the file to take from the `models` folder.
        check: an input on which the export is compared with the run, beside a generated one.
        device: for that comparison; by default CUDA, MPS or the CPU.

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
        predictor = Predictor(path, device, overrides={"amp": False})
        network = load_weights(predictor.plan.build_network(), path).eval().requires_grad_(False)
        task = importlib.import_module(f"monai_ext.tasks.{predictor.task}.exporting").Export(predictor.plan, network)
        files = {
            "inference.json": stock.inference_config(task.suffixes, task.config()),
            "metadata.json": _metadata(task),
        }
        for name, content in files.items():
            write_json(partial / "configs" / name, content)
        limits = _write_models(partial / "models", task, files, onnx)
        for source in sources:
            check_bundle(partial, task, predictor, source)
        write_text(partial / "docs" / "README.md", model_card(task, files["metadata.json"], path, limits, onnx))
        for name in ("LICENSE", "configs/logging.conf"):
            shutil.copyfile(BUNDLES / predictor.task / name, partial / name)
    return target
