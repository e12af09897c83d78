"""Dataset names, versions and split expressions, and the functions that describe a dataset."""

import inspect
import pydoc
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import readers
from readers.dataset import list_dataset_directories
from readers.tfdata import blocks
from schemas import naming
from schemas.manifest import NewerFormatError
from schemas.storage import files
from tests.helpers import convert_quietly
from tests.readers.helpers import collect_ids


@pytest.mark.parametrize(
    "split, expected_slice",
    [
        pytest.param("train[:10%]", slice(150), id="percent_stop"),
        pytest.param("train[10%:]", slice(150, None), id="percent_start"),
        pytest.param("train[-2.5%:]", slice(1462, None), id="negative_fractional_percent"),
        pytest.param("train[700:-700]", slice(700, 800), id="across_shards"),
        pytest.param(" train[ :3 ] + train[3:5]", slice(5), id="adjacent_terms_with_spaces"),
        pytest.param("train+train", slice(None), id="repeated_term"),
    ],
)
def test_split_expression_selects_records(raw, split, expected_slice):
    expected_ids = [record.id for record in readers.records(raw)][expected_slice]
    records = readers.records(raw, split)
    assert readers.ids(raw, split) == expected_ids
    assert [record.id for record in records] == expected_ids
    assert len(records) == len(expected_ids)
    assert records[0].id == expected_ids[0]
    assert records[-1].id == expected_ids[-1]


def test_load_yields_slices_in_the_order_of_ids(raw):
    split = "test[5:]+train[20%:80%]"
    assert collect_ids(readers.load(raw, split, shuffle=False, extras="id")) == readers.ids(raw, split)


@pytest.mark.parametrize(
    "split, expected_code",
    [
        ("train[:0]", "empty_slice"),
        ("train[5]", "invalid_split_expression"),
        ("train[:101%]", "invalid_slice_bound"),
        ("train+train[:1]", "overlapping_slices"),
    ],
)
def test_invalid_split_expression_is_rejected(raw, split, expected_code):
    with pytest.raises(readers.UsageError) as caught:
        readers.ids(raw, split)
    assert caught.value.code == expected_code


def test_val_is_an_alias_of_validation(uniform):
    assert readers.ids(uniform, "val") == readers.ids(uniform, "validation")


@pytest.fixture
def data_root():
    return Path(naming.get_data_root())


@pytest.fixture
def two_versions(uniform, data_root):
    """The directories of `my_pets:1.0.0` and `my_pets:3.1.4`. The data root also has a directory without a dataset."""
    (data_root / "other/1.0.0").mkdir(parents=True)
    return [shutil.copytree(uniform, data_root / "my_pets" / version) for version in ("1.0.0", "3.1.4")]


def test_missing_data_root_lists_no_datasets():
    assert list_dataset_directories() == []


def test_single_version_is_found_by_name_and_by_parent_path(uniform, data_root):
    directory = shutil.copytree(uniform, data_root / "my_pets/1.0.0")
    assert readers.info("my_pets").path == str(directory)
    assert readers.info(data_root / "my_pets").path == str(directory)


def test_each_version_is_listed_and_can_be_selected(two_versions):
    assert list_dataset_directories() == [str(directory) for directory in two_versions]
    assert readers.info("my_pets:3.1.4").path == str(two_versions[1])


@pytest.mark.parametrize(
    "name, expected_code, expected_pattern",
    [
        pytest.param("my_pets", "ambiguous_version", "NAME:3.1.4", id="several_versions"),
        pytest.param("my_pets:2.0.0", "dataset_not_found", "my_pets are 1.0.0, 3.1.4", id="unknown_version"),
        pytest.param("mypet", "dataset_not_found", "'my_pets'", id="similar_to_existing"),
        pytest.param("flower", "dataset_not_found", "'flowers'", id="similar_to_catalog"),
        pytest.param("xrays", "dataset_not_found", r"xrays\. [^?]* --name xrays", id="no_suggestion"),
    ],
)
def test_lookup_error_names_the_alternatives(two_versions, name, expected_code, expected_pattern):
    with pytest.raises(readers.DatasetError, match=expected_pattern) as caught:
        readers.info(name)
    assert caught.value.code == expected_code


def test_newer_format_is_rejected(two_versions):
    (two_versions[1] / "manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(NewerFormatError):
        readers.info("my_pets:3.1.4")


def test_class_weights_balance_the_classes(uniform):
    weights = readers.info(uniform).class_weights
    labels = [record.label for record in readers.records(uniform)]
    assert [weights[label] * labels.count(label) for label in (0, 1)] == pytest.approx([50, 50])


def test_catalog_functions_expose_the_parameters_of_load():
    signature = inspect.signature(readers.flowers)
    assert list(signature.parameters) == list(inspect.signature(readers.load).parameters)[1:]
    assert signature.return_annotation == "tf.data.Dataset"
    assert "start_epoch: int" in pydoc.render_doc(readers.mnist)


def test_show_captions_each_record_with_its_class(tmp_path):
    colors_by_class = {"i": (255, 0, 0), "a much longer name": (0, 0, 255)}
    for class_name, color in colors_by_class.items():
        (tmp_path / "src" / class_name).mkdir(parents=True)
        Image.new("RGB", (8, 8), color).save(tmp_path / "src" / class_name / "1.png")
    directory = convert_quietly(tmp_path / "src")["output"]

    grid = readers.show(directory)

    assert isinstance(grid, Image.Image)
    tiles_by_color = {tuple(tile[100, 100]): tile for tile in np.array_split(np.asarray(grid), 2, axis=1)}
    short_caption_pixels, long_caption_pixels = (
        np.count_nonzero(tiles_by_color[color].max(axis=2) < 128) for color in colors_by_class.values()
    )
    assert 0 < 5 * short_caption_pixels < long_caption_pixels
    assert readers.show(directory, n=1).width < 0.6 * grid.width


def test_tensorflow_never_opens_a_public_bucket(monkeypatch):
    """It would search for credentials first. An emulator cannot test this, because Python reads from every emulator."""
    monkeypatch.delenv("STORAGE_EMULATOR_HOST", raising=False)
    monkeypatch.setattr(files, "is_public", lambda directory: directory == "gs://open/set")
    assert blocks._can_tensorflow_open("gs://private/set")
    assert not blocks._can_tensorflow_open("gs://open/set")
