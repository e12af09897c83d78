"""The current code updates a dataset that release 0.3.0 wrote, and counts only real changes."""

import pytest

import readers
from tests.regression import sources
from tests.regression.cases import CASES
from tests.regression.release import RELEASE_COMMIT, has_release_commit, run_with_release
from tests.regression.runner import OUTPUT_DIRECTORY, run_case, write_source
from tests.regression.snapshot import assert_snapshots_match

UNCHANGED_CASES = [
    "directories-duplicates",
    "directories-damaged-images",
    "directories-group-pattern",
    "tar",
    "table-groups-folds-columns",
    "table-multi-label",
    "table-regression",
    "boxes-coco",  # has a rejected box
    "boxes-table-cropped",
    "masks-index",  # has rejected masks
    "masks-binary",
    "npz-duplicates",
    "cifar100-binary",
    "tfrecords-kaggle",
    "tfrecords-boxes",
    "tfrecords-masks",
]
CHANGED_BOX_CASE = "boxes-coco-folds"
CHANGED_BOX_ID = "images/0.png"


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("release_datasets")


@pytest.fixture(scope="module")
def release_snapshots(release_directory):
    """Writes the datasets with the release. Each is then modified by one test only."""
    if not has_release_commit():
        pytest.skip(f"git or commit {RELEASE_COMMIT} (release 0.3.0) is not available")
    return run_with_release([*UNCHANGED_CASES, CHANGED_BOX_CASE], release_directory)


def get_nonzero_counts(report):
    return {change: count for change, count in (report["update"] or {}).items() if count}


def remove_record(snapshot, record_id):
    """Removes a record from `snapshot`, and returns its split, its index and the record."""
    for split, records in snapshot["records"].items():
        for index, record in enumerate(records):
            if record["id"] == record_id:
                return split, index, records.pop(index)
    raise KeyError(record_id)


def select_content(snapshot):
    return {key: snapshot[key] for key in ("classes", "class_files", "rejected_ids", "shards", "records")}


@pytest.mark.parametrize("case_name", UNCHANGED_CASES)
def test_unchanged_source_changes_no_record(case_name, release_directory, release_snapshots):
    directory = release_directory / case_name

    updated = run_case(CASES[case_name], directory)

    assert updated["outcome"] == {"raises": None}
    assert updated["report"]["status"] in ("converted", "up to date")
    assert get_nonzero_counts(updated["report"]) == {}
    assert_snapshots_match(select_content(release_snapshots[case_name]), select_content(updated))
    assert readers.verify(directory / OUTPUT_DIRECTORY, deep=True)["ok"]


def test_changed_box_is_relabelled_once(release_directory, release_snapshots):
    directory = release_directory / CHANGED_BOX_CASE
    original = release_snapshots[CHANGED_BOX_CASE]
    annotation_path = "annotations/instances.json"
    write_source({annotation_path: sources.create_coco(first_box_width=13)[annotation_path]}, directory)

    updated = run_case(CASES[CHANGED_BOX_CASE], directory)
    repeated = run_case(CASES[CHANGED_BOX_CASE], directory)

    assert updated["outcome"] == {"raises": None}
    assert get_nonzero_counts(updated["report"]) == {"relabelled": 1}
    assert get_nonzero_counts(repeated["report"]) == {}
    original_split, original_index, original_record = remove_record(original, CHANGED_BOX_ID)
    updated_split, updated_index, updated_record = remove_record(updated, CHANGED_BOX_ID)
    assert updated_record["target"]["boxes"] == [pytest.approx([1, 2, 14, 11], abs=1e-3)]
    assert updated_split == original_split
    assert updated_index == original_index
    assert updated_record["stored"]["fold"] == original_record["stored"]["fold"]
    assert_snapshots_match(select_content(original), select_content(updated))
    assert readers.verify(directory / OUTPUT_DIRECTORY, deep=True)["ok"]
