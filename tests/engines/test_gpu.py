"""The engines on CUDA. Each test runs on simulated devices, and on real ones if there are any."""

import os
from functools import partial
from operator import itemgetter

import pytest
import torch
import torch.distributed as dist
from ignite.engine import Events
from ignite.metrics import MeanAbsoluteError
from monai.engines import IterationEvents
from torch import nn

from monai_ext.data import KeyedLoader
from monai_ext.engines import SupervisedEvaluatorMGPU
from monai_ext.networks import FrameFusion
from monai_ext.runtime import Runtime
from tests.support import toy
from tests.support.gpus import Gpus, allow_one_wait_a_step, on_gpus
from tests.support.processes import LOOPBACK, free_port

CLOSE = {"atol": 5e-3, "rtol": 5e-3}  # cuDNN may convolve in TF32


@on_gpus(1)
def test_cuda_agrees_with_the_cpu(gpus):
    (result,) = gpus.launch(1, toy.train, device=None, channels_last=True).ok().results
    torch.testing.assert_close(result, toy.train(), **CLOSE)


def train_fp16(folder, pause):
    Runtime(deterministic=True)
    options = {"device": "cuda", "amp": True, "max_epochs": 4, "checkpoint_dir": folder, "checkpoint_interval": 1}
    engine, seen = toy.trainer(net=toy.network(dropout=0.2), **options), set()
    engine.scaler.set_growth_interval(2)
    engine.add_event_handler(IterationEvents.FORWARD_COMPLETED, lambda e: seen.add(e.state.output["pred"].dtype))
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=pause), lambda e: e.interrupt())
    engine.run()
    return toy.weights(engine.module).tolist(), engine.scaler.state_dict(), seen


@on_gpus(1, 2)
def test_fp16_resumes_with_its_scale(gpus, tmp_path):
    def run(name, pause):
        return gpus.launch(gpus.count, train_fp16, tmp_path / name, pause).ok().results

    run("broken", 7)
    whole = run("whole", 99)
    assert run("broken", 99) == whole and whole[0][2] == {torch.float16}


def clip_an_overflow():
    net = nn.Conv2d(1, 1, 1)
    before, cases = toy.weights(net), [{"image": torch.ones(1, 6, 6), "label": torch.full((1, 6, 6), 50.0)}] * 4
    engine = toy.trainer(KeyedLoader(cases, 4), net, max_epochs=1, device=None, amp=True)

    @engine.on(IterationEvents.BACKWARD_COMPLETED)
    def clip():
        engine.scaler.unscale_(engine.optimizer)
        nn.utils.clip_grad_value_(net.parameters(), 1.0)

    engine.run()
    return torch.equal(toy.weights(net), before), engine.scaler.get_scale()


@on_gpus(1)
def test_an_overflow_that_a_handler_clips_makes_no_update(gpus):
    assert gpus.launch(1, clip_an_overflow).ok().results == [(True, 2**15)]


def count_waits(**options):
    allow_one_wait_a_step()
    net = toy.network(norm=True)
    toy.train(net=net, device=None, non_blocking=True, optimizer=torch.optim.AdamW(net.parameters()), **options)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    "options", [{}, {"amp": True, "max_grad_norm": 1.0, "ema": 0.9, "accumulation_steps": 2, "decollate": "views"}]
)
def test_a_step_waits_for_the_host_once(size, options):
    assert "Waits in step 6: 1" in Gpus(2).launch(size, count_waits, **options).ok().log


def train_in_parallel(ids, amp):
    engine, seen = toy.trainer(device=[f"cuda:{gpu}" for gpu in ids], amp=amp), set()
    engine.module[0].register_forward_hook(lambda _, inputs, output: seen.add((len(output), output.dtype)))
    engine.run()
    return engine.net.device_ids, seen, toy.weights(engine.module)


@on_gpus(1, 2)
@pytest.mark.parametrize(("amp", "dtype"), [(False, torch.float32), ("bf16", torch.bfloat16)])
def test_data_parallel_splits_the_batch_and_keeps_the_type(gpus, amp, dtype):
    ids = [0, gpus.count - 1]
    ((used, seen, result),) = gpus.launch(1, train_in_parallel, ids, amp).ok().results
    assert used == ids and seen == {(2, dtype)}
    torch.testing.assert_close(result, toy.train(), atol=0.02 if amp else CLOSE["atol"], rtol=0)


def train_distributed(backend=None, **options):
    """With a `backend`, all ranks are on GPU 0, in a group of the user's."""
    if backend:
        for name, value in {"RANK": 0, "WORLD_SIZE": 1, "MASTER_PORT": free_port(), **LOOPBACK}.items():
            os.environ.setdefault(name, str(value))
        os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_RANK="0")
        dist.init_process_group(backend)
    result = toy.train(device=None, distributed=True, net=toy.network(norm=True), sync_batch_norm=True, **options)
    return dist.get_backend(), torch.cuda.current_device(), result


@on_gpus(2)
def test_nccl_with_sync_batch_norm(gpus):
    for rank, (backend, device, result) in enumerate(gpus.launch(2, train_distributed).ok().results):
        assert (backend, device) == ("nccl", rank)
        torch.testing.assert_close(result, toy.train(net=toy.network(norm=True)), **CLOSE)


@on_gpus(1)
@pytest.mark.parametrize(("size", "backend"), [(1, "nccl"), (2, "gloo")])
def test_ddp_on_one_gpu(gpus, size, backend):
    for used, device, result in gpus.launch(size, train_distributed, backend).ok().results:
        assert (used, device) == (backend, 0)
        torch.testing.assert_close(result, toy.train(net=toy.network(norm=True)), **CLOSE)


def evaluate_with_odd_buffers():
    rank, net = Runtime().world.rank, toy.network()
    net.register_buffer("transposed", torch.arange(6.0).view(2, 3).T + rank)
    net.to("cuda").register_buffer("expanded", torch.full([1], float(rank), device="cuda").expand(4))
    SupervisedEvaluatorMGPU(None, KeyedLoader(toy.items(3)), net).run()
    return [buffer.tolist() for buffer in net.buffers()]


@on_gpus(2)
def test_any_buffer_reaches_all_ranks_over_nccl(gpus):
    expected = [[[0, 3], [1, 4], [2, 5]], [0, 0, 0, 0]]
    assert gpus.launch(2, evaluate_with_odd_buffers).ok().results == [expected] * 2


def levels_kept(device, dtype):
    ramp = (torch.arange(128 * 128) * 4 / 65535).view(1, 1, 1, 128, 128).expand(1, 3, 1, 128, 128).to(device)
    net, found = FrameFusion(1, 2, flow_levels=0).to(device), []
    expected = nn.functional.interpolate(ramp[:, 1], scale_factor=2, mode="bicubic")
    for is_training in (False, True):
        with torch.autocast(device, dtype), torch.set_grad_enabled(is_training):
            found.append(65535 * (net(ramp) - expected).abs().max().item())
    return found


@on_gpus(1)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_video_keeps_16_bits_under_autocast(gpus, dtype):
    (errors,) = gpus.launch(1, levels_kept, "cuda", dtype).ok().results
    assert max(errors + levels_kept("cpu", dtype)) < 0.05  # of one level


@pytest.mark.parametrize(("size", "device", "count"), [(1, None, 1), (1, [0, 1], 0), (1, "cuda:1", 0), (2, None, 0)])
def test_plain_python_says_how_to_use_all_gpus(size, device, count):
    log = Gpus(2).launch(size, partial(toy.train, max_epochs=1), device=device).ok().log
    assert log.count("torchrun --standalone --nproc_per_node 2") == count


def devices_under_slurm(job):
    os.environ.update(job, LOCAL_WORLD_SIZE="2", GROUP_WORLD_SIZE="1", TORCHELASTIC_RUN_ID="x")
    first = Runtime().device
    engine = toy.trainer(device=None, key_train_metric={"error": MeanAbsoluteError(itemgetter("pred", "label"))})
    engine.run()
    return str(first), str(engine.state.device), os.environ["LOCAL_RANK"], os.environ["SLURM_JOB_ID"]


@pytest.mark.parametrize(
    "job",
    [
        pytest.param({"SLURM_JOB_ID": "1"}, id="salloc"),
        pytest.param({"SLURM_JOB_ID": "1", "SLURM_LOCALID": "0"}, id="srun torchrun"),
        pytest.param({"SLURM_JOB_ID": "1", "SLURM_LOCALID": "0", "LOCAL_RANK": "0"}, id="overwritten before us"),
    ],
)
def test_under_slurm_each_rank_keeps_its_gpu(job):
    expected = [(f"cuda:{rank}", f"cuda:{rank}", str(rank), "1") for rank in range(2)]
    assert Gpus(2).launch(2, devices_under_slurm, job).ok().results == expected
