"""Encoding frames as parts of an H.264 stream, and putting those in a file with the times and sound of another."""

from __future__ import annotations

import contextlib
import heapq
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from monai_ext.errors import DataError, WriteError
from monai_ext.io.pixels import to_type
from monai_ext.io.video.base import FULL_RANGE, LIMITED_RANGE, Video
from monai_ext.io.video.containers import blaming, library, open_container
from monai_ext.io.video.movies import DEEP_WHITE, Movie, careful_conversion
from monai_ext.utils.files import atomic_write

MUXERS = {".mp4": "mp4", ".mov": "mov", ".avi": "avi", ".mkv": "matroska"}

_CHROMA_SITE = {"chroma_sample_location": "center"}  # where the conversion from RGB puts it
_FRAMED_SOUND = ("aac", "ac3", "dts", "eac3", "flac", "mp2", "mp3")
_TRIED_PACKETS = 32


def check_encoder() -> None:
    if "libx264" not in library().codecs_available:
        raise WriteError("This build of PyAV has no libx264. Install av from PyPI, or give --output_format png.")


@contextlib.contextmanager
def _written(path: Path, muxer: str) -> Iterator[Any]:
    try:
        with atomic_write(path) as file, library().open(file, "w", format=muxer) as container:
            yield container
    except library().FFmpegError as error:  # those of the disk are a WriteError by now
        raise WriteError(f"FFmpeg cannot write {path}: {error.strerror}. Try --output_format png.") from error


def _add_encoder(container: Any, first: np.ndarray, like: Video, crf: float) -> Any:
    # Without B-frames, packets are in the order of their frames, as AVI needs, and parts can follow each other.
    stream = container.add_stream("libx264", like.rate, {"crf": f"{crf:g}", "bf": "0", **_CHROMA_SITE})
    context = stream.codec_context
    colors = like.colors
    stream.height, stream.width = first.shape[1:]
    is_odd = stream.height % 2 or stream.width % 2
    planes = "yuv444p" if is_odd else "yuv420p"
    stream.pix_fmt = f"{planes}10le" if first.dtype == np.uint16 else planes
    context.colorspace = colors.matrix
    context.color_primaries = colors.primaries
    context.color_trc = colors.transfer
    context.color_range = FULL_RANGE if colors.is_full_range else LIMITED_RANGE
    context.sample_aspect_ratio = like.pixel_aspect
    return stream


def write_part(path: Path, frames: Iterable[np.ndarray], like: Video, crf: float) -> None:
    """Encode frames (1 or 3, rows, columns) of uint8 or uint16, atomically. The latter get 10 bits.

    Args:
        path: of the bare H.264 stream.
        frames: all of one size and type.
        like: gives the colors' matrix and range, the pixels' aspect and the rate.
        crf: x264's constant rate factor; lower is closer.
    """
    av = library()
    frames = iter(frames)
    first = next(frames)
    reformatter = av.video.reformatter.VideoReformatter()
    with _written(path, "h264") as container:
        stream = _add_encoder(container, first, like, crf)
        wanted = {"format": stream.pix_fmt, "dst_color_range": stream.color_range, **careful_conversion()}
        for number, pixels in enumerate(itertools.chain([first], frames)):
            if pixels.dtype == np.uint16:
                pixels = to_type(pixels * np.float32(DEEP_WHITE / 65535), np.uint16)
            colored = np.ascontiguousarray(np.broadcast_to(pixels, (3, *pixels.shape[1:])).transpose(1, 2, 0))
            frame = av.VideoFrame.from_ndarray(colored, "rgb48le" if pixels.dtype == np.uint16 else "rgb24")
            frame.colorspace = like.colors.matrix
            frame.pts = number  # the converted frame takes both over
            container.mux(stream.encode(reformatter.reformat(frame, **wanted)))
        container.mux(stream.encode())


def _first_sound(stream: Any) -> list[Any]:
    """Some packets, read without moving the stream's own container."""
    if stream.type != "audio":
        return []
    with open_container(Path(stream.container.name)) as source:
        packets = (packet for packet in source.demux(source.streams[stream.index]) if packet.size)
        return list(itertools.islice(packets, _TRIED_PACKETS))


def _can_hold(ending: str, stream: Any) -> bool:
    """Found by a trial, since a muxer may object only to the packets, or only when the file is closed."""
    if stream.type not in ("audio", "subtitle") or stream.codec_context is None:
        return False
    packets = _first_sound(stream)
    with contextlib.suppress(ValueError, library().FFmpegError):
        with library().open(io.BytesIO(), "w", format=MUXERS[ending]) as trial:
            copy = _add_copy(trial, stream)
            trial.start_encoding()
            for packet in packets:
                packet.stream = copy
                trial.mux(packet)
        return True
    return False


def own_ending(like: Video) -> str:
    """Of a video that is made from this one: its own, unless more of its sound can be copied to another container."""
    if not isinstance(like, Movie):
        return ".mp4"
    ending = like.path.suffix.lower()
    ending = {".m4v": ".mp4", ".webm": ".mkv"}.get(ending, ending)
    with blaming(like.path), open_container(like.path) as source:
        return max([ending, ".mkv", ".mov"], key=lambda other: sum(_can_hold(other, s) for s in source.streams.audio))


def lost_streams(like: Video, ending: str) -> list[str]:
    """Describe the streams of `like` that `write_video` leaves out, apart from those that its notes name.

    Raises:
        DataError: when sound would be lost only because of the `ending`.
    """
    if not isinstance(like, Movie):
        return []
    with blaming(like.path), open_container(like.path) as source:
        lost = [stream for stream in source.streams if stream.type != "video" and not _can_hold(ending, stream)]
        if any(stream.type == "audio" and _can_hold(own_ending(like), stream) for stream in lost):
            raise DataError(f"{like.path} has sound that a {ending} file cannot hold. Leave output_format unset.")
        if source.chapters():  # MP4 keeps them in a data stream
            lost = [stream for stream in lost if stream.type != "data" or stream.name != "bin_data"]
        covers = [s for s in source.streams.video if s.disposition & library().stream.Disposition.attached_pic]
        return [f"{s.index} ({s.type})" for s in lost] + [f"{s.index} (cover image)" for s in covers]


def _part_packets(parts: Sequence[Path]) -> Iterator[Any]:
    for part in parts:
        with blaming(part), open_container(part, ["h264"]) as container:
            yield from (packet for packet in container.demux() if packet.size)


def _timed(parts: Sequence[Path], like: Video, stream: Any) -> Iterator[Any]:
    count = 0
    for count, packet in enumerate(_part_packets(parts), start=1):
        if count <= len(like):
            start, end = like.times[count - 1 : count + 1].tolist()
            packet.stream = stream
            packet.time_base = like.time_base
            packet.pts = start
            packet.dts = start
            packet.duration = end - start
            yield packet
    if count != len(like):
        raise DataError(f"{parts[0].parent} holds {count} of {len(like)} frames. Delete it, and run this again.")


def _add_copy(container: Any, old: Any) -> Any:
    new = container.add_stream_from_template(old, disposition=old.disposition)
    new.metadata.update({key: old.metadata[key] for key in ("language", "title") if key in old.metadata})
    if container.format.name == "avi" and old.codec_context.codec.canonical_name in _FRAMED_SOUND:
        # With a block size, AVI would tell the time by bytes and not by packets. PyAV sets it only on opening.
        new.codec_context.options = {"block_align": "0"}
        new.codec_context.open()
    return new


def _copied(source: Any, copies: dict[int, Any], path: Path, can_hide: bool) -> Iterator[Any]:
    """What an edit list hides in the source is left out, unless the result `can_hide` it too."""
    with blaming(path):
        for packet in source.demux([source.streams[index] for index in copies]):
            if packet.size and (can_hide or not packet.is_discard):
                packet.stream = copies[packet.stream.index]
                yield packet


def _seconds(packet: Any) -> float:
    return float((packet.dts or 0) * packet.time_base)


def write_video(path: Path, parts: Sequence[Path], like: Video) -> None:
    """Write the frames of the `parts` atomically, each at the time that it has in `like`.

    Sound, subtitles and chapters are copied as they are. Other metadata, such as a phone's location, is not.

    Args:
        path: its ending is one of `MUXERS`.
        parts: from `write_part`, with as many frames in all as `like` has.
        like: the video that they were made from.
    """
    with contextlib.ExitStack() as stack:
        with blaming(like.path):
            source = stack.enter_context(open_container(like.path)) if isinstance(like, Movie) else None
        with blaming(parts[0]):
            first = stack.enter_context(open_container(parts[0], ["h264"]))
        container = stack.enter_context(_written(path, MUXERS[path.suffix]))
        stream = container.add_stream_from_template(first.streams[0], opaque=True, time_base=like.time_base)
        packets = [_timed(parts, like, stream)]
        if source is not None:
            container.set_chapters(source.chapters())
            if copies := {s.index: _add_copy(container, s) for s in source.streams if _can_hold(path.suffix, s)}:
                packets.append(_copied(source, copies, like.path, can_hide=path.suffix in (".mp4", ".mov")))
        for packet in heapq.merge(*packets, key=_seconds):
            container.mux(packet)
