"""The suite `spatial`: detection and segmentation against a pool script, and the scan of a source of COCO's size."""

import functools
import itertools
import json
import os
import random
from typing import NamedTuple

from PIL import Image, ImageDraw

from tests.benchmarks.harness import (
    Harness,
    build_script_command,
    format_memory,
    format_seconds,
    format_speedup,
    measure_command,
    print_header,
    print_row,
)
from tests.benchmarks.inputs import list_jpegs
from tests.helpers import make_image, write_tree

IMAGE_COUNT = 11_010
COCO_IMAGE_COUNT = 120_000  # as in train2017
BOXES_PER_IMAGE = 860_000 / COCO_IMAGE_COUNT
POLYGON_VERTEX_COUNT = 23  # with which 860,000 annotations take about the 450 MB of COCO's file


def make_polygon(rng, width, height):
    """Returns the vertices of a random, roughly circular polygon that is clipped to the image."""
    center = complex(rng.uniform(0, width), rng.uniform(0, height))
    radius = rng.uniform(0.05, 0.4) * min(width, height)
    vertices = []
    for index in range(POLYGON_VERTEX_COUNT):
        direction = 1j ** (4 * index / POLYGON_VERTEX_COUNT)
        point = center + radius * rng.uniform(0.8, 1) * direction
        x = min(max(point.real, 0), width)
        y = min(max(point.imag, 0), height)
        vertices.append((round(x, 2), round(y, 2)))
    return vertices


def make_coco_annotation(rng, annotation_id, images, categories):
    image = rng.choice(images)
    vertices = make_polygon(rng, image["width"], image["height"])
    xs, ys = zip(*vertices, strict=True)
    box_width = round(max(xs) - min(xs), 2)
    box_height = round(max(ys) - min(ys), 2)
    return {
        "segmentation": [list(itertools.chain.from_iterable(vertices))],
        "area": box_width * box_height,
        "iscrowd": 0,
        "bbox": [min(xs), min(ys), box_width, box_height],
        "image_id": image["id"],
        "category_id": rng.choice(categories)["id"],
        "id": annotation_id,
    }


def write_coco(directory, image_sizes):
    """`image_sizes` has each image's width and height, by its file name. The annotations are streamed to the file."""
    rng = random.Random(0)
    images = [
        {"id": index, "file_name": name, "width": width, "height": height}
        for index, (name, (width, height)) in enumerate(image_sizes.items())
    ]
    categories = [{"id": 2 * index + 1, "name": f"class {index}"} for index in range(80)]
    with open(directory / "instances.json", "w") as file:
        file.write(f'{{"images": {json.dumps(images)}, "categories": {json.dumps(categories)}, "annotations": [')
        for annotation_id in range(round(BOXES_PER_IMAGE * len(images))):
            if annotation_id:
                file.write(",")
            file.write(json.dumps(make_coco_annotation(rng, annotation_id, images, categories)))
        file.write("]}")


def write_masks(directory, image_sizes, has_palette):
    """Writes palette masks like those of VOC, with an ignored border around each shape, or else binary masks."""
    rng = random.Random(0)
    (directory / "masks").mkdir()
    for name, size in image_sizes.items():
        mask = Image.new("P" if has_palette else "L", size)
        for _ in range(3):
            fill_value = rng.randint(1, 20) if has_palette else 255
            ImageDraw.Draw(mask).polygon(make_polygon(rng, *size), fill_value, outline=255)
        if has_palette:
            mask.putpalette(random.Random(0).randbytes(768))
        mask.save(directory / "masks" / name.replace(".jpg", ".png"))


def build_annotated_source(harness: Harness, input_name, photos, image_count):
    """Returns a source of hard links to `photos`, annotated as `ANNOTATION_WRITERS` says for `input_name`."""

    def write_source(directory):
        (directory / "images").mkdir(parents=True)
        read_size = functools.cache(lambda photo: Image.open(photo).size)
        image_sizes = {}
        for index, photo in zip(range(image_count), itertools.cycle(photos)):
            name = f"{index:012d}.jpg"
            os.link(photo, directory / "images" / name)
            image_sizes[name] = read_size(photo)
        ANNOTATION_WRITERS[input_name](directory, image_sizes)

    return harness.inputs.build_once(input_name, write_source)


class Case(NamedTuple):
    target_kind: str  # the first argument of spatial_peers.py
    input_name: str
    size: int | None = None


ANNOTATION_WRITERS = {
    "boxes": write_coco,
    "coco": write_coco,
    "palette-masks": functools.partial(write_masks, has_palette=True),
    "binary-masks": functools.partial(write_masks, has_palette=False),
}
CASES = {
    "COCO boxes, kept": Case("boxes", "boxes"),
    "COCO boxes, to 256": Case("boxes", "boxes", 256),
    "palette masks, kept": Case("masks", "palette-masks"),
    "palette masks, to 256": Case("masks", "palette-masks", 256),
    "black-and-white masks, kept": Case("masks", "binary-masks"),
}
SCAN_CASE_NAME = "scanning 120,000 images with 860,000 boxes"


def run_conversion_case(harness: Harness, name, case: Case):
    source = build_annotated_source(harness, case.input_name, list_jpegs(harness.inputs["flowers"]), IMAGE_COUNT)
    peer_command = build_script_command("spatial_peers.py", case.target_kind, source, harness.output_directory)
    tfshard_command = harness.build_convert_command(source)
    if case.size:
        peer_command.append(case.size)
        tfshard_command.append(f"--size={case.size}")
    peer, tfshard = harness.compare_commands({"peer": peer_command, "tfshard": tfshard_command}).values()
    print_row(
        name,
        format_seconds(tfshard),
        format_seconds(peer),
        format_speedup(tfshard, peer),
        f"{tfshard.cpu_utilization:.0%}",
        format_memory(tfshard),
        format_memory(peer),
    )


def run_scan_case(harness: Harness):
    # Several files, because a file system limits the hard links to one.
    blank_images = {f"blank-{index}.jpg": make_image(size=(480, 640)) for index in range(4)}
    blank_directory = harness.inputs.build_once("blank", lambda directory: write_tree(directory, blank_images))
    source = build_annotated_source(harness, "coco", list_jpegs(blank_directory), COCO_IMAGE_COUNT)
    measurement = measure_command(harness.build_convert_command(source, "--preview"), harness.output_directory)
    json_megabytes = (source / "instances.json").stat().st_size / 1e6
    print_header("Job", "JSON", "Time", "Peak MB")
    print_row(SCAN_CASE_NAME, f"{json_megabytes:.0f} MB", format_seconds(measurement, 1), format_memory(measurement))


def run_suite(harness: Harness):
    print_header(
        f"{IMAGE_COUNT:,} flowers with", "tfshard", "Pool script", "Ratio", "Cores busy", "Peak MB", "Peer's MB"
    )
    for name, case in harness.select_cases(CASES):
        run_conversion_case(harness, name, case)
    if harness.is_selected(SCAN_CASE_NAME):
        run_scan_case(harness)
