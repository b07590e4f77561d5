import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from monai.data import MetaTensor
from monai.metrics import compute_dice, compute_hausdorff_distance, compute_iou, compute_surface_dice
from scipy.ndimage import binary_erosion
from scipy.spatial.distance import cdist

from monai_ext.datasets.synthetic.phantoms import PHANTOM_LABELS, make_phantom
from monai_ext.errors import DataError
from monai_ext.metrics import LabelScores, label_dice, label_scores, surface_scores
from monai_ext.regions import Regions

NAMES = {"background": 0, "liver": 5, "rib": 117}
MAPS = arrays(np.uint8, (3, 4), elements=st.sampled_from([0, 5, 117, 200]))


def ratio(above, below):
    return above / below if below else math.nan


@given(MAPS, MAPS, st.sampled_from([np.uint8, np.uint16, np.int64, np.float32]))
def test_scores_equal_their_definitions(pred, label, dtype):
    scores = label_scores(pred.astype(dtype), label.astype(dtype)[None], NAMES, spacing=(2, 5), ignore_label=200)
    for name in ("liver", "rib"):
        p, t = (pred == NAMES[name]) & (label != 200), label == NAMES[name]
        both, n_p, n_t = (p & t).sum(), p.sum(), t.sum()
        expected = [ratio(2 * both, n_p + n_t), ratio(both, (p | t).sum()), ratio(both, n_p or n_t), ratio(both, n_t)]
        np.testing.assert_allclose([values[name] for values in scores.values()], [*expected, n_p / 100, n_t / 100])


def test_agrees_with_monai_on_organs():
    pred, label, spacing = make_phantom(0, (80, 70, 60))[1], make_phantom(1, (80, 70, 60))[1], (0.8, 1.0, 2.5)
    p, t = (torch.tensor(np.stack([x == v for v in PHANTOM_LABELS.values()]))[None] for x in (pred, label))
    ours = label_scores(pred, label, PHANTOM_LABELS) | surface_scores(pred, label, PHANTOM_LABELS, spacing, 2.1)
    stock = {
        "dice": compute_dice(p, t, include_background=False),
        "iou": compute_iou(p, t, include_background=False),
        "hd95": compute_hausdorff_distance(p, t, percentile=95, spacing=spacing),
        "surface_dice": compute_surface_dice(p, t, [2.1] * 4, spacing=spacing),
    }
    for kind, values in stock.items():
        np.testing.assert_allclose(list(ours[kind].values()), values[0], rtol=1e-5)


def test_absent_labels_are_left_out_and_invented_ones_score_zero():
    metric = LabelScores({**NAMES, "never": 9}, surface_tolerance=1.0)
    metric.update((torch.tensor([[[5, 5, 0]], [[5, 117, 0]]]), torch.tensor([[[5, 0, 0]], [[5, 0, 0]]])))
    scores = metric.compute()
    assert scores["dice_liver"] == pytest.approx(5 / 6) and scores["dice"] == pytest.approx(5 / 12)
    assert scores["dice_rib"] == scores["surface_dice_rib"] == 0
    assert math.isnan(scores["dice_never"]) and math.isnan(scores["hd95_never"]) and scores["hd95_rib"] == 3
    assert [row["dice"] for row in metric.rows()] == pytest.approx([2 / 3, 1 / 2])


@pytest.mark.parametrize("channels", [3, 118])
@pytest.mark.parametrize("decollated", [False, True])
def test_logits_score_like_their_label_maps(channels, decollated):
    torch.manual_seed(0)
    values, logits = torch.tensor([0, 5, 117]), torch.randn(2, channels, 9, 9)
    logits[:, values if channels > 3 else slice(None)] += 9
    label = MetaTensor(values[torch.randint(3, (2, 1, 9, 9))], affine=torch.diag(torch.tensor([2.0, 3, 1, 1])))
    pred = logits.argmax(1) if channels > 3 else values[logits.argmax(1)]
    metric = LabelScores(NAMES)
    metric.update((list(logits), [label[0], label[1]]) if decollated else (logits, label))
    metric.compute()
    for row, ours, theirs in zip(metric.rows(), pred, label, strict=True):
        assert row["dice_rib"] == label_dice(ours, theirs, NAMES)["rib"]
        assert row["volume_rib"] == pytest.approx(int((ours == 117).sum()) * 0.006)


def test_probabilities_and_other_shapes_are_refused():
    with pytest.raises(DataError, match="fractional"):
        label_dice(torch.full((2, 2), 0.5), torch.zeros(2, 2), NAMES)
    with pytest.raises(DataError, match="one shape"):
        label_dice(torch.zeros(2, 3), torch.zeros(3, 2), NAMES)


@pytest.mark.parametrize("axis", range(3))
def test_one_slice_is_scored_as_monai_scores_a_2d_image(axis):
    pred, label = (make_phantom(seed, (40, 36, 12))[1][..., 6] for seed in (0, 1))
    p, t = (torch.tensor(np.stack([x == 0, x == 1]))[None] for x in (pred, label))
    metric, spacing = LabelScores({"organ": 1}, surface_tolerance=2.0), np.insert([0.8, 1.5], axis, 5)
    affine = torch.tensor(np.diag([*spacing, 1]))
    metric.update([[MetaTensor(np.expand_dims(x, (0, axis + 1)), affine=affine)] for x in (pred, label)])
    scores = metric.compute()
    assert scores["hd95"] == pytest.approx(compute_hausdorff_distance(p, t, percentile=95, spacing=(0.8, 1.5)).item())
    assert scores["surface_dice"] == pytest.approx(compute_surface_dice(p, t, [2.0], spacing=(0.8, 1.5)).item())


@pytest.mark.parametrize("are_regions", [False, True])
def test_overlapping_and_unknown_labels_are_scored_one_by_one(are_regions):
    rng = np.random.default_rng(0)
    count = 26 if are_regions else 3
    names = {f"s{number}": 2 * number + 1 for number in range(count)}
    masks = rng.random((count, 7, 6, 5)) < 0.4
    label = (masks * np.reshape(list(names.values()), (-1, 1, 1, 1))).max(0)
    pairs = zip(masks, names.values(), strict=True)
    covered = [(value, index) for mask, value in pairs for index in np.flatnonzero(mask & (label != value))]
    pred = rng.choice([0, *names.values()], (1, *label.shape))
    predicted = np.stack([pred[0] == value for value in names.values()])
    if are_regions:
        predicted = rng.random(masks.shape) < 0.4
        pred = np.stack([np.tensordot(2 ** np.arange(len(part)), part, 1) for part in np.split(predicted, [24])])
    regions = Regions({name: [value] for name, value in names.items()}) if are_regions else None
    metric = LabelScores(names, surface_tolerance=1, regions=regions)
    batch = [{"covered": torch.tensor(covered), "unknown": torch.arange(count) == 1}]
    scores = metric.case_scores(metric.measure([torch.tensor(pred)], [torch.tensor(label)[None]], batch).numpy())
    for name, ours, theirs in zip(names, predicted.view(np.uint8), masks.view(np.uint8), strict=True):
        alone = label_scores(ours, theirs, {name: 1}) | surface_scores(ours, theirs, {name: 1}, [1, 1, 1])
        for kind, values in alone.items():
            assert scores[f"{kind}_{name}"][0] == pytest.approx(np.nan if name == "s1" else values[name], nan_ok=True)
    assert scores["invented"] == scores["missed"] == 0


@pytest.mark.parametrize("regions", [None, Regions({"organ": [1]}, [1])])
@pytest.mark.parametrize("is_stated", [False, True])
def test_voxel_sizes_of_a_tilted_scan(regions, is_stated):
    affine = torch.tensor([[2.0, 0, 0, 0], [0, 3, 3, 0], [0, 0, 4, 0], [0, 0, 0, 1]])
    label = torch.zeros(1, 6, 6, 6)
    label[0, 1, 1, 1] = 1
    pred = label.roll((-1, 1), (2, 3))  # straight up, from one slice to the next
    case = {}
    if is_stated:
        case = {"spacing": torch.tensor([2.0, 3, 5]), "voxel_edges": affine[:3, :3].T}
    else:
        label = MetaTensor(label, affine=affine)
    metric = LabelScores({"organ": 1}, surface_tolerance=1.0, regions=regions)
    scores = metric.summarize(["a"], metric.measure([pred], [label], [case]).numpy())
    assert scores["true_volume_organ"] == pytest.approx(0.024)
    assert scores["hd95"] == 4


@given(st.integers(0, 2**16), st.floats(-3, 3), st.sampled_from([0.02, 0.3]))
def test_distances_on_a_sheared_grid_are_those_between_points_in_space(seed, shear, density):
    edges = np.array([[0.7, 0, 0], [0, 0.9, 0], [0, shear, 1.1]])
    masks = np.random.default_rng(seed).random((2, 7, 8, 9)) < density
    masks[:, 3, 3, 3] = True
    ours, theirs = (np.argwhere(mask & ~binary_erosion(mask)) @ edges for mask in masks)
    distances = cdist(ours, theirs)
    sides = distances.min(0), distances.min(1)
    scores = surface_scores(*masks.astype(np.uint8), {"organ": 1}, edges, tolerance=1.23)
    assert scores["hd95"]["organ"] == pytest.approx(max(np.percentile(side, 95) for side in sides), rel=2e-3)
    assert scores["surface_dice"]["organ"] == pytest.approx(np.mean(np.concatenate(sides) <= 1.23))


def test_a_miss_on_a_sheared_grid_has_its_longest_diagonal():
    edges = np.array([[1, 0, 0], [0, 1, 0], [0, -1, 1]])
    scores = surface_scores(np.zeros((2, 3, 6)), np.ones((2, 3, 6)), {"organ": 1}, edges)
    assert scores["hd95"]["organ"] == 11  # the length of (2, 3 + 6, 6)


def test_a_truth_in_overlapping_channels_is_refused():
    label = torch.tensor([[0, 0, 0], [1, 1, 0], [1, 0, 0]])
    with pytest.raises(DataError, match="set in several channels"):
        LabelScores({"whole": 1, "core": 2}).update([[label], [label]])
