"""Generates datasets in random layouts and table dialects. A scan must give the ground truth or raise an error.

`pytest -s` prints how many raise one. TFSHARD_DRAWS sets the number of datasets.
"""

import csv
import io
import json
import os
import random
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from beam_jobs import TfshardError
from tests.beam_jobs.scan_helpers import scan_labels, write_empty_files

DATASET_COUNT = int(os.environ.get("TFSHARD_DRAWS", 500))
CLASS_SETS = [
    ["cat", "dog", "emu"],
    ["sea", "lion", "sea lion"],
    ["bus", "car", "train"],
    ["0", "1"],
    ["0", "1", "2", "3"],
    ["1", "2", "3"],
    ["Müsli", "寿司", "fish, fried"],
]
SPLIT_NAMES = {"train": ["train", "Training"], "validation": ["val", "valid"], "test": ["test", "Testing"]}
LAYOUTS = ["flat", "flat", "sites", "splits", "splits", "classes", "splits/classes", "classes/splits"]


@dataclass
class Image:
    split: str
    label: str
    path: str = ""


class Column(NamedTuple):
    header: str
    cells: Sequence


class GeneratedSource(NamedTuple):
    kind: str
    ground_truth: dict[str, tuple[str, str]]  # each path's split and label
    options: dict


def generate_images(rng):
    classes = rng.choice(CLASS_SETS)
    splits = ["train", *rng.sample(["validation", "test"], rng.randint(0, 2))]
    images = [Image(split, label) for split in splits for label in classes for _ in range(rng.randint(2, 4))]
    rng.shuffle(images)
    return images


def assign_paths(rng, images, layout):
    """Sets each image's path. Returns whether the file names are unique across directories."""
    split_names = {split: rng.choice(names) for split, names in SPLIT_NAMES.items()}
    stem_format = rng.choice(["{}", "{:04d}", "img_{}", "photo ({})", "{:x}f"])
    wrapper = rng.choice(["", "", "data/"])
    counts_per_directory = layout != "flat" and rng.random() < 0.3
    first_number = rng.choice([0, 1])
    file_counts = Counter()
    for image in images:
        directory = {
            "flat": "",
            "sites": f"site_{rng.choice('abc')}/",
            "splits": f"{split_names[image.split]}/",
            "classes": f"{image.label}/",
            "splits/classes": f"{split_names[image.split]}/{image.label}/",
            "classes/splits": f"{image.label}/{split_names[image.split]}/",
        }[layout]
        counter_key = directory if counts_per_directory else ""
        image.path = f"{wrapper}{directory}{stem_format.format(first_number + file_counts[counter_key])}.jpg"
        file_counts[counter_key] += 1
    return not counts_per_directory


def generate_file_column(rng, images, has_unique_names, is_simple):
    path_formats = [lambda path: path, lambda path: "/mnt/" + path, lambda path: path.replace("/", "\\")]
    name_formats = [os.path.basename, lambda path: os.path.basename(path).removesuffix(".jpg")]
    if has_unique_names:
        path_formats += name_formats * 2
    elif not is_simple:
        path_formats += name_formats
    format_path = rng.choice(path_formats)
    headers = ["file", "filename", "image_id", "Image", "path"]
    header = rng.choice(headers if is_simple else [*headers, "Datei", "id"])
    return Column(header, [format_path(image.path) for image in images])


def generate_distractors(rng, row_count, last_header):
    """Returns groups of columns that hold neither files nor labels nor splits."""
    rows = range(row_count)
    flags = [rng.randint(0, 1) for _ in rows]
    first_number = rng.randint(0, 1)
    row_numbers = range(first_number, first_number + row_count)
    return [
        [Column(rng.choice(["row", "nr", "index", "n" if last_header == "id" else ""]), row_numbers)],
        [Column("uid", rng.sample(row_numbers, row_count))],
        [Column("indoor", flags), Column("outdoor", [1 - flag for flag in flags])],
        [Column("blurry", [rng.randint(0, 1) for _ in rows])],
        [Column("fold", [index % 3 for index in rows])],
        [Column("score", [round(rng.random(), 3) for _ in rows])],
        [Column("age", [rng.randint(1, 30) for _ in rows])],
        [Column("site", [rng.choice(["north", "south"]) for _ in rows])],
        [Column("note", [rng.choice(["", "ok", 'says "hi"', "a, b; c"]) for _ in rows])],
    ]


def generate_columns(rng, images, has_unique_names, has_labels, has_splits, is_simple):
    """A simple table has usual headers and no distractors."""
    columns = [generate_file_column(rng, images, has_unique_names, is_simple)]
    if has_labels:
        headers = ["label", "Class", "category"]
        header = rng.choice(headers if is_simple else [*headers, "Tier", "finding"])
        columns.append(Column(header, [image.label for image in images]))
    last_header = columns[-1].header
    if has_splits:
        columns.append(Column(rng.choice(["split", "subset"]), [SPLIT_NAMES[image.split][0] for image in images]))
    distractors = generate_distractors(rng, len(images), last_header)
    if not is_simple:
        columns += [column for group in rng.sample(distractors, rng.randint(1, 3)) for column in group]
    if rng.random() < 0.5:
        rng.shuffle(columns)
    return columns


def serialize_table(rng, columns, needs_header):
    header = [column.header for column in columns]
    rows = list(zip(*(column.cells for column in columns), strict=True))
    dialect = rng.choice([",", ",", ";", "\t", "|", " ", "json"])
    if dialect == "json":
        return "\n".join(json.dumps(dict(zip(header, row, strict=True))) for row in rows)
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    newline = rng.choice(["\n", "\r\n"])
    text = io.StringIO()
    writer = csv.writer(
        text, delimiter=dialect, quoting=csv.QUOTE_ALL if dialect == " " else quoting, lineterminator=newline
    )
    text.write(rng.choice(["", "", "Exported 2024" + newline * 2]))
    if rng.random() < 0.8 or needs_header:
        writer.writerow(header)
    writer.writerows(rows)
    return text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))


def generate_source(rng, root):
    """Writes images to `root/src`, and any tables to `root`."""
    images = generate_images(rng)
    layout = rng.choice(LAYOUTS)
    has_unique_names = assign_paths(rng, images, layout)
    write_empty_files(root / "src", *(image.path for image in images))
    ground_truth = {image.path: (image.split, image.label) for image in images}
    is_simple = rng.random() < 0.4
    if "/" in layout:
        return GeneratedSource("directories", ground_truth, {})

    has_labels = layout != "classes"
    has_table_per_split = rng.random() < 0.4
    has_splits = not has_table_per_split and layout != "splits"
    images_by_table = {"table": images}
    if has_table_per_split:
        images_by_table = {split: [image for image in images if image.split == split] for split in SPLIT_NAMES}
    tables = {}
    for name, table_images in images_by_table.items():
        if table_images:
            columns = generate_columns(rng, table_images, has_unique_names, has_labels, has_splits, is_simple)
            # Without a header, the only cell besides the file is read as its label.
            tables[f"{name}.csv"] = serialize_table(rng, columns, needs_header=len(columns) == 2 and not has_labels)
    write_empty_files(root, tables)
    options = {"labels": [root / name for name in tables]}
    return GeneratedSource("simple tables" if is_simple else "hard tables", ground_truth, options)


def test_scan_gives_the_ground_truth_or_an_error(tmp_path):
    source_counts = Counter()
    error_counts = Counter()
    for seed in range(DATASET_COUNT):
        root = tmp_path / str(seed)
        source = generate_source(random.Random(seed), root)
        source_counts[source.kind] += 1
        try:
            assert scan_labels(root / "src", **source.options).labels == source.ground_truth, f"seed {seed}"
        except TfshardError:
            error_counts[source.kind] += 1
        shutil.rmtree(root)
    print({kind: f"{error_counts[kind]} errors in {count}" for kind, count in source_counts.items()})
    assert error_counts["simple tables"] < 0.03 * source_counts["simple tables"]
    assert error_counts["directories"] < 0.15 * source_counts["directories"]
