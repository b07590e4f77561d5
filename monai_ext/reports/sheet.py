"""A grid of labeled images."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from monai_ext.reports.charts import saved_figure
from monai_ext.reports.figures import as_image
from monai_ext.utils.files import PathLike, atomic_write

_CELL_INCHES = 1.5


def save_sheet(
    path: PathLike,
    rows: Mapping[str, Sequence[np.ndarray]],
    columns: Sequence[str],
    window: tuple[float, float],
    aspect: float = 1.0,
) -> None:
    """Write a PNG with one row of images (channels, rows, columns) for each entry of `rows`.

    Args:
        path: the file.
        rows: by title.
        columns: their titles.
        window: the values shown as black and as white, in all images alike.
        aspect: a pixel's height over its width.
    """
    shape = next(iter(rows.values()))[0].shape
    height = _CELL_INCHES * float(np.clip(shape[1] * aspect / shape[2], 0.6, 1.6))
    inches = _CELL_INCHES * len(columns) + 0.3, height * len(rows) + 0.3
    black, white = window
    with atomic_write(path) as file, saved_figure(file, "png", inches, "compressed") as figure:
        grid = figure.subplots(len(rows), len(columns), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
        for cells, (title, images) in zip(grid, rows.items(), strict=True):
            cells[0].set_ylabel(title)
            for cell, image in zip(cells, images, strict=True):
                cell.imshow(as_image((image - black) / (white - black or 1)), aspect=aspect)
        for cell, title in zip(grid[0], columns, strict=True):
            cell.set_title(title)
