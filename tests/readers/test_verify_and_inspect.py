"""`verify` and `inspect` on classification datasets and on other tools' TFRecord files."""

import json
import random
import shutil

import numpy as np
import pytest
import tensorflow as tf

import readers
from readers.inspection import survey
from schemas.images.codecs import jpeg
from schemas.tfrecord import FOOTER_BYTES, HEADER_BYTES
from tests.helpers import convert_quietly, flip_bit, list_shard_files, make_image, run_tfshard, write_pets, write_tree
from tests.readers.inspection_helpers import decode_data_url, inspect_with_page
from tests.schemas.image_helpers import encode_image

HTML_FRAGMENT = '<script>alert(1)<x" onerror="y'


@pytest.fixture
def dataset_copy(raw, tmp_path):
    """A dataset with four shards that a test may damage."""
    return shutil.copytree(raw, tmp_path / "copy")


def read_index(shard_path):
    """Returns the offset and the length of each record."""
    return np.loadtxt(shard_path.parent / f"index/{shard_path.name}.idx", int)


def list_fault_locations(report):
    return [(fault["file"], fault["record"], fault["offset"]) for fault in report["damage"]]


def test_verify_locates_a_flipped_bit(dataset_copy):
    assert readers.verify(dataset_copy, deep=True)["ok"]
    rng = random.Random(0)
    shard_path = list_shard_files(dataset_copy)[-1]
    index = read_index(shard_path)
    for _ in range(10):
        record_index = rng.randrange(len(index))
        offset, length = index[record_index]
        payload_position = rng.randrange(HEADER_BYTES, length - FOOTER_BYTES)
        # The length, its checksum, the payload, and its checksum
        for position in (0, 9, payload_position, length - 1):
            bit = rng.randrange(8)
            flip_bit(shard_path, offset + position, bit)
            assert list_fault_locations(readers.verify(dataset_copy)) == [(shard_path.name, record_index, offset)]
            flip_bit(shard_path, offset + position, bit)


def test_verify_reports_one_fault_for_a_shard_that_ends_inside_a_record(dataset_copy):
    shard_path = list_shard_files(dataset_copy)[-1]
    offset, length = read_index(shard_path)[3]
    shard_path.write_bytes(shard_path.read_bytes()[: offset + length // 2])
    assert list_fault_locations(readers.verify(dataset_copy)) == [(shard_path.name, 3, offset)]


def test_verify_command_lists_every_fault_and_exits_with_1(dataset_copy):
    deleted_shard, truncated_shard, corrupted_shard, replaced_shard = list_shard_files(dataset_copy)
    deleted_shard.unlink()
    truncation_offset, _ = read_index(truncated_shard)[3]
    truncated_shard.write_bytes(truncated_shard.read_bytes()[:truncation_offset])
    shutil.copy(corrupted_shard, replaced_shard)
    flip_bit(corrupted_shard, 100)
    flip_bit(corrupted_shard, 100_000)

    result = run_tfshard("verify", dataset_copy)

    assert result.returncode == 1
    assert result.stdout.count("DAMAGED") == 5
    assert f"{deleted_shard.name}: is missing" in result.stdout
    assert f"{truncated_shard.name}: record 3 at offset" in result.stdout


@pytest.mark.parametrize(
    "original_text, replacement",
    [
        pytest.param('"a"', '"z"', id="class_name"),
        pytest.param('"count": 5,', '"count": 4,', id="record_count"),
        pytest.param(" 255\n", " 1\n", id="value_range"),
    ],
)
def test_modified_manifest_is_detected(dataset_copy, original_text, replacement):
    manifest_path = dataset_copy / "manifest.json"
    manifest_path.write_text(manifest_path.read_text().replace(original_text, replacement, 1))

    assert list_fault_locations(readers.verify(dataset_copy)) == [("manifest.json", None, None)]
    with pytest.raises(readers.DatasetError, match="checksum") as error_info:
        readers.load(dataset_copy)
    assert error_info.value.code == "damaged_manifest"


def test_reformatted_manifest_is_valid(dataset_copy):
    manifest_path = dataset_copy / "manifest.json"
    content = json.loads(manifest_path.read_text())
    manifest_path.write_text(json.dumps(content, indent=4, sort_keys=True), newline="\r\n")
    assert readers.verify(dataset_copy)["ok"]


def test_dataset_without_its_manifest_is_not_verified_as_plain_files(dataset_copy):
    (dataset_copy / "manifest.json").unlink()
    with pytest.raises(readers.DatasetError) as error_info:
        readers.verify(dataset_copy)
    assert error_info.value.code == "missing_manifest"


def test_deep_verification_finds_undecodable_images(tmp_path, monkeypatch):
    monkeypatch.setattr(jpeg, "encode_jpeg", lambda *_: make_image()[:-50])
    directory = convert_quietly(write_pets(tmp_path / "src", 1), size=8)["output"]
    assert readers.verify(directory)["ok"]
    assert [fault["record"] for fault in readers.verify(directory, deep=True)["damage"]] == [0, 1]


def write_detection_records(path, compression):
    """Writes three records with TensorFlow, which have one, two and three boxes."""
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for box_count in (1, 2, 3):
            example = tf.train.Example()
            example.features.feature["image/encoded"].bytes_list.value.append(make_image())
            example.features.feature["boxes"].float_list.value.extend([0.5] * 4 * box_count)
            writer.write(example.SerializeToString())


@pytest.mark.parametrize("compression", [pytest.param("", id="plain"), pytest.param("GZIP", id="gzip")])
def test_files_of_other_tools_are_summarized_and_checked(tmp_path, compression):
    directory = write_tree(tmp_path / "records", {"README": "text"})
    write_detection_records(directory / "part-0", compression)
    write_detection_records(directory / "part-1", compression)

    report = json.loads(run_tfshard("inspect", directory, "--json").stdout)
    assert report["records"] == 6
    assert report["features"]["image/encoded"]["content"] == ["JPEG"]
    assert "boxes: float, length 4 to 12" in run_tfshard("verify", directory / "part-0").stdout

    flip_bit(directory / "part-1", 400)
    result = run_tfshard("verify", directory / "part-*")
    assert result.returncode == 1
    assert "part-1: record 0 at offset 0" in result.stdout
    assert "does not start a TFRecord" in readers.verify(directory / "README")["damage"][0]["problem"]


def test_page_requires_a_tfshard_dataset(tmp_path):
    write_detection_records(tmp_path / "part-0", "")
    with pytest.raises(readers.UsageError) as error_info:
        readers.inspect(tmp_path / "part-0", html=tmp_path / "page.html")
    assert error_info.value.code == "html_requires_dataset"


def test_page_must_be_outside_the_dataset(dataset_copy):
    with pytest.raises(readers.UsageError) as error_info:
        readers.inspect(dataset_copy, html=dataset_copy / "page.html")
    assert error_info.value.code == "html_inside_dataset"


@pytest.fixture
def dataset_with_duplicates(tmp_path):
    """One pair of each kind of duplicate. A class name and a rejected file's name contain HTML."""
    seeds = {
        "train/a/1.jpg": 1,
        "train/a/2.jpg": 1,
        "train/a/3.jpg": 2,
        f"train/{HTML_FRAGMENT}/3.jpg": 2,
        "train/a/4.jpg": 3,
        "test/a/4.jpg": 3,
    }
    images = {path: make_image(seed) for path, seed in seeds.items()}
    source = write_tree(tmp_path / "src", images, {f"train/a/{HTML_FRAGMENT}.jpg": ""})
    return convert_quietly(source, max_rejected=1)["output"]


def test_inspect_classifies_duplicates(dataset_with_duplicates):
    duplicate_ids = {
        kind: [sorted(member["id"] for member in group) for group in summary["examples"]]
        for kind, summary in readers.inspect(dataset_with_duplicates)["duplicates"].items()
    }
    assert duplicate_ids == {
        "across_splits": [["test/a/4.jpg", "train/a/4.jpg"]],
        "two_labels": [[f"train/{HTML_FRAGMENT}/3.jpg", "train/a/3.jpg"]],
        "within_class": [["train/a/1.jpg", "train/a/2.jpg"]],
    }


def test_inspect_computes_channel_statistics(dataset_with_duplicates):
    channels = readers.inspect(dataset_with_duplicates)["channels"]
    pixels = np.concatenate([record.image.reshape(-1, 3) for record in readers.records(dataset_with_duplicates)])
    assert np.allclose(channels["mean"], pixels.mean(axis=0))
    assert np.allclose(channels["std"], pixels.std(axis=0))


def test_page_escapes_names_and_embeds_its_images(dataset_with_duplicates, tmp_path):
    report, page = inspect_with_page(dataset_with_duplicates, tmp_path)
    rejected_id = f"train/a/{HTML_FRAGMENT}.jpg"
    assert "script" not in page.tags
    assert rejected_id + report["rejected_examples"][rejected_id] in page.text
    assert len(page.sources) == 6 + 3 * 2  # each record in its class, and three pairs of duplicates
    assert all(source.startswith("data:image/jpeg") for source in page.sources)


def test_inspect_command_prints_the_settings(dataset_with_duplicates):
    assert "Settings: " in run_tfshard("inspect", dataset_with_duplicates).stdout


def test_page_of_many_classes_is_small_and_mentions_sampling(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "MAX_READ_BYTES", 1 << 20)
    np.savez(tmp_path / "many.npz", x=np.random.default_rng(0).normal(size=(3000, 16, 16)), y=np.arange(3000) % 1000)
    directory = convert_quietly(tmp_path / "many.npz", shards=1)["output"]

    report, page = inspect_with_page(directory, tmp_path)

    assert report["sampled"]
    assert f"a sample of {report['records_read']:,} of 3,000" in page.text
    assert (tmp_path / "page.html").stat().st_size < 2_000_000


@pytest.mark.parametrize("options", [pytest.param({}, id="png"), pytest.param({"encoding": "raw"}, id="raw")])
def test_dark_16_bit_images_are_displayed_in_their_value_range(tmp_path, options):
    gradient = np.tile(np.linspace(100, 4000, 200).astype(np.uint16), (150, 1))
    source = write_tree(tmp_path / "src", {f"{class_name}/1.png": encode_image(gradient, "PNG") for class_name in "ab"})
    directory = convert_quietly(source, color="gray", depth=16, **options)["output"]
    assert readers.verify(directory, deep=True)["ok"]

    report, page = inspect_with_page(directory, tmp_path)

    assert report["value_range"] == [100, 4000]
    assert report["channels"]["mean"] == pytest.approx([gradient.mean()])
    assert "from 100 as black to 4000 as white" in page.text
    assert f"{gradient.mean() / 65535:.4f}" in page.text
    thumbnail = np.asarray(decode_data_url(page.sources[0]))
    assert np.abs(thumbnail - np.linspace(0, 255, thumbnail.shape[1])).max() < 6
