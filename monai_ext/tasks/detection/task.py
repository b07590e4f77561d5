"""The detection task and its settings."""

from monai_ext.tasks.detection.cases import LabeledImages
from monai_ext.tasks.detection.datasets import TrainingCrops, UnlabeledImages, ValidationImages
from monai_ext.tasks.detection.examples import MaskExamples
from monai_ext.tasks.detection.export import Export
from monai_ext.tasks.detection.plan import Plan
from monai_ext.tasks.detection.planner import make_plan
from monai_ext.tasks.detection.prediction import Prediction
from monai_ext.tasks.detection.transforms import MaskSaver
from monai_ext.utils.settings import flag
from monai_ext.workflow.backbones import BACKBONE_SETTINGS
from monai_ext.workflow.schema import (
    ALWAYS,
    FIXED,
    FREE,
    LABELED,
    NETWORK_ARGS,
    THRESHOLD_SETTINGS,
    TRAINED,
    Setting,
    Task,
    anything,
    learning_rate,
    path,
    skip_bad_cases,
    word,
)

SETTINGS = (
    Setting("image_column", word, "image", "Of a table", ALWAYS),
    Setting("mask_column", anything, "mask", "Of a table", LABELED, recalled=True),
    Setting("label_column", anything, None, "Classes, of which all above 0 are positive", LABELED, recalled=True),
    Setting("name_column", anything, None, "By default `path` or the like", ALWAYS, recalled=True),
    Setting("empty_masks", anything, None, "An all-black mask makes a `negative` or a `positive`", LABELED),
    Setting("picture_root", path, None, "For cells with only a path; by default near the table", ALWAYS, FREE, True),
    Setting("merge_configurations", flag, False, "Join the tables of sibling folders", resume=FREE),
    Setting("split", anything, None, "The one to take whole. Inference prefers `test`", TRAINED),
    Setting("stage", anything, "joint", "See [Stages](#stages)", LABELED, FIXED),
    Setting("held_out", anything, None, "See the stages", LABELED, chooses_cases=True),
    Setting("held_out_seed", anything, 42, "See the stages", LABELED, chooses_cases=True),
    Setting("train_on_trainset", flag, False, "See the stages"),
    Setting("tta", flag, False, "See the stages"),
    Setting("false_positive_rate", anything, None, "For the [threshold](#decisions); by default 0.05", LABELED),
    *THRESHOLD_SETTINGS,
    Setting("save_probabilities", flag, False, "Also write each pixel's probability", TRAINED),
    Setting("image_size", anything, None, "Rows and columns; by default the median image, reduced to 384^2 pixels"),
    Setting("crop_size", anything, None, "In training; by default 128, or all if a positive lacks its mask"),
    Setting("patch_size", anything, None, "The side of the patches that get soft labels; by default 16"),
    Setting("network_name", anything, None, "By default `UNet`; or a class that keeps its input's size"),
    NETWORK_ARGS,
    *BACKBONE_SETTINGS,
    learning_rate(0.004),
    Setting("flip", flag, True, "Mirror along both axes", resume=FIXED),
    Setting("jitter", anything, 1.0, "The strength of turns, zooms and changes of light", resume=FIXED),
    Setting("cache_mb", anything, 1024, "The bound on resized images, in each process", resume=FREE),
    skip_bad_cases(ALWAYS),
)
TASK = Task(
    SETTINGS,
    batch_share=16,
    saver=lambda run, folder: MaskSaver(folder, run.settings.get("save_probabilities", False)),
    suffixes=[".png", ".probability.tif"],
    tables=["scores.csv"],
    examples=MaskExamples,
    curves=[["overall", "auc", "f1", "iou"]],
    rate_setting="false_positive_rate",
    plan=Plan,
    open_cases=LabeledImages,
    make_plan=make_plan,
    items={"train": TrainingCrops, "validation": ValidationImages, "inputs": UnlabeledImages},
    prediction=Prediction,
    export=Export,
)
