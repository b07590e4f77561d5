"""Networks that MONAI lacks."""

from monai_ext.networks.detector import PatchDetector, PyramidDetector
from monai_ext.networks.discriminator import UNetDiscriminator
from monai_ext.networks.embedder import CosineEmbedder, MapProjection
from monai_ext.networks.esrgan import RRDBNet, SRVGGNetCompact
from monai_ext.networks.flow import estimate_flow, warp
from monai_ext.networks.fusion import FrameFusion
from monai_ext.networks.nnunet import NnUNet
from monai_ext.networks.pretrained import PretrainedEncoder
from monai_ext.networks.unet import ResidualUNet
from monai_ext.networks.upscaler import AfterInterpolation, ResidualUpscaler

__all__ = [
    "AfterInterpolation",
    "CosineEmbedder",
    "FrameFusion",
    "MapProjection",
    "NnUNet",
    "PatchDetector",
    "PretrainedEncoder",
    "PyramidDetector",
    "RRDBNet",
    "ResidualUNet",
    "ResidualUpscaler",
    "SRVGGNetCompact",
    "UNetDiscriminator",
    "estimate_flow",
    "warp",
]
