import pytest
import torch
from ignite.engine import Events
from monai.engines import IterationEvents

from monai_ext.engines import get_device_list
from tests.support import toy
from tests.support.processes import launch

CLOSE = {"atol": 5e-3, "rtol": 5e-3}  # cuDNN may convolve in TF32


@pytest.mark.gpu
def test_cuda_agrees_with_the_cpu():
    torch.testing.assert_close(toy.train(device=None, channels_last=True), toy.train(), **CLOSE)


@pytest.mark.gpu
def test_fp16_resumes_with_its_scale(tmp_path):
    def run(folder, pause):
        options = {"device": "cuda", "amp": True, "max_epochs": 4, "checkpoint_dir": folder, "checkpoint_interval": 1}
        engine, seen = toy.trainer(net=toy.network(dropout=0.2), **options), set()
        engine.add_event_handler(IterationEvents.FORWARD_COMPLETED, lambda e: seen.add(e.state.output["pred"].dtype))
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=pause), lambda e: e.interrupt())
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            engine.run()
        assert seen == {torch.float16}
        return toy.weights(engine.module).tolist(), engine.scaler.state_dict()

    run(tmp_path / "broken", 7)
    assert run(tmp_path / "broken", 99) == run(tmp_path / "whole", 99)


@pytest.mark.gpu(2)
def test_data_parallel():
    engine = toy.trainer(device=get_device_list([0, 1]))
    engine.run()
    assert engine.net.device_ids == [0, 1]
    torch.testing.assert_close(toy.weights(engine.module), toy.train(), **CLOSE)


def train_with_nccl():
    result = toy.train(device=None, net=toy.network(norm=True), sync_batch_norm=True)
    return torch.distributed.get_backend(), torch.cuda.current_device(), result


@pytest.mark.gpu(2)
def test_nccl_with_sync_batch_norm():
    for rank, (backend, device, result) in enumerate(launch(2, train_with_nccl).ok().results):
        assert (backend, device) == ("nccl", rank)
        torch.testing.assert_close(result, toy.train(net=toy.network(norm=True)), **CLOSE)
