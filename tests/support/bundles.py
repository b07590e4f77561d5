"""Calling the bundles as `python -m monai.bundle run` does."""

import hashlib
import json

import monai.bundle
import torch

from tests.support.processes import ROOT, Job


def config_files(bundle, mode):
    configs = ROOT / "bundles" / bundle / "configs"
    names = [mode] if mode in ("train", "inference") else ["train", mode]
    return [str(configs / f"{name}.json") for name in names]


def _run(files, setup, settings):
    if setup is not None:
        setup()
    monai.bundle.run(config_file=files, **settings)


def start(bundle, mode, data, output, size=1, threads=1, setup=None, **settings):
    """`setup` runs in each rank first, to plant a fault."""
    settings = {"dataset_dir": data and str(data), "output_dir": str(output), "device": "cpu", **settings}
    return Job(size, _run, config_files(bundle, mode), setup, {"num_workers": 0, **settings}, threads=threads)


def run(*args, **kwargs):
    return start(*args, **kwargs).finish()


def scores(output):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return json.loads((output / "eval" / "metrics.json").read_text(), parse_constant=refuse)


def results(output):
    """Everything that must not depend on how often a run was killed."""
    found = {}
    for name in ("model.pt", "model_final.pt"):
        state = torch.load(output / "models" / name, weights_only=True)
        found[name] = hashlib.sha256(b"".join(value.numpy().tobytes() for value in state.values())).hexdigest()
    for name in ("eval/metrics.json", "eval/cases.csv", "logs/train.csv", "logs/validation.csv"):
        found[name] = (output / name).read_text()
    return found


def snapshot(folder):
    files = [
        path for path in folder.rglob("*") if path.is_file() and path.name != ".lock" and "cache" not in path.parts
    ]
    return {path: path.read_bytes() for path in files}
