"""Inferers that MONAI lacks."""

from monai_ext.inferers.channels import AnyChannelsInferer
from monai_ext.inferers.tiled import TiledInferer

__all__ = ["AnyChannelsInferer", "TiledInferer"]
