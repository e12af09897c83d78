"""Opens, verifies and updates the datasets in `format_*`, which earlier releases wrote. Never regenerate them."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import readers
from schemas.hashing import compute_checksum
from tests.helpers import convert_quietly, get_convert_error, read_labels, read_records, write_tree

FORMAT_1_DATASET = Path(__file__).with_name("format_1")
FORMAT_2_DATASETS = Path(__file__).with_name("format_2")  # one subdirectory for each kind of target


@pytest.fixture
def format_1_copy(tmp_path):
    return shutil.copytree(FORMAT_1_DATASET, tmp_path / "out")


def read_manifest_json(directory):
    return json.loads((directory / "manifest.json").read_text())


def edit_manifest(directory, **changes):
    (directory / "manifest.json").write_text(json.dumps(read_manifest_json(directory) | changes))


def load_first_images(directory):
    images, _ = next(iter(readers.load(directory)))
    return images


def test_format_1_is_verified_read_and_loaded():
    assert readers.verify(FORMAT_1_DATASET, deep=True)["ok"]
    records = read_records({"output": FORMAT_1_DATASET, "splits": readers.info(FORMAT_1_DATASET).splits})
    assert {record.id: (split, record.label, record.image[3, 5].tolist()) for split, record in records} == {
        "train/cat/1.png": ("train", 0, [10, 20, 30]),
        "train/dog/2.jpg": ("train", 1, [128, 128, 128]),
        "test/4.png": ("test", -1, [1, 2, 3]),
    }
    assert load_first_images(FORMAT_1_DATASET).shape == (2, 4, 6, 3)


def test_format_1_is_updated_unless_records_would_be_lost(format_1_copy, tmp_path):
    buffer = io.BytesIO()
    Image.new("RGB", (6, 4)).save(buffer, "PNG")
    png_data = buffer.getvalue()
    source = write_tree(
        tmp_path / "pets", dict.fromkeys(["train/cat/1.png", "test/4.png", "train/dog/5.png"], png_data)
    )
    source_id = compute_checksum(ascii(str(source)).encode())  # as if the dataset had been converted from this path
    edit_manifest(format_1_copy, source={"name": "pets", "id": source_id})
    error = get_convert_error(source, output=format_1_copy)
    assert error.code == "records_removed"
    assert "1 records: train/dog/2.jpg" in str(error)

    write_tree(source, {"train/dog/2.jpg": png_data})
    labels = read_labels(convert_quietly(source, output=format_1_copy))
    assert len(labels) == 4
    assert labels["train/dog/2.jpg"] == ("train", "dog")
    assert read_manifest_json(format_1_copy)["format_version"] == 2
    assert readers.verify(format_1_copy, deep=True)["ok"]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        pytest.param("value_range", [0, 1], id="value range"),
        pytest.param("classes", ["dog", "cat"], id="class order"),
        pytest.param("shape", [6, 4, 3], id="shape"),
    ],
)
def test_verify_detects_an_edited_format_1_manifest(format_1_copy, key, value):
    edit_manifest(format_1_copy, **{key: value})
    assert not readers.verify(format_1_copy)["ok"]


@pytest.mark.parametrize(
    ("kind", "expected_target"),
    [
        pytest.param("label", 1, id="classification"),
        pytest.param("labels", [0, 1], id="multi-label"),
        pytest.param("numbers", [2.5], id="regression"),
        pytest.param("boxes", {"boxes": [[3, 1, 6, 4]], "labels": [1]}, id="detection"),
        pytest.param("mask", np.full((4, 6, 1), 2), id="segmentation"),
    ],
)
def test_format_2_is_verified_read_and_loaded(kind, expected_target):
    directory = FORMAT_2_DATASETS / kind
    assert readers.verify(directory, deep=True)["ok"]
    records = {record.id: record for record in readers.records(directory)}
    assert {record_id: record.image[3, 5, 0] for record_id, record in records.items()} == {"1.png": 10, "2.png": 20}
    np.testing.assert_equal(records["2.png"].label, expected_target)
    assert load_first_images(directory).shape == (2, 4, 6, 3)
