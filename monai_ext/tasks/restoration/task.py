"""The restoration task and its settings."""

import dataclasses

from monai_ext.io.formats import VOLUME_ENDINGS, volume_format
from monai_ext.tasks.restoration.examples import RestorationExamples
from monai_ext.tasks.restoration.transforms import ImageSaver
from monai_ext.utils.settings import integer
from monai_ext.workflow.degrader import FIDELITY_CURVES, FIDELITY_SETTINGS
from monai_ext.workflow.schema import (
    ALWAYS,
    CACHE_DIR,
    FREE,
    LABELED,
    NETWORK_ARGS,
    TRAINED,
    Setting,
    Task,
    anything,
    skip_bad_cases,
)

SETTINGS = (
    Setting("degradation", anything, None, "`real-esrgan`, `bicubic`, `mri` or `ct`; by default by the data", LABELED),
    *FIDELITY_SETTINGS,
    Setting("scale", anything, None, 'Up to 16; or one for each axis, in R, A, S order: `"[1,1,3]"`', ALWAYS),
    Setting("patch_size", anything, None, "Of the target; a multiple of `scale`"),
    Setting("network_name", anything, None, "`ResidualUpscaler`, `RRDBNet`, `SRVGGNetCompact` or one of MONAI's"),
    dataclasses.replace(NETWORK_ARGS, modes=ALWAYS),
    Setting("tile_size", integer, None, "In input pixels; by default 384, 256 for RRDB, 96 for volumes", ALWAYS, FREE),
    Setting("output_format", volume_format, None, "For volumes: `nifti`, `nrrd`, `mha`, `tif` or `dicom`", TRAINED),
    skip_bad_cases(ALWAYS),
    CACHE_DIR,
)
TASK = Task(
    SETTINGS,
    batch_share=4,
    saver=lambda run, folder: ImageSaver(folder, run.settings.get("output_format")),
    suffixes=[".png", *VOLUME_ENDINGS],
    examples=RestorationExamples,
    curves=FIDELITY_CURVES,
    needs_plan=False,
)
