"""The Plan step as plain functions: sampled splits, shards, the config hash, and the inputs that tasks get."""

import dataclasses
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from beam_jobs.diagnostics import Diagnostics
from beam_jobs.output.directory import OutputDirectory
from beam_jobs.output.overwrite_policy import OverwritePolicy
from beam_jobs.planning import sharding
from beam_jobs.planning.dataset_spec import DatasetSpec, StorageSpec, add_sample_keys
from beam_jobs.sample_table import TEST, TRAIN, SampleTable, hash_strings
from beam_jobs.settings import Settings
from beam_jobs.source_scan import AnnotatedSamples, PixelFormat
from beam_jobs.tasks.task import stage_values
from schemas.errors import TfshardError
from schemas.features.classification import LabelFeature
from schemas.features.schema import Schema
from schemas.images.options import ImageOptions
from tests.helpers import flip_bit

STORAGE_SPEC = StorageSpec(ImageOptions(), PixelFormat(is_encoded=True), 0, False, {"tfshard": "1"})
# A value other than the default, for each field of `ImageOptions`.
OTHER_IMAGE_OPTIONS = {
    "size": (8, 8),
    "fit": "crop",
    "color": "gray",
    "encoding": "png",
    "quality": 50,
    "depth": 16,
    "is_depth_explicit": True,
}


def plan_shards(labels, contents=None, file_size=60_000, **options):
    """Returns each shard's sample indices by its name. Samples with equal items in `contents` are duplicates."""
    settings = Settings("data", **options)
    source_hashes = hash_strings(map(str, contents or range(len(labels))))
    samples = SampleTable.from_ids(list(map(str, range(len(labels)))), size=file_size, source_hash=source_hashes)
    samples = add_sample_keys(samples.with_values("label", np.array(labels, np.int32)), settings.seed)
    target = LabelFeature(classes=tuple(map(str, range(max(labels) + 1))))
    annotated = AnnotatedSamples(samples, Schema((target,), "label"), PixelFormat(is_encoded=True), Diagnostics())
    dataset_spec = DatasetSpec.from_samples(annotated, settings, {})
    planned = sharding.plan_dataset(dataset_spec, samples, (), OverwritePolicy.from_settings(settings))
    shards = sharding.assign_shards(planned.samples, dataset_spec.storage_spec, settings)
    return {name: indices.tolist() for name, indices in shards.items()}


def get_splits(shards):
    """Returns the split of each sample index."""
    return {
        index: name.removeprefix("data-").partition(".")[0] for name, indices in shards.items() for index in indices
    }


@given(st.lists(st.integers(0, 3), min_size=1, max_size=300), st.integers(1, 9))
def test_each_record_is_in_one_shard_and_shards_are_even(labels, shard_count):
    shards = plan_shards(labels, shards=shard_count)

    assert sorted(index for indices in shards.values() for index in indices) == list(range(len(labels)))
    lengths = [len(indices) for indices in shards.values()]
    assert len(lengths) == min(shard_count, len(labels))
    assert max(lengths) - min(lengths) <= 1


def test_sampled_splits_are_stratified():
    labels = [0] * 100 + [1] * 20 + [2]

    splits = get_splits(plan_shards(labels, validation=0.2, test=0.1))

    counts = Counter((split, labels[index]) for index, split in splits.items())
    assert [counts["train", label] for label in range(3)] == [70, 14, 1]
    assert [counts["validation", label] for label in range(3)] == [20, 4, 0]
    assert [counts["test", label] for label in range(3)] == [10, 2, 0]


def test_duplicates_share_a_split_and_stay_in_train_if_their_labels_differ():
    contents = [index % 20 for index in range(60)] + list(range(15, 30))

    splits = get_splits(plan_shards([0] * 60 + [1] * 15, contents, validation=0.3, test=0.2))

    splits_by_content = {
        content: {splits[index] for index in splits if contents[index] == content} for content in contents
    }
    assert all(len(content_splits) == 1 for content_splits in splits_by_content.values())
    assert set(splits.values()) == {"train", "validation", "test"}
    assert all(splits_by_content[content] == {"train"} for content in range(15, 20))


@pytest.mark.parametrize(
    "record_count, file_size, expected_shard_count",
    [
        pytest.param(100, 60_000, 1, id="few-records"),
        pytest.param(3670, 60_000, 8, id="small-dataset"),
        pytest.param(20_000, 400_000, 64, id="large-dataset"),
    ],
)
def test_default_shard_count_follows_the_data(record_count, file_size, expected_shard_count):
    assert len(plan_shards([0] * record_count, file_size=file_size)) == expected_shard_count


@pytest.mark.parametrize(
    "shards, worker_count, test_count, expected",
    [
        pytest.param(1, 1, 0, True, id="one-worker"),
        pytest.param(1, 2, 0, False, id="fewer-shards-than-workers"),
        pytest.param(8, 4, 0, True, id="even-rounds"),
        pytest.param(8, 6, 0, False, id="last-round-mostly-idle"),
        pytest.param(1, 2, 100, False, id="one-shard-dominates"),
    ],
)
def test_shards_occupy_workers_only_if_their_load_is_even(shards, worker_count, test_count, expected):
    splits = [TRAIN] * (1000 - test_count) + [TEST] * test_count
    samples = SampleTable.from_ids(list(map(str, range(1000))), size=60_000, split=splits)
    settings = Settings("data", shards=shards)

    assert sharding.can_shards_occupy_workers(samples, STORAGE_SPEC, settings, worker_count) is expected


@pytest.mark.parametrize("field_name", [field.name for field in dataclasses.fields(ImageOptions)])
def test_config_hash_covers_every_image_option(field_name):
    image_options = ImageOptions(**{field_name: OTHER_IMAGE_OPTIONS[field_name]})

    assert dataclasses.replace(STORAGE_SPEC, image_options=image_options).config_hash != STORAGE_SPEC.config_hash


@pytest.mark.parametrize(
    "damage", [pytest.param(Path.unlink, id="removed"), pytest.param(lambda path: flip_bit(path, -2), id="changed")]
)
def test_damaged_task_input_is_never_unpickled(tmp_path, damage):
    output = OutputDirectory(str(tmp_path), "run")
    output.acquire_lease()
    first, second = stage_values(output, ["first", "second"])
    assert first.read_value() == "first"
    assert second.read_value() == "second"

    damage(Path(second.path))

    with pytest.raises(TfshardError) as caught:
        second.read_value()
    assert caught.value.code == "staged_file_changed"


@pytest.mark.parametrize(
    "ids",
    [
        pytest.param([], id="no-samples"),
        pytest.param(["a.jpg", "", "\udce9.jpg"], id="empty-and-non-utf8-ids"),
        pytest.param(["a\0b", "c"], id="zero-byte-in-id"),
    ],
)
def test_staged_sample_table_keeps_its_ids(tmp_path, ids):
    (staged_samples,) = stage_values(OutputDirectory(str(tmp_path), "run"), [SampleTable.from_ids(ids)])

    assert staged_samples.read_value().ids.tolist() == ids
