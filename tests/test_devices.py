import pytest
import torch

from monai_ext.engines import get_device_list
from monai_ext.errors import SettingError
from monai_ext.utils.devices import Machine, choose_devices


@pytest.mark.parametrize(
    ("device", "distributed", "machine", "expected"),
    [
        (None, False, Machine(0), ["cpu"]),
        ("null", False, Machine(0, mps=True), ["mps"]),
        (None, True, Machine(0, mps=True), ["cpu"]),
        (None, False, Machine(4), ["cuda:0"]),
        (None, True, Machine(4, local_rank=3), ["cuda:3"]),
        (torch.device("cuda:0"), True, Machine(4, local_rank=2), ["cuda:2"]),
        ("cuda:1", True, Machine(4, local_rank=2), ["cuda:1"]),
        (None, True, Machine(1, local_rank=2, shares_gpus=False), ["cuda:0"]),
        ("cpu", True, Machine(4, local_rank=2), ["cpu"]),
        ([1, 3], False, Machine(4), ["cuda:1", "cuda:3"]),
        ([2, 5], False, Machine(4), ["cuda:0", "cuda:1"]),
        ([0, 1, 2], False, Machine(2), ["cuda:0", "cuda:1"]),
        ([0, 1], False, Machine(0), ["cpu"]),
        (["cuda:1", 0, torch.device("cuda:2")], False, Machine(3), ["cuda:1", "cuda:0", "cuda:2"]),
    ],
)
def test_device_plan(device, distributed, machine, expected):
    assert [str(chosen) for chosen in choose_devices(device, distributed, machine)] == expected


@pytest.mark.parametrize(
    ("device", "distributed", "machine", "message"),
    [
        ([0, 1], True, Machine(2), "takes one"),
        ("cuda:2", False, Machine(2), "sees 2 GPUs"),
        ("gpu", False, Machine(2), "must be like"),
        ([], False, Machine(2), "one or more"),
        (["cpu", "cuda"], False, Machine(2), "mixes"),
        (None, True, Machine(2, local_rank=2), "nproc_per_node"),
    ],
)
def test_impossible_devices_are_refused(device, distributed, machine, message):
    with pytest.raises(SettingError, match=message):
        choose_devices(device, distributed, machine)


def test_get_device_list_logs_a_substitution(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert get_device_list(1) == [torch.device("cuda:1")]
    assert not caplog.text
    assert get_device_list([6, 7]) == [torch.device("cuda:0"), torch.device("cuda:1")]
    assert "using [0, 1]" in caplog.text
