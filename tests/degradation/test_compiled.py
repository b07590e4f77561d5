"""The compiled loops against torch's operators, which the other files here hold against SciPy and BasicSR."""

import importlib
import sys
from unittest import mock

import numba
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import MetaTensor
from scipy import ndimage

from monai_ext.degradation import compiled, filter2d, gaussian_noise, jpeg, make_kernels, mri, poisson_noise, resize
from monai_ext.degradation.recipes import Stage
from monai_ext.degradation.resampling import RESIZE_MODES
from monai_ext.degradation.separable import blur_and_resize
from monai_ext.transforms import RandCTDegradationd, RandMRIDegradationd, RandRealESRGANd

seeds = st.integers(0, 2**31)
sides = st.tuples(st.integers(1, 70), st.integers(1, 70))
leading = st.sampled_from([(1,), (3,), (4,), (2, 3)])


def random_image(seed, *shape):
    return torch.rand(1, *shape, generator=torch.Generator().manual_seed(seed))


def both_ways(function, *arguments, **options):
    assert compiled.load()
    with mock.patch.object(compiled, "load", lambda: None):
        expected = function(*arguments, **options)
    return function(*arguments, **options), expected


@given(seeds, leading, sides, sides, st.sampled_from(RESIZE_MODES))
def test_blurring_and_resizing_at_any_size(seed, axes, old, new, mode):
    image = random_image(seed, *axes, *old[::-1]).mT
    kernels = make_kernels([Stage(sinc_prob=0.3).draw_kernel(np.random.RandomState(seed))])
    lopsided = random_image(seed, 5, 5) / 12
    for function, *arguments in [
        (blur_and_resize, kernels[0].numpy(), new, mode),
        (blur_and_resize, lopsided[0].numpy(), new, mode),
        (resize, new, mode),
    ]:
        torch.testing.assert_close(*both_ways(function, image, *arguments), atol=3e-6, rtol=0)


@given(seeds, leading, sides, st.booleans(), st.sampled_from([0, 0.01, 1.4]))
def test_shot_noise_draws_the_same(seed, axes, size, gray, contrast):
    image = (random_image(seed, *axes, *size) - 0.5) * contrast + 0.5
    before = image.clone()
    torch.testing.assert_close(*both_ways(poisson_noise, image, 2, [seed], gray), atol=1e-6, rtol=0)
    gaussian_noise(image, 20, [seed], gray)
    jpeg(image, 1 + seed % 100)
    assert torch.equal(image, before)


@pytest.mark.parametrize("kind", [RandMRIDegradationd, RandCTDegradationd])
@pytest.mark.parametrize("shape", [(1, 33, 20), (2, 9, 12, 35), (2, 61, 37, 33), (1, 1, 40, 1), (1, 5, 40, 40)])
def test_scans_replay(kind, shape):
    """The third has two slabs, each with a number of voxels that leaves random bits over."""
    scan = {"image": (random_image(0, *shape)[0] - 0.2) * torch.arange(1, shape[0] + 1).view(-1, *[1] * len(shape[1:]))}
    transform = kind("image", 0.6).set_random_state(0)
    for _ in range(12):
        ours, expected = both_ways(transform.apply, scan, transform.recorded(transform(scan)))
        torch.testing.assert_close(ours["image"], expected["image"], atol=2e-5 * expected["image"].abs().max(), rtol=0)


def test_real_esrgan_replays_but_for_values_that_rounding_tips():
    field = ndimage.gaussian_filter(random_image(0, 3, 128, 128)[0].numpy(), (0, 2, 2))
    sample, transform = {"image": (field - field.min()) / np.ptp(field)}, RandRealESRGANd("image").set_random_state(0)
    pairs = [both_ways(transform.apply, sample, transform.recorded(transform(sample))) for _ in range(40)]
    levels = 255 * np.abs([ours["image"] - expected["image"] for ours, expected in pairs])
    assert np.median(levels.max((1, 2, 3))) == 0 and levels.mean() < 0.02


IMAGE, BOX = random_image(0, 3, 40, 48), torch.ones(1, 5, 5) / 25
ENDS, NOISE = (torch.zeros(1), torch.ones(1)), {"noise": {"sigma": torch.tensor(0.05), "seed": 3}}
UNUSUAL = {
    "an even kernel": lambda: blur_and_resize(IMAGE, np.ones((4, 4), np.float32) / 16, (20, 20), "area"),
    "metadata": lambda: filter2d(MetaTensor(IMAGE, affine=2 * torch.eye(4)), BOX).affine,
    "tracing": lambda: torch.jit.trace(lambda image: filter2d(image, BOX), 1 - IMAGE, check_trace=False)(IMAGE),
    "vmap": lambda: torch.vmap(lambda image: filter2d(image, BOX))(IMAGE[None]),
    "autocast": torch.autocast("cpu")(lambda: mri(IMAGE, [NOISE], [[1, 1]], *ENDS)),
    "one spatial axis": lambda: mri(IMAGE[:, 0], [NOISE], [[1]], *ENDS),
    "no channels": lambda: gaussian_noise(IMAGE[:, 0], 5, [1]),
    "a tensor as sigma": lambda: gaussian_noise(mri(IMAGE, [NOISE], [[1, 1]], *ENDS), torch.ones(1, 1, 1, 1), [1]),
    "a tensor as scale": lambda: poisson_noise(IMAGE, [torch.tensor(2.0)], [1]),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("call", UNUSUAL.values(), ids=UNUSUAL)
def test_unusual_calls_give_what_torch_does(call):
    torch.testing.assert_close(*both_ways(call))


def test_settings_that_do_not_fit_the_image_never_reach_a_loop(either_way):
    with pytest.raises(RuntimeError):
        resize(IMAGE, (20, 24), "bilinear", [(60, 48)])
    with pytest.raises(RuntimeError):
        mri(IMAGE, [NOISE, NOISE], [[1, 1]] * 2, *ENDS)
    with pytest.raises(ValueError, match="does not fit 3 axes"):
        mri(IMAGE[None], [{"bias_field": {"coefficients": np.zeros((4, 4))}}], [[1, 1, 1]], *ENDS)


def test_without_a_working_numba(monkeypatch):
    load = compiled.load.__wrapped__
    with mock.patch.object(numba.config, "DISABLE_JIT", 1):
        assert load() is None
    refusal = mock.patch.object(importlib, "import_module", side_effect=EOFError("Ran out of input"))
    with refusal, pytest.warns(UserWarning, match="goes on without numba.*Ran out of input.*NUMBA_CACHE_DIR"):
        assert load() is None
    monkeypatch.setitem(sys.modules, "numba", None)
    assert load() is None
