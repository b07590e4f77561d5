"""Running the bundles with an overlay file, on the first release's tiny data and models."""

import json
import shutil

from monai_ext.utils.bundles import bundle_names
from tests.support import bundles
from tests.support.formats import FIXTURES
from tests.support.processes import launch

BUNDLES = bundle_names()


def data(bundle):
    return FIXTURES / "release_1" / bundle / "data"


def model_dir(bundle):
    return str(FIXTURES / "release_1" / bundle / "trained" / "models")


def run(bundle, mode, output, overlay=None, dataset_dir=None, size=1, setup=None, **settings):
    """Training is short, and the other modes take the stored model unless `model_dir` says otherwise."""
    files = bundles.config_files(bundle, mode)
    if overlay:
        output.mkdir(parents=True, exist_ok=True)
        (output / "overlay.json").write_text(json.dumps(overlay))
        files.append(str(output / "overlay.json"))
    usual = json.loads((data(bundle).parent / "settings.json").read_text())
    if "network_args" in settings or "@plan.build" not in str((overlay or {}).get("network_def", "@plan.build")):
        del usual["network_args"]
    elif bundle == "segmentation":
        usual["network_name"] = "UNet"
    usual = usual if mode == "train" else {} if mode == "ensemble" else {"model_dir": model_dir(bundle)}
    usual |= {"dataset_dir": str(dataset_dir or data(bundle)), "output_dir": str(output), "device": "cpu"}
    return launch(size, bundles.run_files, files, setup, {"num_workers": 0, **usual, **settings})


def copy_of_data(bundle, folder):
    return shutil.copytree(data(bundle), folder)


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
