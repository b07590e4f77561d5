"""Checks that the ranks make together."""

from __future__ import annotations

import contextlib
import hashlib
import signal
import time

import torch
from ignite.engine import Events
from monai.data import Dataset
from monai.networks.nets import UNet
from monai.transforms import Compose, RandFlipd, ToTensord

from monai_ext.data import KeyedLoader
from monai_ext.diagnostics.findings import FAILED, OK, SKIPPED, Finding
from monai_ext.diagnostics.site import Site
from monai_ext.engines import SupervisedTrainerMGPU
from monai_ext.engines.preemption import Preempted
from monai_ext.losses import PartialDiceCELoss
from monai_ext.runtime import Runtime, World

_AMP = {"cuda": "fp16", "cpu": "bf16"}
_STEPS = 12
_STOP_AT = 5
_VALUES = 2**23  # 32 MiB, like one of DDP's buckets
NETWORK_FIX = (
    "Run again with NCCL_DEBUG=INFO. If the nodes have several network interfaces, name the right one in "
    "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME. If one node hangs by itself, try NCCL_P2P_DISABLE=1."
)


def _join(site: Site) -> World:
    return Runtime(site.wanted, seed=0, timeout=10 * site.timeout, deterministic=True).world  # our deadline comes first


def check_collectives(site: Site) -> Finding:
    if site.board.size == 1:
        return Finding(SKIPPED, "one process needs none")
    if site.device.type == "cuda":
        gpus = site.board.exchange("gpu", str(torch.cuda.get_device_properties(site.device).uuid))
        if len(set(gpus)) < len(gpus):
            return Finding(FAILED, "Ranks share a GPU, which NCCL refuses.", "Leave device unset, with a GPU per rank.")
    world = _join(site)
    values = torch.full([_VALUES], world.rank + 1.0, device=site.device)
    world.broadcast_tensors([values])
    is_right = bool((values == 1).all())
    start = time.perf_counter()
    world.sum_tensors([values.add_(world.rank)])
    is_right &= bool((values == sum(range(1, world.size + 1))).all())
    seconds = max(world.gather(time.perf_counter() - start))
    if not is_right:
        return Finding(FAILED, "Values changed on their way between the ranks.", NETWORK_FIX)
    backend = torch.distributed.get_backend()
    return Finding(
        OK, f"{backend} broadcasts and sums correctly; {values.nbytes >> 20} MiB take {1000 * seconds:.0f} ms"
    )


def _digest(network: torch.nn.Module) -> str:
    return hashlib.sha256(b"".join(p.detach().cpu().numpy().tobytes() for p in network.parameters())).hexdigest()


def _trainer(site: Site, name: str) -> SupervisedTrainerMGPU:
    world = _join(site)
    keys = ["image", "label"]
    cases = [{"image": image, "label": (image > 0).long()} for image in torch.randn(8, 1, 16, 16, 16)]
    dataset = Dataset(cases, Compose([RandFlipd(keys, 0.5), ToTensord(keys, track_meta=False)]))
    network = UNet(3, 1, 2, channels=(8, 16), strides=(2,), norm="batch", dropout=0.1)
    return SupervisedTrainerMGPU(
        max_epochs=1,
        train_data_loader=KeyedLoader(dataset, 2 * world.size),
        network=network,
        optimizer=torch.optim.AdamW(network.parameters()),
        loss_function=PartialDiceCELoss(),
        device=site.device,
        epoch_length=_STEPS,
        amp=_AMP.get(site.device.type, False),
        decollate=False,
        checkpoint_dir=site.scratch / name,
    )


def check_training(site: Site) -> Finding:
    """Train twice: once undisturbed, and once stopped by a signal to the last rank and then resumed."""
    whole = _trainer(site, "whole")
    untrained = _digest(whole.module)
    whole.run()
    stopped = _trainer(site, "stopped")
    if site.board.rank == site.board.size - 1:
        stopped.add_event_handler(Events.ITERATION_STARTED(once=_STOP_AT), lambda: signal.raise_signal(signal.SIGTERM))
    with contextlib.suppress(Preempted):
        stopped.run()
    resumed = _trainer(site, "stopped")
    steps = []
    resumed.add_event_handler(Events.ITERATION_COMPLETED, lambda engine: steps.append(engine.state.iteration))
    resumed.run()
    weights = _digest(whole.module)
    precision = _AMP.get(site.device.type, "fp32")
    if len(set(whole.world.gather(weights))) > 1:
        return Finding(FAILED, "The ranks ended with different weights.", "Give all ranks the same kind of device.")
    if weights == untrained:
        return Finding(FAILED, f"No step in {precision} changed the weights.", "Train with --amp false.")
    if steps != list(range(_STOP_AT + 1, _STEPS + 1)):
        fix = "Choose an --output-dir on a file system that shows files as soon as they are written."
        return Finding(FAILED, f"A run that was stopped at step {_STOP_AT} did not go on from there.", fix)
    if _digest(resumed.module) != weights:
        fix = "Set CUBLAS_WORKSPACE_CONFIG=:4096:8 or leave it unset. If that does not help, train with --amp false."
        return Finding(FAILED, f"In {precision}, a resumed run differs from an undisturbed one.", fix)
    return Finding(OK, f"{_STEPS} steps in {precision}, stopped by SIGTERM and resumed, give bit-identical weights")


def check_planned_step(site: Site) -> Finding:
    if site.make_step is None:
        return Finding(SKIPPED, "give a segmentation data set, as in: monai-ext doctor DATA")
    site.step = site.make_step()
    return Finding(OK, f"{site.step.summary}: a step takes {site.step.seconds:.2g} s, and a validation fits")
