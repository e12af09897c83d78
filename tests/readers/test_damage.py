"""`load` fails on a damaged or replaced dataset, and never yields records other than those that were committed."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import readers
from readers.tfdata import blocks
from tests.helpers import convert_quietly, flip_bit, list_shard_files, write_pets
from tests.readers.helpers import collect_ids, parametrize_cache


def truncate_within_last_record(path):
    path.write_bytes(path.read_bytes()[:-9])


def remove_last_record(path):
    last_offset = int((path.parent / "index" / f"{path.name}.idx").read_text().split()[-2])
    path.write_bytes(path.read_bytes()[:last_offset])


def flip_bit_in_second_block(path):
    flip_bit(path, 2_000_000)


@pytest.fixture
def directory(raw, tmp_path):
    """A copy of `raw` that a test may damage."""
    return shutil.copytree(raw, tmp_path / "copy")


@pytest.fixture
def last_shard(directory):
    return list_shard_files(directory)[-1]


@pytest.mark.parametrize(
    "damage", [Path.unlink, truncate_within_last_record, remove_last_record, flip_bit_in_second_block]
)
def test_damage_after_load_names_the_shard(directory, last_shard, damage):
    datasets = [readers.load(directory, cache=cache) for cache in (True, False)]
    damage(last_shard)
    for dataset in datasets:
        with pytest.raises(tf.errors.OpError, match=last_shard.name):
            list(dataset)


@pytest.mark.parametrize(
    "damage, expected_code",
    [
        (Path.unlink, "missing_shard"),
        (truncate_within_last_record, "wrong_shard_size"),
        (remove_last_record, "wrong_shard_size"),
    ],
)
def test_load_rejects_a_missing_or_truncated_shard(directory, last_shard, damage, expected_code):
    damage(last_shard)
    with pytest.raises(readers.DatasetError, match=last_shard.name) as caught:
        readers.load(directory)
    assert caught.value.code == expected_code


def test_bit_flip_before_load_fails_during_the_epoch(directory, last_shard):
    flip_bit_in_second_block(last_shard)
    dataset = readers.load(directory)
    with pytest.raises(tf.errors.OpError, match=last_shard.name):
        list(dataset)


def test_valid_shard_of_another_dataset_is_detected(tmp_path):
    """The shard has the same name, size and offsets, and differs only in two swapped labels."""
    for name, labels in [("original", [0, 1, 0, 1]), ("other", [1, 0, 0, 1])]:
        np.savez(tmp_path / "data.npz", x=np.zeros((4, 2, 2), "u1"), y=labels)
        convert_quietly(tmp_path / "data.npz", output=tmp_path / name)
    [original_shard] = list_shard_files(tmp_path / "original")
    [other_shard] = list_shard_files(tmp_path / "other")
    shutil.copy(other_shard, original_shard)
    with pytest.raises(tf.errors.OpError, match=original_shard.name):
        list(readers.load(tmp_path / "original"))


@parametrize_cache
def test_dataset_replaced_between_epochs_is_detected(tmp_path, cache):
    source = write_pets(tmp_path / "src")
    dataset = readers.load(convert_quietly(source, size=8)["output"], cache=cache)
    assert len(list(dataset)) == 1
    convert_quietly(source, size=8, seed=1, overwrite=True)
    with pytest.raises(tf.errors.OpError, match="was replaced or removed after it was opened"):
        list(dataset)


def test_reading_several_blocks_through_one_open_file(directory, last_shard, monkeypatch):
    """This is the path for Google Cloud Storage, whose emulator TensorFlow cannot use."""
    monkeypatch.setattr(blocks, "_get_blocks_per_read", lambda directory: 2)
    dataset = readers.load(directory, "train[5:-5]", shuffle=False, cache=False, extras="id")
    assert collect_ids(dataset) == readers.ids(directory)[5:-5]

    flip_bit_in_second_block(last_shard)
    with pytest.raises(tf.errors.OpError, match=last_shard.name):
        list(dataset)


def test_python_io_supports_checkpoints_and_detects_damage(directory, last_shard, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "_can_tensorflow_open", lambda directory: False)
    dataset = readers.load(directory, cache=False, extras="id")
    iterator = iter(dataset)
    restored_iterator = iter(dataset)
    consumed_ids = collect_ids([next(iterator)])
    checkpoint_path = tf.train.Checkpoint(iterator=iterator).write(str(tmp_path / "checkpoint"))
    tf.train.Checkpoint(iterator=restored_iterator).read(checkpoint_path)
    remaining_ids = collect_ids(restored_iterator)
    assert remaining_ids == collect_ids(iterator)
    assert sorted(consumed_ids + remaining_ids) == sorted(readers.ids(directory))

    flip_bit_in_second_block(last_shard)
    with pytest.raises(tf.errors.OpError, match=last_shard.name):
        list(dataset)
