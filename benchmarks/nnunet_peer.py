"""nnU-Net's trainer on a Decathlon folder with a split.json, with the patch, batch and widths of one of our runs.

It needs nnunetv2, in an environment of its own. All of the time goes to its steps: preprocessing and validation come on
top. It does not mirror, which would confuse left and right.
"""

import argparse
import json
import os
import time
from pathlib import Path

NAME = "Dataset999_Peer"


def write_raw(data, split_file, raw):
    description = json.loads((data / "dataset.json").read_text())
    split = json.loads(split_file.read_text())
    cases = {Path(case["image"]).name.partition(".")[0]: case for case in description["training"]}
    listed = {name: {"images": [str(data / c["image"])], "label": str(data / c["label"])} for name, c in cases.items()}
    own = {
        "channel_names": description["modality"],
        "labels": {name: int(v) for v, name in description["labels"].items()},
    }
    own |= {"numTraining": len(cases), "file_ending": ".nii.gz", "dataset": listed}
    raw.mkdir(parents=True, exist_ok=True)
    (raw / "dataset.json").write_text(json.dumps({**own, "overwrite_image_reader_writer": "NibabelIOWithReorient"}))
    return {
        side: [Path(name).name.partition(".")[0] for name in split[key]]
        for side, key in (("train", "train"), ("val", "validation"))
    }


def cut_to(plans, ours):
    """Its axes are S, A and R, and then transposed."""
    configuration, network = plans["configurations"]["3d_fullres"], ours["network_args"]

    def turned(sides):
        return [sides[::-1][axis] for axis in plans["transpose_forward"]]

    levels = len(network["features"])
    configuration |= {"patch_size": turned(ours["patch_size"]), "batch_size": ours["batch_share"], "batch_dice": True}
    configuration["architecture"]["arch_kwargs"] |= {
        "n_stages": levels,
        "features_per_stage": network["features"],
        "kernel_sizes": list(map(turned, network["kernels"])),
        "strides": [[1, 1, 1], *map(turned, network["strides"])],
        "n_conv_per_stage": [2] * levels,
        "n_conv_per_stage_decoder": [2] * (levels - 1),
    }
    return {**plans, "continue_training": False}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("plan", type=Path, help="our run's models/plan.json")
    parser.add_argument("work", type=Path, help="a folder for nnU-Net's files")
    parser.add_argument("--seconds", type=float, default=600, help="with 0, it only preprocesses")
    parser.add_argument("--steps", type=int, help="in place of the seconds")
    parser.add_argument("--split_file", type=Path, help="in place of the data's split.json")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=0, help="processes for its augmentation")
    arguments = parser.parse_args()
    os.environ.update({f"nnUNet_{name}": str(arguments.work / name) for name in ("raw", "preprocessed", "results")})
    if arguments.steps:
        os.environ["nnUNet_results"] += f"_{arguments.steps}"  # noqa: SIM112
    os.environ.update(nnUNet_n_proc_DA="1", nnUNet_def_n_proc="1", nnUNet_compile="false")
    import numpy as np
    import torch
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api
    from nnunetv2.training.nnUNetTrainer.variants.data_augmentation.nnUNetTrainerNoMirroring import (
        nnUNetTrainerNoMirroring,
    )

    split_file = arguments.split_file or arguments.data / "split.json"
    split = write_raw(arguments.data.absolute(), split_file, arguments.work / "raw" / NAME)
    folder = arguments.work / "preprocessed" / NAME
    if not (folder / "splits_final.json").exists():
        api.extract_fingerprints([999], num_processes=1)
        api.plan_experiments([999])
        api.preprocess([999], configurations=["3d_fullres"], num_processes=[1])
        (folder / "splits_final.json").write_text(json.dumps([split]))
    if not arguments.seconds:
        return
    os.environ.update(nnUNet_n_proc_DA=str(arguments.workers))
    plans, description = (json.loads((folder / name).read_text()) for name in ("nnUNetPlans.json", "dataset.json"))
    plans = cut_to(plans, json.loads(arguments.plan.read_text()))
    threads = len(os.sched_getaffinity(0))
    torch.manual_seed(0)
    np.random.seed(0)
    trainer = nnUNetTrainerNoMirroring(plans, "3d_fullres", 0, description, torch.device(arguments.device))
    trainer.on_train_start()
    torch.set_num_threads(threads)
    trainer.network.train()
    start = time.monotonic()
    steps = 0
    done = 0.0
    while done < 1:
        trainer.lr_scheduler.step(done * trainer.num_epochs)
        trainer.train_step(next(trainer.dataloader_train))
        steps += 1
        done = steps / arguments.steps if arguments.steps else (time.monotonic() - start) / arguments.seconds
    trainer.save_checkpoint(str(Path(trainer.output_folder, "checkpoint_final.pth")))
    trainer.perform_actual_validation()
    summary = json.loads(Path(trainer.output_folder, "validation", "summary.json").read_text())
    print(
        f"{steps} steps. Dice {summary['foreground_mean']['Dice']:.3f}:",
        *(f"{s['Dice']:.2f}" for s in summary["mean"].values()),
    )


if __name__ == "__main__":
    main()
