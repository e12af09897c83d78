"""Whole conversions: sampled splits, record order, the stored format, and the other tools that must read it."""

import inspect
import io
import json
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import apache_beam as beam
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to
from PIL import Image

import beam_jobs
import readers
from beam_jobs.cli import reports
from tests.helpers import (
    convert_quietly,
    get_convert_error,
    list_shard_files,
    make_image,
    read_files,
    read_labels,
    read_records,
    write_cifar,
    write_pets,
    write_tree,
)

tfds.core.utils.gcs_utils._is_gcs_disabled = True


def make_uniform_png(value, shape=(6, 8), dtype=np.uint16):
    buffer = io.BytesIO()
    Image.fromarray(np.full(shape, value, dtype)).save(buffer, "PNG")
    return buffer.getvalue()


def read_payloads(shard_path):
    return [payload.numpy() for payload in tf.data.TFRecordDataset(str(shard_path))]


def parse_features(payload):
    return tf.train.Example.FromString(payload).features.feature


def read_first_pixels(report):
    return sorted(int(record.image[0, 0, 0]) for _, record in read_records(report))


def test_sampled_splits_are_stratified_and_depend_on_the_seed(tmp_path):
    class_sizes = {"a": 100, "b": 20}
    ids = [f"{name}/{index}.jpg" for name, size in class_sizes.items() for index in range(size)]
    source = write_tree(tmp_path / "source", *ids, "c/1.jpg")

    report = convert_quietly(source, validation=0.2, test=0.1)
    reseeded_report = convert_quietly(source, validation=0.2, test=0.1, seed=1, name="other")

    assert report["class_counts"] == {"train": [70, 14, 1], "validation": [20, 4, 0], "test": [10, 2, 0]}
    assert read_labels(reseeded_report) != read_labels(report)


@pytest.mark.parametrize("seed", range(3), ids="seed-{}".format)
def test_identical_files_stay_in_one_split(tmp_path, seed):
    """Files are named CLASS/IMAGE-COPY.jpg. Images 15 to 19 occur in both classes."""
    class_a_files = {f"a/{image}-{copy}.jpg": make_image(image) for image in range(20) for copy in range(3)}
    class_b_files = {f"b/{image}-0.jpg": make_image(image) for image in range(15, 30)}
    source = write_tree(tmp_path / "source", class_a_files, class_b_files)

    splits_by_image = defaultdict(set)
    for id, (split, _) in read_labels(convert_quietly(source, validation=0.3, test=0.2, seed=seed)).items():
        splits_by_image[int(Path(id).name.partition("-")[0])].add(split)

    assert {tuple(splits) for splits in splits_by_image.values()} == {("train",), ("validation",), ("test",)}
    assert all(splits_by_image[image] == {"train"} for image in range(15, 20))


def test_split_that_the_source_has_cannot_be_sampled(tmp_path):
    write_cifar(tmp_path / "cifar")
    error = get_convert_error(tmp_path / "cifar", test=0.1)
    assert error.code == "split_exists"
    assert "--test 0" in str(error)


def test_empty_sampled_split_is_an_error(tmp_path):
    assert get_convert_error(write_pets(tmp_path / "pets"), validation=0.01).code == "empty_sampled_split"


def test_shards_are_balanced_shuffled_and_independent_of_worker_count(tmp_path):
    source = write_pets(tmp_path / "pets", 100)
    for worker_count in (1, 5):
        convert_quietly(source, shards=4, size=16, workers=worker_count, output=tmp_path / str(worker_count))

    assert read_files(tmp_path / "1") == read_files(tmp_path / "5")
    shard_paths = list_shard_files(tmp_path / "1")
    assert [path.name for path in shard_paths] == [f"pets-train.tfrecord-0000{index}-of-00004" for index in range(4)]
    for path in shard_paths:
        counts = Counter(parse_features(payload)["label"].int64_list.value[0] for payload in read_payloads(path))
        assert counts.total() == 50
        assert min(counts[0], counts[1]) > 12


def test_stored_files_index_and_example_keys(tmp_path):
    source = write_pets(tmp_path / "pets")
    dataset = Path(convert_quietly(source)["output"])
    shard_name = "pets-train.tfrecord-00000-of-00001"

    assert dataset == tmp_path / "tfshard_data_dir/pets/1.0.0"
    contents = read_files(dataset)
    assert contents.keys() == {
        shard_name,
        f"index/{shard_name}.idx",
        "ledgers/pets-train-00000-of-00001.ledger",
        "manifest.json",
        "rejected.jsonl",
        "dataset_info.json",
        "features.json",
        "label.labels.txt",
    }
    assert not any(str(tmp_path).encode() in content for content in contents.values())

    # A TFRecord has 12 bytes before its payload, and 4 after it.
    payloads = read_payloads(dataset / shard_name)
    index = np.loadtxt(dataset / f"index/{shard_name}.idx", int)
    assert [contents[shard_name][offset + 12 : offset + length - 4] for offset, length in index] == payloads

    features = parse_features(payloads[0])
    assert set(features) == {"image", "label", "height", "width", "channels", "id"}
    assert [features[key].int64_list.value[0] for key in ("height", "width", "channels")] == [24, 32, 3]
    source_path = source / features["id"].bytes_list.value[0].decode()
    assert features["image"].bytes_list.value[0] == source_path.read_bytes()

    shutil.move(dataset, tmp_path / "moved")
    assert len(list(readers.records(tmp_path / "moved"))) == 12


def test_plain_tensorflow_parser_reads_raw_gray_records(tmp_path):
    report = convert_quietly(write_pets(tmp_path / "source"), size=128, color="gray", encoding="raw")

    def parse_record(payload):
        keys = {"image": tf.io.FixedLenFeature([], tf.string), "label": tf.io.FixedLenFeature([], tf.int64)}
        example = tf.io.parse_single_example(payload, keys)
        return tf.reshape(tf.io.decode_raw(example["image"], tf.uint8), [128, 128, 1]), example["label"]

    parsed_records = tf.data.TFRecordDataset(list(map(str, list_shard_files(report["output"])))).map(parse_record)
    for (image, label), (_, record) in zip(parsed_records, read_records(report), strict=True):
        assert np.array_equal(image, record.image)
        assert label == record.label


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="original-size"),
        pytest.param({"size": 16}, id="resized"),
        pytest.param({"size": 16, "color": "gray", "encoding": "raw"}, id="raw-gray"),
    ],
)
def test_tfds_reads_a_dataset(tmp_path, options):
    source = write_pets(tmp_path / "source", 12)
    write_tree(source, {"cat/other.png": make_image(size=(9, 7), format="PNG")})
    report = convert_quietly("flowers", from_path=source, **{"size": "keep", "shards": 3, **options})
    records_by_id = {record.id: record for record in readers.records("flowers")}

    builder = tfds.builder_from_directory(report["output"])
    assert builder.info.features["label"].names == ["cat", "dog"]
    decoders = None if options else {"image": tfds.decode.SkipDecoding()}
    examples = tfds.as_numpy(builder.as_dataset("train", decoders=decoders))
    tfds_labels = {example["id"].decode(): example["label"] for example in examples}
    assert tfds_labels == {id: record.label for id, record in records_by_id.items()}

    subsplit = tfds.load("flowers", split="train[:10%]", data_dir=tmp_path / "tfshard_data_dir", download=False)
    examples = list(tfds.as_numpy(subsplit))
    assert len(examples) == 2
    for example in examples:
        expected_image = records_by_id[example["id"].decode()].image
        assert np.abs(example["image"].astype(int) - expected_image).mean() < 3


def test_tfds_reads_floats_unlabelled_splits_and_empty_shards(tmp_path):
    images = np.random.default_rng(0).normal(size=(4, 5, 5, 2)).astype("f4")
    images[0] = np.nan  # is rejected, which leaves its shard empty
    np.savez(tmp_path / "data.npz", x_train=images, y_train=[0, 1, 0, 1], x_test=images[1:2])

    builder = tfds.builder_from_directory(convert_quietly(tmp_path / "data.npz", shards=4, max_rejected=1)["output"])

    assert len(list(builder.as_dataset("train"))) == 3
    ((image, label),) = builder.as_dataset("test", as_supervised=True)
    assert np.array_equal(image, images[1])
    assert label == -1


def test_too_many_rejections_commit_nothing_and_keep_finished_shards(tmp_path):
    source = write_tree(write_pets(tmp_path / "source"), {"cat/bad.jpg": "<html>"})
    output = tmp_path / "output"

    error = get_convert_error(source, shards=2, output=output)
    assert error.code == "too_many_rejected"
    assert "1 of 13" in str(error)
    assert "cat/bad.jpg" in str(error)
    assert "--max-rejected" in str(error)
    assert not (output / "manifest.json").exists()

    report = convert_quietly(source, shards=2, output=output, max_rejected=0.1)
    assert report["kept_shards"] == 2
    assert report["rejected"] == 1
    assert json.loads((output / "rejected.jsonl").read_text()).keys() == {"id", "reason", "code"}


def test_rejecting_every_image_of_a_class_is_an_error(tmp_path):
    source = write_tree(write_pets(tmp_path / "source"), {"emu/1.jpg": ""})
    error = get_convert_error(source, max_rejected=1)
    assert error.code == "class_or_split_emptied"
    assert "class emu" in str(error)


def test_small_files_that_decode_to_large_records_are_all_stored(tmp_path):
    images = {f"a/{value}.png": make_uniform_png(value, (1500, 1500), np.uint8) for value in range(7)}
    report = convert_quietly(write_tree(tmp_path / "source", images), encoding="raw")
    assert read_first_pixels(report) == list(range(7))


def test_composite_transform_in_a_user_pipeline_matches_convert(tmp_path):
    source = write_pets(tmp_path / "source")
    job = beam_jobs.prepare(source, output=tmp_path / "pipeline", size=8)
    with beam.Pipeline(FnApiRunner()) as pipeline:
        manifests = pipeline | beam_jobs.ConvertImages(job)
        assert_that(manifests | beam.Map(lambda manifest: manifest.splits), equal_to([{"train": 12}]))

    convert_quietly(source, output=tmp_path / "convert", size=8)
    assert read_files(tmp_path / "pipeline") == read_files(tmp_path / "convert")


def test_four_step_transforms_can_be_chained(tmp_path):
    job = beam_jobs.prepare(write_pets(tmp_path / "source"), name="chained", validation=0.5)
    with beam.Pipeline(FnApiRunner()) as pipeline:
        planned_shards = pipeline | beam_jobs.ListImages(job) | beam_jobs.PlanShards(job)
        _ = planned_shards | beam_jobs.WriteShards(job) | beam_jobs.Publish(job)
    assert readers.info("chained").splits == {"train": 6, "validation": 6}


def test_prepare_rejects_preview(tmp_path):
    with pytest.raises(beam_jobs.UsageError, match="preview"):
        beam_jobs.prepare(write_pets(tmp_path / "source"), preview=True)


def test_convert_declares_and_validates_its_options():
    parameters = inspect.signature(beam_jobs.convert).parameters
    assert {"source", "from_path", "size", "only_listed", "beam_options"} <= parameters.keys()
    assert parameters["quality"].default == 95
    assert parameters["quality"].annotation is int
    assert "sise" in str(get_convert_error("sample", sise=8))
    assert "overwrite" in str(get_convert_error("sample", overwrite="False"))


def test_test_split_keeps_the_source_order(tmp_path):
    def convert_and_read_test_ids(source, **options):
        report = convert_quietly(source, shards=3, **options)
        return [record.id for split, record in read_records(report) if split == "test"]

    ids = [f"test/{index:02d}.jpg" for index in range(30)]
    source = write_tree(tmp_path / "source", *ids, "train/a/1.jpg", "train/b/1.jpg")
    assert convert_and_read_test_ids(source) == ids

    write_tree(tmp_path, {"test.csv": "\n".join(["file", *ids[::-1]])})
    assert convert_and_read_test_ids(source, labels=tmp_path / "test.csv", name="listed") == ids[::-1]

    write_cifar(tmp_path / "cifar", [("test_batch.bin", 25)])
    assert convert_and_read_test_ids(tmp_path / "cifar") == [f"test_batch.bin#{row}" for row in range(25)]


def test_dataset_of_only_unlabelled_test_images_verifies(tmp_path):
    report = convert_quietly(write_tree(tmp_path / "source", "test/1.jpg", "test/2.jpg"))
    assert report["splits"] == {"test": 2}
    assert readers.verify(report["output"], deep=True)["ok"]


def test_source_of_16_bit_images_is_stored_in_16_bits(tmp_path):
    images = {f"{index % 2}/{index}.png": make_uniform_png(1000 * index + 1) for index in range(5)}
    source = write_tree(tmp_path / "source", images)

    report = convert_quietly(source, color="gray")
    assert report["dtype"] == "uint16"
    assert report["value_range"] == [1, 4001]
    assert "uint16 from 1 to 4001" in "\n".join(reports.format_convert_report(report))
    examples = tfds.as_numpy(tfds.builder_from_directory(report["output"]).as_dataset("train"))
    assert sorted(example["image"][0, 0, 0] for example in examples) == [1, 1001, 2001, 3001, 4001]

    error = get_convert_error(source, color="gray", depth=8)
    assert error.code == "schema_changed"
    assert "were uint16, now uint8" in str(error)

    assert read_first_pixels(convert_quietly(source, depth=8, name="eight_bits")) == [0, 4, 8, 12, 16]


def test_16_bit_image_in_an_8_bit_source_is_scaled_unless_it_would_be_black(tmp_path):
    source = write_pets(tmp_path / "source")
    write_tree(source, {"cat/bright.png": make_uniform_png(257 * 200), "cat/dark.png": make_uniform_png(4095)})

    report = convert_quietly(source, max_rejected=0.1)

    assert report["changes"]["scaled to 8 bits"] == 1
    assert list(report["rejected_examples"]) == ["cat/dark.png"]


def test_shuffled_order_is_stable_across_releases(tmp_path):
    """A change of this order would reorder every user's dataset."""
    report = convert_quietly(write_pets(tmp_path / "source", 3))
    ids = [record.id for _, record in read_records(report)]
    assert ids == ["cat/0.jpg", "dog/1.jpg", "cat/2.jpg", "cat/1.jpg", "dog/0.jpg", "dog/2.jpg"]
