"""The windows of one scan for one network: what each computes under the plan's flips, and how many run at once."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from monai_ext.degradation.batches import upload
from monai_ext.engines.parallel import to_channels_last
from monai_ext.inferers.cpu_kernels import CpuKernels
from monai_ext.inferers.slabs import Head, Predict, Windows
from monai_ext.metrics.overlap import plain_tensor
from monai_ext.models.network_io import is_hooked, without_overflow
from monai_ext.networks import NnUNet, ResidualUNet
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.utils import settings
from monai_ext.utils.devices import CPU
from monai_ext.utils.memory import GB, free_bytes, total_bytes

_HOST_SUMS_BYTES = 1.25 * GB
_HOST_BATCH_BYTES = 0.25 * GB  # on a CPU, larger batches are no faster
_SUMS_SHARE = 0.3  # of a GPU's free memory
_BATCH_SHARE = 0.5
_ACTIVATION_BYTES = 5 * 32 * 4  # for each voxel of a window: five tensors of the usual width, in float32

Network = Callable[[torch.Tensor], torch.Tensor]


class Room(NamedTuple):
    """The memory that a prediction may take.

    Attributes:
        device: of the windows' sums.
        sums_bytes: for those.
        batch_bytes: for the network's work on a batch of windows.
        most_windows: in a batch.
    """

    device: torch.device
    sums_bytes: float
    batch_bytes: float
    most_windows: float = math.inf

    @classmethod
    def on(cls, device: torch.device, memory: float | None) -> Room:
        """By what is free on a GPU, unless the sums' `memory` is given in GB.

        Where results must repeat, all of it counts as free, since another batch may round differently.
        """
        free = total_bytes(device) if torch.are_deterministic_algorithms_enabled() else free_bytes(device)
        room = cls(device, _HOST_SUMS_BYTES, _HOST_BATCH_BYTES)
        if free is not None:
            room = cls(device, _SUMS_SHARE * free, _BATCH_SHARE * free)
        return room if memory is None else room._replace(sums_bytes=settings.positive("memory", memory) * GB)

    def smaller(self, batch: int) -> Room | None:
        """What to try after a `batch` of windows ran out of memory: fewer, and then the sums on the host."""
        if batch > 1:
            return self._replace(most_windows=batch // 2)
        if self.device.type != "cpu":
            return self._replace(device=CPU, sums_bytes=_HOST_SUMS_BYTES, most_windows=1)
        return None


def _has_known_layers(network: Any) -> bool:
    """Whether it is one of our networks as that was built. A subclass or a hook may compute something else."""
    if type(network) not in (ResidualUNet, NnUNet) or is_hooked(network):
        return False
    layer = network.last_layer()
    return type(layer) in (nn.Conv2d, nn.Conv3d) and max(layer.kernel_size) == 1 and layer.bias is not None


def _under_flips(plan: Plan, network: Network, batch: torch.Tensor) -> Iterator[tuple[torch.Tensor, bool]]:
    """The network's output for each of the plan's flips, turned back, and whether its sided labels are exchanged."""
    axes = plan.flip_axes
    flat = plan.flat_axis
    for flip in (flip for count in range(len(axes) + 1) for flip in itertools.combinations(axes, count)):
        dims = [2 + axis for axis in flip]
        given = batch.flip(dims) if dims else batch
        output = network(given) if flat is None else network(given.squeeze(2 + flat)).unsqueeze(2 + flat)
        output = output.flip(dims) if dims else output
        yield output, 0 in flip and bool(plan.swapped_labels)
        del output


def logit_versions(plan: Plan, network: Network) -> Predict:
    """Gives the logits of a batch of windows under each of the plan's flips."""

    def predict(batch: torch.Tensor) -> Iterator[torch.Tensor]:
        for logits, is_exchanged in _under_flips(plan, network, batch):
            for one, other in plan.swapped_ranks if is_exchanged else ():
                pair = upload([one, other], logits.device, np.int64)
                logits[:, pair] = logits[:, pair.flip(0)]
            yield logits
            del logits

    return predict


def _last_features(network: Any, batch: torch.Tensor) -> torch.Tensor:
    return without_overflow(network.last_features(batch), lambda: network.last_features(batch))


def _feature_versions(plan: Plan, network: Network) -> Predict:
    """Like `logit_versions`, for the last features. With sided labels, mirrored ones get channels of their own."""

    def predict(batch: torch.Tensor) -> Iterator[torch.Tensor]:
        for features, is_exchanged in _under_flips(plan, network, batch):
            if plan.swapped_labels:
                width = features.shape[1]
                features = F.pad(features.movedim(1, -1), (width, 0) if is_exchanged else (0, width)).movedim(-1, 1)
            yield features
            del features

    return predict


def _head(plan: Plan, network: Any) -> Head | None:
    """The layer from the mean of `_feature_versions` to the mean logits, if it has fewer inputs than outputs."""
    if not _has_known_layers(network) or network.training:
        return None
    layer = network.last_layer()
    weight = layer.weight.detach().flatten(1).float()
    bias = layer.bias.detach().float()
    if plan.swapped_labels:
        order = upload(plan.mirrored_outputs, bias.device, np.int64)
        weight = torch.cat([weight, weight[order]], 1)
        bias = (bias + bias[order]) / 2
    return (weight, bias) if weight.shape[1] < len(weight) else None


def _tuned(call: Network, has_known_layers: bool) -> Network:
    """The `call`, with the faster kernels where it runs on a CPU. Other networks than ours keep their layout."""

    def tuned(batch: torch.Tensor) -> torch.Tensor:
        if not batch.is_cpu:
            return call(batch)
        with CpuKernels(has_known_layers):
            return call(to_channels_last(batch) if has_known_layers else batch)

    return tuned


def windows_over(image: torch.Tensor, plan: Plan, network: Any, like: Any, room: Room) -> Windows:
    """The windows of a batch of one image, with the size, overlap, largest batch and weights of the inferer `like`."""
    size = list(np.ravel(like.roi_size))
    outputs = len(plan.outputs)
    if plan.flat_axis is not None and len(size) == 2:
        size.insert(plan.flat_axis, 1)
    size = [int(side) for side in settings.per_axis("roi_size", size[0] if len(size) == 1 else size, 3)]
    size = [whole if side <= 0 else side for side, whole in zip(size, image.shape[2:], strict=True)]
    head = _head(plan, network)
    if head is None:
        predict = logit_versions(plan, _tuned(network, _has_known_layers(network)))
        voxel_bytes = _ACTIVATION_BYTES + 2 * 4 * outputs  # the logits, and their flipped copy
    else:
        predict = _feature_versions(plan, _tuned(functools.partial(_last_features, network), True))
        voxel_bytes = _ACTIVATION_BYTES
    fitting = room.batch_bytes // (voxel_bytes * math.prod(size))
    batch = int(max(1, min(fitting, like.sw_batch_size, room.most_windows)))
    overlap = settings.per_axis("overlap", like.overlap, 3)
    weighting = like.mode, like.sigma_scale, plan.arithmetic == "nnunet"
    return Windows(plain_tensor(image)[0], predict, outputs, size, overlap, batch, *weighting, head, room.device)
