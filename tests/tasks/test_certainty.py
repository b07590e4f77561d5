"""The confidence and the agreement, against their formulas."""

import itertools

import numpy as np
import pytest
import torch
from monai.inferers import SlidingWindowInferer
from torch import nn

from monai_ext.inference import Predictor
from monai_ext.tasks.segmentation import LabelMapInferer, Plan
from monai_ext.tasks.segmentation.prediction.certainty import Certainty
from tests.support.models import segmenter, write_scan


def soft_dice(probabilities, mask):
    counted = probabilities * (probabilities > 0.01)
    return 2 * counted[mask].sum() / (counted.sum() + mask.sum())


def random_logits(seed, outputs):
    return 3 * torch.randn(9, 8, 7, outputs, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(("outputs", "are_regions"), [(2, False), (3, True)])
def test_it_is_the_soft_dice_of_the_probabilities_and_their_own_labels(outputs, are_regions):
    logits = random_logits(0, outputs)
    probabilities = logits.sigmoid() if are_regions else logits.softmax(-1)
    expected = [soft_dice(own, own > 0.5).item() for own in probabilities.unbind(-1)]
    for give in (lambda it: it.add(logits), lambda it: [it.add_probabilities(plane) for plane in probabilities]):
        certainty = Certainty(outputs, are_regions)
        give(certainty)
        confidence, agreement = certainty.result()
        assert confidence[-1].item() == pytest.approx(expected[-1], abs=1e-5) and agreement.isnan().all()


def test_of_many_labels_the_two_likeliest_share_a_voxel_and_a_sure_background_does_not_count():
    logits = torch.tensor([[0.0, np.log(3), -1, -9], [0, -1, np.log(4), -9], *[[5.0, 0, 0, -9]] * 1000]).float()
    given = logits.clone()
    certainty = Certainty(4, False)
    certainty.add(logits)
    assert certainty.result()[0, 1:].tolist() == pytest.approx([1.5 / 1.75, 1.6 / 1.8, np.nan], nan_ok=True)
    assert torch.equal(logits, given)


@pytest.mark.parametrize("regions", [{}, {"left": [1], "right": [2]}])
def test_an_ensembles_agreement_is_the_dice_of_its_members(tmp_path, regions):
    scan = write_scan(tmp_path / "scan.nii", spacing=(1.5, 1.0, 2.0))
    members = [segmenter(tmp_path / str(seed), seed, regions=regions) for seed in range(3)]
    maps = [Predictor(member, "cpu")(scan).numpy() for member in members]
    rows = Predictor(members, "cpu")(scan).meta["structures"]
    assert any(row["voxels"] for row in rows)
    for value, row in enumerate(rows, 1):
        pairs = list(itertools.combinations([own & value > 0 if regions else own == value for own in maps], 2))
        dice = sum(2 * np.sum(a & b) for a, b in pairs) / sum(a.sum() + b.sum() for a, b in pairs)
        assert not row["voxels"] or row["agreement"] == pytest.approx(dice, abs=1e-3)


def test_every_way_to_predict_gives_the_same_confidence(tmp_path):
    scan = write_scan(tmp_path / "scan.nii")
    model = segmenter(tmp_path / "run")
    usual = Predictor(model, "cpu")
    results = [
        usual(scan),
        usual(scan, probabilities=True)[0],
        Predictor(model, "cpu", overrides={"inferer": "@windows"})(scan),
    ]
    first, *others = ([row["confidence"] for row in result.meta["structures"]] for result in results)
    assert np.nanmax(first) > 0.5 and others == [pytest.approx(first, abs=2e-4, nan_ok=True)] * 2


def test_each_scan_of_a_batch_keeps_its_own():
    network = nn.Conv3d(1, 3, 1)
    network.weight.data = torch.tensor([0.0, 1, -1]).view(3, 1, 1, 1, 1)
    network.bias.data.zero_()
    images = torch.tensor([1.0, 3.0]).view(2, 1, 1, 1, 1).expand(2, 1, 4, 4, 4)
    noted = LabelMapInferer(Plan.example(), SlidingWindowInferer([4] * 3))(images, network).meta["certainty"]
    shares = torch.tensor([1.0, 3.0]).sigmoid()
    assert noted[:, 0, 1].tolist() == pytest.approx((2 * shares / (shares + 1)).tolist())
