"""The colors of labels and of errors in a report. Warm hues are kept for errors."""

from __future__ import annotations

import numpy as np

ERRORS = {"missed": (255, 215, 0), "false": (255, 35, 35), "other label": (255, 0, 200)}
ERROR_COLORS = np.array([(0, 0, 0), *ERRORS.values()], np.uint8)
# As far from each other, in CIEDE2000, as cool colors can be.
_LABEL_COLORS = (
    (30, 225, 60),
    (30, 120, 255),
    (150, 240, 255),
    (210, 195, 240),
    (0, 150, 165),
    (210, 255, 210),
    (90, 45, 255),
    (0, 150, 0),
    (0, 195, 165),
    (105, 90, 135),
    (150, 165, 120),
    (60, 105, 75),
)
NAMED_COLORS = 16  # in a legend


def label_color(number: int) -> tuple[int, int, int]:
    """Of the label with this number from 1."""
    return _LABEL_COLORS[(number - 1) % len(_LABEL_COLORS)]
