"""Store runs of today's code for later releases to open: `python -m tests.support.freeze tests/fixtures/release_N`."""

import json
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

from monai_ext.inference import export
from tests.support import bundles, faults
from tests.support.bundles import TINY
from tests.support.formats import FIXTURES
from tests.support.processes import launch

BRIEF = {"max_epochs": 2, "epoch_length": 3, "batch_size": 4, "val_interval": 1, "checkpoint_interval": 2}
RUNS = {
    "segmentation": {},
    "segmentation_full": {"recipe": "full", "gpu_memory": 8, "network_args": {"features": [4, 8]}},
    "segmentation_partly": {"missing_structures": "unknown", "network_args": {"features": [4, 8]}},
    "restoration": TINY["restoration"].settings,
    "video_sr": TINY["video_sr"].settings,
    "detection": {"network_args": {"channels": [8, 16], "strides": [2]}},
    "embedding": {"network_args": {"channels": [8, 16], "strides": [2, 2]}},
}
UNUSED = ("cache", "*.html", ".lock", "examples.json", "checkpoint_previous.pt", "model_final.pt", "*.embedding.npy")


def bundle_of(name):
    return "segmentation" if name.startswith("segmentation") else name


def set_up():
    os.chdir(tempfile.gettempdir())  # which run.json records
    faults.lack_numba()


def kill_after_checkpoint():
    set_up()
    faults.kill_at_step(5)


def write_json(path, content):
    path.write_text(json.dumps(content, indent=1) + "\n")


def freeze(name, folder, work):
    """Run in `work`, and keep in `folder` what the tests need."""
    bundle, settings = bundle_of(name), BRIEF | RUNS[name]
    data, finished = work / "data", work / "finished"
    if name == "segmentation_partly":
        shutil.copytree(FIXTURES / "release_2" / "segmentation_overlaps" / "data", data)
    else:
        TINY[bundle].write(data)
    run = partial(bundles.run, bundle, setup=set_up)
    assert run("train", data, work / "killed", setup=kill_after_checkpoint, **settings).codes == [-9]
    run("train", data, finished, **settings).ok()
    weights = torch.load(finished / "models" / "model_final.pt", weights_only=True)
    norms = {key: float(value.norm()) for key, value in weights.items() if value.ndim > 1}
    write_json(work / "final_norms.json", norms)
    write_json(work / "settings.json", settings)
    with tempfile.TemporaryDirectory() as evaluated:
        run("evaluate", data, evaluated, model_dir=str(finished)).ok()
        write_json(work / "scores.json", bundles.scores(Path(evaluated)))
    run("inference", data, finished).ok()
    if name == "segmentation":
        launch(1, export, finished, work / "export").ok()
    else:
        (finished / "models" / "checkpoint.pt").unlink()
    shutil.copytree(work, folder, ignore=shutil.ignore_patterns(*UNUSED))


if __name__ == "__main__":
    target = Path(sys.argv[1])
    with tempfile.TemporaryDirectory(prefix=target.name) as root:
        for name in RUNS:
            freeze(name, target / name, Path(root, name))
