"""The steps of a segmentation plan in stock transforms, for an export."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from monai_ext.cases.scans.extents import MARGIN
from monai_ext.inference import stock
from monai_ext.inference.stock import Config, step
from monai_ext.io.geometry import ANISOTROPY
from monai_ext.io.nifti import MM_PER_UNIT
from monai_ext.tasks.segmentation.axis_order import FILE, UNKNOWN
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.volumes.preprocessing import equalized_levels
from monai_ext.volumes.stock_steps import around_resampling

_CONTENT = "$lambda x: (x != x[:, :1, :1, :1]).any(0, keepdim=True)"
_NONZERO = "$lambda x: (x != 0).any(0, keepdim=True)"
_NDIMAGE = "package('scipy.ndimage')[0]"
_FILLED = f"$lambda x: torch.as_tensor({_NDIMAGE}.binary_fill_holes(np.atleast_3d((x != 0).any(0)))).view(x[:1].shape)"
_PARTS = f"$lambda x, values: {_NDIMAGE}.label(np.isin(x[0], values), np.ones([3] * x[0].ndim))[0]"
_LARGEST = "$lambda parts, sizes: (parts == 0) | (sizes[parts] == sizes[1:].max(initial=0))"
_KEEP_LARGEST = "$lambda x, parts: x * torch.as_tensor(@is_largest(parts, np.bincount(parts.ravel())))"
_NO_SERIES = (
    "$lambda x: 'lastImagePositionPatient' in x.meta and sys.exit('This model takes files as they are stored, and no"
    " DICOM. Export it with --axis_order.') or x"
)
_EQUALIZE = (
    "$lambda x: x.copy_(torch.as_tensor(np.stack([np.interp(c, *t) if t else c for c, t in zip(x.numpy(), @levels)])))"
)
_PIXDIM = f"$lambda x: x.pixdim * {MM_PER_UNIT}.get(int(x.meta.get('xyzt_units', 0)) % 8, 1)"
_SIDES = (
    "$lambda x: [max(1, round(n * float(old) / new)) if new else n"
    " for n, old, new in zip(x.shape[1:], @pixdim_in_mm(x), @spacing)]"
)
_THIN_SIDES = "$lambda x: [x.shape[1 + axis] if axis == @thick_axis(x) else n for axis, n in enumerate(@sides(x))]"
STRETCH = "$lambda x, sides, mode: torch.nn.functional.interpolate(x, list(sides), mode=mode)"
_RESIZE = "$lambda x, sides, mode: monai.transforms.Resize(sides, mode=mode)(x)"
# Invertd would undo NormalizeIntensityd on the logits. So only the moves stay on record, without their owners' ids.
_MOVES = "$lambda x: [op for op in x.applied_operations if re.match('Orientation|Flip|Crop|Resize', op['class'])]"
_KEEP_MOVES = "$lambda x: monai.transforms.reset_ops_id(monai.data.MetaTensor(x, None, x.meta, @moves(x)))"
_CASE_OF = r"$lambda path: re.sub(r'_\d{4}(?=\.[a-zA-Z.]+$)', '', path)"
_GROUPS = "$[[path for path in @files if @case_of(path) == case] for case in sorted(set(map(@case_of, @files)))]"
_IS_COMPLETE = "$lambda paths: not paths[1:] or all(f'_{n:04d}.' in Path(path).name for n, path in enumerate(paths))"
_CASES = "$[{'image': paths} if @is_complete(paths) else sys.exit(f'{paths} lack a channel.') for paths in @groups]"
_VOXELS_IN_A_BATCH = 2**21


def window_size(plan: Plan) -> list[int]:
    """Stock transforms give a 2D image no third axis."""
    return plan.network_patch if plan.takes_pictures else plan.patch_size


def linear_mode(plan: Plan) -> str:
    return "bilinear" if plan.takes_pictures else "trilinear"


def ct_range(rule: Mapping[str, Any]) -> list[float]:
    """What the ends of a "ct" normalization become."""
    return [(rule[end] - rule["mean"]) / (rule["std"] or 1) for end in ("low", "high")]


def _scaling(rule: Mapping[str, Any], key: str, is_masked: bool) -> list[Config]:
    """`preprocessing.normalized`, after any equalization."""
    if rule["kind"] == "ct":
        low, high = ct_range(rule)
        return [
            step("ScaleIntensityRanged", key, a_min=rule["low"], a_max=rule["high"], b_min=low, b_max=high, clip=True)
        ]
    if rule["kind"] == "volume" and rule.get("is_masked", is_masked):
        return [
            step("ScaleIntensityd", key, minv=1.0, maxv=2.0, channel_wise=True),  # so that only the outside is 0
            step("MaskIntensityd", key, mask_key="content"),
            step("NormalizeIntensityd", key, nonzero=True, channel_wise=True),
        ]
    return {
        "volume": [step("NormalizeIntensityd", key, channel_wise=True)],
        "color": [step("NormalizeIntensityd", key)],
        "rescale_to_0_1": [step("ScaleIntensityd", key, channel_wise=True)],
        "rgb_to_0_1": [step("ScaleIntensityRanged", key, a_min=0, a_max=255, b_min=0, b_max=1)],
        "none": [],
    }[rule["kind"]]


def normalization(plan: Plan) -> list[Config]:
    """The steps that normalize a scan. They need the ids of `levels`."""
    rules = plan.normalization
    steps: list[Config] = []
    spare: list[str] = []
    if any(rule["kind"] == "volume" and rule.get("is_masked", plan.crop) for rule in rules):
        spare.append("content")
        mask = _FILLED if plan.arithmetic == "nnunet" else _CONTENT
        steps += [step("CopyItemsd", names="content"), step("Lambdad", "content", func=mask)]
    if any("levels" in rule for rule in rules):
        steps.append(step("Lambdad", func=_EQUALIZE))
    if all(rule == rules[0] for rule in rules):
        steps += _scaling(rules[0], "image", plan.crop)
    else:
        keys = [f"image_{number}" for number in range(len(rules))]
        scalings = [one for rule, key in zip(rules, keys, strict=True) for one in _scaling(rule, key, plan.crop)]
        steps += [step("SplitDimd"), *scalings, step("ConcatItemsd", keys, name="image")]
        spare += keys
    return [*steps, step("DeleteItemsd", spare)] if spare else steps


def _with_normalization(plan: Plan, resampling: Config) -> list[Config]:
    """The `resampling` in its place among the steps that normalize."""
    if "steps" not in plan.normalization[0]:
        return [*normalization(plan), resampling]
    before, after = ([{**own, "keys": "image"} for own in steps] for steps in around_resampling(plan.normalization))
    return [*before, resampling, *after]


def _thick_axis(plan: Plan) -> str | None:
    """`Preprocessing.thick_axis`, as an expression."""
    if not plan.keeps_thick_slices or plan.takes_pictures:
        return None
    if max(plan.spacing) > ANISOTROPY * sorted(plan.spacing)[1]:
        return f"$lambda x: {plan.spacing.index(max(plan.spacing))}"
    return f"$lambda x: int(x.pixdim.argmax()) if x.pixdim.max() > {ANISOTROPY} * x.pixdim.median() else -1"


def resampling(plan: Plan) -> tuple[Config, str]:
    """Ids, and the function of them that resamples a scan.

    Spacingd samples up to half a voxel beside the places that the network was trained on. So this is Resize, with sides
    for each scan.
    """
    spacing = [None if axis == plan.flat_axis else side for axis, side in enumerate(plan.spacing)]
    ids: Config = {
        "spacing": spacing[:2] if plan.takes_pictures else spacing,
        "pixdim_in_mm": _PIXDIM,
        "sides": _SIDES,
        "resize": _RESIZE,
    }
    if (thick := _thick_axis(plan)) is None:
        return ids, f"$lambda x: @resize(x, @sides(x), '{linear_mode(plan)}')"
    ids |= {"thick_axis": thick, "thin_sides": _THIN_SIDES}
    return ids, "$lambda x: @resize(@resize(x, @thin_sides(x), 'trilinear'), @sides(x), 'nearest-exact')"


def _decoding(plan: Plan) -> list[Config]:
    """From logits to label values. What was cropped away comes back as logits of 0, and must be background."""
    values = list(plan.table.values)
    if not plan.regions:
        steps = [step("AsDiscreted", "pred", argmax=True)]
    elif plan.painted is None:
        return [step("AsDiscreted", "pred", threshold=1e-30)]
    else:
        values = [0, *plan.painted]
        last = "$lambda x: ((x > 0).movedim(0, -1) * torch.arange(1, len(x) + 1)).amax(-1)[None]"
        steps = [step("Lambdad", "pred", func=last)]
    if values != list(range(len(values))):
        steps.append(step("MapLabelValued", "pred", orig_labels=list(range(len(values))), target_labels=values))
    if kept := [plan.labels[name] for name in plan.largest_component]:
        steps.append(step("KeepLargestConnectedComponentd", "pred", applied_labels=kept, is_onehot=False))
    for union in plan.largest_unions:
        steps.append(step("Lambdad", "pred", func=f"$lambda x: @keep_largest(x, @parts(x, {union}))"))
    return steps


def cropping(plan: Plan) -> list[Config]:
    unnoted = {"start_coord_key": None, "end_coord_key": None}
    crop = step("CropForegroundd", source_key="image", select_fn=_CONTENT, margin=MARGIN, allow_smaller=True, **unnoted)
    if plan.arithmetic == "nnunet":
        crop |= {"select_fn": _NONZERO, "margin": 0}
    return [crop] if plan.crop else []


def _loading(plan: Plan) -> list[Config]:
    """Its last step turns the axes. `io.planes` takes a 2D image as a volume in L, P order."""
    if plan.takes_pictures:
        as_color = [step("Lambdad", func="$lambda x: x.repeat(3 // len(x), 1, 1)")] if len(plan.channels) == 3 else []
        flipped = [axis for axis, letter in enumerate(plan.axis_order[:2]) if letter in "RA"]
        return [*stock.load_image(), *as_color, step("Flipd", spatial_axis=flipped) if flipped else step("Identityd")]
    *reading, turning = stock.load_volume()
    if plan.axis_order in (FILE, UNKNOWN):
        return [*reading, step("Identityd") if plan.axis_order == FILE else step("Lambdad", func=_NO_SERIES)]
    return [*reading, turning | {"axcodes": plan.axis_order}]


def levels(plan: Plan) -> Config:
    """The id with each channel's levels before and after equalization, if any channel has some."""
    given = [rule.get("levels") for rule in plan.normalization]
    return {"levels": [own and [own, equalized_levels(own).tolist()] for own in given]} if any(given) else {}


def windows(plan: Plan) -> Config:
    """The stock inferer of the plan's windows."""
    return {
        "_target_": "SlidingWindowInferer",
        "roi_size": window_size(plan),
        "sw_batch_size": min(4, max(1, _VOXELS_IN_A_BATCH // math.prod(plan.patch_size))),
        "overlap": 0.5,
        "mode": "gaussian",
        "device": "cpu",
    }


def around_inferer(
    plan: Plan, preparing: Sequence[Config], resizes: Sequence[Config], closing: Sequence[Config]
) -> Config:
    """The ids that lead from files to the inferer, and from its logits to files.

    Args:
        plan: the model's.
        preparing: the steps that follow the loading, and crop as the plan does.
        resizes: a step that can undo each `Resize` among those.
        closing: the user's postprocessing, which follows the plan's own.
    """
    ids: Config = {}
    loading = _loading(plan)
    if len(plan.channels) > 1 and not plan.takes_pictures:
        ids = {"case_of": _CASE_OF, "groups": _GROUPS, "is_complete": _IS_COMPLETE, "datalist": _CASES}
    if plan.largest_unions:
        ids |= {"parts": _PARTS, "is_largest": _LARGEST, "keep_largest": _KEEP_LARGEST}
    turning = [] if plan.axis_order in (FILE, UNKNOWN) else loading[-1:]
    largest = max(plan.painted or plan.table.values)
    dtype = np.min_scalar_type(largest).name if largest < 2**16 else "int32"
    return {
        **ids,
        "moves": _MOVES,
        "keep_moves": step("Lambdad", func=_KEEP_MOVES),
        "preprocessing": stock.chain(*loading, *preparing, "@keep_moves"),
        "to_invert": stock.chain(*turning, *cropping(plan), *resizes, "@keep_moves"),
        "postprocessing": stock.chain(
            *stock.invert(transform="@to_invert"),
            *_decoding(plan),
            *([step("DeleteItemsd", "label"), *closing] if closing else []),
            stock.save(".png" if plan.takes_pictures else ".nii.gz", dtype),
        ),
    }


def stock_config(plan: Plan, recorded: Sequence[Config], closing: Sequence[Config]) -> Config:
    """The task's ids. The user's `recorded` preprocessing and `closing` postprocessing follow the plan's own."""
    ids, function = resampling(plan)
    preparing = [*cropping(plan), *_with_normalization(plan, step("Lambdad", func=function)), *recorded]
    resizes = [step("Resized", spatial_size=1)] * function.count("@resize(")
    return {**ids, **levels(plan), "inferer": windows(plan), **around_inferer(plan, preparing, resizes, closing)}
