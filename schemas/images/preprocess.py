"""Converts an image file or an array row to the `image` of a record (JPEG, PNG or raw pixels), and decodes that."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from schemas.errors import BadImage, RejectionCode, TfshardError
from schemas.example import Shape
from schemas.images import changes, limits
from schemas.images.codecs import jpeg, png
from schemas.images.codecs.base import DecoderError, ImageFile
from schemas.images.codecs.pillow_settings import call_with_fallback
from schemas.images.codecs.signatures import open_image_file
from schemas.images.geometry import UPRIGHT, Geometry, Size, orient_size
from schemas.images.intensity import LUMA
from schemas.images.options import ImageOptions
from schemas.images.resize import apply_orientation, pad_to_output_size, resize_region, to_dtype
from schemas.images.thumbnail import compute_thumbnail

_UINT8 = np.dtype(np.uint8)  # comparing with `np.uint8` would create this again for each array row
_MAX_NEARLY_BLACK_LEVEL = 32  # of 255: the maximum of a file that uses 13 of its 16 bits
_DECODE_ATTEMPTS = 2  # during the first, another thread may have held memory that is free by the second


class EncodedImage(NamedTuple):
    """An image as a record stores it."""

    data: bytes
    shape: Shape
    encoding: str
    geometry: Geometry
    changes: Sequence[str] = ()  # values of the module `changes`
    value_range: tuple[float, float] = (0, 255)
    thumbnail: bytes = b""  # of the stored image, if it was requested


def preprocess_image(
    content: bytes | np.ndarray,
    image_options: ImageOptions,
    intensity_range: tuple[float, float] | None = None,
    with_thumbnail: bool = False,
) -> EncodedImage:
    """Calls `preprocess_file` for the bytes of a file, or `preprocess_array` for an array row."""
    if isinstance(content, bytes):
        return preprocess_file(content, image_options, with_thumbnail)
    return preprocess_array(content, image_options, intensity_range, with_thumbnail)


def preprocess_file(data: bytes, image_options: ImageOptions, with_thumbnail: bool = False) -> EncodedImage:
    """Validates an image file by decoding it, and applies `image_options`.

    Raises `BadImage` for a fault of the file, and `MemoryError` for a lack of memory, however the decoder reports it.
    """
    return call_with_fallback(_preprocess_with_retry, data, image_options, with_thumbnail, reserve_memory=True)


def _preprocess_with_retry(data: bytes, image_options: ImageOptions, with_thumbnail: bool) -> EncodedImage:
    pixel_count = 0
    for _ in range(_DECODE_ATTEMPTS):
        try:
            image_file = open_image_file(data)
            limits.check_source_size(image_file.height, image_file.width)
            pixel_count = image_file.height * image_file.width
            with limits.reserve_memory(pixel_count):
                return _preprocess_opened_file(image_file, image_options, with_thumbnail)
        except DecoderError as error:
            # The error itself is not kept, because its traceback holds the decoder's memory.
            reason = str(error)
            code = error.code
        limits.check_memory_to_decode(pixel_count)
    raise BadImage(reason, code)


def _preprocess_opened_file(image_file: ImageFile, image_options: ImageOptions, with_thumbnail: bool) -> EncodedImage:
    channels = 1 if image_options.color == "gray" else 3
    orientation = image_file.orientation
    height, width = orient_size((image_file.height, image_file.width), orientation)
    geometry = image_options.compute_geometry(height, width, orientation)
    limits.check_stored_size(*geometry.output_size, channels)
    default_encoding = "jpeg" if image_file.is_lossy and image_options.depth == 8 else "png"
    encoding = default_encoding if image_options.encoding == "auto" else image_options.encoding

    passthrough_data = None
    if not geometry.resizes and orientation == UPRIGHT and encoding == default_encoding:
        passthrough_data = image_file.get_passthrough_data(channels, image_options.depth, with_thumbnail)
    if passthrough_data and image_options.depth == 8:  # a 16-bit file is still decoded, for its value range
        thumbnail = image_file.compute_thumbnail(channels) if with_thumbnail else b""
        shape = height, width, channels
        return EncodedImage(passthrough_data, shape, encoding, geometry, image_file.changes, thumbnail=thumbnail)

    pixels = _decode_and_resize(image_file, image_options, geometry, channels)
    # The orientation is applied after resizing, when there are fewer pixels to move.
    pixels = pad_to_output_size(apply_orientation(pixels, orientation), geometry, 0)
    if orientation != UPRIGHT:
        image_file.record_change(changes.ORIENTATION_APPLIED)
    data = passthrough_data or _encode_pixels(pixels, encoding, image_options.quality)
    thumbnail = compute_thumbnail(pixels) if with_thumbnail else b""
    return EncodedImage(data, pixels.shape, encoding, geometry, image_file.changes, _get_value_range(pixels), thumbnail)


def _decode_and_resize(
    image_file: ImageFile, image_options: ImageOptions, geometry: Geometry, channels: int
) -> np.ndarray:
    """Returns cropped and resized HWC pixels, still in the file's orientation."""
    if not geometry.resizes:
        return _decode_at_depth(image_file, image_options, channels, shrink_factor=1)
    window = orient_size(geometry.window, image_file.orientation)
    scaled_size = orient_size(geometry.scaled, image_file.orientation)
    shrink_factor = jpeg.choose_shrink_factor(window, scaled_size) if image_file.can_shrink else 1
    pixels = _decode_at_depth(image_file, image_options, channels, shrink_factor)
    extent = image_file.height / shrink_factor, image_file.width / shrink_factor
    return _resize_center_crop(pixels, extent, [side / shrink_factor for side in window], scaled_size)


def _decode_at_depth(
    image_file: ImageFile, image_options: ImageOptions, channels: int, shrink_factor: int
) -> np.ndarray:
    """Returns HWC pixels in the dataset's bit depth, as uint8 or uint16."""
    if image_options.depth == 16 and image_file.is_high_depth:
        return image_file.decode_16_bit(channels)
    pixels = image_file.decode_8_bit(channels, shrink_factor)
    if image_options.depth == 16:
        image_file.record_change(changes.WIDENED_TO_16_BITS)
        return np.multiply(pixels, 257, dtype=np.uint16)
    if image_file.is_high_depth and not image_options.is_depth_explicit:
        max_level = pixels.max()
        if max_level <= _MAX_NEARLY_BLACK_LEVEL:
            raise BadImage(
                f"is a 16-bit image that would be nearly black in 8 bits (at most {max_level} of 255); "
                "pass --depth 16 to keep its values, or --depth 8 to scale it anyway",
                RejectionCode.TOO_DARK_FOR_8_BITS,
            )
    return pixels


def get_bit_depth(data: bytes) -> int:
    """Returns 16 for a complete image file with more than 8 bits that can all be stored, and 8 for any other data."""
    try:
        return call_with_fallback(_read_bit_depth, data, reserve_memory=False)
    except BadImage:
        return 8


def _read_bit_depth(data: bytes) -> int:
    try:
        return 16 if open_image_file(data).is_high_depth else 8
    except TfshardError, MemoryError:
        return 8


def preprocess_array(
    pixels: np.ndarray,
    image_options: ImageOptions,
    intensity_range: tuple[float, float] | None = None,
    with_thumbnail: bool = False,
) -> EncodedImage:
    """Applies `image_options` to one HWC row of an array. Raises `BadImage`.

    `span` is the array's intensity range (black and white), which padding and 8-bit encodings need. With a depth of 16,
    uint16 pixels keep their bits in a PNG.
    """
    is_uint8 = pixels.dtype == _UINT8
    if not is_uint8 and not np.isfinite(pixels).all():
        raise BadImage("holds NaN or infinite values", RejectionCode.INVALID_VALUES)
    if image_options.color:
        pixels = _convert_color(pixels, image_options.color)
    height, width, _ = pixels.shape
    geometry = image_options.compute_geometry(height, width)
    if image_options.size and geometry.resizes:
        pixels = _resize_center_crop(pixels, geometry.source_size, geometry.window, geometry.scaled)
        pixels = pad_to_output_size(pixels, geometry, intensity_range[0] if intensity_range else 0)
    thumbnail = compute_thumbnail(pixels) if with_thumbnail else b""
    encoding = image_options.encoding
    if encoding not in ("jpeg", "png"):
        return EncodedImage(pixels.tobytes(), pixels.shape, "raw", geometry, (), _get_value_range(pixels), thumbnail)
    if not is_uint8 and intensity_range and not (image_options.depth == 16 and pixels.dtype == np.uint16):
        black, white = intensity_range
        pixels = to_dtype(np.clip((pixels - float(black)) * (255 / (white - black)), 0, 255), _UINT8)
    data = _encode_pixels(pixels, encoding, image_options.quality)
    return EncodedImage(data, pixels.shape, encoding, geometry, (), _get_value_range(pixels), thumbnail)


def _get_value_range(pixels: np.ndarray) -> tuple[float, float]:
    return (0, 255) if pixels.dtype == _UINT8 else (float(pixels.min()), float(pixels.max()))


def _resize_center_crop(pixels: np.ndarray, extent: Sequence[float], window: Sequence[float], size: Size) -> np.ndarray:
    """Resizes the central `window` to `size`. `extent` is the image's exact size, which a shrunk decode rounds up."""
    top = (extent[0] - window[0]) / 2
    left = (extent[1] - window[1]) / 2
    return resize_region(pixels, (left, top, window[1], window[0]), size)


def _convert_color(pixels: np.ndarray, color: str) -> np.ndarray:
    """Converts pixels with 1 or 3 channels, or 8-bit RGBA, to "rgb" or "gray"."""
    if pixels.shape[2] == 4:
        alpha = pixels[..., 3:] / 255
        pixels = to_dtype(pixels[..., :3] * alpha + 255 * (1 - alpha), pixels.dtype)
    if color == "rgb":
        return pixels if pixels.shape[2] == 3 else pixels.repeat(3, axis=2)
    if pixels.shape[2] == 1:
        return pixels
    if pixels.dtype == np.uint8:
        return np.atleast_3d(np.asarray(Image.fromarray(pixels).convert("L")))
    return to_dtype(pixels @ LUMA[:, None], pixels.dtype)


def _encode_pixels(pixels: np.ndarray, encoding: str, quality: int) -> bytes:
    if encoding == "jpeg":
        return jpeg.encode_jpeg(pixels, quality)
    return png.encode_png(pixels) if encoding == "png" else pixels.tobytes()


def decode_stored_image(image: bytes, shape: Shape, dtype: str | None) -> np.ndarray:
    """Returns the HWC pixels of a record's `image`, which may be read-only. A 16-bit PNG gives uint16.

    `dtype` is that of raw pixels, and None for JPEG and PNG.
    """
    if dtype:
        return np.ndarray(shape, dtype, image)
    if image.startswith(png.SIGNATURE):
        return png.decode_stored_png(image)
    return jpeg.decode_stored_jpeg(image, shape[2])
