"""The base of all degradation transforms: draw, then apply."""

from __future__ import annotations

import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.engines import default_prepare_batch
from monai.transforms import MapTransform
from monai.utils import ensure_tuple

from monai_ext.degradation import compiled
from monai_ext.degradation.batches import full_precision, on_some
from monai_ext.errors import DataError, SettingError
from monai_ext.transforms.draws import GloballyRandomizable
from monai_ext.utils import settings

Sample = Mapping[Hashable, Any]
Params = dict[str, Any] | None
Pair = tuple[torch.Tensor, torch.Tensor]  # the degraded images and their targets
RECORD_KEY = "degradation"
_TOO_MANY_CHANNELS = 16


class Source(NamedTuple):
    """What is known of a batch beside its float32 values: its key, its own type, and each sample's affine."""

    key: Hashable
    dtype: torch.dtype
    affines: Sequence[np.ndarray | None]


def as_tensor(image: Any) -> torch.Tensor:
    """A plain tensor from a tensor, a MetaTensor or an array with any strides and byte order."""
    if isinstance(image, torch.Tensor):
        return image.detach().as_subclass(torch.Tensor)
    return torch.from_numpy(np.require(image, image.dtype.newbyteorder("="), ["C", "W"]))


def refuse_channels_last(key: Hashable, shape: Sequence[int]) -> None:
    """Refuse a sample (channels, ...) that can only be an image with its colors last."""
    if len(shape) == 3 and shape[2] in (1, 3, 4) and shape[0] >= _TOO_MANY_CHANNELS:
        raise DataError(f"{key!r} has samples of the shape {tuple(shape)}. Put their channels first, before the rows.")


def _aligned(images: torch.Tensor) -> torch.Tensor:
    """BLAS rounds by alignment, and a sample must come out the same wherever it lies in a batch."""
    return images.clone() if images.is_cpu and images.data_ptr() % 64 else images


def offset_seeds(params: Any, offset: int) -> Any:
    """The same draw with other noise."""
    if not offset or not isinstance(params, dict):
        return params
    return {key: item + offset if key == "seed" else offset_seeds(item, offset) for key, item in params.items()}


def _is_degraded(data: Sample, key: Hashable) -> bool:
    """By the record of a sample, or of a batch's first."""
    record = ensure_tuple(data.get(RECORD_KEY, "[]"))[0]
    return any(str(key) in entry["keys"] for entry in json.loads(record))


def _wrap_as(result: torch.Tensor, original: Any) -> Any:
    """Give `result` the container, floating type and metadata of `original`; the affine follows a change of size."""
    dtype = as_tensor(original[:0]).dtype if isinstance(original, np.ndarray) else original.dtype
    result = (result.to(dtype) if dtype.is_floating_point else result).contiguous()
    if not isinstance(original, MetaTensor):
        return result.numpy() if isinstance(original, np.ndarray) else result
    wrapped = MetaTensor(result).copy_meta_from(original)
    if result.shape != original.shape:
        change = torch.eye(original.affine.shape[-1], dtype=torch.float64)
        for axis, (old, new) in enumerate(zip(original.shape[-2:], result.shape[-2:], strict=True)):
            change[axis, axis] = old / new
            change[axis, -1] = (old / new - 1) / 2
        wrapped.meta["affine"] = original.affine @ change
        wrapped.applied_operations = []  # inverting them at another size would silently give nonsense
    return wrapped


@dataclass(eq=False, repr=False)
class RandDegradationd(GloballyRandomizable, MapTransform):
    """Draws parameters for each sample, records them, and applies them to the chosen keys.

    `t(sample)` takes channel-first data and `t.batch(batch)` the same with a batch axis, on any device. Results are in
    the input's units and floating type; integers come back as float32. All keys get the same draw, and fresh noise.

    The draw is added to the sample's `degradation`: JSON text, which survives collation, of a list with one
    `{"transform", "keys", "params"}` for each transform so far. `t.apply(clean, t.recorded(degraded))` repeats it.

    Args:
        keys: the images to degrade.
        prob: the chance, from 0 to 1, that a sample is degraded at all.
        target_key: where to keep the clean image; one new key for each of `keys`.
        record: false leaves out `degradation`, which under `OneOf` only some samples of a batch would have.
        allow_missing_keys: do not raise for a missing key.
    """

    layout: ClassVar[tuple[str, ...]] = ("channels",)
    spatial_dims: ClassVar[tuple[int, ...]] = (2,)
    batch_on_cpu = False  # a CPU is twice as fast on one sample at a time, which stays in its cache

    keys: KeysCollection  # type: ignore[assignment]
    _: KW_ONLY
    prob: float = 1.0
    target_key: KeysCollection | None = None
    record: bool = True
    allow_missing_keys: bool = False

    def __post_init__(self) -> None:
        MapTransform.__init__(self, self.keys, self.allow_missing_keys)
        self.prob = settings.number("prob", self.prob, 0, 1)
        self.record = settings.flag("record", self.record)
        keys = ensure_tuple(self.keys)
        targets = () if self.target_key is None else ensure_tuple(self.target_key)
        if targets and (len(set(targets)) != len(keys) or set(targets) & set(keys)):
            raise SettingError(f"target_key needs one new key for each of {keys}, got {self.target_key!r}.")
        self.target_keys = dict(zip(keys, targets, strict=False))
        self._record_header = {"transform": type(self).__name__, "keys": list(map(str, keys))}
        self.unseed()
        compiled.load()  # here, or each loader worker would load the loops in every epoch

    def draw_params(self, rng: np.random.RandomState, shape: Sequence[int]) -> dict[str, Any]:
        """One sample's parameters, as JSON data, given its spatial sides."""
        raise NotImplementedError

    def degrade(self, images: torch.Tensor, params: Sequence[dict[str, Any]], source: Source) -> Pair:
        """The degraded batch and its target. `images` must not be changed; return it as the target if it is that."""
        raise NotImplementedError

    def __call__(self, data: Sample) -> dict[Hashable, Any]:
        return self.apply(data, self._draw(self.generator(), self._shape(data, batched=False)))

    def batch(self, data: Sample, seeds: Sequence[int] | None = None) -> dict[Hashable, Any]:
        """Degrade a collated batch as its samples would be in turn; or, given `seeds`, each by its own seed alone."""
        shape = self._shape(data, batched=True)
        count = next((len(data[key]) for key in self.key_iterator(data)), 0)
        params = []
        for number in range(count):
            if seeds is not None:
                self.R.seed(divmod(seeds[number], 2**32))
            params.append(self._draw(self.generator() if seeds is None else self.R, shape))
        return self.apply_batch(data, params)

    def apply(self, data: Sample, params: Params) -> dict[Hashable, Any]:
        """Degrade a sample with given parameters; None leaves it as it is."""
        return self._apply(data, [params], batched=False)

    def apply_batch(self, data: Sample, params: Sequence[Params]) -> dict[Hashable, Any]:
        """Degrade a batch with given parameters for each sample."""
        return self._apply(data, params, batched=True)

    def recorded(self, data: Sample) -> Any:
        """The latest parameters that this kind of transform left in a sample; for a batch, a list of them."""
        if not isinstance(data[RECORD_KEY], str):
            return [self.recorded({RECORD_KEY: text}) for text in data[RECORD_KEY]]
        entries = json.loads(data[RECORD_KEY])
        return [entry["params"] for entry in entries if self._record_header.items() <= entry.items()][-1]

    def prepare_batch(
        self, batchdata: Sample, device: Any = None, non_blocking: bool = False, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None] | torch.Tensor:
        """For stock engines: degrade on the device, then as MONAI's. For restoration, set `target_key="label"`."""
        moved = {key: batchdata[key].to(device, non_blocking=non_blocking) for key in self.key_iterator(batchdata)}
        degraded: Any = self.batch({**batchdata, **moved})
        return default_prepare_batch(degraded, device, non_blocking, **kwargs)

    def _draw(self, rng: np.random.RandomState, shape: Sequence[int]) -> Params:
        return self.draw_params(rng, shape) if shape and rng.random_sample() < self.prob else None

    def _shape(self, data: Sample, batched: bool) -> tuple[int, ...]:
        """Check the images' axes, and return the first one's spatial sides."""
        leading = ("batch", *self.layout) if batched else self.layout
        shapes = []
        for key in self.key_iterator(data):
            shape = tuple(getattr(data[key], "shape", ()))
            if len(shape) - len(leading) not in self.spatial_dims or 0 in shape:
                axes = " or ".join(map(str, self.spatial_dims))
                raise DataError(
                    f"{type(self).__name__} needs {key!r} as ({', '.join(leading)}, {axes} spatial axes), got "
                    f"{shape or type(data[key]).__name__}. Call t(sample) on loaded, channel-first data, and "
                    "t.batch(batch) on a batch."
                )
            refuse_channels_last(key, shape[len(leading) - 1 :])
            shapes.append(shape[len(leading) :])
        return shapes[0] if shapes else ()

    def _apply(self, data: Sample, params: Sequence[Params], batched: bool) -> dict[Hashable, Any]:
        result = dict(data)
        if not self._shape(data, batched):
            return result
        for key in self.key_iterator(data):
            if self.target_keys.get(key) in data and _is_degraded(data, key):
                raise DataError(
                    f"{type(self).__name__} would replace {self.target_keys[key]!r} with an image that is degraded "
                    "already. Give target_key only to the first degradation."
                )
            original = data[key]
            images = as_tensor(original) if batched else as_tensor(original)[None]
            if len(images) != len(params):
                raise DataError(f"{key!r} has {len(images)} samples, but there are parameters for {len(params)}.")
            affines: Any = [None] * len(images)
            if isinstance(original, MetaTensor):
                affines = original.affine.cpu().expand(len(images), -1, -1).numpy()
            own = [offset_seeds(entry, ensure_tuple(self.keys).index(key)) for entry in params]
            with full_precision(images.device):
                degraded, target = self._run(images, own, Source(key, images.dtype, affines))
            result[key] = _wrap_as(degraded if batched else degraded[0], original)
            if key in self.target_keys:
                result[self.target_keys[key]] = _wrap_as(target if batched else target[0], original)
        if not self.record:
            return result
        earlier = data.get(RECORD_KEY, ["[]"] * len(params) if batched else "[]")
        records = [
            json.dumps([*json.loads(text), {**self._record_header, "params": drawn}])
            for text, drawn in zip(earlier if batched else [earlier], params, strict=True)
        ]
        result[RECORD_KEY] = records if batched else records[0]
        return result

    def _run(self, images: torch.Tensor, params: Sequence[Params], source: Source) -> Pair:
        clean = images.to(torch.float32, memory_format=torch.contiguous_format).contiguous()
        count = 1 if images.device.type == "cpu" and not self.batch_on_cpu else len(images)
        parts = []
        for start in range(0, len(images), count):
            span = slice(start, start + count)
            own_source = source._replace(affines=source.affines[span])
            parts.append(self._run_chosen(_aligned(clean[span]), params[span], own_source))
        if len({part[0].shape for part in parts}) > 1:
            raise DataError("Samples with different scales make no batch. Use one scale, or resize_back=True.")
        degraded = parts[0][0] if len(parts) == 1 else torch.cat([part[0] for part in parts])
        if images.device.type != "meta" and degraded.data_ptr() == images.data_ptr():
            degraded = degraded.clone()
        if source.key not in self.target_keys or all(target is None for _, target in parts):
            return degraded, images if images.is_floating_point() else clean
        return degraded, torch.cat([c if t is None else t for c, (_, t) in zip(clean.split(count), parts, strict=True)])

    def _run_chosen(
        self, images: torch.Tensor, params: Sequence[Any], source: Source
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Degrade the samples that have parameters. The target is None if it is `images`."""
        targets = []

        def run(chosen: torch.Tensor, numbers: list[int]) -> torch.Tensor:
            affines = [source.affines[number] for number in numbers]
            degraded, target = self.degrade(chosen, [params[n] for n in numbers], source._replace(affines=affines))
            if target is not chosen:
                targets.append(on_some(images, params, lambda *_: target))
            return degraded

        return on_some(images, params, run), targets[0] if targets else None
