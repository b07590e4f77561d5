import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from monai_ext.tasks.segmentation.planning.sizing import Fingerprint, native_spacing
from monai_ext.tasks.segmentation.training.label_resampling import resample_labels

SIDES = st.tuples(*[st.integers(1, 9)] * 3)


@given(st.integers(0, 99), SIDES, SIDES, st.sampled_from([-1, 2]))
def test_each_voxel_gets_the_label_whose_interpolated_mask_is_largest(seed, old, new, thick_axis):
    ranks = np.random.default_rng(seed).integers(0, 3, old)
    codes = np.array([[0, 300, 300], [-1, 0, 5]], np.int16)
    masks = F.one_hot(torch.tensor(ranks), 3).movedim(-1, 0)[None].double()
    if thick_axis == 2:
        masks = masks[..., (2 * np.arange(new[2]) + 1) * old[2] // (2 * new[2])]
    masks = F.interpolate(masks, new, mode="trilinear")[0].numpy()
    given_map = codes[:, ranks]
    result = resample_labels(given_map, new, thick_axis)
    is_chosen = (result[:, None] == codes[..., None, None, None]).all(0)
    assert np.allclose((masks * is_chosen).sum(0), masks.max(0), atol=1e-5)
    assert np.array_equal(given_map, codes[:, ranks])


def test_a_common_spacing_is_taken_only_next_to_the_median():
    def planned(*sizes):
        return native_spacing(
            Fingerprint(np.array([[size, size, 2.5] for size in sizes]), np.full((len(sizes), 3), 99))
        )

    assert planned(3.9, 3.9, 3.9, 4.1, 4.6, 4.7) == [3.9, 3.9, 2.5]
    assert planned(3.0, 3.0, 3.0, 4.0, 4.6, 4.7) == [3.5, 3.5, 2.5]
