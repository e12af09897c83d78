"""Compares the encoding of Examples and the TFRecord framing with TensorFlow's, in both directions."""

import io

import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from schemas import example, tfrecord

SHAPE_KEYS = ("height", "width", "channels")
RESERVED_KEYS = ("image", "id", *SHAPE_KEYS)

int64_values = st.integers(-(2**63), 2**63 - 1)
# The sizes include those at which a varint length grows to 2 and to 3 bytes.
byte_strings = st.binary(max_size=300) | st.integers(16_200, 16_500).map(bytes)
# These keys sort before "id", between "id" and "image", and after "image".
boundary_keys = st.sampled_from(["a", "i", "id2", "image/a", "label", "z"])
feature_keys = boundary_keys | st.text(min_size=1).filter(lambda key: key not in RESERVED_KEYS)
given_records = given(
    image=byte_strings,
    shape=st.tuples(int64_values, int64_values, int64_values),
    record_id=st.text(),
    integer_features=st.dictionaries(feature_keys, st.lists(int64_values, max_size=3), max_size=3),
)


def build_tensorflow_example(image, shape, record_id, integer_features):
    message = tf.train.Example()
    feature_map = message.features.feature
    feature_map["image"].bytes_list.value.append(image)
    feature_map["id"].bytes_list.value.append(record_id.encode())
    shape_features = {key: [size] for key, size in zip(SHAPE_KEYS, shape, strict=True)}
    for key, values in (shape_features | integer_features).items():
        feature_map[key].int64_list.CopyFrom(tf.train.Int64List(value=values))
    return message


def parse_payloads(data):
    return list(tfrecord.read_payloads(io.BytesIO(data).read))


@given_records
def test_tensorflow_parses_encoded_records(image, shape, record_id, integer_features):
    fields = tuple(example.encode_integers(key, values) for key, values in integer_features.items())
    payload = b"".join(example.encode_record_parts(image, shape, record_id, fields, cache_template=True))
    assert tf.train.Example.FromString(payload) == build_tensorflow_example(image, shape, record_id, integer_features)

    feature_specs = {"image": tf.io.FixedLenFeature([], tf.string), "width": tf.io.FixedLenFeature([], tf.int64)}
    parsed = tf.io.parse_single_example(payload, feature_specs)
    assert parsed["image"].numpy() == image
    assert parsed["width"].numpy() == shape[1]


@given_records
def test_decode_record_parses_tensorflow_examples(image, shape, record_id, integer_features):
    payload = build_tensorflow_example(image, shape, record_id, integer_features).SerializeToString()
    record = example.decode_record(payload)
    assert record.image == image
    assert record.shape == shape
    assert record.id == record_id
    assert {key: list(record.get_integers(key)) for key in integer_features} == integer_features


@given(payloads=st.lists(byte_strings, max_size=5))
def test_framing_matches_tensorflow(tmp_path, payloads):
    path = tmp_path / "records"
    with tf.io.TFRecordWriter(str(path)) as writer:
        for payload in payloads:
            writer.write(payload)
    assert parse_payloads(path.read_bytes()) == payloads

    framed_records, _ = tfrecord.frame_records(payloads)
    assert framed_records == path.read_bytes()
    path.write_bytes(framed_records)
    assert list(tf.data.TFRecordDataset(str(path)).as_numpy_iterator()) == payloads


def test_every_flipped_bit_is_detected():
    record = b"".join(tfrecord.frame_record(b"a payload"))
    for offset in range(len(record)):
        expected_code = "damaged_length" if offset < tfrecord.HEADER_BYTES else "checksum_mismatch"
        for bit in range(8):
            damaged_record = bytearray(record)
            damaged_record[offset] ^= 1 << bit
            with pytest.raises(tfrecord.CorruptRecordError) as caught:
                parse_payloads(damaged_record)
            assert caught.value.code == expected_code


def test_every_truncation_is_detected():
    record = b"".join(tfrecord.frame_record(b"a payload"))
    for size in range(1, len(record)):
        with pytest.raises(tfrecord.CorruptRecordError) as caught:
            parse_payloads(record[:size])
        assert caught.value.code == "truncated"
