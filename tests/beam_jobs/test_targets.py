"""Multi-label and regression targets, and the columns of `--columns`, from tables and from arrays."""

import json
import math

import numpy as np
import pytest
import tensorflow_datasets as tfds
from pytest import param

import readers
from tests.beam_jobs.scan_helpers import get_scan_error, get_suggested_options, scan_samples, write_empty_files
from tests.helpers import convert_quietly, get_convert_error, read_records, write_tree

tfds.core.utils.gcs_utils._is_gcs_disabled = True
FILES = ["a.jpg", "b.jpg", "c.jpg", "d.jpg"]
IMAGES = np.zeros((4, 5, 5), np.uint8)


def get_values(annotated, feature_name=None):
    """Returns each sample's value of a feature, by default of the target, in the source's order."""
    return annotated.samples.values[feature_name or annotated.schema.target.name].tolist()


def get_class_names(annotated):
    classes = annotated.schema.target.classes
    return [sorted(classes[index] for index in class_indices) for class_indices in get_values(annotated)]


def format_table(header, cells):
    """Returns a tab-separated table with one of `cells` for each of `FILES`."""
    return "\n".join("\t".join(row) for row in zip(["file", *FILES], [header, *cells], strict=True))


@pytest.fixture
def write_source(tmp_path):
    """Writes a table and its images, and returns the arguments that select them."""

    def write_files(text, files=FILES):
        write_tree(tmp_path, {"t.csv": text})
        return {"source": write_empty_files(tmp_path / "src", *files), "labels": tmp_path / "t.csv"}

    return write_files


@pytest.mark.parametrize(
    "text",
    [
        *(
            param(format_table("tags", [f"sky{separator}sea", "sea", "", f"sun{separator}sky"]), id=repr(separator))
            for separator in ("|", ";", ",", ", ", " ", " | ")
        ),
        param(format_table("labels", ["['sky', 'sea']", '["sea"]', "[]", "['sun','sky']"]), id="list-literals"),
        param("file,sky,sea,sun\na.jpg,1,1,0\nb.jpg,0,1,0\nc.jpg,0,0,0\nd.jpg,1,0,1\n", id="multi-hot"),
        param("sky sea sun\na.jpg 1 1 -1\nb.jpg -1 1 -1\nc.jpg -1 -1 -1\nd.jpg 1 -1 1\n", id="signs"),
        param("file,label\na.jpg,sky\na.jpg,sea\nb.jpg,sea\nc.jpg,\nd.jpg,sun\nd.jpg,sky\n", id="repeated-rows"),
    ],
)
def test_multi_label_formats(write_source, text):
    annotated = scan_samples(**write_source(text), multi_label=True)
    assert get_class_names(annotated) == [["sea", "sky"], ["sea"], [], ["sky", "sun"]]


@pytest.mark.parametrize(
    "text",
    [
        param(format_table("label", ["sky|sea", "sea", "sky", "sea|sky"]), id="bars"),
        param(format_table("Target", ["16 0", "7 1 2", "5", "1"]), id="integers"),
        param("file,sky,sea\na.jpg,1,1\nb.jpg,0,1\nc.jpg,1,1\nd.jpg,1,0\n", id="multi-hot"),
        param("file,label\na.jpg,sky\na.jpg,sea\nb.jpg,sea\nc.jpg,sky\nd.jpg,sky\n", id="repeated-rows"),
    ],
)
def test_many_images_with_several_labels_suggest_multi_label(write_source, text):
    arguments = write_source(text)
    error = get_scan_error(**arguments)
    assert error.code == "possible_multi_label"
    assert get_suggested_options(error)[0] == {"multi_label": True}
    assert len(get_class_names(scan_samples(**arguments, multi_label=True))[0]) == 2


def test_multi_hot_columns_keep_their_order(write_source):
    annotated = scan_samples(**write_source("file,z,unused,a\na.jpg,1,0,1\nb.jpg,0,0,1\n", FILES[:2]), multi_label=True)
    assert annotated.schema.target.classes == ("z", "unused", "a")
    assert get_values(annotated) == [(0, 2), (2,)]


def test_labels_of_repeated_rows_keep_their_spaces(write_source):
    arguments = write_source("file,label\na.jpg,sea lion\na.jpg,rock\nb.jpg,rock\n", FILES[:2])
    assert get_class_names(scan_samples(**arguments, multi_label=True)) == [["rock", "sea lion"], ["rock"]]


def test_indicator_column_with_0_and_minus_1_is_an_error(write_source):
    error = get_scan_error(**write_source("file,x,z\na.jpg,1,0\nb.jpg,-1,1\nc.jpg,0,1\nd.jpg,0,1"), multi_label=True)
    assert error.code == "uncertain_indicator"
    assert "line 3" in str(error)


@pytest.mark.parametrize(
    "cells",
    [
        param(["1234.5", "-2", ".25", "1e1"], id="decimal-point"),
        param(["1234,5", "-2", "0,25", "10"], id="decimal-comma"),
        param(["1,234.5", "−2", "0.25", "10"], id="thousands-comma"),
        param(["1.234,5", "-2,0", "0,250", "10"], id="thousands-point"),
        param(["1\u00a0234,50", "-2", "0,25", "１０"], id="thousands-space"),
    ],
)
def test_number_formats(write_source, cells):
    annotated = scan_samples(**write_source(format_table("age", cells)), target="Age")
    assert get_values(annotated) == [[1234.5], [-2], [0.25], [10]]


@pytest.mark.parametrize(
    ("cells", "code", "detail"),
    [
        param(["1,234", "5", "6", "7"], "ambiguous_decimal_mark", "line 2", id="ambiguous-comma"),
        param(["1.5", "2,5", "6", "7"], "invalid_number", "line 3: '2,5'", id="mixed-decimal-marks"),
        param(["1", "2", "3 kg", "4"], "invalid_number", "line 4: '3 kg'", id="unit"),
        param(["1", "2", "3", "1e99"], "number_too_large", "line 5: 1e99", id="overflow"),
        param(["1", "", "3", "4"], "too_many_rejected", "lacks a number", id="empty"),
    ],
)
def test_invalid_number_is_an_error(write_source, cells, code, detail):
    error = get_scan_error(**write_source(format_table("age", cells)), target="age")
    assert error.code == code
    assert detail in str(error)


def test_fractional_labels_suggest_regression(write_source):
    arguments = write_source(format_table("label", ["0.5", "1.5", "2", "3.25"]))
    options = get_suggested_options(get_scan_error(**arguments))[0]
    assert get_values(scan_samples(**arguments, **options)) == [[0.5], [1.5], [2], [3.25]]


@pytest.mark.parametrize(
    ("cells", "dtype", "expected"),
    [
        param(["1", "20", "-3", "4.0"], "int64", [1, 20, -3, 4], id="integers"),
        param(["1,5", "2", "3", "4"], "float32", [1.5, 2, 3, 4], id="decimals"),
        param(["1", "", "NA", "4"], "float32", [1, math.nan, math.nan, 4], id="integers-with-gaps"),
        param(["007", "8", "9", "10"], "string", ["007", "8", "9", "10"], id="leading-zeros"),
        param(["123456789", "", "9", "10"], "string", ["123456789", "", "9", "10"], id="too-long-for-float32"),
        param(["left", "", "é", "4"], "string", ["left", "", "é", "4"], id="text"),
    ],
)
def test_stored_column_gets_a_lossless_dtype(write_source, cells, dtype, expected):
    text = format_table("kind\tmore", [f"{'xy'[index % 2]}\t{cell}" for index, cell in enumerate(cells)])
    annotated = scan_samples(**write_source(text), columns="more")
    assert annotated.schema.target.classes == ("x", "y")
    assert annotated.schema.columns[0].dtype == dtype
    np.testing.assert_equal(get_values(annotated, "more"), expected)
    assert any("no value in the column more" in note for note in annotated.diagnostics.notes) == ("" in cells)


@pytest.mark.parametrize(("name", "code"), [("age", "column_not_found"), ("height", "reserved_column_name")])
def test_column_that_cannot_be_stored_is_an_error(write_source, name, code):
    error = get_scan_error(**write_source(format_table("label\theight", ["x\t1"] * 4)), columns=name)
    assert error.code == code
    assert repr(name) in str(error)


@pytest.mark.parametrize(
    ("target_options", "key", "stored_value", "decoded_value", "absent_value"),
    [
        param({"target": ["w", "h"]}, "target", [2.5, 1], [2.5, 1], [math.nan] * 2, id="regression"),
        param({"multi_label": True, "label_column": "tags"}, "labels", [0, 1], [1, 1], [], id="multi-label"),
    ],
)
def test_target_and_columns_are_stored_updated_and_read_by_tfds(
    tmp_path, target_options, key, stored_value, decoded_value, absent_value
):
    rows = [f"{number}.jpg,x|y,{number},2.5,{30 + number},s{number}" for number in range(1, 9)]
    tables = {"train.csv": "\n".join(["file,tags,h,w,age,site", *rows]), "test.csv": "file,age,site\nt.jpg,99,far"}
    write_tree(tmp_path, tables)
    source = write_tree(tmp_path / "src", *(f"train/{number}.jpg" for number in range(1, 9)), "test/t.jpg")
    options = {"labels": [tmp_path / name for name in tables], "columns": "age,site", "validation": 0.25}
    options |= target_options

    report = convert_quietly(source, **options)
    assert report["splits"] == {"train": 6, "validation": 2, "test": 1}
    assert readers.verify("src", deep=True)["ok"]
    assert report["columns"] == {"age": "integers", "site": "text"}
    first_record = next(record for _, record in read_records(report) if record.id == "train/1.jpg")
    assert first_record.label.tolist() == decoded_value

    examples = tfds.as_numpy(tfds.builder_from_directory(report["output"]).as_dataset("all"))
    values = {example["id"].decode(): (example[key].tolist(), example["age"], example["site"]) for example in examples}
    assert values["train/1.jpg"] == (stored_value, 31, b"s1")
    np.testing.assert_equal(values["test/t.jpg"], (absent_value, 99, b"far"))

    assert convert_quietly(source, **options)["status"] == "up to date"
    assert json.dumps(convert_quietly(source, preview=True, **options))
    write_tree(tmp_path, {"test.csv": "file,age,site\nt.jpg,99,near"})
    assert convert_quietly(source, **options)["kept_shards"] == 2
    assert "columns: was" in str(get_convert_error(source, **options | {"columns": "age"}))


def test_multi_hot_array_suggests_multi_label(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, x=IMAGES, y=np.array([[1, 0, 1], [0, 0, 0], [0, 1, 1], [1, 0, 0]]), class_names=["p", "q", "r"])
    options = get_suggested_options(get_scan_error(path))[0]
    assert get_class_names(scan_samples(path, **options)) == [["p", "r"], [], ["q", "r"], ["p"]]


@pytest.mark.parametrize("targets", [param(np.arange(4) / 2, id="1d"), param(np.arange(8).reshape(4, 2) / 4, id="2d")])
def test_float_array_suggests_regression(tmp_path, targets):
    path = tmp_path / "a.npz"
    np.savez(path, x_train=IMAGES, y_train=targets, x_test=IMAGES[:1], x_val=IMAGES[:1], y_val=targets[3:])
    values = get_values(scan_samples(path, **get_suggested_options(get_scan_error(path))[0]))
    assert values[:4] == targets.reshape(4, -1).tolist()
    assert math.isnan(values[4][0])
    assert values[5] == values[3]
