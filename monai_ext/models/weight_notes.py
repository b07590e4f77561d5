"""A JSON file beside a model's weights, with an entry for each set of weights that holds only for that very set."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from monai_ext.errors import DataError
from monai_ext.utils.files import read_json, write_json

Note = TypeVar("Note")


def weights_digest(*networks: nn.Module) -> str:
    """Of the values alone, so that neither the file's name and format nor the device counts."""
    digest = hashlib.sha256()
    for network in networks:
        for tensor in network.state_dict().values():
            if isinstance(tensor, torch.Tensor):
                digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def read_notes(path: Path, parse: Callable[[dict[str, Any]], Note]) -> dict[str, tuple[str, Note]]:
    """By the name of a weights file, its digest and what `parse` makes of its entry. Empty without a file."""
    content = read_json(path) if path.is_file() else {}
    try:
        return {name: (entry.pop("weights_digest"), parse(entry)) for name, entry in content.items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise DataError(f"{path} is not as it was written ({error}). Restore it, or remove it.") from error


def store_note(path: Path, names: Sequence[str], digest: str, note: dict[str, Any] | None) -> None:
    """Enter the `note` for the weights with this `digest`, which have these file `names`. None removes it."""
    entries = read_notes(path, dict)
    for name in {*names, *(name for name, (other, _) in entries.items() if other == digest)}:
        if note is None:
            entries.pop(name, None)
        else:
            entries[name] = digest, note
    content = {name: {**own, "weights_digest": key} for name, (key, own) in sorted(entries.items())}
    if content or path.exists():
        write_json(path, content)
