import copy

import pytest
import torch

from monai_ext.optimizers.muon import ConvMuon, orthogonalized


@pytest.mark.parametrize("shape", [(8, 216), (64, 20), (16, 16)])
@pytest.mark.parametrize("is_cpu", [True, False])
def test_each_singular_value_goes_through_the_polynomial(shape, is_cpu, monkeypatch):
    torch.manual_seed(0)
    matrices = torch.randn(3, *shape) * torch.logspace(0, -3, shape[1]) * torch.logspace(-2, 2, 3)[:, None, None]
    scaled = matrices.double() / matrices.norm(dim=(1, 2), keepdim=True)
    left, values, right = torch.linalg.svd(scaled, full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    monkeypatch.setattr(torch.Tensor, "is_cpu", is_cpu, raising=False)
    torch.testing.assert_close(orthogonalized(matrices), (left * values[:, None] @ right).float(), atol=5e-3, rtol=0)
    assert not orthogonalized(0 * matrices).any()


def test_kernels_of_one_shape_move_as_each_would_alone():
    torch.manual_seed(0)
    together = [torch.randn(8, width, 3, 3) for width in (8, 16, 8, 8)]
    alone = copy.deepcopy(together)
    optimizers = [ConvMuon(together), *(ConvMuon([weight]) for weight in alone)]
    for _ in range(3):
        for number, (one, other) in enumerate(zip(together, alone, strict=True)):
            one.grad = other.grad = torch.randn_like(one) * 10**number
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(together, alone)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has it from 2.9")
def test_kernels_move_as_by_torchs_muon_and_the_rest_as_by_adamw():
    torch.manual_seed(0)
    ours = [torch.randn(8, 16, 3, 3).to(memory_format=torch.channels_last), torch.randn(8, 8, 1, 1), torch.randn(8)]
    theirs, shared = [ours[0].flatten(1).clone(), *copy.deepcopy(ours[1:])], {"lr": 0.1, "weight_decay": 0.05}
    muon = torch.optim.Muon(theirs[:1], momentum=0.9, adjust_lr_fn="match_rms_adamw", **shared)
    optimizers = [ConvMuon(ours, momentum=0.9, **shared), muon, torch.optim.AdamW(theirs[1:], **shared)]
    for _ in range(6):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.reshape(other.shape).clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours[0].flatten(1), theirs[0], atol=0.01, rtol=0)  # torch's works in bfloat16
    torch.testing.assert_close(ours[1:], theirs[1:])
