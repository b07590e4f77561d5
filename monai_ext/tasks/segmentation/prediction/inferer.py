"""Predicting a whole scan in bounded memory, with mirroring and with several models."""

from __future__ import annotations

import copy
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.inferers import Inferer, SlidingWindowInferer, SlidingWindowInfererAdapt

from monai_ext.degradation.batches import upload
from monai_ext.inferers.slabs import Column, Windows
from monai_ext.metrics.overlap import plain_tensor
from monai_ext.models.recorded_transforms import steps_of
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.prediction.decoding import Reader, Taps, decode, interpolated
from monai_ext.tasks.segmentation.prediction.label_maps import RestoreLabelMapd
from monai_ext.utils import settings
from monai_ext.utils.memory import GB, total_bytes

_HOST_BYTES = 1.25 * GB
_DEVICE_SHARE = 0.3

logger = logging.getLogger(__name__)


def target_of(image: Any) -> tuple[list[int], int] | None:
    """The sides that a batch of one scan was resampled from, and its thick axis or -1, as `Plan.prepare` noted them.

    None if there is no such note, or a transform has moved the image since.
    """
    note = getattr(image, "meta", {}).get("resampled")
    if note is None:
        return None
    *sides, axis = torch.as_tensor(note).flatten().tolist()
    is_unmoved = sides[3:] == list(image.shape[-3:]) and torch.equal(
        image.affine.reshape(4, 4).cpu(), torch.eye(4).double()
    )
    return (sides[:3], axis) if is_unmoved else None


def traced_like(logits: torch.Tensor, image: torch.Tensor) -> torch.Tensor:
    """With the image's metadata, without which `Invertd` passes them over."""
    return MetaTensor(logits).copy_meta_from(image) if isinstance(image, MetaTensor) else logits


def _versions(plan: Plan, network: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Gives the logits of a batch of windows under each of the plan's flips, turned back."""
    axes = plan.flip_axes
    flips = [flip for count in range(len(axes) + 1) for flip in itertools.combinations(axes, count)]

    def predict(batch: torch.Tensor) -> Iterator[torch.Tensor]:
        for flip in flips:
            dims = [2 + axis for axis in flip]
            flat = plan.flat_axis
            given = batch.flip(dims) if dims else batch
            logits = network(given) if flat is None else network(given.squeeze(2 + flat)).unsqueeze(2 + flat)
            logits = logits.flip(dims) if dims else logits
            for one, other in plan.swapped_ranks if 0 in flip else ():
                pair = upload([one, other], logits.device, np.int64)
                logits[:, pair] = logits[:, pair.flip(0)]
            yield logits
            del logits

    return predict


def windows_over(image: torch.Tensor, plan: Plan, network: Any, like: Any, budget: float) -> Windows:
    """The windows of a batch of one image, with the size, overlap, batch and weights of the inferer `like`."""
    size = list(np.ravel(like.roi_size))
    outputs = len(plan.outputs)
    if plan.flat_axis is not None and len(size) == 2:
        size.insert(plan.flat_axis, 1)
    size = [int(side) for side in settings.per_axis("roi_size", size[0] if len(size) == 1 else size, 3)]
    size = [whole if side <= 0 else side for side, whole in zip(size, image.shape[2:], strict=True)]
    batch = int(np.clip(budget / 4 // (4 * outputs * math.prod(size)), 1, like.sw_batch_size))
    overlap = settings.per_axis("overlap", like.overlap, 3)
    predict = _versions(plan, network)
    weighting = like.mode, like.sigma_scale, plan.arithmetic == "nnunet"
    return Windows(plain_tensor(image)[0], predict, outputs, size, overlap, batch, *weighting)


def _tiles(members: Sequence[Windows], axis: int, budget: float) -> list[int]:
    """As few columns as let the sums fit the budget. None is made narrower than a window."""
    whole = sum(
        4 * (one.outputs + 1) * math.prod(one.shape) * min(1, one.size[axis] / one.shape[axis]) for one in members
    )
    tiles = [1, 1, 1]
    room = np.divide(members[0].shape, members[0].size)
    room[axis] = 0
    while whole / math.prod(tiles) > budget and (room / np.add(tiles, 1)).max() >= 1:
        tiles[int((room / np.add(tiles, 1)).argmax())] += 1
    return tiles


def _mean_of(members: Sequence[Windows], axis: int, plan: Plan) -> Any:
    """Opens columns of the mean of the members' probabilities or logits, on the first one's grid."""
    maps = [[Taps.between(*sides) for sides in zip(one.shape, members[0].shape, strict=True)] for one in members]

    def open_member(windows: Windows, taps: list[Taps], box: Sequence[range], thickness: int) -> Reader:
        own, near = map(list, zip(*(one.part(part) for one, part in zip(taps, box, strict=True)), strict=True))
        column = Column(windows, own, axis, math.ceil(thickness * windows.shape[axis] / members[0].shape[axis]) + 2)

        def read(first: int, end: int) -> torch.Tensor:
            planes, near[axis] = taps[axis].part(range(first, end))
            logits = column.read(planes.start, planes.stop)
            if plan.averages_logits:
                return logits
            return interpolated(logits.sigmoid_() if plan.regions else logits.softmax(-1), near)

        return read

    def open_column(box: Sequence[range], thickness: int) -> Reader:
        head, *others = (open_member(*member, box, thickness) for member in zip(members, maps, strict=True))
        return lambda first, end: sum((read(first, end) for read in others), head(first, end)) / len(members)

    return open_column


def budget_for(device: torch.device, memory: float | None) -> float:
    """The bytes for the windows' sums."""
    if memory is not None:
        return settings.positive("memory", memory) * GB
    return _HOST_BYTES if (total := total_bytes(device)) is None else _DEVICE_SHARE * total


def needs_logits(postprocessing: Any) -> bool:
    """Whether a transform would see the prediction before `RestoreLabelMapd` does, or there is no such step."""
    if isinstance(next(iter(steps_of(postprocessing)), None), RestoreLabelMapd):
        return False
    logger.info("The postprocessing does not begin with RestoreLabelMapd, so it gets all logits, which takes memory.")
    return True


def predict_whole(members: Sequence[Windows], plan: Plan) -> torch.Tensor:
    """(1, outputs, X, Y, Z) on the first member's grid: the logits of the members' mean."""
    box = list(map(range, members[0].shape))
    length = members[0].shape[0]
    mean = _mean_of(members, 0, plan)(box, length)(0, length).movedim(-1, 0)[None]
    if plan.averages_logits:
        return mean
    return mean.logit_(1e-7) if plan.regions else mean.clamp_(min=1e-30).log_()


def predict_labels(
    members: Sequence[Windows], plan: Plan, target: tuple[list[int], int] | None, budget: float
) -> torch.Tensor:
    """(1, channels, X, Y, Z) of label values, on the host, on the `target` grid or else on the first member's."""
    first = members[0]
    sides, thick = target or (first.shape, -1)
    axis = int(np.divide(first.shape, first.size).argmax())
    taps = [Taps.between(old, new, n == thick) for n, (old, new) in enumerate(zip(first.shape, sides, strict=True))]

    def open_column(box: Sequence[range], thickness: int) -> Reader:
        return Column(first, box, axis, thickness).read

    columns = open_column if len(members) == 1 else _mean_of(members, axis, plan)
    decoder = plan.decoder(threshold=0 if len(members) == 1 or plan.averages_logits else 0.5)
    return decode(columns, decoder, taps, axis, _tiles(members, axis, budget), first.outputs)[None]


def _is_plain(inferer: Any) -> bool:
    """Whether it is a sliding window that asks for nothing which `Windows` lacks."""
    if type(inferer) not in (SlidingWindowInferer, SlidingWindowInfererAdapt):
        return False
    is_padded_by_zeros = inferer.padding_mode == "constant" and not inferer.cval
    return is_padded_by_zeros and inferer.sw_device is None


class LabelMapInferer(Inferer):
    """Gives label values on the scan's own grid, in memory that depends on neither its length nor the labels.

    The result is that of the `inferer`, averaged over the plan's flips and resampled, but no logits are kept.

    Args:
        plan: the model's.
        inferer: a `SlidingWindowInferer`, of which the size, overlap, batch and weights are taken. Any other, or one
            with a padding of its own, is run as it is, and gives whole logits.
        memory: GB for the windows' sums; by default 1.25, or 30% of a GPU. With less, more windows are run twice.
        axes: those to flip, in place of the plan's.
    """

    def __init__(
        self, plan: Plan, inferer: Any, memory: float | None = None, axes: Sequence[int] | None = None
    ) -> None:
        if axes is not None:
            axes = [settings.choice("axes", axis, plan.axes) for axis in settings.literal(axes)]
            plan = copy.copy(plan)  # which, unlike a new one, knows an ensemble's other plans
            plan.mirror_axes = sorted(set(axes))
            plan.swapped_labels = plan.swapped_labels if 0 in axes else []
        self.plan = plan
        self.inferer = inferer
        self.memory = memory
        self.gives_logits = not _is_plain(inferer)
        if self.gives_logits:
            logger.info("The windows are of another kind than usual, so all logits are kept, which takes memory.")

    def expect_postprocessing(self, postprocessing: Any) -> None:
        """Give whole logits, as stock transforms expect, unless it begins with `RestoreLabelMapd`."""
        self.gives_logits = self.gives_logits or needs_logits(postprocessing)

    def _logits(self, image: torch.Tensor, network: Callable[..., Any]) -> torch.Tensor:
        """All logits of a batch of one, from windows that MONAI's inferer would place otherwise."""
        windows = windows_over(image, self.plan, network, self.inferer, budget_for(image.device, self.memory))
        return traced_like(predict_whole([windows], self.plan), image)

    def __call__(self, inputs: torch.Tensor, network: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        def forward(batch: torch.Tensor) -> Any:
            return network(batch, *args, **kwargs)

        if self.gives_logits and self.plan.arithmetic == "nnunet" and _is_plain(self.inferer):
            return torch.cat([self._logits(image, forward) for image in inputs.split(1)])
        if self.gives_logits:
            versions = _versions(self.plan, forward)
            count = 2 ** len(self.plan.flip_axes)
            return self.inferer(inputs, lambda batch: sum(logits.float() for logits in versions(batch)) / count)
        budget = budget_for(inputs.device, self.memory)
        results = []
        for image in [inputs] if len(inputs) == 1 else inputs.split(1):
            windows = windows_over(image, self.plan, forward, self.inferer, budget)
            with torch.no_grad():
                results.append(predict_labels([windows], self.plan, target_of(image), budget))
        return results[0] if len(results) == 1 else torch.cat(results)

    def predict_together(self, members: Sequence[Any], images: Sequence[torch.Tensor]) -> torch.Tensor:
        """The result of an ensemble's mean probabilities, from a scan as each of its `members` has prepared it."""
        budget = budget_for(images[0].device, self.memory)
        windows = []
        for member, image in zip(members, images, strict=True):
            windows.append(windows_over(image, member.inferer.plan, member.network, member.inferer.inferer, budget))
        if self.gives_logits:
            return traced_like(predict_whole(windows, self.plan), images[0])
        return predict_labels(windows, self.plan, target_of(images[0]), budget)
