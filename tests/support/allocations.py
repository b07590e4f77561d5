"""Failed allocations to plant in a process before it runs inference. An input's name says where it fails."""

import numpy as np
import torch
from monai.data import Dataset
from monai.engines import workflow

from monai_ext.engines import batches
from monai_ext.metrics.base import column
from monai_ext.tasks import detection, embedding, restoration, segmentation, video_sr  # noqa: F401 - for their savers
from monai_ext.tasks.restoration.datasets import LowQualityImages
from monai_ext.tasks.segmentation.prediction.inputs import UnlabeledScans
from monai_ext.workflow.inputs import ImageInputs
from monai_ext.workflow.saving import PredictionSaver

TOO_MUCH = 2**60


def in_numpy():
    np.empty(TOO_MUCH, np.uint8)


def in_torch():
    torch.empty(TOO_MUCH, dtype=torch.uint8)


def in_cuda():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def in_cudnn():
    raise RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED")


def by_a_bug():
    raise KeyError("a bug")


def _fail_after(owner, method, stage, names_of, fail):
    """Of a clip, the first frames get through."""
    original = getattr(owner, method)

    def patched(*args, **kwargs):
        result = original(*args, **kwargs)
        for name in np.ravel(names_of(*args, result)):
            if stage in name and not name.endswith(("/000", "/001")):
                fail()
        return result

    setattr(owner, method, patched)


def plant(in_loading=in_numpy):
    for inputs in (UnlabeledScans, LowQualityImages, ImageInputs):
        _fail_after(inputs, "check", "checking", lambda _, case, result: case.name, in_numpy)
    _fail_after(Dataset, "_transform", "loading", lambda *args: args[-1]["name"], in_loading)
    _fail_after(batches, "infer", "network", lambda engine, *_: column(engine.state.batch, "name"), in_cudnn)
    _fail_after(workflow, "engine_apply_transform", "postprocessing", lambda *args: args[-1][0]["name"], in_cuda)
    savers = PredictionSaver.__subclasses__()
    for saver in [*savers, *(inner for base in savers for inner in base.__subclasses__())]:
        _fail_after(saver, "save", "saving", lambda _, sample, result: sample["name"], in_torch)
