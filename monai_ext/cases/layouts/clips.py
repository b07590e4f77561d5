"""The video clips in a folder."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from monai_ext.cases.folders import Skipped, walk
from monai_ext.cases.manifests import is_list, read_list
from monai_ext.cases.pairing import pair_by_name
from monai_ext.cases.problems import Problem, mention_unread
from monai_ext.errors import DataError, MissingExtraError, abbreviate
from monai_ext.io.formats import name_of
from monai_ext.io.raster import count_frames, is_raster, list_rasters
from monai_ext.io.video import is_video, open_video
from monai_ext.io.video.movies import is_movie
from monai_ext.io.volumes import is_volume, list_volumes, own_ending, read_grid, stem, volume_files
from monai_ext.utils.files import read_text
from monai_ext.utils.logs import job_logger
from monai_ext.utils.paths import casefold, existing_path, visible

CLIP_PRESETS = {"REDS4": ("000", "011", "015", "020")}
_LAST_NUMBER = re.compile(r"(\d+)\D*$")
_LIST_DETAILS = re.compile(r"\s+\d+\s+\(.*$")  # BasicSR's lists add a count and a shape
_LAYOUT_FOLDERS = re.compile(r"^((sequences|[xX]\d)/)+")  # Vimeo-90K's, and the level that some copies of REDS have


@dataclass(frozen=True)
class Clip:
    """`path` is a folder with one file per entry of `frames`, or one video, TIFF or volume with them all.

    `start` counts the frames before the first, in a part of a clip. A volume is scaled by the range of
    `range_from`, if that is not its own. A DICOM cine `is_video` too. One with a `fault` has no frames.
    """

    name: str
    path: Path
    frames: tuple[str, ...] = ()
    is_folder: bool = False
    start: int = 0
    range_from: Path | None = None
    is_video: bool = False
    fault: str = ""

    def __len__(self) -> int:
        return len(self.frames)

    @property
    def is_volume(self) -> bool:
        """Whether it is read whole, as a volume is. A DICOM series counts as one file, and a TIFF is read by pages."""
        return not (self.is_folder or self.is_video or is_raster(self.path))

    def files(self) -> list[Path]:
        """Its path, and of a folder its frames."""
        return [self.path, *(self.path / frame for frame in self.frames if self.is_folder)]

    def part(self, first: int, end: int) -> Clip:
        return replace(self, frames=self.frames[first:end], start=self.start + first)


def _frames_in_order(folder: Path, images: Sequence[Path]) -> list[str]:
    """The names of a folder's images by their last numbers, which must have no gap."""
    numbered: dict[int, str] = {}
    for path in images:
        if not (match := _LAST_NUMBER.search(path.stem)):
            raise DataError(f"{path} has no frame number in its name. Rename it, or move it out of the clip's folder.")
        if (other := numbered.setdefault(int(match[1]), path.name)) != path.name:
            raise DataError(f"{path} and {other} have the same frame number. Keep one clip in each folder.")
    numbers = sorted(numbered)
    if gaps := [str(number + 1) for number in numbers[:-1] if number + 1 not in numbered]:
        raise DataError(f"{folder} lacks frame {abbreviate(gaps)}. Restore it, or split the clip there.")
    return [numbered[number] for number in numbers]


def _count_frames(path: Path) -> int:
    if is_raster(path) or not is_volume(path):
        return count_frames(path)
    grid = read_grid(path)
    if grid.shape[2] > 1 and grid.channels > 1:
        raise DataError(f"{path} has {grid.shape[2]} slices at each time. Save each slice's cine as a file of its own.")
    return grid.shape[2] * grid.channels


def _clip(name: str, path: Path, images: Sequence[Path] = ()) -> Clip:
    """The clip in a TIFF or a volume, or in a folder of these `images`. It has a fault if it cannot be listed."""
    try:
        frames = _frames_in_order(path, images) if images else [f"{n:04d}" for n in range(_count_frames(path))]
    except DataError as error:
        return Clip(name, path, is_folder=bool(images), fault=str(error))
    return Clip(name, path, tuple(frames), is_folder=bool(images))


def _is_stack(path: Path) -> bool:
    """Whether it has several pages. One that cannot be opened does too, unless it is numbered as a frame is."""
    try:
        return path.suffix.lower() in (".tif", ".tiff") and count_frames(path) > 1
    except DataError:
        return not path.stem.isdecimal()


def video_name(path: Path) -> str:
    """The name of a video file or a cine, without its ending."""
    return path.stem if is_movie(path) else stem(path)


def _video_clips(paths: list[Path], prefix: str, others: list[str]) -> Iterator[Clip]:
    """Not yet opened, and so without frames. One that shares its name, as with `others`, gets its ending added."""
    taken = Counter(casefold(name.removeprefix(prefix).partition("/")[0]) for name in others)
    taken.update(casefold(video_name(path)) for path in paths)
    for path in paths:
        name = video_name(path)
        if taken[casefold(name)] > 1:
            name = f"{path.stem}_{path.suffix[1:].lower() or 'dcm'}"
        yield Clip(prefix + name, path, is_video=True)


def _opened(clip: Clip, must_open: bool) -> Clip:
    try:
        video = open_video(clip.path)
    except (DataError, MissingExtraError) as error:
        if must_open:
            raise
        return replace(clip, fault=str(error))
    for note in video.notes:
        job_logger.warning("%s %s", clip.path, note)
    return replace(clip, frames=tuple(f"{number:06d}" for number in range(len(video))))


def _without_posters(images: list[Path], videos: list[Path]) -> list[Path]:
    """Beside videos, a still is no frame if it has the name of one, or if no image there has a number."""
    if not videos:
        return images
    names = {casefold(video_name(path)) for path in videos}
    images = [path for path in images if casefold(path.stem) not in names or _is_stack(path)]
    return images if any(_LAST_NUMBER.search(path.stem) or _is_stack(path) for path in images) else []


def _clips_under(folder: Path, prefix: str, tree: Mapping[Path, list[Path]], unread: list[Path]) -> list[Clip]:
    """The clips in a folder and under it in the `tree`, named with the `prefix`. Other files go to `unread`."""
    inner = [clip for entry in tree[folder] for clip in _clips_under(entry, f"{prefix}{entry.name}/", tree, unread)]
    videos = list(filter(is_video, visible(folder)))
    images = _without_posters(list_rasters(folder), videos)
    stacks = list(filter(_is_stack, images))
    frames = [path for path in images if path not in stacks]
    volumes = [path for path in list_volumes(folder) if not is_raster(path) and path not in videos]
    niftis = [path for path in volumes if own_ending(path) == ".nii.gz"]
    if images or niftis:  # the rest is what those were made from
        volumes = niftis
    read = set(images).union(videos, *map(volume_files, volumes))
    unread += [entry for entry in visible(folder) if entry not in read and not entry.is_dir()]
    own_name = prefix.rstrip("/") or folder.resolve().name
    series_name = prefix.rstrip("/") or stem(folder)
    clips = [_clip(series_name if path == folder else prefix + name_of(path), path) for path in stacks + volumes]
    clips += _video_clips(videos, prefix, [clip.name for clip in clips + inner] + ([own_name] if frames else []))
    deeper = [clip for clip in inner if clip.is_video]
    is_stray = len(frames) == 1 and bool(videos or deeper)
    if frames and len(frames) >= max(map(len, inner), default=0) and not is_stray:
        if names := abbreviate([clip.name for clip in inner if not clip.is_video]):
            job_logger.warning("%s is a clip itself, so the shorter ones inside it are left out: %s.", folder, names)
        return [*clips, *deeper, _clip(own_name, folder, frames)]
    if names := abbreviate([path.name for path in frames]):
        job_logger.warning("%s holds clips, so its loose images are left out: %s.", folder, names)
    return clips + inner


def all_clips(root: Path, without: Skipped, must_open: bool) -> list[Clip]:
    """The clips under `root`, with those that have a `fault`. If a video `must_open`, its error is raised."""
    if root.is_file():
        clips = [Clip(video_name(root), root, is_video=True) if is_video(root) else _clip(name_of(root), root)]
    else:
        unread: list[Path] = []
        clips = _clips_under(root, "", dict(walk(root, without)), unread)
        mention_unread(unread)
    if not clips:
        raise DataError(
            f"{root} holds no clips: videos, DICOM cines, folders of numbered images, multi-page TIFFs or 2D+time "
            "volumes."
        )
    named: dict[str, Clip] = {}
    for clip in clips:
        name = _LAYOUT_FOLDERS.sub("", clip.name)
        if (other := named.setdefault(casefold(name), replace(clip, name=name))).path != clip.path:
            raise DataError(f"{clip.path} and {other.path} would both be the clip {name}. Give a folder with only one.")
    return [_opened(clip, must_open) if clip.is_video else clip for clip in named.values()]


def clip_at(name: str, path: Path) -> Clip:
    """The one clip that a manifest's row names. If there is none, it has a `fault`."""
    try:
        clips = all_clips(path, (), must_open=False)
        own = [clip for clip in clips if clip.path == path] or clips
        if len(own) > 1:
            raise DataError(f"{path} holds several clips. Give each a row of its own.")
    except DataError as error:
        return Clip(name, path, fault=str(error))
    return replace(own[0], name=name)


def _sound(clips: Sequence[Clip], faults: list[Problem] | None = None) -> list[Clip]:
    """The clips without a fault. The others are entered in `faults`, and are an error if that is not given."""
    for clip in clips:
        if clip.fault:
            if faults is None:
                raise DataError(clip.fault)
            faults.append(Problem(clip.name, clip.fault))
    return [clip for clip in clips if not clip.fault]


def find_clips(root: Path, without: Skipped = (), faults: list[Problem] | None = None) -> list[Clip]:
    """The clips under `root`, named by their paths from there.

    Args:
        root: a folder, one clip itself, or a manifest. Of a manifest's pairs, the inputs are taken.
        without: folders to pass over.
        faults: if it is given, a clip that cannot be listed or opened is entered there and left out.
    """
    if is_list(root):
        clips = [clip_at(case.name, case.low_quality or case.images[0]) for case in read_list(root).cases]
    else:
        clips = all_clips(root, without, must_open=faults is None)
    return _sound(clips, faults)


def held_out_names(held_out: Any, clips: Sequence[Clip], root: object) -> set[str]:
    """The clips that a list of names, one name, a file of them or a preset such as "REDS4" means."""
    known = {casefold(clip.name): clip.name for clip in clips}
    known = {**{str(int(key)): name for key, name in known.items() if key.isdecimal()}, **known}  # 011 typed as 11
    text = str(held_out)
    if isinstance(held_out, list | tuple):
        listed = held_out
    elif text.upper() in CLIP_PRESETS or casefold(text) in known:
        listed = CLIP_PRESETS.get(text.upper(), [text])
    elif re.fullmatch(r"\[.*\]|.*,.*", text) and not Path(text).exists():  # [001,002] stays text
        listed = [name.strip(" '\"") for name in text.strip("[]").split(",")]
    else:
        lines = read_text(existing_path("held_out", held_out)).splitlines()
        listed = [_LIST_DETAILS.sub("", line.strip()) for line in lines if line.strip()]
    wanted = {casefold(str(name).replace("\\", "/")) for name in listed}
    if unknown := sorted(wanted - set(known)):
        raise DataError(
            f"{root} has no clip {abbreviate(unknown)}. Its clips are {abbreviate([clip.name for clip in clips])}."
        )
    return {known[name] for name in wanted}


def partners_or_faults(clips: Sequence[Clip], found: Sequence[Clip], folder: object) -> list[Clip]:
    """For each clip, the one of its name and length among those `found` in `folder`, or else one with a fault."""
    if len(found) == len(clips) == 1:  # a lone clip is named by its own folder
        found = [replace(found[0], name=clips[0].name)]
    matches = pair_by_name({clip: clip.name for clip in clips}, {other: other.name for other in found})
    partners = []
    for clip, others in matches.items():
        if len(others) == 1 and (others[0].fault or len(others[0]) == len(clip)):
            partners.append(replace(others[0], name=clip.name))
        else:
            fault = f"{folder} needs a clip {clip.name} of {len(clip)} frames, as {clip.path} has."
            partners.append(replace(clip, frames=(), fault=fault))
    return partners


def partners(clips: Sequence[Clip], found: Sequence[Clip], folder: object) -> list[Clip]:
    """For each clip, the one of its name and length among those `found` in `folder`."""
    return _sound(partners_or_faults(clips, found, folder))
