"""Planning and predicting on simulated GPUs that are large, or short of memory."""

import pytest
import torch
from monai.inferers import SlidingWindowInferer

from monai_ext.networks import ResidualUNet
from monai_ext.runtime import Runtime
from monai_ext.tasks.segmentation import LabelMapInferer, Plan
from monai_ext.tasks.segmentation.planning import device
from monai_ext.workflow.planning import make_plan
from monai_ext.workflow.run import trial_run
from tests.support.cuda import driver
from tests.support.cuda.state import limits
from tests.support.gpus import Gpus

TINY = {"network_args": {"features": [4, 8]}}


def print_plan(data, settings, memory=16, convolution=float("inf")):
    driver._MEMORY = memory * 2**30
    limits["convolution"] = convolution
    device._TRIAL_SECONDS = 0
    with trial_run("segmentation", {"dataset_dir": data, **TINY, **settings}) as trial:
        plan = make_plan(trial)
    print(plan.describe())
    print("Voxels", plan.batch_share * torch.Size(plan.patch_size).numel())


def planned(*arguments, **options):
    log = Gpus(1).launch(1, print_plan, *arguments, **options).ok().log
    return log, int(log.rpartition("Voxels ")[2].split()[0])


@pytest.mark.parametrize(("settings", "planned_for"), [({}, 24), ({"gpu_memory": 80}, 80)])
def test_a_large_gpu_is_planned_for_24_gb_unless_more_is_asked_for(settings, planned_for, phantoms):
    log, _ = planned(phantoms, settings, memory=80)
    assert f"that fits {planned_for} GB" in log and "duration: about " in log


@pytest.mark.parametrize(("settings", "steps"), [({"max_epochs": 3}, "750"), ({"epoch_length": 2}, "2,000")])
def test_the_plan_prints_the_steps_that_are_set(settings, steps, phantoms):
    assert f"  steps: {steps}\n      as set\n" in planned(phantoms, settings)[0]


def test_a_plan_shrinks_when_cudnn_has_no_room(phantoms):
    _, voxels = planned(phantoms, {"amp": False})
    log, fewer = planned(phantoms, {"amp": False}, convolution=4 * 8 * voxels - 1)  # the decoder joins 8 channels
    assert "A trial ran out of memory" in log and fewer < voxels


def predict_with_limits():
    plan = Plan({"background": 0, "a": 1, "b": 2}, ["c"], [1] * 3, [{"kind": "none"}], [8] * 3, "", {})
    torch.manual_seed(0)
    network = ResidualUNet(3, 1, 3, [4, 4], [2]).eval().to("cuda")
    torch.nn.init.zeros_(network.heads[0].bias)
    image = torch.randn(1, 1, 8, 8, 64).to("cuda")
    inferer = LabelMapInferer(plan, SlidingWindowInferer(plan.patch_size, 4, 0.25))
    expected = inferer(image, network)
    limits["tensor"] = 4 * 8 * 8**3  # one window's widest tensor, which is smaller than the sums
    assert torch.equal(inferer(image, network), expected) and len(expected.unique()) > 1


def test_sums_that_do_not_fit_the_gpu_go_to_main_memory():
    Gpus(1).launch(1, predict_with_limits).ok()


def tuning_after(deterministic):
    Runtime(deterministic=deterministic)
    Runtime()  # as each engine makes one
    print("Tuned:", torch.backends.cudnn.benchmark)


@pytest.mark.parametrize(("deterministic", "is_tuned"), [(False, True), (True, False), (None, False)])
def test_cudnn_is_tuned_where_determinism_is_turned_off(deterministic, is_tuned):
    assert f"Tuned: {is_tuned}" in Gpus(1).launch(1, tuning_after, deterministic).ok().log
