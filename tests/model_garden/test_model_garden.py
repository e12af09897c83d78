"""Model Garden's own configuration classes, decoders and parsers read each kind of export."""

import os
import pickle
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import imagecodecs
import numpy as np
import pytest

import readers
from beam_jobs.cli import reports
from schemas.hashing import compute_checksum
from tests.beam_jobs.export_helpers import CONVERTERS_BY_KIND, export_quietly
from tests.helpers import ROOT, compute_psnr, run_process

pytestmark = pytest.mark.cluster
TEST_DIRECTORY = Path(__file__).parent
SUPPORTED_KINDS = [kind for kind in CONVERTERS_BY_KIND if kind != "numbers"]  # Model Garden has no task for regression


@dataclass(frozen=True)
class TrainerResult:
    """A dataset, and what trainer.py read from its export."""

    dataset: str
    class_count: int
    examples_by_decoder: list[list[dict]]  # of the train split
    train_batch: tuple  # images and labels
    validation_batches: list[tuple]


def install_model_garden():
    """Installs Model Garden into a cache directory on first use, and returns that directory."""
    requirements_path = TEST_DIRECTORY / "requirements.txt"
    cache_key = compute_checksum(requirements_path.read_bytes() + sys.version.encode())
    directory = ROOT / ".cache/model-garden" / cache_key
    if not directory.exists():
        partial_directory = directory.with_suffix(".partial")
        pip_flags = ["--quiet", "--no-deps", "--upgrade", "-r", requirements_path, "--target", partial_directory]
        subprocess.run([sys.executable, "-m", "pip", "install", *pip_flags], check=True)
        partial_directory.rename(directory)
    return directory


@pytest.fixture(scope="module")
def trainer_results(tmp_path_factory):
    """The `TrainerResult` of each kind. The trainer's configuration file is the text that the command prints."""
    root = tmp_path_factory.mktemp("garden")
    datasets = {}
    cases = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TFSHARD_DATA_DIR", str(root / "data"))
        for kind in SUPPORTED_KINDS:
            datasets[kind] = CONVERTERS_BY_KIND[kind](root / kind)["output"]
            # The directory's name needs escaping both in YAML and in a glob pattern.
            report = export_quietly(datasets[kind], root / f'it\'s [{kind}]: "é*" #1')
            config_path = root / f"{kind}.yaml"
            config_path.write_text("\n".join(reports.format_export_report(report)))
            cases[kind] = (report["experiment"], str(config_path), report["label_maps"][1])
    (root / "cases").write_bytes(pickle.dumps(cases))

    environment = os.environ | {"PYTHONPATH": str(install_model_garden())}
    process = run_process(sys.executable, TEST_DIRECTORY / "trainer.py", root, env=environment)
    assert process.returncode == 0, process.stderr[-4000:]
    results = pickle.loads((root / "results").read_bytes())
    return {kind: TrainerResult(datasets[kind], **fields) for kind, fields in results.items()}


def decode_image(data):
    return np.atleast_3d(imagecodecs.imread(data))


def read_train_and_validation_records(dataset, kind):
    """Returns the records that the configuration trains on, and those that it evaluates on."""
    options = {"fold": 0} if kind == "folds" else {}
    validation_split = "test" if kind == "raw" else "validation"
    train_records = list(readers.records(dataset, "train", **options))
    validation_records = list(readers.records(dataset, validation_split, **options))
    return train_records, validation_records


@pytest.mark.parametrize("kind", ["label", "labels", "folds", "gray", "deep", "raw"])
def test_classification(trainer_results, kind):
    result = trainer_results[kind]
    train_records, validation_records = read_train_and_validation_records(result.dataset, kind)
    assert result.class_count == len(readers.info(result.dataset).classes)
    for record, example in zip(train_records, result.examples_by_decoder[0], strict=True):
        assert np.array_equal(decode_image(example["image/encoded"]), record.image)
        expected_label = np.flatnonzero(record.label) if kind == "labels" else record.label
        assert np.array_equal(example["image/class/label"], expected_label)

    train_images, _ = result.train_batch
    assert train_images.shape == (2, 224, 224, 3)
    assert train_images.std() > 0.1
    parsed_labels = np.concatenate([labels for _, labels in result.validation_batches])
    expected_labels = np.array([record.label for record in validation_records])
    assert sorted(parsed_labels.tolist()) == sorted(expected_labels.tolist())


def test_detection(trainer_results):
    result = trainer_results["boxes"]
    train_records, validation_records = read_train_and_validation_records(result.dataset, "boxes")
    assert result.class_count == 3
    for examples in result.examples_by_decoder:
        for record, example in zip(train_records, examples, strict=True):
            assert compute_psnr(example["image"], record.image) > 35
            assert (example["height"], example["width"]) == (24, 32)
            pixel_boxes = example["groundtruth_boxes"][:, [1, 0, 3, 2]] * [32, 24, 32, 24]
            assert np.allclose(pixel_boxes, record.label["boxes"])
            assert example["groundtruth_classes"].tolist() == (record.label["labels"] + 1).tolist()
            assert not example["groundtruth_is_crowd"].any()

    train_images, _ = result.train_batch
    assert train_images.shape == (2, 640, 640, 3)
    ground_truths = [labels["groundtruths"] for _, labels in result.validation_batches]
    source_ids = np.concatenate([batch["source_id"] for batch in ground_truths])
    box_counts = np.concatenate([batch["num_detections"] for batch in ground_truths])
    first_source_id = len(train_records) + 1
    expected_box_counts = [
        (source_id, len(record.label["labels"])) for source_id, record in enumerate(validation_records, first_source_id)
    ]
    assert sorted(zip(source_ids.tolist(), box_counts.ravel().tolist(), strict=True)) == expected_box_counts


def test_segmentation(trainer_results):
    result = trainer_results["masks"]
    train_records, validation_records = read_train_and_validation_records(result.dataset, "masks")
    assert result.class_count == 3
    for record, example in zip(train_records, result.examples_by_decoder[0], strict=True):
        assert np.array_equal(decode_image(example["image/encoded"]), record.image)
        assert np.array_equal(decode_image(example["image/segmentation/class/encoded"]), record.label)

    _, train_labels = result.train_batch
    assert train_labels["masks"].shape == (2, 512, 512, 1)
    masks = np.concatenate([labels["masks"] for _, labels in result.validation_batches])
    valid_masks = np.concatenate([labels["valid_masks"] for _, labels in result.validation_batches])
    expected_class_sets = sorted(np.unique(record.label).tolist() for record in validation_records)
    assert sorted(np.unique(mask).tolist() for mask in masks) == expected_class_sets
    assert np.array_equal(valid_masks, masks != 255)
