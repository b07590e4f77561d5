import pytest
import torch
import torch.nn.functional as F
from monai.losses import DeepSupervisionLoss, DiceLoss

from monai_ext.losses import AllHeadsLoss, PooledDiceCELoss
from tests.support.gpus import on_gpus

DICE = {"batch": True, "smooth_nr": 0, "smooth_dr": 0}


def with_gradient(loss, logits, *more):
    value = loss(logits := logits.clone().requires_grad_(), *more)
    return value.cpu(), torch.autograd.grad(value, logits)[0].cpu()


def case():
    """Class 3 is absent, and 11 is unannotated."""
    torch.manual_seed(0)
    target = torch.randint(12, (2, 1, 6, 5, 4))
    return torch.randn(2, 11, 6, 5, 4).contiguous(memory_format=torch.channels_last_3d), target * (target != 3)


def stock(logits, target):
    known = target.flatten() < 11
    logits, target = logits.movedim(1, 0).flatten(1)[None, :, known], target.flatten()[None, None, known]
    dice = DiceLoss(to_onehot_y=True, softmax=True, reduction="none", **DICE)(logits, target).flatten()
    return F.cross_entropy(logits, target[:, 0]) + dice[[1, 2, *range(4, 11)]].mean()


def test_it_is_monais_over_the_annotated_voxels_and_the_present_labels():
    torch.testing.assert_close(with_gradient(PooledDiceCELoss(), *case()), with_gradient(stock, *case()))
    assert PooledDiceCELoss()(case()[0], torch.full_like(case()[1], 11)) == 0


def on_a_gpu():
    return with_gradient(PooledDiceCELoss(), *(part.to("cuda") for part in case()))


@on_gpus(1)
def test_a_gpu_gives_the_same(gpus):
    torch.testing.assert_close(gpus.launch(1, on_a_gpu).ok().results[0], with_gradient(stock, *case()))


def test_regions_are_monais_with_a_sigmoid():
    logits = case()[0]
    target = (torch.rand_like(logits) < 0.3).float()
    partly = torch.cat([target[..., :3], -torch.ones_like(target[..., 3:])], -1)
    known = logits[..., :3], target[..., :3]
    expected = F.binary_cross_entropy_with_logits(*known) + DiceLoss(sigmoid=True, **DICE)(*known)
    torch.testing.assert_close(PooledDiceCELoss(sigmoid=True)(logits, partly), expected)


@pytest.mark.parametrize("loss", [DiceLoss(to_onehot_y=True, softmax=True), PooledDiceCELoss()])
def test_any_loss_gets_every_head(loss):
    torch.manual_seed(0)
    heads, target = [torch.randn(2, 3, side, side) for side in (8, 4, 2)], torch.randint(3, (2, 1, 8, 8)).float()
    torch.testing.assert_close(
        AllHeadsLoss(loss)([*heads, None], target), DeepSupervisionLoss(loss)(heads, target) / 1.75
    )
    torch.testing.assert_close(AllHeadsLoss(loss)(torch.stack([heads[0]] * 2, 1), target), loss(heads[0], target))
