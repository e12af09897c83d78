"""A tfshard dataset as the source of another."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import readers
from beam_jobs import UsageError
from schemas.manifest import Manifest
from tests.beam_jobs.annotation_helpers import SPATIAL_TARGET_KINDS, write_annotated_source
from tests.beam_jobs.tfrecord_helpers import read_targets
from tests.helpers import (
    ROOT,
    convert_quietly,
    flip_bit,
    get_convert_error,
    list_shard_files,
    read_files,
    read_labels,
    read_records,
    write_cifar,
    write_pets,
    write_tree,
)

RELEASED_DATASETS = ["format_1", *(f"format_2/{kind}" for kind in ("label", "labels", "numbers", "boxes", "mask"))]


def read_schema(report):
    return Manifest.from_bytes(Path(report["output"], "manifest.json").read_bytes(), "").schema


def read_classes(report):
    return [feature.classes for feature in read_schema(report).features]


def read_images(report):
    return {record.id: record.image for _, record in read_records(report)}


def read_shard_bytes(report):
    return [path.read_bytes() for path in list_shard_files(report["output"])]


@pytest.mark.parametrize("dataset", RELEASED_DATASETS)
def test_a_dataset_of_each_released_format_is_copied_unchanged(dataset):
    directory = ROOT / "tests/readers" / dataset
    parent = {"output": directory, "splits": readers.info(directory).splits}
    derived = convert_quietly(directory)
    assert read_targets(derived) == read_targets(parent)
    assert derived["ignored"] == {}
    assert read_classes(derived) == read_classes(parent)
    np.testing.assert_equal(read_images(derived), read_images(parent))


@pytest.mark.parametrize("kind", SPATIAL_TARGET_KINDS)
def test_resized_targets_equal_those_of_a_direct_conversion(tmp_path, kind):
    source = write_annotated_source(tmp_path / "source", kind)
    parent = convert_quietly(source, name="parent")
    direct = convert_quietly(source, name="direct", size=(8, 12), fit="crop")
    derived = convert_quietly(parent["output"], size=(8, 12), fit="crop")
    assert derived["name"] == "parent_8x12"
    assert read_targets(derived) == read_targets(direct)
    assert read_schema(derived) == read_schema(direct)
    assert readers.verify(derived["output"], deep=True)["ok"]


def test_splits_folds_columns_groups_and_test_order_are_kept(tmp_path):
    rows = [
        f"{index}.jpg,{'ba'[index % 2]},{'test' if index > 24 else 'train'},{index // 2},{index / 4}"
        for index in reversed(range(30))
    ]
    source = write_tree(tmp_path / "source", *(f"{index}.jpg" for index in range(30)))
    write_tree(source, {"table.csv": "\n".join(["file,label,split,who,age", *rows])})
    write_tree(tmp_path, {"classes.txt": "b\nunused\na\n"})
    table_options = {"labels": source / "table.csv", "classes": tmp_path / "classes.txt", "columns": "age,who"}
    parent = convert_quietly(source, **table_options, folds=3, group="who", color="gray", shards=2)

    derived = convert_quietly(parent["output"], size=8)
    assert read_targets(derived) == read_targets(parent)
    assert read_schema(derived) == read_schema(parent)
    assert derived["shape"] == [8, 8, 1]
    for split, fold in (("test", None), ("validation", 0), ("validation", 2)):
        assert readers.ids(derived["output"], split, fold=fold) == readers.ids(parent["output"], split, fold=fold)
    assert convert_quietly(parent["output"], size=8)["status"] == "up to date"

    sampled = convert_quietly(parent["output"], name="sampled", validation=0.3)
    splits = {id: split for id, (split, _) in read_labels(sampled).items()}
    assert all(splits[f"{index}.jpg"] == splits[f"{index + 1}.jpg"] for index in range(0, 24, 2))
    assert readers.verify(sampled["output"], deep=True)["ok"]
    assert read_schema(sampled).find_feature("fold").stats["validation"].known == 0


@pytest.mark.parametrize("dtype, scale", [("uint8", 1), ("uint16", 200), ("float32", 1 / 255)])
def test_raw_pixels_keep_their_dtype(tmp_path, dtype, scale):
    pixels = (np.random.default_rng(0).integers(0, 256, (4, 8, 12, 2)) * scale).astype(dtype)
    path = tmp_path / "a.npz"
    np.savez(path, x=pixels, y=np.arange(4) % 2)
    direct = convert_quietly(path, name="direct", size=4, fit="pad")
    derived = convert_quietly(convert_quietly(path)["output"], size=4, fit="pad")
    assert derived["dtype"] == dtype
    assert read_shard_bytes(derived) == read_shard_bytes(direct)


@pytest.mark.parametrize("encoding", ["auto", "raw"])
def test_16_bit_images_keep_their_values(tmp_path, encoding):
    source = tmp_path / "source"
    source.mkdir()
    Image.fromarray(np.full((8, 8), 200, np.uint16)).save(source / "dark.png")
    parent = convert_quietly(source, encoding=encoding, color="gray")
    derived_directory = convert_quietly(parent["output"], size=4)["output"]
    expected_image = np.full((4, 4, 1), 200, np.uint16)
    np.testing.assert_array_equal(readers.records(derived_directory)[0].image, expected_image, strict=True)
    assert readers.preprocess(derived_directory, source / "dark.png").max() == pytest.approx(200 / 65535)


def test_a_dataset_is_never_its_own_output(tmp_path):
    directory = convert_quietly(write_pets(tmp_path / "pets"))["output"]
    original_files = read_files(directory)
    link = tmp_path / "link"
    link.symlink_to(directory)
    for source, output in [
        (directory, directory),
        (link, directory),
        (directory, link),
        (f"{directory}/*-train.*", directory),
        (f"{directory}/..", directory),
        (directory, f"{directory}/small"),
    ]:
        error = get_convert_error(source, output=output, size=8, overwrite=True)
        assert isinstance(error, UsageError)
        assert "--output" in str(error)
        assert read_files(directory) == original_files


def test_a_damaged_or_unfinished_dataset_is_refused(tmp_path):
    write_cifar(tmp_path / "source")
    directory = shutil.copytree(convert_quietly(tmp_path / "source", shards=3)["output"], tmp_path / "parent")
    shard, other_shard, _ = list_shard_files(directory)[-3:]

    def check_error(expected_code, expected_text):
        error = get_convert_error(directory)
        assert error.code == expected_code
        assert expected_text in str(error)

    flip_bit(shard, 99)
    check_error("damaged_tfrecord", f"{shard.name} is damaged: record 0 at offset 0")
    shutil.copy(other_shard, shard)
    check_error("unexpected_shard", shard.name)
    shard.unlink()
    check_error("missing_shards", f"1 of its shards: {shard.name}")
    (directory / "manifest.json").unlink()
    check_error("unfinished_source", str(directory))
