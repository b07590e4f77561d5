"""A drop-in MONAI trainer that scales from one config and resumes exactly.

Nothing heavy is imported here, so that the command line answers without loading torch.
"""

from monai_ext import aliases

__version__ = "0.2.0"

aliases.install()
__getattr__ = aliases.released_names(__name__)
