"""Parses, validates, decodes and encodes PNG files."""

import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import imagecodecs
import numpy as np
from fastcrc.crc32 import iso_hdlc as crc32
from PIL import Image

from schemas.errors import BadImage, RejectionCode
from schemas.images import changes, limits
from schemas.images.codecs.base import DecoderError, ImageFile, translate_decoder_errors
from schemas.images.codecs.pillow import PillowFile, copy_rows
from schemas.images.geometry import EXIF_PREFIX, parse_exif_orientation

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_END_CHUNK = b"\0\0\0\0IEND\xaeB`\x82"
_PIXEL_CHUNK_TYPES = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
_HEADER = struct.Struct(">IIBBBBB")
_CHUNK_PREFIX = struct.Struct(">I4s")

_COLOR_TYPE_GRAY = 0
_COLOR_TYPE_RGB = 2
_COLOR_TYPE_PALETTE = 3
_SAMPLES_PER_PIXEL = {_COLOR_TYPE_RGB: 3, 4: 2, 6: 4}  # by color type; the others have one
_UP_FILTER = 2
_MAX_FILTER = 4
# The first row, first column, row step and column step of each pass.
_ADAM7_PASSES = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
_SINGLE_PASS = [(0, 0, 1, 1)]

_MAX_WINDOW_ZLIB_HEADER = b"\x78\x01"
_MAX_WINDOW_BYTES = 32768
_INFLATE_STEP_BYTES = 64 << 10  # of compressed data, which expands at most a thousandfold
_TRUNCATED_MESSAGE = "is a truncated PNG"


class RawSamples(NamedTuple):
    """The samples of a PNG as they are stored: palette indices are not looked up, and no color is transparent."""

    samples: np.ndarray
    palette: bytes
    gray_png: bytes | None  # an 8-bit gray PNG of `samples`, if one can be built without compressing them again


class PngFile(ImageFile):
    def __init__(self, data: bytes) -> None:
        self.changes = []
        self._chunks: dict[bytes, bytes] = {}  # the first chunk of each type but IDAT
        self._stream: list[memoryview] = []  # the zlib stream, as the bodies of the IDAT chunks
        self._parse_chunks(data)
        header = self._chunks.get(b"IHDR", b"")
        if len(header) != _HEADER.size or not self._stream:
            if self._has_end_chunk:
                raise BadImage("is a damaged PNG (no header or no image data)", RejectionCode.DAMAGED_FILE)
            raise BadImage(_TRUNCATED_MESSAGE, RejectionCode.TRUNCATED_FILE)
        # The methods are those of compression, filtering and interlacing. All are 0 in a plain file.
        self.width, self.height, self._bit_depth, self._color_type, *self._methods = _HEADER.unpack(header)
        self._is_interlaced = bool(self._methods[-1])
        self.is_high_depth = self._bit_depth == 16
        self.orientation = parse_exif_orientation(self._chunks.get(b"eXIf", b"").removeprefix(EXIF_PREFIX))
        if b"acTL" in self._chunks:
            self.record_change(changes.FIRST_FRAME_TAKEN)

    def _parse_chunks(self, data: bytes) -> None:
        offset = len(SIGNATURE)
        while offset + 12 <= len(data):
            size, chunk_type = _CHUNK_PREFIX.unpack_from(data, offset)
            end = offset + 8 + size
            if chunk_type == b"IEND" or end + 4 > len(data):
                break
            body = memoryview(data)[offset + 8 : end]
            if chunk_type in _PIXEL_CHUNK_TYPES and crc32(body, crc32(chunk_type)).to_bytes(4) != data[end : end + 4]:
                message = f"is a damaged PNG (its {chunk_type.decode()} chunk fails its checksum)"
                raise BadImage(message, RejectionCode.DAMAGED_FILE)
            if chunk_type != b"IDAT":
                self._chunks.setdefault(chunk_type, bytes(body))
            elif size:
                self._stream.append(body)
            offset = end + 4
        self._has_end_chunk = data[offset + 4 : offset + 8] == b"IEND"

    def get_passthrough_data(self, channels: int, depth: int, with_thumbnail: bool) -> bytes | None:
        is_plain = self._bit_depth == depth and not any(self._methods) and b"tRNS" not in self._chunks
        if not is_plain or self._color_type != _get_color_type(channels):
            return None
        expected_size = self._compute_inflated_size()
        # libpng trusts the window size that the stream declares, and some writers declare too small a one.
        declared_window_size = 256 << (self._stream[0][0] >> 4)
        if declared_window_size < min(expected_size - 1, _MAX_WINDOW_BYTES):
            return None
        row_stride = 1 + self.width * channels * depth // 8
        decompressor = zlib.decompressobj()
        inflated_size = 0
        for piece in _inflate_stream(decompressor, self._stream, expected_size):
            row_filters = piece[-inflated_size % row_stride :: row_stride]
            if max(row_filters, default=0) > _MAX_FILTER:
                return None
            inflated_size += len(piece)
        # With all rows present and every row's filter valid, no decoder can fail on the file.
        is_complete = inflated_size == expected_size and decompressor.eof and not decompressor.unused_data
        return _build_file(self._chunks[b"IHDR"], self._stream) if is_complete else None

    def _compute_inflated_size(self) -> int:
        """Returns the number of bytes that the header implies for the decompressed stream."""
        bits_per_pixel = self._bit_depth * _SAMPLES_PER_PIXEL.get(self._color_type, 1)
        size = 0
        for top, left, row_step, column_step in _ADAM7_PASSES if self._is_interlaced else _SINGLE_PASS:
            if column_count := len(range(left, self.width, column_step)):
                row_count = len(range(top, self.height, row_step))
                size += row_count * (1 + (column_count * bits_per_pixel + 7) // 8)
        return size

    def _strip_zlib_header(self) -> list[memoryview]:
        """Returns the stream without its first two bytes, which may lie in different chunks."""
        first_piece, *other_pieces = self._stream
        if len(first_piece) > 1:
            return [first_piece[2:], *other_pieces]
        return [other_pieces[0][1:], *other_pieces[1:]] if other_pieces else []

    def _check_rows_present(self) -> None:
        expected_size = self._compute_inflated_size()
        decompressor = zlib.decompressobj(-zlib.MAX_WBITS)
        if sum(map(len, _inflate_stream(decompressor, self._strip_zlib_header(), expected_size))) < expected_size:
            raise DecoderError("is a damaged PNG (some of its rows are missing)", RejectionCode.MISSING_PIXELS)

    def _build_decoder_input(self) -> bytes:
        """Returns a file of only the chunks that determine the pixels, whose stream declares the largest window."""
        color_chunks = b"".join(
            _build_chunk(chunk_type, self._chunks[chunk_type])
            for chunk_type in (b"PLTE", b"tRNS")
            if chunk_type in self._chunks
        )
        return _build_file(self._chunks[b"IHDR"], [_MAX_WINDOW_ZLIB_HEADER, *self._strip_zlib_header()], color_chunks)

    def decode_8_bit(self, channels: int, shrink_factor: int = 1) -> np.ndarray:
        try:
            pillow_file = _PillowPngFile(self._build_decoder_input(), "PNG")
            pillow_file.is_high_depth = self.is_high_depth
            if self._color_type in (_COLOR_TYPE_GRAY, _COLOR_TYPE_RGB) and b"tRNS" in self._chunks:
                color_key = np.frombuffer(self._chunks[b"tRNS"][:6].ljust(6, b"\0"), ">u2").tolist()
                pillow_file.set_transparent_color(color_key, self._bit_depth)
            pixels = pillow_file.decode_8_bit(channels)
            # Pillow silently leaves missing rows blank. Counting rows costs a second pass, so it needs a suspicion.
            if pillow_file.is_last_row_blank or self._is_interlaced:
                self._check_rows_present()
        except DecoderError:
            if self._has_end_chunk:
                raise
            raise DecoderError(_TRUNCATED_MESSAGE, RejectionCode.TRUNCATED_FILE) from None
        self.changes += pillow_file.changes
        return pixels

    def decode_16_bit(self, channels: int) -> np.ndarray:
        with translate_decoder_errors("PNG"):
            samples = decode_stored_png(self._build_decoder_input())
        return self._convert_16_bit_samples(samples, channels)

    def decode_raw_samples(self) -> RawSamples:
        palette = self._chunks.get(b"PLTE", b"") if self._color_type == _COLOR_TYPE_PALETTE else b""
        color_type = _COLOR_TYPE_GRAY if palette else self._color_type
        header = _HEADER.pack(self.width, self.height, self._bit_depth, color_type, *self._methods)
        file_data = _build_file(header, [_MAX_WINDOW_ZLIB_HEADER, *self._strip_zlib_header()])
        with translate_decoder_errors("PNG"):
            samples = decode_stored_png(file_data)
        if palette and self._bit_depth < 8:  # the decoder spreads gray levels over 8 bits
            samples //= 255 // (2**self._bit_depth - 1)
        is_plain_gray = self._bit_depth == 8 and samples.shape[2] == 1 and not any(self._methods)
        return RawSamples(samples, palette, file_data if is_plain_gray else None)


class _PillowPngFile(PillowFile):
    """Decodes the result of `PngFile._build_decoder_input`, which has a single IDAT chunk."""

    is_last_row_blank: bool  # whether it holds only zeros; set by decoding
    _trailer_size = 4 + len(_END_CHUNK)  # after the stream come its checksum and the end chunk

    def set_transparent_color(self, color_key: list[int], bit_depth: int) -> None:
        """Scales `color_key` from the file's `bit_depth` to that of Pillow's pixels, which Pillow itself omits."""
        if self._image.mode == "RGB":
            self._image.info["transparency"] = tuple(value >> (bit_depth - 8) for value in color_key)
        elif bit_depth == 16:
            self._image.info["transparency"] = color_key[0]
        else:
            self._image.info["transparency"] = color_key[0] * 255 // (2**bit_depth - 1)

    def _load_image(self) -> Image.Image:
        file = self._image.fp
        image = super()._load_image()
        self._data = b""  # closing the file drops the other reference, which frees this copy of the data
        file.close()
        last_row = copy_rows(image, slice(self.height - 1, self.height))
        self.is_last_row_blank = not last_row.tobytes().strip(b"\0")
        return image


def _get_color_type(channels: int) -> int:
    return _COLOR_TYPE_GRAY if channels == 1 else _COLOR_TYPE_RGB


def _build_chunk(chunk_type: bytes, body: bytes) -> bytes:
    return b"".join((_CHUNK_PREFIX.pack(len(body), chunk_type), body, crc32(body, crc32(chunk_type)).to_bytes(4)))


def _build_file(header: bytes, stream: Sequence[bytes | memoryview], color_chunks: bytes = b"") -> bytes:
    """Returns a PNG file in which the pieces of `stream` form one IDAT chunk. They are copied only once."""
    checksum = crc32(b"IDAT")
    for piece in stream:
        checksum = crc32(piece, checksum)
    header_chunk = _build_chunk(b"IHDR", header)
    data_prefix = _CHUNK_PREFIX.pack(sum(map(len, stream)), b"IDAT")
    return b"".join((SIGNATURE, header_chunk, color_chunks, data_prefix, *stream, checksum.to_bytes(4), _END_CHUNK))


def _inflate_stream(decompressor: zlib._Decompress, stream: list[memoryview], max_size: int) -> Iterator[bytes]:
    """Yields decompressed pieces until the stream ends, proves damaged, or has exceeded `max_size` bytes."""
    inflated_size = 0
    with suppress(zlib.error):
        for compressed in stream:
            for start in range(0, len(compressed), _INFLATE_STEP_BYTES):
                piece = decompressor.decompress(compressed[start : start + _INFLATE_STEP_BYTES])
                yield piece
                inflated_size += len(piece)
                if inflated_size > max_size:
                    return


def encode_png(pixels: np.ndarray) -> bytes:
    """Encodes uint8 or uint16 HWC pixels with 1 or 3 channels.

    It uses one fixed filter and run-length matching: on photos a few percent larger than Pillow's, and much faster.
    """
    height, width, channels = pixels.shape
    compressor = zlib.compressobj(1, strategy=zlib.Z_RLE)
    pieces = []
    previous_row = np.uint8(0)
    for rows in limits.split_into_bands(height, width):
        big_endian = np.ascontiguousarray(pixels[rows], pixels.dtype.newbyteorder(">"))
        row_bytes = big_endian.reshape(len(big_endian), -1).view(np.uint8)
        filtered = np.empty((len(row_bytes), 1 + row_bytes.shape[1]), np.uint8)
        filtered[:, 0] = _UP_FILTER
        filtered[0, 1:] = row_bytes[0] - previous_row
        np.subtract(row_bytes[1:], row_bytes[:-1], out=filtered[1:, 1:])
        previous_row = row_bytes[-1]
        pieces.append(compressor.compress(filtered.data))
    header = _HEADER.pack(width, height, 8 * pixels.itemsize, _get_color_type(channels), 0, 0, 0)
    return _build_file(header, [*pieces, compressor.flush()])


def decode_stored_png(data: bytes) -> np.ndarray:
    """Returns the HWC pixels, in the file's bit depth, of a PNG that this module has written."""
    return np.atleast_3d(imagecodecs.png_decode(data))
