"""Images that each show one of many identities: the common base, and joining sources."""

from __future__ import annotations

import copy
import functools
import hashlib
import logging
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from monai.transforms import Randomizable

from monai_ext.cases.table import Case
from monai_ext.errors import DataError
from monai_ext.io.depth import LOWEST_WHITE, sampled_white
from monai_ext.io.pixels import to_rgb8
from monai_ext.io.raster import Source, read_cut_jpeg, read_raster
from monai_ext.utils import settings
from monai_ext.utils.indexing import Offsets

Images = TypeVar("Images", bound="NormalizedImages")

logger = logging.getLogger(__name__)


def to_signed(image: torch.Tensor) -> torch.Tensor:
    """Scale `image`, of any shape and on any device, from 0..255 to float32 in -1..1."""
    if not image.is_cpu or image.dtype != torch.uint8:
        return (image.float() - 127.5) / 127.5
    values = image.numpy().astype(np.float32)  # NumPy takes a third of torch's time at this size
    values -= 127.5
    values /= 127.5
    return torch.from_numpy(values)


def from_signed(image: torch.Tensor) -> torch.Tensor:
    """Scale `image`, of any shape, from -1..1 back to uint8, with rounding and clipping."""
    return (image * 127.5 + 127.5).round().clamp(0, 255).to(torch.uint8)


class NormalizedImages(Randomizable):
    """Decodes for a source whose `image` is RGB, (3, rows, columns), in -1..1.

    Its 16-bit images share one value of white, which follows from the bits that they use.

    Args:
        flip: mirror left to right with a chance of one half.
        normalize: false gives uint8 instead, which `to_signed` can scale later; `from_signed` is its inverse.
        channel_order: "bgr" exchanges red and blue: for a model that expects that, or files that were saved so.
        allow_truncated: read a cut-off JPEG as far as it goes, with the rest gray, and log it.
    """

    def __init__(
        self, *, flip: bool = False, normalize: bool = True, channel_order: str = "rgb", allow_truncated: bool = False
    ) -> None:
        self.flip = settings.flag("flip", flip)
        self.normalize = settings.flag("normalize", normalize)
        self.channel_order = settings.choice("channel_order", channel_order, ("rgb", "bgr"))
        self.allow_truncated = settings.flag("allow_truncated", allow_truncated)
        self.R = np.random.RandomState()
        self._logged: set[str] = set()

    def with_white_level(self: Images, white_level: int) -> Images:
        """A copy whose 16-bit images have this white, such as a model's, unless one needs more bits."""
        other = copy.copy(self)
        other._white_level = white_level
        return other

    @functools.cached_property
    def _white_level(self) -> int:
        return LOWEST_WHITE

    def _in_8_bits(self, image: torch.Tensor) -> torch.Tensor:
        return to_rgb8(image, self._white_level) if image.dtype == torch.uint16 else to_rgb8(image)

    def decode(self, source: Source) -> torch.Tensor:
        """The image as uint8 RGB."""
        try:
            return self._in_8_bits(read_raster(source))
        except DataError as error:
            if (image := read_cut_jpeg(source)) is None:
                raise
            if not self.allow_truncated:
                raise DataError(f"{source} is a cut-off JPEG. Replace it, or set allow_truncated.") from error
        if str(source) not in self._logged:
            self._logged.add(str(source))
            logger.warning("%s is cut off, and is read as far as it goes.", source)
        return to_rgb8(image)

    def finish(self, image: torch.Tensor) -> torch.Tensor:
        """Apply the options to an RGB image, which is uint8 or in -1..1."""
        if self.channel_order == "bgr":
            image = image.flip(0)
        if self.flip and self.R.rand() < 0.5:
            image = image.flip(2)
        if image.is_floating_point():
            return image if self.normalize else from_signed(image)
        return to_signed(image) if self.normalize else image


class IdentityImages(NormalizedImages, Sequence[dict[str, Any]]):
    """Items have `image`, its class number as `label`, and `name`. The arguments are those of `NormalizedImages`.

    Attributes:
        labels: the class of every image.
        num_classes: the largest class plus one.
    """

    labels: np.ndarray
    num_classes: int

    def entry(self, index: int) -> tuple[Source, int]:
        """An image, not yet decoded, and its class."""
        raise NotImplementedError

    def name(self, index: int) -> str:
        raise NotImplementedError

    def class_name(self, label: int) -> str:
        return str(label)

    def case(self, index: int) -> Case:
        """The row of the identity that an image shows, in a table of cases. The table gives it its name."""
        return Case("", ())

    def white_level_of(self, numbers: Sequence[int]) -> int:
        """The value of white in the 16-bit images among those with these numbers."""
        return sampled_white(lambda number: read_raster(self.entry(int(number))[0]), numbers)

    @functools.cached_property
    def _white_level(self) -> int:
        return self.white_level_of(range(len(self)))

    def contents(self) -> list[Any]:
        """Buffers that tell this data set from another."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for buffer in self.contents():
            digest.update(buffer)
        return digest.hexdigest()[:12]

    def record(self, index: int) -> dict[str, Any]:
        return {"name": self.name(index)}

    def __getitem__(self, index: Any) -> Any:
        index = range(len(self))[index]
        source, label = self.entry(index)
        return {"image": self.finish(self.decode(source)), "label": label, "name": self.name(index)}


class JoinedIdentities(IdentityImages):
    """Several sources, one after the other. Each one's classes follow those before it.

    Items have `image` (3, rows, columns), its class number as `label`, and `name`.

    Args:
        parts: such as `ClassFolders` and `RecordIOImages`. Their own options do not count.
        options: `flip`, `normalize`, `channel_order` and `allow_truncated`, as in `ClassFolders`.
    """

    def __init__(self, parts: Sequence[IdentityImages], **options: Any) -> None:
        super().__init__(**options)
        self.parts = list(parts)
        self._images = Offsets(map(len, self.parts))
        self._classes = Offsets(part.num_classes for part in self.parts)
        self.num_classes = self._classes.total

    def __len__(self) -> int:
        return self._images.total

    def _prefix(self, part: int) -> str:
        return f"{part}/" if len(self.parts) > 1 else ""

    def entry(self, index: int) -> tuple[Source, int]:
        part, number = self._images.locate(index)
        source, label = self.parts[part].entry(number)
        return source, label + self._classes.starts[part]

    def name(self, index: int) -> str:
        part, number = self._images.locate(index)
        return self._prefix(part) + self.parts[part].name(number)

    def class_name(self, label: int) -> str:
        part, number = self._classes.locate(label)
        return self._prefix(part) + self.parts[part].class_name(number)

    def case(self, index: int) -> Case:
        part, number = self._images.locate(index)
        return self.parts[part].case(number)

    @functools.cached_property
    def labels(self) -> np.ndarray:  # type: ignore[override]
        parts = zip(self.parts, self._classes.starts, strict=True)
        return np.concatenate([part.labels + first for part, first in parts])

    def contents(self) -> list[Any]:
        return [buffer for part in self.parts for buffer in part.contents()]
