"""Whole conversions of detection and segmentation sources."""

import json
import shutil

import numpy as np
import pytest
import tensorflow_datasets as tfds

import readers
from tests.beam_jobs.annotation_helpers import (
    SPATIAL_TARGET_KINDS,
    make_coco_json,
    make_mask,
    make_stripes,
    write_annotated_source,
)
from tests.helpers import convert_quietly, get_convert_error, read_files, read_records, write_tree

tfds.core.utils.gcs_utils._is_gcs_disabled = True


def read_train_with_tfds(report):
    """Returns the features that TensorFlow Datasets sees, and its train examples by id."""
    builder = tfds.builder_from_directory(report["output"])
    examples = tfds.as_numpy(builder.as_dataset("train"))
    return builder.info.features, {example["id"].decode(): example for example in examples}


def read_targets(report):
    return {record.id: record.label for _, record in read_records(report)}


def test_preview_and_every_reader_agree_on_boxes_in_sampled_splits(tmp_path):
    source = write_annotated_source(tmp_path / "source", "boxes")
    options = {"size": (48, 96), "validation": 0.25}
    preview = convert_quietly(source, preview=True, **options)
    report = convert_quietly(source, **options)

    assert report["splits"] == preview["splits"] == {"train": 9, "validation": 3, "test": 1}
    assert report["class_counts"] == preview["class_counts"] == {"train": [6, 3], "validation": [2, 1], "test": [0, 0]}
    assert {example["target"] for example in preview["examples"]} <= {"1 cat", "1 cat, 1 dog", "no objects"}
    assert readers.verify(report["output"], deep=True)["ok"]

    targets = read_targets(report)
    assert targets["train/images/2.jpg"]["boxes"].tolist() == [[24, 12, 48, 36], [0, 0, 96, 24]]
    assert targets["train/images/0.jpg"]["boxes"].shape == (0, 4)

    features, examples = read_train_with_tfds(report)
    assert isinstance(features["objects"]["bbox"], tfds.features.BBoxFeature)
    assert features["objects"]["label"].names == ["cat", "dog"]
    assert len(examples) == 9
    for id, example in examples.items():
        objects = example["objects"]
        pixel_boxes = objects["bbox"][:, [1, 0, 3, 2]] * [96, 48, 96, 48]  # from normalized yxyx to xyxy
        assert np.allclose(pixel_boxes, targets[id]["boxes"])
        assert objects["label"].tolist() == targets[id]["labels"].tolist()
        assert not objects["is_crowd"].any()


def test_preview_and_every_reader_agree_on_masks_in_sampled_splits(tmp_path):
    source = write_annotated_source(tmp_path / "source", "masks")
    options = {"size": 32, "fit": "pad", "validation": 0.25}
    preview = convert_quietly(source, preview=True, **options)
    report = convert_quietly(source, **options)

    assert report["splits"] == preview["splits"] == {"train": 9, "validation": 3, "test": 1}
    for example in preview["examples"]:
        mask_path = example["id"].replace("images", "masks").replace(".jpg", ".png")
        assert example["target"] in ("none", mask_path)
    assert report["classes"] == ["0", "1", "2"]
    assert not report["ignored"]
    pixel_counts = np.sum(list(report["class_counts"].values()), axis=0).tolist()
    assert pixel_counts == [16 * 24 * stripe_count for stripe_count in (16, 4, 4)]
    assert readers.verify(report["output"], deep=True)["ok"]

    masks = read_targets(report)
    letterboxed_mask = np.pad(make_stripes(0, 2), [(4, 4), (0, 0)], constant_values=255)
    assert np.array_equal(masks["train/images/2.jpg"][..., 0], letterboxed_mask)
    assert masks["test/images/0.jpg"].dtype == np.int32
    assert (masks["test/images/0.jpg"] == 255).all()

    features, examples = read_train_with_tfds(report)
    assert isinstance(features["mask"], tfds.features.LabeledImage)
    assert features["mask"].names == report["classes"]
    assert len(examples) == 9
    for id, example in examples.items():
        assert np.array_equal(example["mask"], masks[id])


@pytest.mark.parametrize("kind", SPATIAL_TARGET_KINDS)
def test_changed_annotation_rewrites_only_its_shard(tmp_path, kind):
    source = write_annotated_source(tmp_path / "source", kind)
    output = tmp_path / "output"
    options = {"shards": 3, kind: "train/masks" if kind == "masks" else source / "train/boxes.json"}
    convert_quietly(source, output=output, **options)
    assert convert_quietly(source, output=output, **options)["status"] == "up to date"
    assert str(tmp_path) not in (output / "manifest.json").read_text()

    if kind == "masks":
        write_tree(source, {"train/masks/1.png": make_mask(1, 0)})
    else:
        coco = json.loads((source / "train/boxes.json").read_text())
        coco["annotations"][0]["bbox"][0] += 1
        write_tree(source, {"train/boxes.json": json.dumps(coco)})

    assert convert_quietly(source, output=output, **options)["kept_shards"] == 3  # of 3 in train and 1 in test
    convert_quietly(source, output=tmp_path / "fresh", **options)
    assert read_files(output, "*.tfrecord-*") == read_files(tmp_path / "fresh", "*.tfrecord-*")


@pytest.mark.parametrize(
    "kind, invalid_annotation",
    [
        pytest.param("boxes", {"train/more.json": make_coco_json({"bad.jpg": []}, size=(9, 9))}, id="boxes"),
        pytest.param("masks", {"train/masks/bad.png": ""}, id="masks"),
    ],
)
def test_archive_resumes_after_an_error_and_is_then_up_to_date(tmp_path, kind, invalid_annotation):
    source = write_tree(write_annotated_source(tmp_path / "source", kind), "train/images/bad.jpg", invalid_annotation)
    archive = shutil.make_archive(source, "zip", source)
    error = get_convert_error(archive, shards=2)
    assert error.code == "too_many_rejected"
    assert "train/images/bad.jpg" in str(error)

    report = convert_quietly(archive, shards=2, max_rejected=0.1)
    assert report["kept_shards"] == 3
    assert report["rejected"] == 1
    assert readers.verify(report["output"], deep=True)["ok"]

    repeated_report = convert_quietly(archive, shards=2, max_rejected=0.1)
    assert repeated_report["status"] == "up to date"
    assert repeated_report["class_counts"] == report["class_counts"]
