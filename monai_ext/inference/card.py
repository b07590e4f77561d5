"""An export's model card. It holds counts and scores, and no name of a case, a patient or a folder."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from monai_ext.cases.history import Record
from monai_ext.evaluation import markdown
from monai_ext.inference.model_files import ModelFiles
from monai_ext.inference.task_export import TaskExport
from monai_ext.migrations import migrate_scores
from monai_ext.reports.cases import CaseColumns
from monai_ext.reports.intervals import interval_of
from monai_ext.reports.misses import recounted
from monai_ext.reports.wording import (
    MISSES,
    UNKNOWN_DIAGONAL,
    counted,
    figure,
    misses_in_words,
    threshold_caveat,
    title_of,
)
from monai_ext.utils.files import read_json, read_text
from monai_ext.utils.logs import job_logger
from monai_ext.workflow.backbones import public_backbone

_LIMITS = (
    "This is a research model, and not for diagnosis.",
    "It knows only data like its own. Score it on yours before you rely on it; nothing here warns of an unusual input.",
    "A run stops at the first input that it cannot take, such as one with NaN. That is the last one that it names.",
    "Results replace earlier files of the same names in output_dir.",
)
_TORCH = '"torch<2.16"'  # later ones have no TorchScript
_DEEP_COLOR = "An image with 16-bit color is refused, since MONAI would keep only its high 8 bits."
_SERIES = (
    "A folder with one DICOM series is read too, with the package pydicom, and gives a NIfTI file. A series that "
    "MONAI's reader would get wrong, such as one with a missing slice, is refused."
)
_TELEMETRY = "ONNX Runtime sends usage data to Microsoft unless `ORT_DISABLE_TELEMETRY=1` is set before it is loaded."


def _score_folders(run: Path, weights: Path) -> Iterator[Path]:
    """The newest first. Scores that were set aside count only if the weights have not changed since."""
    yield run / "eval"
    earlier = [path for path in run.glob("earlier/*/eval/metrics.json") if path.parents[1].name.isdecimal()]
    for path in sorted(earlier, key=lambda path: -int(path.parents[1].name)):
        if path.stat().st_mtime >= weights.stat().st_mtime:
            yield path.parent


def _scores_of(weights: Path) -> tuple[dict[str, Any], list[dict[str, str]]]:
    """The run's latest scores of these weights, and their cases."""
    run = weights.parent.parent
    for folder in _score_folders(run, weights):
        metrics = folder / "metrics.json"
        cases = folder / "cases.csv"
        scores = migrate_scores(read_json(metrics), metrics) if metrics.is_file() else {}
        if scores and (run / scores["weights"]).resolve() == weights.resolve():
            return scores, list(csv.DictReader(io.StringIO(read_text(cases)))) if cases.is_file() else []
    return {}, []


def _standing(plan: Any, scores: Mapping[str, Any], cases: CaseColumns) -> str:
    """What the scores are worth."""
    data = counted(len(cases), "case") if len(cases) else "the validation data"
    if set(cases.names) & set(Record.of(plan).train_cases):
        return f"On {data}, with the names of training cases among them. So the scores say little of new data."
    if scores.get("stage") == "evaluation" and not set(cases.names) & set(Record.of(plan).validation_cases):
        return f"From an evaluation on {data}. They are optimistic if those are the model's validation data."
    return f"On {data} that also served to choose the model, so the scores are somewhat optimistic."


def _scores(task: TaskExport, weights: Path) -> Iterator[str]:
    scores, rows = _scores_of(weights)
    if not scores or scores.get("threshold") != (None if task.threshold is None else task.threshold.value):
        lack = "were last scored with another threshold" if scores else "have not been scored"
        job_logger.warning("The model card has no scores: the weights %s. Evaluate them, and export anew.", lack)
        yield f"These weights {lack}."
        return
    cases = CaseColumns(rows)
    labels = task.scored_labels()
    scores = recounted(scores, cases.numbers, labels)
    units = task.roles.units(task.plan)
    keys = task.scores or [key for key, value in scores.items() if isinstance(value, float)]
    titles = {key: title_of(key, units) for key in keys}
    titles |= {f"{keys[0]}_{name}": f"{title_of(keys[0])} of {name}" for name in labels}
    lines = []
    for key, title in titles.items():
        if scores.get(key) is not None:
            value = float(scores[key])
            ends = interval_of(key, value, cases, labels)
            lines.append([title, value, " to ".join(map(figure, ends or ()))])
    yield _standing(task.plan, scores, cases)
    if task.threshold is not None:
        yield threshold_caveat(scores)
    if misses := misses_in_words(scores):
        yield f"These scores hold {misses}."
    if "invented" in scores:
        yield MISSES
    if "hd95" in titles and scores.get("hd95") == float("inf"):
        yield UNKNOWN_DIAGONAL
    yield markdown.table(["Score", "Value", "95% interval"], lines)


def _scores_of_members(task: TaskExport, paths: Sequence[Path]) -> Iterator[str]:
    """An ensemble's members have their own held-out cases, and the ensemble has learned them all."""
    found = [_scores_of(weights)[0] for weights in paths]
    keys = [key for key in task.scores if any(scores.get(key) is not None for scores in found)]
    yield f"This is an ensemble of {len(paths)} models, which needs new cases for scores of its own."
    if keys:
        units = task.roles.units(task.plan)
        rows = [[number, *map(scores.get, keys)] for number, scores in enumerate(found)]
        yield "These are each member's latest scores alone. They are optimistic on data that served to choose it."
        yield markdown.table(["Member", *(title_of(key, units) for key in keys)], rows)


def _channels(side: Mapping[str, Any]) -> str:
    names = side.get("channel_names", side["channel_def"].values())
    return markdown.table(["Name", "Channel"], [[name, number] for number, name in enumerate(names)])


def _values(side: Mapping[str, Any]) -> str:
    return markdown.table(["Label", "Value in a result"], side["labels"].items()) if "labels" in side else ""


def _limits(task: TaskExport) -> Iterator[str]:
    yield from _LIMITS
    yield _DEEP_COLOR if ".png" in task.suffixes else _SERIES
    yield from task.limits()
    if backbone := public_backbone(task.plan):
        yield f"It was trained from the pretrained model {backbone}, whose license applies to these weights too."


def model_card(task: TaskExport, metadata: Mapping[str, Any], weights: Sequence[Path], files: ModelFiles) -> str:
    """The Markdown for an export with this `metadata` and these `files`, made from the `weights` of its members."""
    image, pred = (next(iter(side.values())) for side in metadata["network_data_format"].values())
    torch = _TORCH if files.has_script else "torch"
    packages = " ".join([f"monai=={metadata['monai_version']}", torch, *metadata["required_packages_version"]])
    command = "python -m monai.bundle run --config_file configs/inference.json --dataset_dir DATA --output_dir OUT"
    names = ["models/model.ts", *files.onnx_files] if files.has_script else files.onnx_files
    graphs = f"{' and '.join(f'`{name}`' for name in names)} {'take' if names[1:] else 'takes'}"
    return markdown.document(
        [
            markdown.heading(metadata["task"], 1),
            "In this folder, or elsewhere with `--bundle_root`:",
            f"```bash\npip install {packages}\n{command}\n```",
            f"`DATA` is a file or a folder. Files that end in {', '.join(task.suffixes)} are read. "
            "Each is taken for an input, so keep labels and masks out of it.",
            *task.usage(),
            _TELEMETRY if files.onnx_files else "",
            markdown.heading("Input"),
            f"{graphs} a batch of floats. {markdown.text(image['description'])}",
            _channels(image),
            markdown.heading("Output"),
            markdown.text(pred["description"]),
            _channels(pred),
            _values(pred),
            markdown.heading("Data"),
            markdown.table(["Fact", "Value"], list(task.counts().items())),
            markdown.heading("Scores"),
            *(_scores_of_members(task, weights) if weights[1:] else _scores(task, weights[0])),
            markdown.heading("Limits"),
            markdown.bullets([*_limits(task), *files.limits]),
        ]
    )
