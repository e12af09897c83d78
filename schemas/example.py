"""Encodes and decodes `tf.train.Example` messages without TensorFlow.

The encoder writes protobuf's wire format directly, which avoids building a message for each record. Its bytes equal
those of protobuf's deterministic serialization. The decoder uses the protobuf library, which it imports lazily.
"""

import functools
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

type Shape = tuple[int, int, int]  # height, width and channel count
SHAPE_KEYS = ("height", "width", "channels")
RESERVED_KEYS = ("image", "id", *SHAPE_KEYS)  # every record has these

# The tags of the length-delimited protobuf fields: field_number << 3 | 2.
_FEATURES_TAG = b"\x0a"  # Example.features
_MAP_ENTRY_TAG = b"\x0a"  # Features.feature
_MAP_KEY_TAG = b"\x0a"
_MAP_VALUE_TAG = b"\x12"
_BYTES_LIST_TAG = b"\x0a"  # Feature.bytes_list
_FLOAT_LIST_TAG = b"\x12"  # Feature.float_list
_INT64_LIST_TAG = b"\x1a"  # Feature.int64_list
_LIST_VALUE_TAG = b"\x0a"  # the `value` of each of those lists


class EncodedField(NamedTuple):
    """One entry of an Example's map. `encoded` is the serialized entry, which includes the key."""

    key: bytes
    encoded: bytes


def _encode_varint(value: int) -> bytes:
    value &= 2**64 - 1  # two's complement for a negative value
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def _encode_delimited(tag: bytes, content: bytes, trailing_size: int = 0) -> bytes:
    """Encodes a length-delimited field. Its length includes `trailing_size` more bytes, which the caller appends."""
    return tag + _encode_varint(len(content) + trailing_size) + content


def _encode_map_entry(key: bytes, feature: bytes, trailing_size: int = 0) -> bytes:
    entry = _encode_delimited(_MAP_KEY_TAG, key) + _encode_delimited(_MAP_VALUE_TAG, feature, trailing_size)
    return _encode_delimited(_MAP_ENTRY_TAG, entry, trailing_size)


def _encode_packed_list(key: str, list_tag: bytes, packed_values: bytes) -> EncodedField:
    encoded_key = key.encode()
    value_list = _encode_delimited(_LIST_VALUE_TAG, packed_values) if packed_values else b""
    return EncodedField(encoded_key, _encode_map_entry(encoded_key, _encode_delimited(list_tag, value_list)))


@functools.lru_cache(1024)
def _encode_bytes_prefix(key: bytes, value_size: int) -> bytes:
    """Encodes a map entry with one bytes value, up to where the value starts."""
    value_list = _encode_delimited(_LIST_VALUE_TAG, b"", value_size)
    return _encode_map_entry(key, _encode_delimited(_BYTES_LIST_TAG, value_list, value_size), value_size)


def encode_integers(key: str, values: Iterable[int]) -> EncodedField:
    return _encode_packed_list(key, _INT64_LIST_TAG, b"".join(map(_encode_varint, values)))


def encode_floats(key: str, values: Sequence[float]) -> EncodedField:
    return _encode_packed_list(key, _FLOAT_LIST_TAG, struct.pack(f"<{len(values)}f", *values))


def encode_bytes(key: str, value: bytes) -> EncodedField:
    encoded_key = key.encode()
    return EncodedField(encoded_key, _encode_bytes_prefix(encoded_key, len(value)) + value)


def encode_bytes_list(key: str, values: Iterable[bytes]) -> EncodedField:
    encoded_key = key.encode()
    value_list = b"".join([_encode_delimited(_LIST_VALUE_TAG, value) for value in values])
    return EncodedField(encoded_key, _encode_map_entry(encoded_key, _encode_delimited(_BYTES_LIST_TAG, value_list)))


def join_fields(encoded_fields: Sequence[bytes]) -> bytes:
    """Returns the serialized Example whose map entries are the given `EncodedField.encoded` values."""
    header = _encode_delimited(_FEATURES_TAG, b"", sum(map(len, encoded_fields)))
    return b"".join([header, *encoded_fields])


class _RecordTemplate(NamedTuple):
    """A serialized Example, with sorted keys, from which the bytes of the id and of the image are left out."""

    before_id: bytes
    before_image: bytes
    after_image: bytes


@functools.lru_cache(4096)
def _encode_shape(shape: Shape) -> tuple[EncodedField, ...]:
    return tuple(encode_integers(key, [size]) for key, size in zip(SHAPE_KEYS, shape, strict=True))


def _build_template(id_size: int, image_size: int, shape: Shape, fields: tuple[EncodedField, ...]) -> _RecordTemplate:
    before_id = before_image = after_image = b""
    for key, encoded in sorted(fields + _encode_shape(shape)):
        if key > b"image":
            after_image += encoded
        elif key > b"id":
            before_image += encoded
        else:
            before_id += encoded
    before_id += _encode_bytes_prefix(b"id", id_size)
    before_image += _encode_bytes_prefix(b"image", image_size)
    trailing_size = id_size + len(before_image) + image_size + len(after_image)
    return _RecordTemplate(_encode_delimited(_FEATURES_TAG, before_id, trailing_size), before_image, after_image)


_get_cached_template = functools.lru_cache(4096)(_build_template)


def encode_record_parts(
    image: bytes, shape: Shape, record_id: str, fields: tuple[EncodedField, ...], cache_template: bool
) -> tuple[bytes, ...]:
    """Returns the parts whose concatenation is the record's Example. `image` is the second to last, and is not copied.

    Set `cache_template` if many records have equal `fields`, as they do with class labels.
    """
    encoded_id = record_id.encode()
    get_template = _get_cached_template if cache_template else _build_template
    before_id, before_image, after_image = get_template(len(encoded_id), len(image), shape, fields)
    return before_id, encoded_id, before_image, image, after_image


@functools.cache
def _get_example_class() -> Any:
    """Defines `tf.train.Example` in a private descriptor pool, so that it cannot conflict with TensorFlow's."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field_proto = descriptor_pb2.FieldDescriptorProto
    repeated = field_proto.LABEL_REPEATED
    file_proto = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")

    feature = file_proto.message_type.add(name="Feature")
    feature.oneof_decl.add(name="kind")
    for field_number, kind in enumerate(("bytes", "float", "int64"), 1):
        value_list = file_proto.message_type.add(name=kind.title())
        value_list.field.add(name="value", number=1, label=repeated, type=f"TYPE_{kind.upper()}")
        feature.field.add(name=f"{kind}_list", number=field_number, type_name=f".{kind.title()}", oneof_index=0)

    features = file_proto.message_type.add(name="Features")
    map_entry = features.nested_type.add(name="FeatureEntry", options={"map_entry": True})
    map_entry.field.add(name="key", number=1, type=field_proto.TYPE_STRING)
    map_entry.field.add(name="value", number=2, type_name=".Feature")
    features.field.add(name="feature", number=1, label=repeated, type_name=".Features.FeatureEntry")
    file_proto.message_type.add(name="Example").field.add(name="features", number=1, type_name=".Features")

    pool = descriptor_pool.DescriptorPool()
    pool.Add(file_proto)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


class StoredRecord(NamedTuple):
    """A parsed record of a tfshard dataset. Its image is still encoded."""

    image: bytes
    shape: Shape
    id: str
    feature_map: Any = None  # the Example's map from key to Feature, from which each feature decodes its keys

    def get_integers(self, key: str) -> Sequence[int]:
        return self.feature_map[key].int64_list.value

    def get_floats(self, key: str) -> Sequence[float]:
        return self.feature_map[key].float_list.value

    def get_bytes(self, key: str) -> bytes:
        return self.feature_map[key].bytes_list.value[0]


def decode_record(payload: bytes) -> StoredRecord:
    """Parses a record that tfshard wrote, and so has all of `RESERVED_KEYS`."""
    feature_map = _get_example_class().FromString(payload).features.feature
    height, width, channels = [feature_map[key].int64_list.value[0] for key in SHAPE_KEYS]
    image = feature_map["image"].bytes_list.value[0]
    record_id = feature_map["id"].bytes_list.value[0].decode()
    return StoredRecord(image, (height, width, channels), record_id, feature_map)


class Example:
    """A parsed Example that any tool wrote. Iterating yields its keys, and it is falsy if it has none."""

    def __init__(self, feature_map: Any) -> None:
        self._feature_map = feature_map

    @classmethod
    def from_bytes(cls, payload: bytes) -> Example:
        """Returns an Example without keys if `payload` cannot be parsed."""
        from google.protobuf.message import DecodeError

        try:
            return cls(_get_example_class().FromString(payload).features.feature)
        except DecodeError:
            return cls({})

    def __iter__(self) -> Iterator[str]:
        return iter(self._feature_map)

    def __len__(self) -> int:
        return len(self._feature_map)

    def get_kind(self, key: str) -> str:
        """Returns `bytes`, `float` or `int64`, or `empty` if `key` is absent or has no list."""
        list_name = self._feature_map[key].WhichOneof("kind") if key in self._feature_map else None
        return list_name.removesuffix("_list") if list_name else "empty"

    def get_values(self, key: str) -> Sequence[Any]:
        """Returns the values of `key`, or no values if it is absent or has no list."""
        if key not in self._feature_map:  # indexing a protobuf map would insert the key
            return ()
        feature = self._feature_map[key]
        list_name = feature.WhichOneof("kind")
        return getattr(feature, list_name).value[:] if list_name else ()
