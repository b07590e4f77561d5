import torch
from monai.losses import DeepSupervisionLoss, DiceCELoss

from monai_ext.losses import PartialDiceCELoss


def test_equals_monai_when_all_is_annotated():
    torch.manual_seed(0)
    logits, target = torch.randn(3, 4, 5, 6, 7), torch.randint(4, (3, 1, 5, 6, 7))
    stock = DiceCELoss(softmax=True, to_onehot_y=True, include_background=False)
    torch.testing.assert_close(PartialDiceCELoss()(logits, target), stock(logits, target))


def test_unannotated_voxels_count_for_nothing():
    torch.manual_seed(0)
    logits, target = torch.randn(2, 3, 8, 4, requires_grad=True), torch.randint(3, (2, 1, 8, 4))
    target[:, :, 5:] = 3
    loss = PartialDiceCELoss()(logits, target)
    loss.backward()
    torch.testing.assert_close(loss, PartialDiceCELoss()(logits[:, :, :5], target[:, :, :5]))
    assert not logits.grad[:, :, 5:].any()
    assert PartialDiceCELoss()(logits, torch.full_like(target, 3)) == 0


def test_deep_supervision_weighs_heads_as_monai_does():
    heads, target, loss = torch.randn(2, 3, 4, 5, 5), torch.randint(4, (2, 1, 5, 5)), PartialDiceCELoss()
    torch.testing.assert_close(loss(heads, target), DeepSupervisionLoss(loss)(list(heads.unbind(1)), target) / 1.75)
