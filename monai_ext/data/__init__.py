"""Readers and the keyed loader. A source is any sequence of dictionaries."""

from monai_ext.data.loader import KeyedLoader
from monai_ext.data.nifti import read_volume, write_volume

__all__ = ["KeyedLoader", "read_volume", "write_volume"]
