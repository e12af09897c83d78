"""Decodes segmentation masks and maps their pixels to class indices, without converting colors or blending values."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from schemas.errors import BadImage, RejectionCode, format_list
from schemas.images import limits
from schemas.images.changes import MASK_BINARIZED
from schemas.images.codecs.base import UnsupportedSamplesError, translate_decoder_errors
from schemas.images.codecs.pillow import open_pillow_image
from schemas.images.codecs.pillow_settings import call_with_fallback, load_strictly
from schemas.images.codecs.png import PngFile
from schemas.images.codecs.signatures import detect_image_format, open_image_file
from schemas.images.geometry import UPRIGHT, Geometry
from schemas.images.resize import apply_orientation, pad_to_output_size

IGNORE_INDEX = 255  # the class index of pixels that training should ignore
WHITE = 255
_JPEG_NOISE_LEVELS = 48  # how far JPEG moves a black or white pixel beside an edge
_UNKNOWN_CLASS = -1
_IDENTITY_LEVELS = range(IGNORE_INDEX)

type Color = tuple[int, int, int]


def count_values(pixels: np.ndarray) -> dict[int, int]:
    """Returns how often each value occurs. Masks consist of long runs, and counting runs is many times faster."""
    values = pixels.ravel()
    run_starts = (values[1:] != values[:-1]).nonzero()[0] + 1
    boundaries = np.concatenate(([0], run_starts, [len(values)]))
    counts = np.bincount(values[boundaries[:-1]], boundaries[1:] - boundaries[:-1])
    return {value: int(counts[value]) for value in counts.nonzero()[0].tolist()}


@dataclass(eq=False)
class MaskImage:
    """A decoded mask, before or after its pixels have been mapped to class indices."""

    pixels: np.ndarray  # HWC uint8: one channel of gray levels or palette indices, or three of colors
    palette: bytes = b""
    is_lossy: bool = False
    png: bytes | None = None  # a gray PNG of exactly these pixels, if the source file provides one
    cached_histogram: dict[int, int] | None = None

    @property
    def has_colors(self) -> bool:
        return self.pixels.shape[2] == 3

    @property
    def histogram(self) -> dict[int, int]:
        """The number of pixels with each value that occurs."""
        if not self.cached_histogram:
            self.cached_histogram = count_values(self.pixels)
        return self.cached_histogram

    def is_black_and_white(self) -> bool:
        """Returns whether any gray lies only along the edges of white shapes, as JPEG and smooth resizing leave it."""
        if self.histogram.keys() <= {0, WHITE}:
            return not self.has_colors
        if self.has_colors or self.palette or max(self.histogram) < WHITE - _JPEG_NOISE_LEVELS:
            return False
        gray_count = sum(count for value, count in self.histogram.items() if self._is_gray(value))
        top_left = self.pixels[:-1, :-1]
        equals_neighbors = (top_left == self.pixels[1:, :-1]) & (top_left == self.pixels[:-1, 1:])
        flat_gray_count = int(np.count_nonzero(self._is_gray(top_left) & equals_neighbors))
        return 4 * gray_count < self.pixels.size and 2 * flat_gray_count <= gray_count

    def _is_gray(self, value: int | np.ndarray) -> bool | np.ndarray:
        tolerance = _JPEG_NOISE_LEVELS if self.is_lossy else 0
        return (value > tolerance) & (value < WHITE - tolerance)


def decode_mask(data: bytes) -> MaskImage:
    """Decodes a mask file, and applies its own EXIF orientation. Raises `BadImage`."""
    return call_with_fallback(_decode_mask_file, data, reserve_memory=False)


def _decode_mask_file(data: bytes) -> MaskImage:
    try:
        image_file = open_image_file(data)
    except UnsupportedSamplesError as error:  # its remedy, an array, applies only to images
        raise BadImage(f"{error.problem}; save masks as 8-bit PNG files", error.code) from None
    limits.check_source_size(image_file.height, image_file.width)
    palette = b""
    gray_png = None
    if isinstance(image_file, PngFile):
        samples, palette, gray_png = image_file.decode_raw_samples()
    elif image_file.is_lossy:
        samples = image_file.decode_8_bit(3)
    else:
        samples, palette = _decode_samples_and_palette(data)
    pixels = _drop_redundant_channels(_narrow_to_uint8(samples), image_file.is_lossy)
    if image_file.orientation != UPRIGHT:
        pixels = apply_orientation(pixels, image_file.orientation)
        gray_png = None
    return MaskImage(pixels, palette, image_file.is_lossy, gray_png)


def _decode_samples_and_palette(data: bytes) -> tuple[np.ndarray, bytes]:
    format_name = detect_image_format(data) or ""
    with translate_decoder_errors(format_name):
        image = open_pillow_image(data, format_name)
        load_strictly(image)
        palette = bytes(image.getpalette() or ())
        # GIF can hold gray only through a palette, which each file orders in its own way.
        if image.mode == "1" or (format_name == "GIF" and palette[::3] == palette[1::3] == palette[2::3]):
            image = image.convert("L")
            palette = b""
        elif image.mode == "CMYK":
            image = image.convert("RGB")
        return np.atleast_3d(np.asarray(image)), palette


def _narrow_to_uint8(samples: np.ndarray) -> np.ndarray:
    if samples.dtype == np.uint8:
        return samples
    narrowed = np.nan_to_num(samples).clip(0, WHITE).astype(np.uint8)
    if not np.array_equal(samples, narrowed):
        raise BadImage("has values that are not integers from 0 to 255", RejectionCode.INVALID_VALUES)
    return narrowed


def _drop_redundant_channels(samples: np.ndarray, is_lossy: bool) -> np.ndarray:
    """Drops alpha, unless only alpha holds the mask, and reduces RGB to one channel if all of its pixels are gray."""
    if samples.shape[2] in (2, 4):
        alpha = samples[..., -1:]
        samples = samples[..., :-1]
        if alpha.min() != alpha.max() and (samples == samples[0, 0]).all():  # painted on a transparent layer
            return np.ascontiguousarray(alpha)
    if samples.shape[2] == 3:
        red, green, blue = np.ascontiguousarray(samples.transpose(2, 0, 1))
        chroma = np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)
        if chroma.max() <= (_JPEG_NOISE_LEVELS if is_lossy else 0):
            return green[..., None]
    return np.ascontiguousarray(samples)


@dataclass(frozen=True)
class MaskEncoding:
    """The pixel value or color of each class in a dataset's masks. The level 255 means "ignore" unless a class has it.

    Stored hashes include `ascii(levels)` and `ascii(colors)`, so a range, a tuple and a list are not interchangeable.
    """

    levels: Sequence[int] = _IDENTITY_LEVELS  # the gray level or palette index of each class
    colors: tuple[Color, ...] = ()  # the color of each class; if given, it is used instead of `levels`
    has_soft_edges: bool = False  # the masks are black and white, with gray where the two meet

    def to_class_indices(self, mask_image: MaskImage, changes: list[str]) -> MaskImage:
        """Returns a mask whose pixels are class indices, and appends to `changes` what it did. Raises `BadImage`."""
        if mask_image.is_lossy or self.has_soft_edges:
            mask_image = self._binarize_mask(mask_image, changes)
        if mask_image.has_colors:
            return MaskImage(self._map_colors(mask_image.pixels))
        class_indices = {value: self._get_class_index(value, mask_image.palette) for value in mask_image.histogram}
        unknown_values = [value for value, class_index in class_indices.items() if class_index == _UNKNOWN_CLASS]
        if unknown_values and self.colors:
            raise _create_unknown_color_error(_get_color(unknown_values[0], mask_image.palette))
        if unknown_values:
            raise BadImage(
                f"has values that belong to no class: {format_list(unknown_values)}. "
                "In --classes, start each line with its value",
                RejectionCode.UNKNOWN_MASK_VALUE,
            )
        if all(value == class_index for value, class_index in class_indices.items()):
            return mask_image
        if class_indices == {0: 0, WHITE: 1}:  # the common case, and much faster than a lookup table
            histogram = {class_indices[value]: count for value, count in mask_image.histogram.items()}
            return MaskImage(mask_image.pixels & np.uint8(1), cached_histogram=histogram)
        lookup_table = bytes(class_indices.get(value, 0) for value in range(256))
        mapped_bytes = mask_image.pixels.tobytes().translate(lookup_table)
        return MaskImage(np.frombuffer(mapped_bytes, np.uint8).reshape(mask_image.pixels.shape))

    def _binarize_mask(self, mask_image: MaskImage, changes: list[str]) -> MaskImage:
        if not mask_image.is_black_and_white():
            message = "is not black and white"
            if mask_image.is_lossy:
                message += ", and its lossy format blurs other classes"
            raise BadImage(message, RejectionCode.UNKNOWN_MASK_VALUE)
        if self._get_class_index(WHITE, b"") in (IGNORE_INDEX, _UNKNOWN_CLASS):
            raise BadImage("is black and white, unlike the dataset's other masks", RejectionCode.UNKNOWN_MASK_VALUE)
        if mask_image.histogram.keys() <= {0, WHITE}:
            return mask_image
        changes.append(MASK_BINARIZED)
        return MaskImage((mask_image.pixels > WHITE // 2).view(np.uint8) * np.uint8(WHITE))

    def _get_class_index(self, value: int, palette: bytes) -> int:
        """Returns the class index of a gray level or palette index, or else `IGNORE_INDEX` or `_UNKNOWN_CLASS`."""
        if self.colors:
            color = _get_color(value, palette)
            if color in self.colors:
                return self.colors.index(color)
            return IGNORE_INDEX if palette and value == IGNORE_INDEX else _UNKNOWN_CLASS
        if value in self.levels:
            return self.levels.index(value)
        return IGNORE_INDEX if value == IGNORE_INDEX else _UNKNOWN_CLASS

    def _map_colors(self, pixels: np.ndarray) -> np.ndarray:
        """Maps RGB pixels to class indices, one run of equal pixels at a time."""
        if not self.colors:
            message = "has colors, and no color table in --classes gives their classes"
            raise BadImage(message, RejectionCode.UNKNOWN_MASK_VALUE)
        samples = pixels.reshape(-1)
        # A start is repeated for each channel that changes, which only adds empty runs.
        run_starts = np.flatnonzero(samples[3:] != samples[:-3]) // 3 + 1
        boundaries = np.concatenate(([0], run_starts, [len(samples) // 3]))
        packed_run_colors = samples.reshape(-1, 3)[boundaries[:-1]] @ np.array([1 << 16, 1 << 8, 1])
        packed_colors, run_color_indices = np.unique(packed_run_colors, return_inverse=True)
        class_indices = []
        for packed_color in packed_colors.tolist():
            color = packed_color >> 16, packed_color >> 8 & 255, packed_color & 255
            if color not in self.colors:
                raise _create_unknown_color_error(color)
            class_indices.append(self.colors.index(color))
        run_classes = np.array(class_indices, np.uint8)[run_color_indices]
        return np.repeat(run_classes, np.diff(boundaries)).reshape(*pixels.shape[:2], 1)


def _get_color(value: int, palette: bytes) -> Color:
    if not palette:
        return value, value, value
    red, green, blue = palette[3 * value : 3 * value + 3].ljust(3, b"\0")
    return red, green, blue


def _create_unknown_color_error(color: Color) -> BadImage:
    message = f"has the color {format_list(color)}, which is not in the color table"
    return BadImage(message, RejectionCode.UNKNOWN_MASK_VALUE)


def resize_mask(pixels: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Crops, resizes and pads an upright mask. It uses the nearest neighbour, and pads with `IGNORE_INDEX`."""

    def compute_source_indices(axis: int) -> np.ndarray:
        window = geometry.window[axis]
        scaled_length = geometry.scaled[axis]
        crop_offset = (geometry.source_size[axis] - window) / 2
        return (crop_offset + (np.arange(scaled_length) + 0.5) * (window / scaled_length)).astype(np.intp)

    resized = pixels[..., 0].take(compute_source_indices(0), 0).take(compute_source_indices(1), 1)
    return pad_to_output_size(resized[..., None], geometry, IGNORE_INDEX)
