import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # MONAI imports MLflow if it is installed
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of a hundred subprocesses would compile the package anew
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent / "support" / "site"), os.environ.get("PYTHONPATH")])
)

settings.register_profile(
    "seeded", derandomize=True, max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_configure(config):
    """Real GPUs are for `-m gpu`. All other tests expect the defaults of a CPU, or simulate a GPU."""
    if config.getoption("markexpr") != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        needed = mark.args[0] if mark.args else 1
        if torch.cuda.device_count() < needed:
            pytest.skip(f"needs {needed} CUDA device(s), and -m gpu")


@pytest.fixture(autouse=True)
def _keep_excepthook(monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("MONAI_EXT_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set MONAI_EXT_TEST_DATA to the folder of real data sets")
    return Path(folder)


@pytest.fixture
def phantoms(tmp_path):
    """Six small scans that a test may damage, under a path with a space and an accent."""
    from monai_ext.datasets.synthetic.phantoms import write_phantoms

    return write_phantoms(tmp_path / "données 1", 6, shape=(16, 16, 12))
