"""The embedding task and its settings."""

from monai_ext.tasks.embedding.cases import Identities
from monai_ext.tasks.embedding.datasets import PairedImages, TrainingImages, UnlabeledImages
from monai_ext.tasks.embedding.examples import PairExamples
from monai_ext.tasks.embedding.export import Export
from monai_ext.tasks.embedding.outputs import EmbeddingSaver
from monai_ext.tasks.embedding.plan import Plan
from monai_ext.tasks.embedding.planner import make_plan
from monai_ext.tasks.embedding.prediction import Prediction
from monai_ext.utils.settings import flag
from monai_ext.workflow.backbones import BACKBONE_SETTINGS
from monai_ext.workflow.schema import (
    ALWAYS,
    FIXED,
    FREE,
    INFERENCE,
    LABELED,
    NETWORK_ARGS,
    THRESHOLD_SETTINGS,
    Setting,
    Task,
    anything,
    learning_rate,
    path,
    skip_bad_cases,
)

SETTINGS = (
    Setting(
        "pairs",
        path,
        None,
        "A path or a name in the data, a list, or name -> path",
        LABELED,
        recalled=True,
        chooses_cases=True,
    ),
    Setting("picture_root", path, None, "Where a pair list's paths start; by default its folder", LABELED, FREE, True),
    Setting("class_depth", anything, None, "Of the identities: 1 for `patient/study/image`", LABELED, recalled=True),
    Setting("channel_order", anything, "rgb", "`bgr` exchanges red and blue in `dataset_dir`", ALWAYS, FIXED, True),
    Setting("allow_truncated", flag, False, "Read cut-off JPEGs as far as they go, and log each", ALWAYS, FREE),
    Setting("image_size", anything, None, "By default the median image, reduced to 112; 48 suits a CPU"),
    Setting("embedding_size", anything, None, "By default 128"),
    Setting("network_name", anything, None, "By default `Regressor`; or a class that gives one vector"),
    NETWORK_ARGS,
    *BACKBONE_SETTINGS,
    learning_rate(0.004),
    Setting("head", anything, "arcface", "Or `cosface`", resume=FIXED),
    Setting("margin", anything, None, "By default 0.5, or 0.35 for `cosface`", resume=FIXED),
    Setting("logit_scale", anything, None, "By default 16 up to 100 classes, and 64 at 100,000", resume=FIXED),
    Setting("flip", flag, False, "Mirror left to right, as suits faces", resume=FIXED),
    Setting(
        "turned_copies", flag, None, "Train on [turned and mirrored copies](#few-identities) as further identities"
    ),
    Setting("jitter", anything, 1.0, "The strength of turns, zooms and shifts", resume=FIXED),
    Setting("mirror", flag, None, "Add the mirror image's embedding; by default as `flip`", LABELED),
    Setting("far", anything, 0.001, "The false accept rate for `tar` and the threshold", LABELED, FREE, recalled=True),
    *THRESHOLD_SETTINGS,
    Setting("file_per_input", flag, True, "Turn it off for very many images", INFERENCE),
    skip_bad_cases(ALWAYS),
)
TASK = Task(
    SETTINGS,
    batch_share=64,
    saver=lambda run, folder: EmbeddingSaver(folder, run.settings.get("file_per_input", False)),
    suffixes=[".embedding.npy"],
    tables=["embeddings.npy", "embeddings.csv", "threshold.json"],
    examples=PairExamples,
    curves=[["accuracy", "tar"]],
    groups=lambda metric: metric.sets,
    group_kind="set",
    split_by="identities",
    rate_setting="far",
    plan=Plan,
    open_cases=Identities,
    make_plan=make_plan,
    items={"train": TrainingImages, "validation": PairedImages, "inputs": UnlabeledImages},
    prediction=Prediction,
    export=Export,
)
