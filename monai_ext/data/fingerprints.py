"""Names for the items of a data set, for messages, and a digest that tells two data sets apart."""

from __future__ import annotations

import hashlib
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from monai.data import Dataset
from torch.utils.data import ConcatDataset, Subset, SubsetRandomSampler, TensorDataset

_SAMPLED_VALUES = 4096
_IMAGE = "image:"


def _record(dataset: Any, index: int) -> Any:
    """The item as it is listed, before any file is read."""
    if isinstance(dataset, Subset):
        return _record(dataset.dataset, dataset.indices[index])
    if isinstance(dataset, Dataset):
        return _record(dataset.data, index)
    if hasattr(dataset, "record"):
        return dataset.record(index)
    return dataset[index] if isinstance(dataset, list | tuple) else None


def blocks_of(dataset: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """What a source that reads its items in blocks says of them with `blocks()`; see `StreamOrder`."""
    if isinstance(dataset, Subset):
        inner = blocks_of(dataset.dataset)
        return inner and (inner[0][np.asarray(dataset.indices)], inner[1])
    if isinstance(dataset, Dataset):
        return blocks_of(dataset.data) if type(dataset) is Dataset else None  # the others have caches of their own
    return dataset.blocks() if callable(getattr(dataset, "blocks", None)) else None


def describe_case(dataset: Any, index: int) -> str:
    """Name item `index` without loading it: its `name` if it has one, and its files.

    A source that loads in `__getitem__` takes part by offering `record(index)`, a dictionary of names and paths.
    """
    record = _record(dataset, index) if isinstance(index, numbers.Integral) else None
    if not isinstance(record, Mapping):
        record = {"image": record}
    name = str(record["name"]) if isinstance(record.get("name"), str) else f"item {index}"
    listed = [v for key, value in record.items() if key != "name" for v in (value if type(value) is list else [value])]
    paths = [str(v) for v in listed if isinstance(v, os.PathLike) or (isinstance(v, str) and "." in v)]
    return f"{name} ({', '.join(paths)})" if paths else name


def _contents(node: Any) -> Iterator[str]:
    if hasattr(node, "fingerprint"):
        yield node.fingerprint()
    elif isinstance(node, Subset):
        yield repr(np.asarray(node.indices).tolist()) + fingerprint(node.dataset)
    elif isinstance(node, Dataset):
        yield from _contents(node.data)
    elif isinstance(node, ConcatDataset | TensorDataset):
        yield from _contents(node.datasets if isinstance(node, ConcatDataset) else node.tensors)
    elif isinstance(node, Mapping):
        yield from _contents([node[key] for key in sorted(node, key=str)])
    elif isinstance(node, list | tuple):
        for item in node:
            yield from _contents(item)
    elif isinstance(node, np.ndarray | torch.Tensor):
        flat = node.reshape(-1)
        sample = repr((tuple(node.shape), flat[:: len(flat) // _SAMPLED_VALUES + 1].tolist()))
        yield _IMAGE * (len(flat) > 16) + hashlib.blake2b(sample.encode(), digest_size=8).hexdigest()
    elif isinstance(node, str | os.PathLike | int | float):
        yield str(node)
    elif isinstance(node, Sized):
        yield f"{len(node)} items"
        held = getattr(node, "__dict__", {}).values() if isinstance(node, torch.utils.data.Dataset) else ()
        yield from _contents([item for item in held if isinstance(item, list | tuple | np.ndarray | torch.Tensor)])


def listed_images(dataset: Any) -> set[str]:
    """The file paths that a data set lists, and digests of the images that it holds."""
    return {text for text in _contents(dataset) if os.sep in text or text.startswith(_IMAGE)}


def listed_indices(samplers: Iterable[Any]) -> list[str]:
    """Those that the samplers were given to choose from."""
    listed: list[str] = []
    for sampler in samplers:
        indices = sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler
        if isinstance(indices, list | tuple | range | np.ndarray | torch.Tensor):
            listed += sorted(map(str, indices))
    return listed


def fingerprint(dataset: Any) -> str:
    """A short digest of what a data set lists, without reading its files.

    The folder that all paths share is left out, so that a moved data set stays the same. Arrays are sampled.
    A data set of an unknown kind counts by its length and the lists and arrays that it holds, or by `fingerprint()`.
    """
    contents = list(_contents(dataset))
    paths = [text for text in contents if os.sep in text]
    root = os.path.dirname(os.path.commonprefix(paths))  # noqa: RUF071 (commonpath refuses a mix with relative paths)
    root = root if len(dataset) > 1 else os.path.dirname(root)
    listing = "\0".join(text.removeprefix(root).lstrip(os.sep) for text in contents)
    digest = hashlib.blake2b(listing.encode(errors="replace"), digest_size=6)
    return f"{len(dataset)} items, digest {digest.hexdigest()}"


def inner_fingerprint(dataset: Any, samplers: Iterable[Any]) -> str:
    """Of what chooses among the cases beside the list of a data set: those that it wraps, and its samplers' indices."""
    found = [dataset]
    for node in found:
        held = () if hasattr(node, "fingerprint") else getattr(node, "__dict__", {}).values()
        inner = [item for item in held if isinstance(item, torch.utils.data.Dataset) and isinstance(item, Sized)]
        found += [item for item in inner if not any(item is known for known in found)]
    parts = [fingerprint(node) for node in found[1:]] + listed_indices(samplers)
    return hashlib.blake2b(repr(parts).encode(), digest_size=6).hexdigest()
