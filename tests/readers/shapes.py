"""Synthetic datasets of rectangles, whose masks and boxes can be checked against their pixels."""

import json
from typing import NamedTuple

import numpy as np

from tests.helpers import convert_quietly, write_tree
from tests.schemas.image_helpers import encode_image

CLASSES = ["red", "green", "blue"]  # a rectangle saturates only the channel of its class
BACKGROUND_LEVEL = 60  # a gray, which distinguishes the image from black padding


class _Scene(NamedTuple):
    pixels: np.ndarray
    mask: np.ndarray  # 0 is the background, and class i has the value i + 1
    boxes_by_label: dict[int, list[int]]  # x, y, width, height


def _draw_scene(rng, height, width):
    """Draws at most one rectangle in each vertical third of an image, each of a different class."""
    scene = _Scene(np.full((height, width, 3), BACKGROUND_LEVEL, np.uint8), np.zeros((height, width), np.uint8), {})
    column_width = width // 3
    for column, label in enumerate(rng.permutation(3).tolist()):
        if rng.random() >= 0.7:
            continue
        box_width = int(rng.integers(6, column_width - 3))
        box_height = int(rng.integers(6, height // 2))
        x = column * column_width + int(rng.integers(column_width - 3 - box_width))
        y = int(rng.integers(height - box_height + 1))
        scene.pixels[y : y + box_height, x : x + box_width, label] = 255
        scene.mask[y : y + box_height, x : x + box_width] = label + 1
        scene.boxes_by_label[label] = [x, y, box_width, box_height]
    return scene


def convert_shapes_dataset(root, kind, count=24, size=None, **options):
    """Converts `count` images with the target `kind`, "masks" or "boxes", and returns the dataset's directory.

    Without `size`, the images have random sizes.
    """
    rng = np.random.default_rng(0)
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(CLASSES)]
    coco = {"images": [], "annotations": [], "categories": categories}
    files = {}
    for index in range(count):
        height, width = size or rng.integers(36, 90, 2).tolist()
        scene = _draw_scene(rng, height, width)
        files[f"src/{index}.png"] = encode_image(scene.pixels, "PNG")
        files[f"masks/{index}.png"] = encode_image(scene.mask, "PNG")
        coco["images"].append({"id": index, "file_name": f"{index}.png", "height": height, "width": width})
        for label, box in scene.boxes_by_label.items():
            coco["annotations"].append({"image_id": index, "category_id": label + 1, "bbox": box})
    write_tree(root, files)
    if kind == "masks":
        options["masks"] = root / "masks"
    else:
        options["boxes"] = write_tree(root, {"boxes.json": json.dumps(coco)}) / "boxes.json"
    return convert_quietly(root / "src", output=root / "out", shards=2, **options)["output"]
