"""The restoration task and its settings."""

import dataclasses
import functools

from monai_ext.io.formats import VOLUME_ENDINGS, volume_format
from monai_ext.tasks.restoration.cases import CleanImages
from monai_ext.tasks.restoration.datasets import LowQualityImages, TrainingPatches, ValidationPairs
from monai_ext.tasks.restoration.examples import RestorationExamples
from monai_ext.tasks.restoration.export import Export
from monai_ext.tasks.restoration.plan import Plan
from monai_ext.tasks.restoration.planner import make_plan
from monai_ext.tasks.restoration.prediction import Prediction
from monai_ext.tasks.restoration.transforms import ImageSaver
from monai_ext.utils.settings import integer, number
from monai_ext.workflow.degradation_setting import FIDELITY_CURVES, FIDELITY_SETTINGS
from monai_ext.workflow.schema import (
    ALWAYS,
    CACHE_DIR,
    CHECK_UNITS,
    FREE,
    LABELED,
    NETWORK_ARGS,
    TRAINED,
    Setting,
    Task,
    anything,
    path,
    skip_bad_cases,
)

_weight = functools.partial(number, minimum=0)
_probability = functools.partial(number, minimum=0, maximum=1)
_ADVERSARIAL = (
    Setting("vgg", path, "timm/vgg19.tv_in1k", "The perceptual loss's VGG: a Hugging Face name, or a file", ()),
    Setting("perceptual_weight", _weight, 1.0, "Beside the pixel loss, which has 1", ()),
    Setting("adversarial_weight", _weight, 0.1, "Beside the pixel loss, which has 1", ()),
    Setting("discriminator_weights", path, None, "To start the discriminator from", (), FREE),
)
SETTINGS = (
    Setting("degradation", anything, None, "`real-esrgan`, `bicubic`, `mri` or `ct`; by default by the data", LABELED),
    *FIDELITY_SETTINGS,
    Setting(
        "validation_dir",
        path,
        None,
        "The validation images, in any of the layouts",
        LABELED,
        recalled=True,
        chooses_cases=True,
    ),
    Setting("validation_low_quality_dir", path, None, "Their inputs, if it lacks them", LABELED, recalled=True),
    Setting("clean_prob", _probability, None, "With `mri`: the share of patches that stay nearly clean"),
    Setting("scale", anything, None, 'Up to 16; or one for each axis, in R, A, S order: `"[1,1,3]"`', ALWAYS),
    Setting("patch_size", anything, None, "Of the target; a multiple of `scale`"),
    Setting("network_name", anything, None, "`ResidualUpscaler`, `RRDBNet`, `SRVGGNetCompact` or one of MONAI's"),
    dataclasses.replace(NETWORK_ARGS, modes=ALWAYS),
    Setting("tile_size", integer, None, "In input pixels; by default 384, 256 for RRDB, 96 for volumes", ALWAYS, FREE),
    Setting("output_format", volume_format, None, "For volumes: `nifti`, `nrrd`, `mha`, `tif` or `dicom`", TRAINED),
    skip_bad_cases(ALWAYS),
    CACHE_DIR,
    CHECK_UNITS,
    *_ADVERSARIAL,
)
TASK = Task(
    SETTINGS,
    batch_share=4,
    saver=lambda run, folder: ImageSaver(folder, run.settings.get("output_format")),
    suffixes=[".png", *VOLUME_ENDINGS],
    examples=RestorationExamples,
    curves=(("feature_distance",), *FIDELITY_CURVES),
    plan=Plan,
    open_cases=CleanImages,
    make_plan=make_plan,
    items={"train": TrainingPatches, "validation": ValidationPairs, "inputs": LowQualityImages},
    prediction=Prediction,
    export=Export,
)
