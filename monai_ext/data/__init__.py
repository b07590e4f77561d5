"""How samples reach a rank."""

from monai_ext.data.loader import KeyedLoader
from monai_ext.data.node_cache import share_cache

__all__ = ["KeyedLoader", "share_cache"]
