"""A writer of a folder is killed at each of its steps, and run again."""

import os
import signal
import subprocess
import sys

import pytest

from monai_ext import cli
from monai_ext.errors import SettingError
from monai_ext.utils.files import atomic_folder
from tests.support.overlays import files

WRITER = """
import os, signal, sys
from pathlib import Path
from monai_ext.utils.files import atomic_folder

def write(target, steps):
    def count(event, _):
        nonlocal steps
        if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"):
            steps -= 1
            if steps < 0:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    with atomic_folder(target) as folder:
        (folder / "models").mkdir()
        for name in ("a", "b", "models/c"):
            (folder / name).write_text("old")

for steps, target in enumerate(sys.argv[1:]):
    if not os.fork():
        write(Path(target), steps)
        os._exit(0)
    print(os.wait()[1], flush=True)
"""
HOLDER = """
import sys
from pathlib import Path
from monai_ext.utils.files import atomic_folder

with atomic_folder(Path(sys.argv[1])) as folder:
    (folder / "a").write_text("first")
    print(flush=True)
    input()
"""
OLD = dict.fromkeys(("a", "b", "models/c"), b"old")


def killed_at_each_step(folder, exists):
    targets = [folder / str(steps) / "out" for steps in range(30)]
    for target in targets:
        (target if exists else target.parent).mkdir(parents=True)
    codes = subprocess.run([sys.executable, "-c", WRITER, *targets], capture_output=True, check=True).stdout.split()
    assert (int(codes[0]), int(codes[-1])) == (signal.SIGKILL, 0)
    return targets


def write_new(target):
    with atomic_folder(target) as folder:
        (folder / "a").write_text("new")


@pytest.mark.parametrize("exists", [False, True])
def test_a_killed_writer_can_be_run_again_and_leaves_nothing(exists, tmp_path):
    for target in killed_at_each_step(tmp_path, exists):
        try:
            write_new(target)
        except SettingError:  # it was killed after its work was done
            assert files(target) == OLD
        else:
            assert files(target) == {"a": b"new"}
        assert not list(target.parent.rglob(".*"))


def test_what_somebody_has_worked_on_since_a_kill_is_kept(tmp_path):
    targets = [target for target in killed_at_each_step(tmp_path, True) if (target / "models").exists()]
    assert any(list(target.glob(".*")) for target in targets)
    for target in targets:
        (target / "models" / "mine").write_text("mine")
        with pytest.raises(SettingError, match="not an empty folder"):
            write_new(target)
        assert files(target)["models/mine"] == b"mine"


def test_a_writer_that_still_runs_is_left_alone(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], **pipes) as first:
        first.stdout.readline()
        with pytest.raises(SettingError, match="Another process is writing"):
            write_new(tmp_path)
        first.communicate(b"\n")
    assert files(tmp_path) == {"a": b"first"}


def test_new_fills_the_working_directory_after_a_kill(tmp_path, monkeypatch):
    target = next(target for target in killed_at_each_step(tmp_path, True) if (target / "a").exists())
    monkeypatch.chdir(target)
    assert cli.main(["new", "detection", "."]) == 0
    assert sorted(os.listdir()) == ["LICENSE", "configs", "docs"]
