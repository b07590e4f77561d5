"""The faster kernels, against torch's own in double precision."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.networks.nets import DynUNet, SegResNet
from torch import nn

from monai_ext.engines.parallel import place, to_channels_last
from monai_ext.inferers import cpu_kernels
from monai_ext.inferers.cpu_kernels import CpuKernels
from monai_ext.inferers.winograd import WinogradConvolution
from monai_ext.networks import NnUNet, ResidualUNet


def assert_as_torch(layer, x, tolerance=1e-4, is_known=True):
    given = to_channels_last(x.clone())
    with torch.no_grad():
        expected = copy.deepcopy(layer).double()(x.double())
        with CpuKernels(is_known):
            found = layer(given)
    torch.testing.assert_close(found.double(), expected, atol=tolerance * float(expected.abs().max()), rtol=0)
    assert is_known or torch.equal(given, x)


@settings(max_examples=30)
@given(
    st.tuples(*[st.integers(1, 15)] * 3),
    st.integers(1, 5),
    st.integers(1, 5),
    st.sampled_from([1, 3, 5]),
    st.booleans(),
)
def test_winograds_convolution_of_any_shape(sides, channels, outputs, taps, has_bias):
    torch.manual_seed(0)
    layer = nn.Conv3d(channels, outputs, (3, 3, taps), padding=(1, 1, taps // 2), bias=has_bias).requires_grad_(False)
    convolve = WinogradConvolution(layer.weight, layer.bias, sides)
    for volume in torch.randn(2, *sides, channels):  # the second meets the buffers of the first
        result = torch.full((*sides, outputs), torch.nan)
        convolve(volume, result)
        torch.testing.assert_close(result, layer(volume.movedim(-1, 0)).movedim(0, -1), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv3d(32, 40, 3, padding=1),
        lambda: nn.Conv3d(32, 32, 3, padding="same"),
        lambda: nn.Conv3d(32, 32, 3, padding=1, padding_mode="reflect"),
        lambda: nn.Conv3d(32, 32, 3, padding=(1, 1, 0)),
        lambda: nn.Conv3d(32, 32, 3, padding=1, dilation=2),
        lambda: nn.Conv3d(32, 32, 3, 2, 1),
        lambda: nn.Conv3d(32, 32, 3, padding=1, groups=2),
        lambda: nn.ConvTranspose3d(32, 5, (2, 1, 3), (2, 1, 3)),
        lambda: nn.ConvTranspose3d(32, 5, 2, 2, bias=False),
        lambda: nn.ConvTranspose3d(32, 5, 3, 2, 1, 1),
        lambda: nn.InstanceNorm3d(32),
        lambda: nn.InstanceNorm3d(32, track_running_stats=True).eval(),
        lambda: lambda x: torch.conv3d(x, x.new_ones(2, 32, 1, 1, 1), None, 1, (0, 0, 0), 1, 1),
    ],
)
def test_each_kind_of_layer(layer):
    torch.manual_seed(0)
    built = layer()
    if not isinstance(built, nn.Module):
        built = type("Call", (nn.Module,), {"forward": staticmethod(built)})()
    assert_as_torch(built, torch.randn(2, 32, 7, 16, 17))


def test_a_norm_of_values_far_from_zero():
    torch.manual_seed(0)
    norm = nn.InstanceNorm3d(3, affine=True)
    nn.init.normal_(norm.weight)
    nn.init.normal_(norm.bias)
    assert_as_torch(norm, 1000 + torch.randn(1, 3, 40, 50, 60))


@pytest.mark.parametrize(
    ("build", "is_known"),
    [
        (lambda: NnUNet(3, 1, 3, [4, 8], [[3] * 3] * 2, [[1] * 3, [2] * 3], [2, 2], [2], is_residual=True), True),
        (lambda: ResidualUNet(3, 1, 3, [4, 8], [2], norm="instance"), True),
        (lambda: DynUNet(3, 1, 3, [3] * 3, [1, 2, 2], [2, 2], [4, 4, 8], res_block=True), False),
        (lambda: SegResNet(3, 4, 1, 3, norm="instance", blocks_down=(1, 1), blocks_up=(1,)), False),
    ],
)
def test_whole_networks(build, is_known, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "_WINOGRAD_CHANNELS", 1)
    monkeypatch.setattr(cpu_kernels, "_WINOGRAD_PLANE", 1)
    torch.manual_seed(0)
    assert_as_torch(place(build().eval(), "cpu", True), torch.randn(2, 1, 16, 8, 12), is_known=is_known)


def test_wide_layers_take_winograds_way_but_not_with_gradients(monkeypatch):
    calls = []
    monkeypatch.setattr(WinogradConvolution, "__call__", lambda *_: calls.append(True))
    layer = nn.Conv3d(32, 32, 3, padding=1)
    x = to_channels_last(torch.randn(1, 32, 2, 16, 16))
    with CpuKernels():
        assert layer(x).requires_grad and not calls
        with torch.no_grad():
            layer(x)
    assert calls == [True]


def test_a_norm_in_bfloat16():
    x = to_channels_last(torch.randn(1, 4, 6, 6, 6, generator=torch.Generator().manual_seed(0)).bfloat16())
    norm = nn.InstanceNorm3d(4, affine=True)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16), CpuKernels(True):
        found = norm(x.clone())
    assert found.dtype == torch.bfloat16
    torch.testing.assert_close(found.float(), norm(x.float()), atol=0.02, rtol=0)


def test_a_compiled_network_is_left_to_torch():
    layer = nn.Conv3d(2, 2, 3, padding=1).requires_grad_(False)
    x = to_channels_last(torch.randn(1, 2, 4, 4, 4))
    with torch.no_grad(), CpuKernels():
        found = torch.compile(layer, backend="eager")(x)
    torch.testing.assert_close(found, layer(x))
