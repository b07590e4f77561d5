"""The bundles' learning rate schedule."""

from __future__ import annotations

import warnings

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR


def warmup_linear_decay(
    optimizer: Optimizer, max_epochs: int, epoch_length: int, warmup: float = 0.05, decay: float = 0.6
) -> LambdaLR:
    """Rise over the first `warmup` of all steps, hold, and fall towards zero over the last `decay`. Step it every step.

    The `optimizer` makes `max_epochs` times `epoch_length` steps.
    That length is not part of the scheduler's state, so a run that is resumed with a larger `max_epochs` follows
    the longer schedule. Stock schedulers would restore the old length and stay at zero.
    """
    steps = max_epochs * epoch_length

    def factor(step: int) -> float:
        return max(0.0, min((step + 1) / max(1.0, warmup * steps), 1.0, (steps - step) / (decay * steps)))

    # With accumulation, or a skipped update, the schedule rightly moves on before the optimizer has stepped.
    warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
    return LambdaLR(optimizer, factor)
