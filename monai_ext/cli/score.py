"""Score a folder of predicted label maps or images against the true ones."""

from __future__ import annotations

import argparse
import ast
import sys
from pathlib import Path
from typing import Any


def _labels(text: str) -> Any:
    try:
        return ast.literal_eval(text) if text.lstrip().startswith(("{", "[")) else Path(text)
    except SyntaxError as error:
        raise argparse.ArgumentTypeError("""write them as in "{'liver': 1}", or give a JSON file""") from error


def _missing_structures(text: str) -> Any:
    try:
        return ast.literal_eval(text) if text.lstrip().startswith("{") else text
    except SyntaxError as error:
        raise argparse.ArgumentTypeError("""write unknown, absent, or as in "{'liver': 'absent'}".""") from error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("predictions", type=Path, help="a folder with a file, or a folder of masks, for each case")
    parser.add_argument("truth", type=Path, help="likewise, or a data set")
    parser.add_argument("--output", type=Path, required=True, help="for the scores, a report, and figures")
    parser.add_argument("--kind", choices=("labels", "images"), help="by default as the first true files look")
    missing = "a case without a prediction fails (the default), is scored as empty, or is left out"
    parser.add_argument("--missing", choices=("fail", "empty", "skip"), default="fail", help=missing)
    parser.add_argument(
        "--no-report", "--no_report", action="store_true", help="write no report.html, figures or tables"
    )
    labels = parser.add_argument_group("label maps")
    labels.add_argument("--labels", type=_labels, help="""name -> value, as in "{'liver': 1}", or a JSON file""")
    lacking = "what it means that a true file lacks a structure: unknown or absent, or a dictionary of those by label"
    labels.add_argument("--missing-structures", "--missing_structures", type=_missing_structures, help=lacking)
    threshold = "score one label: predicted values above this, against true ones above 0"
    labels.add_argument("--threshold", type=float, help=threshold)
    labels.add_argument("--images", type=Path, help="the scans: for the report, and as the grid of DICOM labels")
    labels.add_argument("--surface-tolerance", "--surface_tolerance", type=float, help="of the surface Dice, in mm (1)")
    labels.add_argument("--lesion-iou", "--lesion_iou", type=float, help="the least IoU of two matched lesions (0.1)")
    images = parser.add_argument_group("images")
    images.add_argument("--y-channel", "--y_channel", action="store_true", default=None, help="score the luma of RGB")
    images.add_argument("--crop-border", "--crop_border", type=int, help="pixels to leave out on every side")
    ends = "the values that count as black and white"
    images.add_argument("--data-range", "--data_range", type=float, nargs=2, metavar=("LOW", "HIGH"), help=ends)


def _kind(arguments: argparse.Namespace) -> str | None:
    """The one that is given, or that the options imply."""
    from monai_ext.errors import SettingError

    options = {
        "labels": ("labels", "missing_structures", "threshold", "images", "surface_tolerance", "lesion_iou"),
        "images": ("y_channel", "crop_border", "data_range"),
    }
    kind = arguments.kind
    for own, names in options.items():
        for name in (name for name in names if getattr(arguments, name) is not None):
            if (kind := kind or own) != own:
                raise SettingError(f"--{name.replace('_', '-')} is for {own}, and {kind} are scored. Leave it out.")
    return kind


def _label_scorer(arguments: argparse.Namespace, sources: Any) -> Any:
    from monai_ext.cases.scans.drawn import missing_structures
    from monai_ext.errors import SettingError
    from monai_ext.evaluation.label_cases import LabelScorer
    from monai_ext.evaluation.label_matching import match_labels
    from monai_ext.metrics.lesions import LESION_IOU
    from monai_ext.utils.settings import number

    tolerance = arguments.surface_tolerance
    iou = arguments.lesion_iou
    threshold = arguments.threshold
    if threshold is not None and arguments.labels:
        raise SettingError("--threshold scores all structures as one label. Leave out either it or --labels.")
    missing = arguments.missing_structures and missing_structures("--missing_structures", arguments.missing_structures)
    return LabelScorer(
        match_labels(
            sources, arguments.labels, missing, as_one=threshold is not None, skips=arguments.missing == "skip"
        ),
        1.0 if tolerance is None else number("--surface-tolerance", tolerance, 0),
        LESION_IOU if iou is None else number("--lesion-iou", iou, 0, 1),
        None if threshold is None else number("--threshold", threshold, 0),
    )


def _image_scorer(arguments: argparse.Namespace) -> Any:
    from monai_ext.evaluation.image_cases import ImageScorer
    from monai_ext.utils.settings import integer, positive

    if arguments.data_range:
        positive("The width of --data-range", arguments.data_range[1] - arguments.data_range[0])
    border = integer("--crop-border", arguments.crop_border or 0, 0)
    return ImageScorer(bool(arguments.y_channel), border, arguments.data_range)


def run(arguments: argparse.Namespace) -> int:
    from monai_ext.evaluation.score_report import failure_lines, note_lines, write_scores
    from monai_ext.evaluation.scoring import score_images, score_labels
    from monai_ext.evaluation.sources import LABELS, find_sources
    from monai_ext.reports.wording import counted, figure, misses_in_words
    from monai_ext.utils.paths import existing_path

    predictions = existing_path("predictions", arguments.predictions)
    truth = existing_path("truth", arguments.truth)
    images = arguments.images and existing_path("--images", arguments.images)
    sources = find_sources(predictions, truth, _kind(arguments), images)
    if sources.kind == LABELS:
        scored = score_labels(sources, scorer := _label_scorer(arguments, sources), arguments.missing)
    else:
        scored = score_images(sources, _image_scorer(arguments), arguments.missing)
        scorer = None
    write_scores(arguments.output, scored, scorer, not arguments.no_report)
    for line in note_lines(scored):
        print(f"Note: {line}", file=sys.stderr)
    if scored.failures:
        count = f"{len(scored.failures)} of {len(scored.failures) + len(scored.cases)} cases"
        lines = failure_lines(scored)
        print(f"Error: {count} cannot be scored, so there are no means:", *lines, sep="\n  - ", file=sys.stderr)
        hint = " For cases without a prediction, see --missing." if scored.failures.keys() & scored.missing else ""
        print(f"Fix them.{hint} The other cases' scores are in {arguments.output}.", file=sys.stderr)
        return 1
    shown = [key for key in ("dice", "hd95", "surface_dice", "lesion_f1", "psnr", "ssim") if key in scored.means]
    means = ", ".join(f"{key} {figure(scored.means[key])}" for key in shown)
    if misses := misses_in_words(scored.means):
        means += f" ({misses})"
    print(f"{counted(len(scored.cases), 'case')} of {sources.kind}: {means}. All scores are in {arguments.output}.")
    return 0
