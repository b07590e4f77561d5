"""Values against `F.interpolate`, and device memory at full size, counted on `meta`."""

import pytest
import torch
import torch.nn.functional as F

from monai_ext.io.geometry import resize
from monai_ext.networks.upscaler import enlarge
from monai_ext.utils.interpolation import interpolate_linear
from tests.support.cuda import PeakBytes


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize(("size", "mode"), [([7, 3], "bilinear"), ([7, 3, 9], "trilinear")])
def test_it_is_torchs_interpolation(size, mode, needs_gradient):
    images = torch.rand(2, 3, *[5] * len(size), requires_grad=needs_gradient)
    result = interpolate_linear(images, size)
    assert torch.equal(result, F.interpolate(images, size, mode=mode)) and result.requires_grad == needs_gradient


def peak_over_result(function):
    logits = torch.empty(14, 256, 256, 150, device="meta")
    with PeakBytes() as memory:
        result = function(logits)
    assert result.shape[-3:] == (512, 512, 300)
    return memory.peak / result.nbytes


def test_a_full_size_scan_takes_only_its_results_memory(deterministic):
    torchs = peak_over_result(lambda logits: F.interpolate(logits[None], scale_factor=2, mode="trilinear"))
    assert torchs > 10 or torch.__version__ < (2, 13)  # an older one may take that path on a real GPU alone
    assert peak_over_result(lambda logits: resize(logits, [512, 512, 300])) == 1
    assert peak_over_result(lambda logits: enlarge(logits[None], [2, 2, 2])) == 1


def test_a_trace_takes_other_sizes():
    traced, images = (
        torch.jit.trace(lambda x: enlarge(x, [2, 2, 2]), torch.rand(1, 1, 4, 4, 4)),
        torch.rand(1, 1, 6, 5, 3),
    )
    assert torch.equal(traced(images), enlarge(images, [2, 2, 2]))
