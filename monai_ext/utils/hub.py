"""Finding pretrained weights by a path or by a name on Hugging Face."""

from __future__ import annotations

import re
from pathlib import Path

from monai_ext.errors import DataError, require
from monai_ext.utils.files import PathLike

_FILE = "model.safetensors"
_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_WEIGHTS_ENDINGS = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")


def weights_file(name: PathLike) -> Path:
    """A file as it is; the weights in a model's folder; or those of `owner/model`, which are downloaded once."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path / _FILE
    if path.exists() or path.suffix.lower() in _WEIGHTS_ENDINGS or not _NAME.fullmatch(str(name)):
        return path
    hub = require("huggingface_hub", f"Downloading {name}", "pretrained")
    try:
        return Path(hub.hf_hub_download(str(name), _FILE))
    except Exception as error:  # the kinds come from its HTTP library, which changes between versions
        raise DataError(
            f"{name} is no file, and Hugging Face did not give it ({str(error).strip().splitlines()[0]}). Check the "
            "name. On a machine without the internet, download the weights elsewhere and give their file."
        ) from error
