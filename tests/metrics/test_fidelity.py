import json
import math

import pytest
import torch
from monai.metrics import SSIMMetric

from monai_ext.io.raster import read_raster
from monai_ext.metrics import FidelityScores, psnr, ssim
from tests.support.processes import ROOT

REFERENCE = ROOT / "tests" / "fixtures" / "reference_numbers"


@pytest.mark.parametrize("case", json.loads((REFERENCE / "expected.json").read_text())["psnr_ssim"])
def test_matches_basicsr(case):
    pair = [read_raster(REFERENCE / name) / 255 for name in ("restored.png", "target.png")]
    assert psnr(*pair, case["y_channel"], case["crop_border"]) == pytest.approx(case["psnr"], abs=1e-4)
    assert ssim(*pair, case["y_channel"], case["crop_border"]) == pytest.approx(case["ssim"], abs=1e-6)


def test_volumes_match_monai():
    torch.manual_seed(0)
    target = torch.rand(2, 14, 15, 16)
    pred = 0.7 * target + 0.3 * torch.rand_like(target)
    assert ssim(pred, target) == pytest.approx(SSIMMetric(3)(pred[None], target[None]).item(), abs=1e-4)
    assert psnr(target, target) == math.inf and ssim(target[..., :2], target[..., :2]) == pytest.approx(1)


def test_frames_are_averaged_before_clips():
    metric, target = FidelityScores(), torch.zeros(3, 1, 12, 12)
    records = metric.measure(target + torch.tensor([0.1, 0.01, 0.001]).view(3, 1, 1, 1), target, None).numpy()
    assert metric.summarize(["a/0", "a/1", "b/0"], records)["psnr"] == pytest.approx((30 + 60) / 2)
    assert metric.summarize(["x", "y", "z"], records)["psnr"] == pytest.approx(40)


@pytest.mark.parametrize("rows", [7, 23, 32, 33, 70])
def test_slabs_change_nothing(monkeypatch, rows):
    pair = torch.rand(2, 3, rows, 15)
    whole = psnr(*pair, True, 1), ssim(*pair, True, 1)
    monkeypatch.setattr("monai_ext.metrics.fidelity._SLAB_VALUES", 1)
    assert (psnr(*pair, True, 1), ssim(*pair, True, 1)) == pytest.approx(whole)
