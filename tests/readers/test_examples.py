"""Trains the segmentation example and the two-input example on synthetic data, and checks their validation metrics."""

import runpy
import sys

import numpy as np
import pytest

from tests.helpers import ROOT, convert_quietly, write_tree
from tests.readers.shapes import convert_shapes_dataset
from tests.schemas.image_helpers import encode_image

pytestmark = pytest.mark.cluster


@pytest.fixture
def run_example(monkeypatch, capsys):
    """A function that runs a script of examples/ and returns the metric that it prints last."""

    def run_script(filename, *arguments):
        monkeypatch.setattr(sys, "argv", [filename, *arguments])
        runpy.run_path(str(ROOT / "examples" / filename), run_name="__main__")
        return float(capsys.readouterr().out.split()[-1])

    return run_script


def test_unet_segments_synthetic_shapes(tmp_path, run_example):
    directory = convert_shapes_dataset(tmp_path, "masks", 80, validation=0.2)
    mean_iou = run_example("unet.py", directory, "--size=32", "--epochs=15")
    assert mean_iou > 0.7  # predicting only the background scores under 0.25


def test_classifier_uses_both_the_image_and_the_column(tmp_path, run_example):
    """Brightness and age each determine one bit of the class, so either input alone gives an accuracy of 0.5."""
    images = {}
    table_rows = ["file,label,age"]
    for index in range(160):
        is_bright = index % 2
        is_old = index // 2 % 2
        noise = np.random.default_rng(index).integers(100, size=(16, 16, 3), dtype=np.uint8)
        images[f"src/{index}.png"] = encode_image(noise + 150 * is_bright, "PNG")
        age = "" if index < 2 else 20 + 40 * is_old + index % 17  # two values are missing
        table_rows.append(f"{index}.png,c{is_bright}{is_old},{age}")
    write_tree(tmp_path, images, {"table.csv": "\n".join(table_rows)})
    report = convert_quietly(tmp_path / "src", labels=tmp_path / "table.csv", columns="age", validation=0.25)

    accuracy = run_example("second_input.py", report["output"], "age", "--size=16")

    assert accuracy > 0.9
