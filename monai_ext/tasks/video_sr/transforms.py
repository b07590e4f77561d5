"""Saving restored frames, and joining those that came from one file."""

from __future__ import annotations

import contextlib
import functools
import shutil
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import torch
from monai.transforms import Transform

from monai_ext.cases.layouts.clips import Clip
from monai_ext.io.depth import FULL_WHITE
from monai_ext.io.formats import read_image, write_image
from monai_ext.io.pixels import as_saved, peak_of, to_type
from monai_ext.io.raster import raster_path, read_raster, write_pages, write_raster
from monai_ext.tasks.video_sr.datasets import InputWindows
from monai_ext.tasks.video_sr.staging import StagedVideo
from monai_ext.utils.files import PathLike
from monai_ext.utils.paths import safe_name
from monai_ext.workflow.faults import fault_of
from monai_ext.workflow.inputs import finish_inference
from monai_ext.workflow.outputs import PredictionSaver, placed
from monai_ext.workflow.run import Run

_MAX_STACK_BYTES = 2**30


def _white(sample: Mapping[Any, Any]) -> int:
    return int(sample.get("white", FULL_WHITE))


class FrameSaver(PredictionSaver):
    """Writes `<clip>/<frame>.png`, in the input's type and units.

    A frame that has a `video` is staged for one instead. That fills its whole range, since it has only 10 bits.
    """

    def save(self, sample: Mapping[Any, Any]) -> None:
        dtype = getattr(torch, sample["dtype"])
        pred = sample["pred"].as_subclass(torch.Tensor)
        folder = self.folder / sample["clip"]
        if sample.get("video"):
            staged = StagedVideo(folder, Path(sample["video"]), float(sample["crf"]))
            staged.add(int(sample["frame"]), to_type((pred * peak_of(dtype)).cpu().numpy(), sample["dtype"]))
        else:
            write_raster(folder / sample["frame"], pred * peak_of(dtype, _white(sample)), dtype)


class RoundFramed(Transform):
    """Round `pred` to the levels of the input's type. If there is a `folder`, save it there as `<clip>/<frame>.png`."""

    def __init__(self, folder: PathLike | None = None) -> None:
        self.folder = None if folder is None else Path(folder)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        rounded = as_saved(data["pred"], data["dtype"], _white(data))
        result = {**data, "pred": placed(rounded, f"{safe_name(data['name'])}.png")}
        if self.folder is not None:
            FrameSaver(self.folder).save(result)
        return result


def _join(clip: Clip, folder: Path) -> None:
    dtype = torch.float32 if clip.is_volume else read_raster(clip.path, 0).dtype
    paths = [raster_path(folder / name, dtype) for name in clip.frames]
    if not all(map(Path.exists, paths)):  # a killed run has joined them already
        return shutil.rmtree(folder, ignore_errors=True)
    first = read_raster(paths[0])
    if clip.is_volume:
        like = read_image(clip.path)
        low, high = (float(end) for end in like.values.double().aminmax())
        frames = torch.stack([read_raster(path)[0] for path in paths]) * (high - low) + low
        values = frames[..., None] if like.values.shape[3] == 1 else frames.permute(1, 2, 0)[None]
        write_image(folder, values, like, like.values.dtype)
    elif (dtype == torch.uint16 and len(first) == 3) or first.nbytes * len(paths) > _MAX_STACK_BYTES:
        return  # Pillow cannot write the one, and would hold all of the other in memory
    else:
        write_pages(f"{folder}.tif", [read_raster(path) for path in paths])
    for path in paths:
        path.unlink()
    with contextlib.suppress(OSError):
        folder.rmdir()


def join_clips(run: Run, windows: InputWindows) -> None:
    """Once every rank of the `run` has saved its `windows`, make one file again of each video, TIFF or volume.

    Raises:
        DataError: after that, if inputs were left out without `skip_bad_cases`.
    """
    folder = run.output_dir / "predictions"

    def join(clip: Clip) -> None:
        try:
            if clip.name in windows.endings:
                windows.staged(clip).finish(folder / f"{clip.name}{windows.endings[clip.name]}")
            elif not clip.is_video:
                _join(clip, folder / clip.name)
        except Exception as error:
            fault = fault_of(error)
            if fault is None:
                raise
            windows.outputs.leave_out(clip.name, fault)

    windows.outputs.share_faults()
    for clip in windows.clips:
        if not clip.is_folder and clip.name not in windows.outputs.faults:
            run.world.on_first(functools.partial(join, clip))  # one at a time, so that no rank waits out the timeout
    finish_inference(run, windows.outputs, windows.faults)
