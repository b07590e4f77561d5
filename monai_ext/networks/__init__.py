"""Networks that MONAI lacks."""

from monai_ext.networks.detector import PatchDetector
from monai_ext.networks.discriminator import UNetDiscriminator
from monai_ext.networks.embedder import CosineEmbedder
from monai_ext.networks.esrgan import RRDBNet, SRVGGNetCompact
from monai_ext.networks.flow import estimate_flow, warp
from monai_ext.networks.fusion import FrameFusion
from monai_ext.networks.unet import ResidualUNet
from monai_ext.networks.upscaler import AfterInterpolation, ResidualUpscaler

__all__ = [
    "AfterInterpolation",
    "CosineEmbedder",
    "FrameFusion",
    "PatchDetector",
    "RRDBNet",
    "ResidualUNet",
    "ResidualUpscaler",
    "SRVGGNetCompact",
    "UNetDiscriminator",
    "estimate_flow",
    "warp",
]
