"""One planted fault of each kind, to show that the simulated GPUs catch it."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ignite.engine import Events
from torch import nn

from monai_ext.runtime import Runtime
from tests.support import cuda, toy
from tests.support.cuda.state import limits
from tests.support.gpus import Gpus, allow_one_wait_a_step


def train_with(loss=F.mse_loss, handler=lambda engine: None, **options):
    Runtime(deterministic=True)
    allow_one_wait_a_step()
    engine = toy.trainer(device=None, loss_function=loss, amp="auto", non_blocking=True, **options)
    engine.add_event_handler(Events.ITERATION_COMPLETED, handler)
    engine.run()


class Resizing(nn.Conv2d):
    def forward(self, images):
        return F.interpolate(super().forward(images), images.shape[2:], mode="bicubic", antialias=True)


def rank_on_gpu_0():
    Runtime()
    dist.all_reduce(torch.ones(1, device="cuda:0"))


def convolve_as_torch_2_9():
    torch.__version__ = "2.9.1"
    with torch.autocast("cuda"):
        nn.Conv3d(1, 1, 3).to("cuda")(torch.ones(1, 1, 3, 3, 3, device="cuda"))


def plant(fault):
    {
        "nothing": train_with,
        "a weight on the host": lambda: train_with(lambda pred, label: (pred - label) * torch.ones(6)),
        "a weight on another GPU": lambda: train_with(lambda pred, label: pred * torch.ones(6, device="cuda:1")),
        "numpy": lambda: train_with(handler=lambda engine: engine.state.output["pred"].detach().numpy()),
        "a second wait": lambda: train_with(handler=lambda engine: engine.state.output["pred"].sum().item()),
        "a blocking copy": lambda: train_with(lambda pred, label: pred * torch.tensor([2.0], device="cuda")),
        "no deterministic gradient": lambda: train_with(net=Resizing(1, 1, 3)),
        "no deterministic loss": lambda: train_with(lambda pred, label: F.cross_entropy(pred, 0 * label[:, 0].long())),
        "unsafe under autocast": lambda: train_with(lambda pred, label: F.binary_cross_entropy(pred.sigmoid(), label)),
        "an outer product": lambda: torch.bmm(torch.ones(2, 3, 1, device="cuda"), torch.ones(2, 1, 3, device="cuda")),
        "no room for cuDNN": lambda: limits.update(convolution=8) or train_with(),
        "no room for a tensor": lambda: limits.update(tensor=8) or train_with(),
        "torch 2.9": convolve_as_torch_2_9,
        "NCCL: a host tensor": lambda: Runtime() and dist.all_reduce(torch.ones(1)),
        "NCCL: not contiguous": lambda: Runtime() and dist.broadcast(torch.ones(2, 3, device="cuda").T, 0),
        "NCCL: one GPU twice": rank_on_gpu_0,
    }[fault]()


def test_sound_code_passes():
    assert "Waits in step 2: 1" in Gpus(2).launch(1, plant, "nothing").ok().log


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("a weight on the host", "mixes devices: ['cpu', 'cuda:0']"),
        ("a weight on another GPU", "mixes devices: ['cuda:0', 'cuda:1']"),
        ("numpy", "numpy() of a tensor on cuda:0"),
        ("a second wait", "step 2 waits for ['tolist at update.py"),
        ("a blocking copy", "step 2 waits for ['a copy to cuda:0 at test_simulated_cuda.py"),
        ("no deterministic gradient", "_upsample_bicubic2d_aa_backward has no deterministic form"),
        ("no deterministic loss", "nll_loss2d_forward has no deterministic form"),
        ("unsafe under autocast", "unsafe to autocast"),
        ("an outer product", "needs a C compiler"),
        ("no room for cuDNN", "RuntimeError: GET was unable to find an engine"),
        ("no room for a tensor", "CUDA out of memory"),
        ("torch 2.9", "from cuDNN"),
        ("NCCL: a host tensor", "takes only dense CUDA tensors"),
        ("NCCL: not contiguous", "takes only contiguous tensors"),
        ("NCCL: one GPU twice", "needs a GPU for each rank"),
    ],
)
def test_a_planted_fault_is_caught(fault, message):
    outcome = Gpus(2).launch(1 + fault.startswith("NCCL"), plant, fault)
    assert all(outcome.codes) and message in outcome.log, outcome.log


def test_peak_bytes_follows_what_is_alive():
    with cuda.PeakBytes() as memory:
        for _ in range(3):
            torch.ones(2**30, device="meta").view(2, -1).add_(1).double()
    assert memory.peak == (4 + 8) * 2**30
