"""The video super-resolution task and its settings."""

from functools import partial

from monai_ext.handlers import FidelityExamples
from monai_ext.io.formats import VOLUME_ENDINGS
from monai_ext.io.video.writing import MUXERS
from monai_ext.tasks.video_sr.cases import CleanClips
from monai_ext.tasks.video_sr.datasets import ValidationWindows, training_windows
from monai_ext.tasks.video_sr.export import Export
from monai_ext.tasks.video_sr.inputs import InputWindows
from monai_ext.tasks.video_sr.plan import Plan
from monai_ext.tasks.video_sr.planner import make_plan
from monai_ext.tasks.video_sr.prediction import Prediction
from monai_ext.tasks.video_sr.staging import DEFAULT_CRF
from monai_ext.tasks.video_sr.transforms import FrameSaver
from monai_ext.utils.settings import choice, flag, number
from monai_ext.workflow.degradation_setting import FIDELITY_CURVES, FIDELITY_SETTINGS
from monai_ext.workflow.schema import (
    ALWAYS,
    FIXED,
    FREE,
    INFERENCE,
    LABELED,
    NETWORK_ARGS,
    Setting,
    Task,
    anything,
    path,
    skip_bad_cases,
)

_output_format = partial(choice, options=("mp4", "mkv", "png"))
_crf = partial(number, minimum=1, maximum=51)

SETTINGS = (
    Setting(
        "held_out", path, None, "The validation clips: names, a file of them, or `REDS4`", LABELED, chooses_cases=True
    ),
    Setting(
        "held_out_frames",
        anything,
        None,
        "Or the last frames of each: a count, or a share below 1",
        LABELED,
        chooses_cases=True,
    ),
    Setting("degradation", anything, None, "By default `bicubic`; or `real-esrgan` or `mri`", LABELED),
    *FIDELITY_SETTINGS,
    Setting("scale", anything, None, "By default that of the pairs, or 4. With 1 it deblurs or denoises"),
    Setting("frames", anything, None, "In a window; odd, and by default 5"),
    Setting("padding", anything, None, "By default `new_info`; or `replicate`, `reflection` or `circle`", ALWAYS),
    Setting("border_mode", flag, None, "The window starts at the target, and runs whichever way fits"),
    Setting("centre_only", flag, None, "Only each clip's middle frame is a target; on for Vimeo-90K", LABELED),
    Setting("frame_steps", anything, [1], "The distances between frames that training draws from", resume=FIXED),
    Setting("reverse", flag, True, "Run half of the training windows backwards", resume=FIXED),
    Setting("flip", flag, True, "Mirror half of them left to right; EDVR's `use_flip`", resume=FIXED),
    Setting("rotate", flag, True, "Mirror half top to bottom, and transpose half; EDVR's `use_rot`", resume=FIXED),
    Setting("patch_size", anything, None, "The side of the training target; by default 32 input pixels"),
    NETWORK_ARGS,
    Setting("tile_size", anything, 384, "In input pixels", ALWAYS, FREE),
    Setting("cache_mb", anything, 1024, "The bound on decoded frames, in each process", ALWAYS, FREE),
    Setting("output_format", _output_format, None, "For videos and cines: `mp4`, `mkv`, or `png` frames", INFERENCE),
    Setting("crf", _crf, DEFAULT_CRF, "H.264's quality, from 1 to 51; lower is closer and larger", INFERENCE),
    skip_bad_cases(ALWAYS),
)
TASK = Task(
    SETTINGS,
    batch_share=8,
    saver=lambda run, folder: FrameSaver(folder),
    suffixes=["", ".png", *VOLUME_ENDINGS, *MUXERS],
    examples=FidelityExamples,
    curves=FIDELITY_CURVES,
    title="Video super-resolution",
    split_by="clips",
    plan=Plan,
    open_cases=CleanClips,
    make_plan=make_plan,
    items={"train": training_windows, "validation": ValidationWindows, "inputs": InputWindows},
    prediction=Prediction,
    export=Export,
)
