"""The tf.data script that a user would write to resize Kaggle's shards. TensorFlow's kernels run on every core.

    python tfrecords_peer.py antialias|area SOURCE OUTPUT SIZE

`antialias` resizes as tfshard does. `area` is TensorFlow's fastest method that also averages when it downscales.
"""

import os
import sys
from pathlib import Path

import tensorflow as tf

FEATURE_SPEC = {
    "image": tf.io.FixedLenFeature([], tf.string),
    "id": tf.io.FixedLenFeature([], tf.string),
    "class": tf.io.FixedLenFeature([], tf.int64),
}
RESIZE_OPTIONS = {"antialias": {"antialias": True}, "area": {"method": "area"}}
RECORDS_PER_SHARD = 1024


def resize_record(payload, method, size):
    record = tf.io.parse_single_example(payload, FEATURE_SPEC)
    image = tf.image.resize(tf.io.decode_jpeg(record["image"], channels=3), [size, size], **RESIZE_OPTIONS[method])
    jpeg = tf.io.encode_jpeg(tf.saturate_cast(image + 0.5, tf.uint8), quality=95)
    return jpeg, record["id"], record["class"]


def serialize_example(image, record_id, label):
    example = tf.train.Example()
    feature = example.features.feature
    feature["image"].bytes_list.value.append(image)
    feature["id"].bytes_list.value.append(record_id)
    feature["class"].int64_list.value.append(label)
    return example.SerializeToString()


def main(method, source, output, size):
    os.makedirs(output)
    payloads = tf.data.TFRecordDataset(sorted(map(str, Path(source).rglob("*.tfrec"))))
    rows = payloads.map(
        lambda payload: resize_record(payload, method, int(size)), tf.data.AUTOTUNE, deterministic=False
    )
    for shard_index, columns in enumerate(rows.batch(RECORDS_PER_SHARD).prefetch(2).as_numpy_iterator()):
        with tf.io.TFRecordWriter(f"{output}/{shard_index}.tfrec") as writer:
            for row in zip(*columns, strict=True):
                writer.write(serialize_example(*row))


if __name__ == "__main__":
    main(*sys.argv[1:])
