"""TIFF files: rejection by their tags, and decoding of the 16-bit samples that Pillow keeps only for plain gray."""

import enum
import io
import math
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image

from schemas.errors import BadImage, RejectionCode
from schemas.images import changes
from schemas.images.codecs.base import UnsupportedSamplesError, translate_decoder_errors
from schemas.images.codecs.pillow import PillowFile
from schemas.images.codecs.pillow_settings import check_pixel_limit
from schemas.images.geometry import ORIENTATION_TAG, UPRIGHT, orient_size
from schemas.images.resize import apply_orientation


class _Tag(enum.IntEnum):
    SUBFILE_TYPE = 254
    WIDTH = 256
    HEIGHT = 257
    BITS_PER_SAMPLE = 258
    COMPRESSION = 259
    PHOTOMETRIC = 262
    STRIP_OFFSETS = 273
    SAMPLES_PER_PIXEL = 277
    ROWS_PER_STRIP = 278
    PLANAR_CONFIGURATION = 284
    TILE_WIDTH = 322
    TILE_HEIGHT = 323
    TILE_OFFSETS = 324
    EXTRA_SAMPLES = 338
    SAMPLE_FORMAT = 339
    DNG_VERSION = 50706


_SUBFILE_REDUCED_RESOLUTION = 1
_JPEG_COMPRESSIONS = (6, 7)
_PHOTOMETRIC_WHITE_IS_ZERO = 0
_PHOTOMETRIC_BLACK_IS_ZERO = 1
_PHOTOMETRIC_RGB = 2
_SENSOR_PHOTOMETRICS = (32803, 34892)
_COLOR_COUNTS = {_PHOTOMETRIC_RGB: 3, 5: 4, 6: 3, 8: 3}  # RGB, CMYK, YCbCr and Lab; gray and palette have one
_SEPARATE_PLANES = 2
_EXTRA_UNSPECIFIED = 0
_EXTRA_PREMULTIPLIED_ALPHA = 1
_FORMAT_UNSIGNED = 1
_FORMAT_FLOAT = 3


def _read_first_tags(data: bytes) -> Any:
    """Reads the first image's tags without opening it, because Pillow does not say why it cannot open an image."""
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    is_bigtiff = b"+" in data[2:4]
    tags = ImageFileDirectory_v2(data[: 16 if is_bigtiff else 8])
    file = io.BytesIO(data)
    file.seek(tags.next)
    tags.load(file)
    return tags


class TiffFile(PillowFile):
    def _open_image(self) -> Any:
        tags = self._tags = _read_first_tags(self._data)
        self._photometric = tags.get(_Tag.PHOTOMETRIC, _PHOTOMETRIC_WHITE_IS_ZERO)
        self._color_count = _COLOR_COUNTS.get(self._photometric, 1)
        self._sample_count = tags.get(_Tag.SAMPLES_PER_PIXEL, self._color_count)
        self._bit_depth = max(tags.get(_Tag.BITS_PER_SAMPLE, (1,)))
        self._extra_sample = tags.get(_Tag.EXTRA_SAMPLES, (None,))[0]
        self._is_planar = self._sample_count > 1 and tags.get(_Tag.PLANAR_CONFIGURATION) == _SEPARATE_PLANES
        self._check_not_camera_raw()
        self._check_sample_layout()
        self._check_offsets()
        is_gray_or_rgb = self._photometric in (_PHOTOMETRIC_BLACK_IS_ZERO, _PHOTOMETRIC_RGB)
        self._uses_libtiff_for_16_bits = self._bit_depth == 16 and self._sample_count > 1 and is_gray_or_rgb
        # Pillow cannot open 16-bit gray with alpha, and misreads 16-bit planes. Those get an empty placeholder image.
        self._uses_only_libtiff = self._uses_libtiff_for_16_bits and (self._is_planar or self._color_count == 1)
        if self._uses_only_libtiff:
            return Image.new("L", (0, 0))
        check_pixel_limit(tags[_Tag.HEIGHT], tags[_Tag.WIDTH])
        return super()._open_image()

    def _check_not_camera_raw(self) -> None:
        if _Tag.DNG_VERSION in self._tags or self._photometric in _SENSOR_PHOTOMETRICS:
            problem = "is a camera raw file"
        elif self._tags.get(_Tag.SUBFILE_TYPE, 0) & _SUBFILE_REDUCED_RESOLUTION:
            problem = "starts with a small preview, as a camera raw file does"
        else:
            return
        raise BadImage(f"{problem}; export it as JPEG, PNG or TIFF", RejectionCode.UNSUPPORTED_FORMAT)

    def _check_sample_layout(self) -> None:
        allows_extra_sample = self._color_count > 1 or self._extra_sample not in (None, _EXTRA_UNSPECIFIED)
        if self._sample_count > self._color_count + allows_extra_sample:
            raise UnsupportedSamplesError(f"is a TIFF with {self._sample_count} bands, which are neither gray nor RGB")
        sample_formats = set(self._tags.get(_Tag.SAMPLE_FORMAT, [_FORMAT_UNSIGNED]))
        if _FORMAT_FLOAT in sample_formats:
            raise UnsupportedSamplesError("is a floating-point TIFF with no fixed range")
        if self._bit_depth > 16 or sample_formats != {_FORMAT_UNSIGNED}:
            raise UnsupportedSamplesError("is a signed or 32-bit TIFF with no fixed range")

    def _check_offsets(self) -> None:
        """Rejects a file that lacks the offset of a strip or tile, which decoders would leave black."""
        tags = self._tags
        height = tags[_Tag.HEIGHT]
        width = tags[_Tag.WIDTH]
        tile_height = tags.get(_Tag.TILE_HEIGHT) or tags.get(_Tag.ROWS_PER_STRIP) or height
        tile_width = tags.get(_Tag.TILE_WIDTH, width)
        plane_count = self._sample_count if self._is_planar else 1
        expected_count = math.ceil(height / tile_height) * math.ceil(width / tile_width) * plane_count
        offsets = tags.get(_Tag.TILE_OFFSETS) or tags.get(_Tag.STRIP_OFFSETS)
        if offsets and sum(map(bool, offsets)) < expected_count:
            raise BadImage("is a damaged TIFF (some of its strips or tiles are missing)", RejectionCode.MISSING_PIXELS)

    def _read_header(self) -> None:
        super()._read_header()
        tags = self._tags
        self.is_lossy = tags.get(_Tag.COMPRESSION) in _JPEG_COMPRESSIONS
        self.is_high_depth |= self._uses_libtiff_for_16_bits
        if self._bit_depth > 8:
            self._white_level = 2**self._bit_depth - 1
            if self._photometric == _PHOTOMETRIC_WHITE_IS_ZERO:
                self._black_level, self._white_level = self._white_level, self._black_level
        if self._extra_sample == _EXTRA_UNSPECIFIED:
            self.record_change(changes.EXTRA_BAND_DROPPED)
        # Pillow orients a TIFF while loading it. So `orientation` stays upright, and the size is the upright one.
        tag_value = tags.get(ORIENTATION_TAG)
        self._tag_orientation = tag_value if tag_value in range(1, 9) else UPRIGHT
        if self._tag_orientation != UPRIGHT:
            self.record_change(changes.ORIENTATION_APPLIED)
        if self._uses_only_libtiff:
            self.height, self.width = orient_size((tags[_Tag.HEIGHT], tags[_Tag.WIDTH]), self._tag_orientation)

    def decode_8_bit(self, channels: int, shrink_factor: int = 1) -> np.ndarray:
        if self._bit_depth > 8:
            self.record_change(changes.SCALED_TO_8_BITS)
        if self._uses_only_libtiff:
            pixels = self.decode_16_bit(channels)
            return np.right_shift(pixels, 8, out=pixels).astype(np.uint8)
        return super().decode_8_bit(channels)

    def decode_16_bit(self, channels: int) -> np.ndarray:
        if not self._uses_libtiff_for_16_bits:
            return super().decode_16_bit(channels)
        with translate_decoder_errors("TIFF"):
            samples = imagecodecs.tiff_decode(self._data)
            if self._is_planar:
                samples = np.moveaxis(samples, 0, -1)
            samples = samples.reshape(self._tags[_Tag.HEIGHT], self._tags[_Tag.WIDTH], self._sample_count)
        if self._extra_sample == _EXTRA_UNSPECIFIED:
            samples = samples[..., : self._color_count]
        pixels = self._convert_16_bit_samples(samples, channels, self._extra_sample == _EXTRA_PREMULTIPLIED_ALPHA)
        return apply_orientation(np.ascontiguousarray(pixels), self._tag_orientation)
