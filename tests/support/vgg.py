"""A narrow VGG with random weights, laid out and saved as torchvision's is."""

import torch
from torch import nn


def write_vgg(path, depths=(2, 2, 3, 1, 2), normalized=False):
    """Returns its `features`."""
    torch.manual_seed(0)
    layers, channels = [], 3
    for depth in depths:
        for _ in range(depth):
            layers += [nn.Conv2d(channels, 4, 3, padding=1), *([nn.BatchNorm2d(4)] if normalized else []), nn.ReLU()]
            channels = 4
        layers.append(nn.MaxPool2d(2))
    network = nn.ModuleDict({"features": nn.Sequential(*layers), "classifier": nn.Sequential(nn.Linear(4, 2))})
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(network.state_dict(), path)
    return network["features"]
