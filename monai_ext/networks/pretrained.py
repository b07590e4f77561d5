"""Backbones in the format of Hugging Face's `transformers`."""

from __future__ import annotations

import inspect
import json
import logging
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from monai_ext.errors import DataError, SettingError, require
from monai_ext.utils.files import PathLike

_CLASS_NAMES = ("id2label", "label2id")
_ANY_SIZE = "interpolate_pos_encoding"
_KNOWN = "ResNet, ConvNeXt, Swin, ViT, DINOv2 and CLIP are known to work"


def _transformers() -> Any:
    return require("transformers", "A pretrained backbone", "pretrained")


def _reason(error: Exception) -> str:
    return textwrap.shorten(str(error), 250)


def _fetch(name: str) -> tuple[Any, set[str], dict[str, Any]]:
    """A model's image part, the keys that its file lacks, and its image processor's settings."""
    library = _transformers()
    verbosity = library.logging.get_verbosity()
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.INFO))  # or each HTTP request gets a line
    library.logging.set_verbosity_error()  # or it lists the classifier and the text part as unexpected
    try:
        config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
        config = getattr(config, "vision_config", config)
        model, found = library.AutoModel.from_pretrained(
            name, config=config, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
        )
        return model, set(found["missing_keys"]), library.ImageProcessingMixin.get_image_processor_dict(name)[0]
    except Exception as error:  # the kinds come from several libraries, and change between their versions
        raise DataError(
            f"The backbone {name} cannot be loaded ({_reason(error)}). Give a model's name on Hugging Face, such as "
            "microsoft/resnet-18, or a folder with its config.json, preprocessor_config.json and weights."
        ) from error
    finally:
        library.logging.set_verbosity(verbosity)
        logging.disable(disabled)


class PretrainedEncoder(nn.Module):
    """From RGB images in -1..1 to a list of feature maps, the finest first, by an image model of `transformers`.

    `load` makes one with its published weights. The constructor needs no download, and draws random ones.
    Position tables and the parameters that the maps do not depend on are buffers, and so are not trained.

    Args:
        name: where it came from.
        config: the model's configuration.
        mean, std: of its normalization, for values in 0..1.
        image_size: rows and columns of an image that it is tried with.
        min_side: coarser maps whose longer side is below this, at `image_size`, are left out.

    Attributes:
        shapes: (channels, rows, columns) of each map at `image_size`.
    """

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(
        self,
        name: str,
        config: Mapping[str, Any],
        mean: Sequence[float],
        std: Sequence[float],
        image_size: Sequence[int] = (224, 224),
        min_side: int = 1,
    ) -> None:
        super().__init__()
        library = _transformers()
        # An implementation may name code to download, and a plan is only data.
        config = {key: value for key, value in config.items() if "implementation" not in key}
        self.arguments = {"name": name, "config": config, "mean": mean, "std": std, "min_side": min_side}
        self.register_buffer("mean", 2 * torch.tensor(mean).view(-1, 1, 1) - 1, persistent=False)
        self.register_buffer("std", 2 * torch.tensor(std).view(-1, 1, 1), persistent=False)
        try:
            described = library.AutoConfig.for_model(**config)
            self.model = library.AutoModel.from_config(described, dtype=torch.float32, trust_remote_code=False)
            self.options = {_ANY_SIZE: True} if _ANY_SIZE in inspect.signature(self.model.forward).parameters else {}
            if described.model_type == "swin":  # or a small image shrinks its windows for good
                self.options["always_partition"] = True
            with torch.enable_grad():
                maps = self.eval()._maps(torch.zeros(1, 3, *image_size))
                sides = [max(features.shape[2:]) for features in maps]
                maps = maps[: sum(side >= min(min_side, sides[0]) for side in sides)]
                self.unused = self._unused(maps)
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise SettingError(
                f"The backbone {name} gives no feature maps for RGB images of {list(image_size)} ({_reason(error)}). "
                f"Try another image_size or model; {_KNOWN}."
            ) from error
        self.shapes = [tuple(features.shape[1:]) for features in maps]
        self._fix_weights()
        self.train()

    @classmethod
    def load(cls, name: PathLike, image_size: Sequence[int] = (224, 224), min_side: int = 1) -> PretrainedEncoder:
        """The model of this name on Hugging Face, which is downloaded once, or the one in this folder."""
        folder = Path(name).expanduser()
        if not folder.is_dir() and (folder.exists() or folder.is_absolute() or len(folder.parts) > 2):
            raise DataError(f"The backbone {name} is no folder. Give the one that holds its config.json, or its name.")
        model, missing, processor = _fetch(str(folder if folder.exists() else name))
        if not processor.get("do_normalize", True):
            processor = {"image_mean": 0.0, "image_std": 1.0}
        if not {"image_mean", "image_std"} <= processor.keys():
            raise DataError(f"The preprocessor_config.json of {name} lacks image_mean or image_std. Add them.")
        config = {
            key: value for key, value in json.loads(model.config.to_json_string()).items() if key not in _CLASS_NAMES
        }
        encoder = cls(str(name), config, processor["image_mean"], processor["image_std"], image_size, min_side)
        if lacking := sorted(missing - encoder.unused):
            raise DataError(
                f"The weights of {name} lack {len(lacking)} tensors, such as {lacking[0]}. Fetch them again."
            )
        encoder.model.load_state_dict(model.state_dict())
        return encoder

    def _unused(self, maps: Sequence[torch.Tensor]) -> set[str]:
        trained = {key: weight for key, weight in self.model.named_parameters() if weight.requires_grad}
        total = torch.stack([features.sum() for features in maps]).sum()
        gradients = torch.autograd.grad(total, list(trained.values()), allow_unused=True)
        return {key for key, gradient in zip(trained, gradients, strict=True) if gradient is None}

    def _fix_weights(self) -> None:
        """DDP waits for the gradient of an unused weight, and that of a resized table is not deterministic on CUDA."""
        for key, weight in list(self.model.named_parameters()):
            if key in self.unused or "position_embedding" in key:
                path, _, own = key.rpartition(".")
                owner = self.model.get_submodule(path)
                delattr(owner, own)
                owner.register_buffer(own, weight.detach())
        for path, module in list(self.model.named_modules()):
            if isinstance(module, nn.BatchNorm2d) and f"{path}.weight" in self.unused:
                idle = nn.Identity()  # it keeps the published statistics, and SyncBatchNorm passes it by
                for own, values in module.state_dict().items():
                    idle.register_buffer(own, values)
                self.model.set_submodule(path, idle)

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        return self._maps(images)[: len(self.shapes)]

    def _maps(self, images: torch.Tensor) -> list[torch.Tensor]:
        patch = getattr(self.model.config, "patch_size", 1)
        rows, columns = (max(1, round(int(side) / patch)) for side in images.shape[2:])
        if (size := (rows * patch, columns * patch)) != tuple(images.shape[2:]):  # or it leaves out the last pixels
            images = F.interpolate(images, size, mode="bilinear")
        output = self.model(pixel_values=(images - self.mean) / self.std, output_hidden_states=True, **self.options)
        states = output.get("reshaped_hidden_states") or output.hidden_states
        if states[-1].ndim == 4:  # the last at each size
            return list({int(features.shape[-1]) * int(features.shape[-2]): features for features in states}.values())
        tokens = (states[len(states) // 2], output.last_hidden_state)  # class and register tokens come first
        return [state[:, -rows * columns :].mT.unflatten(2, (rows, columns)) for state in tokens]
