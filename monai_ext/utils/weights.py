"""Weights files: flat state dicts without wrapper prefixes, loaded without running any code."""

from __future__ import annotations

import io
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from monai_ext.errors import DataError, abbreviate
from monai_ext.utils.files import PathLike, atomic_write
from monai_ext.utils.logs import job_logger

_WRAPPERS = ("module.", "_orig_mod.")
_NESTED_UNDER = ("network", "model", "state_dict", "net")


def unwrap(network: nn.Module) -> nn.Module:
    """The network inside any DataParallel, DistributedDataParallel and `torch.compile` wrappers."""
    while True:
        if "_orig_mod" in network._modules:
            network = network.get_submodule("_orig_mod")
        elif isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel):
            network = network.module
        else:
            return network


def save_file(content: Any, path: PathLike, keep_as: PathLike | None = None) -> None:
    """`torch.save`, atomically."""
    buffer = io.BytesIO()  # writing directly, torch would turn a full disk into an unreadable RuntimeError
    torch.save(content, buffer)
    with atomic_write(path, keep_as=keep_as) as file:
        file.write(buffer.getbuffer())


def load_file(path: PathLike) -> Any:
    """`torch.load` onto the CPU with `weights_only=True`, after checking the checksums that torch ignores."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if archive.testzip() is not None:
                    raise zipfile.BadZipFile("a checksum does not match")
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise DataError(f"{path} is damaged, or holds more than tensors and plain data (use a state dict).") from error
    except (OSError, MemoryError) as error:
        raise DataError(f"{path} cannot be read: {getattr(error, 'strerror', None) or 'it is damaged'}.") from error
    except Exception as error:  # damaged bytes make zipfile and torch raise nearly anything
        raise DataError(f"{path} is damaged: {str(error).split('.')[0] or 'it ends early'}.") from error


def save_weights(network: nn.Module, path: PathLike) -> None:
    """Write the bare `network`'s weights to `path` atomically, on the CPU and in the usual memory layout."""
    state = unwrap(network).state_dict()
    save_file(
        {
            key.replace("_orig_mod.", ""): value.cpu().contiguous() if isinstance(value, torch.Tensor) else value
            for key, value in state.items()
        },
        path,
    )


def _bare(key: str) -> str:
    while key.startswith(_WRAPPERS):
        key = key.split(".", 1)[1]
    return key.replace("_orig_mod.", "")


def load_weights(network: nn.Module, path: PathLike, strict: bool = True) -> nn.Module:
    """Load a weights file or a checkpoint's weights into `network`, and return it.

    `module.` and `_orig_mod.` prefixes are ignored on both sides.

    Args:
        network: changed in place.
        path: a state dict, alone or under the key `network`, `model`, `state_dict` or `net`.
        strict: require a perfect match. Otherwise, for fine-tuning, load what fits and log the rest.

    Raises:
        DataError: when the file is missing or damaged, or when nothing in it fits.
    """
    if not Path(path).is_file():
        raise DataError(f"There are no weights at {path}. Train first, or give the path of a trained model.")
    content = load_file(path)
    if not isinstance(content, Mapping):
        raise DataError(f"{path} holds a {type(content).__name__}. Save the network's state_dict() instead.")
    content = next((content[key] for key in _NESTED_UNDER if isinstance(content.get(key), Mapping)), content)
    saved = {_bare(str(key)): value for key, value in content.items()}
    wanted = network.state_dict()
    fitting = {
        key: saved[_bare(key)]
        for key, value in wanted.items()
        if _bare(key) in saved and getattr(saved[_bare(key)], "shape", None) == getattr(value, "shape", None)
    }
    unfilled = [key for key in wanted if key not in fitting]
    known = [*wanted, *dict(network.named_buffers())]  # TorchScript saves constant buffers too
    unused = sorted(set(saved) - set(map(_bare, known)))
    if not any(getattr(value, "ndim", 0) for value in fitting.values()) or (strict and (unfilled or unused)):
        raise DataError(
            f"The weights in {path} do not fit this network: {len(fitting)} of its {len(wanted)} tensors match by name "
            f"and shape (not {abbreviate(unfilled or unused, 3)}). Use the network that they were trained with."
        )
    network.load_state_dict(fitting, strict=False)
    if unfilled:
        job_logger.warning(
            "Loaded %d tensors from %s; these start afresh: %s.", len(fitting), path, abbreviate(unfilled)
        )
    return network
