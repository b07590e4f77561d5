from pathlib import Path

import numpy as np
import pytest
import torch
from monai.data import MetaTensor, decollate_batch, list_data_collate
from monai.transforms import Compose, LoadImaged

from monai_ext.errors import DataError, SettingError
from monai_ext.transforms import AddLabelNamesd, CopyFilenamesd, SplitPredsLabeld

NAMES = {"rib": 117, "background": 0, "liver": 5}


@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor, MetaTensor])
@pytest.mark.parametrize(("channels", "liver", "rib"), [(118, 5, 117), (3, 1, 2)])
def test_the_channel_follows_the_value(kind, channels, liver, rib):
    pred, label = kind(np.arange(channels * 1.0).reshape(-1, 1).repeat(3, 1)), kind(np.array([[0, 5, 117]]))
    split = SplitPredsLabeld("pred")({"pred": pred, "label": label, "label_names": NAMES})
    assert split["pred_liver"].tolist() == [[liver] * 3] and split["pred_rib"].tolist() == [[rib] * 3]
    assert split["label_liver"].tolist() == [[0, 1, 0]] and split["label_rib"].tolist() == [[0, 0, 1]]
    assert type(split["label_rib"]) is type(label) and "pred_background" not in split


@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor, MetaTensor])
def test_probabilities_need_no_channel_for_the_background(kind):
    pred = np.array([[0.9, 0.2, 1.0], [0.1, 0.7, 0.0]])
    split = SplitPredsLabeld("pred", label_names=NAMES)({"pred": kind(pred)})
    assert [split[f"pred_{name}"].tolist()[0] for name in ("liver", "rib")] == pred.tolist()
    split = SplitPredsLabeld("pred", label_names={"tumor": 1})({"pred": kind(pred[:1])})
    assert split["pred_tumor"].tolist() == [[0.9, 0.2, 1.0]]
    with pytest.raises(DataError, match="fractional"):
        SplitPredsLabeld("pred", label_names=NAMES)({"pred": kind(pred[:1])})


def test_other_channel_counts_and_missing_names_are_errors():
    with pytest.raises(SettingError, match="4 channels"):
        SplitPredsLabeld("pred")({"pred": torch.zeros(4, 2), "label_names": NAMES})
    with pytest.raises(SettingError, match="AddLabelNamesd"):
        SplitPredsLabeld("pred")({"pred": torch.zeros(3, 2)})


@pytest.mark.parametrize("kind", [AddLabelNamesd, CopyFilenamesd, SplitPredsLabeld])
def test_keys_are_honoured(kind):
    with pytest.raises(KeyError):
        kind("absent")({"other": 1})
    assert kind("absent", allow_missing_keys=True)({"other": 1}) == {"other": 1}


def test_filename_before_and_after_loading(phantoms):
    sample = {"image": phantoms / "images" / "phantom_001.nii", "label": "C:\\scans\\b.nii"}
    assert CopyFilenamesd(["label", "image"])(sample)["filename"] == "b.nii"
    assert CopyFilenamesd("image")(sample)["filename"] == "phantom_001.nii"
    assert Compose([LoadImaged("image"), CopyFilenamesd("image")])(sample)["filename"] == "phantom_001.nii"
    assert "filename" not in sample
    with pytest.raises(DataError, match="before the loading"):
        CopyFilenamesd("image")({"image": torch.zeros(2)})


def test_names_survive_collate_and_decollate():
    prepare = Compose([AddLabelNamesd("label", NAMES), CopyFilenamesd("path")])
    samples = [prepare({"label": torch.tensor([[5, 117]]), "path": str(Path("d", n))}) for n in ("a.nii", "b.nii")]
    second = decollate_batch(list_data_collate(samples))[1]
    assert second["filename"] == "b.nii" and second["label_names"] == NAMES
    assert SplitPredsLabeld("label")(second)["label_rib"].tolist() == [[0, 1]]
