"""The export of a video super-resolution model."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from monai_ext.datasets.video.windows import shortest_clip
from monai_ext.inference import Predictor, stock
from monai_ext.inference.layers import check_input, cropped, padded
from monai_ext.inference.stock import step
from monai_ext.inference.task_export import TaskExport, entry, write_blotches
from monai_ext.io.pixels import to_unit
from monai_ext.models.plan import channel_names
from monai_ext.tasks.video_sr.plan import Plan

_MULTIPLE = 4  # as in inference.json
_KEYS = ["image", "target"]  # the target's file names the result
# `frame_window`: what stands in for the frame n of the window around c, in a clip whose frames run from 0 to `last`.
_STAND_INS = {
    "replicate": "min(max(n, 0), last)",
    "reflection": "-n if n < 0 else 2 * last - n if n > last else n",
    "new_info": "c + @frames // 2 - n if n < 0 else c - @frames // 2 - (n - last) if n > last else n",
    "circle": "n + @frames if n < 0 else n - @frames if n > last else n",
}
_CENTERED = "$lambda c, last: [@stand_in(n, c, last) for n in range(c - @frames // 2, c + @frames // 2 + 1)]"
_FROM_TARGET = (
    "$lambda c, last: [min(max(c + (n if last - c >= min(c, @frames - 1) else -n), 0), last) for n in range(@frames)]"
)
_CLIPS = (
    "$[sorted((path for path in @files if Path(path).parent == folder), key=@frame_number)"
    " for folder in sorted({Path(path).parent for path in @files})]"
)
_WINDOWS = (
    "$[{'image': [clip[n] for n in @window(c, len(clip) - 1)], 'target': clip[c], 'gain': gain}"
    " for clip, gain in zip(@clips, map(@gain, @clips)) for c in range(len(clip))]"
)
# A clip of 16-bit files that uses fewer bits is brightened by one gain, and its result is darkened by that again.
_HIGHEST = "max(int(np.max(ImageOps.Image.open(path))) for path in clip)"
_GAIN = "$lambda clip: 65535 / {} if ImageOps.Image.open(clip[0]).mode.startswith('I;16') else 1"
_BRIGHTEN = "$lambda item: {**item, 'image': item['image'] * item.get('gain', 1)}"
_DARKEN = (
    "$lambda item: item if item.get('gain', 1) == 1 else {**item, 'pred': item['pred'].clip(max=1) / item['gain']}"
)
_LONG_ENOUGH = (
    "$[clip if len(clip) >= @fewest_frames else sys.exit(f'{Path(clip[0]).parent} has too few frames.')"
    " for clip in @numbered]"
)


class FromStackedFrames(nn.Module):
    """From a window of frames in 0..1, whose channels follow each other on one axis, to the enlarged frame."""

    def __init__(self, network: nn.Module, plan: Plan) -> None:
        super().__init__()
        self.module = network
        self.window = [plan.frames, plan.channels]
        self.scale = [plan.scale] * 2
        self.multiple = _MULTIPLE

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        check_input(image, [self.window[0] * self.window[1]], True)
        stacked = padded(image, self.multiple)
        frames = stacked.reshape(-1, self.window[0], self.window[1], stacked.shape[2], stacked.shape[3])
        return cropped(self.module(frames), image, self.scale)


class Export(TaskExport):
    """The config lists each frame's window, and the graph restores one."""

    plan: Plan
    scores = ("psnr", "input_psnr", "ssim", "input_ssim")

    def graph(self, network: nn.Module) -> nn.Module:
        return FromStackedFrames(network, self.plan)

    def config(self) -> stock.Config:
        plan = self.plan
        loading = [*stock.load_image(_KEYS), stock.rows_first(_KEYS), stock.to_unit(_KEYS)]
        rounding = [step("Lambdad", "pred", func=func) for func in ("$lambda x: x * @peak(x)", stock.AS_STORED)]
        return {
            "output_ext": ".png",
            "frames": plan.frames,
            "fewest_frames": shortest_clip(plan.frames, plan.padding),
            "frame_number": r"$lambda path: int(re.findall(r'\d+', '0_' + Path(path).stem)[-1])",
            "numbered": _CLIPS,
            "clips": _LONG_ENOUGH,
            "stand_in": f"$lambda n, c, last: {_STAND_INS[plan.padding]}",
            "window": _FROM_TARGET if plan.border_mode else _CENTERED,
            "gain": _GAIN.format(stock.least_white(plan.white_level, _HIGHEST)),
            "datalist": _WINDOWS,
            "peak": stock.PEAK,
            "preprocessing": stock.chain(*loading, _BRIGHTEN),
            "postprocessing": stock.chain(*stock.invert("target"), _DARKEN, *rounding, stock.save("@output_ext")),
        }

    def formats(self) -> tuple[dict[str, Any], dict[str, Any]]:
        plan = self.plan
        colors = channel_names(plan.channels)
        names = [f"frame_{number}_{color}" for number in range(plan.frames) for color in colors]
        takes = f"A window of {plan.frames} frames in 0..1, stacked on the channel axis. Rows first, of any size."
        target = "first" if plan.border_mode else "middle"
        gives = f"Its {target} frame, enlarged by {plan.scale}, neither rounded nor clipped."
        return (
            entry(names, ["*", "*"], [0, 1], description=takes),
            entry(colors, ["*", "*"], [0, 1], scale=plan.scale, description=gives),
        )

    def shapes(self) -> list[list[int]]:
        channels = self.plan.frames * self.plan.channels
        return [[channels, 32, 32], [channels, 45, 58]]

    def write_example(self, folder: Path) -> Path:
        for number in range(self.plan.frames + 1):
            write_blotches(folder / str(number + 8), [self.plan.channels, 34, 45], seed=number)
        return folder

    def compared(self, predictor: Predictor, path: Path, results: Sequence[dict[str, Any]]) -> dict[str, Any]:
        return {
            "clip": (to_unit(predictor(path)), torch.stack([to_unit(one["pred"].as_tensor()).mT for one in results]))
        }

    def limits(self) -> list[str]:
        return [
            "A restored frame can show detail that was never there, and lack detail that was.",
            "A clip is a folder of numbered frames, with none missing. Each frame is run at once, without tiles.",
        ]
