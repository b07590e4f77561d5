"""Whether a `Predictor` gives nnU-Net's own labels from nnU-Net's own model folders.

`write` needs nnunetv2, in an environment of its own. It trains tiny models and predicts held-out scans, each of which
needs resampling. WORK/NAME gets `model`, `inputs`, `truth` and `expected`. `compare` needs only monai_ext.
"""

import argparse
import contextlib
import importlib
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import nibabel
import numpy as np
from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform
from PIL import Image
from scipy import ndimage

LEAST_AGREEMENT = 0.995
FEATURES = [8, 16, 32]
TRAINER_MODULES = {
    "nnUNetTrainer": "nnUNetTrainer",
    "nnUNetTrainerBN": "variants.network_architecture.nnUNetTrainerBN",
    "nnUNetTrainerNoMirroring": "variants.data_augmentation.nnUNetTrainerNoMirroring",
    "nnUNetTrainer_onlyMirror01": "variants.data_augmentation.nnUNetTrainerNoMirroring",
}


def read_volume(folder, index):
    """The image, labels and affine of one case of a Decathlon folder."""
    path = sorted((folder / "imagesTr").iterdir())[index]
    image = nibabel.load(path)
    labels = nibabel.load(folder / "labelsTr" / path.name).get_fdata().astype(np.uint8)
    return image.get_fdata(dtype=np.float32), labels, image.affine


def hippocampus(root, index):
    """A case's channels, labels and affine. Every other case is skipped, as two in a row may be of one person."""
    image, labels, affine = read_volume(root / "msd_hippocampus", 2 * index)
    return [image], labels, affine


def masked_hippocampus(root, index):
    """Zero outside an ellipsoid and in a hole inside it, with a margin of zeros for nnU-Net to crop."""
    (image,), labels, affine = hippocampus(root, index)
    radius = sum(axis**2 for axis in np.meshgrid(*(np.linspace(-1, 1, n) for n in image.shape), indexing="ij"))
    image[radius > 1.2] = 0
    x, y, z = np.array(image.shape) // 2
    image[x - 2 : x + 2, y : y + 3, z + 7 : z + 10] = 0
    margin = [(8, 4), (3, 7), (6, 2)]
    return [np.pad(image, margin)], np.pad(labels, margin), affine


def hippocampus_in_three_channels(root, index):
    (image,), labels, affine = hippocampus(root, index)
    smooth = ndimage.gaussian_filter(image, 1) / image.mean()
    return [image, smooth, ndimage.gaussian_gradient_magnitude(image, 1)], labels, affine


def head_and_neck(root, index):
    """Cut to the organs' surroundings. Brainstem and cord are one label, and so are the parotids."""
    image, labels, affine = read_volume(root / "openkbp_head_neck", index)
    (box,) = ndimage.find_objects(np.minimum(labels, 1))
    box = tuple(slice(max(axis.start - 5, 0), axis.stop + 5) for axis in box)
    return [image[box]], np.uint8([0, 1, 1, 2, 2, 3])[labels[box]], affine


def nuclei(root, index, mode="RGB"):
    """A picture on a dark ground, cut to a size that differs from case to case, and its labels. It has no affine."""
    paths = sorted((root / "dsb2018_nuclei" / "images").iterdir())
    for path in paths[5 * index :]:
        picture = np.array(Image.open(path).convert(mode))
        labels = np.array(Image.open(path.parent.parent / "labels" / path.name))
        box = np.s_[: (231, 57, 190)[index % 3], : 250 - index]
        if np.median(picture) < 60 and labels[box].mean() > 0.05:
            return [picture[box]], labels[box], None
    raise ValueError(f"{paths[0].parent} has too few pictures.")


def gray_nuclei(root, index):
    return nuclei(root, index, "L")


@dataclass(frozen=True)
class Grid:
    """How a volume is stored: every `step`th voxel, the spacing times `stretch`, and the axes turned to `order`."""

    stretch: tuple = (1, 1, 1)
    step: tuple = (1, 1, 1)
    order: str | None = None

    def save(self, array, affine, path):
        thinned = array[tuple(slice(None, None, step) for step in self.step)]
        image = nibabel.Nifti1Image(thinned, affine @ np.diag([*np.multiply(self.stretch, self.step), 1]))
        if self.order:
            image = image.as_reoriented(ornt_transform(io_orientation(affine), axcodes2ornt(self.order)))
        nibabel.save(image, path)


STRETCHES = [(0.9, 1.1, 0.95), (1.13, 0.92, 1.07), (1.05, 1.04, 0.88)]
HALVES = {"background": 0, "anterior": 1, "posterior": 2}
ORGANS = {"background": 0, "brainstem_and_cord": 1, "parotids": 2, "mandible": 3}
NUCLEI = {"background": 0, "nucleus": 1}


@dataclass(frozen=True)
class Recipe:
    """One model folder. `patch` and `spacing` are in nnU-Net's axes, and `description` goes into its dataset.json."""

    read: Callable
    patch: tuple
    spacing: tuple | None = None
    channels: tuple = ("zscore",)
    description: dict = field(default_factory=lambda: {"labels": HALVES})
    trainer: str = "nnUNetTrainer"
    folds: tuple = (0,)
    residual: bool = False
    old_schema: bool = False
    postprocessed: bool = False
    cascade: bool = False
    training_grid: Grid = Grid()
    held_out_grids: tuple = tuple(map(Grid, STRETCHES))
    seconds: float = 20
    cases: int = 10

    @property
    def ending(self):
        return ".png" if self.read in (nuclei, gray_nuclei) else ".nii.gz"

    @property
    def configuration(self):
        return "2d" if len(self.patch) == 2 else "3d_fullres"


THICK = (4, 1, 1)
THICK_GRIDS = tuple(Grid(stretch, THICK) for stretch in STRETCHES)
RECIPES = {
    "thick_masked_old": Recipe(
        masked_hippocampus,
        (8, 40, 24),
        trainer="nnUNetTrainer_onlyMirror01",
        old_schema=True,
        training_grid=Grid(step=THICK),
        held_out_grids=(*THICK_GRIDS[:2], Grid(STRETCHES[2], (2, 1, 1))),
    ),
    "plain_two_folds": Recipe(
        hippocampus,
        (16, 24, 16),
        (1.5, 1.5, 1.5),
        folds=(0, 1),
        held_out_grids=(Grid(STRETCHES[0]), Grid(STRETCHES[1], order="LPS"), Grid(STRETCHES[2], (1, 1, 4))),
        seconds=15,
    ),
    "residual_regions_reoriented": Recipe(
        hippocampus,
        (24, 32, 20),
        (2, 2, 2),
        channels=("rescale_to_0_1",),
        description={
            "labels": {"background": 0, "whole": [1, 2], "anterior": 1},
            "regions_class_order": [2, 1],
            "overwrite_image_reader_writer": "NibabelIOWithReorient",
        },
        trainer="nnUNetTrainerNoMirroring",
        residual=True,
        held_out_grids=tuple(Grid(s, order=order) for s, order in zip(STRETCHES, ("LPS", "PIR", "SLA"), strict=True)),
        seconds=45,
    ),
    "batch_norm_channels_ignore": Recipe(
        hippocampus_in_three_channels,
        (16, 24, 16),
        (1.7, 1.8, 1.6),
        channels=("zscore", "nonorm", "rescale_to_0_1"),
        description={"labels": {**HALVES, "ignore": 3}, "overwrite_image_reader_writer": "NibabelIO"},
        trainer="nnUNetTrainerBN",
        folds=("all",),
        training_grid=Grid(order="ASL"),
        held_out_grids=tuple(Grid(stretch, order="ASL") for stretch in STRETCHES),
    ),
    "slices_postprocessed": Recipe(
        hippocampus,
        (40, 32),
        postprocessed=True,
        training_grid=Grid(step=(2, 1, 1)),
        held_out_grids=(Grid(STRETCHES[0]), Grid(STRETCHES[1], (2, 1, 1)), THICK_GRIDS[2]),
        seconds=12,
    ),
    "ct_postprocessed": Recipe(
        head_and_neck,
        (24, 24, 24),
        (5, 4.5, 4.5),
        channels=("CT",),
        description={"labels": ORGANS},
        trainer="nnUNetTrainerNoMirroring",
        postprocessed=True,
        held_out_grids=(Grid(),) * 3,
        seconds=30,
    ),
    "png_rgb": Recipe(nuclei, (64, 64), (1.3, 1.2), ("rgb_to_0_1",) * 3, {"labels": NUCLEI}, seconds=6),
    "png_gray_residual_old": Recipe(
        gray_nuclei, (48, 64), (1.5, 1.5), description={"labels": NUCLEI}, residual=True, old_schema=True, seconds=6
    ),
    "to_fine_tune": Recipe(hippocampus, (32, 48, 32), seconds=240, cases=100),
    "cascade": Recipe(
        hippocampus, (16, 24, 16), (2, 2, 2), trainer="nnUNetTrainerNoMirroring", cascade=True, seconds=2
    ),
    "ct_reoriented_old": Recipe(
        head_and_neck,
        (24, 24, 24),
        (5, 5, 5),
        channels=("CT",),
        description={"labels": ORGANS, "overwrite_image_reader_writer": "SimpleITKIOWithReorient"},
        trainer="nnUNetTrainerNoMirroring",
        old_schema=True,
        held_out_grids=(Grid(), Grid(order="LAS"), Grid(step=(1, 1, 6), order="SRP")),
        seconds=30,
    ),
}


def write_cases(recipe, root, grids, images, labels, training):
    """Writes one case for each grid. Held-out cases are those after the training cases."""
    images.mkdir(parents=True)
    labels.mkdir(parents=True)
    for index, grid in enumerate(grids, 0 if training else recipe.cases):
        channels, drawn, affine = recipe.read(root, index)
        if training and "ignore" in recipe.description["labels"]:
            drawn[:, :, index : index + 4] = recipe.description["labels"]["ignore"]
        files = {images / f"case{index:02}_{n:04}{recipe.ending}": array for n, array in enumerate(channels)}
        files[labels / f"case{index:02}{recipe.ending}"] = drawn
        for path, array in files.items():
            if affine is None:
                Image.fromarray(array).save(path)
            else:
                grid.save(array, affine, path)


def cut_down(configuration, recipe):
    """Gives a planned configuration the recipe's patch and spacing, and three narrow stages."""
    network = configuration["architecture"]["arch_kwargs"]
    kernels = network["kernel_sizes"][:3]
    strides = network["strides"][:3]
    configuration |= {"patch_size": list(recipe.patch), "batch_size": 2 if len(recipe.patch) == 3 else 6}
    configuration["batch_dice"] = True
    if recipe.spacing:
        configuration["spacing"] = list(recipe.spacing)
    depths = [1, 2, 2] if recipe.residual else [2, 2, 2]
    decoder_depths = [2, 1]
    if recipe.old_schema:
        del configuration["architecture"]
        configuration |= {
            "UNet_class_name": "ResidualEncoderUNet" if recipe.residual else "PlainConvUNet",
            "UNet_base_num_features": FEATURES[0],
            "unet_max_num_features": 24,
            "n_conv_per_stage_encoder": depths,
            "n_conv_per_stage_decoder": decoder_depths,
            "num_pool_per_axis": (np.array(strides) > 1).sum(0).tolist(),
            "pool_op_kernel_sizes": strides,
            "conv_kernel_sizes": kernels,
        }
    else:
        network |= {"n_stages": 3, "features_per_stage": FEATURES, "kernel_sizes": kernels, "strides": strides}
        network["n_blocks_per_stage" if recipe.residual else "n_conv_per_stage"] = depths
        network["n_conv_per_stage_decoder"] = decoder_depths


def plan_and_preprocess(recipe, root, dataset):
    """Writes the training cases and has nnU-Net prepare them. Returns its plans and dataset.json."""
    from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor
    from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
    from nnunetv2.experiment_planning.experiment_planners.residual_unets.residual_encoder_unet_planners import (
        nnUNetPlannerResEncM,
    )
    from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor

    raw = Path(os.environ["nnUNet_raw"], dataset)  # noqa: SIM112
    prepared = Path(os.environ["nnUNet_preprocessed"], dataset)  # noqa: SIM112
    write_cases(recipe, root, [recipe.training_grid] * recipe.cases, raw / "imagesTr", raw / "labelsTr", True)
    description = {"channel_names": {str(n): name for n, name in enumerate(recipe.channels)}, **recipe.description}
    description |= {"numTraining": recipe.cases, "file_ending": recipe.ending}
    (raw / "dataset.json").write_text(json.dumps(description))
    extractor = DatasetFingerprintExtractor(dataset, 1)
    extractor.num_foreground_voxels_for_intensitystats = 100_000
    extractor.run()
    planner = nnUNetPlannerResEncM if recipe.residual else ExperimentPlanner
    plans = planner(dataset).plan_experiment()
    configurations = plans["configurations"]
    cut_down(configurations[recipe.configuration], recipe)
    wanted = [recipe.configuration]
    if recipe.cascade:
        shutil.copytree(raw / "labelsTr", prepared / "gt_segmentations")
        coarse = {"spacing": [3, 3, 3], "data_identifier": "nnUNetPlans_3d_lowres", "next_stage": "3d_cascade_fullres"}
        configurations["3d_lowres"] = configurations["3d_fullres"] | coarse
        configurations["3d_cascade_fullres"] = {"inherits_from": "3d_fullres", "previous_stage": "3d_lowres"}
        wanted.append("3d_lowres")
    (prepared / f"{plans['plans_name']}.json").write_text(json.dumps(plans))
    for configuration in wanted:
        DefaultPreprocessor(verbose=False).run(dataset, configuration, plans["plans_name"], 1)
    cases = [f"case{index:02}" for index in range(recipe.cases)]
    (prepared / "splits_final.json").write_text(json.dumps([{"train": c, "val": c} for c in (cases[1:], cases[:-1])]))
    return plans, description


def trainer_class(name):
    return getattr(importlib.import_module(f"nnunetv2.training.nnUNetTrainer.{TRAINER_MODULES[name]}"), name)


def train(recipe, plans, description, configuration, fold):
    """Runs one epoch of nnU-Net's trainer for the recipe's processor time, and returns the trainer.

    To learn in seconds it uses Adam, and of the augmentations only mirroring: its batches come from the validation
    loader, which lists the training cases.
    """
    import torch

    plans = {**plans, "continue_training": False}
    trainer = trainer_class(recipe.trainer)(plans, configuration, fold, description, torch.device("cpu"))
    trainer.logger.plot_progress_png = lambda folder: None
    trainer.oversample_foreground_percent = 0.5
    trainer.on_train_start()
    trainer.on_epoch_start()
    trainer.on_train_epoch_start()
    trainer.optimizer = torch.optim.Adam(trainer.network.parameters(), betas=(0.9, 0.99))
    outputs = []
    start = time.process_time()
    while (done := (time.process_time() - start) / recipe.seconds) < 1:
        trainer.optimizer.param_groups[0]["lr"] = 0.015 * min(1, 2 * (1 - done))
        batch = next(trainer.dataloader_val)
        axes = [axis + 2 for axis in trainer.inference_allowed_mirroring_axes or () if torch.rand(()) < 0.5]
        mirrored = {"data": batch["data"].flip(axes), "target": [target.flip(axes) for target in batch["target"]]}
        outputs.append(trainer.train_step(mirrored))
    trainer.on_train_epoch_end(outputs)
    with torch.no_grad():
        trainer.on_validation_epoch_start()
        trainer.on_validation_epoch_end([trainer.validation_step(next(trainer.dataloader_val))])
    trainer.on_epoch_end()
    trainer.on_train_end()
    print(f"{configuration}, fold {fold}: {len(outputs)} steps")
    return trainer


def predict(recipe, folder):
    """Fills `expected`. With postprocessing, `unprocessed` keeps the labels from before it.

    nnU-Net chooses the postprocessing on the held-out cases themselves, so that each step removes something from them.
    """
    import torch
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    from nnunetv2.postprocessing.remove_connected_components import determine_postprocessing

    model = folder / "model"
    output = model / f"crossval_results_folds_{'_'.join(map(str, recipe.folds))}"
    output.mkdir()
    predictor = nnUNetPredictor(device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model), recipe.folds)
    predictor.predict_from_files_sequential(str(folder / "inputs"), str(output))
    only_labels = shutil.ignore_patterns("*.json")
    if not recipe.postprocessed:
        shutil.copytree(output, folder / "expected", ignore=only_labels)
        shutil.rmtree(output)
        return
    shutil.copytree(output, folder / "unprocessed", ignore=only_labels)
    steps, _ = determine_postprocessing(str(output), str(folder / "truth"), None, None, 1)
    if not steps:
        raise RuntimeError(f"nnU-Net chose no postprocessing for {folder}. Run it again.")
    shutil.copytree(output / "postprocessed", folder / "expected", ignore=only_labels)


def write_folder(recipe, root, dataset, folder):
    plans, description = plan_and_preprocess(recipe, root, dataset)
    write_cases(recipe, root, recipe.held_out_grids, folder / "inputs", folder / "truth", False)
    if recipe.cascade:
        first = train(recipe, plans, description, "3d_lowres", 0)
        first.perform_actual_validation()
        second = train(recipe, plans, description, "3d_cascade_fullres", 0)
        shutil.copytree(first.output_folder_base, folder / "previous_stage")
        shutil.copytree(second.output_folder_base, folder / "model")
        return
    for fold in recipe.folds:
        trainer = train(recipe, plans, description, recipe.configuration, fold)
    shutil.copytree(trainer.output_folder_base, folder / "model")
    predict(recipe, folder)


@contextlib.contextmanager
def lightened_nnunet():
    """Keeps nnU-Net in this process, and spares it two searches for a class, whose imports would need timm."""
    from dynamic_network_architectures.architectures.unet import ResidualEncoderUNet

    with (
        mock.patch("multiprocessing.get_context", return_value=SimpleNamespace(Pool=ThreadPool)),
        mock.patch("nnunetv2.training.nnUNetTrainer.nnUNetTrainer.get_allowed_n_proc_DA", return_value=0),
        mock.patch("nnunetv2.inference.predict_from_raw_data.recursive_find_trainer_class_by_name", trainer_class),
        mock.patch("nnunetv2.utilities.get_network_from_plans.recursive_find_python_class") as find_network,
    ):
        find_network.return_value = ResidualEncoderUNet  # only old residual plans lead to this search
        yield


def write(root, work, names):
    """Writes those of the named folders that `work` lacks. A folder appears only when it is complete."""
    work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work.parent) as temporary:
        scratch = Path(temporary)
        os.environ.update({f"nnUNet_{name}": str(scratch / name) for name in ("raw", "preprocessed", "results")})
        os.environ.update(nnUNet_def_n_proc="1", nnUNet_compile="false")
        import torch

        torch.set_num_threads(1)
        for number, name in enumerate(names, 901):
            if (work / name).exists():
                continue
            torch.manual_seed(0)
            np.random.seed(0)
            (scratch / name).mkdir()
            with (
                (scratch / name / "log.txt").open("w") as log,
                contextlib.redirect_stdout(log),
                contextlib.redirect_stderr(log),
                lightened_nnunet(),
            ):
                write_folder(RECIPES[name], root, f"Dataset{number}_{name}", scratch / name)
            folder = (scratch / name).rename(work / name)
            scores = [dice(read_labels(p), read_labels(folder / "truth" / p.name)) for p in folder.glob("expected/*")]
            print(name, "Dice against the truth:", *(np.round(case, 2) for case in scores), flush=True)


def read_labels(path):
    """A label file in its stored order: (X, Y, Z), or a picture's (rows, columns)."""
    if path.suffix == ".png":
        return np.array(Image.open(path))
    return np.asarray(nibabel.load(path).dataobj)


def dice(first, second):
    """The Dice of each label that either map has."""
    labels = np.setdiff1d(np.union1d(first, second), [0])
    return [2 * np.sum((first == n) & (second == n)) / (np.sum(first == n) + np.sum(second == n)) for n in labels]


def compare_folder(folder):
    """The lowest and mean Dice against nnU-Net, the share of equal voxels, and nnU-Net's Dice against the truth."""
    from monai_ext.inference import Predictor

    predictor = Predictor(folder / "model", "cpu")
    agreement = []
    equal = []
    quality = []
    for path in sorted((folder / "expected").iterdir()):
        channels = sorted((folder / "inputs").glob(f"{path.name.partition('.')[0]}_*"))
        ours = np.asarray(predictor(channels if len(channels) > 1 else channels[0]))[0]
        expected = read_labels(path)
        if ours.shape != expected.shape:
            raise ValueError(f"{path} has the shape {expected.shape}, and our labels have {ours.shape}.")
        agreement += dice(ours, expected)
        equal.append((ours == expected).ravel())
        quality += dice(expected, read_labels(folder / "truth" / path.name))
    return min(agreement), np.mean(agreement), np.concatenate(equal).mean(), np.mean(quality)


def compare(work, names):
    """Prints a row for each named folder that has predictions, and returns whether all of them agree."""
    folders = [work / name for name in names if (work / name / "expected").is_dir()]
    if not folders:
        raise SystemExit(f"{work} has no predictions. Run `write` first.")
    print("| Folder | Lowest Dice | Mean Dice | Equal voxels | nnU-Net against the truth |\n|---|---|---|---|---|")
    agrees = True
    for folder in folders:
        try:
            lowest, mean, equal, quality = compare_folder(folder)
        except Exception as error:  # the other folders are still worth a row
            print(f"| {folder.name} | {type(error).__name__}: {error} | | | |", flush=True)
            agrees = False
            continue
        print(f"| {folder.name} | {lowest:.4f} | {mean:.4f} | {equal:.6f} | {quality:.2f} |", flush=True)
        if min(lowest, equal) < LEAST_AGREEMENT:
            agrees = False
    return agrees


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    steps = parser.add_subparsers(dest="step", required=True)
    writing = steps.add_parser("write")
    writing.add_argument("data", type=Path, help="holds msd_hippocampus, openkbp_head_neck and dsb2018_nuclei")
    for step in (writing, steps.add_parser("compare")):
        step.add_argument("work", type=Path)
        step.add_argument("--only", nargs="+", choices=RECIPES, default=list(RECIPES), metavar="NAME")
    arguments = parser.parse_args()
    if arguments.step == "write":
        write(arguments.data, arguments.work.absolute(), arguments.only)
    elif not compare(arguments.work, arguments.only):
        sys.exit(1)


if __name__ == "__main__":
    main()
