"""Reading and writing image files, and their geometry."""

from monai_ext.io.nifti import read_volume, write_volume

__all__ = ["read_volume", "write_volume"]
