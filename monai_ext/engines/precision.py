"""Mixed precision on any kind of device."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from monai_ext import settings

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "float16": torch.float16, "bfloat16": torch.bfloat16}


class Precision:
    """Resolves the `amp` argument.

    Args:
        amp: false; "fp16" or "bf16"; true for the device's usual type (bf16 on a CPU, else fp16) or the `dtype` in
            `amp_kwargs`; "auto" for true on CUDA and false elsewhere.
        device: where the network runs.
        amp_kwargs: more arguments for `torch.autocast`.
    """

    def __init__(self, amp: bool | str, device: torch.device, amp_kwargs: dict[str, Any] | None) -> None:
        amp = settings.choice("amp", settings.literal(amp) or False, (False, True, "auto", *_DTYPES))
        self.device_type = device.type
        self.enabled = device.type == "cuda" if amp == "auto" else bool(amp)
        self.kwargs = {"dtype": torch.bfloat16 if device.type == "cpu" else torch.float16, **(amp_kwargs or {})}
        if amp in _DTYPES:
            self.kwargs["dtype"] = _DTYPES[str(amp)]

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self.device_type, **self.kwargs) if self.enabled else contextlib.nullcontext()

    def make_scaler(self) -> torch.amp.GradScaler | None:
        """Only fp16 needs its gradients scaled."""
        needed = self.enabled and self.kwargs["dtype"] == torch.float16
        return torch.amp.GradScaler(self.device_type) if needed else None
