"""The segmentation task and its settings."""

from functools import partial

from monai_ext.cases.scans.drawn import missing_structures
from monai_ext.io.label_files import LABEL_FORMATS, format_name
from monai_ext.reports.wording import PIXEL_UNITS, UNITS
from monai_ext.tasks.segmentation.cases import LabeledScans
from monai_ext.tasks.segmentation.datasets import PreprocessedCases
from monai_ext.tasks.segmentation.examples import LabelExamples
from monai_ext.tasks.segmentation.export.task_export import Export
from monai_ext.tasks.segmentation.plan import RECIPES, Plan
from monai_ext.tasks.segmentation.plan_wording import plan_facts
from monai_ext.tasks.segmentation.planning.planner import make_plan
from monai_ext.tasks.segmentation.prediction.inputs import UnlabeledScans
from monai_ext.tasks.segmentation.prediction.predictor import Prediction
from monai_ext.tasks.segmentation.prediction.saving import LabelMapSaver
from monai_ext.tasks.segmentation.review.calibration import LimitChooser
from monai_ext.utils.settings import choice, duration, flag, integer, positive
from monai_ext.workflow.schema import (
    ALWAYS,
    CACHE_DIR,
    CHECK_UNITS,
    EVALUATE,
    FIXED,
    FREE,
    LABELED,
    NETWORK_ARGS,
    TRAINED,
    Setting,
    Task,
    anything,
    path,
    skip_bad_cases,
    word,
)

SETTINGS = (
    Setting("train_time", duration, None, "Seconds or `HH:MM:SS` that the whole run is planned to take", resume=FIXED),
    Setting("gpu_memory", positive, None, "GB to plan for; by default the device's, up to 24", resume=FIXED),
    Setting(
        "recipe", partial(choice, options=RECIPES), None, "`short` or `full`; by default by the device", resume=FIXED
    ),
    Setting("max_epochs", integer, None, "By default 20, or 1,000 in the full recipe", resume=FREE),
    Setting("val_interval", integer, None, "By default 10; 20 within 15 minutes; 50 in the full recipe", resume=FREE),
    Setting("keep_overlaps", flag, None, "Give each label a sigmoid of its own; by default where they really overlap"),
    Setting(
        "missing_structures",
        missing_structures,
        None,
        "`unknown` or `absent`, also by label: what it means that a case lacks a named structure",
        LABELED,
        FIXED,
        recalled=True,
    ),
    Setting(
        "labels",
        anything,
        None,
        "Name -> value; by default from `dataset.json`, else the label files",
        LABELED,
        recalled=True,
    ),
    Setting(
        "axis_order", path, None, "For another tool's model: a training file, or its order such as `LPS`", ALWAYS, FREE
    ),
    Setting("spacing", anything, None, "In mm; see [The plan](#the-plan)"),
    Setting("normalization", word, None, "See the plan"),
    Setting("patch_size", anything, None, "In voxels; see the plan"),
    Setting("mirror_axes", anything, None, "See the plan"),
    Setting("network_name", anything, None, "See the plan"),
    NETWORK_ARGS,
    Setting("plan_sizes", anything, None, "Those of the first fold, which `cross-validate` hands on", resume=FREE),
    Setting("learning_rate", positive, None, "The peak; by default 0.01, or 0.001 in fine-tuning"),
    Setting("degradation", anything, None, "`mri` or `ct`; see [Robustness](#robustness)", LABELED, FIXED),
    Setting("effects", anything, None, "Those that `robustness.json` tries; by default all", ()),
    Setting("surface_tolerance", anything, 1.0, "Of the surface Dice, in mm", EVALUATE),
    Setting(
        "output_format", format_name, None, "`nifti`, `nrrd`, `seg.nrrd`, `mha`, `tif`, `seg` or `rtstruct`", TRAINED
    ),
    skip_bad_cases(ALWAYS),
    CACHE_DIR,
    CHECK_UNITS,
)
TASK = Task(
    SETTINGS,
    batch_share=4,
    saver=LabelMapSaver,
    calibrator=LimitChooser,
    suffixes=["", ".png", *dict.fromkeys(LABEL_FORMATS.values())],
    examples=LabelExamples,
    curves=[["dice"]],
    groups=lambda metric: metric.table.names[1:],
    units=lambda plan: PIXEL_UNITS if plan.takes_pictures else UNITS,
    plan_facts=plan_facts,
    plan=Plan,
    open_cases=LabeledScans,
    make_plan=make_plan,
    items={
        "train": partial(PreprocessedCases, training=True),
        "validation": PreprocessedCases,
        "inputs": UnlabeledScans,
    },
    prediction=Prediction,
    export=Export,
)
