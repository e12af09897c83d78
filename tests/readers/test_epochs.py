"""Order and randomness across epochs, resuming from a checkpoint, and the lifetime of the cache."""

import gc

import numpy as np
import pytest
import tensorflow as tf

import readers
from readers.tfdata import blocks
from tests.readers.helpers import collect_ids, collect_images_by_id, parametrize_cache


@pytest.fixture
def set_global_seed():
    yield tf.random.set_seed
    tf.random.set_seed(None)


@pytest.fixture
def small_shuffle_buffer(monkeypatch):
    """Makes the buffer hold only a part of `raw`."""
    monkeypatch.setattr(blocks, "SHUFFLE_BUFFER_BYTES", 1 << 20)


@parametrize_cache
def test_order_depends_only_on_seed_and_epoch(uniform, cache, set_global_seed):
    def load_dataset(**options):
        return readers.load(uniform, extras="id", cache=cache, **options)

    dataset = load_dataset()
    iter(dataset)  # an iterator that is never read does not advance the epoch
    first, second, third = (collect_ids(dataset) for _ in range(3))
    assert first != second
    assert second != third
    assert sorted(first) == sorted(second) == sorted(readers.ids(uniform))

    set_global_seed(5)
    assert collect_ids(load_dataset(start_epoch=1, repeat=2)) == second + third
    assert collect_ids(load_dataset(seed=1)) not in (first, second)
    assert collect_ids(load_dataset(shuffle=False, repeat=2)) == 2 * readers.ids(uniform)


def test_buffer_smaller_than_the_split_separates_neighbours(raw, small_shuffle_buffer):
    stored_indices = {record_id: index for index, record_id in enumerate(readers.ids(raw))}
    shuffled_ids = collect_ids(readers.load(raw, extras="id", cache=False))
    order = [stored_indices[record_id] for record_id in shuffled_ids]
    assert sorted(order) == list(range(1500))
    assert np.mean(np.abs(np.diff(order)) == 1) < 0.02


@parametrize_cache
@pytest.mark.parametrize("augment", [[], ["crop", "flip"]], ids=["plain", "augmented"])
def test_checkpoint_resumes_within_an_epoch(raw, tmp_path, small_shuffle_buffer, cache, augment):
    """With the small buffer, some blocks are still unread at the checkpoint."""
    options = {"batch_size": 100, "extras": "id", "augment": augment, "cache": cache}
    original_dataset = readers.load(raw, **options)
    resumed_dataset = readers.load(raw, **options)
    list(original_dataset)  # the checkpoint is taken in the second epoch
    original_iterator = iter(original_dataset)
    resumed_iterator = iter(resumed_dataset)
    consumed_ids = collect_ids(next(original_iterator) for _ in range(3))

    checkpoint_path = tf.train.Checkpoint(iterator=original_iterator).write(str(tmp_path / "checkpoint"))
    tf.train.Checkpoint(iterator=resumed_iterator).read(checkpoint_path)

    expected_images = collect_images_by_id(original_iterator)
    resumed_images = collect_images_by_id(resumed_iterator)
    assert list(resumed_images) == list(expected_images)
    assert sorted([*consumed_ids, *resumed_images]) == sorted(readers.ids(raw))
    assert all(np.array_equal(image, expected_images[record_id]) for record_id, image in resumed_images.items())
    assert collect_ids(resumed_dataset) == collect_ids(original_dataset)  # the third epoch


def replace_with_random_value(image):
    if tf.size(image) > 0:  # a branch on a tensor, which needs AutoGraph
        image = tf.random.uniform([1, 1, 1])
    return tf.ensure_shape(tf.reshape(image, [-1])[:1], [1])


@parametrize_cache
def test_stateful_transform_differs_between_epochs_despite_a_global_seed(uniform, cache, set_global_seed):
    set_global_seed(1)
    dataset = readers.load(uniform, "val", cache=cache, transform=replace_with_random_value)
    first_values, second_values = (set(next(iter(dataset))[0].numpy().flat) for _ in range(2))
    assert len(first_values) > 20
    assert len(first_values & second_values) < 3


def test_transform_seed_depends_only_on_seed_epoch_and_record(uniform):
    def sample_value(image, seed):
        return tf.random.stateless_uniform([], seed, dtype=tf.float64)

    def load_values(**options):
        return collect_images_by_id(readers.load(uniform, transform=sample_value, extras="id", **options))

    values = load_values(seed=3)
    assert load_values(seed=3, cache=False, shuffle=False, batch_size=7) == values
    next_epoch_values = load_values(seed=3, start_epoch=1)
    other_seed_values = load_values(seed=4)
    assert len({*values.values(), *next_epoch_values.values(), *other_seed_values.values()}) == 300


def test_deleting_a_dataset_frees_its_cache_without_garbage_collection(uniform):
    def count_cached_bytes():
        variables = [item for item in gc.get_objects() if issubclass(type(item), tf.Variable)]
        return sum(int(tf.size(variable)) for variable in variables if variable.dtype == tf.uint8)

    gc.collect()
    gc.disable()
    try:
        initial_bytes = count_cached_bytes()
        dataset = readers.load(uniform, size=64, batch_size=1)
        next(iter(dataset))
        assert count_cached_bytes() == initial_bytes + 100 * 64 * 64 * 3
        del dataset
        assert count_cached_bytes() == initial_bytes
    finally:
        gc.enable()
