"""How far folders of restored images are from the clean ones, in a ResNet-18's features, which no loss of ours uses.

The distance is LPIPS's without its learned weights: the squared difference of unit feature vectors, averaged over the
positions and added up over the four stages. Each further folder is compared with the first, image by image.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from monai.networks.nets import resnet18
from scipy import stats

from monai_ext.io.raster import read_raster
from monai_ext.metrics import psnr
from monai_ext.utils.hub import weights_file
from monai_ext.utils.weights import load_weights

MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)


@torch.no_grad()
def distance(network, image, target):
    features, total = (torch.stack([image, target]) - MEAN) / STD, 0.0
    features = network.maxpool(network.bn1(network.conv1(features)).relu())
    for stage in (network.layer1, network.layer2, network.layer3, network.layer4):
        features = stage(features)
        ours, theirs = F.normalize(features, dim=1)
        total += (ours - theirs).square().sum(0).mean().item()
    return total


def scores(network, clean, folder):
    """The distance and the PSNR of each image. Validation cuts a clean image to a multiple of the scale."""
    restored = {path.stem: path for path in folder.rglob("*.png")}
    for path in sorted(clean.iterdir()):
        image = read_raster(restored[path.stem]) / 255
        target = read_raster(path)[:, : image.shape[1], : image.shape[2]] / 255
        yield distance(network, image, target), float(psnr(image, target))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clean", type=Path, help="RGB images of 8 bits")
    parser.add_argument("predictions", type=Path, nargs="+", help="as evaluate.json writes them")
    args = parser.parse_args()
    network = resnet18(spatial_dims=2, conv1_t_stride=2, bias_downsample=False, num_classes=1000)
    load_weights(network.eval(), weights_file("timm/resnet18.a1_in1k"))
    tables = [np.array(list(scores(network, args.clean, folder))) for folder in args.predictions]
    for folder, table in zip(args.predictions, tables, strict=True):
        print(f"{folder}: distance {table[:, 0].mean():.3f}, PSNR {table[:, 1].mean():.2f} dB, {len(table)} images")
        if table is not tables[0]:
            ours, first = table[:, 0], tables[0][:, 0]
            low, high = stats.ttest_rel(ours, first).confidence_interval()
            print(f"  {(ours < first).sum()} are nearer than the first folder's; difference {low:.3f} to {high:.3f}")


if __name__ == "__main__":
    main()
