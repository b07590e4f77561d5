"""The frames of an MP4, AVI or MKV file, by their numbers."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch

from monai_ext.errors import DataError
from monai_ext.io.pixels import to_type
from monai_ext.io.video.base import BT601, FULL_RANGE, UNSPECIFIED, Colors, FrameReader, Video, channels_first
from monai_ext.io.video.containers import blaming, check_whole, library, open_container

SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm")
DEEP_WHITE = 255 << 8  # what FFmpeg takes for white in 16-bit RGB

_COMPARED_FRAMES = 8
_TALLEST_SD = 576
_WIDEST_SD = 1279
_ENCODE_AGAIN = "Copy the file again, or encode it anew with ffmpeg."


def is_movie(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def careful_conversion() -> dict[str, Any]:
    """For PyAV's `reformat`. Its quick way repeats chroma samples, and rounds down."""
    kinds = library().video.reformatter.Interpolation
    flags = kinds.BICUBIC | kinds.ACCURATE_RND | kinds.BITEXACT | kinds.FULL_CHR_H_INT | kinds.FULL_CHR_H_INP
    return {"interpolation": flags, "threads": 1}


def _decoded_white(bits: int, is_full_range: bool) -> int:
    """The 16-bit RGB value that FFmpeg gives for white in YUV of over 8 bits. It shifts where it should scale."""
    return (2**bits - 1) << (16 - bits) if is_full_range else DEEP_WHITE


def _is_gray(form: Any) -> bool:
    return sum(not part.is_alpha for part in form.components) == 1 and not form.has_palette


def _has_packet_times(container: Any) -> bool:
    """AVI says only in which order frames are decoded. FFmpeg's guess at their times depends on where it began."""
    return container.format.name != "avi"


def _decoded(container: Any, stream: Any) -> Iterator[Any]:
    """The frames from where the container stands. Each has a `pts` of its own, which is the same after any seek."""
    if not stream.codec_context.is_open:
        stream.thread_count = 1  # a forked worker could not close a decoder that has threads
    for packet in container.demux(stream):
        if not _has_packet_times(container):
            packet.pts = packet.dts
        yield from packet.decode()


class Movie(Video):
    """The main video stream of a file. Indexing reads the file once, and of most files decodes only the start.

    Attributes:
        stream: its number in the file.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with blaming(path):
            check_whole(path)
            with open_container(path) as container:
                stream = self._main_stream(container)
                self.stream = stream.index
                self.time_base = Fraction(stream.time_base)
                self.rate = Fraction(stream.guessed_rate or stream.average_rate or 1 / self.time_base)
                self.pixel_aspect = Fraction(stream.sample_aspect_ratio or 1)
                packets = (p for p in container.demux(stream) if p.size and not p.is_discard)
                listed = [(packet.pts, packet.is_keyframe, packet.duration) for packet in packets]
                # VP8 has packets that are never shown.
                may_list = _has_packet_times(container) and stream.codec_context.name != "vp8"
            self._index(sorted(listed) if may_list and all(entry[0] is not None for entry in listed) else [])

    def _main_stream(self, container: Any) -> Any:
        kinds = library().stream.Disposition
        streams = [stream for stream in container.streams.video if not stream.disposition & kinds.attached_pic]
        if not (readable := [stream for stream in streams if stream.codec_context is not None]):
            raise DataError(f"{self.path} has no video stream that FFmpeg decodes. Save it as H.264, or remove it.")
        main = max(readable, key=lambda stream: (stream.disposition & kinds.default, stream.width * stream.height))
        if len(streams) > 1:
            self.notes.append(f"has {len(streams)} video streams, and only stream {main.index} is read.")
        self._check_size(main.height, main.width)
        return main

    def _index(self, listed: list[tuple[int, bool, int]]) -> None:
        """From the time, key flag and duration of each packet, if those are frames; else by decoding them all."""
        with open_container(self.path) as container:
            frames = _decoded(container, container.streams[self.stream])
            if (first := next(frames, None)) is None:
                raise DataError(f"{self.path} has no frame that can be decoded. {_ENCODE_AGAIN}")
            self._describe(first)
            found = ((frame.pts, frame.key_frame, frame.duration) for frame in itertools.chain([first], frames))
            start = list(itertools.islice(found, _COMPARED_FRAMES))
            is_alike = [entry[0] for entry in start] == [entry[0] for entry in listed[:_COMPARED_FRAMES]]
            stamps, are_keys, durations = zip(*(listed if is_alike else [*start, *found]), strict=True)
            is_avi = not _has_packet_times(container)
        if None in stamps or len(set(stamps)) < len(stamps):
            raise DataError(f"{self.path} has frames with no time, or with the same one. {_ENCODE_AGAIN}")
        self._stamps = np.array(stamps)
        self._keys = np.flatnonzero([True, *are_keys[1:]])
        self._by_stamp = np.argsort(self._stamps)
        shown = self._stamps[self._by_stamp]
        last = durations[-1] or max(1, round(1 / (self.rate * self.time_base)))
        if is_avi and len(shown) > 1:  # which may fill the time between frames with empty ones
            last = int(np.median(np.diff(shown)))
        self.times = np.append(shown, shown[-1] + last)

    def _describe(self, frame: Any) -> None:
        form = frame.format
        is_gray = _is_gray(form)
        bits = max(part.bits for part in form.components)
        is_deep = bits > 8
        self._gain = 1.0
        self.bits = bits
        self._stored = frame.width, frame.height, form.name
        self._wanted = ("gray16le" if is_deep else "gray") if is_gray else ("rgb48le" if is_deep else "rgb24")
        self.colors = Colors(is_full_range=is_gray, primaries=frame.color_primaries, transfer=frame.color_trc)
        if not (is_gray or form.is_rgb or form.has_palette):
            # With no tag, FFmpeg takes BT.601, and so do players unless the frames are large, as enlarged ones are.
            is_small = frame.height <= _TALLEST_SD and frame.width <= _WIDEST_SD
            matrix = BT601 if frame.colorspace == UNSPECIFIED and is_small else frame.colorspace
            self.colors = self.colors._replace(matrix=matrix, is_full_range=frame.color_range == FULL_RANGE)
            self._gain = 65535 / _decoded_white(bits, self.colors.is_full_range) if is_deep else 1.0
        self._is_transposed, self._flipped = self._orientation(frame)
        if self._is_transposed:
            self.pixel_aspect = 1 / self.pixel_aspect
        if frame.interlaced_frame:
            self.notes.append("is interlaced, and its fields are taken as one frame. Deinterlace it first.")
        if any(part.is_alpha for part in form.components) and not form.has_palette:
            self.notes.append("has an alpha channel, which is left out.")

    def _orientation(self, frame: Any) -> tuple[bool, tuple[int, ...]]:
        """Whether to swap rows and columns, and which axes to flip then, as the display matrix says."""
        matrix = frame.side_data.get("DISPLAYMATRIX")
        # A player shows the stored (x, y) at (a x + c y, b x + d y).
        a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        if (a or d) and (b or c):
            self.notes.append("asks for a rotation that is no multiple of 90 degrees, and gets the nearest such one.")
        is_transposed = abs(b) > abs(a)
        signs = (b, c) if is_transposed else (d, a)
        return is_transposed, tuple(axis for axis, sign in enumerate(signs) if sign < 0)

    def reader(self) -> FrameReader:
        return _Cursor(self)

    def key_before(self, number: int) -> int:
        """The last frame up to this one at which decoding can begin."""
        return int(self._keys[np.searchsorted(self._keys, number, "right") - 1])

    def numbered(self, key: int) -> Iterator[tuple[int, Any]]:
        """Decoded frames with their numbers, from a key frame near `key` on. Any unknown one has the number -1."""
        with open_container(self.path) as container:
            stream = container.streams[self.stream]
            frames = _decoded(container, stream)
            if key:
                if self._stored[2] == "pal8":
                    next(_decoded(container, stream))  # the palette comes with the first frame
                container.seek(int(self._stamps[key]), stream=stream)
                frames = itertools.dropwhile(lambda frame: not frame.key_frame, frames)  # those lack a reference
            for frame in frames:
                place = int(np.searchsorted(self.times[:-1], frame.pts or 0))
                yield int(self._by_stamp[place]) if place < len(self) and self.times[place] == frame.pts else -1, frame

    def check(self, number: int, frame: Any) -> None:
        if frame.is_corrupt:
            raise DataError(f"{self.path} is damaged at frame {number}. {_ENCODE_AGAIN}")
        if (frame.width, frame.height, frame.format.name) != self._stored:
            raise DataError(f"{self.path} changes its size or pixel format at frame {number}. Split it there.")

    def pixels(self, frame: Any, reformatter: Any) -> torch.Tensor:
        wanted = {"format": self._wanted, "dst_color_range": FULL_RANGE, **careful_conversion()}
        array = reformatter.reformat(frame, **wanted).to_ndarray()
        if self._gain != 1:
            array = to_type(array * np.float32(self._gain), np.uint16)
        return channels_first(np.flip(array.swapaxes(0, 1) if self._is_transposed else array, self._flipped))


class _Cursor:
    """A decoder that stays where it is, and seeks only to go back or to pass a key frame."""

    def __init__(self, movie: Movie) -> None:
        self.movie = movie
        self._reformatter = library().video.reformatter.VideoReformatter()
        self._frames: Iterator[tuple[int, Any]] = iter(())
        self._next = -1

    def _advance_to(self, wanted: int) -> Any:
        self._next = -1
        for number, frame in self._frames:
            self.movie.check(number, frame)
            if number >= wanted:
                self._next = number + 1
                return frame if number == wanted else None
        return None

    def __call__(self, number: int) -> torch.Tensor:
        movie = self.movie
        key = self.movie.key_before(number)
        with blaming(movie.path):
            frame = self._advance_to(number) if key <= self._next <= number else None
            for start in dict.fromkeys([key, movie.key_before(max(0, key - 1)), 0]):  # a seek may land too late
                if frame is None:
                    self._frames = movie.numbered(start)
                    frame = self._advance_to(number)
            if frame is None:
                raise DataError(f"{movie.path} lists a frame {number} that cannot be decoded. {_ENCODE_AGAIN}")
            return movie.pixels(frame, self._reformatter)
