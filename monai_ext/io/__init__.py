"""Reading and writing image files, and their geometry."""

from monai_ext.io.volumes import read_volume, write_volume

__all__ = ["read_volume", "write_volume"]
