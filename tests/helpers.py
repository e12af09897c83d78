"""Helpers that tests of every package share."""

import io
import json
import os
import socket
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import beam_jobs
import readers

ROOT = Path(__file__).resolve().parent.parent
TFSHARD = [sys.executable, "-m", "beam_jobs"]


def get_real_data_path(path=""):
    """Returns a path in the directory of real inputs that TFSHARD_TEST_DATA names, or skips the test."""
    directory = os.environ.get("TFSHARD_TEST_DATA")
    if not directory:
        pytest.skip("needs real inputs, in the directory that TFSHARD_TEST_DATA names")
    return Path(directory, path)


def make_image(seed=0, size=(24, 32), format="JPEG", **options):
    """Returns an encoded smooth image that differs for each seed."""
    coarse = np.random.default_rng(zlib.crc32(ascii(seed).encode())).integers(0, 256, (3, 3, 3), np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(coarse).resize(size[::-1], Image.Resampling.BICUBIC).save(buffer, format, **options)
    return buffer.getvalue()


def write_tree(root, *paths, **options):
    """Writes an image at each of `paths`. An item that is a dict maps paths to their text or bytes."""
    for item in paths:
        contents = item if isinstance(item, dict) else {item: make_image(item, **options)}
        for path, content in contents.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def write_pets(root, images_per_class=6, **options):
    return write_tree(
        root, *(f"{name}/{index}.jpg" for name in ("cat", "dog") for index in range(images_per_class)), **options
    )


def write_cifar(root, counts=(("data_batch_1.bin", 30), ("test_batch.bin", 10)), names="abc"):
    """Writes batches in CIFAR-10's binary layout. Returns the HWC pixels and the label of each id."""
    root.mkdir(parents=True, exist_ok=True)
    (root / "batches.meta.txt").write_text("\n".join(names) + "\n\n")
    rng = np.random.default_rng(0)
    expected = {}
    for file, count in counts:
        images = rng.integers(0, 256, (count, 32, 32, 3), np.uint8)
        labels = np.arange(count) % len(names)
        planes = images.transpose(0, 3, 1, 2).reshape(count, -1)
        np.column_stack([labels.astype(np.uint8), planes]).tofile(root / file)
        expected |= {f"{file}#{row}": (images[row], labels[row]) for row in range(count)}
    return expected


def convert_quietly(source, **options):
    return beam_jobs.convert(source, quiet=True, **options)


def get_convert_error(source, **options):
    with pytest.raises(beam_jobs.TfshardError) as caught:
        convert_quietly(source, **options)
    return caught.value


def read_rejection_codes(report):
    """Returns the code of each id in the dataset's `rejected.jsonl`."""
    lines = Path(report["output"], "rejected.jsonl").read_text().splitlines()
    return {entry["id"]: entry["code"] for entry in map(json.loads, lines)}


def read_records(report):
    return [(split, record) for split in report["splits"] for record in readers.records(report["output"], split)]


def read_labels(report):
    """Returns each id's split and class, read back from the shards."""
    classes = [*report["classes"], None]
    return {record.id: (split, classes[record.label]) for split, record in read_records(report)}


def get_ignored_counts(report):
    return {reason: ignored["count"] for reason, ignored in report["ignored"].items()}


def read_files(directory, pattern="*"):
    paths = (path for path in Path(directory).rglob(pattern) if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def list_shard_files(directory):
    return sorted(Path(directory).glob("*.tfrecord-*"))


def flip_bit(path, offset, bit=0):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1 << bit
    path.write_bytes(data)


def compute_psnr(first, second):
    mean_squared_error = np.mean((np.asarray(first, float) - np.asarray(second, float)) ** 2)
    return 10 * np.log10(255**2 / max(mean_squared_error, 1e-9))


def run_process(*command, **options):
    return subprocess.run([*map(str, command)], capture_output=True, text=True, **{"timeout": 300, **options})


def run_tfshard(*arguments, **options):
    return run_process(*TFSHARD, *arguments, **options)


def run_python(code, *arguments, **options):
    result = run_process(sys.executable, "-c", code, *arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
