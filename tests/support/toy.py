"""A small training problem."""

import torch
from monai.data import Dataset
from monai.transforms import Compose, RandFlipd, RandGaussianNoised, ToTensord
from torch import nn

from monai_ext.data import KeyedLoader
from monai_ext.engines import SupervisedTrainerMGPU


def items(count=10):
    generator = torch.Generator().manual_seed(5)
    images = torch.randn(count, 1, 6, 6, generator=generator)
    return [{"image": x, "label": (x > 0).float(), "name": f"case{i}", "index": i} for i, x in enumerate(images)]


def augmented(count=10):
    keys = ["image", "label"]
    steps = [RandFlipd(keys, 0.5, 0), RandGaussianNoised("image", 1.0), ToTensord(keys, track_meta=False)]
    return Dataset(items(count), Compose(steps))


def network(norm=False, dropout=0.0):
    torch.manual_seed(1)
    middle = [nn.BatchNorm2d(8)] if norm else []
    return nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), *middle, nn.Tanh(), nn.Dropout(dropout), nn.Conv2d(8, 1, 1))


def trainer(loader=None, net=None, max_epochs=2, optimizer=None, **options):
    net = network() if net is None else net
    loader = KeyedLoader(augmented(), 4) if loader is None else loader
    optimizer = optimizer or torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    options = {"device": "cpu", "decollate": False, "loss_function": nn.MSELoss(), **options}
    return SupervisedTrainerMGPU(max_epochs, loader, net, optimizer, **options)


def weights(net):
    return torch.cat([value.detach().flatten().float().cpu() for value in net.state_dict().values()])


def train(**options):
    engine = trainer(**options)
    engine.run()
    return weights(engine.module)
