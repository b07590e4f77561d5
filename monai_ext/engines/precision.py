"""Mixed precision on any kind of device."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch

from monai_ext.utils import settings
from monai_ext.utils.bfloat16 import cpu_bfloat16
from monai_ext.utils.logs import job_logger

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "float16": torch.float16, "bfloat16": torch.bfloat16}


@functools.cache
def _mention_no_effect(device_type: str) -> None:
    job_logger.warning("amp is true, which as in MONAI acts on CUDA only. For %s, set it to 'bf16'.", device_type)


class Precision:
    """Resolves the `amp` argument.

    Args:
        amp: false; "fp16" or "bf16", on any device; true or "auto", which as in MONAI act on CUDA only, with fp16 or
            the `dtype` in `amp_kwargs`.
        device: where the network runs.
        amp_kwargs: more arguments for `torch.autocast`.
    """

    def __init__(self, amp: bool | str, device: torch.device, amp_kwargs: dict[str, Any] | None) -> None:
        amp = settings.choice("amp", settings.literal(amp) or False, (False, True, "auto", *_DTYPES))
        self.device_type = device.type
        self.enabled = amp in _DTYPES or (bool(amp) and device.type == "cuda")
        self.kwargs = {"dtype": torch.float16, **(amp_kwargs or {})}
        if amp is True and not self.enabled:
            _mention_no_effect(device.type)
        if amp in _DTYPES:
            self.kwargs["dtype"] = _DTYPES[str(amp)]

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if not self.enabled:
            return contextlib.nullcontext()
        if self.device_type == "cpu" and self.kwargs["dtype"] == torch.bfloat16:
            return cpu_bfloat16(**self.kwargs)
        return torch.autocast(self.device_type, **self.kwargs)

    def make_scaler(self) -> torch.amp.GradScaler | None:
        """Only fp16 needs its gradients scaled."""
        needed = self.enabled and self.kwargs["dtype"] == torch.float16
        return torch.amp.GradScaler(self.device_type) if needed else None
