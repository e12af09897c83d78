"""The suite `splits`: the cost of a sampled split, of an update and of planning, and the recall of near-duplicates."""

import os
import shutil
import statistics

import numpy as np
from PIL import Image

from schemas import duplicates
from schemas.images.options import ImageOptions
from schemas.images.preprocess import preprocess_image
from tests.beam_jobs.test_duplicates import count_near_duplicates, make_near_duplicates
from tests.benchmarks.conversion import build_pool_command
from tests.benchmarks.harness import PYTHON, Harness, format_memory, measure_command, print_header, print_row

SAMPLING_FLAG = "--validation=0.2"
# Each case is the name of an input, followed by flags.
SAMPLING_CASES = {
    "sampling 3,670 flowers to 192": ("flowers", "--size=192"),
    "sampling 36,700 flowers to 192": ("flowers10x", "--size=192"),
    "sampling 3,670 flowers kept": ("flowers",),
    "sampling 60,000 CIFAR records": ("cifar",),
}
UPDATE_CASES = {
    "updating 36,700 flowers to 192": ("flowers10x", "--size=192"),
    "updating 36,700 flowers kept": ("flowers10x",),
}
POOL_CASE_NAME = "the sampled flowers beside the pool script"
PLANNING_SAMPLE_COUNTS = {"planning 100,000 records": 100_000, "planning 1,000,000 records": 1_000_000}
NEAR_DUPLICATE_CASE_NAME = "finding near-duplicates"


def print_relative_time(name, seconds, baseline_seconds):
    print_row(name, f"{seconds:.2f} s", f"{baseline_seconds:.2f} s", f"{seconds / baseline_seconds:.0%}")


def run_sampling_case(harness: Harness, name, input_name, *flags):
    """Compares a conversion with a sampled split to the same one without."""
    command = harness.build_convert_command(harness.inputs[input_name], *flags)
    baseline, sampled = harness.compare_commands({"baseline": command, "sampled": [*command, SAMPLING_FLAG]}).values()
    print_relative_time(name, sampled.seconds, baseline.seconds)


def run_pool_case(harness: Harness):
    commands = {
        "tfshard": harness.build_convert_command(harness.inputs["flowers"], "--size=192", SAMPLING_FLAG),
        "pool": build_pool_command(harness),
    }
    tfshard, pool = harness.compare_commands(commands).values()
    print_relative_time(POOL_CASE_NAME, tfshard.seconds, pool.seconds)


def run_update_case(harness: Harness, name, input_name, *flags):
    """Compares an update to the first conversion. Each round adds 1% of new images, which are others mirrored."""
    original_source = harness.inputs[input_name]
    photos = sorted(original_source.glob("*/*"), key=lambda photo: photo.name)
    source = harness.directory / "growing"
    shutil.rmtree(source, ignore_errors=True)
    shutil.copytree(original_source, source, copy_function=os.symlink)
    command = harness.build_convert_command(source, *flags, SAMPLING_FLAG)
    first_conversion = measure_command(command, harness.output_directory)

    added_count = len(photos) // 100
    update_seconds = []
    for round_index in range(harness.rounds):
        start = round_index * added_count
        for photo in photos[start : start + added_count]:
            mirrored = Image.open(photo).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            mirrored.save(source / photo.parent.name / f"new-{photo.name}", quality=90)
        update_seconds.append(measure_command(command).seconds)
    shutil.rmtree(source)
    print_relative_time(name, statistics.median(update_seconds), first_conversion.seconds)


def find_group_ids(images, size):
    """Returns the near-duplicate group of each encoded image, as a conversion to `size` would find it."""
    thumbnails = [preprocess_image(image, ImageOptions(size), with_thumbnail=True).thumbnail for image in images]
    thumbnail_rows = np.array([np.frombuffer(data, np.uint8) for data in thumbnails])
    distinct_hashes = np.arange(1, len(images) + 1)
    return duplicates.find_duplicate_groups(distinct_hashes, thumbnail_rows)


def run_near_duplicate_case(harness: Harness):
    """Prints the recall for each kind of copy, and how many of the unchanged photos are grouped with another."""
    photos = harness.inputs.list_original_photos()
    sampled_photos = photos[::4]
    originals = [path.read_bytes() for path in sampled_photos]
    print_header("Copy", "Found, size kept", "Found at 192")
    variants_by_photo = [make_near_duplicates(Image.open(path).convert("RGB")) for path in sampled_photos]
    for name in variants_by_photo[0]:
        copies = [variants[name] for variants in variants_by_photo]
        hit_rate_texts = []
        for size in (None, 192):
            original_groups, copy_groups = find_group_ids(originals + copies, size).reshape(2, -1)
            hit_rate_texts.append(f"{np.mean(original_groups == copy_groups):.1%}")
        print_row(name, *hit_rate_texts)
    print_header("Images", "Count", "In a group")
    print_row("the photos", len(photos), count_near_duplicates([path.read_bytes() for path in photos]))


def run_suite(harness: Harness):
    print_header("Job", "Time", "Compared with", "Ratio")
    for name, case in harness.select_cases(SAMPLING_CASES):
        run_sampling_case(harness, name, *case)
    if harness.is_selected(POOL_CASE_NAME):
        run_pool_case(harness)
    for name, case in harness.select_cases(UPDATE_CASES):
        run_update_case(harness, name, *case)

    print_header("Job", "Time", "Peak MB")
    for name, sample_count in harness.select_cases(PLANNING_SAMPLE_COUNTS):
        measurement = measure_command([PYTHON, "-m", "tests.benchmarks.measure_planning", sample_count])
        print_row(name, f"{float(measurement.stdout):.1f} s", format_memory(measurement))

    if harness.is_selected(NEAR_DUPLICATE_CASE_NAME):
        run_near_duplicate_case(harness)
