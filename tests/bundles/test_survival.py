"""Kills, signals, full disks and rival jobs, with real processes."""

import json
import shutil
import signal
import subprocess
import time
from functools import partial

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from monai_ext.datasets.synthetic.phantoms import write_phantoms
from tests.support import bundles, faults
from tests.support.processes import ROOT, free_port, torchrun
from tests.support.scans import rewrite

SETTINGS = {
    "max_epochs": 4,
    "epoch_length": 5,
    "batch_size": 4,
    "accumulation_steps": 2,
    "val_interval": 1,
    "checkpoint_interval": 2,
    "network_args": {"features": [4, 8]},
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("data"), 8, (16, 16, 12))


def start(data, output, **settings):
    return bundles.start("segmentation", "train", data, output, **{**SETTINGS, **settings})


def train(data, output, **settings):
    return start(data, output, **settings).finish()


@pytest.fixture(scope="module")
def undisturbed(data, tmp_path_factory):
    known = {}

    def get(size):
        if size not in known:
            known[size] = tmp_path_factory.mktemp("whole")
            train(data, known[size], size=size).ok()
        return known[size]

    return get


def saved_step(output):
    return torch.load(output / "models" / "checkpoint.pt", weights_only=True)["iteration"]


@pytest.mark.parametrize("size", [1, 3])
def test_kill_9_at_the_worst_moments(data, undisturbed, tmp_path, size):
    kills = [
        partial(faults.kill_at_step, 3, rank=size - 1),
        partial(faults.kill_in_save, "model.pt", half_written=True),
        partial(faults.kill_at_step, 10),
        partial(faults.kill_in_validation, 3),
        partial(faults.kill_in_save, "checkpoint.pt", half_written=True),
        partial(faults.kill_in_save, "checkpoint.pt", half_written=False),
        partial(faults.kill_in_save, "model_final.pt", half_written=True),
    ]
    for number, kill in enumerate(kills):
        outcome = train(data, tmp_path, size=size, setup=kill, num_workers=2 * (number in (0, 3)))
        assert -signal.SIGKILL in outcome.codes and all(outcome.codes), outcome.log
        for path in (tmp_path / "models").glob("*.pt"):
            assert torch.load(path, weights_only=True)
    assert "Resuming from step 19" in train(data, tmp_path, size=size).ok().log
    assert bundles.results(tmp_path) == bundles.results(undisturbed(size))
    assert not list(tmp_path.rglob("*.partial"))
    events = EventAccumulator(str(tmp_path / "logs")).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, 21))
    assert [event.step for event in events.Scalars("validation/dice")] == [5, 10, 15, 20]


def test_workers_do_not_change_the_weights(data, tmp_path):
    for workers in (0, 2):
        train(data, tmp_path / str(workers), num_workers=workers, threads=2).ok()
    assert bundles.results(tmp_path / "0") == bundles.results(tmp_path / "2")


@pytest.mark.parametrize("size", [1, 3])
def test_signals_save_on_all_ranks_and_exit(data, undisturbed, tmp_path, size):
    for step, saved, number in ((3, 4, signal.SIGTERM), (10, 10, signal.SIGUSR1), (12, 12, signal.SIGINT)):
        fault = partial(faults.signal_at_step, step, number, rank=size - 1)
        outcome = train(data, tmp_path, size=size, setup=fault, num_workers=1, checkpoint_interval=None)
        assert outcome.codes == [128 + number] * size and "Traceback" not in outcome.log, outcome.log
        assert f"Stopped by {number.name} after step {saved}" in outcome.logs[0] and saved_step(tmp_path) == saved
    outcome = train(data, tmp_path, size=size, time_limit=0.001)
    assert outcome.codes == [75] * size and "the time limit" in outcome.log and saved_step(tmp_path) == 14
    assert not (tmp_path / "models" / "model_final.pt").exists()
    train(data, tmp_path, size=size).ok()
    assert bundles.results(tmp_path) == bundles.results(undisturbed(size))


def group_is_gone(group, seconds=20):
    """Whether all of a process group's processes end in time; those that nobody has reaped count as ended."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        rows = subprocess.check_output(["ps", "-eo", "pgid=,stat="], text=True).splitlines()
        if not any(row.split()[0] == str(group) and not row.split()[1].startswith("Z") for row in rows):
            return True
        time.sleep(0.1)
    return False


def test_forkserver_workers_outlive_a_signal_but_not_their_trainer(data, undisturbed, tmp_path):
    stops = {143: partial(faults.signal_at_step, 3, signal.SIGTERM), -9: partial(faults.kill_at_step, 8)}
    for code, fault in stops.items():
        job = start(data, tmp_path, setup=partial(faults.use_forkserver, fault), num_workers=1)
        outcome = job.finish()
        assert outcome.codes == [code] and "Traceback" not in outcome.log, outcome.log
        assert group_is_gone(job.processes[0].pid)
    train(data, tmp_path).ok()
    assert bundles.results(tmp_path) == bundles.results(undisturbed(1))


def test_a_failing_rank_ends_all_and_its_error_is_the_one_shown(data, tmp_path):
    outcome = train(data, tmp_path, size=3, setup=partial(faults.raise_at_step, 4, rank=1), num_workers=1)
    assert outcome.codes == [1, 1, 1] and "ZeroDivisionError: the real cause" in outcome.logs[1]
    assert all("another rank failed" in log and "Traceback" not in log for log in outcome.logs[::2])
    assert saved_step(tmp_path) == 2


@pytest.mark.parametrize("size", [1, 3])
def test_a_full_disk_leaves_the_last_good_files(data, undisturbed, tmp_path, size):
    outcome = train(data, tmp_path, size=size, setup=partial(faults.fill_disk_at_step, 8, 30_000))
    assert outcome.codes == [1] * size and "Traceback" not in outcome.log, outcome.log
    assert "Cannot write" in outcome.logs[0] and "checkpoint.pt" in outcome.logs[0] and saved_step(tmp_path) == 7
    assert not list(tmp_path.rglob("*.partial"))
    train(data, tmp_path, size=size).ok()
    assert bundles.results(tmp_path) == bundles.results(undisturbed(size))


def test_a_second_job_is_refused_and_a_dead_one_does_not_block(data, tmp_path):
    first = start(data, tmp_path, max_epochs=10_000, num_workers=1)
    try:
        first.wait_for("Epoch 1/")
        second = train(data, tmp_path, size=2)
        assert second.codes == [1, 1] and f"Another job (process {first.processes[0].pid} " in second.logs[0]
        assert first.processes[0].is_alive()
    finally:
        first.processes[0].kill()
    assert "Resuming" in train(data, tmp_path, max_epochs=10_000, time_limit=0.001).log


def test_a_finished_run_and_changed_settings_touch_nothing(data, undisturbed, tmp_path):
    output, other = shutil.copytree(undisturbed(1), tmp_path / "out"), shutil.copytree(data, tmp_path / "moved")
    before = bundles.snapshot(output)
    assert "already finished" in train(other, output).ok().log
    for settings, message in [
        ({"seed": 1}, "seed: was 0, now 1"),
        ({"batch_size": 2}, "batch_size: was 4, now 2"),
        ({"labels": {"hepar": 1, "spleen": 2, "kidney": 5, "spine": 8}}, "labels: was {'background': 0, 'liver'"),
        ({}, "data set: was"),
    ]:
        if not settings:
            for path in (other / "labels").iterdir():
                rewrite(path, lambda x: x[::-1])
        outcome = train(other, output, max_epochs=9, **settings)
        assert outcome.codes == [1] and message in outcome.log and "--init_weights" in outcome.log
    assert bundles.snapshot(output) == before


def test_weights_without_a_checkpoint_are_kept_and_can_be_fine_tuned(data, undisturbed, tmp_path):
    (tmp_path / "models").mkdir()
    weights = shutil.copy(undisturbed(1) / "models" / "model.pt", tmp_path / "models")
    outcome = train(data, tmp_path)
    assert outcome.codes == [1] and "would overwrite it" in outcome.log
    train(data, tmp_path / "tuned", init_weights=weights, learning_rate=1e-9, max_epochs=1).ok()
    tuned, source = (torch.load(path, weights_only=True) for path in (tmp_path / "tuned/models/model.pt", weights))
    for key in (key for key in source if key.endswith("weight")):
        torch.testing.assert_close(tuned[key], source[key])


def test_an_unset_batch_size_is_kept_when_the_processes_change(data, tmp_path):
    assert train(data, tmp_path, size=2, batch_size=None, time_limit=0.001).codes == [75, 75]
    train(data, tmp_path, batch_size=None).ok()
    record = json.loads((tmp_path / "run.json").read_text())
    share = json.loads((tmp_path / "models" / "plan.json").read_text())["batch_share"]
    assert (record["settings"]["batch_size"], record["processes"]) == (2 * share, 1)


def test_a_version_1_checkpoint_resumes(tmp_path):
    """The fixture is a run that was stopped at step 7; see its README."""
    root = shutil.copytree(ROOT / "tests" / "fixtures" / "run_v1", tmp_path / "run")
    assert torch.load(root / "models" / "checkpoint.pt", weights_only=True)["format_version"] == 1
    log = train(root / "data", root, max_epochs=2, network_name=None, network_args=None).ok().log
    assert "Resuming from step 7" in log and "start afresh" not in log
    expected, ours = (torch.load(root / name, weights_only=True) for name in ("expected.pt", "models/model_final.pt"))
    # A bias in front of batch normalization has only rounding noise for a gradient, which Adam magnifies.
    keys = [key for key in expected if key.endswith("weight")]
    torch.testing.assert_close([ours[key] for key in keys], [expected[key] for key in keys], atol=1e-4, rtol=1e-3)
    bundles.run("segmentation", "inference", root / "data", root, weights=str(root / "expected.pt")).ok()


def start_torchrun(data, output, options, settings=SETTINGS, overlay=()):
    arguments = bundles.arguments("segmentation", "train", data, output, overlay, device="cpu", **settings)
    return torchrun(*options, "-m", "monai.bundle", *arguments)


def test_two_nodes_restart_a_killed_worker(data, undisturbed, tmp_path):
    killer = {"_target_": "tests.support.faults.KillOnce", "step": 8, "rank": 1, "marker": str(tmp_path / "killed")}
    (tmp_path / "kill.json").write_text(
        json.dumps({"killer": killer, "run": ["$@killer.attach(@train#trainer)", "$@train#trainer.run()"]})
    )
    options = ["--nnodes=2", "--nproc_per_node=1", "--max-restarts=3", "--rdzv-backend=c10d", "--rdzv-id=test"]
    options += [f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    agents = [start_torchrun(data, tmp_path / "out", options, overlay=[str(tmp_path / "kill.json")]) for _ in range(2)]
    try:
        log = "".join(agent.communicate(timeout=300)[0] for agent in agents)
    finally:
        for agent in agents:
            agent.kill()
    assert [agent.returncode for agent in agents] == [0, 0], log
    assert (tmp_path / "killed").exists() and "Resuming from step 7" in log
    assert bundles.results(tmp_path / "out") == bundles.results(undisturbed(2))


def test_ranks_do_not_outlive_a_killed_torchrun(data, tmp_path):
    options = ["--nproc_per_node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    agent = start_torchrun(data, tmp_path, options, {**SETTINGS, "max_epochs": 10_000, "time_limit": 120})
    try:
        assert any("Epoch 1/" in line for line in agent.stdout)
    finally:
        agent.kill()
    since = time.monotonic()
    assert "Stopped by SIGTERM" in agent.stdout.read(), f"after {time.monotonic() - since:.0f} s"
