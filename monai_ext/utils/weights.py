"""Weights files: saved as flat state dicts, and loaded as they come, without running any code."""

from __future__ import annotations

import io
import logging
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from monai_ext.errors import DataError, abbreviate, require
from monai_ext.utils.files import PathLike, atomic_write, read_at
from monai_ext.utils.logs import announce, job_logger
from monai_ext.utils.state_dicts import Match, Part, State, bare, best_matches, entries_of, tensors_of

logger = logging.getLogger(__name__)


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
        reason = "torch.save did not write this archive" if "enforce fail" in str(error) else str(error).split(".")[0]
        raise DataError(f"{path} is damaged: {reason or 'it ends early'}.") from error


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


class _LeftOut:
    """Stands in for a class or function that a pickle names, and does nothing."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _LeftOutMapping:
    """The same for a kind of dictionary, since torch puts items into plain ones only."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def _stand_ins(path: PathLike) -> list[Any]:
    """For each name in a pickle that is beyond tensors and plain data, a harmless class to take its place."""
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except Exception:  # the old format, or damage, which `load_file` reports
        return []
    return [(_LeftOutMapping if name.lower().endswith("dict") else _LeftOut, name) for name in names]


def _is_safetensors(path: PathLike) -> bool:
    """Such a file starts with the length of a JSON header, whatever it is called."""
    head = read_at(path, 0, 9)
    return head[4:] == b"\0\0\0\0{"


def _read_safetensors(path: PathLike) -> State:
    reader = require("safetensors.torch", f"Reading {path}", "safetensors")
    try:
        return reader.load_file(path)
    except Exception as error:  # its own kind, which derives from nothing narrower
        raise DataError(f"{path} is damaged: {error}. Download or save it again.") from error


def read_content(path: PathLike) -> Any:
    """The tensors and plain data in a safetensors or `torch.save` file.

    Other objects, such as Lightning's hyperparameters, are passed over: nothing that they name is imported or called.
    """
    if Path(path).is_dir():
        raise DataError(f"{path} is a folder. Give the weights file, such as a run's models/model.pt.")
    if not Path(path).is_file():
        raise DataError(f"There are no weights at {path}. Train first, or give the path of a trained model.")
    if _is_safetensors(path):
        return _read_safetensors(path)
    with torch.serialization.safe_globals(_stand_ins(path)):
        return load_file(path)


def read_weights(path: PathLike) -> dict[str, State]:
    """The state dicts in what `read_content` reads, by their places in it."""
    content = read_content(path)
    if isinstance(content, _LeftOut):
        raise DataError(f"{path} holds more than tensors and plain data. Save the network's state_dict() instead.")
    if not (entries := entries_of(content)):
        kind = "no tensors" if isinstance(content, Mapping) else f"a {type(content).__name__}"
        raise DataError(f"{path} holds {kind}. Save the network's state_dict() instead.")
    return {place: {k: v for k, v in state.items() if not isinstance(v, _LeftOut)} for place, state in entries.items()}


def _misfit(saved: State, wanted: State, unfilled: list[str], unused: list[str]) -> str:
    """The first kind of difference between a file's part and the network."""
    for name in unfilled:
        if bare(name) in saved:
            theirs, ours = (tuple(getattr(value, "shape", ())) for value in (saved[bare(name)], wanted[name]))
            return f"{name} is {theirs} in the file and {ours} in the network"
    lacking = {"file": unfilled, "network": unused}
    return "; ".join(f"the {side} lacks {abbreviate(names, 3)}" for side, names in lacking.items() if names)


def _beside(state: State, prefix: str) -> list[str]:
    """The other prefixes of as many levels, under which `state` has tensors."""
    keys = [key for key, value in state.items() if torch.is_tensor(value) and not key.startswith(prefix)]
    return list(dict.fromkeys(".".join(key.split(".")[: prefix.count(".")]) for key in keys))


def _mention(path: PathLike, taken: Match, others: Sequence[Match], beside: list[str]) -> None:
    message = f"Loaded {len(taken.fitting)} tensors from {path}"
    if taken.part.key:
        message += f", under {taken.part.key}"
    if taken.submodule:
        message += f", into the network's {taken.submodule.rstrip('.')}"
    if keys := [match.part.key for match in others if match.part.key]:
        message += f". For its other weights, add --weights_key {' or '.join(keys)}"
    if beside:
        message += f". Not used: {abbreviate(beside)}"
    say = announce if taken.part.key or taken.submodule or keys else logger.info
    say("%s.", message)


def _refuse_partial_layers(network: nn.Module, path: PathLike, unused: Sequence[str]) -> None:
    """Stop if the `unused` tensors belong to layers that the network has, and that would now compute otherwise."""
    layers = {bare(name): module for name, module in network.named_modules() if not list(module.children())}
    lost = {}
    for name in unused:
        owner, _, tensor = name.rpartition(".")
        if owner in layers and not isinstance(layers[owner], nn.Identity) and tensor != "num_batches_tracked":
            lost[name] = type(layers[owner]).__name__
    if lost:
        raise DataError(
            f"The network's {' and '.join(sorted(set(lost.values())))} layers have no place for {len(lost)} tensor(s) "
            f"of {path}: {abbreviate(list(lost), 3)}. Give it the activation, normalization and bias that they were "
            "trained with, in network_args or network_def. MONAI's UNet has 'act': 'prelu' and 'norm': 'instance' "
            "by default."
        )


def load_weights(
    network: nn.Module,
    path: PathLike,
    strict: bool = True,
    key: str | None = None,
    *,
    adapt: Callable[[State], State] | None = None,
    whole_layers: bool = False,
) -> nn.Module:
    """Load a weights file or a checkpoint's weights into `network`, and return it.

    The file may be safetensors, a state dict, or a checkpoint that has one in some entry, as those of MONAI, Lightning
    and BasicSR do. The entry and the key prefix that fill most of the network are taken, and logged. Of BasicSR's two
    entries that is `params_ema`. `module.` and `_orig_mod.` prefixes are ignored on both sides.

    Args:
        network: changed in place.
        path: the file. No code in it is run.
        strict: require a perfect match. Otherwise, for fine-tuning, load what fits and log the rest; the file may
            then be of a part of the network, such as its backbone.
        key: the entry or the prefix to take, or both: `params`, `net_g_ema`, `state_dict.net_g_ema`.
        adapt: changes each state dict in the file before it is matched.
        whole_layers: without `strict`, still refuse to drop a tensor of a layer that the network has, such as the slope
            of a PReLU where it has a LeakyReLU.

    Raises:
        DataError: when the file is missing or damaged or holds NaN, or when nothing or several things in it fit.
    """
    entries = read_weights(path)
    if adapt is not None:
        entries = {place: adapt(state) for place, state in entries.items()}
    wanted = network.state_dict()
    nothing = Match(Part(max(entries, key=lambda name: len(entries[name])), ""), "", {}, 0)
    taken, *others = best_matches(path, entries, wanted, key, in_submodules=not strict) or [nothing]
    saved = tensors_of(entries, taken.part)
    fitting = taken.fitting
    unfilled = [name for name in wanted if name not in fitting]
    known = {bare(name) for name in [*wanted, *dict(network.named_buffers())]}  # TorchScript saves constants too
    unused = [name for name in saved if taken.submodule + name not in known]
    if not any(getattr(value, "ndim", 0) for value in fitting.values()) or (strict and (unfilled or unused)):
        raise DataError(
            f"The weights in {path} do not fit this network: {len(fitting)} of its {len(wanted)} tensors match by name "
            f"and shape ({_misfit(saved, wanted, unfilled, unused)}). Use the network that they were trained with."
        )
    if spoiled := [name for name, value in fitting.items() if torch.is_tensor(value) and value.isnan().any()]:
        raise DataError(
            f"The weights in {path} hold NaN, in {abbreviate(spoiled, 3)}, so their training has diverged. "
            "Give an earlier checkpoint."
        )
    if whole_layers:
        _refuse_partial_layers(network, path, [taken.submodule + name for name in unused])
    network.load_state_dict(fitting, strict=False)
    _mention(path, taken, others, _beside(entries[taken.part.entry], taken.part.prefix))
    if unfilled:
        job_logger.warning(
            "Loaded %d tensors from %s; these start afresh: %s.", len(fitting), path, abbreviate(unfilled)
        )
    if unused:
        job_logger.warning("The network has no place for these tensors of %s: %s.", path, abbreviate(unused))
    return network
