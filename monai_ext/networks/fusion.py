"""Video super-resolution from a window of frames."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import nn

from monai_ext.networks.flow import estimate_flow, warp
from monai_ext.networks.upscaler import DetailDecoder, enlarge, with_edges
from monai_ext.utils import settings

_COMPARED = 16  # channels for each frame: two weights, and features


class FrameFusion(nn.Module):
    """Turns frames (batch, frames, channels, rows, columns) in 0..1 into one enlarged frame.

    Each frame is warped onto the target by optical flow, and compared with it. From that comes a weight for each pixel
    and frame, by which one that is occluded or badly aligned drops out. The weights mix the frames, and also features
    that know by which fraction of a pixel each frame moved. The network is the same for any number of frames.

    Args:
        in_channels: of each frame.
        scale: a whole factor; 1 keeps the size.
        features: the width of the layers.
        blocks: residual blocks after the fusion.
        flow_levels: follows motion of up to about 2 ** this many input pixels; 0 turns alignment off.
        first_is_target: restore the window's first frame instead of its middle one.
    """

    def __init__(
        self,
        in_channels: int,
        scale: int = 4,
        features: int = 32,
        blocks: int = 4,
        flow_levels: int = 3,
        first_is_target: bool = False,
    ) -> None:
        super().__init__()
        self.scale = [settings.integer("scale", scale)] * 2
        self.flow_levels = settings.integer("flow_levels", flow_levels, 0)
        self.first_is_target = settings.flag("first_is_target", first_is_target)
        features = settings.integer("features", features)
        self.gain = 4.0  # brings images in 0..1 to about unit deviation, at which layers learn fastest
        self.compare = nn.Sequential(
            nn.Conv2d(2 * in_channels + 2, _COMPARED, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(_COMPARED, _COMPARED, 3, padding=1),
        )
        self.fuse = nn.Conv2d(3 * in_channels + _COMPARED - 2, features, 3, padding=1)
        self.decoder = DetailDecoder(features, blocks, in_channels, self.scale)
        middle = slice(2 * scale, 3 * scale)
        responses = enlarge(torch.eye(25).view(25, 1, 5, 5), self.scale)[:, 0, middle, middle]
        self.register_buffer("bicubic", responses.flatten(1).T.contiguous().view(-1, 1, 5, 5), persistent=False)

    def _enlarge(self, frame: torch.Tensor) -> torch.Tensor:
        """Bicubic enlargement, with the values of `interpolate` and the gradient of an equal convolution.

        Under autocast or TF32 the convolution's values have 11 bits. On CUDA, only its gradient is repeatable.
        """
        exact = enlarge(frame.detach(), self.scale)
        if not frame.requires_grad:
            return exact
        planes = with_edges(with_edges(frame, 2, 2), 3, 2).flatten(0, 1)[:, None]
        phases = F.conv2d(planes, self.bicubic)  # type: ignore[arg-type]
        rounded = F.pixel_shuffle(phases, self.scale[0])[:, 0].unflatten(0, frame.shape[:2])
        return exact + (rounded - rounded.detach())

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        batch = frames.shape[0]
        count = frames.shape[1]
        frames = self.gain * (frames - 0.5)
        target = frames[:, 0 if self.first_is_target else count // 2]
        others = frames.flatten(0, 1)
        targets = target[:, None].expand_as(frames).flatten(0, 1)
        flow = others.new_zeros([batch * count, 2, frames.shape[3], frames.shape[4]])
        if self.flow_levels > 0 and count > 1:
            flow = estimate_flow(targets / self.gain, others / self.gain, self.flow_levels)
            others = warp(others.float(), flow, "bicubic")
        evidence = torch.cat([targets, 2 * (others - targets), torch.sin(2 * torch.pi * flow) / 4], 1)
        by_frame = [batch, count, -1, frames.shape[3], frames.shape[4]]  # in ONNX, unflatten would fix the sizes
        compared = self.compare(evidence.contiguous(memory_format=torch.channels_last)).view(by_frame)
        weights = compared[:, :, :2].to(frames.dtype).softmax(1)
        others = others.view(by_frame)
        mixed = (weights[:, :, :1] * others).sum(1)
        more = (weights[:, :, 1:] * torch.cat([others, compared[:, :, 2:]], 2)).sum(1)
        stacked = torch.cat([target, mixed, more], 1).contiguous(memory_format=torch.channels_last)
        detail = self.decoder(self.fuse(stacked))
        return (self._enlarge(mixed) + detail) / self.gain + 0.5
