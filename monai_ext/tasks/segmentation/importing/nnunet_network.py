"""The architecture in nnU-Net's plans as the arguments of `NnUNet`, and its checkpoint's tensors as that one's."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from monai_ext.errors import SettingError
from monai_ext.utils.state_dicts import State

_IS_RESIDUAL = {"PlainConvUNet": False, "ResidualEncoderUNet": True}
_USUAL_NORM = {"eps": 1e-5, "affine": True}
_READ = (
    *("n_stages", "features_per_stage", "kernel_sizes", "strides", "n_conv_per_stage", "n_blocks_per_stage"),
    *("n_conv_per_stage_decoder", "conv_op", "conv_bias", "norm_op", "norm_op_kwargs", "nonlin", "nonlin_kwargs"),
    *("dropout_op", "dropout_op_kwargs", "deep_supervision"),  # these change nothing in a prediction
)
# Each of nnU-Net's keys that holds a weight, and ours. The others repeat these, or are of coarser heads.
_KEYS = {
    r"encoder\.stem\.convs\.0\.": "stem.",
    r"encoder\.stages\.(\d+)\.0\.convs\.(\d+)\.": r"encoder.\1.\2.",
    r"encoder\.stages\.(\d+)\.blocks\.(\d+)\.(conv\d|skip)\.(?:\d\.)?": r"encoder.\1.\2.\3.",
    r"decoder\.transpconvs\.": "ups.",
    r"decoder\.stages\.(\d+)\.convs\.(\d+)\.": r"decoder.\1.\2.",
}
_REPEATED = re.compile(r"all_modules\.|^decoder\.encoder\.|^decoder\.seg_layers\.")


def known(what: str, name: Any, options: Any) -> str:
    """The last part of a dotted name in the plans, which must be one of the `options`. It is never imported."""
    last = str(name).rpartition(".")[2]
    if last not in options:
        raise SettingError(f"its {what} is {name}, and only {', '.join(options)} can be run here")
    return last


def _architecture(configuration: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The class and its arguments, as the plans of nnU-Net 2.3 and later have them."""
    if "architecture" in configuration:
        return configuration["architecture"]["network_class_name"], configuration["architecture"]["arch_kwargs"]
    first = configuration["UNet_base_num_features"]
    levels = range(len(configuration["conv_kernel_sizes"]))
    return configuration["UNet_class_name"], {
        "features_per_stage": [min(first * 2**level, configuration["unet_max_num_features"]) for level in levels],
        "kernel_sizes": configuration["conv_kernel_sizes"],
        "strides": configuration["pool_op_kernel_sizes"],
        "n_conv_per_stage": configuration["n_conv_per_stage_encoder"],
        "n_conv_per_stage_decoder": configuration["n_conv_per_stage_decoder"],
        "conv_bias": True,
        "norm_op": "InstanceNorm3d",
        "norm_op_kwargs": _USUAL_NORM,
        "nonlin": "LeakyReLU",
    }


def _each(value: Any, count: int) -> list[Any]:
    return list(value) if isinstance(value, list) else [value] * count


def network_arguments(configuration: Mapping[str, Any], state: State, axes: Sequence[int]) -> dict[str, Any]:
    """The arguments of the `NnUNet` for a configuration of the plans.

    Args:
        configuration: with what it inherits.
        state: its weights, which show whether a trainer has put in batch norm.
        axes: for each axis of our network, that of nnU-Net's.
    """
    name, given = _architecture(configuration)
    is_residual = _IS_RESIDUAL[known("network", name, _IS_RESIDUAL)]
    if others := [key for key, value in given.items() if key not in _READ and value]:
        raise SettingError(f"its network has the argument {others[0]}, which cannot be run here")
    known("norm", given["norm_op"], [f"{kind}Norm{count}d" for kind in ("Instance", "Batch") for count in (2, 3)])
    if given["norm_op_kwargs"] != _USUAL_NORM:
        raise SettingError(f"its norm has the arguments {given['norm_op_kwargs']}, and not {_USUAL_NORM}")
    is_leaky = known("activation", given["nonlin"], ("LeakyReLU", "ReLU")) == "LeakyReLU"
    levels = len(given["features_per_stage"])

    def by_axis(key: str) -> list[list[int]]:
        return [[_each(sides, len(axes))[axis] for axis in axes] for sides in _each(given[key], levels)]

    return {
        "features": given["features_per_stage"],
        "kernels": by_axis("kernel_sizes"),
        "strides": by_axis("strides"),
        "blocks": _each(given.get("n_blocks_per_stage") or given["n_conv_per_stage"], levels),
        "decoder_blocks": _each(given["n_conv_per_stage_decoder"], levels - 1),
        "is_residual": is_residual,
        "norm": "batch" if any(key.endswith("running_mean") for key in state) else "instance",
        "bias": bool(given.get("conv_bias")),
        "slope": (given.get("nonlin_kwargs") or {}).get("negative_slope", 0.01) if is_leaky else 0.0,
    }


def translate(state: State, levels: int, axes: Sequence[int]) -> State:
    """The tensors of a checkpoint for an `NnUNet` of so many `levels`, each of whose `axes` is that one of nnU-Net's.

    A tensor of another network keeps its key, and so is reported as one that does not fit.
    """
    translated = {}
    for key, value in state.items():
        key = key.replace(f"decoder.seg_layers.{levels - 2}.", "head.")
        if _REPEATED.search(key) or not torch.is_tensor(value):
            continue
        for theirs, ours in _KEYS.items():
            key = re.sub(f"^{theirs}", ours, key)
        translated[key] = value.permute(0, 1, *(2 + axis for axis in axes)) if value.ndim > 2 else value
    return translated
