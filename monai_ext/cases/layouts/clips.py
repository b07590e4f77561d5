"""The video clips in a folder."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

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
from monai_ext.utils.paths import MAX_DEPTH, casefold, existing_path, visible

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
    frames: tuple[str, ...]
    is_folder: bool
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


def _folder_clip(name: str, folder: Path, images: list[Path]) -> Clip:
    numbered: dict[int, str] = {}
    for path in images:
        if not (match := _LAST_NUMBER.search(path.stem)):
            fault = f"{path} has no frame number in its name. Rename it, or move it out of the clip's folder."
            return Clip(name, folder, (), is_folder=True, fault=fault)
        if (other := numbered.setdefault(int(match[1]), path.name)) != path.name:
            fault = f"{path} and {other} have the same frame number. Keep one clip in each folder."
            return Clip(name, folder, (), is_folder=True, fault=fault)
    numbers = sorted(numbered)
    if gaps := [str(number + 1) for number in numbers[:-1] if number + 1 not in numbered]:
        fault = f"{folder} lacks frame {abbreviate(gaps)}. Restore it, or split the clip there."
        return Clip(name, folder, (), is_folder=True, fault=fault)
    return Clip(name, folder, tuple(numbered[number] for number in numbers), is_folder=True)


def _count_frames(path: Path) -> int:
    if is_raster(path) or not is_volume(path):
        return count_frames(path)
    grid = read_grid(path)
    if grid.shape[2] > 1 and grid.channels > 1:
        raise DataError(f"{path} has {grid.shape[2]} slices at each time. Save each slice's cine as a file of its own.")
    return grid.shape[2] * grid.channels


def _file_clip(name: str, path: Path) -> Clip:
    try:
        return Clip(name, path, tuple(f"{number:04d}" for number in range(_count_frames(path))), is_folder=False)
    except DataError as error:
        return Clip(name, path, (), is_folder=False, fault=str(error))


def _is_stack(path: Path) -> bool:
    """Whether it has several pages. One that cannot be opened does too, unless it is numbered as a frame is."""
    try:
        return path.suffix.lower() in (".tif", ".tiff") and count_frames(path) > 1
    except DataError:
        return not path.stem.isdecimal()


def video_name(path: Path) -> str:
    """The name of a video file or a cine, without its ending."""
    return path.stem if is_movie(path) else stem(path)


def _video_clips(paths: list[Path], prefix: str, others: list[str]) -> list[Clip]:
    """Not yet opened, and so without frames. One that shares its name, as with `others`, gets its ending added."""
    taken = Counter(casefold(video_name(path)) for path in paths)
    taken.update(casefold(name.removeprefix(prefix).partition("/")[0]) for name in others)
    namesakes = [path for path in paths if taken[casefold(video_name(path))] > 1]
    names = {path: f"{path.stem}_{path.suffix[1:].lower() or 'dcm'}" for path in namesakes}
    return [Clip(prefix + names.get(path, video_name(path)), path, (), False, is_video=True) for path in paths]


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


def _clips_under(folder: Path, prefix: str, depth: int, without: set[Path], unread: list[Path]) -> list[Clip]:
    videos = [path for path in visible(folder) if is_video(path)]
    images = _without_posters(list_rasters(folder), videos)
    stacks = [path for path in images if _is_stack(path)]
    clips = [_file_clip(prefix + path.stem, path) for path in stacks]
    volumes = [path for path in list_volumes(folder) if not is_raster(path) and path not in videos]
    if images or any(own_ending(path) == ".nii.gz" for path in volumes):  # the rest is what those were made from
        volumes = [path for path in volumes if own_ending(path) == ".nii.gz"]
    clips += [_file_clip(prefix.rstrip("/") or stem(p) if p == folder else prefix + stem(p), p) for p in volumes]
    frames = [path for path in images if path not in stacks]
    folders = [entry for entry in visible(folder) if entry.is_dir() and entry.resolve() not in without] if depth else []
    inner = [
        clip for entry in folders for clip in _clips_under(entry, f"{prefix}{entry.name}/", depth - 1, without, unread)
    ]
    own_name = prefix.rstrip("/") or folder.resolve().name
    clips += _video_clips(videos, prefix, [clip.name for clip in clips + inner] + ([own_name] if frames else []))
    read = {*images, *videos, *(file for path in volumes for file in volume_files(path))}
    unread += [entry for entry in visible(folder) if entry not in read and not entry.is_dir()]
    deeper = [clip for clip in inner if clip.is_video]
    is_stray = len(frames) == 1 and bool(videos or deeper)
    if frames and len(frames) >= max(map(len, inner), default=0) and not is_stray:
        if names := abbreviate([clip.name for clip in inner if not clip.is_video]):
            job_logger.warning("%s is a clip itself, so the shorter ones inside it are left out: %s.", folder, names)
        return [*clips, *deeper, _folder_clip(own_name, folder, frames)]
    if frames:
        job_logger.warning(
            "%s holds clips, so its loose images are left out: %s.", folder, abbreviate([p.name for p in frames])
        )
    return clips + inner


def all_clips(root: Path, without: Sequence[Path | None], must_open: bool) -> list[Clip]:
    """The clips under `root`, with those that have a `fault`. If a video `must_open`, its error is raised."""
    unread: list[Path] = []
    if root.is_file():
        clips = _video_clips([root], "", []) if is_video(root) else [_file_clip(name_of(root), root)]
    else:
        skipped = {folder.resolve() for folder in without if folder is not None}
        clips = _clips_under(root, "", MAX_DEPTH, skipped, unread)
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
        return Clip(name, path, (), is_folder=False, fault=str(error))
    return replace(own[0], name=name)


def find_clips(root: Path, without: Sequence[Path | None] = (), faults: list[Problem] | None = None) -> list[Clip]:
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
    for clip in clips:
        if clip.fault and faults is None:
            raise DataError(clip.fault)
        if clip.fault and faults is not None:
            faults.append(Problem(clip.name, clip.fault))
    return [clip for clip in clips if not clip.fault]


def held_out_names(held_out: Any, clips: Sequence[Clip], root: object) -> set[str]:
    """The clips that a list of names, one name, a file of them or a preset such as "REDS4" means."""
    known = {casefold(clip.name): clip.name for clip in clips}
    known = {**{str(int(key)): name for key, name in known.items() if key.isdecimal()}, **known}  # 011 typed as 11
    if isinstance(held_out, list | tuple):
        listed = list(held_out)
    elif str(held_out).upper() in CLIP_PRESETS or casefold(str(held_out)) in known:
        listed = list(CLIP_PRESETS.get(str(held_out).upper(), [held_out]))
    elif re.fullmatch(r"\[.*\]|.*,.*", str(held_out)) and not Path(held_out).exists():  # [001,002] stays text
        listed = [name.strip(" '\"") for name in str(held_out).strip("[]").split(",")]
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
    matched = partners_or_faults(clips, found, folder)
    for clip in matched:
        if clip.fault:
            raise DataError(clip.fault)
    return matched
