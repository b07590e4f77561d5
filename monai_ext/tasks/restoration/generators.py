"""Telling a network from the keys and shapes of its weights, and bicubic enlargement in place of one."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from monai_ext import networks
from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.models.plan import check_dictionary
from monai_ext.utils.files import PathLike
from monai_ext.utils.logs import job_logger
from monai_ext.utils.state_dicts import Part, ambiguous, preference, tensors_of
from monai_ext.utils.weights import read_weights
from monai_ext.workflow.degradation_setting import check_scale, interpolated

Shapes = Mapping[str, Sequence[int]]

BASICSR = ("RRDBNet", "SRVGGNetCompact")
BICUBIC = "bicubic"


class Bicubic(nn.Module):
    """The baseline of the scores, Pillow's bicubic enlargement by `scale`, as a network."""

    needs_no_weights = True
    reach = 2
    multiple = 1

    def __init__(self, scale: Sequence[int]) -> None:
        super().__init__()
        self.scale = list(scale)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(images.device.type, enabled=False):
            return torch.stack([interpolated(image, self.scale) for image in images])


class Generator(NamedTuple):
    """A network by its plan's fields. Its `scale` is None if any will do."""

    name: str
    arguments: dict[str, Any]
    channels: int
    scale: list[int] | None


def _count(shapes: Shapes, pattern: str, step: int = 1) -> int:
    return next(number for number in itertools.count() if pattern.format(number * step) not in shapes)


def _rrdb(shapes: Shapes) -> tuple[Generator, nn.Module]:
    features, folded, _, _ = shapes["conv_first.weight"]
    channels = shapes["conv_last.weight"][0]
    scale = {1: 4, 4: 2, 16: 1}[folded // channels]
    growth = shapes["body.0.rdb1.conv1.weight"][0]
    blocks = _count(shapes, "body.{}.rdb1.conv1.weight")
    arguments = {"num_in_ch": channels, "num_feat": features, "num_block": blocks, "num_grow_ch": growth}
    return Generator("RRDBNet", arguments, channels, [scale] * 2), networks.RRDBNet(scale=scale, **arguments)


def _srvgg(shapes: Shapes) -> tuple[Generator, nn.Module]:
    features, channels, _, _ = shapes["body.0.weight"]
    count = _count(shapes, "body.{}.weight", 2)
    scale = math.isqrt(shapes[f"body.{2 * count - 2}.weight"][0] // channels)
    arguments: dict[str, Any] = {"num_in_ch": channels, "num_feat": features, "num_conv": count - 2}
    kind = "prelu" if "body.1.weight" in shapes else None  # the other two leave no trace
    network = networks.SRVGGNetCompact(upscale=scale, act_type=kind or "relu", **arguments)
    return Generator("SRVGGNetCompact", {**arguments, "act_type": kind}, channels, [scale] * 2), network


def _upscaler(shapes: Shapes) -> tuple[Generator, nn.Module]:
    """In 2D only: nothing in the weights of a volume's model says whether it takes Hounsfield units."""
    features, doubled, side, _ = shapes["first.weight"]
    channels = doubled // 2
    stride = side // 2
    scale = math.isqrt(shapes["decoder.last.weight"][0] // channels) // stride
    arguments = {"features": features, "blocks": _count(shapes, "decoder.blocks.{}.first.weight"), "stride": stride}
    network = networks.ResidualUpscaler(2, channels, scale, **arguments)
    return Generator("ResidualUpscaler", arguments, channels, [scale] * 2), network


_BY_FIRST_KEY: dict[str, Callable[[Shapes], tuple[Generator, nn.Module]]] = {
    "conv_first.weight": _rrdb,
    "body.0.weight": _srvgg,
    "first.weight": _upscaler,
}


def _shapes(state: Mapping[str, torch.Tensor]) -> Shapes:
    return {key: tuple(value.shape) for key, value in state.items()}


def _generators_in(entries: Mapping[str, dict[str, Any]]) -> Iterator[tuple[Part, Generator]]:
    """The parts of a file that have exactly the keys and shapes of a network that we know."""
    for entry, state in entries.items():
        for key, (first, derive) in itertools.product(state, _BY_FIRST_KEY.items()):
            if f".{key}".endswith(f".{first}"):
                part = Part(entry, key.removesuffix(first))
                shapes = _shapes(tensors_of(entries, part))
                found = None
                with contextlib.suppress(LookupError, ValueError, ZeroDivisionError), torch.device("meta"):
                    found, network = derive(shapes)
                if found is not None and _shapes(network.state_dict()) == shapes:
                    yield part, found


def _told(path: Path, key: str | None, network_args: Any) -> Generator | None:
    """The network of the weights, with `network_args` for what they do not show; None if we know of none."""
    check_dictionary("network_args", network_args)
    known = dict(_generators_in(read_weights(path)))
    parts = [part for part in known if part.answers_to(key)] or list(known)  # loading names a key that is wrong
    if not parts:
        return None
    first, *rivals = [part for part in parts if preference(part) == min(map(preference, parts))]
    if any(known[part] != known[first] for part in rivals):
        raise ambiguous(path, [part.key for part in (first, *rivals)])
    found = known[first]._replace(arguments={**known[first].arguments, **(network_args or {})})
    if found.arguments.get("act_type", "") is None:
        raise SettingError(
            f"{path} holds an SRVGGNetCompact whose activation has no weights, and so cannot be told. Add "
            "--network_args \"{'act_type': 'relu'}\", or 'leakyrelu'."
        )
    return found


def generator_to_tune(weights: PathLike, key: str | None, name: str | None, network_args: Any) -> Generator | None:
    """BasicSR's network in `weights`, unless the setting `name` asks for another."""
    if name not in (None, *BASICSR):
        return None
    try:
        found = _told(Path(str(weights)).expanduser(), key, network_args)
    except DataError:  # which loading reports, once the network is known
        return None
    if found is None or found.name not in BASICSR:
        return None
    if name not in (None, found.name):
        raise SettingError(f"{weights} is of {found.name}, and not of {name}. Add --network_name {found.name}.")
    return found


def generator_of(weights: Path, settings: Mapping[str, Any], gives_network: bool) -> Generator:
    """The network for `weights` that have no plan, under the bundle's `settings`. A config may give its own."""
    scale = settings.get("scale")
    factors = None if scale is None else [check_scale(s) for s in (scale if isinstance(scale, list) else [scale] * 2)]
    if str(weights) == BICUBIC:
        return Generator(BICUBIC, {}, 1, factors)
    path = Path(str(weights)).expanduser()
    if (found := _told(path, settings.get("weights_key"), settings.get("network_args"))) is None:
        if gives_network and factors is not None:
            return Generator("the config's network_def", {}, 3, factors)
        keys = max(read_weights(path).values(), key=len)
        raise DataError(
            f"{path} has no plan.json beside it, and its keys ({abbreviate(list(keys), 3)}) and shapes are not those "
            f"of BasicSR's {' or '.join(BASICSR)}, or of a ResidualUpscaler for 2D images. Keep it beside its run's "
            "plan.json. For another RGB upscaler, give the restoration bundle its network_def and --scale."
        )
    if factors not in (None, found.scale):
        raise SettingError(f"{path} enlarges by {found.scale}, and not by {factors}. Use weights of that scale.")
    if found.name not in BASICSR:
        job_logger.warning("%s has no plan.json beside it. By its shapes, its scale is %s.", path, found.scale)
    return found
