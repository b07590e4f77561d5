import math

import pytest
import torch
import torch.nn.functional as F
from monai.losses import FocalLoss

from monai_ext.losses import CharbonnierLoss, DetectionLoss, MarginLoss
from monai_ext.losses.detection import poly_focal_loss


def test_charbonnier():
    assert CharbonnierLoss(3)(torch.tensor([4.0, 0]), torch.zeros(2)) == 4


@pytest.mark.parametrize(("head", "lowered"), [("arcface", math.cos(1 + 0.5)), ("cosface", math.cos(1) - 0.35)])
def test_margins(head, lowered):
    expected = F.cross_entropy(10 * torch.tensor([[0.3, lowered]]), torch.tensor([1]))
    assert MarginLoss(head, scale=10)(torch.tensor([[0.3, math.cos(1)]]), torch.tensor([1])) == pytest.approx(expected)


def test_arcface_always_pulls_towards_the_class():
    cosines = torch.stack([torch.linspace(-1, 0.999, 99), torch.ones(99)], 1).requires_grad_()
    MarginLoss()(cosines, torch.zeros(99)).backward()
    assert (cosines.grad[:, 0] < 0).all()


def test_poly_focal_is_monais_focal_loss_plus_one_term():
    logits, target = torch.randn(2, 1, 5), torch.randint(2, (2, 1, 5)).float()
    extra = (logits.sigmoid() - target).abs() ** 3
    torch.testing.assert_close(poly_focal_loss(logits, target), FocalLoss(reduction="none")(logits, target) + extra)


def test_unknown_masks_teach_only_the_image_score():
    output, target = torch.randn(1, 3, 8, 8, requires_grad=True), torch.tensor([-1.0, -1, 1]).view(1, 3, 1, 1)
    DetectionLoss(4)(output, target.expand(1, 3, 8, 8)).backward()
    assert not output.grad[:, :2].any() and output.grad[0, 2, 0, 0] < 0
