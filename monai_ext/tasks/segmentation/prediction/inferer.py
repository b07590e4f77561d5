"""Predicting a whole scan in bounded memory, with mirroring and with several models."""

from __future__ import annotations

import contextlib
import copy
import gc
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.inferers import Inferer, SlidingWindowInferer, SlidingWindowInfererAdapt

from monai_ext.inferers.progress import Progress
from monai_ext.inferers.slabs import Column, Windows
from monai_ext.metrics.overlap import plain_tensor
from monai_ext.models.recorded_transforms import steps_of
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.prediction.certainty import Certainty, certainty_of
from monai_ext.tasks.segmentation.prediction.decoding import Reader, decode, interpolated, taps_between
from monai_ext.tasks.segmentation.prediction.label_maps import RestoreLabelMapd
from monai_ext.tasks.segmentation.prediction.windows import Room, logit_versions, windows_over
from monai_ext.utils import settings
from monai_ext.utils.allocation import is_out_of_memory
from monai_ext.utils.devices import tuning_cudnn
from monai_ext.utils.memory import reusing_memory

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


def _traced_like(logits: torch.Tensor, image: torch.Tensor) -> torch.Tensor:
    """With the image's metadata, without which `Invertd` passes them over."""
    return MetaTensor(logits).copy_meta_from(image) if isinstance(image, MetaTensor) else logits


def _with_certainty(pred: torch.Tensor, certainties: Sequence[torch.Tensor]) -> MetaTensor:
    """A batch whose `meta` has that of each scan."""
    if not isinstance(pred, MetaTensor):
        pred = MetaTensor(pred, torch.eye(4).expand(len(pred), 4, 4))
    pred.meta = {**pred.meta, "certainty": torch.stack(tuple(certainties))}
    return pred


def _tiles(members: Sequence[Windows], axis: int, budget: float) -> list[int]:
    """As few columns as let the sums fit the budget. None is made narrower than a window."""
    whole = sum(
        4 * (one.channels + 1) * math.prod(one.shape) * min(1, one.size[axis] / one.shape[axis]) for one in members
    )
    tiles = [1, 1, 1]
    room = np.divide(members[0].shape, members[0].size)
    room[axis] = 0
    while whole / math.prod(tiles) > budget and (room / np.add(tiles, 1)).max() >= 1:
        tiles[int((room / np.add(tiles, 1)).argmax())] += 1
    return tiles


def _mean_of(members: Sequence[Windows], axis: int, plan: Plan, certainty: Certainty) -> Any:
    """Opens columns of the mean of the members' probabilities or logits, on the first one's grid."""
    count = certainty.add if plan.averages_logits else certainty.add_probabilities

    def open_member(windows: Windows, box: Sequence[range], thickness: int) -> Reader:
        taps = taps_between(windows.shape, members[0].shape)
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
        readers = [open_member(windows, box, thickness) for windows in members]

        def read(first: int, end: int) -> torch.Tensor:
            total = readers[0](first, end)
            labels = [count(total)]
            for reader in readers[1:]:
                values = reader(first, end)
                labels.append(count(values))
                total += values
            certainty.compare(labels)
            return total.div_(len(members)) if readers[1:] else total

        return read

    return open_column


def needs_logits(postprocessing: Any) -> bool:
    """Whether a transform would see the prediction before `RestoreLabelMapd` does, or there is no such step."""
    if isinstance(next(iter(steps_of(postprocessing)), None), RestoreLabelMapd):
        return False
    logger.info("The postprocessing does not begin with RestoreLabelMapd, so it gets all logits, which takes memory.")
    return True


def predict_whole(members: Sequence[Windows], plan: Plan, certainty: Certainty) -> torch.Tensor:
    """(1, outputs, X, Y, Z) on the first member's grid: the logits of the members' mean."""
    box = list(map(range, members[0].shape))
    length = members[0].shape[0]
    mean = _mean_of(members, 0, plan, certainty)(box, length)(0, length).movedim(-1, 0)[None]
    if plan.averages_logits:
        return mean
    return mean.logit_(1e-7) if plan.regions else mean.clamp_(min=1e-30).log_()


def predict_labels(
    members: Sequence[Windows], plan: Plan, target: tuple[list[int], int] | None, budget: float, certainty: Certainty
) -> torch.Tensor:
    """(1, channels, X, Y, Z) of label values, on the host, on the `target` grid or else on the first member's."""
    first = members[0]
    sides, thick = target or (first.shape, -1)
    axis = int(np.divide(first.shape, first.size).argmax())
    taps = taps_between(first.shape, sides, thick)
    columns = _mean_of(members, axis, plan, certainty)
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
    Its `meta` has the `certainty`: for each output the confidence, and the agreement of an ensemble's members.
    A batch has as many windows as fit. If memory runs out all the same, it tries fewer, then sums in main memory.

    Args:
        plan: the model's.
        inferer: a `SlidingWindowInferer`, of which the size, overlap, batch and weights are taken. Any other, or one
            with a padding of its own, is run as it is, and gives whole logits.
        memory: GB for the windows' sums; by default 1.25, or 30% of a GPU's free memory. With less, more windows are
            run twice.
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

    def _attempt(self, members: Sequence[Windows], image: torch.Tensor, room: Room) -> MetaTensor:
        progress = Progress(sum(windows.count for windows in members), "window")
        certainty = Certainty(len(self.plan.outputs), bool(self.plan.regions))
        with contextlib.closing(progress), reusing_memory(), tuning_cudnn():
            for windows in members:
                windows.on_progress = progress.add
            if self.gives_logits:
                pred = _traced_like(predict_whole(members, self.plan, certainty), image)
            else:
                pred = predict_labels(members, self.plan, target_of(image), room.sums_bytes, certainty)
        return _with_certainty(pred, [certainty.result()])

    @torch.no_grad()
    def _predict(self, images: Sequence[torch.Tensor], members: Sequence[tuple[Plan, Any, Any]]) -> MetaTensor:
        """The result for one scan, from its image for each member's plan, network and windows."""
        room = Room.on(images[0].device, self.memory)
        while True:
            windows = [windows_over(image, *member, room) for image, member in zip(images, members, strict=True)]
            try:
                return self._attempt(windows, images[0], room)
            except (RuntimeError, MemoryError) as error:
                smaller = room.smaller(max(own.batch for own in windows))
                if smaller is None or not is_out_of_memory(error):
                    raise
            room = smaller
            logger.info("Out of memory. Trying %d window(s) at once, with sums on %s.", room.most_windows, room.device)
            gc.collect()  # a traceback holds the tensors of its frames, in cycles
            torch.cuda.empty_cache()

    def __call__(self, inputs: torch.Tensor, network: Callable[..., Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        def with_arguments(batch: torch.Tensor) -> Any:
            return network(batch, *args, **kwargs)

        forward = with_arguments if args or kwargs else network
        # MONAI's inferer would place the windows otherwise than nnU-Net.
        if self.gives_logits and not (self.plan.arithmetic == "nnunet" and _is_plain(self.inferer)):
            versions = logit_versions(self.plan, forward)
            count = 2 ** len(self.plan.flip_axes)
            pred = self.inferer(inputs, lambda batch: sum(logits.float() for logits in versions(batch)) / count)
            return _with_certainty(pred, [certainty_of(own, bool(self.plan.regions)) for own in plain_tensor(pred)])
        images = [inputs] if len(inputs) == 1 else inputs.split(1)
        results = [self._predict([image], [(self.plan, forward, self.inferer)]) for image in images]
        if len(results) == 1:
            return results[0]
        batch = torch.cat([result.as_tensor() for result in results])
        certainties = [result.meta["certainty"][0] for result in results]
        return _with_certainty(_traced_like(batch, inputs) if self.gives_logits else batch, certainties)

    def predict_together(self, members: Sequence[Any], images: Sequence[torch.Tensor]) -> torch.Tensor:
        """The result of an ensemble's mean probabilities, from a scan as each of its `members` has prepared it."""
        return self._predict(images, [(one.inferer.plan, one.network, one.inferer.inferer) for one in members])
