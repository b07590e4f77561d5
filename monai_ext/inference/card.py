"""An export's model card. It holds counts and scores, and no name of a case, a patient or a folder."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from monai_ext.cases.history import Record
from monai_ext.evaluation import markdown
from monai_ext.inference.task_export import TaskExport
from monai_ext.migrations import migrate_scores
from monai_ext.reports.cases import CaseColumns
from monai_ext.reports.intervals import interval_of
from monai_ext.reports.misses import recounted
from monai_ext.reports.wording import MISSES, UNKNOWN_DIAGONAL, counted, misses_in_words, threshold_caveat, title_of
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
_DEEP_COLOR = "MONAI keeps only the high 8 bits of a 16-bit color image. Scale such images to 8 bits first."
_TELEMETRY = "ONNX Runtime sends usage data to Microsoft unless `ORT_DISABLE_TELEMETRY=1` is set before it is loaded."
_STALE_HEADER = "MONAI misplaces a NIfTI file whose pixdim contradicts its sform. Correct such a header first."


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
    known = {key: float(scores[key]) for key in titles if scores.get(key) is not None}
    ends = {key: interval_of(key, value, cases, labels) for key, value in known.items()}
    lines = [[titles[key], value, markdown.interval(*ends[key]) if ends[key] else None] for key, value in known.items()]  # type: ignore[misc]
    yield _standing(task.plan, scores, cases)
    if task.threshold is not None:
        yield threshold_caveat(scores)
    if misses := misses_in_words(scores):
        yield f"These scores hold {misses}."
    if "invented" in scores:
        yield MISSES
    if known.get("hd95") == float("inf"):
        yield UNKNOWN_DIAGONAL
    yield markdown.table(["Score", "Value", "95% interval"], lines)


def _channels(side: Mapping[str, Any]) -> str:
    names = side.get("channel_names", side["channel_def"].values())
    return markdown.table(["Name", "Channel"], [[name, number] for number, name in enumerate(names)])


def _values(side: Mapping[str, Any]) -> str:
    return markdown.table(["Label", "Value in a result"], side["labels"].items()) if "labels" in side else ""


def _limits(task: TaskExport) -> Iterator[str]:
    yield from _LIMITS
    yield _DEEP_COLOR if ".png" in task.suffixes else _STALE_HEADER
    if steps := task.plan.overlays.get("unknown_postprocessing"):
        yield f"The scores are with {', '.join(steps)}, which the exported postprocessing lacks. Add them there."
    yield from task.limits()
    if backbone := public_backbone(task.plan):
        yield f"It was trained from the pretrained model {backbone}, whose license applies to these weights too."


def model_card(task: TaskExport, metadata: Mapping[str, Any], weights: Path, limits: Sequence[str], onnx: bool) -> str:
    """The Markdown for the export of these `weights`, which has this `metadata` and these further `limits`."""
    image, pred = (next(iter(side.values())) for side in metadata["network_data_format"].values())
    packages = " ".join([f"monai=={metadata['monai_version']}", _TORCH, *metadata["required_packages_version"]])
    command = "python -m monai.bundle run --config_file configs/inference.json --dataset_dir DATA --output_dir OUT"
    graphs = "`models/model.ts` and `models/model.onnx` take" if onnx else "`models/model.ts` takes"
    return markdown.document(
        [
            markdown.heading(metadata["task"], 1),
            "In this folder, or elsewhere with `--bundle_root`:",
            f"```bash\npip install {packages}\n{command}\n```",
            f"`DATA` is a file or a folder. Files that end in {', '.join(task.suffixes)} are read, and no others. "
            "Each is taken for an input, so keep labels and masks out of it.",
            _TELEMETRY if onnx else "",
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
            *_scores(task, weights),
            markdown.heading("Limits"),
            markdown.bullets([*_limits(task), *limits]),
        ]
    )
