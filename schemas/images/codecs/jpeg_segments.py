"""Parses the segments of a JPEG file, to read its header, strip its metadata and find signs of missing data."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from schemas.errors import BadImage, RejectionCode
from schemas.images.geometry import UPRIGHT, parse_exif_orientation

END_OF_IMAGE = b"\xff\xd9"
TRUNCATED_MESSAGE = "is a truncated JPEG"
_DAMAGED_HEADER_MESSAGE = "is a JPEG with a damaged header"
_START_OF_IMAGE = b"\xff\xd8"
_JFIF_SEGMENT = b"\xff\xe0\x00\x10JFIF\x00\x01\x01\x00\x00\x01\x00\x01\x00\x00"
_ADOBE_SEGMENT_PREFIX = b"\xff\xee\x00\x0eAdobe\x00\x64\0\0\0\0"  # the color transform follows
_MIN_SCAN_HEADER_BYTES = 10

# Markers, by their names in the JPEG standard.
_DHT = 0xC4  # Huffman tables
_EOI = 0xD9  # end of image
_SOS = 0xDA  # start of scan
_APP0 = 0xE0
_APP1 = 0xE1
_APP14 = 0xEE
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_DECODING_MARKERS = _FRAME_MARKERS | {0xC4, 0xCC, 0xDB, 0xDD}  # the frame, coding tables and restart interval
_NON_SEGMENT_MARKERS = frozenset([0x00, 0x01, *range(0xD0, 0xD8), 0xFF])  # after 0xFF: data, restarts and padding
_search_marker = re.compile(rb"\xff[^\x00\x01\xd0-\xd7\xff]").search

_MIN_ZERO_RUN = bytes(64)  # more than two blocks of any image that is not flat
_MIN_PROGRESSIVE_ZERO_RUN = bytes(256)  # libjpeg writes up to 125 bytes of refinement bits in a row
_match_zero_run = re.compile(rb"\0+").match
_MAX_NARROW_SCAN_COEFFICIENTS = 4
_AC_TABLE_CLASS = 0x10  # of the Huffman tables for all coefficients but the first


class _Scan(NamedTuple):
    header: bytes  # its segment, including the marker
    start: int  # the offset of its entropy-coded data
    end: int

    @property
    def component_ids(self) -> bytes:
        return self.header[5:-3:2]

    @property
    def coefficients(self) -> range:
        """The indices of the DCT coefficients that it encodes."""
        return range(self.header[-3], self.header[-2] + 1)

    @property
    def has_last_bit(self) -> bool:
        """Whether it encodes the least significant bit of its coefficients."""
        return self.header[-1] & 15 == 0


class JpegSegments:
    """The structure of a JPEG file. Construction parses only the segments before the first scan."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.has_huffman_tables = False
        self._header_segments: list[bytes] = []  # those that a decoder needs
        frame = b""
        has_jfif = False
        adobe_transform = None
        orientation = None
        marker, start, end = self._find_segment(2)
        while marker != _SOS:
            if marker in _DECODING_MARKERS:
                segment = data[start:end]
                self._header_segments.append(segment)
                self.has_huffman_tables |= marker == _DHT
                if not frame and marker in _FRAME_MARKERS:
                    frame = segment
            elif marker == _APP0:
                has_jfif |= data.startswith(b"JFIF\0", start + 4)
            elif marker == _APP1 and orientation is None and data.startswith(b"Exif\0", start + 4):
                orientation = parse_exif_orientation(data[start + 10 : end])
            elif marker == _APP14 and end - start >= 16 and data.startswith(b"Adobe", start + 4):
                adobe_transform = data[start + 15]
            elif marker == _EOI:
                raise BadImage("is a JPEG with no image data", RejectionCode.DAMAGED_FILE)
            marker, start, end = self._find_segment(end)
        self.orientation = orientation or UPRIGHT
        self._first_scan_offset = start
        self._parse_frame(frame)
        self._resolve_color_space(has_jfif, adobe_transform)
        self._first_scan_has_all_components = data[start + 4 : start + 5] == bytes([self.component_count])
        self.is_single_scan = self._first_scan_has_all_components and not self.is_progressive

    def _parse_frame(self, frame: bytes) -> None:
        if len(frame) < 13 or frame[9] not in (1, 3, 4):
            raise BadImage(_DAMAGED_HEADER_MESSAGE, RejectionCode.DAMAGED_FILE)
        if frame[4] != 8:
            message = f"is a {frame[4]}-bit JPEG, which the decoder cannot read; save it as PNG or 8-bit JPEG"
            raise BadImage(message, RejectionCode.UNSUPPORTED_FORMAT)
        coding_process = frame[1]
        if coding_process & 4:
            message = "is a hierarchical JPEG, which the decoder cannot read; save it as PNG or baseline JPEG"
            raise BadImage(message, RejectionCode.UNSUPPORTED_FORMAT)
        self.is_progressive = coding_process & 3 == 2
        self.is_lossless = coding_process & 3 == 3
        self.is_arithmetic = bool(coding_process & 8)
        self._is_sequential_huffman = not (self.is_progressive or self.is_lossless or self.is_arithmetic)
        self.height = frame[5] << 8 | frame[6]
        self.width = frame[7] << 8 | frame[8]
        self.component_count = frame[9]
        self._component_ids = frame[10::3]

    def _resolve_color_space(self, has_jfif: bool, adobe_transform: int | None) -> None:
        """Applies libjpeg's rules for the meaning of the components, and chooses the segment that preserves it."""
        if has_jfif:
            is_rgb = False
        elif adobe_transform is None:
            is_rgb = self.is_lossless or self._component_ids == b"RGB"
        else:
            is_rgb = adobe_transform == 0
        self.is_gray_or_ycbcr = self.component_count == 1 or (self.component_count == 3 and not is_rgb)
        if self.is_gray_or_ycbcr:
            self._color_segment = _JFIF_SEGMENT
        elif adobe_transform is None:
            self._color_segment = b""
        else:
            self._color_segment = _ADOBE_SEGMENT_PREFIX + bytes([adobe_transform])

    def _find_segment(self, start: int) -> tuple[int, int, int]:
        """Returns the next marker, and the start and end of its segment. Skips scan data and extraneous bytes."""
        data = self.data
        try:
            if data[start] != 0xFF or data[start + 1] in _NON_SEGMENT_MARKERS:
                start = _search_marker(data, start).start()  # type: ignore[union-attr]
            marker = data[start + 1]
            if marker == _EOI:
                return marker, start, start + 2
            end = start + 2 + ((data[start + 2] << 8 | data[start + 3]) or 2)
        except IndexError, AttributeError:  # the data ended, or no marker was found
            raise BadImage(TRUNCATED_MESSAGE, RejectionCode.TRUNCATED_FILE) from None
        if end > len(data):
            raise BadImage(TRUNCATED_MESSAGE, RejectionCode.TRUNCATED_FILE)
        return marker, start, end

    def _iterate_body(self) -> Iterator[_Scan | bytes]:
        """Yields the scans and the table segments between them. Raises `BadImage` if there is no end marker."""
        marker, start, end = self._find_segment(self._first_scan_offset)
        while marker != _EOI:
            is_long_scan = marker == _SOS and self._is_sequential_huffman
            next_segment = self._find_segment(_skip_scan_data(self.data, end) if is_long_scan else end)
            if marker == _SOS:
                if end - start < _MIN_SCAN_HEADER_BYTES:
                    raise BadImage(_DAMAGED_HEADER_MESSAGE, RejectionCode.DAMAGED_FILE)
                yield _Scan(self.data[start:end], end, next_segment[1])
            elif marker in _DECODING_MARKERS:
                yield self.data[start:end]
            marker, start, end = next_segment

    def _list_scans(self) -> list[_Scan]:
        return [part for part in self._iterate_body() if isinstance(part, _Scan)]

    def strip_metadata(self) -> bytes:
        """Returns a file with only the segments that determine the pixels."""
        pieces: list[bytes | memoryview] = [_START_OF_IMAGE, self._color_segment, *self._header_segments]
        for part in self._iterate_body():
            if isinstance(part, _Scan):
                # Some phones leave a sequential scan's three fixed bytes at 0, and libjpeg warns of it.
                header = part.header[:-3] + b"\x00\x3f\x00" if self._is_sequential_huffman else part.header
                pieces += header, memoryview(self.data)[part.start : part.end]
            else:
                pieces.append(part)
        return b"".join([*pieces, END_OF_IMAGE])

    def has_missing_component(self) -> bool:
        """Returns whether a component occurs in no scan. libjpeg accepts such a file, and invents the component."""
        if self._first_scan_has_all_components:
            return False
        scanned_ids = {component_id for scan in self._list_scans() for component_id in scan.component_ids}
        return not scanned_ids.issuperset(self._component_ids)

    def has_incomplete_coefficients(self) -> bool:
        """Returns whether a progressive file ends before the last bit of some coefficient."""
        if not self.is_progressive:
            return False
        complete_coefficients = {
            (component_id, coefficient)
            for scan in self._list_scans()
            if scan.has_last_bit
            for component_id in scan.component_ids
            for coefficient in scan.coefficients
        }
        return len(complete_coefficients) < 64 * self.component_count

    def find_zero_runs(self) -> Iterator[slice]:
        """Yields long runs of zero bytes that no encoder writes, but a lost sector or an unfinished download leaves.

        Zeros are valid codes, so libjpeg reads on. They are real data only where they can encode a flat block.
        """
        min_run = _MIN_PROGRESSIVE_ZERO_RUN if self.is_progressive else _MIN_ZERO_RUN
        if self.is_lossless or self.data.find(min_run, self._first_scan_offset) < 0:
            return
        zero_code_symbols: dict[int, int] = {}
        for part in [*self._header_segments, *self._iterate_body()]:
            if not isinstance(part, _Scan):
                zero_code_symbols |= _parse_zero_code_symbols(part)
            elif not self._encodes_flat_blocks_as_zeros(part, zero_code_symbols):
                end = part.start
                while (start := self.data.find(min_run, end, part.end)) >= 0:
                    end = _match_zero_run(self.data, start).end()  # type: ignore[union-attr]
                    yield slice(start, end)

    def _encodes_flat_blocks_as_zeros(self, scan: _Scan, zero_code_symbols: dict[int, int]) -> bool:
        if self.is_progressive and len(scan.coefficients) <= _MAX_NARROW_SCAN_COEFFICIENTS:
            return True  # in a gradient, a few coefficients are the same from block to block
        symbols = [zero_code_symbols.get(_AC_TABLE_CLASS | table_ids & 15) for table_ids in scan.header[6:-3:2]]
        return all(symbol is not None and symbol & 15 == 0 for symbol in symbols)  # these encode no coefficient


def _parse_zero_code_symbols(segment: bytes) -> dict[int, int]:
    """Returns the symbol whose code is all zeros, by the class and id of each Huffman table in `segment`."""
    symbols = {}
    offset = 4
    while segment[1] == _DHT and offset + 17 < len(segment):
        symbols[segment[offset]] = segment[offset + 17]
        offset += 17 + sum(segment[offset + 1 : offset + 17])
    return symbols


def _skip_scan_data(data: bytes, start: int) -> int:
    """Returns an offset at or before the next marker. NumPy is faster than a regex here, and releases the GIL."""
    if len(data) - start < 16 << 10:
        return start
    values = np.frombuffer(data, np.uint8, min(len(data) - start, 16 << 20), start)
    return start + int(np.logical_and(values[:-1] == 0xFF, values[1:].view(bool)).argmax())
