"""The suite `tfrecords`: resizing Kaggle-style shards against a tf.data script, and peak memory as one file grows."""

import functools
import gzip
import io
import itertools
from typing import NamedTuple

from PIL import Image

from schemas import example, tfrecord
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
from tests.benchmarks.inputs import warm_file_cache

CLASS_COUNT = 104
IMAGE_SIDE = 512
DISTINCT_IMAGE_COUNT = 1024


class SourceSpec(NamedTuple):
    record_count: int
    file_count: int = 1
    is_gzipped: bool = False


KAGGLE_SOURCE = SourceSpec(12_753, 16)  # like the train split of Kaggle's flower competition
TARGET_SIZES = {f"{IMAGE_SIDE} to {size}": size for size in (224, 64)}
MEMORY_SOURCES = {
    "memory, one file": SourceSpec(2_000),
    "memory, one file of ten times that": SourceSpec(20_000),
    "memory, one gzipped file": SourceSpec(2_000, is_gzipped=True),
    "memory, one gzipped file of ten times that": SourceSpec(20_000, is_gzipped=True),
}


@functools.cache
def make_square_jpeg(photo):
    image = Image.open(photo).convert("RGB").resize((IMAGE_SIDE, IMAGE_SIDE), Image.Resampling.BICUBIC)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=95)
    return buffer.getvalue()


def encode_framed_record(index, photo):
    fields = [
        example.encode_bytes("image", make_square_jpeg(photo)),
        example.encode_bytes("id", b"%09x" % index),
        example.encode_integers("class", [index % CLASS_COUNT]),
    ]
    payload = example.join_fields([field.encoded for field in fields])
    framed_record, _ = tfrecord.frame_records([payload])
    return framed_record


def build_source(harness: Harness, spec: SourceSpec):
    def write_source(directory):
        directory.mkdir()
        photos = itertools.cycle(harness.inputs.list_original_photos()[:DISTINCT_IMAGE_COUNT])
        for file_index in range(spec.file_count):
            path = directory / f"train{file_index:02d}.tfrec"
            with gzip.open(path, "wb", compresslevel=1) if spec.is_gzipped else open(path, "wb") as file:
                for record_index in range(file_index, spec.record_count, spec.file_count):
                    file.write(encode_framed_record(record_index, next(photos)))

    suffix = "-gzip" if spec.is_gzipped else ""
    input_name = f"kaggle-{spec.record_count}-{spec.file_count}{suffix}"
    return warm_file_cache(harness.inputs.build_once(input_name, write_source))


def run_resize_case(harness: Harness, name, size):
    source = build_source(harness, KAGGLE_SOURCE)
    commands = {
        method: build_script_command("tfrecords_peer.py", method, source, harness.output_directory, size)
        for method in ("antialias", "area")
    }
    commands["tfshard"] = harness.build_convert_command(source, f"--size={size}")
    antialias_peer, area_peer, tfshard = harness.compare_commands(commands).values()
    print_row(
        name,
        format_seconds(tfshard),
        format_seconds(antialias_peer),
        format_speedup(tfshard, antialias_peer),
        format_seconds(area_peer),
        format_speedup(tfshard, area_peer),
        format_memory(tfshard),
        format_memory(antialias_peer),
    )


def run_suite(harness: Harness):
    title = f"{KAGGLE_SOURCE.record_count:,} records"
    print_header(title, "tfshard", "tf.data", "Ratio", "By area", "Ratio", "Peak MB", "Peer's MB")
    for name, size in harness.select_cases(TARGET_SIZES):
        run_resize_case(harness, name, size)

    print_header("To 64", "File", "Time", "Peak MB")
    for name, spec in harness.select_cases(MEMORY_SOURCES):
        (path,) = build_source(harness, spec).iterdir()
        measurement = measure_command(harness.build_convert_command(path, "--size=64"), harness.output_directory)
        file_megabytes = path.stat().st_size / 1e6
        print_row(name, f"{file_megabytes:,.0f} MB", format_seconds(measurement, 1), format_memory(measurement))
