"""Test in about a minute whether this machine, or this torchrun job, can train and resume."""

from __future__ import annotations

import argparse
import functools
import math
from pathlib import Path
from typing import Any

from monai_ext.errors import SettingError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "After DATA, any other flag, such as --gpu_memory 8, is a setting of its training."
    parser.allow_abbrev = False
    parser.set_defaults(settings=[])
    parser.add_argument("dataset", nargs="?", type=Path, metavar="DATA", help="a segmentation data set, to plan for")
    parser.add_argument("--output-dir", "--output_dir", type=Path, default=Path(), help="where training will write")
    parser.add_argument("--device", help="as in the bundles; by default CUDA, else MPS, else the CPU")
    parser.add_argument("--timeout", type=float, default=60.0, help="seconds after which a check counts as hung")


def _settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The further flags, read as a bundle reads them."""
    import fire

    from monai_ext.utils.paths import existing_path
    from monai_ext.workflow.schema import find_task

    if arguments.dataset is not None:
        existing_path("DATA", arguments.dataset)
    given: dict[str, Any] = {}
    fire.Fire(lambda **flags: given.update(flags), arguments.settings)
    known = find_task("segmentation").declared if arguments.dataset else {}
    if unknown := [name for name in given if name not in known]:
        raise SettingError(f"doctor has no --{unknown[0]}. After DATA, it takes the settings of segmentation.")
    return given


def _planned_step(given: dict[str, Any]) -> Any:
    """Plan as training would with these settings, and make real steps and a validation."""
    from monai_ext.diagnostics.site import PlannedStep
    from monai_ext.io.geometry import sides_text
    from monai_ext.regions import BITS
    from monai_ext.tasks.segmentation.planning.trials import real_step_seconds
    from monai_ext.workflow.planning import make_plan
    from monai_ext.workflow.run import trial_run

    with trial_run("segmentation", given) as trial:
        plan: Any = make_plan(trial)
        seconds = real_step_seconds(plan, trial.device, trial.settings["amp"], 1, validates=True)
    voxels = plan.batch_share * math.prod(plan.patch_size)
    label_bytes = 4 * math.ceil(len(plan.outputs) / BITS) if plan.regions else 2  # at most
    summary = f"the {plan.recipe} recipe, on {plan.batch_share} patches of {sides_text(plan.network_patch)}"
    return PlannedStep(summary, seconds, [4 * len(plan.channels) * voxels, label_bytes * voxels])


def run(arguments: argparse.Namespace) -> int:
    from monai_ext.diagnostics.examination import Examination
    from monai_ext.utils import settings

    device = int(arguments.device) if (arguments.device or "").isdecimal() else arguments.device
    given = _settings(arguments) | {"dataset_dir": arguments.dataset, "device": device}
    make_step = None if arguments.dataset is None else functools.partial(_planned_step, given)
    return Examination(arguments.output_dir, device, settings.positive("--timeout", arguments.timeout), make_step).run()
