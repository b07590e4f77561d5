"""Tiny models with random weights, saved by transformers as it saves published ones."""

import json

import torch

MEAN, STD = [0.3, 0.4, 0.6], [0.2, 0.3, 0.4]
_TOKENS = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
_VIT = {**_TOKENS, "image_size": 16, "patch_size": 8}
_STAGES = {"hidden_sizes": [4, 8], "depths": [1, 1]}
# On AVX2, torch's gradient of a strided 1 x 1 convolution of four channels, laid out last, corrupts the heap.
_RESNET = {**_STAGES, "hidden_sizes": [8, 16], "embedding_size": 8, "layer_type": "basic"}
KINDS = {
    "resnet": ("ResNetForImageClassification", _RESNET),
    "convnext": ("ConvNextForImageClassification", {**_STAGES, "num_stages": 2}),
    "swin": ("SwinForImageClassification", {"embed_dim": 4, "depths": [1, 1], "num_heads": [1, 1], "window_size": 7}),
    "vit": ("ViTForImageClassification", _VIT),
    "dinov2": ("Dinov2Model", _VIT),
    "clip": ("CLIPModel", {"vision_config": _VIT, "text_config": _TOKENS}),
}


def write_backbone(folder, kind):
    """Return the part of the model that reads images."""
    import transformers

    name, arguments = KINDS[kind]
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**arguments)).eval()
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    return model.vision_model if kind == "clip" else model.base_model
