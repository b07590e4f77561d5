"""The MRI and CT chains, through their transforms, against SciPy and NumPy."""

import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from numpy.polynomial import legendre
from scipy import ndimage, stats

from monai_ext import transforms as T

pytestmark = pytest.mark.usefixtures("either_way")

FWHM = np.sqrt(8 * np.log(2))


def scan(array, spacing):
    affine = np.diag([*spacing, *[1] * (4 - len(spacing))]).astype(float)
    return {"image": MetaTensor(torch.tensor(array[None]).float(), affine=torch.tensor(affine))}


def thick_slices(x, axis, factor, profile):
    if profile == "box":
        thin = ndimage.uniform_filter1d(x, factor, axis)
    else:
        thin = ndimage.gaussian_filter1d(x, factor / FWHM, axis, mode="nearest")
    thick = thin.take(range(factor // 2, x.shape[axis], factor), axis)
    return ndimage.zoom(thick, np.divide(x.shape, thick.shape), order=1, mode="nearest", grid_mode=True)


def step_by_step(x, p, spacing):
    span, frequencies = x.max(), np.meshgrid(*map(np.fft.fftfreq, x.shape), indexing="ij")
    lines = [abs(np.rint(f * n)) for f, n in zip(frequencies, x.shape, strict=True)]

    def filtered(x, response):
        return np.fft.ifftn(np.fft.fftn(x) * response).real

    x = ndimage.gaussian_filter(x, p["blur"]["fwhm_mm"] / FWHM / spacing, mode="nearest")
    slices = p["thick_slices"]
    x = thick_slices(x, slices["axis"], round(slices["thickness_mm"] / spacing[slices["axis"]]), slices["profile"])
    x = filtered(x, np.all([abs(f) <= p["gibbs"]["keep"] / 2 for f in frequencies], axis=0))
    line = lines[p["ghosting"]["axis"]]
    x = filtered(x, np.where((line % p["ghosting"]["count"] == 0) & (line > 0), 1 - p["ghosting"]["intensity"], 1))
    spectrum = np.fft.fftn(x)
    for time, shift in zip(p["motion"]["times"], p["motion"]["shifts_mm"], strict=True):
        moved = x
        for voxels in np.diag(shift / spacing):
            moved = np.fft.ifftn(ndimage.fourier_shift(np.fft.fftn(moved), voxels)).real
        spectrum = np.where(2 * abs(frequencies[p["motion"]["axis"]]) > time, np.fft.fftn(moved), spectrum)
    x = np.fft.ifftn(spectrum).real
    for frequency, phase in zip(p["spikes"]["frequencies"], p["spikes"]["phases"], strict=True):
        x = x + span * p["spikes"]["amplitude"] * np.cos(
            2 * np.pi * np.tensordot(frequency, np.indices(x.shape), 1) + phase
        )
    core = np.array(p["bias_field"]["coefficients"])
    core = core * np.sqrt(2 * np.indices(core.shape) + 1).prod(axis=0)
    centers = [np.linspace(-1, 1, 2 * n + 1)[1::2] for n in x.shape]
    return x * np.exp((legendre.leggrid3d if x.ndim == 3 else legendre.leggrid2d)(*centers, core))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("shape", "axis"), [((18, 21, 16), 0), ((20, 75, 70), 1), ((9, 8, 12), 2), ((301, 300), 1)])
def test_the_fused_mri_chain_equals_its_steps(shape, axis, seed):
    x, spacing = np.random.RandomState(seed).rand(*shape) * 900, np.array([0.7, 1.0, 1.6])[: len(shape)]
    effects = dict.fromkeys(["blur", "gibbs", "ghosting", "motion", "spikes", "bias_field"])
    effects["thick_slices"] = {
        "thickness_mm": 3 * spacing[axis],
        "axis": axis,
        "profile": ["box", "gaussian"][seed % 2],
    }
    transform = T.RandMRIDegradationd("image", 1, effects=effects).set_random_state(seed)
    result = transform(scan(x, spacing))
    np.testing.assert_allclose(result["image"][0], step_by_step(x, transform.recorded(result), spacing), atol=5e-3)


def test_noise_comes_last_in_the_chain():
    sample, transform = (
        scan(np.random.RandomState(0).rand(20, 20, 20), [1, 1, 1]),
        T.RandMRIDegradationd("image", 1, value_range=(-2, 3)),
    )
    whole = transform.set_random_state(0)(sample)
    params = transform.recorded(whole)
    noise = {"noise": params.pop("noise")}
    assert len(params) == 7
    torch.testing.assert_close(transform.apply(transform.apply(sample, params), noise)["image"], whole["image"])


@pytest.mark.parametrize("signal", [0.0, 30.0, 700.0])
def test_mri_noise_is_rician(signal):
    transform = T.RandMRINoised("image", sigma=0.02, value_range=(0, 1000)).set_random_state(0)
    noisy = transform({"image": torch.full((1, 50, 50, 50), signal)})["image"]
    assert stats.kstest(noisy.ravel(), stats.rice(signal / 20, scale=20).cdf).pvalue > 0.01


def test_a_bias_field_has_its_strength():
    gain = T.RandMRIBiasFieldd("image", strength=0.3)({"image": torch.ones(1, 60, 60, 60)})["image"].log()
    assert gain.std().item() == pytest.approx(0.3, rel=0.01) and abs(gain.mean()) < 0.002


def test_ct_noise_follows_dose_and_the_ramp_spectrum():
    transform = T.RandCTNoised("image", dose=0.25, full_dose_hu=10, grain_mm=4).set_random_state(0)
    noise = transform(scan(np.full((64, 64, 200), -1000.0), (0.5, 0.5, 2)))["image"][0].numpy() + 1000
    assert (
        noise.std() == pytest.approx(20, rel=0.01) and stats.kstest(noise[::8, ::8].ravel() / 20, "norm").pvalue > 0.01
    )
    assert abs(np.corrcoef(noise[..., 1:].ravel(), noise[..., :-1].ravel())[0, 1]) < 0.02
    power = (abs(np.fft.fft2(noise, axes=(0, 1))) ** 2).mean(2)
    radius = np.hypot(*np.meshgrid(*[np.fft.fftfreq(64, 0.5)] * 2))
    assert np.corrcoef(power.ravel(), (radius * np.exp(-((4 * radius) ** 2) / 2)).ravel())[0, 1] > 0.99


def test_ct_finds_its_slices_from_the_affine():
    x = np.random.RandomState(0).rand(15, 12, 10) * 3000 - 1000
    affine = torch.tensor([[0, 0, 0.8, 0], [0, 0.5, 0, 0], [-2.0, 0, 0, 0], [0, 0, 0, 1]])
    effects = {"blur": {"fwhm_mm": 2}, "thick_slices": {"thickness_mm": 6}}
    ours = T.RandCTDegradationd("image", 1, effects=effects)({"image": MetaTensor(x[None], affine=affine)})["image"][0]
    blurred = ndimage.gaussian_filter(x, (0, 2 / FWHM / 0.5, 2 / FWHM / 0.8), mode="nearest")
    np.testing.assert_allclose(ours, thick_slices(blurred, 0, 3, "box"), atol=2e-3)
