import pytest
import torch

from monai_ext.losses import AllHeadsLoss, PartialDiceCELoss, PooledDiceCELoss
from tests.support.gpus import on_gpus

UNKNOWN = [[2, 3], [1], []]  # by sample


def case():
    """Logits, the classes with the unknown ones as background and 4 for unannotated, and those as channels."""
    torch.manual_seed(0)
    classes = torch.randint(5, (3, 1, 8, 4))
    for sample, unknown in zip(classes, UNKNOWN, strict=True):
        sample[torch.isin(sample, torch.tensor(unknown))] = 0
    target = torch.cat([classes == number for number in range(4)], 1).to(torch.int8).masked_fill(classes == 4, -1)
    for sample, unknown in zip(target, UNKNOWN, strict=True):
        sample[unknown] = -1
    return 3 * torch.randn(3, 4, 8, 4), classes, target


def by_the_formula(logits, classes):
    p = logits.double().softmax(1)
    errors = []
    sums = torch.zeros(3, 4, dtype=torch.float64)
    for own, truth, unknown in zip(p, classes[:, 0], UNKNOWN, strict=True):
        errors.append(-own[[0, *unknown]].sum(0)[truth == 0].log())
        for label in {1, 2, 3} - set(unknown):
            inside = own[label][truth == label]
            errors.append(-inside.log())
            sums[:, label] += torch.stack([inside.sum(), own[label][truth < 4].sum(), torch.tensor(len(inside))])
    return torch.cat(errors).mean() + (1 - 2 * sums[0] / (sums[1] + sums[2]))[1:].mean()


def test_value_and_gradient_are_those_of_the_marginal_loss():
    logits, classes, target = case()
    logits.requires_grad_()
    ours, theirs = PooledDiceCELoss()(logits, target), by_the_formula(logits, classes)
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
    torch.testing.assert_close(*(torch.autograd.grad(value, logits)[0] for value in (ours, theirs)))


@pytest.mark.parametrize("loss", [PooledDiceCELoss(), PartialDiceCELoss()])
def test_no_head_cares_whether_an_unknown_label_is_predicted(loss):
    logits, _, target = case()
    exchanged = logits.clone()
    exchanged[0] = logits[0, [3, 1, 0, 2]]
    exchanged[1] = logits[1, [1, 0, 2, 3]]
    values = [AllHeadsLoss(loss)([x, x[..., ::2, ::2]], target) for x in (logits, exchanged, exchanged.flip(0))]
    assert values[0].item() == pytest.approx(values[1].item(), rel=1e-5) != values[2].item()


@pytest.mark.parametrize("loss", [PooledDiceCELoss(), PartialDiceCELoss()])
def test_channels_with_nothing_unknown_are_a_label_map(loss):
    logits, classes, target = case()
    assert loss(logits[2:], target[2:]).item() == pytest.approx(loss(logits[2:], classes[2:]).item(), rel=1e-6)


def on_device(expected):
    logits, _, target = case()
    logits = logits.cuda().requires_grad_()
    with torch.autocast("cuda"):
        value = PooledDiceCELoss()(logits.half(), target.cuda())
    value.backward()
    assert value.item() == pytest.approx(expected, rel=1e-2) and logits.grad.isfinite().all()


@on_gpus(1)
def test_in_half_precision_on_a_gpu(gpus):
    gpus.launch(1, on_device, by_the_formula(*case()[:2]).item()).ok()
