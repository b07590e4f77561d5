import contextlib
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import examples

from monai_ext.errors import DataError, MissingExtraError
from monai_ext.io.video import is_video, open_video
from monai_ext.io.video.writing import lost_streams, own_ending, write_part, write_video
from tests.support.formats import damaged
from tests.support.videos import OPEN_GROUPS, counted, decoded, number_of, planar, sound_of, write_cine, write_movie

WEIGHTS = {1: (0.2126, 0.0722), 2: (0.299, 0.114), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}  # of red and blue, by H.273


def read(path):
    video = open_video(path)
    return np.stack([frame.numpy() for frame in map(video.reader(), range(len(video)))])


def rewritten(source, ending=None, crf=1):
    video, frames = open_video(source), read(source)
    parts = [source.with_name(f"{start}.h264") for start in range(0, len(frames), 7)]
    for number, part in enumerate(parts):
        write_part(part, frames[7 * number :][:7], video, crf)
    write_video(result := source.with_name(f"result{ending or source.suffix}"), parts, video)
    return result


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("é: 1.MKV", "libx264"), ("a.avi", "libx264"), ("a.avi", "mpeg4"), ("a.webm", "libvpx")],
)
def test_any_frame_is_found_from_any_other(tmp_path, name, codec):
    options = OPEN_GROUPS if codec == "libx264" else {"bf": "2", "g": "6", "qmin": "1", "qmax": "1", "crf": "1"}
    video = open_video(write_movie(tmp_path / name, counted(20), codec, options))
    reader, order = video.reader(), [*np.random.RandomState(0).permutation(20).tolist(), *range(20)]
    assert [number_of(reader(number)) for number in order] == order and len(video) == 20 and video.key_before(19) > 6


def test_frames_that_an_edit_list_hides_are_not_counted(tmp_path):
    frames = read(write_movie(tmp_path / "trimmed.mp4", counted(14), times=range(-4, 10)))
    assert list(map(number_of, frames)) == list(range(4, 14))


@pytest.mark.parametrize("bits", [8, 10])
@pytest.mark.parametrize("is_full", [False, True])
@pytest.mark.parametrize("matrix", WEIGHTS)
def test_colors_follow_the_standards_and_go_back_as_they_came(tmp_path, matrix, is_full, bits):
    (red, blue), rgb, step = WEIGHTS[matrix], np.array([0.9, 0.6, 0.2]), 2 ** (bits - 8)
    luma = rgb @ [red, 1 - red - blue, blue]
    exact = np.array([luma, (rgb[2] - luma) / (2 - 2 * blue), (rgb[0] - luma) / (2 - 2 * red)])
    scales, zeros = (
        ([2**bits - 1] * 3, [0, 128, 128]) if is_full else (step * np.array([219, 224, 224]), [16, 128, 128])
    )
    codes, dtype = np.rint(exact * scales + step * np.array(zeros)), np.uint8 if bits == 8 else np.uint16
    frame = planar("yuv444p" + "10le" * (bits == 10), *(np.full((16, 16), code, dtype) for code in codes))
    frame.colorspace, frame.color_range = matrix, 1 + is_full
    source = write_movie(tmp_path / "a.mkv", [frame], "ffv1", {}, colorspace=matrix, color_range=1 + is_full)
    found = read(source)
    assert found.dtype == dtype
    assert found[0, :, 8, 8] / np.iinfo(dtype).max == pytest.approx(rgb, abs=1.6 / 2**bits)
    (result,) = decoded(rewritten(source))
    assert [np.frombuffer(plane, dtype)[0] for plane in result.planes] == pytest.approx(codes, abs=1)
    assert (result.colorspace, result.color_range == 2) == (6 if matrix == 2 else matrix, is_full)


def test_gray_frames_of_odd_sides_keep_their_size_and_levels(tmp_path):
    values = np.tile(np.linspace(0, 255, 21).astype(np.uint8), (15, 1))
    source = write_movie(tmp_path / "a.avi", [planar("gray", values)], "ffv1", {})
    assert np.array_equal(read(source), values[None, None])
    assert np.abs(read(rewritten(source)).astype(int) - values).max() <= 1


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_phones_video_is_upright_and_is_not_turned_again(tmp_path, turns, is_mirrored):
    def turn(file, video):
        video.set_display_rotation(90 * turns, hflip=is_mirrored)

    source = write_movie(tmp_path / "a.mov", counted(1), prepare=turn, sample_aspect_ratio=Fraction(4, 3))
    expected = np.rot90(counted(1)[0, ..., 0] > 128, turns)[:, :: -1 if is_mirrored else 1]
    assert np.array_equal(read(source)[0, 0] > 128, expected)
    (result,) = decoded(path := rewritten(source))
    assert np.array_equal(result.to_ndarray(format="gray") > 128, expected) and result.rotation == 0
    assert open_video(path).pixel_aspect == Fraction(4, 3) ** (-1) ** turns


@pytest.mark.parametrize(
    ("ending", "sounds"), [(".mp4", ["aac", "aac"]), (".mkv", ["flac", "aac"]), (".avi", ["pcm_s16le"])]
)
def test_uneven_times_and_every_sound_track_are_kept(tmp_path, ending, sounds):
    times = [0, 1, 2, 5, 6, 7, 8, 12, 13, 14, 15, 16, 20, 21, 22]
    source = write_movie(tmp_path / f"a{ending}", counted(15), options={"bf": "0"}, times=times, sounds=sounds)
    result = rewritten(source)
    assert open_video(result).seconds() == pytest.approx(np.array(times) / 25)
    assert [number_of(frame.to_ndarray(format="gray")) for frame in decoded(result)] == list(range(15))
    assert sound_of(result) == sound_of(source) and len(sound_of(source)) == len(sounds)
    if ending != ".avi":
        assert [frame.time for frame in decoded(result)] == [frame.time for frame in decoded(source)]


@pytest.mark.parametrize("sound", ["libmp3lame", "aac"])
def test_compressed_sound_keeps_its_times_in_an_avi(tmp_path, sound):
    source = write_movie(tmp_path / "a.avi", counted(30), sounds=[sound])
    assert sound_of(rewritten(source)) == sound_of(source) and len(sound_of(source)[0]) > 5


def test_sound_that_its_own_container_cannot_take_again_gets_another(tmp_path):
    source = write_movie(tmp_path / "a.mov", counted(3), sounds=["pcm_mulaw"])
    assert own_ending(open_video(source.rename(tmp_path / "a.mp4"))) == ".mov"
    assert own_ending(open_video(write_movie(tmp_path / "b.AVI", counted(3), sounds=["aac"]))) == ".avi"


def test_sound_that_a_muxer_objects_to_late_is_found_before_any_frame_is_made(tmp_path):
    source = write_movie(tmp_path / "a.avi", counted(3), sounds=["pcm_s16le"], layout="stereo")
    with pytest.raises(DataError, match=r"sound that a \.mp4 file cannot hold"):
        lost_streams(open_video(source), ".mp4")


def test_a_title_in_another_encoding_is_no_obstacle(tmp_path):
    def add_titles(file, video):
        for part in (file, *file.streams):
            part.metadata["title"] = "cafE"

    path = write_movie(tmp_path / "a.mkv", counted(3), sounds=["pcm_u8"], prepare=add_titles)
    assert b"cafE" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"cafE", "café".encode("latin-1")))
    assert [number_of(frame) for frame in read(rewritten(path))] == [0, 1, 2]


def test_streams_that_are_left_out_are_named(tmp_path):
    def add_others(file, video):
        other = file.add_stream("libx264", 25, width=16, height=16)
        file.add_attachment("font.ttf", "font/ttf", b"12")
        file.mux([*other.encode(av.VideoFrame.from_ndarray(counted(1, 16, 16)[0])), *other.encode()])

    video = open_video(write_movie(tmp_path / "a.mkv", counted(3), sounds=["pcm_u8"], prepare=add_others))
    assert len(video) == 3 and video.notes == ["has 2 video streams, and only stream 0 is read."]
    assert lost_streams(video, ".mkv") == ["3 (attachment)"]
    with pytest.raises(DataError, match=r"sound that a \.mp4 file cannot hold"):
        lost_streams(video, ".mp4")


@pytest.mark.parametrize("ending", ["mp4", "mov", "avi", "mkv", "dcm", "rle.dcm"])
@pytest.mark.parametrize("share", [0.8, 0.99])
def test_a_cut_file_is_never_taken_for_a_shorter_one(tmp_path, ending, share):
    path, frames = tmp_path / f"cut.{ending}", np.random.RandomState(0).randint(0, 255, (12, 16, 24, 3), np.uint8)
    if "dcm" in ending:
        write_cine(path, frames, syntax=pydicom.uid.RLELossless if "rle" in ending else None)
    else:
        write_movie(path, frames)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(DataError, match=rf"cut\.{ending} is (cut off|truncated)"):
        open_video(path)


def test_ffmpeg_follows_no_playlist_and_no_protocol(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_movie(tmp_path / "a.mp4", counted(2))
    write_movie(tmp_path / "concat:a.mp4", counted(3))
    (playlist := tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    assert len(decoded(playlist)) == len(decoded("concat:a.mp4")) == 2, "PyAV alone follows both"
    assert len(open_video(Path("concat:a.mp4"))) == 3
    with pytest.raises(DataError, match=r"list\.mp4 is .* no MP4, AVI or MKV file"):
        open_video(playlist)


@pytest.mark.parametrize("content", [b"", b"a note"])
def test_other_content_under_a_videos_name_is_refused(tmp_path, content):
    (tmp_path / "b.mp4").write_bytes(content)
    with pytest.raises(DataError, match=r"b\.mp4 is damaged"):
        open_video(tmp_path / "b.mp4")


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    path = write_movie(tmp_path / "a.mp4", counted(2))
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(MissingExtraError, match=r"monai_ext\[video\]"):
        open_video(path)


@pytest.fixture(scope="module")
def whole_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    movies = [write_movie(folder / f"a.{ending}", counted(10)) for ending in ("mp4", "avi", "mkv")]
    return [*movies, write_cine(folder / "a.dcm", counted(3), syntax=pydicom.uid.RLELossless)]


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=60)
@given(st.data())
def test_damage_ends_in_frames_or_in_a_data_error(whole_files, data):
    whole = data.draw(st.sampled_from(whole_files))
    (path := whole.with_stem("damaged")).write_bytes(data.draw(damaged(whole.read_bytes())))
    with contextlib.suppress(DataError):
        frames = read(path)
        assert frames.ndim == 4 and (np.diff(open_video(path).times) > 0).all()


@pytest.mark.filterwarnings("ignore:Expected explicit VR")
def test_the_echo_example_is_what_pydicom_decodes():
    path = examples.get_path("ybr_color")
    assert is_video(path) and not is_video(examples.get_path("ct")) and not is_video(examples.get_path("rt_dose"))
    assert np.array_equal(read(path), pydicom.dcmread(path).pixel_array.transpose(0, 3, 1, 2))
    assert open_video(path).rate == 30 and open_video(path).seconds() == pytest.approx(np.arange(30) / 30)


@pytest.mark.parametrize("syntax", [None, pydicom.uid.RLELossless, pydicom.uid.JPEGLSLossless])
@pytest.mark.parametrize(
    ("stored", "photometric", "bits", "expected"),
    [
        (np.uint8([0, 9, 255]), "MONOCHROME2", 8, [0, 9, 255]),
        (np.uint8([0, 9, 255]), "MONOCHROME1", 8, [255, 246, 0]),
        (np.uint16([0, 341, 1023]), "MONOCHROME2", 10, [0, 21845, 65535]),
        (np.int16([-2048, -683, 2047]), "MONOCHROME2", 12, [0, 21845, 65535]),
    ],
)
def test_gray_cines_span_their_stored_bits(tmp_path, syntax, stored, photometric, bits, expected):
    path = write_cine(tmp_path / "IM0001", np.tile(stored[:, None, None], (1, 5, 7)), photometric, bits, syntax)
    assert is_video(path) and np.array_equal(read(path), np.tile(np.reshape(expected, (3, 1, 1, 1)), (1, 1, 5, 7)))


def test_a_big_endian_cine_is_refused_and_not_read_with_its_bytes_swapped(tmp_path):
    cine = pydicom.dcmread(write_cine(tmp_path / "a.dcm", counted(3)))
    cine.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRBigEndian
    pydicom.dcmwrite(tmp_path / "a.dcm", cine, implicit_vr=False, little_endian=False, force_encoding=True)
    with pytest.raises(DataError, match="stored as Explicit VR Big Endian"):
        open_video(tmp_path / "a.dcm")


def test_a_palette_and_frames_of_several_fragments(tmp_path):
    palette = {}
    for color, values in {"Red": [0, 65535], "Green": [2570, 0], "Blue": [0, 5140]}.items():
        palette[f"{color}PaletteColorLookupTableDescriptor"] = [2, 0, 16]
        palette[f"{color}PaletteColorLookupTableData"] = np.uint16(values).tobytes()
    path = write_cine(tmp_path / "a.dcm", np.uint8([0, 1]).repeat(16).reshape(2, 4, 4), "PALETTE COLOR", **palette)
    assert read(path)[..., 0, 0].tolist() == [[0, 10, 0], [255, 0, 20]]
    echo = pydicom.dcmread(examples.get_path("ybr_color"))
    streams = list(pydicom.encaps.generate_frames(echo.PixelData, number_of_frames=30))[:3]
    expected = echo.pixel_array[:3].transpose(0, 3, 1, 2)
    echo.PixelData, echo.NumberOfFrames = pydicom.encaps.encapsulate(streams, 2, has_bot=False), 3
    echo.save_as(tmp_path / "b.dcm")
    assert np.array_equal(read(tmp_path / "b.dcm"), expected)


@pytest.mark.parametrize(
    ("elements", "seconds", "is_guessed"),
    [
        ({"FrameTime": None, "FrameTimeVector": [0, 20, 50]}, [0, 0.02, 0.07], False),
        ({"FrameTime": 0, "CineRate": 10}, [0, 0.1, 0.2], False),
        ({"FrameTime": None}, [0, 0.04, 0.08], True),
    ],
)
def test_a_cines_times_reach_its_video(tmp_path, elements, seconds, is_guessed):
    source = write_cine(tmp_path / "a.dcm", counted(3), **elements)
    assert [frame.time for frame in decoded(rewritten(source, ".mp4"))] == pytest.approx(seconds)
    assert any("no valid frame time" in note for note in open_video(source).notes) == is_guessed
