"""Deriving a video plan from the training clips."""

from __future__ import annotations

import dataclasses
from typing import Any

from monai_ext.datasets.video.clips import white_level_of
from monai_ext.errors import SettingError
from monai_ext.tasks.video_sr.cases import CleanClips
from monai_ext.tasks.video_sr.plan import DEFAULT_FRAMES, Plan
from monai_ext.utils import settings
from monai_ext.workflow.degrader import check_scale, choose_degradation
from monai_ext.workflow.run import from_settings

_INPUT_SIDE = 32  # of a training patch
_DEFAULTS = {"frames": DEFAULT_FRAMES, "padding": "new_info", "border_mode": False, "network_args": {}}


@from_settings
def make_plan(
    clips: CleanClips,
    *,
    scale: Any = None,
    frames: Any = None,
    padding: Any = None,
    border_mode: Any = None,
    centre_only: Any = None,
    degradation: Any = None,
    noise: Any = None,
    degradation_args: Any = None,
    patch_size: Any = None,
    network_args: Any = None,
) -> Plan:
    """Derive what is not given from the clips; a resumed or evaluated run has it in its saved plan.

    Args:
        clips: the checked data set.
        scale, frames, padding, border_mode, centre_only, patch_size, network_args: the bundle's settings.
        degradation, noise, degradation_args: likewise.
    """
    chosen = Plan.fields_among(locals())
    saved = clips.saved_plan
    given = {name: value for name, value in Plan.fill_in(saved, chosen).items() if value is not None}
    given |= choose_degradation(chosen, given, clips.low_folder, "bicubic")
    scale = check_scale(given.get("scale", clips.scale or 4))
    if clips.scale not in (None, scale):
        raise SettingError(f"The scale is {scale}, but the pairs differ in size by {clips.scale}. Use that scale.")
    if clips.run.mode != "train" and saved is not None:
        if settings.literal(chosen.get("centre_only")) is None:  # it belongs to the data set, not to the model
            is_own = {clip.name for clip in clips.validation} <= set(saved.validation_cases)
            given["centre_only"] = clips.is_vimeo or (saved.centre_only and is_own)
        free = ("degradation", "noise", "degradation_args", "padding", "centre_only")
        return dataclasses.replace(saved, **{name: given[name] for name in free}).logged()
    smallest = min(min(frame.shape[1:]) for frame in clips.first_frames)
    derived = {"patch_size": max(1, min(_INPUT_SIDE, smallest // scale)) * scale, "centre_only": clips.is_vimeo}
    plan = Plan(
        **{**_DEFAULTS, **derived, **given, "scale": scale},
        channels=clips.channels,
        held_out_frames=clips.held_out_frames,
        train_cases=[clip.name for clip in clips.train],
        validation_cases=[clip.name for clip in clips.validation],
        video_cases=[c.name for c in clips.train + clips.validation if c.is_video],
        white_level=white_level_of(clips.train) if saved is None else saved.white_level,
    )
    if plan.patch_size > smallest:
        raise SettingError(
            f"patch_size is {plan.patch_size}, and the smallest frames have a side of {smallest}. Lower it."
        )
    return plan.logged()
