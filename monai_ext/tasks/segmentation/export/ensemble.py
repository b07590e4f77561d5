"""An ensemble of segmentation models in stock transforms.

The preprocessing stacks the scan as each member normalizes it. The inferer then resamples each member's channels, runs
its own windows over them, and averages the probabilities on the first member's grid, as `LabelMapInferer` does.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from monai_ext.inference import stock
from monai_ext.inference.stock import Config, step
from monai_ext.tasks.segmentation.export import config
from monai_ext.tasks.segmentation.plan import Plan

_STACK = "$lambda x: torch.cat([normalize({'image': x.clone()})['image'] for normalize in @normalizations])"
_PREPARED = "$lambda scan, n: @resamplings[n]({'image': scan.chunk(len(@windows))[n].clone()})['image'].as_tensor()"
_LOGITS = "$lambda scan, network, n, device: @windows[n](@prepared(scan, n)[None].to(device), network, n)"
_EACH = "$lambda scan, network, device: (@activation(@logits(scan, network, n, device)) for n in range(len(@windows)))"
_MEAN = "$lambda each: reduce(lambda total, x: total + @stretch(x, total.shape[2:], @linear), each) / len(@windows)"
_THICK_SIDES = (
    "$lambda x, scan: [scan.shape[1 + axis] if axis == @thick_axis_0(scan) else n"
    " for axis, n in enumerate(x.shape[2:])]"
)
_INFERER = (
    "$lambda inputs, network: @as_logits(@back(@mean(@each(inputs[0].cpu(), network, inputs.device)), inputs[0]))"
)


def _normalizing(plan: Plan, first: Plan) -> list[Config]:
    """Every member gets the box of the `first`. One that does not crop takes its figures from the whole scan."""
    if plan.crop or not first.crop:
        return [*config.cropping(first), *config.normalization(plan)]
    crop = config.cropping(first)[0] | {"source_key": "scan"}
    return [step("CopyItemsd", names="scan"), *config.normalization(plan), crop]


def _member_ids(number: int, plan: Plan, first: Plan, recorded: Sequence[Config]) -> Config:
    """The ids that follow from one member's plan, each with its `number` at the end."""
    ids, function = config.resampling(plan)
    ids |= config.levels(plan)
    ids["normalization"] = stock.chain(*_normalizing(plan, first))
    ids["resampling"] = stock.chain(step("Lambdad", func=function), *recorded)
    ids["windows"] = config.windows(plan)
    references = re.compile(rf"@({'|'.join(ids)})\b")
    renamed = json.loads(references.sub(rf"@\1_{number}", json.dumps(ids)))
    return {f"{name}_{number}": value for name, value in renamed.items()}


def ensemble_config(plans: Sequence[Plan], recorded: Sequence[Sequence[Config]], closing: Sequence[Config]) -> Config:
    """The task's ids. Each member has its own `recorded` preprocessing, and all share the `closing` postprocessing."""
    first = plans[0]
    ids: Config = {}
    for number, plan in enumerate(plans):
        ids |= _member_ids(number, plan, first, recorded[number])
    numbers = range(len(plans))
    ids |= {
        "normalizations": [f"@normalization_{number}" for number in numbers],
        "resamplings": [f"@resampling_{number}" for number in numbers],
        "windows": [f"@windows_{number}" for number in numbers],
        "linear": config.linear_mode(first),
        "stretch": config.STRETCH,
        "prepared": _PREPARED,
        "logits": _LOGITS,
        "activation": "$lambda x: x.sigmoid_()" if first.regions else "$lambda x: x.softmax(1)",
        "each": _EACH,
        "mean": _MEAN,
        "as_logits": "$lambda x: x.logit_(1e-7)" if first.regions else "$lambda x: x.clamp_(min=1e-30).log_()",
        "inferer": _INFERER,
    }
    sliced = "x"
    if "thick_axis_0" in ids:
        ids["thick_sides"] = _THICK_SIDES
        sliced = "@stretch(x, @thick_sides(x, scan), 'nearest-exact')"
    ids["back"] = f"$lambda x, scan: @stretch({sliced}, scan.shape[1:], @linear)"
    return ids | config.around_inferer(first, [step("Lambdad", func=_STACK)], [], closing)
