"""The script that a user would write for boxes or masks, on every core. It checks and stores the same as tfshard.

python spatial_peers.py boxes|masks SOURCE OUTPUT [SIZE]
"""

import io
import json
import multiprocessing
import os
import random
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import tensorflow as tf
from peers import CORE_COUNT, SHARD_COUNT, write_shard
from PIL import Image


def create_image_example(path, size):
    """Decodes an image and resizes it if `size` is set. Returns an Example with it, and the image's original size."""
    data = path.read_bytes()
    image = Image.open(io.BytesIO(data))
    image.load()
    original_size = image.size
    if size:
        image = image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR)
        buffer = io.BytesIO()
        image.save(buffer, "JPEG", quality=95)
        data = buffer.getvalue()
    example = tf.train.Example()
    feature = example.features.feature
    feature["image"].bytes_list.value.append(data)
    feature["id"].bytes_list.value.append(path.name.encode())
    feature["height"].int64_list.value.append(image.height)
    feature["width"].int64_list.value.append(image.width)
    return example, original_size


def list_box_samples(source):
    """Returns each image's path, its annotated size, and its boxes as (x, y, width, height, label, is_crowd)."""
    coco = json.loads((source / "instances.json").read_text())
    labels_by_category = {category["id"]: label for label, category in enumerate(coco["categories"])}
    boxes_by_image = defaultdict(list)
    for annotation in coco["annotations"]:
        label = labels_by_category[annotation["category_id"]]
        boxes_by_image[annotation["image_id"]].append((*annotation["bbox"], label, annotation["iscrowd"]))
    return [
        (source / "images" / image["file_name"], (image["width"], image["height"]), boxes_by_image[image["id"]])
        for image in coco["images"]
    ]


def generate_box_examples(samples, size):
    for path, (width, height), boxes in samples:
        example, original_size = create_image_example(path, size)
        assert original_size == (width, height)
        feature = example.features.feature
        for x, y, box_width, box_height, label, is_crowd in boxes:
            ymin = max(y / height, 0)
            xmin = max(x / width, 0)
            ymax = min((y + box_height) / height, 1)
            xmax = min((x + box_width) / width, 1)
            if ymax > ymin and xmax > xmin:
                feature["objects/bbox"].float_list.value.extend((ymin, xmin, ymax, xmax))
                feature["objects/label"].int64_list.value.append(label)
                feature["objects/is_crowd"].int64_list.value.append(is_crowd)
        yield example.SerializeToString()


def list_mask_samples(source):
    """Returns each image's path and that of its mask."""
    return [(path, source / "masks" / f"{path.stem}.png") for path in sorted((source / "images").iterdir())]


def generate_mask_examples(samples, size):
    """Unlike tfshard, it knows the masks' encoding in advance, and counts no pixels."""
    for path, mask_path in samples:
        example, original_size = create_image_example(path, size)
        mask = Image.open(mask_path)
        assert mask.size == original_size
        mask_values = np.asarray(mask.resize((size, size), Image.Resampling.NEAREST) if size else mask)
        class_indices = mask_values if mask.mode == "P" else mask_values // 255
        buffer = io.BytesIO()
        Image.fromarray(class_indices).save(buffer, "PNG")
        example.features.feature["mask"].bytes_list.value.append(buffer.getvalue())
        yield example.SerializeToString()


def main(target_kind, source, output, size_text=None):
    list_samples, generate_examples = {
        "boxes": (list_box_samples, generate_box_examples),
        "masks": (list_mask_samples, generate_mask_examples),
    }[target_kind]
    size = int(size_text) if size_text else None
    samples = list_samples(Path(source))
    random.Random(0).shuffle(samples)
    os.makedirs(output)
    with multiprocessing.get_context("fork").Pool(CORE_COUNT) as pool:
        tasks = [
            (f"{output}/{index}.tfrecord", generate_examples, samples[index::SHARD_COUNT], size)
            for index in range(SHARD_COUNT)
        ]
        pool.starmap(write_shard, tasks, chunksize=1)


if __name__ == "__main__":
    main(*sys.argv[1:])
