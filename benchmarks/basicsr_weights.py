"""Random generators, built and saved by BasicSR, against our inference from their files alone.

See docs/benchmarks.md to install BasicSR. `--fixture FILE.zip` writes the tiny ones that the tests use.
"""

import argparse
import importlib
import importlib.util
import shutil
import sys
import tempfile
import types
from pathlib import Path

import monai.bundle
import numpy as np
import torch
from PIL import Image

from monai_ext.inference import Predictor
from monai_ext.networks import UNetDiscriminator
from monai_ext.utils.bundles import BUNDLES
from monai_ext.utils.weights import load_weights

TOLERANCE = 1e-5
RGB = {"num_in_ch": 3, "num_out_ch": 3}
PUBLISHED = {
    "RealESRGAN_x4plus": ("RRDBNet", {**RGB, "scale": 4}),
    "RealESRGAN_x2plus": ("RRDBNet", {**RGB, "scale": 2}),
    "rrdb_x1": ("RRDBNet", {**RGB, "scale": 1}),
    "RealESRGAN_x4plus_anime_6B": ("RRDBNet", {**RGB, "scale": 4, "num_block": 6}),
    "realesr-general-x4v3": ("SRVGGNetCompact", {"num_conv": 32}),
    "realesr-animevideov3": ("SRVGGNetCompact", {"num_conv": 16}),
}
NARROW = {"num_feat": 3, "num_block": 1, "num_grow_ch": 2}
TINY = {
    "rrdb_x4": ("RRDBNet", {**RGB, **NARROW, "scale": 4}),
    "rrdb_x2": ("RRDBNet", {**RGB, **NARROW, "scale": 2}),
    "rrdb_x1": ("RRDBNet", {**RGB, **NARROW, "scale": 1}),
    "srvgg_x2": ("SRVGGNetCompact", {"num_feat": 4, "num_conv": 2, "upscale": 2}),
    "srvgg_leaky_x3": ("SRVGGNetCompact", {"num_feat": 3, "num_conv": 1, "upscale": 3, "act_type": "leakyrelu"}),
}


def import_basicsr():
    """Its three classes and its `BaseModel`. The packages' `__init__` files need torchvision, and so are not run."""
    root = Path(importlib.util.find_spec("basicsr").origin).parent
    for name in ("", ".archs", ".models", ".utils"):
        sys.modules[f"basicsr{name}"] = package = types.ModuleType(f"basicsr{name}")
        package.__path__ = [str(root / name[1:])]
    sys.modules["basicsr.utils"].get_root_logger = importlib.import_module("basicsr.utils.logger").get_root_logger
    sys.modules["basicsr.ops.dcn"] = types.SimpleNamespace(ModulatedDeformConvPack=object, modulated_deform_conv=None)
    sys.modules["torchvision"] = types.ModuleType("torchvision")
    classes = {
        "RRDBNet": importlib.import_module("basicsr.archs.rrdbnet_arch").RRDBNet,
        "SRVGGNetCompact": importlib.import_module("basicsr.archs.srvgg_arch").SRVGGNetCompact,
        "UNetDiscriminatorSN": importlib.import_module("basicsr.archs.discriminator_arch").UNetDiscriminatorSN,
    }
    del sys.modules["torchvision"]
    return classes, importlib.import_module("basicsr.models.base_model").BaseModel


def with_active_layers(network):
    """With BasicSR's own initial weights, the inner layers would move the output by less than the tolerance."""
    for layer in network.modules():
        if isinstance(layer, torch.nn.PReLU):
            layer.weight.uniform_(0, 0.3)
        elif isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
            layer.bias.normal_(0, 0.05)
    return network.eval()


def centered(network, image):
    """Scale the last layer, so that the output lies in about 0..1 like a trained model's."""
    is_rrdb = hasattr(network, "conv_last")
    last, seen = network.conv_last if is_rrdb else network.body[-1], []
    hook = last.register_forward_hook(lambda *call: seen.append(call[2].std()))
    network(image)
    hook.remove()
    last.weight.mul_(0.15 / seen[0])
    if is_rrdb:  # the other adds its input
        last.bias.add_(0.5)
    return network


def save(peer, folder, name, kind, arguments, image, keys):
    """Write a network for each of the `keys` through BasicSR's `save_network`. Return the file and the last network."""
    classes, base = peer
    networks = [centered(with_active_layers(classes[kind](**arguments)), image) for _ in keys]
    base({"num_gpu": 0, "is_train": False, "path": {"models": str(folder)}}).save_network(networks, name, -1, keys)
    return (folder / f"{name}_latest.pth").rename(folder / f"{name}.pth"), networks[-1]


def write_fixture(peer, folder, archive):
    levels = torch.randint(256, (3, 8, 4), dtype=torch.uint8)
    arrays = {"image": levels.numpy()}
    for name, (kind, arguments) in TINY.items():
        keys = ["params", "params_ema"] if name == "srvgg_x2" else ["params"]
        arrays[name] = save(peer, folder, name, kind, arguments, levels[None] / 255, keys)[1](levels[None] / 255)[0]
    np.savez(folder / "expected.npz", **arrays)
    shutil.make_archive(archive.with_suffix(""), "zip", folder)


def levels_from_the_bundle(weights, levels, folder):
    (folder / "in").mkdir(exist_ok=True)
    Image.fromarray(levels.permute(1, 2, 0).numpy()).save(folder / "in" / "image.png")
    paths = {"weights": weights, "dataset_dir": folder / "in", "output_dir": folder / weights.stem}
    config = str(BUNDLES / "restoration" / "configs" / "inference.json")
    monai.bundle.run(config_file=config, device="cpu", **{name: str(path) for name, path in paths.items()})
    return torch.from_numpy(np.array(Image.open(paths["output_dir"] / "predictions" / "image.png"))).permute(2, 0, 1)


def compare(peer, folder, side):
    levels, rows, worst = torch.randint(256, (3, side, side - 12), dtype=torch.uint8), [], 0.0
    image = levels / 255
    for name, (kind, arguments) in PUBLISHED.items():
        path, network = save(peer, folder, name, kind, arguments, image[None, :, :32, :32], ["params", "params_ema"])
        theirs = network(image[None])[0]
        whole, tiled = (
            float((Predictor(path, "cpu", overrides={"tile_size": tile})(image) - theirs).abs().max())
            for tile in (side, side // 2)
        )
        saved = levels_from_the_bundle(path, levels, folder) - (255 * theirs).round().clamp(0, 255)
        share, most = float(saved.ne(0).float().mean()), int(saved.abs().max())
        rows.append(f"| {name} | {whole:.1e} | {tiled:.1e} | {share:.4%}, by {most} |")
        worst = max(worst, whole)
    print(
        "| Architecture | Largest difference | In four tiles | Levels that differ in the bundle's PNG |",
        *rows,
        sep="\n",
    )
    return worst


def compare_discriminators(peer, folder, side):
    """In training mode, where each call also moves the spectral norms' vectors."""
    theirs, images = peer[0]["UNetDiscriminatorSN"](3), torch.rand(1, 3, side, side)
    torch.save({"params": theirs.state_dict()}, folder / "net_d.pth")
    ours = load_weights(UNetDiscriminator(), folder / "net_d.pth")
    difference = max(float((ours(images) - theirs(images)).abs().max()) for _ in range(2))
    print(f"Discriminator: {difference:.1e}")
    return difference


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fixture", type=Path)
    parser.add_argument("--side", type=int, default=96, help="of the input; a multiple of 8")
    options, peer = parser.parse_args(), import_basicsr()
    torch.manual_seed(0)
    with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        if options.fixture:
            write_fixture(peer, Path(scratch), options.fixture)
        elif max(check(peer, Path(scratch), options.side) for check in (compare, compare_discriminators)) > TOLERANCE:
            sys.exit(f"A difference is above {TOLERANCE}.")
