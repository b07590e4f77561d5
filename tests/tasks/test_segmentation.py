import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from monai_ext.cases.scans.statistics import CaseStatistics
from monai_ext.tasks.segmentation import RandPatchd
from monai_ext.tasks.segmentation.planning.normalization import choose_normalization
from monai_ext.tasks.segmentation.planning.stock_networks import choose_strides
from monai_ext.volumes.patches import cut


def triples(values):
    return st.tuples(values, values, values)


@given(triples(st.integers(1, 700)), triples(st.sampled_from([0.4, 0.7, 1.0, 3.0, 6.0])))
def test_the_strides_of_a_stock_network_divide_its_patch(patch, spacing):
    assert not (patch % np.prod(choose_strides(patch, spacing), axis=0)).any()


def test_thick_slices_are_not_pooled_at_first():
    assert choose_strides((192, 192, 24), (0.6, 0.6, 3.0))[:3] == [[2, 2, 1], [2, 2, 1], [2, 2, 2]]


@pytest.mark.parametrize(
    ("name", "low", "kind"),
    [("CT", 0, "ct"), ("channel_0", -1000, "ct"), ("channel_0", 0, "volume"), ("T2", -1000, "volume")],
)
def test_ct_is_known_by_name_or_by_air(name, low, kind):
    (rule,) = choose_normalization([CaseStatistics(low=[low], foreground=[list(range(201))])], [name], None)
    assert rule["kind"] == kind and (kind != "ct" or (rule["low"], rule["high"], rule["mean"]) == (1, 199, 100))


@given(triples(st.integers(-9, 9)), triples(st.integers(1, 9)))
def test_cut_equals_slicing_a_padded_array(start, size):
    array = np.arange(1, 121).reshape(1, 4, 5, 6)
    window = tuple(slice(first + 20, first + 20 + length) for first, length in zip(start, size, strict=True))
    assert np.array_equal(cut(array, start, size)[0], np.pad(array[0], 20)[window])


def test_a_warped_patch_equals_scipys_and_is_rigid_in_mm():
    rng, spacing = np.random.RandomState(0), np.array([1.0, 1.5, 2.0])
    sample = {"image": rng.rand(1, 30, 24, 20).astype(np.float32), "label": rng.randint(9, size=(1, 30, 24, 20))}
    transform = RandPatchd((12, 10, 8), spacing, warp_prob=1, max_degrees=40, max_zoom=0).set_random_state(1)
    warp, start, half = transform._draw_warp(), np.array([20, -2, 5]), np.array([5.5, 4.5, 3.5])
    in_mm = warp * spacing[:, None] / spacing
    np.testing.assert_allclose(in_mm @ in_mm.T, np.eye(3), atol=1e-12)
    for ours, key, order in zip(transform._warped(sample, start, warp), sample, (1, 0), strict=True):
        offset = start + half - warp @ half
        expected = ndimage.affine_transform(
            sample[key][0], warp, offset, (12, 10, 8), order=order, mode="grid-constant"
        )
        np.testing.assert_allclose(ours[0], expected, atol=1e-5)


def test_patches_find_a_tiny_label_and_read_only_their_block():
    class Huge:
        shape, dtype, largest_read = (1, 4000, 4000, 4000), np.dtype(np.float32), 0

        def __len__(self):
            return 1

        def __getitem__(self, window):
            x, y, z = np.ogrid[window[1:]]
            block = (x == 3000) & (y == 10) & (z == 777)
            Huge.largest_read = max(Huge.largest_read, block.size)
            return block[None]

    transform = RandPatchd(16, foreground_prob=1.0, warp_prob=0.5).set_random_state(0)
    for _ in range(10):
        patch = transform({"image": Huge(), "label": Huge(), "foreground": np.array([[[3000, 10, 777]]])})
        assert patch["image"].shape == (1, 16, 16, 16) and torch.count_nonzero(patch["image"])
    assert Huge.largest_read < 32**3
