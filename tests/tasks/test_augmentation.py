import dataclasses

import numpy as np
import pytest
import torch
from scipy import ndimage

from monai_ext.tasks.segmentation import Plan, PlannedPatchd, RandAugmentd, make_augmentation
from monai_ext.volumes.augmentation import PROBABILITIES

SIZE, MIDDLE = (12, 10, 8), np.s_[..., 2:14, 2:12, 1:9]


def batch(count=1, channels=1):
    torch.manual_seed(0)
    return {"image": torch.randn(count, channels, 17, 14, 10), "label": torch.randint(5, (count, 1, 17, 14, 10)).byte()}


def only(*names, size=SIZE, **options):
    return RandAugmentd(size, probabilities={name: float(name in names) for name in PROBABILITIES}, **options)


def test_a_sample_depends_on_its_seed_alone_and_the_input_stays():
    data, transform = batch(6, 2), RandAugmentd(SIZE, 1, [0, 2], [[1, 2]], dict.fromkeys(PROBABILITIES, 0.6))
    together = transform.batch(data, range(6))
    for number in range(6):
        alone = transform.batch({key: value[number, None] for key, value in data.items()}, [number])
        torch.testing.assert_close(
            {key: value[number, None] for key, value in together.items()}, alone, atol=1e-4, rtol=0
        )
    torch.testing.assert_close(data, batch(6, 2))


def test_a_warp_is_scipys_and_rigid_in_mm():
    data, spacing = batch(), np.array([1.0, 1.5, 2.0])
    transform = only("rotation", spacing=spacing)
    warp, half = transform.draw(3, 1)["warp"], (np.array(SIZE) - 1) / 2
    in_mm = warp * spacing[:, None] / spacing
    np.testing.assert_allclose(in_mm @ in_mm.T, np.eye(3), atol=1e-12)
    for (key, ours), order in zip(transform.batch(data, [3]).items(), (1, 0), strict=True):
        offset = half + np.array([2, 2, 1]) - warp @ half
        expected = ndimage.affine_transform(data[key][0, 0], warp, offset, SIZE, order=order, mode="grid-constant")
        np.testing.assert_allclose(ours[0, 0], expected, atol=1e-4)


def test_thick_slices_are_never_mixed():
    image = torch.arange(10.0).expand(8, 1, 40, 40, 10)
    transform = only("rotation", "zoom", "blur", "low_resolution", spacing=[1, 1, 5])
    torch.testing.assert_close(transform.batch({"image": image, "label": image}, range(8))["image"], image[MIDDLE])


def test_left_and_right_change_places_only_under_that_flip():
    data, transform = batch(8), only(mirror_axes=[0, 1], swapped=[[1, 3]])
    flips = [transform.draw(seed, 1)["flips"] for seed in range(8)]
    for label, before, axes in zip(transform.batch(data, range(8))["label"], data["label"][MIDDLE], flips, strict=True):
        table = torch.tensor([0, 3, 2, 1, 4] if 0 in axes else range(5))
        assert torch.equal(label, table[before.flip([1 + axis for axis in axes]).long()].byte())
    assert {0 in axes for axes in flips} == {True, False}


def gamma(x, power):
    curved = ((x - x.min()) / np.ptp(x)) ** power
    return (curved - curved.mean()) / curved.std() * x.std() + x.mean()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("blur", lambda x, sigma: ndimage.gaussian_filter(x, sigma, mode="nearest", radius=3)),
        ("brightness", lambda x, factor: x * factor),
        ("contrast", lambda x, factor: ((x - x.mean()) * factor + x.mean()).clip(x.min(), x.max())),
        ("gamma", gamma),
        ("inverted_gamma", lambda x, power: -gamma(-x, power)),
    ],
)
def test_an_effect_has_its_formula(name, expected):
    data, transform = batch(4, 2), only(name)
    drawn = [transform.draw(seed, 2)[name] for seed in range(4)]
    for ours, before, values in zip(
        transform.batch(data, range(4))["image"], data["image"][MIDDLE].numpy(), drawn, strict=True
    ):
        for channel, x in enumerate(before):
            np.testing.assert_allclose(
                ours[channel], expected(x, values[channel]) if channel in values else x, atol=1e-4
            )
    assert any(drawn)


def test_noise_has_its_deviation_in_2d():
    transform, zeros = only("noise", size=(90, 90)), torch.zeros(1, 1, 90, 90)
    deviation = transform.draw(0, 1)["noise"][0][0]
    assert transform.batch({"image": zeros, "label": zeros}, [0])["image"].std() == pytest.approx(deviation, rel=0.05)


@pytest.mark.parametrize("flat_axis", [None, 1])
def test_a_planned_patch_is_warped_once_and_has_no_empty_corners(flat_axis):
    plan = dataclasses.replace(Plan.example(), patch_size=[12, 1 if flat_axis else 10, 8], flat_axis=flat_axis)
    augmentation = make_augmentation(plan, {name: float(name in ("rotation", "zoom")) for name in PROBABILITIES})
    cut = PlannedPatchd(plan, augmentation, foreground_prob=1).set_random_state(0)
    ramp = np.broadcast_to(np.arange(1.0, 41, dtype=np.float32)[:, None, None], (1, 40, 40, 40))
    scan = {"image": ramp, "label": np.ones(ramp.shape, np.uint8), "foreground": np.full((1, 1, 3), 20)}
    slopes = set()
    for _ in range(20):
        patch = cut(scan)
        augmented = augmentation(patch)
        assert augmented["label"].all() and torch.equal(augmented["image"], patch["image"])
        steps = patch["image"].diff(dim=1)
        assert steps.std() < 1e-4  # a ramp stays one
        slopes.add(round(float(steps.mean()), 3))
    assert len(slopes) > 15 and min(slopes) < 0.8 and max(slopes) > 1.1


def test_an_augmentation_of_another_kind_gets_a_margin():
    plan = Plan.example()
    assert PlannedPatchd(plan, [make_augmentation(plan)]).margin.tolist() == [4, 4, 4]
