"""nnU-Net's side of `prediction.py`: writing a model folder, and predicting with it. It needs nnunetv2."""

import argparse
import json
import os
from pathlib import Path

import torch

from benchmarks.nnunet_models import lightened_nnunet

LABELS = 25
NETWORK = {
    "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
    "arch_kwargs": {
        "n_stages": 6,
        "features_per_stage": [32, 64, 128, 256, 320, 320],
        "conv_op": "torch.nn.modules.conv.Conv3d",
        "kernel_sizes": [[3, 3, 3]] * 6,
        "strides": [[1, 1, 1]] + [[2, 2, 2]] * 5,
        "n_conv_per_stage": [2] * 6,
        "n_conv_per_stage_decoder": [2] * 5,
        "conv_bias": True,
        "norm_op": "torch.nn.modules.instancenorm.InstanceNorm3d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "dropout_op": None,
        "dropout_op_kwargs": None,
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    },
    "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
}


def plans():
    """Those of a TotalSegmentator model at 1.5 mm."""
    configuration = {
        "data_identifier": "nnUNetPlans_3d_fullres",
        "preprocessor_name": "DefaultPreprocessor",
        "batch_size": 2,
        "patch_size": [128] * 3,
        "spacing": [1.5] * 3,
        "normalization_schemes": ["CTNormalization"],
        "use_mask_for_norm": [False],
        "architecture": NETWORK,
        "batch_dice": True,
    }
    for part, order in (("data", 3), ("seg", 1), ("probabilities", 1)):
        configuration[f"resampling_fn_{part}"] = "resample_data_or_seg_to_shape"
        options = {"is_seg": part == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        configuration[f"resampling_fn_{part}_kwargs"] = options
    intensities = {"mean": -370.0, "std": 436.0, "percentile_00_5": -1024.0, "percentile_99_5": 276.0}
    return {
        "dataset_name": "Dataset291_Shape",
        "plans_name": "nnUNetPlans",
        "original_median_spacing_after_transp": [1.5] * 3,
        "original_median_shape_after_transp": [227, 227, 239],
        "image_reader_writer": "NibabelIOWithReorient",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "configurations": {"3d_fullres": configuration},
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": {"0": intensities},
    }


def write(model):
    """With the first weights of nnU-Net's own network, which cost as much to run as trained ones."""
    from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

    torch.manual_seed(0)
    network = get_network_from_plans(*NETWORK.values(), 1, LABELS, deep_supervision=True)
    labels = {"background": 0} | {f"organ_{value}": value for value in range(1, LABELS)}
    description = {"channel_names": {"0": "CT"}, "labels": labels, "numTraining": 1, "file_ending": ".nii.gz"}
    checkpoint = {
        "network_weights": network.state_dict(),
        "trainer_name": "nnUNetTrainerNoMirroring",
        "init_args": {"configuration": "3d_fullres"},
        "inference_allowed_mirroring_axes": None,
    }
    (model / "fold_0").mkdir(parents=True, exist_ok=True)
    (model / "plans.json").write_text(json.dumps(plans()))
    (model / "dataset.json").write_text(json.dumps(description))
    torch.save(checkpoint, model / "fold_0" / "checkpoint_final.pth")


def predict(model, inputs, output, device):
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(device=torch.device(device), allow_tqdm=False)
    with lightened_nnunet():
        predictor.initialize_from_trained_model_folder(str(model), [0])
    output.mkdir(parents=True, exist_ok=True)
    predictor.predict_from_files_sequential(str(inputs), str(output))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument(
        "--predict", type=Path, nargs=2, metavar=("INPUTS", "OUTPUT"), help="and do not write the model"
    )
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    os.environ.update(nnUNet_compile="false")
    if arguments.predict:
        predict(arguments.model, *arguments.predict, arguments.device)
    else:
        write(arguments.model)
