"""Pretrained backbones, against transformers' own forward pass."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from monai_ext.errors import DataError
from monai_ext.networks import PretrainedEncoder, PyramidDetector
from monai_ext.workflow import parameter_groups
from tests.support.backbones import KINDS, MEAN, STD, write_backbone


@pytest.mark.parametrize("kind", KINDS)
def test_the_features_are_the_models_own_under_its_normalization(kind, tmp_path):
    model, images = write_backbone(tmp_path, kind), torch.rand(2, 3, 32, 48)
    encoder = PretrainedEncoder.load(tmp_path, (32, 48)).eval()
    normalized = (images - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)
    options = {"interpolate_pos_encoding": True} if kind in ("vit", "clip") else {}
    options |= {"always_partition": True} if kind == "swin" else {}
    theirs, maps = model(normalized, output_hidden_states=True, **options), encoder(2 * images - 1)
    if kind in ("vit", "dinov2", "clip"):
        expected = theirs.last_hidden_state[:, 1:].reshape(2, 4, 6, 8).permute(0, 3, 1, 2)
    else:
        expected = (theirs.reshaped_hidden_states if kind == "swin" else theirs.hidden_states)[-1]
    torch.testing.assert_close(maps[-1], expected, atol=1e-4, rtol=1e-4)
    assert [tuple(features.shape[1:]) for features in maps] == encoder.shapes

    rebuilt = PretrainedEncoder(**json.loads(json.dumps(encoder.arguments)), image_size=(32, 48)).eval()
    rebuilt.load_state_dict(encoder.state_dict())
    assert torch.equal(rebuilt(2 * images - 1)[-1], maps[-1])

    detector = PyramidDetector(encoder, [shape[0] for shape in encoder.shapes]).freeze(())
    detector(images).sum().backward()
    assert [key for key, weight in detector.named_parameters() if weight.grad is None] == []


@pytest.mark.parametrize("kind", ["swin", "dinov2"])
def test_any_size_is_seen_whole_and_leaves_no_trace(kind, tmp_path):
    write_backbone(tmp_path, kind)
    encoder, images = PretrainedEncoder.load(tmp_path, (67, 67)).eval(), torch.rand(1, 3, 67, 67, requires_grad=True)
    before = encoder(images)[-1]
    before[:, 0].sum().backward()
    assert images.grad[..., -1, -1].any()
    encoder(images[..., :16, :16])
    assert torch.equal(encoder(images)[-1], before)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("min_side", [5, 1000])
def test_coarse_maps_are_left_out_with_their_weights(kind, min_side, tmp_path):
    write_backbone(tmp_path, kind)
    whole, images = PretrainedEncoder.load(tmp_path, (32, 32)).eval(), torch.rand(2, 3, 32, 32)
    cut = PretrainedEncoder(**PretrainedEncoder.load(tmp_path, (32, 32), min_side).arguments, image_size=(32, 32))
    cut.eval().load_state_dict(whole.state_dict())
    finest = [features for features in whole(images) if features.shape[2:] == whole.shapes[0][1:]]
    expected = [features for features in whole(images) if features.shape[-1] >= min_side] or finest
    torch.testing.assert_close(cut(images), expected, atol=0, rtol=0)
    sum(features.sum() for features in cut(images)).backward()
    assert [key for key, weight in cut.named_parameters() if weight.grad is None] == []


def test_only_the_pretrained_weights_get_the_lower_rate(tmp_path):
    write_backbone(tmp_path, "resnet")
    encoder, head = PretrainedEncoder.load(tmp_path), torch.nn.Linear(2, 2)
    groups = torch.optim.SGD(parameter_groups(torch.nn.Sequential(encoder, head), 2.0, 0.25), lr=2.0).param_groups
    found = [(group["lr"], set(group["params"])) for group in groups]
    assert found == [(2.0, set(head.parameters())), (0.5, set(encoder.parameters()))]


def test_a_folder_that_lacks_something_is_named(tmp_path):
    write_backbone(tmp_path, "resnet")
    weights, processor = tmp_path / "model.safetensors", tmp_path / "preprocessor_config.json"
    save_file({key: value.clone() for key, value in load_file(weights).items() if "embedder" not in key}, weights)
    with pytest.raises(DataError, match="lack 6 tensors, such as embedder"):
        PretrainedEncoder.load(tmp_path)
    processor.write_text("{}")
    with pytest.raises(DataError, match="lacks image_mean"):
        PretrainedEncoder.load(tmp_path)
    processor.unlink()
    with pytest.raises(DataError, match=r"preprocessor_config\.json"):
        PretrainedEncoder.load(tmp_path)
