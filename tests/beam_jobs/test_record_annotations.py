"""Annotations for records, whose ids are arbitrary text and whose splits are already known."""

from typing import NamedTuple

import pytest

from beam_jobs import TfshardError
from beam_jobs.annotations.context import AnnotationContext, AnnotationFiles
from beam_jobs.annotations.detection import parse_annotations
from beam_jobs.annotations.source_splits import has_class_directories, resolve_source_splits
from beam_jobs.builders.feature_builder import build_features
from beam_jobs.sample_table import SampleTable
from beam_jobs.settings import Settings
from beam_jobs.source_scan import PixelFormat, SourceScan
from schemas.errors import RejectionCode
from schemas.naming import SPLITS
from tests.beam_jobs.scan_helpers import ScannedLabels
from tests.helpers import write_tree


class Record(NamedTuple):
    split: str
    held_id: str


# By sample id, which differs from the held id where that repeats.
RECORDS = {
    "cat/1": Record("train", "cat/1"),
    "test/2": Record("train", "test/2"),
    "img_7@train.tfrecord#2": Record("train", "img_7"),
    "img_7": Record("test", "img_7"),
}


@pytest.fixture
def create_context(tmp_path):
    def create_from_records(records=RECORDS, **options):
        settings = Settings(write_tree(tmp_path / "src", {"train.tfrecord": ""}), **options)
        splits = [SPLITS.index(record.split) for record in records.values()]
        scan = SourceScan(SampleTable.from_ids(list(records), split=splits), PixelFormat(is_encoded=True))
        record_paths = {sample_id: f"{record.split}/{record.held_id}" for sample_id, record in records.items()}
        annotation_files = AnnotationFiles.from_settings(settings, settings.source_path)
        return AnnotationContext(scan, settings.source_path, annotation_files, settings, record_paths)

    return create_from_records


@pytest.fixture
def write_file(tmp_path):
    return lambda name, text: write_tree(tmp_path, {name: text}) / name


def parse_labels(context):
    return ScannedLabels.from_samples(build_features(parse_annotations(context), None, None))


def get_parse_error(context):
    with pytest.raises(TfshardError) as caught:
        parse_annotations(context)
    return caught.value


def test_slashes_in_ids_give_no_splits_and_no_classes(create_context):
    context = create_context()
    scan = resolve_source_splits(context).scan
    assert scan.samples.ids.tolist() == list(RECORDS)
    assert [SPLITS[split] for split in scan.samples.rows["split"]] == [record.split for record in RECORDS.values()]
    assert scan.diagnostics.layout == ()
    assert not has_class_directories(context)
    assert get_parse_error(context).code == "unlabelled_split"


def test_table_labels_train_if_test_holds_the_same_id(create_context, write_file):
    result = parse_labels(create_context(labels=write_file("t.csv", "id,label\ncat/1,a\ntest/2,b\nimg_7,b\n")))
    assert result.format_labels() == {
        "cat/1": "train a",
        "test/2": "train b",
        "img_7@train.tfrecord#2": "train b",
        "img_7": "test None",
    }
    assert result.layout == "t.csv: files from column id, targets from column label"


def test_cells_may_start_with_the_split_and_rejections_have_sample_ids(create_context, write_file):
    table = write_file("t.csv", "id,label\ntrain/cat/1,a\ntrain/test/2,b\ntest/img_7,a\n")
    result = parse_labels(create_context(labels=table))
    assert result.format_labels() == {"cat/1": "train a", "test/2": "train b", "img_7": "test a"}
    assert result.rejection_codes == {"img_7@train.tfrecord#2": RejectionCode.NOT_ANNOTATED}


def test_id_that_repeats_within_a_split_is_ambiguous(create_context, write_file):
    records = {"a": Record("train", "a"), "a@train.tfrecord#1": Record("train", "a")}
    error = get_parse_error(create_context(records, labels=write_file("t.csv", "id,label\na,x\n")))
    assert error.code == "ambiguous_file_name"
    assert "a, a@train.tfrecord#1" in str(error)


def test_file_lists_move_records_and_unlisted_records_keep_their_rows(create_context, write_file):
    file_lists = [f"train={write_file('a.txt', 'cat/1')}", f"validation={write_file('b.txt', 'test/2')}"]
    table = write_file("t.csv", "id,label\ncat/1,a\ntest/2,a\nimg_7,b\n")
    result = parse_labels(create_context(split=file_lists, labels=table))
    assert result.format_labels() == {"cat/1": "train a", "test/2": "validation a", "img_7": "test None"}
    assert result.rejection_codes == {"img_7@train.tfrecord#2": RejectionCode.NOT_ANNOTATED}
    assert "have no file" not in result.notes


def test_split_option_cannot_name_a_part_of_an_id(create_context):
    assert get_parse_error(create_context(split="validation=cat")).code == "split_path_not_found"


def test_label_pattern_applies_to_the_whole_held_id(create_context):
    result = parse_labels(create_context(label_pattern=r"^(\w+)/"))
    assert result.format_labels() == {"cat/1": "train cat", "test/2": "train test", "img_7": "test None"}
    assert result.rejection_codes == {"img_7@train.tfrecord#2": RejectionCode.MISSING_TARGET}
