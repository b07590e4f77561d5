"""What both engines do to a batch on its way through the network."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from monai.data import MetaTensor

from monai_ext.engines.parallel import to_channels_last
from monai_ext.seeding import Reseeder, derive_seed


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


def count_samples(batch: Any) -> int:
    """The length of the first tensor in `batch`; 1 if there is none."""
    return next((len(tensor) for tensor in _tensors(batch) if tensor.ndim), 1)


def _to_device(value: Any, device: torch.device, non_blocking: bool) -> Any:
    if isinstance(value, dict):
        return {key: _to_device(item, device, non_blocking) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_to_device(item, device, non_blocking) for item in value)
    if not isinstance(value, torch.Tensor) or (device.type == "mps" and value.dtype == torch.float64):
        return value
    return value.to(device, non_blocking=non_blocking)


class BatchTransforms:
    """Runs an engine's `batch_transform` argument on the device.

    A transform with a `batch` method is called as `batch(data, seeds=...)`, with one seed per sample, which makes its
    result independent of the number of processes. Any other is called with the batch, after being reseeded.
    Entries that a transform names in its `host_keys` stay on the host, where it can read them without a wait.
    """

    def __init__(self, transforms: Callable[[Any], Any] | Sequence[Any] | None) -> None:
        given = transforms if isinstance(transforms, Sequence) else [transforms]
        self.transforms = [transform for transform in given if transform is not None]
        self._reseed = Reseeder(self.transforms)
        self._host_keys = {key for transform in self.transforms for key in getattr(transform, "host_keys", ())}

    def _move(self, batch: Any, device: torch.device, non_blocking: bool) -> Any:
        if not isinstance(batch, dict):
            return _to_device(batch, device, non_blocking)
        moved = _to_device({key: batch[key] for key in batch if key not in self._host_keys}, device, non_blocking)
        return {**batch, **moved}

    def __call__(self, batch: Any, keys: Sequence[int], device: torch.device, non_blocking: bool) -> Any:
        """`keys` has one entry per data set item; an item may have become several samples, as with random crops."""
        if not self.transforms:
            return batch
        batch = self._move(batch, device, non_blocking)
        self._reseed(derive_seed(*keys, "batch"))
        for number, transform in enumerate(self.transforms):
            if hasattr(transform, "batch"):
                count = count_samples(batch)
                each = -(-count // len(keys))
                seeds = [derive_seed(keys[i // each], "batch", number, i % each) for i in range(count)]
                batch = transform.batch(batch, seeds=seeds)
            else:
                batch = transform(batch)
        return batch


def prepare(engine: Any, batchdata: Any) -> tuple[Any, Any, tuple[Any, ...], dict[str, Any]]:
    """Call the engine's `prepare_batch`: inputs, targets, and further arguments for the network."""
    if batchdata is None:
        raise ValueError("The loader gave None in place of a batch.")
    inputs, targets, *extra = engine.prepare_batch(
        batchdata, engine.state.device, engine.non_blocking, **engine.to_kwargs
    )
    args, kwargs = extra or ((), {})
    return to_channels_last(inputs) if engine.channels_last else inputs, targets, args, kwargs


def infer(engine: Any, inputs: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the engine's inferer. A compiled network gets a plain tensor, and its output the input's metadata."""
    if not (engine.compile and isinstance(inputs, MetaTensor)):
        return engine.inferer(inputs, engine.network, *args, **kwargs)
    prediction = engine.inferer(inputs.as_tensor(), engine.network, *args, **kwargs)
    return MetaTensor(prediction).copy_meta_from(inputs) if isinstance(prediction, torch.Tensor) else prediction


def widen(prediction: Any) -> Any:
    """Turn bf16 into float32, since NumPy, and so much of MONAI's postprocessing, has no such type."""
    return prediction.float() if getattr(prediction, "dtype", None) == torch.bfloat16 else prediction
