"""The scripts that a user would write to give a classification dataset Model Garden's keys.

    python export_peers.py tfdata|pool DATASET OUTPUT

`tfdata` parses and encodes with TensorFlow's ops. `pool` gives each shard to a process.
"""

import itertools
import json
import multiprocessing
import sys
from pathlib import Path

import tensorflow as tf

BYTES_KEYS = ("image", "id")
INTEGER_KEYS = ("height", "width", "channels", "label")

# Module-level values, which the forked workers inherit.
peer_name = sys.argv[1]
dataset_directory = Path(sys.argv[2])
output_directory = Path(sys.argv[3])
manifest = json.loads((dataset_directory / "manifest.json").read_text())
class_names = [name.encode() for name in manifest["features"][0]["classes"]]


def serialize_example(source_id, image, file_name, height, width, channels, label):
    example = tf.train.Example()
    feature = example.features.feature
    feature["image/encoded"].bytes_list.value.append(image)
    feature["image/format"].bytes_list.value.append(b"png" if image.startswith(b"\x89PNG") else b"jpeg")
    feature["image/filename"].bytes_list.value.append(file_name)
    feature["image/source_id"].bytes_list.value.append(b"%d" % source_id)
    feature["image/height"].int64_list.value.append(height)
    feature["image/width"].int64_list.value.append(width)
    feature["image/channels"].int64_list.value.append(channels)
    feature["image/class/label"].int64_list.value.append(label)
    feature["image/class/text"].bytes_list.value.append(class_names[label])
    return example.SerializeToString()


def encode_pngs(raw_images):
    pixels = tf.reshape(tf.io.decode_raw(raw_images, tf.uint8), [-1, *manifest["shape"]])
    return tf.io.encode_png(pixels, compression=1)


def read_with_tfdata(shard_path):
    """Yields each record's values, in the order of `BYTES_KEYS` and `INTEGER_KEYS`."""
    feature_spec = {key: tf.io.FixedLenFeature([], tf.string) for key in BYTES_KEYS}
    feature_spec |= {key: tf.io.FixedLenFeature([], tf.int64) for key in INTEGER_KEYS}

    def parse_batch(payloads):
        columns = tf.io.parse_example(payloads, feature_spec)
        if manifest["raw"]:
            columns["image"] = encode_pngs(columns["image"])
        return tuple(columns[key] for key in feature_spec)

    batches = tf.data.TFRecordDataset(shard_path).batch(128).map(parse_batch, tf.data.AUTOTUNE).prefetch(2)
    for batch in batches.as_numpy_iterator():
        yield from zip(*(column.tolist() for column in batch), strict=True)


def read_with_protobuf(shard_path):
    """Yields the same as `read_with_tfdata`, for encoded images only."""
    for payload in tf.compat.v1.io.tf_record_iterator(shard_path):
        feature = tf.train.Example.FromString(payload).features.feature
        yield (
            *(feature[key].bytes_list.value[0] for key in BYTES_KEYS),
            *(feature[key].int64_list.value[0] for key in INTEGER_KEYS),
        )


def export_shard(shard_name, first_source_id):
    read_records = read_with_tfdata if peer_name == "tfdata" or manifest["raw"] else read_with_protobuf
    with tf.io.TFRecordWriter(str(output_directory / shard_name)) as writer:
        for source_id, values in enumerate(read_records(str(dataset_directory / shard_name)), first_source_id):
            writer.write(serialize_example(source_id, *values))


def main():
    shards = manifest["shards"]
    first_source_ids = itertools.accumulate((shard["count"] for shard in shards[:-1]), initial=1)
    tasks = list(zip((shard["name"] for shard in shards), first_source_ids, strict=True))
    output_directory.mkdir()
    if peer_name == "pool":
        with multiprocessing.get_context("fork").Pool() as pool:
            pool.starmap(export_shard, tasks, chunksize=1)
    else:
        for task in tasks:
            export_shard(*task)


if __name__ == "__main__":
    main()
