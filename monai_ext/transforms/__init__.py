"""MapTransforms for labels and names, and for degradation."""

from monai_ext.aliases import released_names
from monai_ext.transforms.degradation import RandDegradationd
from monai_ext.transforms.diffbir import (
    BatchTransform,
    IdentityBatchTransform,
    RandRealESRGANKernelsd,
    RealESRGANBatchTransform,
)
from monai_ext.transforms.images import (
    RandClipEffectsd,
    RandClipRealESRGANd,
    RandImageBlurd,
    RandImageEffectsd,
    RandJPEGd,
    RandLowResolutiond,
    RandPixelNoised,
    RandPoissonNoised,
    RandRealESRGANd,
    RandRingingd,
    RandUnsharpMaskd,
)
from monai_ext.transforms.labels import AddLabelNamesd, CopyFilenamesd, SplitPredsLabeld
from monai_ext.transforms.scans import (
    RandCTBlurd,
    RandCTDegradationd,
    RandCTNoised,
    RandCTThickSlicesd,
    RandGhostingd,
    RandGibbsRingingd,
    RandMotiond,
    RandMRIBiasFieldd,
    RandMRIBlurd,
    RandMRIDegradationd,
    RandMRINoised,
    RandSpikesd,
    RandThickSlicesd,
)

__all__ = [
    "AddLabelNamesd",
    "BatchTransform",
    "CopyFilenamesd",
    "IdentityBatchTransform",
    "RandCTBlurd",
    "RandCTDegradationd",
    "RandCTNoised",
    "RandCTThickSlicesd",
    "RandClipEffectsd",
    "RandClipRealESRGANd",
    "RandDegradationd",
    "RandGhostingd",
    "RandGibbsRingingd",
    "RandImageBlurd",
    "RandImageEffectsd",
    "RandJPEGd",
    "RandLowResolutiond",
    "RandMRIBiasFieldd",
    "RandMRIBlurd",
    "RandMRIDegradationd",
    "RandMRINoised",
    "RandMotiond",
    "RandPixelNoised",
    "RandPoissonNoised",
    "RandRealESRGANKernelsd",
    "RandRealESRGANd",
    "RandRingingd",
    "RandSpikesd",
    "RandThickSlicesd",
    "RandUnsharpMaskd",
    "RealESRGANBatchTransform",
    "SplitPredsLabeld",
]
__getattr__ = released_names(__name__)
