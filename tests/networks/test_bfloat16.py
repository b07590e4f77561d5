"""Mixed precision on a CPU, and the faster kernels for few channels, against torch in float64."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from monai_ext.engines.parallel import to_channels_last
from monai_ext.engines.precision import Precision
from monai_ext.networks import ResidualUNet, unet
from monai_ext.networks.narrow_norm import NarrowBatchNorm
from monai_ext.utils.bfloat16 import cpu_bfloat16, has_bfloat16
from monai_ext.utils.voxel_pairs import convolve_pairs

needs_bfloat16 = pytest.mark.skipif(not has_bfloat16(), reason="this processor has no bfloat16")


def error(found, expected):
    return float((found.detach().double() - expected.detach()).norm() / expected.detach().norm())


def with_gradients(output, inputs):
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return [output, *torch.autograd.grad((output * weights).sum(), inputs)]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(4, 7), st.sampled_from([1, 3])), min_size=1, max_size=2), st.data())
def test_a_convolution_in_pairs_is_torchs(first_axes, data):
    sides, kernel = zip(*first_axes, strict=True)
    batch, channels, outputs = (data.draw(st.integers(1, most)) for most in (2, 9, 8))
    pairs = data.draw(st.integers(2, 20))
    torch.manual_seed(0)
    x = torch.randn(batch, *sides, 2 * pairs, channels).movedim(-1, 1).requires_grad_()
    weight = torch.randn(outputs, channels, *kernel, 3, requires_grad=True)
    convolve = F.conv2d if len(sides) == 1 else F.conv3d
    expected = with_gradients(convolve(x.double(), weight.double(), padding="same"), [x, weight])
    found = with_gradients(convolve_pairs(x, weight).mul_(1), [x, weight])
    torch.testing.assert_close(found, expected, check_dtype=False, atol=1e-4, rtol=1e-4)


class ByKeywords(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        convolve = F.conv2d if x.ndim == 4 else F.conv3d
        return convolve(x, weight=self.layer.weight, bias=self.layer.bias, padding=1)


def check_layers_of_many_shapes():
    generator = torch.Generator().manual_seed(0)
    for number in range(300):
        sides = torch.randint(1, 9, [3 if number % 4 else 2], generator=generator).tolist()
        channels, outputs = (2 ** torch.randint(0, 6, [2], generator=generator)).tolist()
        plain, transposed = (nn.Conv2d, nn.ConvTranspose2d) if len(sides) == 2 else (nn.Conv3d, nn.ConvTranspose3d)
        layer = [
            plain(channels, outputs, 3, 1, 1, bias=False),
            plain(channels, outputs, 3, 2, 1),
            transposed(channels, outputs, 2, 2),
            plain(channels, outputs, (1, 3, 3)[-len(sides) :], (1, 2, 2)[-len(sides) :], 1),
            ByKeywords(plain(channels, outputs, 3)),
        ][number % 5]
        x = to_channels_last(torch.randn(2, channels, *sides)).requires_grad_()
        expected = with_gradients(layer(x), [x, *layer.parameters()])
        runs = []
        for _ in range(2):
            with cpu_bfloat16(is_tuned=True):
                output = layer(x)
            runs.append(with_gradients(output, [x, *layer.parameters()]))
        for first, second, right in zip(*runs, expected, strict=True):
            assert torch.equal(first, second), (layer, sides)
            assert (first - right).abs().max() < 0.05 * max(1, right.abs().max()), (layer, sides)


@needs_bfloat16
def test_gradients_are_right_and_repeat_whatever_fresh_memory_holds():
    """glibc fills fresh memory with what reads as a huge number."""
    call = f"from tests.networks.test_bfloat16 import {check_layers_of_many_shapes.__name__} as check; check()"
    done = subprocess.run([sys.executable, "-c", call], env=os.environ | {"MALLOC_PERTURB_": "1"}, capture_output=True)
    assert not done.returncode, done.stderr.decode()


def test_a_region_without_autocast_stays_in_float32():
    layer = nn.Conv2d(4, 4, 3, padding=1, bias=False)
    x = to_channels_last(torch.randn(1, 4, 6, 6))
    with cpu_bfloat16(is_tuned=True), torch.autocast("cpu", enabled=False):
        inside = layer(x)
    assert torch.equal(inside, layer(x))


def test_the_narrow_norm_keeps_its_statistics_in_float32():
    torch.manual_seed(0)
    x = to_channels_last(torch.randn(2, 8, 16, 16, 16) * 3 + 5).bfloat16()
    results = []
    for norm, given_x in ((NarrowBatchNorm(8), x), (nn.BatchNorm3d(8).double(), x.double())):
        output = norm(given_x.requires_grad_())
        results.append((with_gradients(output, [given_x, *norm.parameters()]), [norm.running_mean, norm.running_var]))
    (found, state), (expected, true_state) = results
    assert found[0].dtype == torch.bfloat16
    assert max(map(error, found, expected)) < 0.01
    assert max(map(error, state, true_state)) < 1e-6


@pytest.mark.parametrize("sides", [(8, 8, 8), (16, 16)])
def test_the_network_trains_in_bfloat16_and_evaluates_in_float32(sides, monkeypatch):
    torch.manual_seed(0)
    plain = ResidualUNet(len(sides), 1, 3, [8, 16, 16], blocks=[0, 1, 1], add_skips=True)
    mixed = copy.deepcopy(plain)
    mixed.trains_in_bfloat16 = True
    x = to_channels_last(torch.randn(4, 1, *sides))
    assert torch.equal(mixed.eval()(x), plain.eval()(x))
    expected = plain.train()(x)
    monkeypatch.setattr(unet, "has_bfloat16", lambda: False)
    assert torch.equal(mixed.train()(x), expected)
    monkeypatch.setattr(unet, "has_bfloat16", lambda: True)
    found = mixed(x)
    assert found.dtype == torch.float32 and 1e-4 < error(found, expected) < 0.03
    found.square().mean().backward()
    expected.square().mean().backward()
    gradients = (torch.cat([weight.grad.flatten() for weight in one.parameters()]) for one in (mixed, plain))
    assert error(*gradients) < 0.1


def test_amp_leaves_a_network_that_computes_its_activations_again_working():
    layers = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.ConvTranspose2d(4, 4, 2, 2))
    x = to_channels_last(torch.randn(2, 4, 6, 6))
    with Precision("bf16", torch.device("cpu"), None).autocast():
        output = checkpoint(layers, x, use_reentrant=False)
    found = with_gradients(output, list(layers.parameters()))
    assert max(map(error, found, with_gradients(layers(x), list(layers.parameters())))) < 0.03


def test_a_network_in_float64_or_under_autocast_keeps_its_precision():
    network = ResidualUNet(2, 1, 2, [4, 8], [2])
    network.trains_in_bfloat16 = True
    with torch.autocast("cpu", torch.float16):
        assert network(torch.rand(2, 1, 8, 8)).dtype == torch.float16
    assert network.double()(torch.rand(2, 1, 8, 8).double()).dtype == torch.float64
