"""Readers and the keyed loader. A source is any sequence of dictionaries."""

from monai_ext.data.class_folders import ClassFolders, open_identities
from monai_ext.data.identities import JoinedIdentities, from_signed, to_signed
from monai_ext.data.loader import KeyedLoader
from monai_ext.data.masks import MaskFolders
from monai_ext.data.nifti import read_volume, write_volume
from monai_ext.data.node_cache import share_cache
from monai_ext.data.pairs import VerificationPairs
from monai_ext.data.parquet import ParquetImages
from monai_ext.data.parquet_splits import split_indices
from monai_ext.data.recordio import RecordIOImages
from monai_ext.data.windows import FrameWindows, frame_window

__all__ = [
    "ClassFolders",
    "FrameWindows",
    "JoinedIdentities",
    "KeyedLoader",
    "MaskFolders",
    "ParquetImages",
    "RecordIOImages",
    "VerificationPairs",
    "frame_window",
    "from_signed",
    "open_identities",
    "read_volume",
    "share_cache",
    "split_indices",
    "to_signed",
    "write_volume",
]
