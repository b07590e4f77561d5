"""The plan of a model that nnU-Net v2 has trained. Its files are data: nothing that they name is imported."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.cases.description import channel_names, parse_labels, parse_regions
from monai_ext.errors import DataError, SettingError, abbreviate
from monai_ext.io.formats import name_of
from monai_ext.models.nnunet_files import PLANS_FILE
from monai_ext.tasks.segmentation.axis_order import UNKNOWN, in_usual_sequence, stated_order
from monai_ext.tasks.segmentation.importing.nnunet_network import known, network_arguments, translate
from monai_ext.utils.files import read_json
from monai_ext.utils.weights import read_content

# The trainers that nnU-Net comes with, and that change only how a model is trained.
_TRAINERS = re.compile(
    r"nnUNetTrainer(_?(\d+ep(ochs?)?|NoMirroring|onlyMirror01|BN|NoDA|DA5|(DA)?(Seg)?[Oo]rd0|noDummy2DDA|NoDeepSupervision"
    r"|(Vanilla)?Adam(\den\d)?|Adan(\den\d)?|CosAnneal|warmup|(Dice|CE|DiceCE|(Dice)?Top[Kk]10)Loss(LS01)?|noSmooth"
    r"|probabilisticOversampling(_\d+)?))*"
)
_AXIS_ORDERS = {
    **dict.fromkeys(("SimpleITKIO", "NibabelIO"), UNKNOWN),
    **dict.fromkeys(("SimpleITKIOWithReorient", "NibabelIOWithReorient"), "RAS"),
    **dict.fromkeys(("NaturalImage2DIO", "Tiff3DIO"), "LPS"),  # as we read such files
}
_NORMALIZATIONS = {
    "CTNormalization": "ct",
    "ZScoreNormalization": "volume",
    "RescaleTo01Normalization": "rescale_to_0_1",
    "RGBTo01Normalization": "rgb_to_0_1",
    "NoNormalization": "none",
}
_CT_FIGURES = {"low": "percentile_00_5", "high": "percentile_99_5", "mean": "mean", "std": "std"}
_KEEP_LARGEST = "remove_all_but_largest_component_from_segmentation"


def _configuration(plans: Mapping[str, Any], name: str) -> dict[str, Any]:
    """With the entries that it inherits."""
    configuration: dict[str, Any] = {"inherits_from": name}
    for _ in plans["configurations"]:
        if (parent := configuration.pop("inherits_from", None)) is not None:
            configuration = plans["configurations"][parent] | configuration
    if previous := configuration.get("previous_stage"):
        raise SettingError(f"{name} is the second stage of a cascade, after {previous}. Take that one, or 3d_fullres")
    known("preprocessor", configuration["preprocessor_name"], ["DefaultPreprocessor"])
    return configuration


def _keeps_thick_slices(configuration: Mapping[str, Any]) -> bool:
    """Whether the resampling, which must be the usual one, may treat an axis apart."""
    apart = configuration["resampling_fn_data_kwargs"].get("force_separate_z")
    for what, order in (("data", 3), ("probabilities", 1)):
        known("resampling", configuration[f"resampling_fn_{what}"], ["resample_data_or_seg_to_shape"])
        given = configuration[f"resampling_fn_{what}_kwargs"]
        if apart or given != {"is_seg": False, "order": order, "order_z": 0, "force_separate_z": apart}:
            raise SettingError(f"it resamples its {what} with {given}, which cannot be run here")
    return apart is None


def _normalization(plans: Mapping[str, Any], configuration: Mapping[str, Any]) -> list[dict[str, Any]]:
    rules = []
    for channel, scheme in enumerate(configuration["normalization_schemes"]):
        rule: dict[str, Any] = {"kind": _NORMALIZATIONS[known("normalization", scheme, _NORMALIZATIONS)]}
        if rule["kind"] == "ct":
            figures = plans["foreground_intensity_properties_per_channel"][str(channel)]
            rule |= {ours: figures[theirs] for ours, theirs in _CT_FIGURES.items()}
        elif rule["kind"] == "volume":
            rule["is_masked"] = bool(configuration["use_mask_for_norm"][channel])
        rules.append(rule)
    return rules


def _largest_unions(folder: Path) -> list[list[int]]:
    """The values of each step of the postprocessing that `nnUNetv2_find_best_configuration` has chosen."""
    found = {}
    for path in sorted(folder.glob("**/postprocessing.json")):
        content = read_json(path)
        steps = []
        for name, arguments in zip(content["postprocessing_fns"], content["postprocessing_kwargs"], strict=True):
            known("postprocessing", name, [_KEEP_LARGEST])
            given = arguments["labels_or_regions"]
            steps.append(np.unique(np.hstack(given if isinstance(given, list) else [given])).tolist())
        found[str(path)] = steps
    first, *others = list(found.values()) or [[]]
    if any(steps != first for steps in others):
        raise SettingError(f"{abbreviate(list(found))} differ. Move all but one away")
    return first


def _cases(fold: Path) -> dict[str, list[str]]:
    """The plan's lists, as far as the predictions show that each fold has left of its validation cases."""

    def validated(folder: Path) -> set[str]:
        files = (path for path in folder.glob("validation/*") if path.suffix not in (".json", ".npz", ".pkl"))
        return set(map(name_of, files))

    own = set() if fold.name == "fold_all" else validated(fold)
    every = set().union(*map(validated, fold.parent.glob("fold_*")))
    # Unless all folds are there, the training cases are not all known. A plan that lists none says just that.
    is_whole = len(every) >= read_json(fold.parent / "dataset.json").get("numTraining", math.inf)
    return {"train_cases": sorted(every - own) if is_whole else [], "validation_cases": sorted(own)}


def _fields(weights: Path, checkpoint: Mapping[str, Any], axis_order: Any) -> dict[str, Any]:
    folder = weights.absolute().parent.parent
    plans = read_json(folder / PLANS_FILE)
    description = read_json(folder / "dataset.json")
    if not _TRAINERS.fullmatch(checkpoint["trainer_name"]):
        raise SettingError(f"its trainer {checkpoint['trainer_name']} is not known here, and may change the network")
    configuration = _configuration(plans, checkpoint["init_args"]["configuration"])
    known("label manager", plans.get("label_manager", "LabelManager"), ["LabelManager"])
    reader = known("reader", plans["image_reader_writer"], _AXIS_ORDERS)
    order = _AXIS_ORDERS[reader]
    if order == UNKNOWN:
        order = stated_order(axis_order)
    order, file_axes = in_usual_sequence(order)
    # nnU-Net reverses a file's axes and then transposes them. A 2D network takes the slices across the first.
    theirs = [plans["transpose_forward"].index(2 - axis) for axis in file_axes]
    skipped = 3 - len(configuration["patch_size"])
    axes = [axis - skipped for axis in theirs if axis >= skipped]
    is_picture = reader == "NaturalImage2DIO"
    between_slices = 1.0 if is_picture else plans["original_median_spacing_after_transp"][0]
    spacing = [between_slices] * skipped + configuration["spacing"]
    patch = [1] * skipped + configuration["patch_size"]
    mirrored = checkpoint.get("inference_allowed_mirroring_axes") or ()
    labels, ignore_label = parse_labels(description["labels"])
    regions = parse_regions(description["labels"], description.get("regions_class_order"))
    channels = channel_names(description.get("channel_names", description.get("modality")), folder / "dataset.json")
    arguments = network_arguments(configuration, checkpoint["network_weights"], axes)
    return {
        "labels": labels.as_dict(),
        "ignore_label": ignore_label,
        "regions": {} if regions is None else regions.members,
        "painted": None if regions is None else regions.painted,
        "channels": channels,
        "arithmetic": "nnunet",
        "axis_order": order,
        "crop": True,
        "spacing": [spacing[axis] for axis in theirs],
        "keeps_thick_slices": _keeps_thick_slices(configuration),
        "normalization": _normalization(plans, configuration),
        "patch_size": [patch[axis] for axis in theirs],
        "flat_axis": theirs.index(0) if skipped else None,
        "takes_pictures": is_picture and len(channels or ()) in (1, 3),
        "mirror_axes": [ours for ours, axis in enumerate(theirs) if axis - skipped in mirrored],
        "network_name": "NnUNet",
        "network_args": arguments,
        "largest_unions": _largest_unions(folder),
        "translate": functools.partial(translate, levels=len(arguments["features"]), axes=axes),
        **_cases(weights.absolute().parent),
    }


def read_nnunet(kind: Any, weights: Path, axis_order: Any = None) -> Any:
    """The plan, of the class `kind`, for a checkpoint in an nnU-Net model's folder.

    Args:
        kind: the segmentation plan's class.
        weights: the checkpoint.
        axis_order: the setting, for a model whose reader does not reorient.

    Raises:
        DataError: naming what cannot be run, or is missing.
    """
    if not weights.is_file():
        others = abbreviate(sorted(path.name for path in weights.parent.glob("*.pth")))
        raise DataError(f"{weights} is missing. Finish its training, or give one of these as --weights: {others}.")
    folder = weights.absolute().parent.parent
    try:
        fields = _fields(weights, read_content(weights), axis_order)
        translation = fields.pop("translate")
        plan = kind(**fields)
    except DataError:
        raise
    except SettingError as error:
        raise DataError(f"The nnU-Net model in {folder} cannot be used: {str(error).rstrip('.')}.") from error
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise DataError(f"{folder} is not as nnU-Net v2 writes a model ({error!r}). Copy it again, whole.") from error
    plan.translate = translation
    plan.origin = read_json(folder / PLANS_FILE).get("dataset_name"), read_json(folder / "dataset.json")
    return plan
