"""Converts a small dataset of each kind to export, and parses records with TensorFlow's own parser."""

from pathlib import Path

import numpy as np

import beam_jobs
from tests.beam_jobs.annotation_helpers import encode_image, make_coco_json, make_stripes
from tests.helpers import convert_quietly, make_image, write_cifar, write_tree

SPECIAL_CLASS_NAMES = ['say "hi", \\o/', "café 猫"]  # they need escaping in CSV and in protobuf's text format


def _convert_table(root, header, format_cells, **options):
    """Converts 12 train images, whose table cells are `format_cells(index)`, and 2 unlabelled test images."""
    rows = [f"{index}.jpg,{format_cells(index)}" for index in range(12)]
    write_tree(root, *(f"train/{index}.jpg" for index in range(12)), "test/b.jpg", "test/a.jpg")
    write_tree(root, {"train.csv": "\n".join([f"file,{header}", *rows])})
    return convert_quietly(root, labels=root / "train.csv", **options)


def _convert_classification(root):
    quoted_names = ['"' + name.replace('"', '""') + '"' for name in SPECIAL_CLASS_NAMES]
    return _convert_table(root, "label", lambda index: quoted_names[index % 2], validation=0.34, shards=2)


def _convert_multi_label(root):
    cells = ["a|c", "b", "", "a|b|c"]
    return _convert_table(root, "label", lambda index: cells[index % 4], multi_label=True, validation=0.34)


def _convert_regression(root):
    return _convert_table(root, "width,depth", lambda index: f"{index}.5,{-index}", target=["width", "depth"])


def _convert_folds_with_columns(root):
    def format_cells(index):
        return f"{'ab'[index % 2]},{index},{index}.25,é{index}"

    options = {"label_column": "label", "columns": "age,weight,site", "folds": 3, "shards": 2}
    return _convert_table(root, "label,age,weight,site", format_cells, **options)


def _convert_detection(root):
    boxes = [(1, 8, 6, 8, 12), (7, 0, 0, 32, 12)]
    boxes_by_filename = {f"{index}.jpg": boxes[: index % 3] for index in range(12)}
    categories = zip((1, 7), SPECIAL_CLASS_NAMES, strict=True)
    write_tree(root, *(f"images/{filename}" for filename in boxes_by_filename))
    write_tree(root, {"boxes.json": make_coco_json(boxes_by_filename, categories)})
    return convert_quietly(root, validation=0.34)


def _convert_segmentation(root):
    size = (24, 600)  # wider than the 512 pixels to which Model Garden's experiment pads masks
    masks = {f"masks/{index}.png": encode_image(make_stripes(0, 1 + index % 2, 255, size=size)) for index in range(12)}
    write_tree(root, *(f"images/{index}.jpg" for index in range(12)), masks, size=size)
    return convert_quietly(root, validation=0.34)


def _convert_gray(root):
    png_files = {f"{'ab'[index % 2]}/{index}.png": make_image(index, format="PNG") for index in range(6)}
    write_tree(root, png_files, *(f"a/{index}.jpg" for index in range(6)))
    return convert_quietly(root, color="gray", validation=0.34)


def _convert_16_bit(root):
    generator = np.random.default_rng(0)
    for index in range(12):
        pixels = generator.integers(0, 65536, (8, 6), np.uint16)
        write_tree(root, {f"{'ab'[index % 2]}/{index}.png": encode_image(pixels)})
    return convert_quietly(root, color="gray", validation=0.34)


def _convert_raw(root):
    write_cifar(root)
    return convert_quietly(root)


# Each function writes a source into the given directory, converts it, and returns the report.
CONVERTERS_BY_KIND = {
    "label": _convert_classification,
    "labels": _convert_multi_label,
    "numbers": _convert_regression,
    "folds": _convert_folds_with_columns,
    "boxes": _convert_detection,
    "masks": _convert_segmentation,
    "gray": _convert_gray,
    "deep": _convert_16_bit,
    "raw": _convert_raw,
}


def export_quietly(dataset, output, **options):
    return beam_jobs.export(dataset, output, quiet=True, **options)


def read_examples(directory, pattern="*"):
    """Returns each record of the files that match `pattern` as a dict of value lists, in the order of their names."""
    import tensorflow as tf

    paths = [str(path) for path in sorted(Path(directory).glob(f"{pattern}.tfrecord*"))]
    examples = []
    for payload in tf.data.TFRecordDataset(paths):
        features = tf.train.Example.FromString(payload.numpy()).features.feature
        examples.append({key: list(getattr(value, value.WhichOneof("kind")).value) for key, value in features.items()})
    return examples
