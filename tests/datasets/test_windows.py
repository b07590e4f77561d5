import json

import nibabel as nib
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from monai_ext.data import KeyedLoader
from monai_ext.datasets import FrameWindows, frame_window
from monai_ext.datasets.video import clips
from monai_ext.errors import DataError
from tests.support.processes import ROOT

WINDOWS = json.loads((ROOT / "tests" / "fixtures" / "reference_numbers" / "expected.json").read_text())["windows"]
SCENE = np.random.RandomState(0).randint(256, size=(6, 8), dtype=np.uint8)


def write_clip(folder, count, pattern="{:08d}.png", first=0, scale=1):
    """Red is a fixed scene, and green is the frame's place in the clip."""
    folder.mkdir(parents=True)
    for place in range(count):
        frame = np.stack([SCENE, SCENE * 0 + place, SCENE * 0], -1).repeat(scale, 0).repeat(scale, 1)
        Image.fromarray(frame).save(folder / pattern.format(first + place))


def places(frames):
    return (frames[..., 1, 0, 0] * 255).round().int().tolist()


@pytest.mark.parametrize("case", WINDOWS)
def test_padding_matches_basicsr(case):
    for center, expected in case["by_centre"].items():
        assert frame_window(int(center), case["window"], case["clip_length"], case["padding"]) == expected


def test_evaluation_sees_each_frame_once_and_decodes_it_once(tmp_path, monkeypatch):
    write_clip(tmp_path / "sequences" / "00001" / "0001", 11, "im{}.PNG", first=1)
    write_clip(tmp_path / "città", 5)
    (tmp_path / "città" / "._00000000.png").touch()
    reads, read = [], clips.read_raster
    monkeypatch.setattr(clips, "read_raster", lambda path, _: reads.append(path) or read(path))
    items = list(FrameWindows(tmp_path, 5, padding="new_info"))
    assert [places(item["label"]) for item in items] == [*range(5), *range(11)] and len(reads) == 16
    assert items[-1]["name"] == "00001/0001/im11" and places(items[-1]["image"]) == [8, 9, 10, 7, 6]
    assert [item["frame"] for item in FrameWindows(tmp_path, centre_only=True)] == ["00000002", "im6"]
    small = FrameWindows(tmp_path, 5, padding="new_info", cache_mb=300 / 2**20)
    assert torch.equal(small[7]["image"], items[7]["image"]) and small.cache.bytes <= 300


@pytest.mark.parametrize("border_mode", [False, True])
def test_training_windows_fit_and_stay_aligned(tmp_path, border_mode):
    write_clip(tmp_path / "sharp" / "000", 10, scale=2)
    write_clip(tmp_path / "small" / "X2" / "000", 10)
    options = {"low_quality": tmp_path / "small", "scale": 2, "crop_size": 8, "frame_steps": (1, 3, 9), "reverse": True}
    windows = FrameWindows(tmp_path / "sharp", 3, training=True, border_mode=border_mode, **options)
    batch = KeyedLoader(windows, 200, drop_last=True).batch_at(0)
    assert torch.equal(batch["image"], next(iter(KeyedLoader(windows, 200, drop_last=True, num_workers=1)))["image"])
    assert torch.equal(F.interpolate(batch["image"][:, 0 if border_mode else 1], scale_factor=2), batch["label"])
    assert (batch["image"][:, :, 0] == batch["image"][:, :1, 0]).all()
    assert {(b - a, c - b) for a, b, c in places(batch["image"])} == {(1, 1), (-1, -1), (3, 3), (-3, -3)}
    assert len({label[0].numpy().tobytes() for label in batch["label"]}) > 70  # of 15 crops in 8 orientations


def test_held_out_clips(tmp_path):
    for name in ("000", "001", "011", "015", "020"):
        write_clip(tmp_path / "reds" / name, 1)
    (tmp_path / "list.txt").write_bytes("001 100 (720,1280,3)\r\n\r\n".encode("utf-8-sig"))
    assert [item["clip"] for item in FrameWindows(tmp_path / "reds", 1, training=True, held_out="REDS4")] == ["001"]
    assert [item["clip"] for item in FrameWindows(tmp_path / "reds", held_out=tmp_path / "list.txt")] == ["001"]


def test_a_tiff_and_a_cine_are_clips(tmp_path):
    frames = np.arange(4 * 6 * 8, dtype=np.uint16).reshape(4, 6, 8)
    pages = [Image.fromarray(frame) for frame in frames]
    pages[0].save(tmp_path / "a.tif", save_all=True, append_images=pages[1:])
    nib.save(nib.Nifti1Image(frames.transpose(1, 2, 0)[:, :, None], np.eye(4)), tmp_path / "b.nii.gz")
    windows = FrameWindows(tmp_path, 3)
    np.testing.assert_allclose(windows[1]["image"][:, 0] * 255, frames[:3], atol=1e-3)
    np.testing.assert_allclose(windows[5]["image"][:, 0] * frames.max(), frames[:3], atol=1e-3)


def test_faults_are_named(tmp_path):
    write_clip(tmp_path / "a" / "x", 4, scale=2)
    write_clip(tmp_path / "b" / "x", 4)
    with pytest.raises(DataError, match=r"need 5 frames.*x \(4\)"):
        FrameWindows(tmp_path / "a", 5, training=True)
    with pytest.raises(DataError, match=r"00000000\.png .* at scale 4"):
        FrameWindows(tmp_path / "a", low_quality=tmp_path / "b", scale=4)[0]
    with pytest.raises(DataError, match="no clip y"):
        FrameWindows(tmp_path / "a", held_out=["y"])
    (tmp_path / "a" / "x" / "00000002.png").unlink()
    with pytest.raises(DataError, match="lacks frame 2"):
        FrameWindows(tmp_path / "a")


def test_paired_cines_share_the_inputs_range_and_float_frames_must_be_scaled(tmp_path):
    values = np.random.RandomState(0).uniform(0, 100, (6, 6, 1, 3)).astype(np.float32)
    for name, spike in (("clean", 0), ("low", 900), ("other", 800)):
        values[0, 0, 0, 0] = spike
        nib.save(nib.Nifti1Image(values, np.eye(4)), tmp_path / f"{name}.nii")
    windows, others = (
        FrameWindows(tmp_path / "clean.nii", 1, low_quality=tmp_path / f"{n}.nii") for n in ("low", "other")
    )
    assert torch.equal(windows[1]["image"][0], windows[1]["label"]) and windows.fingerprint() != others.fingerprint()
    Image.fromarray(values[:, :, 0, 1]).save(tmp_path / "stack.tif")
    with pytest.raises(DataError, match=r"not in 0\.\.1"):
        FrameWindows(tmp_path / "stack.tif", 1)[0]
