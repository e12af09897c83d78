"""`show`, `inspect`, `verify`, `info` and `ids` for multi-label, regression, segmentation and detection targets."""

import json

import numpy as np
import pytest
from PIL import Image

import readers
from beam_jobs.cli import reports
from tests.beam_jobs.annotation_helpers import make_coco_json
from tests.helpers import convert_quietly, make_image, write_tree
from tests.readers.inspection_helpers import decode_data_url, inspect_with_page
from tests.schemas.image_helpers import encode_image


@pytest.mark.parametrize(
    "dataset_fixture, class_count, caption",
    [
        pytest.param("tags", 3, "by2, by3", id="multi_label"),
        pytest.param("numbers", 0, "half 2.5, minus -5", id="regression"),
        pytest.param("masks", 4, "0, 1, 3", id="segmentation"),
        pytest.param("boxes", 3, "1 red, 1 blue", id="detection"),
    ],
)
def test_each_kind_of_target_is_verified_and_described(request, tmp_path, dataset_fixture, class_count, caption):
    directory = request.getfixturevalue(dataset_fixture)
    assert readers.verify(directory, deep=True)["ok"]
    assert readers.ids(directory) == [record.id for record in readers.records(directory)]
    info = readers.info(directory)
    assert len(info.classes) == class_count
    assert len(info.class_weights) == class_count

    report, page = inspect_with_page(directory, tmp_path)

    assert json.loads(json.dumps(report, allow_nan=False))["class_counts"] == info.class_counts
    assert f"Target: {report['target']}" in reports.format_inspect_report(report)
    assert caption in page.text
    assert len(page.sources) == sum(info.splits.values())
    assert all(f"{count:,}" in page.text for count in info.class_counts["train"])
    assert ("Class balance" in page.text) == (class_count > 0)
    assert ("Regression targets" in page.text) == (class_count == 0)
    assert ("Image sizes" in page.text) == (None in info.shape)


def test_each_regression_target_has_a_histogram(numbers):
    histograms = readers.inspect(numbers)["numbers"]
    assert histograms["minus"] == [{"from": value, "to": value, "records": 1} for value in range(-11, 1)]
    expected_counts, _ = np.histogram(np.arange(12) / 2, 24)
    assert [entry["records"] for entry in histograms["half"]] == expected_counts.tolist()
    assert histograms["half"][0]["from"] == 0
    assert histograms["half"][-1]["to"] == 5.5


@pytest.mark.parametrize(
    "option_name, annotation_path, is_filled",
    [
        pytest.param("masks", "masks", True, id="segmentation"),
        pytest.param("boxes", "boxes.json", False, id="detection"),
    ],
)
def test_targets_are_drawn_at_their_position(tmp_path, option_name, annotation_path, is_filled):
    """The image is gray, so every colored pixel was drawn. The object covers the lower right quadrant."""
    mask = np.zeros((400, 400), np.uint8)
    mask[200:, 200:] = 1
    source_files = {
        "src/a.png": encode_image(np.full((400, 400), 90, np.uint8), "PNG"),
        "masks/a.png": encode_image(mask, "PNG"),
        "boxes.json": make_coco_json({"a.png": [(1, 200, 200, 200, 200)]}, size=(400, 400)),
    }
    write_tree(tmp_path, source_files)
    directory = convert_quietly(tmp_path / "src", **{option_name: tmp_path / annotation_path})["output"]

    _, page = inspect_with_page(directory, tmp_path)
    (data_url,) = page.sources
    first_grid_cell = readers.show(directory).crop((6, 6, 230, 230))

    for image in (decode_data_url(data_url), first_grid_cell):
        pixels = np.asarray(image.resize((100, 100), Image.Resampling.BOX))
        is_colored = np.ptp(pixels, axis=2) > 20
        assert not is_colored[:40].any()
        assert not is_colored[:, :47].any()
        assert is_colored[50:, 50].all()  # the left edge
        assert is_colored[99, 50:].all()  # the bottom edge
        assert is_colored[75, 75] == is_filled


def test_duplicates_are_captioned_with_their_regression_targets(tmp_path):
    write_tree(tmp_path, {"src/a.jpg": make_image(), "src/b.jpg": make_image(), "t.csv": "file,age\na.jpg,3\nb.jpg,80"})
    directory = convert_quietly(tmp_path / "src", labels=tmp_path / "t.csv", target="age")["output"]
    report, page = inspect_with_page(directory, tmp_path)
    assert report["duplicates"]["two_labels"]["groups"] == 1
    assert "b.jpg train, age 80" in page.text
