"""DICOM series as a volume format, through pydicom. `seg` and `rtstruct` read and write labels on them.

A series is addressed by a folder that holds no other, or by any of its files. No message holds a patient's name or id.
"""

from monai_ext.io.dicom.derived_series import own_ending as own_ending
from monai_ext.io.dicom.derived_series import write_volume as write_volume
from monai_ext.io.dicom.folders import claims as claims
from monai_ext.io.dicom.folders import list_volumes as list_volumes
from monai_ext.io.dicom.folders import volume_files as volume_files
from monai_ext.io.dicom.headers import SUFFIXES as SUFFIXES
from monai_ext.io.dicom.importing import library as library
from monai_ext.io.dicom.series import read_grid as read_grid
from monai_ext.io.dicom.series import read_volume as read_volume

NAME = "DICOM"
