import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from monai_ext.cases.scans import parts


@given(st.integers(0, 2**20), st.tuples(*[st.integers(1, 9)] * 3), st.floats(0, 1), st.sampled_from([1, 20, 10**6]))
def test_parts_are_scipys_however_the_map_is_cut_and_stored(seed, shape, density, slab):
    rng = np.random.default_rng(seed)
    label_map = (rng.choice([1, 2, 300], shape) * (rng.random(shape) < density)).astype(np.int16)
    expected = {}
    for value in set(np.unique(label_map).tolist()) - {0}:
        sizes = np.bincount(ndimage.label(label_map == value, np.ones((3, 3, 3)))[0].ravel())[1:]
        expected[value] = (sizes.sum(), len(sizes), np.sum(sizes >= 0.1 * sizes.sum()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "_SLAB_VOXELS", slab)
        assert parts.parts_of(label_map) == parts.parts_of(label_map.T[::-1]) == expected
