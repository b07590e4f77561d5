"""Real scans, resumed under the real `torchrun`, on two CPU ranks and on two GPUs."""

import json
from functools import partial

import pytest

from tests.support import bundles, faults
from tests.support.gpus import Gpus
from tests.support.processes import torchrun_two

SETTINGS = {"max_epochs": 2, "epoch_length": 3, "batch_size": 4, "val_interval": 2, "checkpoint_interval": 2}
SETTINGS |= {"patch_size": 24, "network_args": {"features": [4, 8, 8]}}  # a GPU's own take minutes here


@pytest.mark.parametrize(
    "gpus",
    [None, pytest.param(Gpus(2), id="2 simulated"), pytest.param(Gpus(2, True), id="2 real", marks=pytest.mark.gpu(2))],
)
def test_it_trains_is_killed_resumes_and_evaluates(real_data, tmp_path, gpus):
    data = real_data / "msd_hippocampus"
    split = json.loads((data / "split.json").read_text())
    (tmp_path / "split.json").write_text(json.dumps({"train": split["train"][:8], "val": split["validation"][:3]}))
    common = {"split_file": str(tmp_path / "split.json"), "num_workers": 0, "device": None if gpus else "cpu"}

    def forked(mode, name, fault=None, **settings):
        setup = partial(gpus, *filter(None, [fault])) if gpus else fault
        return bundles.run("segmentation", mode, data, tmp_path / name, 2, setup=setup, **common, **settings)

    forked("train", "whole", **SETTINGS).ok()
    assert any(forked("train", "killed", partial(faults.kill_at_step, 5, rank=1), **SETTINGS).codes)
    module = gpus.command("monai.bundle") if gpus else ["-m", "monai.bundle"]
    code, log = torchrun_two(
        *module, *bundles.arguments("segmentation", "train", data, tmp_path / "killed", **common, **SETTINGS)
    )
    assert code == 0 and "Resuming from step" in log, log
    assert f"2 processes on {'cuda' if gpus else 'cpu'}" in log and "Grad strides" not in log, log
    assert bundles.results(tmp_path / "killed") == bundles.results(tmp_path / "whole")
    plan = tmp_path / "killed" / "models" / "plan.json"  # training's scores are of all parts of a label
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"largest_component": []}))
    forked("evaluate", "killed").ok()
    assert len(list((tmp_path / "killed" / "predictions").iterdir())) == 3
    assert bundles.scores(tmp_path / "killed")["dice"] == pytest.approx(bundles.scores(tmp_path / "whole")["dice"])
