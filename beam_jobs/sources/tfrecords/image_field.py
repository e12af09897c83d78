"""Finds the key of the records' images, and decodes those that are raw pixels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from beam_jobs.sources.tfrecords import keys
from beam_jobs.sources.tfrecords.keys import ExplicitKeys, KeyDescriptions
from beam_jobs.sources.tfrecords.metadata import DeclaredImageFormat, SourceMetadata
from schemas.errors import AmbiguousInputError, BadImage, Interpretation, RejectionCode, TfshardError
from schemas.example import Example
from schemas.images.codecs.signatures import detect_image_format

# What `tf.io.serialize_tensor` writes before the values: the dtype, and the size of each of two or three axes.
_VARINT = rb"[\x80-\xff]{0,4}[\0-\x7f]"
_AXIS = rb"\x12.\x08(%b)" % _VARINT
_TENSOR_HEADER = re.compile(rb"\x08(.)\x12.%b%b(?:%b)?\x22%b" % (_AXIS, _AXIS, _AXIS, _VARINT), re.DOTALL)
_TENSOR_DTYPES = {1: "<f4", 2: "<f8", 3: "<i4", 4: "u1", 5: "<i2", 6: "i1", 9: "<i8", 17: "<u2", 19: "<f2"}
_LIST_DTYPES = {"float": "float32", "int64": "int64"}  # by the kind of an Example's list of numbers


def get_image_bytes(record: Example, key: str) -> bytes | None:
    """Returns an image file or raw pixels, or None. A list of numbers comes as little-endian float32 or int64."""
    kind = record.get_kind(key)
    values = record.get_values(key)
    if kind == "bytes":
        return values[0] if len(values) == 1 else None
    return np.array(values, "<f4" if kind == "float" else "<i8").tobytes() or None


def describe_value(record: Example, key: str) -> str:
    """Returns what `key` holds, as in "3 int64" or "JPEG image"."""
    kind = record.get_kind(key)
    values = record.get_values(key)
    if len(values) != 1:
        return f"{len(values):,} {kind}"
    if kind != "bytes":
        return kind
    image_format = detect_image_format(values[0])
    return f"{image_format} image" if image_format else f"{len(values[0]):,} bytes"


@dataclass(frozen=True)
class RawPixelLayout:
    """The layout of row-major, little-endian HWC pixels. If `height` and `width` are None, each record states them."""

    dtype: str
    channels: int
    height: int | None = None
    width: int | None = None

    def decode_pixels(self, record: Example, key: str, data: bytes) -> np.ndarray:
        """Returns `data`, the `get_image_bytes` of `key`, as an HWC array of `dtype`. Raises `BadImage`."""
        pixels = _parse_serialized_tensor(data)
        if pixels is None:
            pixels = self._reshape_values(record, key, data)
        if pixels.shape[2] != self.channels:
            raise BadImage(
                f"has {pixels.shape[2]} channels, but the first record has {self.channels}", RejectionCode.INVALID_SHAPE
            )
        if pixels.dtype == self.dtype:
            return pixels
        with np.errstate(all="ignore"):
            converted_pixels = pixels.astype(self.dtype)
        if not np.array_equal(converted_pixels, pixels, equal_nan=True):
            raise BadImage(
                f"has values that {self.dtype} cannot hold; pass --keys dtype=int32, or another",
                RejectionCode.INVALID_VALUES,
            )
        return converted_pixels

    def _reshape_values(self, record: Example, key: str, data: bytes) -> np.ndarray:
        height = self.height or _get_dimension(record, keys.HEIGHT_KEYS)
        width = self.width or _get_dimension(record, keys.WIDTH_KEYS)
        if not (height and width):
            raise BadImage("has raw pixels, but no height or width", RejectionCode.INVALID_SHAPE)
        dtype = np.dtype(_LIST_DTYPES.get(record.get_kind(key), self.dtype)).newbyteorder("<")
        if len(data) != height * width * self.channels * dtype.itemsize:
            value_count = len(data) / dtype.itemsize
            raise BadImage(
                f"has {value_count:,.0f} values, which are not {height} x {width} x {self.channels} pixels",
                RejectionCode.INVALID_SHAPE,
            )
        return np.frombuffer(data, dtype).reshape(height, width, self.channels)


@dataclass(frozen=True)
class ImageField:
    """Where each record has its image, and in which form."""

    key: str
    raw_layout: RawPixelLayout | None  # None for image files, such as JPEGs


def detect_image_field(
    records: Sequence[Example], explicit_keys: ExplicitKeys, metadata: SourceMetadata, source_name: str
) -> ImageField:
    """Infers the image field from the first few `records` of a source."""
    descriptions = {key: describe_value(record, key) for record in reversed(records) for key in record}
    declared_key = explicit_keys.image or metadata.image_key
    candidate_keys = [key for key in ([declared_key] if declared_key else keys.IMAGE_KEYS) if key in descriptions]
    if len(candidate_keys) != 1:
        likely_keys = candidate_keys or [
            key for key in descriptions if any(_holds_image_file(record, key) for record in records)
        ]
        raise _create_image_key_error(source_name, declared_key, likely_keys, descriptions)
    (key,) = candidate_keys

    images = [(record, data) for record in records if (data := get_image_bytes(record, key))]
    if not images:
        problem = f"{key} in {source_name} does not hold one image"
        raise keys.create_key_error(problem, descriptions, "Pass --keys image=KEY", "no_image_key")
    is_declared_raw = metadata.image_format.is_raw or explicit_keys.shape or explicit_keys.dtype
    if not is_declared_raw and (metadata.schema or any(detect_image_format(data) for _, data in images)):
        return ImageField(key, None)
    first_record, first_data = images[0]
    if raw_layout := _infer_raw_layout(first_record, key, first_data, explicit_keys, metadata.image_format):
        return ImageField(key, raw_layout)
    raise keys.create_key_error(
        f"{key} in {source_name} holds no image files, and no stated shape fits its {descriptions[key]}",
        descriptions,
        "For raw pixels, pass --keys shape=HxWxC, and add ,dtype=float32 or the like unless they are uint8.",
        "unknown_pixel_shape",
    )


def _holds_image_file(record: Example, key: str) -> bool:
    values = record.get_values(key) if record.get_kind(key) == "bytes" else ()
    return len(values) == 1 and detect_image_format(values[0]) is not None


def _create_image_key_error(
    source_name: str, declared_key: str | None, likely_keys: Sequence[str], descriptions: KeyDescriptions
) -> TfshardError:
    missing = f"no key {declared_key}" if declared_key else "no single known key for images"
    problem = f"The records of {source_name} have {missing}"
    label_advice = "Append ,label=KEY for a label under an unusual key."
    if not likely_keys:
        return keys.create_key_error(problem, descriptions, f"Pass --keys image=KEY. {label_advice}", "no_image_key")
    return AmbiguousInputError(
        f"{problem}. {keys.format_keys(descriptions)} {label_advice}",
        [Interpretation("", ["--keys", f"image={key}"]) for key in sorted(likely_keys)],
        "no_image_key",
    )


def _infer_raw_layout(
    record: Example, key: str, data: bytes, explicit_keys: ExplicitKeys, declared_format: DeclaredImageFormat
) -> RawPixelLayout | None:
    """Returns the one layout that fits the length of `data`, or None."""
    tensor = _parse_serialized_tensor(data)
    if tensor is not None:
        return RawPixelLayout(explicit_keys.dtype or tensor.dtype.name, tensor.shape[2])
    height, width, channels = explicit_keys.parse_shape() or declared_format.shape
    list_dtype = _LIST_DTYPES.get(record.get_kind(key))
    dtype = explicit_keys.dtype or declared_format.dtype or ("float32" if list_dtype == "float32" else "uint8")
    record_height = height or _get_dimension(record, keys.HEIGHT_KEYS) or 0
    record_width = width or _get_dimension(record, keys.WIDTH_KEYS) or 0
    bytes_per_channel = record_height * record_width * np.dtype(list_dtype or dtype).itemsize
    if not bytes_per_channel or len(data) % bytes_per_channel:
        return None

    channel_count = len(data) // bytes_per_channel
    if stated_count := channels or _get_dimension(record, keys.CHANNEL_KEYS):
        is_certain = channel_count == stated_count
    else:
        # Unless the dtype is known, two or four bytes for a pixel may be channels or one wider number.
        is_certain = bool(explicit_keys.dtype or list_dtype) or channel_count in (1, 3)
    return RawPixelLayout(dtype, channel_count, height, width) if is_certain else None


def _get_dimension(record: Example, candidate_keys: Sequence[str]) -> int | None:
    """Returns the first positive integer that one of `candidate_keys` holds by itself."""
    for key in candidate_keys:
        if record.get_kind(key) == "int64":
            values = record.get_values(key)
            if len(values) == 1 and values[0] > 0:
                return values[0]
    return None


def _parse_serialized_tensor(data: bytes) -> np.ndarray | None:
    """Returns the HWC array that `tf.io.serialize_tensor` wrote, or None if `data` is something else."""
    header = _TENSOR_HEADER.match(data)
    dtype = header and _TENSOR_DTYPES.get(header[1][0])
    if not header or not dtype:
        return None
    shape = [_decode_varint(size) for size in header.groups()[1:] if size]
    if len(data) - header.end() != np.prod(shape, dtype=object) * np.dtype(dtype).itemsize:
        return None
    return np.atleast_3d(np.frombuffer(data, dtype, offset=header.end()).reshape(shape).copy())


def _decode_varint(data: bytes) -> int:
    return sum((byte & 0x7F) << (7 * index) for index, byte in enumerate(data))
