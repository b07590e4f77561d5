"""The trainer and evaluator of a bundle, with the handlers that write what every bundle writes."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import IterationEvents
from monai.losses import DeepSupervisionLoss
from monai.transforms import SaveImaged

from monai_ext.data import KeyedLoader
from monai_ext.engines import SupervisedEvaluatorMGPU, SupervisedTrainerMGPU
from monai_ext.engines.parts import attached
from monai_ext.errors import SettingError
from monai_ext.handlers import HistoryHandler, ModelSaver, ProgressHandler, ScoreSaver, TimingHandler
from monai_ext.losses.heads import AllHeadsLoss, heads_of
from monai_ext.metrics import CaseMetric
from monai_ext.models.inferer import Member, ModelInferer, build_member
from monai_ext.models.network_io import keep_first_output
from monai_ext.models.plan import StoredPlan
from monai_ext.models.recorded_transforms import steps_of
from monai_ext.workflow.identity import identity_of
from monai_ext.workflow.inference_evaluator import InferenceEvaluator
from monai_ext.workflow.networks import is_stock
from monai_ext.workflow.outputs import Outputs
from monai_ext.workflow.recorder import RunRecorder
from monai_ext.workflow.report import ReportWriter
from monai_ext.workflow.run import Run
from monai_ext.workflow.thresholds import attach_thresholds

_TRAINERS_SETTINGS = ("compile", "sync_batch_norm", "accumulation_steps", "checkpoint_interval")

logger = logging.getLogger(__name__)


def _placement(run: Run) -> dict[str, Any]:
    return {"device": run.devices, "channels_last": True, **{key: run.settings[key] for key in ("distributed", "amp")}}


def _own_metric(evaluator: Any) -> CaseMetric | None:
    return next((item for item in attached(evaluator) if isinstance(item, CaseMetric)), None)


def _report(run: Run, plan: StoredPlan, evaluator: Any) -> ReportWriter:
    metric = _own_metric(evaluator)
    return ReportWriter(run, plan, evaluator, () if metric is None else run.task.groups(metric))


def _takes_one_output(loss: Any) -> bool:
    return is_stock(loss) and not isinstance(loss, DeepSupervisionLoss | AllHeadsLoss)


def _keep_first_head(trainer: Any) -> None:
    """Once the loss has had them all, handlers and metrics get the prediction alone."""
    output = trainer.state.output
    output["pred"] = heads_of(output["pred"], output["label"].ndim)[0]


def make_trainer(
    run: Run, plan: StoredPlan, evaluator: Any, train_handlers: Sequence[Any] = (), **options: Any
) -> SupervisedTrainerMGPU:
    """A `SupervisedTrainerMGPU` by the run's settings, which writes the plan, logs, report and last weights.

    Args:
        run: the bundle's run.
        plan: its plan.
        evaluator: the one that validates it.
        train_handlers: further ones.
        options: for the trainer, such as `network` and `optimizer`. They replace what follows from the settings.
    """
    logs = run.output_dir / "logs"
    handlers = [
        RunRecorder(run, plan),
        ProgressHandler(evaluator),
        HistoryHandler(logs, evaluator),
        TimingHandler(logs, evaluator),
        _report(run, plan, evaluator),
        *train_handlers,
        ModelSaver(run.model_dir / "model_final.pt", evaluator.module),
    ]
    usual = {
        **_placement(run),
        **{name: run.settings[name] for name in _TRAINERS_SETTINGS if name in run.settings},
        "non_blocking": True,
        "decollate": "views",
        "optim_set_to_none": True,
        "checkpoint_dir": run.model_dir,
        "identity": identity_of(run, plan, _cases_of(evaluator.data_loader)),
        "time_limit": run.time_left(),
    }
    if "dtype" not in (options.get("amp_kwargs") or {}):
        usual["amp"] = plan.training_amp(run.settings["amp"], run.device)
    if run.settings["amp"] and not usual["amp"]:
        logger.info("This GPU has no bf16, so steps are in float32. amp fp16 is faster and smaller, but may overflow.")
    trainer = SupervisedTrainerMGPU(train_handlers=handlers, **{**usual, **options})
    if _takes_one_output(trainer.loss_function):
        keep_first_output(trainer.module)
    elif isinstance(trainer.loss_function, AllHeadsLoss):
        trainer.add_event_handler(IterationEvents.LOSS_COMPLETED, _keep_first_head)
    return trainer


def _cases_of(loader: Any) -> Any:
    return getattr(loader.dataset, "data", loader.dataset)


def _with_model(run: Run, plan: StoredPlan, options: dict[str, Any]) -> dict[str, Any]:
    """An evaluator's options, changed so that it predicts through a `ModelInferer`. So is its data set's transform."""
    dataset = options["val_data_loader"].dataset
    given = getattr(dataset, "transform", None)
    members = [Member(plan, options["network"], options.get("inferer"), given)]
    changes = {}
    if plan.other_plans:
        if len(run.devices) > 1:
            raise SettingError("An ensemble takes one device in each process. Use torchrun for several.")
        section = "validate#" if run.mode == "evaluate" else ""
        members += [build_member(run.model, n, run.device, section) for n in range(1, len(run.model.plans))]
        changes["prepare_batch"] = ModelInferer.prepare_batch
    inferer = ModelInferer(members, options.get("postprocessing"), is_scored=run.mode != "inference")
    if inferer.preprocessing is not given:
        dataset.transform = inferer.preprocessing
    _check_stock_savers(run, inferer.postprocessing)
    return options | changes | {"inferer": inferer, "postprocessing": inferer.postprocessing}


def _check_stock_savers(run: Run, postprocessing: Any) -> None:
    savers = [step.saver for step in steps_of(postprocessing) if isinstance(step, SaveImaged)]
    is_flat = any(not getattr(saver.folder_layout, "data_root_dir", True) for saver in savers)
    if is_flat and run.outputs is not None and run.outputs.has_namesakes():
        raise SettingError("SaveImaged would write inputs of one name to one file. Give it a data_root_dir.")


def _move_labels(evaluator: Any) -> None:
    """The postprocessing may take a prediction off the GPU, and stock metrics need its label beside it."""
    for item in evaluator.state.output if isinstance(evaluator.state.output, list) else ():
        if all(isinstance(item.get(key), torch.Tensor) for key in ("pred", "label")):
            item["label"] = item["label"].to(item["pred"].device)


def _score_savers(run: Run, evaluator: Any) -> list[Any]:
    folder = run.output_dir / "eval"
    metric = _own_metric(evaluator)
    only_best = run.mode == "train"
    weights = [run.model_dir / "model.pt"] if only_best else run.model.files
    home = run.output_dir.absolute()
    weights = [path.absolute() for path in weights]
    shown = [os.path.relpath(path, home) if path.is_relative_to(home) else path for path in weights]
    origin = {"dataset_dir": str(run.settings["dataset_dir"]), "weights": "; ".join(map(str, shown))}
    savers: list[Any] = [
        ScoreSaver(folder, metric, only_best, origin, run.patients, lambda: run.outputs and run.outputs.earlier)
    ]
    if metric is not None and run.task.examples is not None:
        savers.append(run.task.examples(folder, metric, only_best=only_best))
    return savers


def _attach_prediction_saver(run: Run, evaluator: Any) -> None:
    saver = run.task.saver(run, run.output_dir / "predictions")
    cases = _cases_of(evaluator.data_loader)
    if run.mode == "evaluate":
        Outputs(run, cases.inputs() if hasattr(cases, "inputs") else {})
    saver.outputs = run.outputs
    saver.is_resumable = run.mode == "inference"
    saver.attach(evaluator)
    if run.outputs is not None:
        evaluator.add_event_handler(Events.STARTED, run.outputs.claim)
    if run.mode == "evaluate":
        evaluator.add_event_handler(Events.COMPLETED, lambda: run.outputs.finish())


def _new_evaluator(run: Run, options: dict[str, Any]) -> SupervisedEvaluatorMGPU:
    """Inference goes on past a bad input wherever it can tell which input an item is from."""
    loader = options["val_data_loader"]
    stem_of = getattr(_cases_of(loader), "stem_of", None)
    if run.mode == "inference" and isinstance(loader, KeyedLoader) and stem_of is not None:
        return InferenceEvaluator(run.outputs, stem_of, **options)
    return SupervisedEvaluatorMGPU(**options)


def make_evaluator(
    run: Run, plan: StoredPlan, val_handlers: Sequence[Any] = (), writes_results: bool = True, **options: Any
) -> Any:
    """A `SupervisedEvaluatorMGPU` by the run's settings, which writes the best weights, scores or predictions.

    Args:
        run: the bundle's run.
        plan: its plan.
        val_handlers: further ones.
        writes_results: with false, an evaluation leaves scores and predictions to those, and only refreshes the report.
        options: for the evaluator, such as `network` and `inferer`. They replace what follows from the settings.
    """
    options = _with_model(run, plan, {"val_handlers": val_handlers, **_placement(run), **options})
    evaluator = _new_evaluator(run, options)
    keep_first_output(evaluator.module, in_training=False)
    evaluator.add_event_handler(IterationEvents.MODEL_COMPLETED, _move_labels)
    evaluator.add_event_handler(Events.STARTED, lambda: evaluator.state.metrics.clear())  # a resume restores old ones
    writers = []
    if run.mode == "train":
        best = ModelSaver(run.model_dir / "model.pt", evaluator.module, only_best=True)
        writers = [best, *_score_savers(run, evaluator)]
    elif run.mode == "inference":
        _attach_prediction_saver(run, evaluator)
    elif not writes_results:
        writers = [_report(run, plan, evaluator)]
    else:
        if not run.settings.get("choose_threshold"):  # predictions would be made before there is one
            _attach_prediction_saver(run, evaluator)
        writers = [*_score_savers(run, evaluator), _report(run, plan, evaluator)]
    if run.task.calibrator is not None and run.mode != "inference" and writes_results:
        writers.append(run.task.calibrator(run, plan))
    for writer in writers:
        writer.attach(evaluator)
    attach_thresholds(run, plan, evaluator, options["postprocessing"])
    return evaluator
