"""A trained model as a bundle that needs only MONAI."""

from __future__ import annotations

import importlib.metadata
import math
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser

from monai_ext import __version__
from monai_ext.errors import ExportError, SettingError
from monai_ext.inference import graphs, stock
from monai_ext.inference.card import model_card
from monai_ext.inference.export_check import check_bundle
from monai_ext.inference.model_files import ModelFiles
from monai_ext.inference.predictor import Predictor
from monai_ext.inference.task_export import TaskExport
from monai_ext.models.files import BEST_WEIGHTS, find_weights
from monai_ext.models.stored_parts import as_text
from monai_ext.seeding import preserved_globals
from monai_ext.utils.devices import CPU, DeviceSpec
from monai_ext.utils.files import PathLike, atomic_folder, read_json, write_json, write_text
from monai_ext.utils.logs import job_logger
from monai_ext.utils.paths import existing_path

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


def _metadata(task: TaskExport, has_script: bool) -> dict[str, Any]:
    packages = ["pytorch-ignite", "fire", *task.packages()]
    if not has_script:
        packages.append("onnxruntime")
    metadata = read_json(task.bundle / "configs" / "metadata.json")
    (image, pred) = task.formats()
    metadata.setdefault("task", task.plan.task)
    return metadata | {
        "version": "1.0.0",
        "changelog": {"1.0.0": f"Exported by monai_ext {__version__}."},
        **{f"{name}_version": _version(name.removeprefix("py")) for name in ("monai", "pytorch", "numpy")},
        "required_packages_version": {name: _version(name) for name in packages},
        "description": f"{metadata['task']}. docs/README.md has the data, scores and limits.",
        "authors": "Not stated",
        "copyright": "Not stated",
        "network_data_format": {"inputs": {"image": image}, "outputs": {"pred": pred}},
    }


def _write_bundle(
    folder: Path, task: TaskExport, members: Sequence[TaskExport], onnx: bool
) -> tuple[ModelFiles, dict[str, Any]]:
    """Write the configs and models. Return the latter, and the inference config."""
    config = stock.inference_config(task.suffixes, task.ensemble_config(members) if members[1:] else task.config())
    files = ModelFiles(folder, task, members)
    try:
        script, parts = files.compile()
    except ExportError as error:
        if not onnx:
            raise ExportError(f"{error}\nAdd --onnx for an export that runs without TorchScript.") from error
        script = None
        parts = [member.graph(member.network) for member in members]
        files.limits.append(
            "There is no model.ts, which MONAI Label and Deploy need, so the config runs ONNX Runtime on the CPU. "
            f"{error}"
        )
    files.write_members(parts)
    if onnx:
        files.write_onnx()
    configs = {"inference.json": config, "metadata.json": as_text(_metadata(task, script is not None))}
    if script is None:
        config |= stock.onnx_network(files.onnx_files, task.formats()[0]["value_range"] == [0, 1])
    else:
        if any(map(graphs.is_tied_to_cpu, parts)):
            config["device"] = "cpu"
            files.limits.append(
                "The network had to be traced, and makes tensors on the CPU. So the TorchScript runs only there."
            )
        files.write_script(script, configs)
    for name, content in configs.items():
        write_json(folder / "configs" / name, content)
    return files, config


def _task_of(predictor: Predictor) -> TaskExport:
    """The task's share of the export. A model that was validated with steps which that lacks is refused."""
    task = (predictor.roles.export or TaskExport)(predictor)
    if steps := task.plan.overlays.get("unknown_postprocessing"):
        raise ExportError(
            f"The model was validated with the postprocessing {', '.join(steps)}, whose arguments its plan lacks. "
            "Train it again, or give Predictor that postprocessing."
        )
    task.check_own_transforms()
    return task


def export(
    run: PathLike | Sequence[PathLike],
    folder: PathLike,
    *,
    onnx: bool = False,
    weights: str = BEST_WEIGHTS,
    overlay: PathLike | None = None,
    check: PathLike | None = None,
    device: DeviceSpec = None,
    bundle: PathLike | None = None,
    axis_order: PathLike | None = None,
) -> Path:
    """Write a bundle that runs where only MONAI is installed, once it has given the run's own results.

    Args:
        run: a run's `output_dir`, its `models` folder, or a weights file in that. A list of these, or a folder
            with `fold_*` runs, makes an ensemble.
        folder: a new or empty one. It is returned, and stays as it was if the export fails.
        onnx: add `models/model.onnx`, with free spatial axes. With a torch that lacks TorchScript, the bundle runs
            on that.
        weights: the file to take from the `models` folder.
        overlay: a config with the `network_def` or its `imports`, for a network that the plan cannot build.
        check: an input on which the export is compared with the run, beside a generated one.
        device: for that comparison; by default CUDA, MPS or the CPU.
        bundle: the folder of a bundle of your own, as for `Predictor`.
        axis_order: that setting, for an nnU-Net model.

    Raises:
        ExportError: when the model cannot be expressed, or the export's results differ from the run's.
    """
    paths = find_weights(run, weights)
    sources = [None, *([existing_path("check", check)] if check is not None else [])]
    if onnx:
        graphs.onnx_runtime()
    target = Path(folder).expanduser()
    with atomic_folder(target) as partial, preserved_globals(), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the converters warn of much; the checks decide
        overrides = {**_network_ids(overlay), "amp": False}
        if axis_order is not None:
            overrides["axis_order"] = str(axis_order)
        predictor = Predictor(paths, device, overrides=overrides, bundle=bundle)
        task = _task_of(predictor)
        members = [task]
        if paths[1:]:
            members = [_task_of(Predictor(path, CPU, overrides=overrides, bundle=bundle)) for path in paths]
        if predictor.device.type == "cpu" and math.prod(task.window or ()) > _LARGE_WINDOW:
            job_logger.warning("The network is planned for a GPU. On a CPU its check can take half an hour.")
        files, config = _write_bundle(partial, task, members, onnx)
        for limit in files.limits:
            job_logger.warning("%s", limit)
        where = CPU if config["device"] == "cpu" else predictor.device
        for source in sources:
            check_bundle(partial, task, predictor, source, where)
        write_text(partial / "docs" / "README.md", model_card(task, _metadata(task, files.has_script), paths, files))
        for name in ("LICENSE", "configs/logging.conf"):
            if (task.bundle / name).is_file():
                shutil.copyfile(task.bundle / name, partial / name)
    return target
