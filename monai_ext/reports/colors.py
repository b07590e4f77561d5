"""The colors of labels and of errors in a report. Warm hues are kept for errors."""

from __future__ import annotations

import colorsys

import numpy as np

ERRORS = {"missed": (255, 215, 0), "false": (255, 35, 35), "other label": (255, 0, 200)}
ERROR_COLORS = np.array([(0, 0, 0), *ERRORS.values()], np.uint8)
NAMED_COLORS = 16  # in a legend
_COOL_HUES = (125 / 360, 235 / 360)  # from green to blue
_SHADES = ((0.9, 1.0), (0.4, 1.0), (1.0, 0.7))  # saturation and value


def label_color(number: int) -> tuple[int, int, int]:
    """Of the label with this number from 1. Neighboring ones differ in hue and in shade."""
    first, last = _COOL_HUES
    hue = first + (last - first) * (0.382 * (number - 1) % 1)
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(hue, *_SHADES[(number - 1) % 3]))
    return red, green, blue
