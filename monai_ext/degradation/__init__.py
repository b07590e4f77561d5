"""Image degradation as functions of batched float32 tensors, without MONAI.

Parameters are drawn first, as JSON data, and then applied. `RealESRGANRecipe` draws them for `real_esrgan`.
The tables `IMAGE_EFFECTS`, `MRI_EFFECTS` and `CT_EFFECTS` do so, by effect, for `image_effects`, `mri` and `ct`.
For types, value ranges, metadata and the fastest way through a batch, use `monai_ext.transforms`.
"""

from monai_ext.degradation.compression import jpeg
from monai_ext.degradation.effects import CT_EFFECTS, IMAGE_EFFECTS, MRI_EFFECTS
from monai_ext.degradation.filtering import filter2d, unsharp_mask
from monai_ext.degradation.images import image_effects, real_esrgan
from monai_ext.degradation.kernels import make_kernels
from monai_ext.degradation.noise import gaussian_noise, poisson_noise
from monai_ext.degradation.recipes import RealESRGANRecipe
from monai_ext.degradation.resampling import resize
from monai_ext.degradation.scans import ct, mri

__all__ = [
    "CT_EFFECTS",
    "IMAGE_EFFECTS",
    "MRI_EFFECTS",
    "RealESRGANRecipe",
    "ct",
    "filter2d",
    "gaussian_noise",
    "image_effects",
    "jpeg",
    "make_kernels",
    "mri",
    "poisson_noise",
    "real_esrgan",
    "resize",
    "unsharp_mask",
]
