"""The checks behind `monai-ext doctor`."""
