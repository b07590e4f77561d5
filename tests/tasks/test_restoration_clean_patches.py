"""Nearly clean patches in MRI training, and the loss that goes with them."""

import nibabel
import numpy as np
import pytest
import torch
from monai.metrics import PSNRMetric

from monai_ext.errors import DataError
from monai_ext.losses import PSNRLoss
from monai_ext.tasks.restoration import Plan
from monai_ext.workflow.degradation_setting import Degrader
from tests.support import bundles

QUICK = {"max_epochs": 1, "epoch_length": 1, "network_args": {"features": 4, "blocks": 0}}


def test_the_loss_falls_as_the_mean_psnr_rises():
    target = torch.rand(2, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    pred = target + torch.tensor([0.01, 0.2]).reshape(2, 1, 1, 1)
    assert float(PSNRLoss(1e-10)(pred, target)) == pytest.approx(100 - float(PSNRMetric(1)(pred, target).mean()))
    exact = target.clone().requires_grad_()
    PSNRLoss()(exact, target).backward()
    assert not exact.grad.any()
    with pytest.raises(DataError, match="one shape"):
        PSNRLoss()(pred[:1], target)


def test_a_share_of_the_patches_gets_only_faint_noise():
    clean = 0.25 + torch.rand(1, 8, 8, 8, generator=torch.Generator().manual_seed(0)) / 2

    def share_below(degrader, error):
        return np.mean([(degrader.fixed(clean, str(n)) - clean).std() < error for n in range(100)])

    assert share_below(Degrader("mri", [1, 1, 1], clean_prob=1), 0.017) == 1
    strong = {"effects": {"noise": {"sigma": 0.1}}, "effect_prob": 1}
    assert 0.15 < share_below(Degrader("mri", [1, 1, 1], arguments=strong, clean_prob=0.3), 0.017) < 0.45


def test_validation_is_degraded_as_without_them():
    clean, plans = torch.rand(1, 8, 8, 8), []
    for share in (0, 1):
        plans.append(Plan(1, [1, 1, 1], "mri", 0, {}, False, [8, 8, 8], "ResidualUpscaler", {}, clean_prob=share))
    assert torch.equal(*(plan.degrader(training=False).fixed(clean, "a") for plan in plans))


@pytest.fixture
def scans(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for number in range(3):
        values = np.random.RandomState(number).rand(8, 8, 8).astype(np.float32)
        nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), folder / f"{number}.nii.gz")
    return folder


@pytest.mark.parametrize(
    ("settings", "share"),
    [
        ({}, 0.1),
        ({"loss#floor": 0.01}, 0.1),
        ({"clean_prob": 0}, 0),
        ({"scale": 2}, 0),
        ({"degradation_args": {"effect_prob": 0.5}}, 0),
    ],
)
def test_they_are_the_default_only_with_the_usual_effects(scans, tmp_path, settings, share):
    bundles.run("restoration", "train", scans, tmp_path / "out", **QUICK, **settings).ok()
    assert Plan.load(tmp_path / "out" / "models").clean_prob == share


def test_other_degradations_refuse_them(scans, tmp_path):
    outcome = bundles.run("restoration", "train", scans, tmp_path / "out", degradation="bicubic", clean_prob=0.2)
    assert outcome.codes == [1] and "clean_prob goes with degradation mri" in outcome.log
