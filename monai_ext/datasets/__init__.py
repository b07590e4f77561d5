"""What a folder holds. A reader is a sequence of dictionaries."""

from monai_ext.datasets.identity.class_folders import ClassFolders, open_identities
from monai_ext.datasets.identity.identities import JoinedIdentities, from_signed, to_signed
from monai_ext.datasets.identity.pairs import VerificationPairs
from monai_ext.datasets.identity.recordio import RecordIOImages
from monai_ext.datasets.masks import MaskFolders, MVTecImages
from monai_ext.datasets.parquet.split_files import split_indices
from monai_ext.datasets.parquet.tables import ParquetImages
from monai_ext.datasets.video.windows import FrameWindows, frame_window

__all__ = [
    "ClassFolders",
    "FrameWindows",
    "JoinedIdentities",
    "MVTecImages",
    "MaskFolders",
    "ParquetImages",
    "RecordIOImages",
    "VerificationPairs",
    "frame_window",
    "from_signed",
    "open_identities",
    "split_indices",
    "to_signed",
]
