"""Against SciPy, Pillow, torch's own resizing, and the laws of the noise."""

import io
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage, special, stats

from monai_ext import degradation
from monai_ext.degradation import RealESRGANRecipe, filter2d, jpeg, make_kernels, real_esrgan, resize
from monai_ext.degradation.compression import simulate_jpeg
from monai_ext.degradation.separable import TOLERANCE, blur_and_resize
from tests.support.images import make_image

pytestmark = pytest.mark.usefixtures("either_way")

SIDE = st.integers(1, 140)


@given(SIDE | st.just(1100), SIDE, st.sampled_from([1, 5, 21]))
def test_filtering_is_scipys_at_any_size(rows, columns, taps):
    torch.manual_seed(0)
    image, kernel = torch.rand(1, 1, rows, columns), torch.randn(1, taps, taps) / taps
    padded = np.pad(image[0, 0], taps // 2, "reflect")
    expected = ndimage.correlate(padded, kernel[0].numpy())[taps // 2 :, taps // 2 :][:rows, :columns]
    np.testing.assert_allclose(filter2d(image, kernel)[0, 0], expected, atol=5e-6)


@pytest.mark.parametrize("side", [16, 200])
def test_filtering_has_a_gradient_at_any_size(side):
    image = torch.rand(1, 1, side, side, requires_grad=True)
    filter2d(image, torch.full((1, 3, 3), 0.5)).sum().backward()
    torch.testing.assert_close(image.grad[..., 2:-2, 2:-2], torch.full((1, 1, side - 4, side - 4), 4.5))


def test_sinc_is_the_circular_low_pass():
    radius = np.hypot(*np.mgrid[-10:11, -10:11])
    expected = np.where(radius, special.j1(2.9 * radius) / np.maximum(2.9 * radius, 1e-9), 0.5)
    ours = make_kernels([{"family": "sinc", "size": 21, "cutoff": 2.9}])[0]
    np.testing.assert_allclose(ours, expected / expected.sum(), atol=4e-7)


@given(SIDE, SIDE, SIDE, SIDE, st.sampled_from(["area", "bilinear", "bicubic", "antialiased"]))
def test_resizing_is_torchs(rows, columns, new_rows, new_columns, mode):
    torch.manual_seed(0)
    images = torch.rand(2, 2, rows, columns)
    if mode == "antialiased":
        planes = [
            Image.fromarray(x).resize((new_columns, new_rows), Image.BICUBIC) for x in images.flatten(0, 1).numpy()
        ]
        expected = torch.tensor(np.stack(planes)).unflatten(0, (2, 2))
    else:
        expected = F.interpolate(images.double(), (new_rows, new_columns), mode=mode).float()
    torch.testing.assert_close(resize(images, (new_rows, new_columns), mode), expected, atol=2e-6, rtol=0)


@given(SIDE, SIDE, SIDE, SIDE, st.sampled_from(["area", "bilinear", "bicubic"]), st.integers(0, 999))
def test_the_fused_blur_and_resize_equals_the_two(rows, columns, new_rows, new_columns, mode, seed):
    rng = np.random.RandomState(seed)
    drawn = make_kernels([RealESRGANRecipe().first.draw_kernel(rng)], 21)
    kernel = drawn if seed % 4 else torch.tensor(rng.rand(1, 5, 5) / 25).float()
    image = torch.tensor(rng.rand(1, 2, rows, columns) > 0.5).float()
    expected = F.interpolate(filter2d(image, kernel).double(), (new_rows, new_columns), mode=mode)
    assert (blur_and_resize(image, kernel[0].numpy(), (new_rows, new_columns), mode) - expected).abs().max() < TOLERANCE


def test_unsharp_mask_follows_its_formula():
    def blur(x):
        return ndimage.gaussian_filter(x, 8, mode="mirror", radius=25, axes=(1, 2))

    image = make_image(2, 70, 33).double().numpy()
    detail = image - blur(image)
    expected = image + blur((255 * abs(detail) > 10) * 1.0) * ((image + 0.5 * detail).clip(0, 1) - image)
    np.testing.assert_allclose(degradation.unsharp_mask(torch.tensor(image)[None].float())[0], expected, atol=5e-7)


def pillow_psnr(image, quality):
    buffer, pixels = io.BytesIO(), (image * 255).round().byte().permute(1, 2, 0).numpy()
    Image.fromarray(pixels if len(image) == 3 else pixels[..., 0]).save(buffer, "JPEG", quality=quality)
    theirs = torch.tensor(np.atleast_3d(Image.open(buffer))).permute(2, 0, 1) / 255
    assert torch.equal(jpeg(image[None], quality)[0], theirs)
    canvas = F.pad(torch.stack([image, image]), (0, 19, 0, 5), value=0.7)  # as an accelerator meets it, among others
    rows, columns = image.shape[1:]
    simulated = simulate_jpeg(canvas, [quality, 80], True, [(rows, columns), canvas.shape[2:]])[0, :, :rows, :columns]
    return -10 * (simulated - theirs).square().mean().log10().item()


@pytest.mark.parametrize("quality", [10, 30, 50, 75, 95, 100])
@pytest.mark.parametrize("shape", [(3, 96, 128), (3, 37, 50), (3, 50, 41), (1, 61, 70)])
def test_jpeg_is_pillows_on_a_cpu_and_within_45_db_in_tensors(quality, shape):
    assert pillow_psnr(make_image(*shape), quality) >= 45


@pytest.mark.parametrize("name", ["ihc.png", "retina.jpg", "cell.png"])
def test_jpeg_on_real_images(real_data, name):
    image = torch.tensor(np.atleast_3d(Image.open(real_data / "medical_2d" / name))).permute(2, 0, 1) / 255
    assert min(pillow_psnr(image, quality) for quality in (30, 50, 75, 95)) >= 45


def test_compatible_jpeg_bears_quality_100():
    assert (jpeg(make_image(1)[None], 100, "diffjpeg") - make_image(1)).abs().max() < 1e-4


def test_gaussian_noise_is_normal_white_and_fresh():
    flat = torch.full((2, 3, 200, 200), 0.5)
    noise = (degradation.gaussian_noise(flat, [10, 20], [1, 2]) - flat) * 255 / torch.tensor([10, 20]).view(2, 1, 1, 1)
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    planes = torch.cat([noise.flatten(0, 1), noise[:1, 0].roll(1, 1), noise[:1, 0].roll(1, 2)]).flatten(1)
    assert (torch.corrcoef(planes) - torch.eye(8)).abs().max() < 0.02
    gray = degradation.gaussian_noise(flat, 10, [1, 2], gray=True)
    assert torch.equal(gray[:, 0], gray[:, 2]) and abs(torch.corrcoef(gray[:, 0].flatten(1))[0, 1]) < 0.02


@pytest.mark.parametrize(("distinct", "photons"), [(1, 1), (5, 8), (64, 64), (129, 256)])
def test_shot_noise_is_poisson(distinct, photons):
    image = torch.full((1, 1, 301, 300), 100 / 255)
    image[0, 0, 0, :distinct] = (100 + torch.arange(distinct)) / 255
    noise = (degradation.poisson_noise(image, 0.05, [3]) - image)[0, 0, 1:].ravel().double() / 0.05
    counts, law = ((noise + 100 / 255) * photons).numpy(), stats.poisson(100 / 255 * photons)
    np.testing.assert_allclose(counts, counts.round(), atol=1e-3)
    values = np.arange(200)
    assert abs((counts.round()[:, None] <= values).mean(0) - law.cdf(values)).max() < 0.006
    assert counts.var() == pytest.approx(law.var(), rel=0.02)


def test_draws_follow_the_published_settings():
    rng, recipe = np.random.RandomState(0), RealESRGANRecipe()
    draws = [recipe.draw(rng) for _ in range(6000)]

    def shares(values):
        return {key: count / len(draws) for key, count in Counter(values).items()}

    def near(expected):
        return pytest.approx(expected, abs=0.02)

    families = {"sinc": 0.1, "gaussian": 0.63, "generalized": 0.135, "plateau": 0.135}
    assert shares(d["first"]["blur"]["family"] for d in draws) == near(families)
    assert shares(d["first"]["blur"]["size"] for d in draws) == near(dict.fromkeys(range(7, 22, 2), 1 / 8))
    assert shares(np.sign(d["first"]["factor"] - 1) for d in draws) == near({1: 0.2, -1: 0.7, 0: 0.1})
    assert shares(np.sign(d["second"]["factor"] - 1) for d in draws) == near({1: 0.3, -1: 0.4, 0: 0.3})
    assert shares(d["second"]["blur"] is None for d in draws)[True] == near(0.2)
    assert shares(d["final"]["sinc"] is None for d in draws)[True] == near(0.2)
    assert shares(d["final"]["jpeg_first"] for d in draws)[True] == near(0.5)
    assert shares(d["second"]["noise"]["gray"] for d in draws)[True] == near(0.4)
    sigmas = [d["second"]["noise"]["strength"] for d in draws if d["second"]["noise"]["kind"] == "gaussian"]
    assert len(sigmas) / len(draws) == near(0.5) and stats.kstest(sigmas, "uniform", (1, 24)).pvalue > 0.001


@pytest.mark.parametrize("seed", range(8))
def test_the_chain_is_its_steps_in_the_published_order(seed):
    params = RealESRGANRecipe(2, sharpen=True).draw(np.random.RandomState(seed))
    first, second, final = params["first"], params["second"], params["final"]

    def stage(x, own, sides):
        x = filter2d(x, make_kernels([own["blur"]])) if own["blur"] else x
        x = F.interpolate(x, [int(side * own["factor"]) for side in sides], mode=own["mode"])
        noise = own["noise"]
        return getattr(degradation, f"{noise['kind']}_noise")(x, noise["strength"], [noise["seed"]], noise["gray"])

    def finish(x):
        x = F.interpolate(x, (24, 32), mode=final["mode"])
        return filter2d(x, make_kernels([final["sinc"]])) if final["sinc"] else x

    sharp = degradation.unsharp_mask(make_image()[None])
    x = stage(jpeg(stage(sharp, first, (48, 64)), first["jpeg"]["quality"]), second, (24, 32))
    x = (
        finish(jpeg(x, second["jpeg"]["quality"]))
        if final["jpeg_first"]
        else jpeg(finish(x), second["jpeg"]["quality"])
    )
    expected = (x * 255).round().clamp(0, 255) / 255
    degraded, target = real_esrgan(torch.stack([make_image()] * 2), [params] * 2)
    assert torch.allclose(target, sharp, atol=1e-6) and (degraded - expected).abs().mean() < 1e-4
    fused = real_esrgan(make_image()[None], [params])[0]  # JPEG magnifies its small differences in some blocks
    assert (fused - expected).abs().mean() < 0.5 * (expected - resize(sharp, (24, 32), "area")).abs().mean()
