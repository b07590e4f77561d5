"""Print the segmentation plan for a data set, with the reason for each choice, without training."""

from __future__ import annotations

import argparse
import dataclasses
import json
from pathlib import Path


def _number_or_text(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", type=Path, help="a folder of labeled scans, a datalist (.json) or a manifest (.csv)")
    parser.add_argument("--gpu-memory", "--gpu_memory", type=float, help="GB; by default this device's, up to 24")
    parser.add_argument("--train-time", "--train_time", type=_number_or_text, help="seconds or HH:MM:SS on this device")
    parser.add_argument("--recipe", choices=("short", "full"), help="by default by the device")
    parser.add_argument("--fold", type=_number_or_text, help="which split of several, from 0; or all")
    parser.add_argument("--json", action="store_true", help="print it as JSON, and nothing else")


def run(arguments: argparse.Namespace) -> int:
    from monai_ext.workflow.planning import make_plan
    from monai_ext.workflow.run import trial_run

    given = {name: getattr(arguments, name) for name in ("gpu_memory", "train_time", "fold", "recipe")}
    with trial_run("segmentation", {"dataset_dir": arguments.dataset, **given}) as trial:
        plan = make_plan(trial)
    print(json.dumps(dataclasses.asdict(plan), indent=2) if arguments.json else plan.describe())
    return 0
