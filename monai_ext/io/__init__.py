"""Reading and writing image files, and their geometry."""

from monai_ext.io.label_files import read_structures, write_labels, write_structures
from monai_ext.io.volumes import read_volume, write_volume

__all__ = ["read_structures", "read_volume", "write_labels", "write_structures", "write_volume"]
