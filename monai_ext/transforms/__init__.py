"""MapTransforms."""

from monai_ext.transforms.labels import AddLabelNamesd, CopyFilenamesd, SplitPredsLabeld

__all__ = ["AddLabelNamesd", "CopyFilenamesd", "SplitPredsLabeld"]
