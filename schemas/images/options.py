"""The options that say how images are stored, and the geometry that they imply for each image."""

import functools
import re
from dataclasses import dataclass
from typing import Any

from schemas.errors import UsageError, check_choice, check_integer
from schemas.images.geometry import UPRIGHT, Geometry, Size

FITS = ("stretch", "crop", "pad", "shorter")
COLORS = ("rgb", "gray")
ENCODINGS = ("auto", "jpeg", "png", "raw")
DEPTHS = (8, 16)
MAX_SIZE = 13_000  # the side of the largest square RGB image that TensorFlow decodes


def parse_size(value: Any) -> Size | None:
    """Parses 192, "192", "120x160" or (120, 160) as a height and width. Returns None for None and "keep"."""
    text = "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value).strip().lower()
    if value is None or text == "keep":
        return None
    match = re.fullmatch(r"(\d{1,9})(?:\s*[x×,]\s*(\d{1,9}))?", text)
    if not match:
        raise UsageError(f"size must be N, HxW or keep, got {value!r}.", "invalid_size")
    size = int(match[1]), int(match[2] or match[1])
    for side in size:
        check_integer("size", side, 1, MAX_SIZE)
    return size


@dataclass(frozen=True)
class ImageOptions:
    size: Size | None = None  # None keeps each image's size
    fit: str = "stretch"
    color: str | None = None  # with None, files become RGB and arrays keep their channels
    encoding: str = "auto"
    quality: int = 95
    depth: int = 8  # the bit depth that image files are stored in; arrays keep their dtype
    is_depth_explicit: bool = False  # if so, 16-bit files are scaled to 8 bits even where that leaves them nearly black

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", parse_size(self.size))
        check_choice("fit", self.fit, FITS)
        check_choice("color", self.color or "rgb", COLORS)
        check_choice("encoding", self.encoding, ENCODINGS)
        check_integer("quality", self.quality, 1, 100)
        check_choice("depth", self.depth, DEPTHS)
        for name in ("quality", "depth"):  # a NumPy integer cannot be written as JSON
            object.__setattr__(self, name, int(getattr(self, name)))
        if self.depth == 16 and self.encoding == "jpeg":
            message = "JPEG holds 8 bits, not 16. Pass --depth 8, or omit --encoding jpeg."
            raise UsageError(message, "conflicting_options")
        if self.fit == "shorter" and self.size and self.size[0] != self.size[1]:
            message = f"fit shorter takes one number as its size, not HxW, got {self.size[0]}x{self.size[1]}."
            raise UsageError(message, "conflicting_options")

    def compute_geometry(self, height: int, width: int, orientation: int = UPRIGHT) -> Geometry:
        """Returns the geometry for an image that has this height and width once it is upright."""
        return _compute_geometry((height, width), self.size, self.fit, orientation)


@functools.lru_cache(1024)
def _compute_geometry(source_size: Size, target_size: Size | None, fit: str, orientation: int) -> Geometry:
    if target_size is None or target_size == source_size:
        return Geometry.create_identity(source_size, orientation)
    if fit == "stretch":
        return Geometry(source_size, source_size, target_size, target_size, orientation)
    height, width = source_size
    ratios = target_size[0] / height, target_size[1] / width
    scale = min(ratios) if fit == "pad" else max(ratios)
    if fit == "crop":
        window = min(height, target_size[0] / scale), min(width, target_size[1] / scale)
        return Geometry(source_size, window, target_size, target_size, orientation)
    if fit == "shorter" and scale >= 1:
        return Geometry.create_identity(source_size, orientation)
    scaled_size = max(1, round(height * scale)), max(1, round(width * scale))
    output_size = target_size if fit == "pad" else scaled_size
    return Geometry(source_size, source_size, scaled_size, output_size, orientation)
