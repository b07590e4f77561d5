"""Image degradation as functions of batched float32 tensors, without MONAI.

Parameters are drawn first, as JSON data (`RealESRGANRecipe`, the tables of effects), and then applied. For types,
value ranges, metadata and the fastest way through a batch, use the transforms in `monai_ext.transforms`.
"""

from monai_ext.degradation.compression import jpeg
from monai_ext.degradation.effects import CT_EFFECTS, MRI_EFFECTS, PICTURE_EFFECTS
from monai_ext.degradation.filtering import filter2d, unsharp_mask
from monai_ext.degradation.kernels import make_kernels
from monai_ext.degradation.noise import gaussian_noise, poisson_noise
from monai_ext.degradation.pictures import picture_effects, real_esrgan
from monai_ext.degradation.recipes import RealESRGANRecipe
from monai_ext.degradation.resampling import resize
from monai_ext.degradation.scans import ct, mri

__all__ = [
    "CT_EFFECTS",
    "MRI_EFFECTS",
    "PICTURE_EFFECTS",
    "RealESRGANRecipe",
    "ct",
    "filter2d",
    "gaussian_noise",
    "jpeg",
    "make_kernels",
    "mri",
    "picture_effects",
    "poisson_noise",
    "real_esrgan",
    "resize",
    "unsharp_mask",
]
