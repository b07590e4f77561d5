"""Against outputs of BasicSR itself."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from monai_ext.degradation import filter2d, jpeg, make_kernels, unsharp_mask
from monai_ext.degradation.noise import count_levels, to_gray
from tests.support.formats import FIXTURES

pytestmark = pytest.mark.usefixtures("either_way")


@pytest.fixture(scope="module", params=["generated image", "photograph"])
def golden(request):
    path = FIXTURES / "basicsr_degradation.npz"
    if request.param == "photograph":
        path = request.getfixturevalue("real_data") / "degradation_golden.npz"
    arrays = {key: torch.from_numpy(value) for key, value in np.load(path).items()}
    return {**arrays, "image": arrays["image_u8"][None] / 255}


def close(ours, theirs, tolerance):
    torch.testing.assert_close(ours, theirs.float(), atol=tolerance, rtol=0)


def test_kernels(golden):
    params = []
    for family, size, sigma_x, sigma_y, angle, beta, cutoff in golden["kernel_params"].tolist():
        shape = (
            {"cutoff": cutoff}
            if family == 2
            else {"sigma_x": sigma_x, "sigma_y": sigma_y, "angle": angle, "beta": beta}
        )
        params.append({"family": ("generalized", "plateau", "sinc")[int(family)], "size": int(size), **shape})
    close(make_kernels(params, 21), golden["kernels"], 4e-7)


def test_filtering(golden):
    """BasicSR's float32 result is itself 1.35e-6 from the exact one, so ours is also held to that."""
    kernels = golden["kernels"][golden["filter_index"]].float()
    ours, image = filter2d(golden["image"].expand(3, -1, -1, -1), kernels), golden["image"][0].double().numpy()
    exact = [ndimage.correlate(image, kernel[None].numpy(), mode="mirror") for kernel in kernels]
    close(ours, torch.tensor(np.stack(exact)), 6e-7)
    close(ours, golden["filter_out"], 1.35e-6 + 6e-7)
    close(filter2d(golden["image"], golden["asym_kernel"][None])[0], golden["asym_out"], 1.3e-6)


def test_unsharp_mask(golden):
    """BasicSR's float32 result is itself 1.05e-6 from the formula in float64."""
    close(unsharp_mask(golden["image"])[0], golden["usm_out"], 1.05e-6 + 3e-7)


def test_compatible_jpeg(golden):
    close(jpeg(golden["image"].expand(3, -1, -1, -1), golden["jpeg_quality"], "diffjpeg"), golden["jpeg_out"], 4e-7)
    close(jpeg(golden["image"][..., :37, :50], 60, "diffjpeg")[0], golden["jpeg_odd_out"], 4e-7)


def test_faithful_jpeg(golden):
    error = jpeg(golden["image"].expand(3, -1, -1, -1), golden["jpeg_quality"]) - golden["libjpeg_out_u8"] / 255
    assert (-10 * error.square().mean((1, 2, 3)).log10() > 45).all()


def test_poisson_levels(golden):
    counts = [
        count_levels((x * 255).round().int().flatten(1)).item() for x in (golden["image"], to_gray(golden["image"]))
    ]
    assert counts == golden["poisson_distinct"].tolist()
