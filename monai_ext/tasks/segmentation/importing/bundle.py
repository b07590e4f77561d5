"""The plan of a MONAI segmentation bundle, such as those of the model zoo."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai.networks import nets

from monai_ext.errors import DataError, SettingError
from monai_ext.models.files import bundle_config_file, read_record
from monai_ext.seeding import preserved_globals
from monai_ext.tasks.segmentation.axis_order import ORDERS, stated_order
from monai_ext.tasks.segmentation.importing.bundle_config import BundleConfig, Component, chained, is_open
from monai_ext.tasks.segmentation.importing.bundle_transforms import Preprocessing, activation_of
from monai_ext.tasks.segmentation.planning.stock_networks import derive_network_args
from monai_ext.utils.weights import load_weights

_WINDOW_INFERERS = ("SlidingWindowInferer", "SlidingWindowInfererAdapt")
_FROM_THE_PLAN = ("spatial_dims", "dimensions", "in_channels", "out_channels", "img_size", "input_image_size")
_WAY_ON = (
    "You can edit that file: write MONAI's own classes and plain values, or remove a step that you can do without. Or "
    "copy the weights out of the bundle, and train with them as --init_weights and an overlay that has its network_def "
    "and transforms."
)


def _part(config: BundleConfig, argument: str, usual_id: str) -> Any:
    """What the config's evaluator gets as an `argument`, or else the id under which bundles usually have that."""
    return config.first(f"evaluator#{argument}", f"validate#evaluator#{argument}", usual_id, f"validate#{usual_id}")


def _network(config: BundleConfig) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The name of the network's class, the arguments that it is given, and its defaults."""
    definition = config.first("network_def", "network")
    name, arguments = Component.of(definition)
    kind = vars(nets).get(name)
    defaults = {}
    if inspect.isclass(kind):
        defaults = {key: one.default for key, one in inspect.signature(kind).parameters.items()}
    if "dimensions" in arguments:  # as MONAI once called it
        arguments["spatial_dims"] = arguments["dimensions"]
    if definition is None:
        fault = "has no network_def"
    elif not inspect.isclass(kind):
        fault = f"has the network {name}, which is no class of monai.networks.nets"
    elif unread := [f"{key}={value}" for key, value in arguments.items() if is_open(value)]:
        fault = f"gives its network {', '.join(unread)}, which is not evaluated"
    elif not all(isinstance((defaults | arguments).get(key), int) for key in ("in_channels", "out_channels")):
        fault = f"has the network {name} without in_channels and out_channels"
    elif (defaults | arguments).get("spatial_dims", 3) != 3:
        fault = "has a network that is not 3D"
    else:
        return name, arguments, defaults
    raise DataError(f"{config.path} {fault}. {_WAY_ON}")


def _network_args(name: str, arguments: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """With MONAI's default wherever the planner would choose otherwise, as it does for a UNet's activation."""
    planned = derive_network_args(name, {}, [32] * 3, [1.0] * 3)
    kept = {key: defaults[key] for key in planned} | dict(arguments)
    if kept.get("pretrained"):  # a download, which the weights would replace
        kept["pretrained"] = False
    return {key: value for key, value in kept.items() if key not in _FROM_THE_PLAN}


def _format_of(metadata: Mapping[str, Any], side: str, usual_key: str) -> Mapping[str, Any]:
    """The metadata's entry on the network's "inputs" or "outputs"."""
    entries = metadata.get("network_data_format", {}).get(side) or {usual_key: {}}
    return entries.get(usual_key) or next(iter(entries.values()))


def _names(entry: Mapping[str, Any]) -> list[str]:
    names = entry.get("channel_def") or {}
    return [str(names[number]).strip() for number in sorted(names, key=int)]


def _channels(entry: Mapping[str, Any], count: int, path: Path) -> list[str]:
    names = _names(entry)
    if not names or names == ["image"]:
        return [f"channel_{number}" for number in range(count)]
    if len(names) != count:
        raise DataError(f"{path} names the inputs {names}, and the network takes {count}. Correct its channel_def.")
    return names


def _label_fields(entry: Mapping[str, Any], count: int, activation: str | None, path: Path) -> dict[str, Any]:
    """The plan's labels, and a region for each if each of the `count` outputs has a sigmoid."""
    names = _names(entry)
    has_background = bool(names) and names[0].lower() == "background"
    if count == 1:
        activation = "sigmoid"
    elif activation is None and has_background and len(names) == count:
        activation = "softmax"
    if activation is None:
        raise DataError(
            f"The bundle of {path} does not say whether its {count} outputs exclude each other. Give its "
            "postprocessing an Activationsd with softmax or sigmoid."
        )
    structures = count - 1 if activation == "softmax" else count
    if has_background or (activation == "softmax" and len(names) == count):
        names = names[1:]
    if not entry.get("channel_def"):
        names = [f"label_{value}" for value in range(1, structures + 1)]
    if len(set(names)) != structures or len(names) != structures or "background" in map(str.lower, names):
        raise DataError(
            f"{path} names the outputs {_names(entry)}, and the network's {activation} gives {structures} label(s) "
            "after the background. Correct its channel_def."
        )
    values = {name: value for value, name in enumerate(names, start=1)}
    regions = {name: [value] for name, value in values.items()} if activation == "sigmoid" else {}
    return {"labels": {"background": 0, **values}, "regions": regions}


def _sizes(value: Any) -> list[Any] | None:
    """A number for each axis; None unless the value gives three that are positive."""
    sides = value if isinstance(value, list | tuple) else [value] * 3
    if len(sides) == 3 and all(isinstance(side, int | float) and side > 0 for side in sides):
        return list(sides)
    return None


def _axis_order(before: Preprocessing, given: Any) -> str:
    """That of the bundle's `Orientationd`. Without one the network takes files as they are stored, as nnU-Net's do."""
    if before.axis_order is None:
        return stated_order(given)
    if given and stated_order(given) != before.axis_order:
        raise SettingError(f"The bundle turns each scan to {before.axis_order} itself. Leave axis_order out.")
    return before.axis_order


def _faults(before: Preprocessing, inferer: Component, layout: Mapping[str, Any]) -> list[str]:
    """What keeps a plan with this `layout` from showing the network what the bundle shows it."""
    faults = [f"Its preprocessing has {step}." for step in before.others]
    if layout["axis_order"] not in ORDERS:
        faults.append(
            f"Its network would take the axis order {layout['axis_order']}. Only RAS and its flips, such as LPS, can "
            "be kept. If it has no Orientationd, give the order of its training files as --axis_order."
        )
    if layout["spacing"] is None:
        found = "It has no Spacingd" if before.spacing is None else f"Its pixdim is {before.spacing}"
        faults.append(f"{found}. Give the spacing that it was trained at as --spacing.")
    if inferer.name not in (*_WINDOW_INFERERS, "SimpleInferer", "None"):
        faults.append(f"Its inferer is {inferer.name}.")
    elif layout["patch_size"] is None:
        faults.append("It states no roi_size of windows. Give the size that it was trained on as --patch_size.")
    return faults


def _named_fields(
    path: Path, network: Mapping[str, Any], before: Preprocessing, activation: str | None
) -> dict[str, Any]:
    """The plan's fields that depend on the metadata at `path`, for a network with these arguments."""
    metadata = read_record(path)
    try:
        inputs = _format_of(metadata, "inputs", "image")
        outputs = _format_of(metadata, "outputs", "pred")
        channels = _channels(inputs, network["in_channels"], path)
        fields = _label_fields(outputs, network["out_channels"], activation, path)
    except DataError:
        raise
    except (AttributeError, TypeError, ValueError) as error:
        raise DataError(f"{path} has no valid network_data_format: {error}. Correct it there.") from error
    is_ct = str(inputs.get("modality")).upper() == "CT"
    return fields | {"channels": channels, "normalization": [before.rule(is_ct) for _ in channels]}


def _fields(config: BundleConfig, settings: Mapping[str, Any]) -> dict[str, Any]:
    name, arguments, defaults = _network(config)
    inferer = Component.of(_part(config, "inferer", "inferer"))
    roi_size = inferer.arguments.get("roi_size")
    before = Preprocessing(list(chained(_part(config, "val_data_loader#dataset#transform", "preprocessing"))), roi_size)
    layout = {
        "axis_order": _axis_order(before, settings.get("axis_order")),
        "spacing": _sizes(before.spacing) or _sizes(settings.get("spacing")),
        "patch_size": _sizes(roi_size) or _sizes(settings.get("patch_size")),
    }
    if faults := _faults(before, inferer, layout):
        listed = "".join(f"\n  {fault}" for fault in faults)
        raise DataError(f"{config.path} has what cannot be taken over:{listed}\n{_WAY_ON}")
    activation = activation_of(list(chained(_part(config, "postprocessing", "postprocessing"))))
    named = _named_fields(config.path.with_name("metadata.json"), defaults | arguments, before, activation)
    return {**layout, **named, "network_name": name, "network_args": _network_args(name, arguments, defaults)}


def read_bundle(kind: Any, weights: Path, settings: Mapping[str, Any]) -> Any:
    """The plan from which some `weights` in the `models` folder of a MONAI bundle are fine-tuned.

    It is not for predicting. `Spacingd` samples up to half a voxel beside our grid, which leaves the Dice as it is and
    moves the labels' edges.

    Args:
        kind: the plan's class.
        weights: the file.
        settings: the run's. `axis_order`, `spacing` and `patch_size` stand in for what the bundle does not state.

    Raises:
        DataError: without `init_weights`; for all that a plan cannot repeat; and unless every tensor fits the network.
    """
    path = bundle_config_file(weights.parent)
    assert path is not None
    if not settings.get("init_weights"):
        raise DataError(
            f"{weights} belongs to a MONAI bundle, and only MONAI gives exactly its labels. Predict with `python -m "
            f"monai.bundle run --config_file {path}`, and score that with `monai-ext score PREDICTIONS TRUTH`. Or "
            f"fine-tune it, with --init_weights {path.parent.parent}."
        )
    fields = _fields(BundleConfig(path), settings)
    try:
        plan = kind(**fields, keeps_thick_slices=False)
        with preserved_globals():  # it draws its first weights
            network = plan.build_network()
    except SettingError as error:
        raise DataError(f"{path} cannot be taken over: {error}") from error
    load_weights(network, weights, key=settings.get("weights_key"))  # fine-tuning would load only what fits
    return plan
