"""Recognizes a TFRecord source, and decides all that can be known from its names, metadata and first records."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from posixpath import basename, dirname

from beam_jobs.diagnostics import Diagnostics
from beam_jobs.settings import Settings
from beam_jobs.sources.base import Source, SourceCandidate
from beam_jobs.sources.tfrecords.declared_classes import CLASS_LIST_NAME
from beam_jobs.sources.tfrecords.discovery import DiscoveredFiles, discover_files, suggest_globs
from beam_jobs.sources.tfrecords.file_splits import assign_file_splits, match_split_options
from beam_jobs.sources.tfrecords.image_field import ImageField, detect_image_field
from beam_jobs.sources.tfrecords.keys import ExplicitKeys
from beam_jobs.sources.tfrecords.metadata import SourceMetadata, read_metadata
from beam_jobs.sources.tfrecords.record_parser import RecordFileSet, RecordParser
from beam_jobs.sources.tfrecords.record_table import RecordFile
from beam_jobs.sources.tfrecords.source import TfrecordSource
from schemas import concurrency, naming
from schemas.errors import AmbiguousInputError, Interpretation, TfshardError, UsageError, format_list
from schemas.example import Example
from schemas.storage import files

_SAMPLED_RECORD_COUNT = 16
_MAX_DOWNLOAD_BYTES = 8 << 30  # a source in an object store up to this size is downloaded, not read record by record
_SPLITS_BY_DIRECTORY_NAME = {"val": "validation", "valid": "validation", **{split: split for split in naming.SPLITS}}


def detect_tfrecords(candidate: SourceCandidate) -> Source | None:
    """Returns the source of the TFRecord files that `candidate` names, or None if it names none."""
    settings = candidate.settings
    discovered = None if settings.is_catalog_source else discover_files(candidate)
    if not discovered:
        _check_source_is_not_the_output(candidate)
        return None
    if not discovered.record_files:
        raise TfshardError(
            f"{candidate.path} matches no TFRecord file. For images and arrays, give a directory.", "no_tfrecords"
        )
    if settings.split_column and not settings.labels:
        raise UsageError(
            "--split-column is for a table. TFRecords get their splits from their paths or from --split.",
            "option_needs_table",
        )

    metadata_directory, metadata = _find_metadata(discovered, settings)
    paths = _sort_record_paths(discovered, metadata_directory, metadata)
    paths_by_split_option = match_split_options(paths, discovered.root, settings.split)
    declared_splits = {
        _join_relative(metadata_directory, shard_name): shard.split for shard_name, shard in metadata.shards.items()
    }
    expected_paths = list(declared_splits) or discovered.list_series_paths()
    notes = discovered.check_shards_present(expected_paths, settings.allow_missing_shards)
    default_split = _get_default_split(candidate, discovered.root)
    splits = assign_file_splits(
        paths, settings.source_path or "", paths_by_split_option, declared_splits, default_split
    )
    sizes = {file.name: file.size for file in discovered.record_files}
    record_files = [
        RecordFile(path, files.join_path(discovered.root, path), sizes[path], splits[path]) for path in paths
    ]

    explicit_keys = ExplicitKeys.from_settings(settings)
    first_records = _read_first_records(record_files, settings)
    image_field = detect_image_field(first_records, explicit_keys, metadata, settings.source_path or "")
    id_list_options = tuple(option for option in settings.split if option not in paths_by_split_option)
    parser = RecordParser(
        settings=settings.with_parsed_values(split=id_list_options),
        explicit_keys=explicit_keys,
        metadata=metadata,
        image_key=image_field.key,
        sampled_keys=sorted({key for record in first_records for key in record}),
    )
    file_set = RecordFileSet(
        root=discovered.root,
        metadata_directory=files.join_path(discovered.root, metadata_directory),
        record_files=_prepare_for_random_access(record_files, discovered, candidate),
        class_list_paths={} if metadata.schema else _find_class_lists(discovered),
    )
    diagnostics = _describe_source(discovered, record_files, metadata_directory, metadata, image_field)
    return TfrecordSource(discovered.root, file_set, image_field, parser, diagnostics + Diagnostics(notes=notes))


def _join_relative(directory: str, filename: str) -> str:
    return f"{directory}/{filename}" if directory else filename


def _check_source_is_not_the_output(candidate: SourceCandidate) -> None:
    """Raises `UsageError` for a source such as `pets` that holds nothing but the output `pets/1.0.0`."""
    output = candidate.settings.output
    if candidate.head is not None or dirname(files.get_real_path(output)) != files.get_real_path(candidate.path):
        return
    if not any(candidate.top_levels) and files.stat_path(files.join_path(output, naming.MANIFEST_FILE)):
        raise UsageError(
            f"{candidate.path} holds only the dataset that would be replaced. Pass another --name or --output.",
            "output_is_source",
        )


def _find_metadata(discovered: DiscoveredFiles, settings: Settings) -> tuple[str, SourceMetadata]:
    """Returns the directory of the records' dataset, relative to the root, and its metadata."""
    filenames_by_directory = {dirname(file.name): set[str]() for file in discovered.record_files}
    for path in discovered.neighbor_paths:
        if dirname(path) in filenames_by_directory:
            filenames_by_directory[dirname(path)].add(basename(path))
    metadata_by_directory = {
        directory: read_metadata(files.join_path(discovered.root, directory), filenames)
        for directory, filenames in filenames_by_directory.items()
    }
    if not any(metadata.shards for metadata in metadata_by_directory.values()):
        return "", SourceMetadata()
    if len(metadata_by_directory) > 1:
        directories = format_list(directory or "." for directory in metadata_by_directory)
        raise TfshardError(
            f"{settings.source_path} holds several sets of records: {directories}. "
            "Give one as the source, or use --exclude.",
            "several_datasets",
        )
    ((directory, metadata),) = metadata_by_directory.items()
    dataset_path = files.get_real_path(files.join_path(discovered.root, directory))
    if files.is_within(files.get_real_path(settings.output), dataset_path):
        raise UsageError(
            f"{settings.output} is inside the dataset that is the source. Pass another --output.", "output_is_source"
        )
    return directory, metadata


def _sort_record_paths(discovered: DiscoveredFiles, metadata_directory: str, metadata: SourceMetadata) -> list[str]:
    """Sorts in the dataset's order, or else naturally, so that `test2` comes before `test10`."""
    shard_indices = {shard_name: index for index, shard_name in enumerate(metadata.shards)}

    def get_sort_key(path: str) -> tuple[int, str]:
        padded_path = re.sub(r"\d+", lambda number: number[0].zfill(20), path)
        return shard_indices.get(basename(path), len(shard_indices)), padded_path

    paths = sorted((file.name for file in discovered.record_files), key=get_sort_key)
    foreign_paths = [path for path in paths if shard_indices and basename(path) not in shard_indices]
    if foreign_paths:
        globs = suggest_globs(foreign_paths, sorted(set(paths) - set(foreign_paths)))
        raise AmbiguousInputError(
            f"{format_list(foreign_paths, 3)} is no shard of the dataset in "
            f"{files.join_path(discovered.root, metadata_directory)}, and should be moved elsewhere.",
            [Interpretation.from_option("the dataset alone", "--exclude", globs)],
            "foreign_shard",
        )
    return paths


def _get_default_split(candidate: SourceCandidate, root: str) -> str:
    """For files whose paths mention no split: the one split of `--keys`, or that of the directory that was given."""
    key_splits = {option.split for option in candidate.settings.keys} - {""}
    if len(key_splits) == 1:
        return key_splits.pop()
    return "train" if candidate.head is not None else _SPLITS_BY_DIRECTORY_NAME.get(basename(root).lower(), "train")


def _read_first_records(record_files: Sequence[RecordFile], settings: Settings) -> list[Example]:
    payloads = (payload for file in record_files if file.size for payload in file.read_payloads())
    records = list(map(Example.from_bytes, itertools.islice(payloads, _SAMPLED_RECORD_COUNT)))
    if not records:
        names = format_list((file.name for file in record_files), 3)
        raise TfshardError(f"No images found in {settings.source_path}: {names} holds no record.", "no_images")
    return records


def _find_class_lists(discovered: DiscoveredFiles) -> dict[str, str]:
    return {
        path: files.join_path(discovered.root, path)
        for path in discovered.neighbor_paths
        if CLASS_LIST_NAME.fullmatch(basename(path))
    }


def _prepare_for_random_access(
    record_files: Sequence[RecordFile], discovered: DiscoveredFiles, candidate: SourceCandidate
) -> list[RecordFile]:
    """Decompresses the compressed files, and marks those of a small source in an object store for download."""
    should_download = (
        files.is_remote(discovered.root) and sum(file.size for file in record_files) <= _MAX_DOWNLOAD_BYTES
    )

    def prepare_file(file_index: int) -> RecordFile:
        file = record_files[file_index]
        local_path = files.join_path(candidate.scratch_directory, f"records-{file_index}")
        if file.name in discovered.compressed_paths:
            return file.decompress_to(local_path)
        return replace(file, path=local_path, download_url=file.path) if should_download else file

    thread_pool = concurrency.get_thread_pool(candidate.settings.workers)
    return list(concurrency.map_ordered(thread_pool, prepare_file, range(len(record_files))))


def _describe_source(
    discovered: DiscoveredFiles,
    record_files: Sequence[RecordFile],
    metadata_directory: str,
    metadata: SourceMetadata,
    image_field: ImageField,
) -> Diagnostics:
    file_counts = Counter(file.split for file in record_files)
    counts_text = ", ".join(f"{file_counts[split]:,} {split}" for split in naming.SPLITS if file_counts[split])
    image_kind = "raw pixels" if image_field.raw_layout else "images"
    layout = f"{metadata.description} (files: {counts_text})", f"{image_kind} from {image_field.key}"

    dataset_paths = {_join_relative(metadata_directory, filename) for filename in metadata.dataset_files}
    ignored_paths = {
        "not a TFRecord file": [
            path
            for path in discovered.unused_paths
            if path not in dataset_paths and not CLASS_LIST_NAME.fullmatch(basename(path))
        ],
        "empty TFRecord file": [file.name for file in record_files if not file.size],
    }
    return Diagnostics(layout=layout) + discovered.diagnostics + Diagnostics.from_ignored_paths(ignored_paths)
