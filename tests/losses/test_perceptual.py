import huggingface_hub
import pytest
import torch
from torch import nn

from monai_ext.errors import DataError, SettingError
from monai_ext.losses import VGGPerceptualLoss, WeightedLosses
from monai_ext.metrics import PerceptualScores
from tests.support.vgg import write_vgg

MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)


@pytest.mark.parametrize("channels", [1, 3])
def test_the_distance_is_of_each_blocks_last_convolution(channels, tmp_path):
    layers, expected = write_vgg(tmp_path / "vgg.pth"), 0
    pred, target = torch.rand(2, 2, channels, 20, 17)
    ends = [number - 1 for number, layer in enumerate(layers) if isinstance(layer, nn.MaxPool2d)]
    for weight, end in zip([0.1, 0.1, 1, 1, 1], ends, strict=True):
        ours, theirs = (layers[:end]((image.expand(-1, 3, -1, -1) - MEAN) / STD) for image in (pred, target))
        expected += weight * (ours - theirs).abs().mean()
    loss = VGGPerceptualLoss(tmp_path / "vgg.pth")
    torch.testing.assert_close(loss(pred, target), expected)
    assert not loss.state_dict()


def test_what_it_cannot_take_is_named(tmp_path):
    write_vgg(tmp_path / "bn.pth", normalized=True)
    with pytest.raises(DataError, match=r"bn\.pth is no VGG without batch normalization"):
        VGGPerceptualLoss(tmp_path / "bn.pth")
    write_vgg(tmp_path / "short.pth", depths=(1, 1))
    with pytest.raises(SettingError, match="has 2 blocks"):
        VGGPerceptualLoss(tmp_path / "short.pth")
    with pytest.raises(DataError, match="sides of at least 2"):
        VGGPerceptualLoss(tmp_path / "short.pth", [1, 1])(torch.rand(1, 3, 1, 9), torch.rand(1, 3, 1, 9))


def test_only_a_name_is_downloaded(tmp_path, monkeypatch):
    def download(name, file):
        if name != "owner/vgg":
            raise OSError("404 Client Error\nand more")
        return tmp_path / "cached"

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    write_vgg(tmp_path / "cached")
    assert VGGPerceptualLoss("owner/vgg").least_side == 16
    with pytest.raises(DataError, match=r"did not give it \(404 Client Error\)"):
        VGGPerceptualLoss("owner/other")
    with pytest.raises(DataError, match=r"There are no weights at weights.vgg\.pth"):
        VGGPerceptualLoss("weights/vgg.pth")


def test_the_score_of_a_large_image_is_the_mean_of_its_tiles():
    target = torch.zeros(1, 1, 16, 1200)
    pred = torch.linspace(0, 2, 1200).expand_as(target)
    score = PerceptualScores(nn.L1Loss())._distance(pred[0], target[0])
    assert score == pytest.approx(0.75, abs=1e-3)  # values over 1 count as 1, as they are saved


def test_a_weight_for_no_loss_is_refused():
    with pytest.raises(SettingError, match=r"weights names \['pixels'\]"):
        WeightedLosses({"pixel": nn.L1Loss()}, {"pixels": 2})
