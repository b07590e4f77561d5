"""A training step with per-label scores, beside a bare PyTorch loop that scores nothing, and stock MONAI.

All three get the same network, loss, optimizer and ready-made batches of plain tensors; stock MONAI also runs with
the MetaTensors that its loaders produce.
"""

import argparse

import torch
from monai.data import MetaTensor, list_data_collate
from monai.engines import SupervisedTrainer
from monai.handlers import MeanDice, from_engine
from monai.networks.nets import UNet
from monai.transforms import AsDiscreted
from timing import describe_machine, interleaved
from torch import nn

from monai_ext.engines import SupervisedTrainerMGPU
from monai_ext.metrics import LabelScores

LABELS = {"background": 0, "a": 1, "b": 2}
STEPS = 25  # an epoch
PROBLEMS = {
    "3D UNet, 2 x 32^3": (lambda: UNet(3, 1, 3, (16, 32, 64, 128), (2, 2, 2), num_res_units=2), 2, (32, 32, 32)),
    "small 2D UNet, 64 x 32^2": (lambda: UNet(2, 1, 3, (8, 16), (2,)), 64, (32, 32)),
}


def loss(pred, label):
    return nn.functional.cross_entropy(pred, label[:, 0])


class Copies(list):
    """Batches that postprocessing may change."""

    def __iter__(self):
        return (dict(batch) for batch in super().__iter__())


def contestants(make_network, size, shape, device):
    samples = [{"image": torch.randn(1, *shape), "label": torch.randint(3, (1, *shape))} for _ in range(size)]
    plain = list_data_collate(samples)
    meta = list_data_collate([{key: MetaTensor(value) for key, value in sample.items()} for sample in samples])

    def parts(batch, kind=list):
        network = make_network().to(device)
        return {
            "device": device,
            "max_epochs": 1,
            "train_data_loader": kind([batch] * STEPS),
            "network": network,
            "optimizer": torch.optim.Adam(network.parameters()),
            "loss_function": loss,
            "optim_set_to_none": True,
        }

    own = parts(plain)

    def bare():
        for batch in own["train_data_loader"]:
            own["optimizer"].zero_grad()
            loss(own["network"](batch["image"].to(device)), batch["label"].to(device)).backward()
            own["optimizer"].step()

    def stock(batch):
        return SupervisedTrainer(
            **parts(batch, Copies),
            postprocessing=AsDiscreted(["pred", "label"], argmax=[True, False], to_onehot=3),
            key_train_metric={"dice": MeanDice(False, output_transform=from_engine(["pred", "label"]))},
        ).run

    ours = SupervisedTrainerMGPU(
        **parts(plain), seed=0, decollate=False, key_train_metric={"dice": LabelScores(LABELS)}
    )
    return {"bare loop": bare, "monai_ext": ours.run, "stock, tensors": stock(plain), "stock, MetaTensors": stock(meta)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    describe_machine()
    for title, problem in PROBLEMS.items():
        times = interleaved(contestants(*problem, arguments.device), arguments.rounds, arguments.device)
        print(title)
        for name, seconds in times.items():
            print(f"  {name:<20}{1000 * seconds / STEPS:8.1f} ms a step {seconds / times['bare loop']:6.2f}x")


if __name__ == "__main__":
    main()
