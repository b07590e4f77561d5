"""What the checks share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from monai_ext.diagnostics.board import Board
from monai_ext.utils.devices import CPU, DeviceSpec


class PlannedStep(NamedTuple):
    """A step of a data set's own plan: that in a few words, the time, and the size of each tensor of a batch."""

    summary: str
    seconds: float
    batch_bytes: list[int]


@dataclass
class Site:
    """The job that is examined.

    Attributes:
        output_dir: as the user gave it; it need not exist.
        wanted: the `device` setting.
        timeout: the seconds that each check may take.
        make_step: plans the user's data set and makes a step; None if there is no data set.
        step: its result, once its check has passed.
        device: this rank's, once its check has passed.
        scratch: a folder of ours on the file system of `output_dir`, once its check has passed.
    """

    board: Board
    output_dir: Path
    wanted: DeviceSpec
    timeout: float
    make_step: Callable[[], PlannedStep] | None = None
    step: PlannedStep | None = None
    device: torch.device = CPU
    scratch: Path = Path()
