"""Small videos from planes of known values, and cines, each by its format's own library."""

from fractions import Fraction

import av
import numpy as np
import pydicom

PATIENT = {"PatientName": "Quillfeather^Zenobia", "PatientID": "MRN-77120493"}
OPEN_GROUPS = {"x264-params": "keyint=6:min-keyint=6:open-gop=1:bframes=2:b-adapt=0:scenecut=0", "crf": "8"}


def counted(count, rows=16, columns=24):
    """Gray RGB frames, of which the nth has the value 20 + 3 n, apart from a white corner."""
    frames = np.broadcast_to(20 + 3 * np.arange(count, dtype=np.uint8)[:, None, None, None], (count, rows, columns, 3))
    frames = frames.copy()
    frames[:, :4, :4] = 255
    return frames


def number_of(frame):
    """Of a frame (channels, rows, columns) from `counted`."""
    return round((float(np.median(np.asarray(frame))) - 20) / 3)


def write_movie(
    path, frames, codec="libx264", options=OPEN_GROUPS, times=None, sounds=(), layout="mono", prepare=None, **tags
):
    """Write arrays of RGB or PyAV's frames, 25 a second or at the `times` in 25ths. `sounds` names a codec for each."""
    path.parent.mkdir(parents=True, exist_ok=True)
    frames = [av.VideoFrame.from_ndarray(frame) if isinstance(frame, np.ndarray) else frame for frame in frames]
    form, times = frames[0].format.name.replace("rgb24", "yuv420p"), times or range(len(frames))
    with av.open(str(path), "w", options={"movflags": "faststart"} if path.suffix == ".mp4" else {}) as file:
        video = file.add_stream(codec, 25, options, width=frames[0].width, height=frames[0].height, pix_fmt=form)
        for name, value in {"thread_count": 1, **tags}.items():
            setattr(video.codec_context, name, value)
        audios = [file.add_stream(name, 8000, layout=layout) for name in sounds]
        if prepare is not None:
            prepare(file, video)
        for time, frame in zip(times, frames, strict=True):
            frame.pts, frame.time_base = time, Fraction(1, 25)
            file.mux(video.encode(frame))
        file.mux(video.encode())
        for pitch, audio in enumerate(audios, start=1):
            tone = np.sin(np.arange(320 * (times[-1] + 1)) * pitch / 3) * 9000
            sound = av.AudioFrame.from_ndarray(tone.astype(np.int16)[None], "s16", "mono")
            sound.sample_rate, sound.pts = 8000, 0
            file.mux([*audio.encode(sound), *audio.encode()])
    return path


def planar(form, *planes):
    """A frame of planes of uint8 or uint16."""
    frame = av.VideoFrame(planes[0].shape[1], planes[0].shape[0], form)
    for plane, values in zip(frame.planes, planes, strict=True):
        plane.update(np.pad(values, [(0, 0), (0, plane.line_size // values.itemsize - values.shape[1])]))
    return frame


def decoded(path):
    """The frames of the first video stream, in one plain pass."""
    with av.open(str(path)) as file:
        return list(file.decode(video=0))


def sound_of(path):
    """For each audio stream, the time and bytes of its packets."""
    with av.open(str(path)) as file:
        packets = [packet for packet in file.demux() if packet.size]
        return [
            [(packet.pts * packet.time_base, bytes(packet)) for packet in packets if packet.stream is stream]
            for stream in file.streams.audio
        ]


def write_cine(path, frames, photometric="RGB", bits=8, syntax=None, **elements):
    """An ultrasound file of (frames, rows, columns[, 3]), at 40 ms a frame. An element of None is left out."""
    path.parent.mkdir(parents=True, exist_ok=True)
    cine = pydicom.Dataset()
    cine.SOPClassUID, cine.Modality = pydicom.uid.UltrasoundMultiFrameImageStorage, "US"
    cine.set_pixel_data(frames, photometric, bits)
    for keyword, value in {"FrameTime": 40, **PATIENT, **elements}.items():
        if value is not None:
            setattr(cine, keyword, value)
    if syntax is not None:
        cine.compress(syntax, encoding_plugin="pydicom" if syntax == pydicom.uid.RLELossless else "")
    cine.save_as(path, enforce_file_format=True)
    return path
