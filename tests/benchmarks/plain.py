"""The plain script for each job that peers.py does not cover. Those that decode images use every core.

python plain.py JOB ARGUMENT...
"""

import gzip
import io
import multiprocessing
import os
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image, ImageOps

SHARD_COUNT = 8
BILINEAR = Image.Resampling.BILINEAR
RESIZERS_BY_FIT = {
    "stretch": lambda image, size: image.resize((size, size), BILINEAR),
    "crop": lambda image, size: ImageOps.fit(image, (size, size), BILINEAR),
    "pad": lambda image, size: ImageOps.pad(image, (size, size), BILINEAR),
    "shorter": lambda image, size: ImageOps.cover(image, (size, size), BILINEAR),
}
STATISTICS_SAMPLE_COUNT = 1800  # as many records as `tfshard inspect` decodes


def write_shard(path, samples):
    with tf.io.TFRecordWriter(path) as writer:
        for data, label in samples:
            example = tf.train.Example()
            feature = example.features.feature
            feature["image"].bytes_list.value.append(data)
            feature["label"].int64_list.value.append(label)
            writer.write(example.SerializeToString())


def preprocess_image(path, size="keep", fit="stretch", color="rgb", encoding=None):
    """Returns the bytes to store. The keyword parameters are tfshard's flags of the same names."""
    data = path.read_bytes()
    image = Image.open(io.BytesIO(data))
    image.load()
    if size == "keep":
        return data
    encoding = encoding or image.format
    image = RESIZERS_BY_FIT[fit](image.convert("L" if color == "gray" else "RGB"), int(size))
    if encoding == "raw":
        return image.tobytes()
    buffer = io.BytesIO()
    image.save(buffer, encoding, quality=95)
    return buffer.getvalue()


def convert_files(shard_path, labelled_files, options):
    write_shard(shard_path, ((preprocess_image(path, **options), label) for path, label in labelled_files))


def convert_directory(source, output, *flags):
    options = dict(flag.removeprefix("--").split("=") for flag in flags)
    class_directories = sorted(Path(source).iterdir())
    labelled_files = [
        (path, label) for label, directory in enumerate(class_directories) for path in directory.iterdir()
    ]
    random.Random(0).shuffle(labelled_files)
    os.makedirs(output, exist_ok=True)
    tasks = [
        (f"{output}/{index}.tfrecord", labelled_files[index::SHARD_COUNT], options) for index in range(SHARD_COUNT)
    ]
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        pool.starmap(convert_files, tasks, chunksize=1)


def convert_archive(source, output, *flags):
    unpacked_directory = f"{output}/unpacked"
    shutil.unpack_archive(source, unpacked_directory)
    convert_directory(unpacked_directory, output, *flags)
    shutil.rmtree(unpacked_directory)


def convert_arrays(images, labels, output):
    os.makedirs(output)
    order = np.random.permutation(len(labels))
    write_shard(f"{output}/0.tfrecord", ((images[index].tobytes(), labels[index]) for index in order))


def convert_npz(source, output):
    images, labels = np.load(source).values()
    convert_arrays(images, labels, output)


def convert_idx(source, output):
    image_data, label_data = (gzip.decompress(path.read_bytes()) for path in sorted(Path(source).iterdir()))
    images = np.frombuffer(image_data, np.uint8, offset=16).reshape(-1, 28 * 28)
    labels = np.frombuffer(label_data, np.uint8, offset=8)
    convert_arrays(images, labels, output)


def read_shards(directory):
    paths = [str(path) for path in Path(directory).glob("*.tfrecord-*")]
    return tf.data.TFRecordDataset(paths, num_parallel_reads=tf.data.AUTOTUNE)


def verify_dataset(directory):
    """Counts the records, for which TensorFlow checks each one's CRC."""
    print(int(read_shards(directory).batch(256).reduce(0, lambda count, batch: count + tf.size(batch))))


def inspect_dataset(directory):
    """Counts the distinct images, and computes each channel's mean and variance from a sample."""

    def compute_moments(data):
        return tf.nn.moments(tf.cast(tf.io.decode_jpeg(data), "float32"), [0, 1])

    feature_spec = {"image": tf.io.FixedLenFeature([], tf.string)}
    images = read_shards(directory).map(lambda record: tf.io.parse_single_example(record, feature_spec)["image"])
    moments = images.take(STATISTICS_SAMPLE_COUNT).map(compute_moments, tf.data.AUTOTUNE)
    image_hashes = {hash(image) for batch in images.batch(256).as_numpy_iterator() for image in batch}
    print(len(image_hashes), np.mean(list(moments.as_numpy_iterator()), axis=0))


JOBS = {
    "directory": convert_directory,
    "archive": convert_archive,
    "npz": convert_npz,
    "idx": convert_idx,
    "verify": verify_dataset,
    "inspect": inspect_dataset,
}

if __name__ == "__main__":
    JOBS[sys.argv[1]](*sys.argv[2:])
