"""Parses and decodes the fields of records, as their `FieldSpec`s describe. Only this module interprets `Codec`.

Most fields are decoded for a whole chunk of records by `parse_chunk`. `decode_record_fields` decodes the others.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from readers.tfdata.blocks import SerializedRecord
from schemas.features.base import Codec, FieldSpec

ID_FIELD = FieldSpec("id", "string")
_IMAGE_FIELD = FieldSpec("image", "string")
_HEIGHT_FIELD = FieldSpec("height", "int64")
_WIDTH_FIELD = FieldSpec("width", "int64")

# Rough estimates for the cache's memory budget
_BYTES_PER_VALUE = 64
_TYPICAL_ROW_COUNT = 8  # of a variable-length field


class RecordTensors(NamedTuple):
    """One record, or a chunk or batch of records if every tensor has a leading dimension."""

    image: tf.Tensor  # the stored bytes until they are decoded, then HWC pixels
    image_size: tf.Tensor  # int32 (height, width)
    global_index: tf.Tensor  # the index among all records of the dataset
    values: dict[str, Any]  # by `FieldSpec.key`

    def with_values(self, values: Mapping[str, Any]) -> RecordTensors:
        """Returns a copy in which `values` replace those with the same keys."""
        return self._replace(values={**self.values, **values})


def parse_chunk(chunk: SerializedRecord, fields: Sequence[FieldSpec]) -> RecordTensors:
    """Parses several records. A variable-length field is padded to its longest value in the chunk."""
    parsed_fields = [_IMAGE_FIELD, _HEIGHT_FIELD, _WIDTH_FIELD, *fields]
    tensors = tf.io.parse_example(chunk.payload, {field.key: _get_parsing_spec(field) for field in parsed_fields})
    image_size = tf.cast(tf.stack([tensors[_HEIGHT_FIELD.key], tensors[_WIDTH_FIELD.key]], axis=1), tf.int32)
    values = {}
    for field in fields:
        tensor = tensors[field.key]
        values[field.key] = _to_multi_hot(tensor, field) if field.codec is Codec.MULTI_HOT else tensor
    return RecordTensors(tensors[_IMAGE_FIELD.key], image_size, chunk.global_index, values)


def needs_record_decoding(field: FieldSpec) -> bool:
    """Returns whether `parse_chunk` leaves the field encoded, because its decoder takes one record at a time."""
    return field.codec is Codec.PNG


def decode_record_fields(record: RecordTensors, fields: Sequence[FieldSpec]) -> RecordTensors:
    """Decodes the fields of one record that are still encoded: PNGs, and those of `serialize_variable_fields`."""
    values = {}
    for field in fields:
        value = record.values[field.key]
        if needs_record_decoding(field) and value.dtype == tf.string:
            values[field.key] = tf.io.decode_png(value, channels=1)
        elif has_variable_length(field) and value.shape.rank == 0:
            values[field.key] = tf.ensure_shape(tf.io.parse_tensor(value, field.dtype), field.shape)
    return record.with_values(values)


def serialize_variable_fields(record: RecordTensors, fields: Sequence[FieldSpec]) -> RecordTensors:
    """Serializes each variable-length field of one record to a string, so that all records have the same shapes."""
    variable_fields = filter(has_variable_length, fields)
    return record.with_values(
        {field.key: tf.io.serialize_tensor(record.values[field.key]) for field in variable_fields}
    )


def cast_to_output_dtypes(record: RecordTensors, fields: Sequence[FieldSpec]) -> RecordTensors:
    return record.with_values(
        {field.key: tf.cast(record.values[field.key], field.output_dtype) for field in fields if field.output_dtype}
    )


def has_variable_length(field: FieldSpec) -> bool:
    """Returns whether the parsed field's first dimension varies between records."""
    return None in field.shape and field.codec is not Codec.MULTI_HOT


def get_padding_value(field: FieldSpec, dtype: tf.DType) -> tf.Tensor:
    return tf.constant("") if dtype == tf.string else tf.cast(field.padding, dtype)


def estimate_decoded_bytes(field: FieldSpec, pixel_count: int) -> int:
    """Estimates the memory that the field takes in one cached record whose image has `pixel_count` pixels."""
    match field.codec:
        case Codec.PNG:
            return pixel_count
        case Codec.MULTI_HOT:
            return tf.float32.size * (field.class_count or 0)
        case Codec.NONE:
            row_count = _TYPICAL_ROW_COUNT if has_variable_length(field) else 1
            return row_count * _BYTES_PER_VALUE


def _get_parsing_spec(field: FieldSpec) -> Any:
    dtype = tf.as_dtype(field.dtype)
    if field.codec is Codec.MULTI_HOT:
        return tf.io.VarLenFeature(dtype)
    if has_variable_length(field):
        padding = get_padding_value(field, dtype)
        return tf.io.FixedLenSequenceFeature(field.shape[1:], dtype, allow_missing=True, default_value=padding)
    return tf.io.FixedLenFeature(field.shape, dtype)


def _to_multi_hot(labels: tf.SparseTensor, field: FieldSpec) -> tf.Tensor:
    """Converts the class indices of a chunk to one multi-hot row for each record."""
    indices = tf.stack([labels.indices[:, 0], labels.values], axis=1)
    ones = tf.ones_like(labels.values, tf.float32)
    multi_hot = tf.scatter_nd(indices, ones, [labels.dense_shape[0], field.class_count])
    return tf.ensure_shape(multi_hot, [None, field.class_count])
