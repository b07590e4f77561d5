"""Telling the failures that cost only one input from those that must stop a run."""

from __future__ import annotations

from monai_ext.errors import DataError, find_ours
from monai_ext.utils.allocation import is_out_of_memory

NO_MEMORY = "There is not enough memory for it. Check its size and spacing, crop it, or use a larger machine."


def fault_of(error: BaseException) -> str | None:
    """What is wrong with the input that raised `error`. None if it is not to blame, as for a full disk or a bug."""
    if is_out_of_memory(error):
        return NO_MEMORY
    ours = find_ours(error)
    return str(ours) if isinstance(ours, DataError) else None
