"""Readers and the keyed loader. A source is any sequence of dictionaries."""

from monai_ext.data.loader import KeyedLoader
from monai_ext.data.nifti import read_volume, write_volume
from monai_ext.data.windows import FrameWindows, frame_window

__all__ = ["FrameWindows", "KeyedLoader", "frame_window", "read_volume", "write_volume"]
