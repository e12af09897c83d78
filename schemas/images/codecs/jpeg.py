"""Decodes JPEG files, rejecting any whose pixels a decoder would have to invent, and encodes them."""

import math
import re
from collections.abc import Sequence

import numpy as np
import simplejpeg
import xxhash
from PIL import Image

from schemas.errors import BadImage, RejectionCode
from schemas.images import changes, thumbnail
from schemas.images.codecs.base import NOISE_BYTES, DecoderError, ImageFile, translate_decoder_errors
from schemas.images.codecs.jpeg_segments import END_OF_IMAGE, TRUNCATED_MESSAGE, JpegSegments
from schemas.images.codecs.pillow import convert_channels, convert_to_array, open_pillow_image
from schemas.images.codecs.pillow_settings import check_pixel_limit, load_strictly

# The parameters of `choose_shrink_factor`. `load` applies the same rule in TensorFlow, so both give the same image.
SHRINK_FACTORS = (1, 2, 4, 8)
SHRINK_MARGIN = 4  # the minimum ratio of decoded size to target size, on each axis
MIN_CAMERA_PIXELS = 2_000_000  # from this size on, the two smaller margins apply
CAMERA_SHRINK_MARGIN = 2  # on each axis
CAMERA_MEAN_SHRINK_MARGIN = 2.7  # on the geometric mean of both axes
MIN_SHRUNK_SIDE = 128  # in a shrunk decode; with fewer, its partly filled last row and column are visible

_COLOR_SPACE_BY_COMPONENT_COUNT = {1: changes.GRAY, 3: changes.RGB, 4: changes.CMYK}
_EXTRANEOUS_BYTES_PATTERN = re.compile(r"(\d+) extraneous bytes before marker")
_MAX_EXTRANEOUS_BYTES = 256  # more than this, unless it is padding, is image data that damage has desynchronized
_MAX_PADDING_VALUES = 4  # padding repeats at most this many different bytes
_AMBIGUOUS_EDGE_BYTES = 4  # at the edge of padding, real data that may happen to look like it


def choose_shrink_factor(window: Sequence[float], scaled_size: Sequence[int]) -> int:
    """Returns the factor by which to shrink a JPEG while decoding, if `window` is then resized to `scaled_size`.

    A shrunk decode matches a full decode only with a margin above the target size. Twice the target is not enough:
    detailed photos fall to 38 dB. Photos that were already reduced for the web are sharper from pixel to pixel than a
    camera's, and need a larger margin.
    """
    ratios = window[0] / scaled_size[0], window[1] / scaled_size[1]
    if window[0] * window[1] >= MIN_CAMERA_PIXELS:
        max_factor = min(
            min(ratios) / CAMERA_SHRINK_MARGIN, math.sqrt(ratios[0] * ratios[1]) / CAMERA_MEAN_SHRINK_MARGIN
        )
    else:
        max_factor = min(ratios) / SHRINK_MARGIN
    return _round_down_to_factor(min(max_factor, min(window) / MIN_SHRUNK_SIDE))


def _round_down_to_factor(max_factor: float) -> int:
    for factor in reversed(SHRINK_FACTORS):
        if factor <= max_factor:
            return factor
    return 1


class JpegFile(ImageFile):
    def __init__(self, data: bytes) -> None:
        self.changes = []
        self._segments = segments = JpegSegments(data)
        self.height = segments.height
        self.width = segments.width
        self.orientation = segments.orientation
        # Only the DCT can be scaled. Asked to scale a lossless file, libjpeg-turbo before 3.1.4 overruns its buffer.
        self.is_lossy = self.can_shrink = not segments.is_lossless
        if segments.has_missing_component():
            raise BadImage(TRUNCATED_MESSAGE, RejectionCode.TRUNCATED_FILE)

    def get_passthrough_data(self, channels: int, depth: int, with_thumbnail: bool) -> bytes | None:
        segments = self._segments
        has_common_coding = segments.has_huffman_tables and not (segments.is_lossless or segments.is_arithmetic)
        if not (has_common_coding and segments.is_gray_or_ycbcr) or (channels, depth) != (segments.component_count, 8):
            return None
        self._preview_factor = 8
        if with_thumbnail:
            self._preview_factor = _round_down_to_factor(min(self.height, self.width) // thumbnail.MIN_SOURCE_SIDE)
        try:
            data = segments.strip_metadata()
            # Even at an eighth of the size and in gray, every coefficient is read, so all damage is detected.
            self._preview = self._decode_with_simplejpeg(data, 1, self._preview_factor, strict=True)
            return None if any(segments.find_zero_runs()) else data
        except BadImage, ValueError:
            return None  # `decode_8_bit` repairs the file or gives the reason

    def compute_thumbnail(self, channels: int) -> bytes:
        extent = self.height / self._preview_factor, self.width / self._preview_factor
        return thumbnail.compute_thumbnail(self._preview, extent)

    def decode_8_bit(self, channels: int, shrink_factor: int = 1) -> np.ndarray:
        segments = self._segments
        self.record_color_conversion(_COLOR_SPACE_BY_COMPONENT_COUNT[segments.component_count], channels)
        try:
            if not segments.is_lossless and not any(segments.find_zero_runs()):
                return self._decode_with_simplejpeg(segments.data, channels, shrink_factor, strict=True)
        except BadImage, ValueError:
            pass
        return self._decode_irregular_file(channels, shrink_factor)

    def _decode_irregular_file(self, channels: int, shrink_factor: int) -> np.ndarray:
        """Decodes a file that strict decoding refuses or cannot check, provided that none of its pixels is missing."""
        segments = self._segments
        has_end_marker = True
        try:
            data = segments.strip_metadata()
        except BadImage:
            # Only with a single Huffman scan does decoding show whether more than the end marker is missing.
            if not segments.is_single_scan or segments.is_arithmetic:
                raise
            data = JpegSegments(segments.data + END_OF_IMAGE).strip_metadata()
            has_end_marker = False
        uses_simplejpeg = not segments.is_lossless and _has_common_subsampling(data)

        def decode_leniently(file_data: bytes, channels: int, shrink_factor: int) -> np.ndarray:
            with translate_decoder_errors("JPEG"):
                if uses_simplejpeg:
                    return self._decode_with_simplejpeg(file_data, channels, shrink_factor, strict=False)
                return self._decode_with_pillow(file_data, channels, shrink_factor)

        def hash_pixels(file_data: bytes) -> bytes:
            return xxhash.xxh3_64_digest(decode_leniently(file_data, 3, 1).data)

        try:
            extraneous_count = _count_extraneous_bytes(data) if uses_simplejpeg else 0
        except ValueError as error:
            if has_end_marker:
                raise DecoderError(f"is a damaged JPEG ({error})", RejectionCode.DAMAGED_FILE) from None
            raise DecoderError(TRUNCATED_MESSAGE, RejectionCode.TRUNCATED_FILE) from None
        if extraneous_count and (not has_end_marker or segments.has_incomplete_coefficients()):
            raise _create_missing_data_error(has_end_marker)
        # A lenient decoder fills in what is missing. If it has done so, other bytes in the gap give other pixels.
        altered_data = _replace_filler_with_noise(JpegSegments(data), extraneous_count)
        if altered_data != data and hash_pixels(data) != hash_pixels(altered_data):
            raise _create_missing_data_error(has_end_marker)
        if uses_simplejpeg or not has_end_marker:
            self.record_change(changes.JPEG_REPAIRED)
        return decode_leniently(data, channels, shrink_factor)

    def _decode_with_simplejpeg(self, data: bytes, channels: int, shrink_factor: int, strict: bool) -> np.ndarray:
        color_space = "GRAY" if channels == 1 else "RGB"
        if self._segments.component_count == 4:
            color_space = "CMYK"
        min_height = min_width = 0
        if shrink_factor > 1:
            min_height = math.ceil(self.height / shrink_factor)
            min_width = math.ceil(self.width / shrink_factor)
        pixels = simplejpeg.decode_jpeg(data, color_space, min_height=min_height, min_width=min_width, strict=strict)
        if color_space != "CMYK":
            return pixels
        inverted_image = Image.frombuffer("CMYK", pixels.shape[1::-1], pixels, "raw", "CMYK", 0, 1)
        return convert_to_array(inverted_image, lambda band: convert_channels(band.point(_invert_level), channels))

    def _decode_with_pillow(self, data: bytes, channels: int, shrink_factor: int) -> np.ndarray:
        check_pixel_limit(self.height, self.width)
        image = open_pillow_image(data, "JPEG")
        if shrink_factor > 1:
            image.draft(None, (self.width // shrink_factor, self.height // shrink_factor))
        load_strictly(image)
        return convert_to_array(image, lambda band: convert_channels(band, channels))


def _invert_level(level: int) -> int:
    return 255 - level


def _create_missing_data_error(has_end_marker: bool) -> BadImage:
    if has_end_marker:
        return BadImage("is a damaged JPEG (part of its data is missing or overwritten)", RejectionCode.MISSING_PIXELS)
    return BadImage(TRUNCATED_MESSAGE, RejectionCode.TRUNCATED_FILE)


def _has_common_subsampling(data: bytes) -> bool:
    """Returns whether simplejpeg accepts the chroma subsampling. It knows only the named ones, such as 4:2:0."""
    try:
        simplejpeg.decode_jpeg_header(data, strict=False)
    except ValueError, KeyError:
        return False
    return True


def _count_extraneous_bytes(data: bytes) -> int:
    """Returns how many unused bytes libjpeg reports, if they are few or are padding. Raises any other of its errors."""
    color_space = "CMYK" if JpegSegments(data).component_count == 4 else "GRAY"
    try:
        simplejpeg.decode_jpeg(data, color_space, min_height=1, min_width=1, min_factor=8)
    except ValueError as error:
        match = _EXTRANEOUS_BYTES_PATTERN.search(str(error))  # simplejpeg exposes only the text of libjpeg's warning
        count = int(match[1]) if match else 0
        if not count or (count > _MAX_EXTRANEOUS_BYTES and not _get_padding_values(data, count)):
            raise
        return count
    return 0


def _get_padding_values(data: bytes, count: int) -> bytes:
    """Returns the distinct values of the last `count` bytes before the end marker, or b"" if they are not padding."""
    values = set(data[-len(END_OF_IMAGE) - count : -len(END_OF_IMAGE)])
    return bytes(values) if len(values) <= _MAX_PADDING_VALUES else b""


def _replace_filler_with_noise(segments: JpegSegments, extraneous_count: int) -> bytes:
    """Returns the file with noise in its zero runs, in place of its final padding, and after its last scan."""
    data = bytearray(segments.data[: -len(END_OF_IMAGE)])
    for run in segments.find_zero_runs():
        start = run.start + _AMBIGUOUS_EDGE_BYTES
        data[start : start + len(NOISE_BYTES)] = NOISE_BYTES
    if segments.is_arithmetic and not extraneous_count:
        return bytes(data) + END_OF_IMAGE  # an arithmetic decoder is meant to read zeros beyond the end
    padding_size = len(data) - len(data.rstrip(_get_padding_values(segments.data, extraneous_count)))
    end = len(data) - max(0, padding_size - _AMBIGUOUS_EDGE_BYTES)
    return bytes(data[:end]) + NOISE_BYTES + END_OF_IMAGE


def encode_jpeg(pixels: np.ndarray, quality: int) -> bytes:
    """Encodes uint8 HWC pixels with 1 or 3 channels, without chroma subsampling."""
    color_space, subsampling = ("GRAY", "Gray") if pixels.shape[2] == 1 else ("RGB", "444")
    return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality, color_space, subsampling)


def decode_stored_jpeg(data: bytes, channels: int) -> np.ndarray:
    """Returns the HWC pixels of a JPEG from a record, which needs no validation."""
    return simplejpeg.decode_jpeg(data, "GRAY" if channels == 1 else "RGB")
