"""Parts of an exported `inference.json`. They name nothing but MONAI, torch, NumPy, Pillow and the standard library."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from monai_ext.inference.stock_series import series_ids
from monai_ext.io.depth import WHITES

Config = dict[str, Any]

VOLUME_SUFFIXES = [".nii", ".nii.gz", ".nrrd", ".mha"]
IMAGE_SUFFIXES = [".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp"]
PEAK = "$lambda x: {'L': 255, 'RGB': 255, 'I;16': 65535}.get(x.meta.get('mode', 'RGB')[:4], 1)"
AS_STORED = (
    "$lambda x: x if @peak(x) == 1"
    " else x.round().clip(0, @peak(x)).to(torch.uint8 if @peak(x) == 255 else torch.uint16)"
)
EACH_FILE = "$[{'image': path} for path in @files]"
# MONAI's other reader of DICOM, which it prefers where ITK is installed, drops a gantry's tilt.
_VOLUME_READER = "$'PydicomReader' if package('pydicom')[1] else None"
# MONAI replaces an sform that pixdim contradicts, and NiBabel keeps it, as we do.
_AT_ITS_SFORM = (
    "$lambda x: 'sform_code' in x.meta and x.meta.update(dict.fromkeys(['affine', 'original_affine'],"
    " torch.as_tensor(package('nibabel')[0].load(x.meta['filename_or_obj']).affine))) or x"
)
# A result is named after its input without the last ending, and a series' folder may have dots in its name.
_WITH_ENDING = (
    "$lambda x: 'lastImagePositionPatient' in x.meta"
    " and x.meta.update(filename_or_obj=x.meta['filename_or_obj'] + '.dcm') or x"
)
_REVERSED = "x.affine.mm(x.affine.new_tensor([[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, -1, x.shape[-1] - 1], [0, 0, 0, 1]]))"
_ALONG_THE_NORMAL = (
    "$lambda x: x if 'lastImagePositionPatient' not in x.meta or x.affine.det() > 0 else monai.data.MetaTensor("
    f"x.as_tensor().flip(-1), meta=x.meta | dict.fromkeys(['affine', 'original_affine'], {_REVERSED}))"
)
_NO_GRAPH = "sys.exit('{} is missing. Add --bundle_root with the folder of this bundle.'.format(@graph))"
_IS_DEEP_COLOR = (
    "image.mode in ('RGB', 'RGBA')"
    " and (re.search(';16[BLN]', str(image.tile)) or 16 in getattr(image, 'tag_v2', {}).get(258, ()))"
)
_DEEP_COLOR = (
    "{} has 16-bit color or alpha, of which MONAI would keep 8 bits. Use monai-ext predict, or save it with 8 bits."
)


def step(name: str, keys: Any = "image", /, **arguments: Any) -> Config:
    """One of MONAI's dictionary transforms."""
    return {"_target_": name, "keys": keys, **arguments}


def chain(*steps: Config | str) -> Config:
    return {"_target_": "Compose", "transforms": list(steps)}


def load_volume() -> list[Config]:
    """As (channels, R, A, S), from the grid that our own readers give the file or the series."""
    return [
        step("LoadImaged", reader=_VOLUME_READER),
        *(step("Lambdad", func=function) for function in (_AT_ITS_SFORM, _WITH_ENDING, _ALONG_THE_NORMAL)),
        step("EnsureChannelFirstd"),
        step("EnsureTyped", dtype="$torch.float32"),
        step("Orientationd", axcodes="RAS", labels=None),
    ]


def load_image(keys: Any = "image") -> list[Config]:
    """As (channels, columns, rows): upright, and without palette or alpha. 16-bit color is refused."""
    modes = {**dict.fromkeys(("P", "RGBA", "CMYK"), "RGB"), **dict.fromkeys(("1", "LA"), "L")}
    converter = (
        f"$lambda image: sys.exit({_DEEP_COLOR!r}.format(image.filename)) if {_IS_DEEP_COLOR}"
        f" else ImageOps.exif_transpose(image).convert({modes}.get(image.mode, image.mode))"
    )
    return [
        step("LoadImaged", keys, reader="PILReader", converter=converter),
        step("EnsureChannelFirstd", keys),
        step("EnsureTyped", keys, dtype="$torch.float32"),
    ]


def rows_first(keys: Any = "image") -> Config:
    return step("Transposed", keys, indices=[0, 2, 1])


def least_white(white_level: int, highest: str) -> str:
    """An expression for `io.depth.white_of`, given one for the `highest` value."""
    return f"min(white for white in {[white for white in WHITES if white >= white_level]} if white >= {highest})"


def image_peak(white_level: int) -> str:
    """In place of `PEAK`, for a model whose 16-bit images have this white unless one needs more bits."""
    return PEAK.replace("65535", least_white(white_level, "min(float(x.max()), 65535)"))


def to_unit(keys: Any = "image") -> Config:
    """From the file's 8 or 16 bits to 0..1. It needs `PEAK` as the id `peak`."""
    return step("Lambdad", keys, func="$lambda x: x / @peak(x)")


def invert(like: str = "image", transform: Any = "@preprocessing") -> list[Config]:
    """Invertd passes over a prediction that is no MetaTensor, and TorchScript gives none."""
    inverse = step("Invertd", "pred", transform=transform, orig_keys=like, nearest_interp=False)
    return [step("EnsureTyped", "pred", device="cpu"), inverse]


def save(ending: str, dtype: str | None = None) -> Config:
    """As `<name>_pred`, in the input's subfolder."""
    return step(
        "SaveImaged",
        "pred",
        output_dir="@output_dir",
        output_postfix="pred",
        output_ext=ending,
        output_dtype=dtype and f"$np.{dtype}",
        separate_folder=False,
        data_root_dir="@data_root",
    )


def table_saver(filename: str, key: str) -> Config:
    """A handler that writes a row for each input: its path, and the numbers under `key`."""
    return {
        "_target_": "ClassificationSaver",
        "output_dir": "@output_dir",
        "filename": filename,
        "batch_transform": "$lambda batch: [item['image'].meta for item in batch]",
        "output_transform": f"$from_engine('{key}')",
    }


def onnx_network(files: Sequence[str], in_unit_range: bool) -> Config:
    """The ids that run ONNX models in the place of TorchScript, and refuse what its graph would.

    Args:
        files: in the bundle, by the number of the ensemble's member that each stands for.
        in_unit_range: the graph takes values in 0..1.
    """
    bounds = "-0.5 <= image.min() and image.max() <= 1.5" if in_unit_range else "image.isfinite().all()"
    wanted = "values in 0..1" if in_unit_range else "no NaN or infinite values"
    return {
        "graph": f"$str(@bundle_root) + '/{files[0]}'",
        "runtime": "$os.environ.update(ORT_DISABLE_TELEMETRY='1') or package('onnxruntime')[0]",
        "sessions": (
            "$[@runtime.InferenceSession(str(Path(@bundle_root, name)), providers=['CPUExecutionProvider'])"
            f" for name in {list(files)}] if Path(@graph).is_file() else {_NO_GRAPH}"
        ),
        "network_def": (
            "$lambda image, member=0: torch.from_numpy(@sessions[member].run(None, {'image': image.numpy()})[0])"
            f" if {bounds} else sys.exit('The model takes {wanted}.')"
        ),
        "network": "@network_def",
        "device": "cpu",
    }


def inference_config(suffixes: Sequence[str], own: Config) -> Config:
    """A whole config around a task's `own` ids, among which are `preprocessing` and `postprocessing`."""
    imports = [
        "$import os",
        "$import re",
        "$import sys",
        "$from collections import Counter",
        "$from functools import reduce",
        "$from pathlib import Path",
        "$from monai.handlers import from_engine",
        "$from monai.utils import optional_import as package",  # beside a reference, MONAI takes no "import"
    ]
    if ".png" in suffixes:
        imports.append("$import PIL.ImageOps as ImageOps")
    return {
        "imports": imports,
        "bundle_root": ".",
        "dataset_dir": None,
        "output_dir": "$str(@bundle_root) + '/predictions'",
        "device": "$torch.device('cuda' if torch.cuda.is_available() else 'cpu')",
        "suffixes": list(suffixes),
        "source": "$Path(str(@dataset_dir)).expanduser().absolute()",
        "top": "$@source if @source.is_dir() else @source.parent",
        "data_root": "$str(@top.parent if @top in @series else @top)",
        "found": "$sorted([@source, *@source.rglob('[!.]*')]) if @dataset_dir else []",
        **(series_ids() if ".nii" in suffixes else {"series": []}),
        "single_files": "$[path for path in @found if path.is_file() and path.name.lower().endswith(tuple(@suffixes))]",
        "readable": (
            "$list(map(str, @single_files + @series))"
            " or sys.exit('{} holds no files that end in {}.'.format(@source, @suffixes)"
            " if @dataset_dir else 'Add --dataset_dir DATA.')"
        ),
        "stems": r"$[re.sub(r'(\.nii)?\.\w+$', '', str(path)) for path in @single_files] + list(map(str, @series))",
        "twins": "$[stem for stem, count in Counter(@stems).items() if count > 1]",
        "files": "$sys.exit('{} would share one result. Rename one of each.'.format(@twins)) if @twins else @readable",
        "datalist": EACH_FILE,
        "graph": "$str(@bundle_root) + '/models/model.ts'",
        "network_def": f"$torch.jit.load(@graph, map_location='cpu') if Path(@graph).is_file() else {_NO_GRAPH}",
        "network": "$@network_def.to(@device)",
        "inferer": {"_target_": "SimpleInferer"},
        "handlers": [],
        **own,
        "announce": "$lambda item: print('Reading', item['image'], flush=True) or item",
        "dataset": {"_target_": "Dataset", "data": "@datalist", "transform": chain("@announce", "@preprocessing")},
        "dataloader": {"_target_": "DataLoader", "dataset": "@dataset", "batch_size": 1},
        "evaluator": {
            "_target_": "SupervisedEvaluator",
            "device": "@device",
            "val_data_loader": "@dataloader",
            "network": "@network",
            "inferer": "@inferer",
            "postprocessing": "@postprocessing",
            "val_handlers": "@handlers",
        },
        "run": ["$@evaluator.run()"],
    }
