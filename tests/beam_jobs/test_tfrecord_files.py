"""Which files of a source are TFRecords, and the splits and ids of their records."""

import gzip
import shutil

import pytest

import readers
from tests.beam_jobs.tfrecord_helpers import convert_with_interpretation, make_kaggle_rows, read_targets, write_tfrecord
from tests.helpers import (
    convert_quietly,
    flip_bit,
    get_convert_error,
    get_ignored_counts,
    make_image,
    read_labels,
    read_rejection_codes,
    run_tfshard,
    write_pets,
    write_tree,
)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


def test_the_command_converts_a_kaggle_directory(source, tmp_path):
    write_tfrecord(source / "train/00-192x192-4.tfrec", make_kaggle_rows("a"))
    write_tfrecord(source / "val/00-192x192-2.tfrec", make_kaggle_rows("v", 2))
    for file_number in (10, 2):
        rows = make_kaggle_rows(f"t{file_number}-", 3, label_key=None)
        write_tfrecord(source / f"test/{file_number}-192x192-3.tfrec", rows[::-1])
    output = tmp_path / "output"
    result = run_tfshard("convert", source, "--size", 8, "--output", output)
    assert result.returncode == 0, result.stderr
    assert "labels from class" in result.stdout
    targets = read_targets({"output": output, "splits": readers.info(output).splits})
    assert len(targets) == 12
    assert [targets[id] for id in ("a3", "v0", "t2-1")] == [("train", 1), ("validation", 0), ("test", -1)]
    assert list(readers.ids(output, "test")) == ["t2-2", "t2-1", "t2-0", "t10-2", "t10-1", "t10-0"]
    assert readers.verify(output, deep=True)["ok"]
    assert readers.records(output)[0].image.shape == (8, 8, 3)


@pytest.mark.parametrize("compression", [pytest.param("", id="uncompressed"), "GZIP", "ZLIB"])
@pytest.mark.parametrize("name", ["ld_train00-1338.tfrec", "train-00000-of-00001", "data.bin", "x.tfrecord.gz"])
def test_any_file_name_and_compression_is_read(source, name, compression):
    path = write_tfrecord(source / name, make_kaggle_rows("a"), compression)
    expected_targets = {f"a{index}": ("train", index % 2) for index in range(4)}
    assert read_targets(convert_quietly(path, name="from_file")) == expected_targets
    assert read_targets(convert_quietly(source, name="from_directory")) == expected_targets


def test_concatenated_gzip_members_are_all_read(source):
    members = [gzip.compress(write_tfrecord(source / "a.gz", make_kaggle_rows(prefix)).read_bytes()) for prefix in "ab"]
    assert len(read_labels(convert_quietly(write_tree(source, {"a.gz": b"".join(members)})))) == 8


def test_a_pattern_or_an_archive_selects_one_of_several_sets(source, tmp_path):
    for size in ("8x8", "16x16"):
        write_tfrecord(source / f"jpeg-{size}/train/0.tfrec", make_kaggle_rows("a"))
        write_tfrecord(source / f"jpeg-{size}/val/0.tfrec", make_kaggle_rows(size, 2))
    expected_splits = {"train": 4, "validation": 2}
    for index, pattern in enumerate(["jpeg-8x8/*/*.tfrec", "*8/**/*.tfrec"]):
        report = convert_quietly(f"{source}/{pattern}", name=f"pattern_{index}")
        assert report["splits"] == expected_splits
        assert "8x81" in read_labels(report)
    assert convert_quietly(f"{source}/jpeg-8x8/*/*.tfrec", preview=True)["name"] == "jpeg_8x8"
    assert get_convert_error(f"{source}/*.tfrec").code == "source_not_found"
    archive = shutil.make_archive(tmp_path / "archive", "zip", source / "jpeg-8x8")
    assert read_labels(convert_quietly(archive)) == read_labels(report)
    assert convert_with_interpretation(source, get_convert_error(source), 0)["splits"] == expected_splits


@pytest.mark.parametrize(
    "first_path, second_path",
    [
        pytest.param("a/train.tfrec", "b/train.tfrec", id="directories"),
        pytest.param("train-8x8.tfrec", "train-9x9.tfrec", id="image_sizes"),
        pytest.param("x-0-of-1.tfrec", "y-0-of-1.tfrec", id="series"),
    ],
)
def test_two_sets_of_one_split_are_ambiguous(source, first_path, second_path):
    write_tfrecord(source / first_path, make_kaggle_rows("a"))
    write_tfrecord(source / second_path, make_kaggle_rows("b"))
    error = get_convert_error(source)
    assert error.code == "several_file_sets"
    assert sorted(read_labels(convert_with_interpretation(source, error, 0))) == ["a0", "a1", "a2", "a3"]
    assert convert_with_interpretation(source, error, 1)["splits"] == {"train": 8}


def test_a_file_without_a_split_beside_train_is_ambiguous(source):
    write_tfrecord(source / "train.tfrec", make_kaggle_rows("a"))
    write_tfrecord(source / "extra.tfrec", make_kaggle_rows("b", 2))
    error = get_convert_error(source)
    assert error.code == "unknown_file_split"
    assert [convert_with_interpretation(source, error, index)["splits"] for index in range(4)] == [
        {"train": 6},
        {"train": 4, "validation": 2},
        {"train": 4, "test": 2},
        {"train": 4},
    ]


def test_the_split_option_takes_files_and_lists_of_ids(source, tmp_path):
    write_tfrecord(source / "part0.tfrec", make_kaggle_rows("a"))
    write_tfrecord(source / "part1.tfrec", make_kaggle_rows("b"))
    id_list = write_tree(tmp_path, {"ids.txt": "a1\na2\n"}) / "ids.txt"
    labels = read_labels(convert_quietly(source, split=[f"test={source}/part1.tfrec", f"val={id_list}"]))
    assert [labels[id] for id in ("a0", "a1", "b0")] == [("train", "0"), ("validation", "1"), ("test", "0")]


@pytest.mark.parametrize("first_index", [0, 1], ids=["from_0", "from_1"])
def test_a_missing_shard_is_an_error_and_an_empty_one_is_not(source, first_index):
    paths = [
        write_tfrecord(source / f"train-{first_index + index:05d}-of-00003", make_kaggle_rows(index, 2 * index))
        for index in range(3)
    ]
    assert get_ignored_counts(convert_quietly(source, preview=True)) == {"empty TFRecord file": 1}
    paths[1].unlink()
    for incomplete_source in (source, f"{source}/train-*"):
        error = get_convert_error(incomplete_source)
        assert error.code == "missing_shards"
        assert paths[1].name in str(error)
    assert convert_quietly(paths[2], name="one_file")["splits"] == {"train": 4}
    assert convert_quietly(source, allow_missing_shards=True)["splits"] == {"train": 4}


@pytest.mark.parametrize("compress", [bytes, gzip.compress], ids=["uncompressed", "gzip"])
def test_damage_is_reported_with_the_file_and_the_offset(source, compress):
    rows = make_kaggle_rows("a")
    offset = write_tfrecord(source / "a.tfrec", rows[:2]).stat().st_size
    path = write_tfrecord(source / "a.tfrec", rows)
    intact_bytes = path.read_bytes()

    flip_bit(path, offset + 99)
    path.write_bytes(compress(path.read_bytes()))
    error = get_convert_error(source)
    assert error.code == "damaged_tfrecord"
    assert f"a.tfrec is damaged: record 2 at offset {offset} " in str(error)

    path.write_bytes(compress(intact_bytes)[:-3])
    error = get_convert_error(source)
    assert error.code == "damaged_tfrecord"
    assert "truncated" in str(error)


def test_a_shard_with_a_damaged_start_is_not_skipped(source):
    write_tfrecord(source / "train-0-of-2", make_kaggle_rows("a"))
    flip_bit(write_tfrecord(source / "train-1-of-2", make_kaggle_rows("b")), 1)
    assert "train-1-of-2 is damaged: record 0 at offset 0" in str(get_convert_error(source))


def test_a_bad_image_is_rejected_under_its_id(source):
    rows = [{"image": b"no image", "id": "bad", "class": 0}, {"class": 1}, *make_kaggle_rows("a")]
    report = convert_quietly(write_tfrecord(source / "a.tfrec", rows), max_rejected=0.5)
    assert read_rejection_codes(report) == {"bad": "not_an_image", "a.tfrec#1": "not_an_image"}
    assert len(read_labels(report)) == 4


def test_a_few_images_beside_records_are_ignored_and_many_are_ambiguous(source):
    write_tfrecord(source / "train.record", make_kaggle_rows("a"))
    write_tfrecord(source / "logs/events.out.tfevents.1", [{"x": 1}])
    preview = convert_quietly(write_tree(source, "chart.png"), preview=True)
    assert get_ignored_counts(preview)["image beside the TFRecords"] == 1
    (source / "chart.png").unlink()
    error = get_convert_error(write_tree(source, *(f"samples/{index}.jpg" for index in range(6))))
    assert error.code == "several_source_kinds"
    assert len(read_labels(convert_with_interpretation(source, error, 0))) == 4
    assert len(read_labels(convert_with_interpretation(source, error, 1))) == 6


def test_records_beside_class_directories_are_ignored_unless_keys_are_given(source):
    write_tfrecord(write_pets(source) / "train.record", make_kaggle_rows("a"))
    report = convert_quietly(source)
    assert get_ignored_counts(report) == {"TFRecord file beside the images": 1}
    assert report["classes"] == ["cat", "dog"]
    assert len(read_labels(convert_quietly(source, keys="image=image", overwrite=True))) == 4


def test_integer_missing_and_repeated_ids_become_unique(source):
    rows = [row | {"id": id} for row, id in zip(make_kaggle_rows("a"), [7, 8, 8, []], strict=True)]
    write_tfrecord(source / "train.tfrec", rows)
    write_tfrecord(source / "test.tfrec", [{"image": make_image(), "id": 7}])
    assert read_labels(convert_quietly(source)) == {
        "7": ("test", None),
        "7@train.tfrec#0": ("train", "0"),
        "8": ("train", "1"),
        "8@train.tfrec#2": ("train", "0"),
        "train.tfrec#3": ("train", "1"),
    }


def test_a_file_that_repeats_the_ids_of_another_is_ambiguous(source):
    write_tfrecord(source / "train_256.tfrec", make_kaggle_rows("a"))
    write_tfrecord(source / "train_512.tfrec", make_kaggle_rows("a"))
    error = get_convert_error(source)
    assert error.code == "repeated_record_ids"
    assert len(read_labels(convert_with_interpretation(source, error, 0))) == 4
    assert "train_512.tfrec#3" in read_labels(convert_with_interpretation(source, error, 1))


def test_a_table_labels_records_by_their_ids(source, tmp_path):
    rows = make_kaggle_rows("x/", 4, label_key=None)
    write_tfrecord(source / "train.tfrec", [row | {"age": 30 + index} for index, row in enumerate(rows)])
    write_tfrecord(source / "test.tfrec", [{"image": make_image(), "id": "x/0"}])
    write_tree(tmp_path, {"labels.csv": "id,label,site\nx/2,dog,arm\nx/0,cat,leg\nx/1,dog,arm\n"})
    report = convert_quietly(source, labels=tmp_path / "labels.csv", columns="age,site", max_rejected=0.5)
    assert read_labels(report) == {
        "x/0@train.tfrec#0": ("train", "cat"),
        "x/1": ("train", "dog"),
        "x/2": ("train", "dog"),
        "x/0": ("test", None),
    }
    assert read_rejection_codes(report) == {"x/3": "not_annotated"}
    assert report["columns"].keys() == {"age", "site"}


def test_updates_keep_splits_and_detect_changes(source):
    rows = make_kaggle_rows("a", 12)
    write_tfrecord(source / "train0.tfrec", rows)
    original_labels = read_labels(convert_quietly(source, validation=0.25))

    write_tfrecord(source / "train0.tfrec", rows[::-1], "GZIP")
    assert not any(convert_quietly(source, validation=0.25)["update"].values())

    write_tfrecord(source / "train0.tfrec", [rows[0] | {"image": make_image("new")}, *rows[1:]])
    write_tfrecord(source / "train1.tfrec", make_kaggle_rows("b"))
    report = convert_quietly(source, validation=0.25)
    assert report["update"]["added"] == 4
    assert report["update"]["replaced"] == 1
    assert original_labels.items() <= read_labels(report).items()
    assert convert_quietly(source, validation=0.25)["status"] == "up to date"

    (source / "train1.tfrec").unlink()
    error = get_convert_error(source, validation=0.25)
    assert error.code == "records_removed"
    assert " 4 records" in str(error)
