"""Decoding with Pillow, and conversion of its modes to gray or RGB."""

import importlib
import io
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from schemas.errors import RejectionCode
from schemas.images import changes, limits
from schemas.images.codecs.base import (
    MAX_UINT16,
    DecoderError,
    ImageFile,
    UnsupportedSamplesError,
    translate_decoder_errors,
)
from schemas.images.codecs.pillow_settings import PillowSettingError, load_strictly


class _Plugin(NamedTuple):
    module_name: str
    class_name: str
    setting: str = ""  # a global of the module that changes the decoded pixels
    default_value: object = None


_PLUGINS = {
    "AVIF": _Plugin("PIL.AvifImagePlugin", "AvifImageFile", "DECODE_CODEC_CHOICE", "auto"),
    "BMP": _Plugin("PIL.BmpImagePlugin", "BmpImageFile", "USE_RAW_ALPHA", False),
    "GIF": _Plugin("PIL.GifImagePlugin", "GifImageFile", "LOADING_STRATEGY", 0),
    "JPEG": _Plugin("PIL.JpegImagePlugin", "JpegImageFile"),
    "JPEG2000": _Plugin("PIL.Jpeg2KImagePlugin", "Jpeg2KImageFile"),
    "PNG": _Plugin("PIL.PngImagePlugin", "PngImageFile"),
    "PPM": _Plugin("PIL.PpmImagePlugin", "PpmImageFile"),
    "PSD": _Plugin("PIL.PsdImagePlugin", "PsdImageFile"),
    "TIFF": _Plugin("PIL.TiffImagePlugin", "TiffImageFile", "READ_LIBTIFF", False),
    "WEBP": _Plugin("PIL.WebPImagePlugin", "WebPImageFile"),
}
_COLOR_SPACE_BY_MODE_INITIAL = {
    "1": changes.GRAY,
    "L": changes.GRAY,
    "I": changes.GRAY,
    "P": changes.PALETTE,
    "C": changes.CMYK,
}


def open_pillow_image(data: bytes, format_name: str) -> Any:
    """Parses the header with Pillow's plugin for `format_name`, which is imported on first use.

    `Image.open` is avoided, because it applies `MAX_IMAGE_PIXELS` and uses whatever plugin has been registered.
    """
    plugin = _PLUGINS[format_name]
    module = importlib.import_module(plugin.module_name)
    if plugin.setting and getattr(module, plugin.setting) != plugin.default_value:
        raise PillowSettingError(f"{plugin.module_name}.{plugin.setting}")
    try:
        return getattr(module, plugin.class_name)(io.BytesIO(data))
    except SyntaxError:  # a plugin's way to refuse a header
        raise create_header_error(format_name) from None


def create_header_error(format_name: str) -> DecoderError:
    message = f"is a damaged {format_name}, or a variant of {format_name} that cannot be read"
    return DecoderError(message, RejectionCode.DAMAGED_FILE)


def copy_rows(image: Image.Image, rows: slice) -> Image.Image:
    """Returns a copy of `rows`, whatever the value of `MAX_IMAGE_PIXELS`."""
    row_count = rows.stop - rows.start
    box = 0, rows.start, image.width, rows.stop
    pixel_limit = Image.MAX_IMAGE_PIXELS
    if pixel_limit is None or image.width * row_count <= pixel_limit:
        return image.crop(box)
    return image.transform((image.width, row_count), Image.Transform.EXTENT, box)  # slower, but has no limit


def convert_to_array(image: Image.Image, convert_band: Callable[[Image.Image], Any]) -> np.ndarray:
    """Returns `convert_band(image)` as HWC pixels. A large image is converted in bands, to avoid full-size copies."""
    first_rows, *remaining_rows = limits.split_into_bands(image.height, image.width)
    if not remaining_rows:
        return np.atleast_3d(np.asarray(convert_band(image)))

    def convert_rows(rows: slice) -> np.ndarray:
        return np.atleast_3d(np.asarray(convert_band(copy_rows(image, rows))))

    first_band = convert_rows(first_rows)
    pixels = np.empty((image.height, *first_band.shape[1:]), first_band.dtype)
    pixels[first_rows] = first_band
    for rows in remaining_rows:
        pixels[rows] = convert_rows(rows)
    return pixels


def convert_channels(image: Image.Image, channels: int) -> Image.Image:
    """Returns `image` in mode L for 1 channel, or in mode RGB for 3."""
    if image.mode in ("LAB", "CMYK"):
        image = image.convert("RGB")
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _get_color_space(mode: str) -> str:
    return changes.LAB if mode == "LAB" else _COLOR_SPACE_BY_MODE_INITIAL.get(mode[0], changes.RGB)


class PillowFile(ImageFile):
    """A file that Pillow decodes. Formats that need special handling override the private methods."""

    _image: Any
    _black_level = 0  # of samples with more than 8 bits
    _white_level = MAX_UINT16
    _trailer_size = 0  # see `load_strictly`

    def __init__(self, data: bytes, format_name: str) -> None:
        self.changes = []
        self._data = data
        self._format_name = format_name
        with translate_decoder_errors(format_name):
            self._image = self._open_image()
            self.width, self.height = self._image.size
            self.is_high_depth = self._image.mode[0] == "I"
            self._read_header()

    def _open_image(self) -> Any:
        return open_pillow_image(self._data, self._format_name)

    def _read_header(self) -> None:
        # The frames of a PSD are its layers.
        if self._format_name != "PSD" and getattr(self._image, "is_animated", False):
            self.record_change(changes.FIRST_FRAME_TAKEN)

    def _load_image(self) -> Image.Image:
        """Decodes the image and drops the reference to it, so that its memory is freed when the caller is done."""
        image = self._image
        self._image = None
        load_strictly(image, self._trailer_size)
        return image

    def decode_8_bit(self, channels: int, shrink_factor: int = 1) -> np.ndarray:
        with translate_decoder_errors(self._format_name):
            image = self._load_image()
            if image.mode == "F":
                raise UnsupportedSamplesError(f"is a floating-point {self._format_name} with no fixed range")
            if self.is_high_depth:
                self.record_change(changes.SCALED_TO_8_BITS)
            self.record_color_conversion(_get_color_space(image.mode), channels)
            flatten_band = self._create_8_bit_converter(image) if image.mode[0] == "I" else self._composite_over_white
            return convert_to_array(image, lambda band: convert_channels(flatten_band(band), channels))

    def decode_16_bit(self, channels: int) -> np.ndarray:
        with translate_decoder_errors(self._format_name):
            samples = self._read_16_bit_samples()
        if (self._black_level, self._white_level) != (0, MAX_UINT16):
            lookup_table = self._build_lookup_table(np.uint16)
            for rows in limits.split_into_bands(*samples.shape[:2]):
                samples[rows] = lookup_table[samples[rows]]
        return self._convert_16_bit_samples(samples, channels)

    def _read_16_bit_samples(self) -> np.ndarray:
        return convert_to_array(self._load_image(), lambda band: np.array(band).astype(np.uint16, copy=False))

    def _build_lookup_table(self, dtype: type[np.unsignedinteger]) -> np.ndarray:
        """Returns a table that maps the file's black level to 0 and its white level to the maximum of `dtype`."""
        fractions = (np.arange(MAX_UINT16 + 1) - self._black_level) / (self._white_level - self._black_level)
        return np.rint(np.clip(fractions, 0, 1) * np.iinfo(dtype).max).astype(dtype)

    def _create_8_bit_converter(self, image: Image.Image) -> Callable[[Image.Image], Image.Image]:
        """Returns a function that converts a band of the high-depth gray `image` to 8 bits over white."""
        lookup_table = self._build_lookup_table(np.uint8)
        if "transparency" in image.info:
            lookup_table[image.info["transparency"]] = 255
            self.record_change(changes.ALPHA_COMPOSITED)
        return lambda band: Image.fromarray(lookup_table[np.asarray(band)])

    def _composite_over_white(self, image: Image.Image) -> Image.Image:
        if not image.has_transparency_data:
            return image
        if image.mode != "RGBA":
            image = image.convert("RGBA")
        if image.getchannel("A").getextrema() == (255, 255):
            return image
        self.record_change(changes.ALPHA_COMPOSITED)
        background = Image.new("RGB", image.size, "white")
        background.paste(image, mask=image)
        return background
