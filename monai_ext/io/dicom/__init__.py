"""DICOM series as a volume format, through pydicom. `seg` and `rtstruct` read and write labels on them.

A series is addressed by a folder that holds no other, or by any of its files. No message holds a patient's name or id.
"""

from monai_ext.io.dicom.derived import own_ending, write_volume
from monai_ext.io.dicom.folders import claims, list_volumes, volume_files
from monai_ext.io.dicom.headers import SUFFIXES, library
from monai_ext.io.dicom.series import read_grid, read_volume

NAME = "DICOM"

__all__ = [
    "NAME",
    "SUFFIXES",
    "claims",
    "library",
    "list_volumes",
    "own_ending",
    "read_grid",
    "read_volume",
    "volume_files",
    "write_volume",
]
