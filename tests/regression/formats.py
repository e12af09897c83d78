"""Deterministic encoders for test inputs, and a TFRecord parser that is independent of tfshard and TensorFlow."""

import hashlib
import io
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator

import numpy as np
from PIL import Image

type Files = dict[str, bytes | str]  # content by relative path

HEIGHT = 16
WIDTH = 24
_BLOCK_SIZE = 4
_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 1, 2, 3  # field numbers in tf.train.Feature


def generate_pixels(seed: object, height: int = HEIGHT, width: int = WIDTH, channels: int = 3) -> np.ndarray:
    """Returns a uint8 HWC image of uniform blocks. Images with different seeds are not near-duplicates."""
    shape = (height // _BLOCK_SIZE, width // _BLOCK_SIZE, channels)
    digest = hashlib.shake_128(str(seed).encode()).digest(shape[0] * shape[1] * channels)
    return np.frombuffer(digest, np.uint8).reshape(shape).repeat(_BLOCK_SIZE, 0).repeat(_BLOCK_SIZE, 1)


def generate_batch(seed: str, count: int, size: int = 12, channels: int = 3) -> np.ndarray:
    """Returns `count` square images as one uint8 NHWC array."""
    return np.stack([generate_pixels(f"{seed}{index}", size, size, channels) for index in range(count)])


def generate_mask(seed: object, values: list[int]) -> np.ndarray:
    """Returns a uint8 HW mask whose pixels are taken from `values`."""
    return np.array(values, np.uint8)[generate_pixels(f"mask {seed}", channels=1)[..., 0] % len(values)]


def _encode_png_chunk(chunk_type: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))


def encode_png(pixels: np.ndarray, palette: bytes = b"") -> bytes:
    """Encodes without compression: sampled splits depend on a file's bytes, which must not vary with zlib's version."""
    pixels = np.atleast_3d(pixels)
    height, width, channels = pixels.shape
    color_type = 3 if palette else {1: 0, 3: 2, 4: 6}[channels]
    scanlines = b"".join(b"\0" + row.astype(pixels.dtype.newbyteorder(">")).tobytes() for row in pixels)
    block_header = struct.pack("<BHH", 1, len(scanlines), len(scanlines) ^ 0xFFFF)
    stream = b"\x78\x01" + block_header + scanlines + struct.pack(">I", zlib.adler32(scanlines))
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", width, height, 8 * pixels.itemsize, color_type, 0, 0, 0))]
    if palette:
        chunks.append((b"PLTE", palette))
    chunks += [(b"IDAT", stream), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(_encode_png_chunk(*chunk) for chunk in chunks)


def generate_png(seed: object, height: int = HEIGHT, width: int = WIDTH) -> bytes:
    return encode_png(generate_pixels(seed, height, width))


def encode_with_pillow(pixels: np.ndarray, image_format: str, **options: object) -> bytes:
    """The bytes depend on Pillow's version, so cases with sampled splits must not use this."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_jpeg(pixels: np.ndarray, orientation: int | None = None) -> bytes:
    if orientation is None:
        return encode_with_pillow(pixels, "JPEG", quality=95, subsampling=0)
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode_with_pillow(pixels, "JPEG", quality=95, subsampling=0, exif=exif)


def encode_npy(array: object) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, np.asarray(array))
    return buffer.getvalue()


def encode_npz(**arrays: object) -> bytes:
    return encode_zip({f"{key}.npy": encode_npy(array) for key, array in arrays.items()})


def encode_idx(array: np.ndarray) -> bytes:
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def encode_csv(header: str, rows: Iterable[Iterable[object]]) -> str:
    return "".join(f"{line}\n" for line in [header, *(",".join(map(str, row)) for row in rows)])


def encode_label_map(names: dict[int, str]) -> str:
    return "".join(f"item {{\n  id: {index}\n  name: '{name}'\n}}\n" for index, name in names.items())


def to_bytes(content: bytes | str) -> bytes:
    return content.encode() if isinstance(content, str) else content


def encode_zip(files: Files) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, content in files.items():
            archive.writestr(zipfile.ZipInfo(path), content)
    return buffer.getvalue()


def encode_tar(files: Files) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path, content in files.items():
            member = tarfile.TarInfo(path)
            member.size = len(to_bytes(content))
            archive.addfile(member, io.BytesIO(to_bytes(content)))
    return buffer.getvalue()


def _create_crc32c_table() -> list[int]:
    table = []
    for value in range(256):
        for _ in range(8):
            value = (value >> 1) ^ (0x82F63B78 if value & 1 else 0)
        table.append(value)
    return table


_CRC32C_TABLE = _create_crc32c_table()


def _compute_masked_crc(data: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC32C_TABLE[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _encode_varint(value: int) -> bytes:
    value %= 2**64
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def _encode_field(field_number: int, data: bytes) -> bytes:
    return _encode_varint(field_number << 3 | 2) + _encode_varint(len(data)) + data


def _encode_feature(value: object) -> bytes:
    values = value if isinstance(value, list) else [value]
    if not values:
        return b""
    if isinstance(values[0], bytes | str):
        return _encode_field(_BYTES_LIST, b"".join(_encode_field(1, to_bytes(item)) for item in values))
    if isinstance(values[0], float):
        return _encode_field(_FLOAT_LIST, _encode_field(1, struct.pack(f"<{len(values)}f", *values)))
    return _encode_field(_INT64_LIST, _encode_field(1, b"".join(map(_encode_varint, values))))


def encode_tfrecords(examples: Iterable[dict[str, object]]) -> bytes:
    """Returns a TFRecord file of `tf.train.Example`. A feature's value is a scalar or a list."""
    parts = []
    for example in examples:
        entries = [
            _encode_field(1, _encode_field(1, key.encode()) + _encode_field(2, _encode_feature(value)))
            for key, value in example.items()
        ]
        payload = _encode_field(1, b"".join(entries))
        length = struct.pack("<Q", len(payload))
        parts += [length, _compute_masked_crc(length), payload, _compute_masked_crc(payload)]
    return b"".join(parts)


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Returns the signed 64-bit value at `offset`, and the offset after it."""
    value = 0
    for index, byte in enumerate(data[offset : offset + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return (value + 2**63) % 2**64 - 2**63, offset + index + 1
    raise ValueError(f"The varint at offset {offset} is truncated.")


def _parse_fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Yields each field's number and encoded value, so packed and unpacked values can be concatenated alike."""
    offset = 0
    while offset < len(message):
        tag, start = _read_varint(message, offset)
        match tag & 7:
            case 0:
                _, offset = _read_varint(message, start)
            case 5:
                offset = start + 4
            case _:
                length, start = _read_varint(message, start)
                offset = start + length
        yield tag >> 3, message[start:offset]


def _parse_feature(feature: bytes) -> list:
    list_type, message = next(_parse_fields(feature), (_BYTES_LIST, b""))
    items = [item for _, item in _parse_fields(message)]
    if list_type == _BYTES_LIST:
        return items
    packed = b"".join(items)
    if list_type == _FLOAT_LIST:
        return np.frombuffer(packed, "<f4").tolist()
    values = []
    offset = 0
    while offset < len(packed):
        value, offset = _read_varint(packed, offset)
        values.append(value)
    return values


def parse_tfrecords(data: bytes) -> list[dict[str, list]]:
    """Returns the features of each `tf.train.Example` in an uncompressed TFRecord file."""
    examples = []
    offset = 0
    while offset < len(data):
        (length,) = struct.unpack_from("<Q", data, offset)
        features = b"".join(message for _, message in _parse_fields(data[offset + 12 : offset + 12 + length]))
        entries = [dict(_parse_fields(entry)) for _, entry in _parse_fields(features)]
        examples.append({entry[1].decode(): _parse_feature(entry.get(2, b"")) for entry in entries})
        offset += length + 16
    return examples
