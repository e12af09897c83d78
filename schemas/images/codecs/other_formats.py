"""BMP, PPM, WebP, AVIF and HEIC: the formats that need only small additions to `PillowFile`."""

import io
import struct
from typing import Any

import imagecodecs
import numpy as np
import xxhash
from PIL import Image

from schemas.errors import RejectionCode, TfshardError
from schemas.images import changes, limits
from schemas.images.codecs.base import NOISE_BYTES, DecoderError, translate_decoder_errors
from schemas.images.codecs.pillow import PillowFile, create_header_error
from schemas.images.codecs.pillow_settings import PillowSettingError, check_pixel_limit
from schemas.images.geometry import EXIF_PREFIX, parse_exif_orientation

_BMP_HEADER = struct.Struct("<10xIIii2xHI20x4I")
_BMP_BITFIELDS = 3  # the compression method that gives each channel by a bit mask
_MIN_ZERO_TAIL_BYTES = 64
_AVIF_MAJOR_BRANDS = (b"avif", b"avis", b"mif1", b"msf1")
_AVIF_MIN_PIXEL_LIMIT = 1 << 26  # leaves room for coded frames that are larger than the declared image


class BmpFile(PillowFile):
    """Pillow reads only the common bit masks, so opaque files with bit masks are unpacked here."""

    def _open_image(self) -> Any:
        return _decode_bitfields_bmp(self._data) or super()._open_image()


def _decode_bitfields_bmp(data: bytes) -> Image.Image | None:
    """Decodes an opaque BMP whose channels are given by bit masks. Returns None for any other BMP."""
    if len(data) < _BMP_HEADER.size:
        return None
    offset, header_size, width, height, bits, compression, *color_masks, alpha_mask = _BMP_HEADER.unpack_from(data)
    has_alpha = header_size >= 56 and alpha_mask
    if header_size < 40 or compression != _BMP_BITFIELDS or bits not in (16, 32) or has_alpha:
        return None
    row_stride = (width * bits + 31) // 32 * 4
    words = np.ndarray((abs(height), width), f"<u{bits // 8}", data, offset, (row_stride, bits // 8))
    if height > 0:  # the rows are stored from the bottom up
        words = words[::-1]
    limits.check_source_size(*words.shape)
    image = Image.new("RGB", (width, len(words)))
    for rows in limits.split_into_bands(*words.shape):
        planes = [np.rint((words[rows] & mask) * np.float32(255 / mask)).astype(np.uint8) for mask in color_masks]
        image.paste(Image.fromarray(np.dstack(planes)), (0, rows.start))
    return image


class PpmFile(PillowFile):
    """PBM, PGM and PPM. Pillow keeps more than 8 bits only for gray, so 16-bit RGB samples are read here."""

    def _read_header(self) -> None:
        if not self._data.startswith(b"P6"):
            return
        tile = self._image.tile[0]
        if tile.codec_name == "ppm" and tile.args[-1] > 255:
            self.is_high_depth = True
            self._white_level = tile.args[-1]
            self._samples_offset = tile.offset

    def _read_16_bit_samples(self) -> np.ndarray:
        if self._image.mode != "RGB":
            return super()._read_16_bit_samples()
        return np.ndarray((self.height, self.width, 3), ">u2", self._data, self._samples_offset).astype(np.uint16)


class _ZeroTailCheckedFile(PillowFile):
    """A format whose decoder turns zero bytes into pixels, such as the zeros that end an unfinished download.

    Decoding again with noise in place of the zeros shows whether the pixels depend on them.
    """

    # If set, the zeros are valid data when the decoder needs them up to the last one.
    _encodes_flat_areas_as_zeros = False

    def _get_coded_data_end(self) -> int:
        return len(self._data)

    def decode_8_bit(self, channels: int, shrink_factor: int = 1) -> np.ndarray:
        end = self._get_coded_data_end()
        if self._data.endswith(bytes(_MIN_ZERO_TAIL_BYTES), 0, end):
            self._check_zero_tail(len(self._data[:end].rstrip(b"\0")), end)
        return super().decode_8_bit(channels, shrink_factor)

    def _check_zero_tail(self, start: int, end: int) -> None:
        data = self._data
        original_hash = self._hash_pixels(data)

        def affects_pixels(offset: int) -> bool:
            altered_data = data[:offset] + NOISE_BYTES + data[offset + len(NOISE_BYTES) :]
            try:
                return self._hash_pixels(altered_data) != original_hash
            except DecoderError:
                return True

        if not affects_pixels(start):
            return
        if not (self._encodes_flat_areas_as_zeros and affects_pixels(end - len(NOISE_BYTES))):
            message = f"is a truncated {self._format_name} (its data ends in zeros)"
            raise DecoderError(message, RejectionCode.TRUNCATED_FILE)

    def _hash_pixels(self, data: bytes) -> bytes:
        with translate_decoder_errors(self._format_name):
            return xxhash.xxh3_64_digest(type(self)(data, self._format_name)._load_image().tobytes())


def _read_orientation(image: Image.Image) -> int:
    return parse_exif_orientation(image.info.get("exif", b"").removeprefix(EXIF_PREFIX))


class WebpFile(_ZeroTailCheckedFile):
    _encodes_flat_areas_as_zeros = True

    def _read_header(self) -> None:
        super()._read_header()
        self.orientation = _read_orientation(self._image)
        self._has_frames = False
        offset = 12
        while (chunk_type := self._data[offset : offset + 4]) not in (b"VP8 ", b"VP8L", b""):
            if chunk_type == b"ANMF":  # an animation frame, whose header is followed by nested chunks
                self._has_frames = True
                offset += 24
            else:
                chunk_size = self._read_chunk_size(offset)
                offset += 8 + chunk_size + chunk_size % 2
        self.is_lossy = chunk_type == b"VP8 "
        self._bitstream_end = offset + 8 + self._read_chunk_size(offset)

    def _read_chunk_size(self, offset: int) -> int:
        return int.from_bytes(self._data[offset + 4 : offset + 8], "little")

    def _get_coded_data_end(self) -> int:
        return min(self._bitstream_end, len(self._data))

    def _load_image(self) -> Image.Image:
        if self._has_frames:
            return super()._load_image()
        # Pillow decodes every file as an animation, which takes four copies of the image.
        self._image = None
        return Image.fromarray(imagecodecs.webp_decode(self._data))


class AvifFile(_ZeroTailCheckedFile):
    """Decoded in 8 bits, whatever its depth."""

    is_lossy = True

    def _open_image(self) -> Any:
        if self._data[8:12] not in _AVIF_MAJOR_BRANDS:
            raise create_header_error(self._format_name)
        return super()._open_image()

    def _read_header(self) -> None:
        super()._read_header()
        self.orientation = _read_orientation(self._image)

    def _load_image(self) -> Image.Image:
        # Pillow gives half of its pixel limit to libavif, which reports a larger frame as a decoding error.
        min_limit = max(2 * self.height * self.width, _AVIF_MIN_PIXEL_LIMIT)
        check_pixel_limit(self.height, self.width, min_limit)
        return super()._load_image()


class HeicFile(_ZeroTailCheckedFile):
    """Decoded in 8 bits. `_image` is a `pillow_heif.HeifFile`, which applies the orientation itself."""

    is_lossy = True

    def _open_image(self) -> Any:
        try:
            import pillow_heif
        except ModuleNotFoundError:
            message = 'HEIC files need the "heic" extra. In the checkout: pip install ".[heic]"'
            raise TfshardError(message, "missing_extra") from None
        if any(pillow_heif.options.PREFERRED_DECODER.values()):
            raise PillowSettingError("pillow_heif.options.PREFERRED_DECODER")
        if pillow_heif.options.DISABLE_SECURITY_LIMITS:
            raise PillowSettingError("pillow_heif.options.DISABLE_SECURITY_LIMITS")
        return pillow_heif.open_heif(io.BytesIO(self._data), remove_stride=False)

    def _read_header(self) -> None:
        from pillow_heif import set_orientation

        if len(self._image) > 1:
            self.record_change(changes.FIRST_FRAME_TAKEN)
        if set_orientation(self._image.info) in range(2, 9):
            self.record_change(changes.ORIENTATION_APPLIED)

    def _load_image(self) -> Image.Image:
        heif_file = self._image
        self._image = None
        pixel_data = heif_file.data  # decoding can change the size, so it comes first
        return Image.frombytes(heif_file.mode, heif_file.size, pixel_data, "raw", heif_file.mode, heif_file.stride)
