"""A segmentation model in stock MONAI."""
