import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage

from monai_ext.networks import FrameFusion, ResidualUNet, estimate_flow, warp
from monai_ext.networks.narrow_norm import NarrowBatchNorm
from monai_ext.networks.upscaler import DetailDecoder
from tests.support.images import make_image


def shifted(image, rows, columns):
    return torch.from_numpy(ndimage.shift(image, (0, rows, columns), mode="nearest"))


@pytest.mark.parametrize("shift", [(0.4, -0.3), (-2.5, 1.25), (5.0, 6.0)])
def test_flow_finds_a_known_shift(shift):
    target = make_image(3, 96, 110)[None]
    other = shifted(target[0], *shift)[None]
    flow, middle = estimate_flow(target, other), (..., slice(16, -16), slice(16, -16))
    assert flow[middle].flatten(2).median(2).values[0].tolist() == pytest.approx(shift[::-1], abs=0.1)
    assert (warp(other, flow) - shifted(other[0], -shift[0], -shift[1]))[middle].abs().mean() < 0.02


def test_fusion_averages_moving_frames_without_smearing_them():
    torch.manual_seed(0)
    clean = make_image(3, 96, 96)
    frames = torch.stack([shifted(clean, 2 * step, -step) for step in range(-2, 3)])[None]
    frames = frames + 0.05 * torch.randn_like(frames)
    with torch.no_grad():
        errors = [(FrameFusion(3, 1, flow_levels=n)(frames) - clean)[..., 12:-12, 12:-12].std() for n in (3, 0)]
    assert errors[0] < 0.03 and errors[1] > 0.05


def test_the_sub_pixel_layer_is_torchs():
    decoder, features = DetailDecoder(4, 0, 3, [2, 2]), torch.randn(2, 4, 5, 6)
    torch.nn.init.normal_(decoder.last.weight)
    assert torch.equal(decoder(features), F.pixel_shuffle(decoder.last(features), 2))


@pytest.mark.parametrize("scale", [1, 3, 4])
def test_untrained_fusion_of_one_frame_is_bicubic(scale):
    frame = torch.rand(2, 3, 5, 7)
    expected = F.interpolate(frame, scale_factor=scale, mode="bicubic")
    torch.testing.assert_close(FrameFusion(3, scale)(frame[:, None]), expected)


@pytest.mark.parametrize("shape", [(2, 8, 8, 6, 4), (3, 5, 32, 7), (3, 5, 3, 7)])
def test_the_narrow_batch_norm_is_torchs(shape):
    torch.manual_seed(0)
    x, weights = (torch.randn(shape[0], *shape[2:], shape[1]).movedim(-1, 1) * 3 + 20 for _ in range(2))
    results = []
    for norm in (NarrowBatchNorm(shape[1]), getattr(torch.nn, f"BatchNorm{len(shape) - 2}d")(shape[1]).double()):
        norm.weight.data, norm.bias.data = (torch.linspace(-1, end, shape[1]).to(norm.bias) for end in (2, 3))
        output = torch.nn.functional.leaky_relu_(norm(given := x.to(norm.bias).requires_grad_()))
        gradients = torch.autograd.grad((output * weights).sum(), [given, *norm.parameters()])
        results.append([output, *gradients, *norm.state_dict().values(), norm.eval()(given)])
    torch.testing.assert_close(*results, check_dtype=False, atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize(("norm", "heads"), [("batch", 1), ("instance", 2)])
def test_the_residual_unet_can_be_scripted(norm, heads):
    network, image = ResidualUNet(3, 1, 3, [4, 8, 8], norm=norm, heads=heads), torch.rand(2, 1, 8, 8, 8)
    network(image)
    torch.testing.assert_close(torch.jit.script(network.eval())(image), network(image))
