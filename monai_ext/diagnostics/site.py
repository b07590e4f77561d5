"""What the checks share."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import torch

from monai_ext.diagnostics.board import Board
from monai_ext.utils.devices import CPU, DeviceSpec


@dataclass
class Site:
    """The job that is examined.

    Attributes:
        output_dir: as the user gave it; it need not exist.
        wanted: the `device` setting.
        timeout: the seconds that each check may take.
        device: this rank's, once its check has passed.
        scratch: a folder of ours on the file system of `output_dir`, once its check has passed.
    """

    board: Board
    output_dir: Path
    wanted: DeviceSpec
    timeout: float
    device: torch.device = CPU
    scratch: Path = Path()
