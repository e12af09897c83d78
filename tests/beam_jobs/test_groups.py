"""The stratified group split, and where groups and folds come from."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import readers
from beam_jobs.planning.partitioner import PARTITION_INPUT_DTYPE, UNASSIGNED, PartitionSpec, assign_partitions
from beam_jobs.sample_table import hash_strings
from tests.beam_jobs.scan_helpers import get_scan_error, scan_samples, write_empty_files
from tests.helpers import convert_quietly, get_convert_error, write_pets, write_tree

SPLIT_SPEC = PartitionSpec([0.1, 0.2, 0.7], has_default_partition=True, keeps_classes_in_default=True)
TRAIN_PARTITION = 2


def partition_samples(spec, strata, groups=None, pinned_partitions=UNASSIGNED):
    """Returns each sample's partition. Without `groups`, every sample is a group of its own."""
    sample_count = len(strata)
    samples = np.zeros(sample_count, PARTITION_INPUT_DTYPE)
    samples["stratum"] = strata
    samples["group_id"] = np.arange(sample_count) if groups is None else groups
    samples["source_hash"] = hash_strings(map(str, range(sample_count)))
    samples["partition"] = pinned_partitions
    samples["is_counted"] = True
    return assign_partitions(samples, spec)


@given(
    strata_and_groups=st.lists(st.tuples(st.integers(-1, 4), st.integers(0, 30)), min_size=1, max_size=120),
    assigns_splits=st.booleans(),
    data=st.data(),
)
def test_groups_are_never_divided_and_pinned_samples_never_move(strata_and_groups, assigns_splits, data):
    strata, groups = np.array(strata_and_groups).T
    spec = SPLIT_SPEC if assigns_splits else PartitionSpec.from_fold_count(4)
    old_count = data.draw(st.integers(1, len(strata)))
    old_strata = strata[:old_count]

    old_partitions = partition_samples(spec, old_strata, groups[:old_count])
    if assigns_splits:
        assert set(old_strata[old_partitions == TRAIN_PARTITION]) >= set(old_strata) - {-1}

    pinned_partitions = [*old_partitions, *[UNASSIGNED] * (len(strata) - old_count)]
    partitions = partition_samples(spec, strata, groups, pinned_partitions)
    assert (partitions[:old_count] == old_partitions).all()
    assert partitions.min() >= 0
    assert len(set(zip(groups, partitions, strict=True))) == len(set(groups))


@given(strata=st.lists(st.integers(-1, 6), min_size=1, max_size=200), fold_count=st.integers(2, 7))
def test_ungrouped_fold_sizes_differ_by_at_most_one_in_total_and_in_each_class(strata, fold_count):
    counts = np.zeros((8, fold_count), int)
    np.add.at(counts, (strata, partition_samples(PartitionSpec.from_fold_count(fold_count), strata)), 1)
    assert np.ptp(counts, axis=1).max() <= 1
    assert np.ptp(counts.sum(axis=0)) <= 1


@pytest.mark.parametrize(
    "strata",
    [pytest.param(np.arange(200) // 2, id="two-per-class"), pytest.param(np.full(200, -1), id="no-class")],
)
def test_splits_reach_their_fractions_with_tiny_strata_or_no_classes(strata):
    partitions = partition_samples(SPLIT_SPEC, strata)
    assert np.bincount(partitions).tolist() == [20, 40, 140]
    assert set(strata[partitions == TRAIN_PARTITION]) == set(strata)


@pytest.mark.parametrize(
    "spec", [pytest.param(SPLIT_SPEC, id="splits"), pytest.param(PartitionSpec.from_fold_count(5), id="folds")]
)
def test_groups_with_mixed_classes_are_stratified(spec):
    generator = np.random.default_rng(0)
    groups = np.repeat(np.arange(300), generator.geometric(0.15, 300))
    has_group_class = generator.random(len(groups)) < 0.7
    strata = np.where(has_group_class, groups % 3, generator.choice(4, len(groups), p=[0.6, 0.2, 0.1, 0.1]))

    counts = np.zeros((4, len(spec.fractions)))
    np.add.at(counts, (strata, partition_samples(spec, strata, groups)), 1)

    assert np.abs(counts / counts.sum(axis=1, keepdims=True) - spec.fractions).max() < 0.02


def test_group_too_large_for_a_split_stays_in_train():
    partitions = partition_samples(SPLIT_SPEC, strata=[0] * 100, groups=[0] * 35 + [1] * 30 + list(range(2, 37)))
    assert np.bincount(partitions).tolist() == [10, 20, 70]


def scan_groups(source, **options):
    """Returns the ids of each group that has at least two samples."""
    samples = scan_samples(source, **options).samples
    ids_by_group = defaultdict(list)
    for id, group_hash in zip(samples.ids, samples.rows["group_hash"].tolist(), strict=True):
        if group_hash:
            ids_by_group[group_hash].append(id)
    return sorted(ids for ids in ids_by_group.values() if len(ids) > 1)


def test_possible_group_column_is_ambiguous_if_splits_are_sampled(tmp_path):
    rows = "".join(f"{index}.jpg,{'ab'[index // 2 % 2]},L{index // 2},S{index}\n" for index in range(6))
    write_empty_files(tmp_path, *(f"source/{index}.jpg" for index in range(6)))
    write_tree(tmp_path, {"table.csv": "image,dx,lesion_id,study_id\n" + rows})
    options = {"source": tmp_path / "source", "labels": tmp_path / "table.csv"}

    assert scan_groups(**options) == []
    for sampling_option in ({"validation": 0.3}, {"folds": 2}):
        error = get_scan_error(**options, **sampling_option)
        assert error.code == "possible_group_leakage"
        suggested_arguments = [list(interpretation.arguments) for interpretation in error.interpretations]
        assert suggested_arguments == [["--group", "lesion_id"], ["--group", "none"]]
    assert scan_groups(**options, folds=2, group="none") == []
    lesion_groups = [[f"{index}.jpg", f"{index + 1}.jpg"] for index in (0, 2, 4)]
    assert scan_groups(**options, folds=2, group="lesion_id") == lesion_groups
    assert "'patient'" in str(get_scan_error(**options, group="patient", label_column="dx"))


def test_groups_come_from_roboflow_names_and_from_group_pattern(tmp_path):
    augmented_ids = [f"a/x_jpg.rf.{digit * 32}.jpg" for digit in "0f"]
    other_ids = [f"a/y_jpg.rf.{'1' * 32}.jpg", "a/v1-1.jpg", "b/v1-2.jpg", "b/v2-1.jpg"]
    source = write_empty_files(tmp_path, *augmented_ids, *other_ids)

    assert scan_groups(source) == [augmented_ids]
    assert scan_groups(source, group="none") == []
    assert scan_groups(source, group_pattern=r"(v\d)-") == [["a/v1-1.jpg", "b/v1-2.jpg"], augmented_ids]
    assert get_scan_error(source, group_pattern="(z)").code == "no_groups"
    error = get_scan_error(source, group="patient")
    assert error.code == "option_needs_table"
    assert "--group-pattern" in str(error)


def test_regression_dataset_is_split_by_group(tmp_path):
    rows = "".join(f"{index}.jpg,{index // 2},P{index // 2}\n" for index in range(20))
    write_tree(tmp_path, *(f"source/{index}.jpg" for index in range(20)), {"table.csv": "image,age,patient\n" + rows})

    report = convert_quietly(
        tmp_path / "source", labels=tmp_path / "table.csv", target="age", group="patient", validation=0.2
    )

    assert report["splits"] == {"train": 16, "validation": 4}
    validation_ids = readers.ids(report["output"], "validation")
    counts_by_patient = Counter(int(id.removesuffix(".jpg")) // 2 for id in validation_ids)
    assert set(counts_by_patient.values()) == {2}


def test_more_folds_than_groups_is_an_error(tmp_path):
    error = get_convert_error(write_pets(tmp_path / "source"), folds=3, group_pattern="(.+)/")
    assert error.code == "too_many_folds"
    assert "only 2" in str(error)


def test_each_fold_is_read_as_validation_with_the_others_as_train(tmp_path):
    dataset = convert_quietly(write_pets(tmp_path / "source", 13), folds=3, test=0.15, shards=2)["output"]
    ids_by_fold = [readers.ids(dataset, "validation", fold=fold) for fold in range(3)]

    assert sorted(map(len, ids_by_fold)) == [7, 7, 8]
    assert sorted(id for ids in ids_by_fold for id in ids) == sorted(readers.ids(dataset))
    assert readers.ids(dataset, "test", fold=1) == readers.ids(dataset, "test")
    assert [record.id for record in readers.records(dataset, "val[1:]", fold=2)] == ids_by_fold[2][1:]

    def load_ids_and_folds(split):
        records = readers.load(dataset, split, fold=1, batch_size=None, extras=["id", "fold"])
        ids_and_folds = [(extras["id"].decode(), extras["fold"]) for *_, extras in records.as_numpy_iterator()]
        assert len(ids_and_folds) == len(records)
        return ids_and_folds

    assert load_ids_and_folds("validation") == [(id, 1) for id in ids_by_fold[1]]
    assert sorted(load_ids_and_folds("train")) == sorted((id, fold) for fold in (0, 2) for id in ids_by_fold[fold])
    with pytest.raises(readers.UsageError, match="0 to 2"):
        readers.ids(dataset, fold=3)


def test_note_on_missing_groups_lists_only_train_samples(tmp_path):
    table = "file,label,patient\n1.jpg,a,x\n2.jpg,b,\n"
    write_empty_files(tmp_path, "train/1.jpg", "train/2.jpg", "test/3.jpg", {"train.csv": table})
    (note,) = scan_samples(tmp_path, labels="train.csv", group="patient").diagnostics.notes
    assert note.endswith(": train/2.jpg")
