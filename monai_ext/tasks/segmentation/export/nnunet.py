"""nnU-Net's splines and windows in a stock config, whose own transforms and inferer place their samples otherwise.

The preprocessing only crops and normalizes. The inferer resamples, blends the windows, and resamples the logits back.
"""

from __future__ import annotations

from collections.abc import Sequence

from monai_ext.errors import ExportError
from monai_ext.inference.stock import Config
from monai_ext.io.geometry import ANISOTROPY
from monai_ext.tasks.segmentation.export import config
from monai_ext.tasks.segmentation.plan import Plan
from monai_ext.tasks.segmentation.preprocessing import AFFINE_NOISE

_SEPARATE_AXIS = (
    "$lambda one, other: next((s.index(max(s)) if s.count(max(s)) == 1 else -1"
    f" for s in (one, other) if max(s) / min(s) > {ANISOTROPY}), -1)"
)
_RESAMPLING = {
    "float32": "$lambda size: float(np.float32(size))",
    "is_noisy": f"$lambda size: @float32(size) != size and abs(round(size, 5) / size - 1) <= {AFFINE_NOISE}",
    "own_spacing": "$lambda x: [@float32(round(s, 5) if @is_noisy(s) else s) for s in @pixdim_in_mm(x).tolist()]",
    "new_spacing": "$lambda x: [new or own for own, new in zip(@own_spacing(x), @spacing)]",
    "sides": (
        "$lambda x: [max(1, round(old / new * n))"
        " for n, old, new in zip(x.shape[1:], @own_spacing(x), @new_spacing(x))]"
    ),
    "but_along": "$lambda axis, sides, others: [others[n] if n == axis else side for n, side in enumerate(sides)]",
    "stretch": config.STRETCH,
    "zoomed": (
        "$lambda c, sides: c if list(c.shape) == list(sides) else package('scipy.ndimage')[0].zoom("
        "c, np.divide(sides, c.shape), order=3, mode='nearest', grid_mode=True)"
    ),
    "clipped": "$lambda new, old, axes: new.clip(old.min(axes, keepdims=True), old.max(axes, keepdims=True))",
    "splined": (
        "$lambda x, thick: np.stack([@clipped(@zoomed(c, @but_along(thick, @sides(x), c.shape)), c,"
        " tuple(set(range(c.ndim)) - {thick})) for c in x.numpy()])"
    ),
    "resampled": (
        "$lambda x: @stretch(torch.as_tensor(@splined(x, @separate_axis(@own_spacing(x), @new_spacing(x))))[None],"
        " @sides(x), 'nearest-exact')"
    ),
    "back": (
        "$lambda y, x: @stretch(@stretch(y, @but_along(@separate_axis(@new_spacing(x), @own_spacing(x)), y.shape[2:],"
        " x.shape[1:]), 'nearest-exact'), x.shape[1:], @linear)"
    ),
}
_WINDOWS = {
    "weights": (
        "$reduce(lambda w, side: w[..., None] * torch.exp(-32 * ((torch.arange(side) - side // 2) / side) ** 2),"
        " @patch, torch.tensor(10.0)).clamp(min=2 ** -24)"
    ),
    "starts": "$lambda room, gaps: [round(room / max(1, gaps) * n) for n in range(gaps + 1)]",
    "spans": "$lambda n, side: [slice(at, at + side) for at in @starts(n - side, -(2 * (side - n) // side))]",
    "boxes": "$lambda x: package('itertools')[0].product([...], *map(@spans, x.shape[2:], @patch))",
    "weighted": "$lambda logits: torch.cat([logits, torch.ones_like(logits[:, :1])], 1).cpu() * @weights",
    "sums": (
        "$lambda x, predict: reduce(lambda sums, box: (sums, sums[box].add_(@weighted(predict(x[box]))))[0],"
        " @boxes(x), torch.zeros(1, @outputs + 1, *x.shape[2:]))"
    ),
    "padded": "$lambda x: monai.transforms.SpatialPad(@patch)(x[0]).as_tensor()[None]",
    "middle": "$lambda n, side: slice(max(0, side - n) // 2, max(0, side - n) // 2 + n)",
    "mean": "$lambda sums: sums[:, :-1].div_(sums[:, -1:])",
    "blended": "$lambda x, predict: @mean(@sums(@padded(x), predict)[(..., *map(@middle, x.shape[2:], @patch))])",
    "inferer": (
        "$lambda inputs, network: @back(@blended(@resampled(inputs[0].cpu()),"
        " lambda window: @logits(window.to(inputs.device), network)), inputs[0])"
    ),
}


def nnunet_config(plans: Sequence[Plan], closing: Sequence[Config]) -> Config:
    """The task's ids for a model with nnU-Net's arithmetic, or its folds. `closing` follows the postprocessing."""
    first = plans[0]
    if not first.averages_logits or any(plan.normalization != first.normalization for plan in plans):
        raise ExportError("Of nnU-Net's models, only the folds of one are exported together. Export them one by one.")
    if any("preprocessing" in plan.overlays for plan in plans):
        raise ExportError("An nnU-Net model with a preprocessing of your own cannot be exported. Use Predictor.")
    usual, _ = config.resampling(first)
    count = len(plans)
    mean = f"$lambda window, network: sum(network(window, n) for n in range({count})) / {count}"
    has_thick_slices = first.keeps_thick_slices and not first.takes_pictures
    return {
        **{name: usual[name] for name in ("spacing", "pixdim_in_mm")},
        "linear": config.linear_mode(first),
        "separate_axis": _SEPARATE_AXIS if has_thick_slices else "$lambda one, other: -1",
        **_RESAMPLING,
        "patch": config.window_size(first),
        "outputs": len(first.outputs),
        "logits": mean if count > 1 else "$lambda window, network: network(window)",
        **_WINDOWS,
        **config.around_inferer(first, [*config.cropping(first), *config.normalization(first)], [], closing),
    }
