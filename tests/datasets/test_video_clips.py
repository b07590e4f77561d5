import itertools
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

from monai_ext.cases.layouts.clips import find_clips
from monai_ext.data import KeyedLoader
from monai_ext.datasets import FrameWindows
from monai_ext.datasets.synthetic.drawings import write_clips
from monai_ext.datasets.video.clips import FrameCache
from monai_ext.errors import DataError
from tests.support.videos import counted, number_of, write_cine, write_movie


def test_a_folder_may_mix_videos_cines_and_frames(tmp_path, caplog):
    write_clips(tmp_path, 2, 5, 16)
    for name in ("clip_000.mp4", "clip_001/source.avi", "day 2/take1.mkv", "day 2/take2.MOV", "echo.mp4", "._echo.mp4"):
        write_movie(tmp_path / name, counted(6))
    for name in ("echo.dcm", "study/IM0001"):
        write_cine(tmp_path / name, counted(7))
    for name in ("day 2/take1.jpg", "day 2/take2.jpg", "day 2/cover.png"):
        Image.new("RGB", (4, 4)).save(tmp_path / name)
    assert {clip.name: len(clip) for clip in find_clips(tmp_path)} == {
        **dict.fromkeys(["clip_000", "clip_001"], 5),
        **dict.fromkeys(["clip_000_mp4", "clip_001/source", "day 2/take1", "day 2/take2", "echo_mp4"], 6),
        **dict.fromkeys(["echo_dcm", "study/IM0001"], 7),
    }
    assert "cover.png" in caplog.text
    (tmp_path / "empty.mp4").touch()
    with pytest.raises(DataError, match=r"empty\.mp4"):
        find_clips(tmp_path)


def test_drawn_windows_hold_their_frames_in_any_worker(tmp_path):
    write_movie(tmp_path / "a.mp4", counted(40))
    write_cine(tmp_path / "b.dcm", counted(20))
    windows = FrameWindows(tmp_path, 3, training=True, reverse=True, frame_steps=[1, 4], held_out_frames=5, cache_mb=0)
    windows[0]  # so that a decoder is open when the workers start
    alone, shared = (
        next(iter(KeyedLoader(windows, 24, drop_last=True, num_workers=n, persistent_workers=False))) for n in (0, 1)
    )
    assert torch.equal(alone["image"], shared["image"])
    assert [[number_of(frame * 255) for frame in window] for window in alone["image"]] == alone["numbers"].tolist()
    held_out = pickle.loads(pickle.dumps(FrameWindows(tmp_path, 3, held_out_frames=5)))
    assert number_of(held_out[0]["label"] * 255) == 35


def test_one_pass_over_a_video_keeps_few_frames(tmp_path):
    (clip,), cache = find_clips(write_movie(tmp_path / "a.mp4", counted(40))), FrameCache(1024, most_frames=6)
    frames = [cache.frame(clip, number) for number in range(40)]
    assert [cache.frame(clip, number) is frames[number] for number in range(39, 32, -1)] == [True] * 6 + [False]


@pytest.mark.parametrize(("flip", "rotate"), itertools.product([False, True], repeat=2))
def test_flips_and_rotations_have_a_switch_each_that_moves_no_other_draw(tmp_path, flip, rotate):
    image = np.arange(16, dtype=np.uint8).reshape(4, 4)
    write_cine(tmp_path / "a.dcm", np.stack([image] * 9), "MONOCHROME2")
    both, chosen = (
        next(iter(KeyedLoader(FrameWindows(tmp_path, 3, training=True, reverse=True, **switches), 64, drop_last=True)))
        for switches in ({}, {"flip": flip, "rotate": rotate})
    )
    expected = [image, image[:, ::-1]][: 1 + flip]
    expected += [other for one in expected for other in (one[::-1], one.T, one[::-1].T)] * rotate
    assert {(label[0] * 255).round().byte().numpy().tobytes() for label in chosen["label"]} == set(
        map(np.ndarray.tobytes, expected)
    )
    assert torch.equal(chosen["numbers"], both["numbers"]) and torch.equal(chosen["image"][:, 1], chosen["label"])
