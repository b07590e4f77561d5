"""Deriving a video plan from the training clips."""

from __future__ import annotations

import dataclasses
from typing import Any

from monai_ext.datasets.video.clips import white_level_of
from monai_ext.errors import SettingError
from monai_ext.models.fine_tuning import inherited_white
from monai_ext.tasks.video_sr.cases import CleanClips
from monai_ext.tasks.video_sr.plan import DEFAULT_FRAMES, Plan
from monai_ext.workflow.degradation_setting import check_scale, choose_degradation

_INPUT_SIDE = 32  # of a training patch
_DEFAULTS = {"frames": DEFAULT_FRAMES, "padding": "new_info", "border_mode": False, "network_args": {}}


def _for_evaluation(clips: CleanClips, saved: Plan, given: dict[str, Any]) -> Plan:
    """The model's plan, with whichever degradation, padding and targets it is to be scored under."""
    if clips.run.settings["centre_only"] is None:  # it belongs to the data set, not to the model
        is_own = {clip.name for clip in clips.validation} <= set(saved.validation_cases)
        given["centre_only"] = clips.is_vimeo or (saved.centre_only and is_own)
    free = ("degradation", "noise", "degradation_args", "padding", "centre_only")
    return dataclasses.replace(saved, **{name: given[name] for name in free})


def make_plan(clips: CleanClips) -> Plan:
    """Derive what is neither set, stored nor inherited from the clips."""
    run = clips.run
    saved = clips.saved_plan
    source = run.source_plan
    # Pairs set the scale, in place of one that is inherited.
    chosen = run.settings | {"scale": run.settings.get("scale") or (None if saved else clips.scale)}
    given = {name: value for name, value in Plan.chosen_fields(chosen, saved, source).items() if value is not None}
    given |= choose_degradation(chosen, given, clips.low_folder, "bicubic")
    scale = given["scale"] = check_scale(given.get("scale", 4))
    if clips.scale not in (None, scale):
        raise SettingError(f"The scale is {scale}, but the pairs differ in size by {clips.scale}. Use that scale.")
    if run.mode != "train" and saved is not None:
        return _for_evaluation(clips, saved, given)
    smallest = min(min(frame.shape[1:]) for frame in clips.first_frames)
    if source is not None and not chosen["patch_size"] and given.get("patch_size", 0) > smallest:
        del given["patch_size"]
    derived = {"patch_size": max(1, min(_INPUT_SIDE, smallest // scale)) * scale, "centre_only": clips.is_vimeo}
    plan = Plan(
        **{**_DEFAULTS, **derived, **given, "held_out_frames": clips.held_out_frames},
        channels=clips.channels,
        train_cases=[clip.name for clip in clips.train],
        validation_cases=[clip.name for clip in clips.validation],
        white_level=inherited_white(white_level_of(clips.train), source) if saved is None else saved.white_level,
    )
    if plan.patch_size > smallest:
        raise SettingError(
            f"patch_size is {plan.patch_size}, and the smallest frames have a side of {smallest}. Lower it."
        )
    return plan
