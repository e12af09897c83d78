"""Writes TFRecord files as TensorFlow and its tools do."""

import io
import itertools
from collections import defaultdict

import numpy as np
import tensorflow as tf
from PIL import Image

from tests.helpers import convert_quietly, make_image, read_records


def to_example_feature(value):
    values = value if isinstance(value, list) else [value]
    if values and isinstance(values[0], bytes | str):
        return {"bytes_list": {"value": [item if isinstance(item, bytes) else item.encode() for item in values]}}
    return {"float_list" if values and isinstance(values[0], float) else "int64_list": {"value": values}}


def write_tfrecord(path, rows, compression=""):
    """Writes one Example for each of `rows`, which are dicts of Python values."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for row in rows:
            features = {key: to_example_feature(value) for key, value in row.items()}
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
    return path


def make_kaggle_rows(id_prefix, count=4, label_key="class", **extra_values):
    """Row N has the id `id_prefix` + N and, unless `label_key` is None, the label N % 2."""
    ids = [f"{id_prefix}{index}" for index in range(count)]
    rows = [{"image": make_image(id), "id": id, **extra_values} for id in ids]
    return [row | {label_key: index % 2} for index, row in enumerate(rows)] if label_key else rows


def make_detection_row(name, *objects):
    """Uses the Object Detection API's keys. An object is its label, its class name, ymin, xmin, ymax and xmax."""
    object_keys = ("class/label", "class/text", "bbox/ymin", "bbox/xmin", "bbox/ymax", "bbox/xmax")
    row = {"image/encoded": make_image(name, (20, 40)), "image/height": 20, "image/width": 40, "image/filename": name}
    return row | {f"image/object/{key}": [item[index] for item in objects] for index, key in enumerate(object_keys)}


def encode_png(pixels):
    buffer = io.BytesIO()
    Image.fromarray(np.asarray(pixels, np.uint8)).save(buffer, "PNG")
    return buffer.getvalue()


def read_targets(report):
    """Returns each id's split and target, as Python values."""

    def to_builtin(value):
        if isinstance(value, dict):
            return {key: to_builtin(item) for key, item in value.items()}
        return np.round(value, 3).tolist()

    return {record.id: (split, to_builtin(record.label)) for split, record in read_records(report)}


def convert_with_interpretation(source, error, index, **options):
    """Converts with the arguments of one interpretation of an `AmbiguousInputError`."""
    suggested_options = defaultdict(list)
    for flag, value in itertools.batched(error.interpretations[index].arguments, 2, strict=True):
        suggested_options[flag.removeprefix("--")].append(value)
    return convert_quietly(source, **suggested_options, overwrite=True, **options)
