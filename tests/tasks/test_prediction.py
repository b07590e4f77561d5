"""Slab-wise prediction, against MONAI's sliding window and torch's interpolation of the whole volume."""

import dataclasses
import logging

import nibabel as nib
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.inferers import SlidingWindowInferer
from monai.transforms import AsDiscrete

from monai_ext.errors import SettingError
from monai_ext.inferers import progress
from monai_ext.io.geometry import Grid
from monai_ext.networks import NnUNet, ResidualUNet
from monai_ext.tasks.segmentation import LabelMapInferer, Plan, RestoreLabelMapd
from monai_ext.tasks.segmentation.prediction import decoding
from monai_ext.tasks.segmentation.prediction.certainty import Certainty
from monai_ext.tasks.segmentation.prediction.components import keep_largest
from monai_ext.tasks.segmentation.prediction.inferer import predict_labels
from monai_ext.tasks.segmentation.prediction.windows import Room, windows_over

LABELS = {"background": 0, "a": 1, "left": 4, "right": 300}
PLAN = Plan(LABELS, ["c"], [1] * 3, [{"kind": "none"}], [6, 4, 8], "", {}, recipe="short")


def triples(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


def network_of(outputs, axes=3, seed=0):
    torch.manual_seed(seed)
    return getattr(torch.nn, f"Conv{axes}d")(1, outputs, 3, padding=1).requires_grad_(False)


def smooth(shape):
    torch.manual_seed(1)
    return F.interpolate(3 * torch.randn(1, 1, 4, 4, 4), shape, mode="trilinear")


def noted(plan, image, target, spacing=(1, 1, 1)):
    box = [[0, side] for side in target]
    return plan.preprocessing.as_item(image[0], Grid(target, 1, np.diag([*spacing, 1.0])), box)["image"][None]


def assert_wins(labels, logits, values):
    """Each voxel's label has the largest logit, or one that ties with it."""
    channels = torch.searchsorted(torch.tensor(values), labels.long())
    torch.testing.assert_close(logits.gather(1, channels), logits.amax(1, keepdim=True), atol=2e-5, rtol=0)


@pytest.fixture(autouse=True)
def _thin_slabs(monkeypatch):
    monkeypatch.setattr(decoding, "_SLAB_VALUES", 1)


@settings(max_examples=40)
@given(triples(1, 22), triples(1, 25), st.sampled_from([0, 0.25, 0.5]), st.sampled_from([1e-7, 1.0]))
def test_any_shapes_and_any_memory_give_the_whole_volumes_result(shape, target, overlap, memory):
    image, network = smooth(shape), network_of(4)
    windows = SlidingWindowInferer(PLAN.patch_size, 3, overlap, "gaussian")
    logits = windows(image, network)
    expected = F.interpolate(logits, target, mode="trilinear")
    assert_wins(
        LabelMapInferer(PLAN, windows, memory)(noted(PLAN, image, target), network), expected, PLAN.table.values
    )
    taps = [decoding.Taps.between(*sides) for sides in zip(shape, target, strict=True)]
    assert_wins(decoding.decode_logits(logits[0], PLAN.decoder(), taps)[None], expected, PLAN.table.values)


def test_mirroring_exchanges_left_and_right():
    plan = dataclasses.replace(PLAN, mirror_axes=[2], swapped_labels=[["left", "right"]])
    image, network, windows = smooth((13, 9, 20)), network_of(4), SlidingWindowInferer(PLAN.patch_size, 2, 0.5)

    def mirrored(x):
        same = sum(network(x.flip(dims)).flip(dims) for dims in ([], [4]))
        return (same + sum(network(x.flip(dims)).flip(dims) for dims in ([2], [2, 4]))[:, [0, 1, 3, 2]]) / 4

    assert_wins(LabelMapInferer(plan, windows, 1e-7)(image, network), windows(image, mirrored), plan.table.values)


@pytest.mark.parametrize("swapped", [[], [["l2", "l5"]]])
@pytest.mark.parametrize("is_ours", [False, True])
def test_features_are_blended_where_they_are_fewer_than_the_labels(swapped, is_ours):
    labels = {f"l{value}": value for value in range(9)}
    plan = dataclasses.replace(PLAN, labels=labels, mirror_axes=[2], swapped_labels=swapped)
    torch.manual_seed(0)
    theirs = NnUNet(3, 1, 9, [3, 4], [[3] * 3] * 2, [[1] * 3, [2] * 3], [1, 1], [1])
    network = (ResidualUNet(3, 1, 9, [3, 4], [2]) if is_ours else theirs).eval().requires_grad_(False)
    image, windows = smooth((13, 9, 20)), SlidingWindowInferer(PLAN.patch_size, 2, 0.5, "gaussian")

    def mirrored(x):
        versions = [network(x.flip(dims)).flip(dims) for dims in ([], [4])]
        versions += [network(x.flip(dims)).flip(dims)[:, [0, 1, 5, 3, 4, 2, 6, 7, 8]] for dims in ([2], [2, 4])]
        return sum(versions) / 4 if swapped else sum(versions[:2]) / 2

    assert windows_over(image, plan, network, windows, Room.on(image.device, None)).channels == (6 if swapped else 3)
    expected = F.interpolate(windows(image, mirrored), (17, 9, 15), mode="trilinear")
    assert_wins(LabelMapInferer(plan, windows, 1e-7)(noted(plan, image, (17, 9, 15)), network), expected, range(9))


@pytest.mark.parametrize("change", ["hook", "head"])
def test_a_changed_network_is_run_as_it_is(change):
    plan = dataclasses.replace(PLAN, labels={f"l{value}": value for value in range(9)})
    network = ResidualUNet(3, 1, 9, [3, 4], [2])
    if change == "hook":
        network.register_forward_hook(lambda _, __, logits: -logits)
    else:
        network.heads[0] = torch.nn.Sequential(torch.nn.Tanh(), network.heads[0])
    network.eval().requires_grad_(False)
    image, windows = smooth((13, 9, 20)), SlidingWindowInferer(PLAN.patch_size, 2, 0.5)
    assert_wins(LabelMapInferer(plan, windows)(image, network), windows(image, network), range(9))


@pytest.mark.parametrize(("most", "batches"), [(2, [4, 2]), (1, [4, 2, 1]), (0, [4, 2, 1])])
def test_fewer_windows_are_tried_when_memory_runs_out(most, batches):
    image, network, windows = smooth((6, 12, 20)), network_of(4), SlidingWindowInferer(PLAN.patch_size, 4, 0.5)
    seen = []

    def short_of_memory(batch):
        seen.append(len(batch))
        if len(batch) > most:
            raise RuntimeError("GET was unable to find an engine to execute this computation")
        return network(batch)

    if most:
        assert_wins(LabelMapInferer(PLAN, windows)(image, short_of_memory), windows(image, network), PLAN.table.values)
    else:
        with pytest.raises(RuntimeError, match="GET was unable"):
            LabelMapInferer(PLAN, windows)(image, short_of_memory)
    assert seen[: len(batches)] == batches


def test_a_batch_follows_the_free_memory(monkeypatch):
    windows = SlidingWindowInferer([160, 192, 192], 4)
    image = torch.empty(1, 1, 300, 300, 300, device="meta")
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: False)
    batches = []
    for free in (8, 24, 80):
        monkeypatch.setattr(f"{windows_over.__module__}.free_bytes", lambda _, free=free: free * 2**30)
        batches.append(windows_over(image, PLAN, None, windows, Room.on(image.device, None)).batch)
    assert batches == [1, 3, 4]
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    monkeypatch.setattr(f"{windows_over.__module__}.total_bytes", lambda _: 24 * 2**30)
    assert windows_over(image, PLAN, None, windows, Room.on(image.device, None)).batch == 3


def test_the_log_counts_each_window_once(monkeypatch, caplog):
    monkeypatch.setattr(progress, "_LOG_SECONDS", -1)
    with caplog.at_level(logging.INFO, progress.logger.name):
        LabelMapInferer(PLAN, SlidingWindowInferer(PLAN.patch_size, 1, 0.5), 1e-7)(smooth((12, 8, 16)), network_of(4))
    assert "Window 13 of 27" in caplog.text and caplog.messages[-1].startswith("Window 27 of 27")


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_cudnn_is_tuned_for_windows_unless_determinism_is_asked_for(is_deterministic, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", is_deterministic)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: False)
    seen = set()
    network = network_of(4)
    network.register_forward_hook(lambda *_: seen.add(torch.backends.cudnn.benchmark))
    LabelMapInferer(PLAN, SlidingWindowInferer(PLAN.patch_size))(smooth((6, 4, 8)), network)
    assert seen == {not is_deterministic} and not torch.backends.cudnn.benchmark


def test_thick_slices_go_one_by_one_and_are_not_blended():
    plan = dataclasses.replace(PLAN, flat_axis=1, patch_size=[6, 1, 8])
    image, network = smooth((13, 5, 20)), network_of(4, axes=2)
    slices = SlidingWindowInferer([6, 8], 2, 0.5)(image[0].movedim(2, 0), network).movedim(0, 2)[None]
    expected = F.interpolate(slices, (20, 5, 11), mode="trilinear").repeat_interleave(2, 3)
    inferer = LabelMapInferer(plan, SlidingWindowInferer(plan.patch_size, 2, 0.5))
    assert_wins(inferer(noted(plan, image, (20, 10, 11), (1, 9, 1)), network), expected, plan.table.values)


def test_regions_are_painted_in_their_order():
    plan = dataclasses.replace(PLAN, regions={"whole": [1, 4], "core": [4]}, painted=[1, 4])
    image, network, windows = smooth((13, 9, 20)), network_of(2), SlidingWindowInferer(PLAN.patch_size, 2, 0.5)
    whole, core = F.interpolate(windows(image, network), (20, 7, 31), mode="trilinear")[0] > 0
    found = LabelMapInferer(plan, windows, 1e-7)(noted(plan, image, (20, 7, 31)), network)[0, 0]
    assert torch.equal(found, torch.where(core, 4, whole.int()).to(found.dtype)) and len(found.unique()) == 3


def test_other_windows_are_run_as_they_are_and_the_flips_can_be_turned_off():
    plan = dataclasses.replace(PLAN, mirror_axes=[2], swapped_labels=[["left", "right"]])
    image, network = smooth((5, 9, 20)), network_of(4)
    windows = SlidingWindowInferer(PLAN.patch_size, 2, 0.5, cval=3.0)
    torch.testing.assert_close(LabelMapInferer(plan, windows, axes=[])(image, network), windows(image, network))


@pytest.mark.parametrize("regions", [{}, {"whole": [1, 4], "core": [4]}])
def test_probabilities_and_a_stock_argmax_give_the_labels_of_the_logits(regions, tmp_path):
    plan = dataclasses.replace(PLAN, regions=regions, painted=[1, 4] if regions else None)
    nib.save(nib.Nifti1Image(np.zeros((5, 6, 7), np.uint8), np.eye(4)), tmp_path / "scan.nii")
    logits = torch.randn(len(plan.outputs), 5, 6, 7, generator=torch.Generator().manual_seed(0))
    forms = (
        [logits.sigmoid(), (logits > 0).float()] if regions else [logits.softmax(0), AsDiscrete(argmax=True)(logits)]
    )
    first, *others = (
        RestoreLabelMapd(plan)({"path": tmp_path / "scan.nii", "pred": pred})["pred"] for pred in (logits, *forms)
    )
    assert first.unique().tolist() == ([0, 1, 4] if regions else [0, 1, 4, 300])
    assert all(torch.equal(first, other) for other in others)
    with pytest.raises(SettingError, match="got 3 of something else"):
        RestoreLabelMapd(plan)({"path": tmp_path / "scan.nii", "pred": torch.zeros(3, 5, 6, 7)})


def test_an_ensemble_averages_probabilities_across_grids():
    images, target, members, total = [smooth((13, 9, 20)), smooth((21, 6, 33))], (17, 9, 15), [], 0
    for seed, (image, size) in enumerate(zip(images, ([6, 4, 8], [8, 8, 4]), strict=True)):
        network, windows = network_of(4, seed=seed), SlidingWindowInferer(size, 2, 0.5, "gaussian")
        members.append(windows_over(image, PLAN, network, windows, Room.on(image.device, None)))
        total = total + F.interpolate(windows(image, network).softmax(1), (13, 9, 20), mode="trilinear")
    expected = F.interpolate(total, target, mode="trilinear")
    plan = dataclasses.replace(PLAN)
    plan.join([PLAN])
    plan = LabelMapInferer(plan, windows, axes=[]).plan
    assert_wins(predict_labels(members, plan, (target, -1), 100, Certainty(4, False)), expected, PLAN.table.values)


def test_only_the_chosen_labels_lose_their_smaller_parts():
    assert keep_largest(np.array([[1, 0, 1, 1, 2, 0, 2, 2]]), [1, 3]).tolist() == [[0, 0, 1, 1, 2, 0, 2, 2]]
