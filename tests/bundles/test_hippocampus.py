"""Real scans under the real `torchrun`, on two CPU ranks and on two GPUs."""

import json

import pytest

from tests.support import bundles
from tests.support.gpus import Gpus
from tests.support.processes import torchrun_two

SETTINGS = {"max_epochs": 2, "epoch_length": 3, "batch_size": 4, "val_interval": 2, "checkpoint_interval": 2}
SETTINGS |= {"patch_size": 24, "network_args": "{'features': [4, 8, 8]}"}  # a GPU's own take minutes here


@pytest.mark.parametrize(
    "gpus",
    [None, pytest.param(Gpus(2), id="2 simulated"), pytest.param(Gpus(2, True), id="2 real", marks=pytest.mark.gpu(2))],
)
def test_it_trains_is_killed_resumes_and_evaluates(real_data, tmp_path, gpus):
    data = real_data / "msd_hippocampus"
    split = json.loads((data / "split.json").read_text())
    (tmp_path / "split.json").write_text(json.dumps({"train": split["train"][:8], "val": split["validation"][:3]}))
    killer = {
        "_target_": "tests.support.faults.KillOnce",
        "step": 5,
        "rank": 1,
        "marker": str(tmp_path / "killed once"),
    }
    steps = ["$@killer.attach(@train#trainer)", "$@train#trainer.run()"]
    (tmp_path / "kill.json").write_text(json.dumps({"killer": killer, "run": steps}))

    def run(mode, name, *overlay, **settings):
        settings |= {"split_file": tmp_path / "split.json", "num_workers": 0, **({} if gpus else {"device": "cpu"})}
        module = gpus.command("monai.bundle") if gpus else ["-m", "monai.bundle"]
        return torchrun_two(
            *module, *bundles.arguments("segmentation", mode, data, tmp_path / name, overlay, **settings)
        )

    code, log = run("train", "whole", **SETTINGS)
    assert code == 0 and f"2 processes on {'cuda' if gpus else 'cpu'}" in log and "Grad strides" not in log, log
    assert run("train", "killed", tmp_path / "kill.json", **SETTINGS)[0] and (tmp_path / "killed once").exists()
    code, log = run("train", "killed", **SETTINGS)
    assert code == 0 and "Resuming from step" in log, log
    assert bundles.results(tmp_path / "killed") == bundles.results(tmp_path / "whole")
    plan = tmp_path / "killed" / "models" / "plan.json"  # training's scores are of all parts of a label
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"largest_component": []}))
    code, log = run("evaluate", "killed")
    assert code == 0 and len(list((tmp_path / "killed" / "predictions").iterdir())) == 3, log
    assert bundles.scores(tmp_path / "killed")["dice"] == pytest.approx(bundles.scores(tmp_path / "whole")["dice"])
