"""Finds, checks and summarizes TFRecord files that have no tfshard manifest, whether plain or compressed."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from readers.dataset import Dataset, DatasetNotFoundError
from readers.inspection.reports import Fault, FeatureSummary, TFRecordFilesReport, create_fault
from schemas import concurrency, naming, record_files, tfds_metadata, tfrecord
from schemas.errors import DatasetError
from schemas.example import Example
from schemas.images.codecs import signatures
from schemas.storage import files

_MAX_PARSED_RECORDS_PER_FILE = 1000  # the remaining records are only counted and checksummed


def open_dataset_or_files(location: str | os.PathLike[str]) -> Dataset | list[str]:
    """Returns the tfshard dataset at `location` or, if there is none, the paths of the TFRecord files there.

    Raises `DatasetError` if there are neither, or if the files belong to a tfshard dataset that has lost its manifest.
    """
    try:
        return Dataset.open(location)
    except DatasetNotFoundError:
        path = files.get_absolute_path(location)
        record_paths = _find_record_files(path)
        tfds_info = files.read_if_exists(files.join_path(path, naming.TFDS_INFO_FILE)) or b""
        if tfds_metadata.DESCRIPTION.encode() in tfds_info:
            raise DatasetError(
                f"{location} is a tfshard dataset without its {naming.MANIFEST_FILE}. Convert again, with --overwrite.",
                "missing_manifest",
            ) from None
        if not record_paths:
            raise
        return record_paths


def _find_record_files(path: str) -> list[str]:
    """Returns `path` if it is a file, or else the sorted TFRecord files that it contains or matches as a glob."""
    path_info = files.stat_path(path)
    if path_info and path_info.kind == "file":
        return [path]
    if path_info:
        root = path
        entries = list(files.scan_directory(path))
    else:
        root = record_files.get_pattern_root(path)
        entries = record_files.find_matching_files(path)
    file_paths = [files.join_path(root, entry.name) for entry in entries if entry.kind == "file"]
    return sorted(filter(_is_record_file, file_paths))


def _is_record_file(path: str) -> bool:
    """A file with a TFRecord name counts even without a valid header, so that the damage is reported."""
    if record_files.has_tfrecord_name(path):
        return True
    return record_files.starts_with_record(files.read_bytes(path, 0, record_files.HEAD_BYTES))


def summarize_record_files(paths: Sequence[str]) -> TFRecordFilesReport:
    """Checks every record's checksums, and lists the features of each file's first records."""
    scans = list(concurrency.map_ordered(concurrency.get_thread_pool(), _scan_file, paths))
    features: dict[str, FeatureSummary] = {}
    for scan in scans:
        for key, summary in scan.features.items():
            _merge_feature(features, key, summary)
    faults = [scan.fault for scan in scans if scan.fault]
    return TFRecordFilesReport(
        ok=not faults,
        records=sum(scan.record_count for scan in scans),
        shards=len(scans),
        bytes=sum(scan.size_bytes for scan in scans),
        files={scan.path: scan.record_count for scan in scans},
        damage=faults,
        records_examined=sum(min(scan.record_count, _MAX_PARSED_RECORDS_PER_FILE) for scan in scans),
        not_examples=sum(scan.non_example_count for scan in scans),
        features={key: features[key] for key in sorted(features)},
    )


@dataclass
class _FileScan:
    """What one file contains before its first fault."""

    path: str
    size_bytes: int
    record_count: int = 0
    non_example_count: int = 0
    features: dict[str, FeatureSummary] = field(default_factory=dict)
    fault: Fault | None = None

    def add_record(self, payload: bytes) -> None:
        if self.record_count < _MAX_PARSED_RECORDS_PER_FILE:
            example = Example.from_bytes(payload)
            if not example:
                self.non_example_count += 1
            for key in example:
                _merge_feature(self.features, key, _summarize_values(example.get_kind(key), example.get_values(key)))
        self.record_count += 1


def _scan_file(path: str) -> _FileScan:
    file_info = files.stat_path(path)
    scan = _FileScan(path, file_info.size if file_info else 0)
    try:
        for payload in record_files.read_payloads(path):
            scan.add_record(payload)
    except tfrecord.CorruptRecordError as error:
        scan.fault = create_fault(path, error.problem, error.record, error.offset)
    return scan


def _summarize_values(kind: str, values: Sequence[Any]) -> FeatureSummary:
    """Returns the summary of one feature in one record."""
    byte_strings = values if kind == "bytes" else []
    image_format = signatures.detect_image_format(byte_strings[0]) if byte_strings else None
    return FeatureSummary(
        types=[kind],
        length=[len(values), len(values)],
        bytes=_compute_range(map(len, byte_strings)) or None,
        content=[image_format] if image_format else [],
        records=1,
    )


def _merge_feature(features: dict[str, FeatureSummary], key: str, summary: FeatureSummary) -> None:
    """Merges `summary` into `features[key]`."""
    if previous := features.get(key):
        byte_lengths = [*(previous["bytes"] or []), *(summary["bytes"] or [])]
        summary = FeatureSummary(
            types=sorted({*previous["types"], *summary["types"]}),
            length=_compute_range(previous["length"] + summary["length"]),
            bytes=_compute_range(byte_lengths) or None,
            content=sorted({*previous["content"], *summary["content"]}),
            records=previous["records"] + summary["records"],
        )
    features[key] = summary


def _compute_range(values: Iterable[int]) -> list[int]:
    """Returns `[minimum, maximum]`, or an empty list if there are no values."""
    value_list = list(values)
    return [min(value_list), max(value_list)] if value_list else []
