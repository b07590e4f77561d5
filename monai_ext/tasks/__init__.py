"""A package for each bundle."""

from monai_ext.aliases import released_names

__getattr__ = released_names(__name__)
