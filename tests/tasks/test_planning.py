import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from monai_ext.cases.scans.extents import label_extents
from monai_ext.cases.scans.statistics import CaseStatistics
from monai_ext.errors import SettingError
from monai_ext.losses import AllHeadsLoss, PooledDiceCELoss
from monai_ext.tasks.segmentation import Plan
from monai_ext.tasks.segmentation.planning.laterality import Positions
from monai_ext.tasks.segmentation.planning.recipes import DEFAULT_WORK, Request, sized
from monai_ext.tasks.segmentation.planning.sizing import Fingerprint, flat_axis, native_spacing
from monai_ext.tasks.segmentation.planning.trials import on_meta
from monai_ext.utils.memory import GB, PeakBytes
from monai_ext.volumes.preprocessing import normalized, with_levels


def triples(values):
    return st.tuples(values, values, values)


def plan_for(spacings, shapes, memory=None, work=None, channels=1, labels=2, thickness=0, **given):
    data = Fingerprint(np.array(spacings, float), np.array(shapes, float), thickness)
    spacing, names = native_spacing(data), {f"l{value}": value for value in range(labels)}
    outline = Plan(names, ["c"] * channels, spacing, [{"kind": "none"}] * channels, [1] * 3, "", {})
    outline.flat_axis = flat_axis(data, spacing)
    return sized(outline, Request(data, memory and memory * GB, work, **given))


def step(plan, count):
    network = on_meta(plan).half()
    optimizer = plan.make_optimizer(network.parameters(), 0.01)
    image = torch.empty(count, len(plan.channels), *plan.network_patch, device="meta", dtype=torch.half)
    output = network(image)
    AllHeadsLoss(PooledDiceCELoss())(output, torch.empty_like(image[:, :1], dtype=torch.uint8)).backward()
    optimizer.step()
    return network.eval()(image[:1, :, ...]) if count == 1 else None


@settings(max_examples=20)
@given(
    triples(st.integers(1, 600) | st.integers(1, 12)),
    triples(st.sampled_from([0.3, 0.7, 1.0, 2.5, 6.0])),
    st.sampled_from([None, "UNet", "DynUNet", "SegResNet"]),
    st.sampled_from([(None, 1e7), (None, DEFAULT_WORK), (8, None)]),
)
def test_whatever_is_planned_builds_and_trains(shape, spacing, name, budget):
    plan = plan_for([spacing] * 9, [shape] * 9, *budget, network_name=name)
    assert step(plan, 1).shape == (1, 2, *plan.network_patch)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("SegResNet", {"init_filters": 16}),
        ("SegResNetDS", {"dsdepth": 3}),
        ("SwinUNETR", {"feature_size": 12}),
        ("VNet", {}),
    ],
)
def test_a_stock_network_gets_a_patch_that_fits_it(name, arguments):
    plan = plan_for([[1, 1, 1]], [[35, 50, 13]], work=DEFAULT_WORK, network_name=name, network_args=arguments)
    assert step(plan, 1).shape == (1, 2, *plan.patch_size)


@pytest.mark.parametrize(
    "arguments",
    [{"norm": "instance"}, {"heads": 2, "norm": "batch"}, {"strides": [2]}, {"blocks": [1, 2]}, {"kernels": [3] * 5}],
)
def test_arguments_without_a_name_change_the_planned_network(arguments):
    plan = plan_for([[1, 1, 1]], [[32] * 3], work=DEFAULT_WORK, network_args=arguments)
    assert plan.network_name == "ResidualUNet" and arguments.items() <= plan.network_args.items()
    assert step(plan, 1).shape == (1, 2, *plan.patch_size)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dropout": 0.1}, "has dropout, which ResidualUNet does not take.* --network_name UNet"),
        ({"channels": [4, 8]}, "has channels"),
        ({"feature": [4, 8]}, "The nearest is features"),
        ({"features": 8}, "features in network_args must be a list"),
        ({"norm": ["group", {"num_groups": 2}]}, "norm must be one of"),
    ],
)
def test_arguments_of_another_network_are_refused(arguments, message):
    with pytest.raises(SettingError, match=message):
        plan_for([[1, 1, 1]], [[32] * 3], work=DEFAULT_WORK, network_args=arguments)


def test_thick_slices_are_pooled_last_and_very_thick_ones_are_2d():
    plan = plan_for([[0.6, 0.6, 3.6]] * 30, [[320, 320, 20]] * 30, 8)
    assert plan.network_args["strides"][:3] == [[2, 2, 1], [2, 2, 1], [2, 2, 2]]
    assert plan.network_args["kernels"][:3] == [[3, 3, 1], [3, 3, 1], [3, 3, 3]]
    assert plan_for([[0.5, 8, 0.5]], [[300, 12, 300]], work=DEFAULT_WORK).patch_size[1] == 1


def test_a_short_run_takes_larger_voxels_while_the_labels_stay_thick_enough():
    def spacing(thickness):
        return plan_for([[0.8, 0.8, 2.5]], [[512, 512, 150]], work=DEFAULT_WORK, thickness=thickness).spacing

    assert spacing(3) == [0.8, 0.8, 2.5] and 1.8 < spacing(12)[0] <= 2 and spacing(12)[2] == 2.5 < spacing(60)[2]
    large = plan_for([[1, 1, 1]], [[256] * 3], work=DEFAULT_WORK, thickness=60, patch_size=[128] * 3)
    assert large.spacing == [1, 1, 1]


def test_a_set_batch_gives_one_short_plan_on_any_number_of_devices():
    data = [[1, 1, 1]] * 9, [[90, 90, 90]] * 9
    one, two = (plan_for(*data, work=DEFAULT_WORK, batch_share=8 // count, spread=count) for count in (1, 2))
    assert one.identity() == two.identity() and one.steps == two.steps


def test_set_sizes_may_take_more_of_a_large_gpu_than_is_planned_for():
    data = [[1] * 3] * 9, [[400] * 3] * 9
    plan = plan_for(*data, 24, patch_size=[256] * 3, capacity=80 * GB)
    assert plan.batch_share == 2 and 24 < plan.memory_gb < 80


def test_memory_sizes_the_plan_and_what_cannot_fit_is_refused():
    ct = [[0.8, 0.8, 1.5]] * 100, [[512, 512, 300]] * 100
    small, large, many = (plan_for(*ct, memory, labels=labels) for memory, labels in ((8, 3), (24, 3), (24, 118)))
    voxels = [plan.batch_share * math.prod(plan.patch_size) for plan in (small, many, large)]
    assert voxels == sorted(set(voxels)) and small.memory_gb <= 8
    for plan in (large, many):
        with PeakBytes() as counter:
            step(plan, plan.batch_share)
        assert 0.7 * plan.memory_gb < counter.peak / GB < plan.memory_gb <= 24
    with pytest.raises(SettingError, match=r"needs about .* GB, and there are 8. Lower patch_size"):
        plan_for(*ct, 8, patch_size=[256, 256, 192])


# ResEnc L would put most of the first two into each batch. For the third, the plain U-Net fits 3 patches, and ours 2.
EXCEPTIONS = {("msd_hippocampus", 24), ("dsb2018_nuclei", 24), ("liver_ivim_mr", 8)}


def test_the_plans_are_near_nnunets(real_data):
    ratios = {}
    for known in json.loads((real_data / "nnunet_plans.json").read_text())["datasets"]:
        if "fingerprint" not in known:
            continue
        spacings, shapes = (known["fingerprint"][key] for key in ("spacings", "shapes_after_crop"))
        for memory, preset in ((8, "default"), (24, "resenc_l")):
            configurations = known["computed_2_8_1"][preset]
            theirs = configurations.get("3d_fullres") or configurations["2d"]
            ours = plan_for(spacings, shapes, memory, None, len(known["channels"]), known["labels_with_background"])
            spacing = [ours.spacing[axis] for axis in known["transpose_forward"] if axis != ours.flat_axis]
            assert spacing == pytest.approx(theirs["target_spacing"], rel=1e-3), known["name"]
            voxels = ours.batch_share * math.prod(ours.patch_size)
            ratios[known["name"], memory] = voxels / theirs["batch"] / math.prod(theirs["patch"])
            print(
                known["name"], memory, ours.patch_size, ours.batch_share, ours.memory_gb, ratios[known["name"], memory]
            )
    assert {key for key, ratio in ratios.items() if not 0.7 <= ratio <= 1.5} == EXCEPTIONS and len(ratios) == 16


def positions(*boxes):
    """Of labels 1, 2, ... that are each a box (left, right, front, back), in cases that lie a little apart."""
    all_stats = []
    for shift in range(5):
        label_map = np.zeros((60, 40, 4), np.uint8)
        for value, (left, right, front, back) in enumerate(boxes, 1):
            label_map[left + 3 * shift : right + 3 * shift, front:back] = value
        values, counts = (part.tolist() for part in np.unique(label_map, return_counts=True))
        boxes_found = label_extents(label_map, values)[0]
        all_stats.append(
            CaseStatistics(shape=[60, 40, 4], spacing=[1, 1, 1], values=values, counts=counts, boxes=boxes_found)
        )
    return Positions(all_stats, range(1, len(boxes) + 1))


KIDNEYS, SPINE = [(5, 12, 20, 28), (28, 36, 20, 28)], (17, 23, 25, 35)


@pytest.mark.parametrize(
    ("boxes", "pairs"),
    [
        (KIDNEYS, [[1, 2]]),
        ([SPINE, *KIDNEYS, (12, 15, 5, 8), (25, 28, 5, 8)], [[2, 3], [4, 5]]),
        ([(15, 25, 2, 10), SPINE], []),
        ([(20, 26, 2, 10)], []),
        ([(38, 44, 2, 10)], None),  # one kidney alone, whose twin is background
        ([(20, 40, 10, 30), (23, 37, 13, 27), (8, 19, 11, 29)], None),  # a heart's wall, and its two chambers
        ([(2, 20, 2, 18), (32, 38, 4, 10)], None),
        ([SPINE, *KIDNEYS, (0, 16, 2, 18)], None),
    ],
)
def test_sides_are_found_from_where_the_labels_lie(boxes, pairs):
    assert positions(*boxes).left_and_right() == pairs


def mirrored_pairs(count):
    """Labels n and n + 1 lie opposite each other, in a row of their own. Some cases lack the first pair."""
    boxes = [[[left, left + 4], [5 * row, 5 * row + 4], [0, 4]] for row in range(count) for left in (2, 14)]
    values = list(range(1, 2 * count + 1))
    sizes = {"shape": [20, 5 * count, 4], "spacing": [1, 1, 1], "counts": [64] * 2 * count}
    return Positions([CaseStatistics(values=values[n:], boxes=boxes[n:], **sizes) for n in (0, 0, 2)], values)


def test_many_labels_find_their_twins_and_too_many_are_not_compared(monkeypatch):
    assert mirrored_pairs(150).left_and_right() == [[value, value + 1] for value in range(1, 300, 2)]
    monkeypatch.delattr(Positions, "order")
    most = mirrored_pairs(2047)
    assert most.left_and_right() is None and most.has_order(1) and most.twins() == []


@given(st.lists(st.integers(-1000, 2000), min_size=1, max_size=50))
def test_an_equalized_ct_keeps_all_values_apart(foreground):
    plain = {"kind": "ct", "low": -500.0, "high": 1500.0, "mean": 0.0, "std": 300.0}
    rule = with_levels(plain, np.array(foreground, float))
    steps = np.diff(normalized(np.arange(-500, 1501, 10), rule)) * rule["std"]
    assert (steps > 2.49).all() and steps.sum() == pytest.approx(2000, rel=1e-4)
    assert normalized(np.array(foreground), rule).mean() == pytest.approx(0, abs=0.2)


def test_equalizing_spreads_the_common_values():
    plain = {"kind": "ct", "low": 0.0, "high": 800.0, "mean": 0.0, "std": 1.0}
    rule = with_levels(plain, np.array([0, 10, 20, 30, 40, 50, 60, 70, 800.0]))
    values = normalized(np.array([-5, 10, 15, 70, 900]), rule) * rule["std"] + rule["mean"]
    assert values == pytest.approx([0, 77.5, 116.25, 542.5, 800], abs=0.01)
