"""A drop-in MONAI trainer that scales from one config and resumes exactly.

Nothing heavy is imported here, so that the command line answers without loading torch.
"""

__version__ = "0.3.0"
