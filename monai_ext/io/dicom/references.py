"""Whether a SEG or an RTSTRUCT was drawn on an image, by the UIDs that it refers to."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from monai_ext.errors import DataError
from monai_ext.io.dicom.folders import header_of
from monai_ext.io.geometry import Grid

OF_OTHER_SERIES = "was drawn on another series of the same frame of reference as its image."


def check_references(path: Path, frame_of_reference: str, uids: Collection[str], grid: Grid) -> list[str]:
    """Refuse labels whose coordinates mean nothing on the image, and note those of another or an unknown series.

    Args:
        path: the SEG or RTSTRUCT.
        frame_of_reference: the UID of that in which its coordinates are given; empty if it names none.
        uids: of the series and images that it refers to. One that is the image's settles it, since anonymizers often
            give each file a new frame of reference.
        grid: the image's. One that is not of DICOM has nothing to compare.
    """
    if not isinstance(grid.header, list):
        return []
    files = [frame.file for frames in grid.header for frame in frames]
    image = files[0]
    named = set(uids) - {""}
    if named & {image.series, *(file.instance for file in files)}:
        return []
    patient = header_of(path).patient
    if (named or frame_of_reference) and patient and image.patient and patient != image.patient:
        raise DataError(
            f"{path} is of another patient and series than {image.path}. Give the labels that were drawn on that image."
        )
    if frame_of_reference and frame_of_reference == image.frame_of_reference:
        return [f"{path} {OF_OTHER_SERIES}"] if named else []
    if frame_of_reference and image.frame_of_reference:
        raise DataError(
            f"{path} was drawn on another series and frame of reference than {image.path}, so its coordinates do not "
            "hold there. Give the series that it was drawn on. If this is that series with new UIDs, give it as NIfTI: "
            "monai-ext convert SERIES OUT.nii.gz"
        )
    return [f"{path} refers neither to the series nor to the frame of reference of its image. It is placed as it is."]
