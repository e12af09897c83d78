"""Selects the `Source` for a path or a catalog name, after downloading or extracting it where necessary."""

import os
from collections.abc import Callable

from beam_jobs import name_patterns
from beam_jobs.settings import Settings
from beam_jobs.sources import archive
from beam_jobs.sources.arrays.formats import detect_arrays, detect_npy_directory
from beam_jobs.sources.base import HEAD_BYTES, Source, SourceCandidate
from beam_jobs.sources.catalog import entries
from beam_jobs.sources.directory_tree import is_system_file
from beam_jobs.sources.image_directory import detect_image_directory
from beam_jobs.sources.tfrecords.detection import detect_tfrecords
from schemas.errors import TfshardError, format_list
from schemas.naming import CATALOG
from schemas.storage import files

# Tried in order. Each returns None for a candidate of another kind, and the last accepts any directory.
SOURCE_DETECTORS: list[Callable[[SourceCandidate], Source | None]] = [
    detect_tfrecords,
    detect_npy_directory,
    detect_arrays,
    detect_image_directory,
]


def detect_source(settings: Settings, scratch_directory: str, quiet: bool) -> Source:
    """Returns the source that `settings` names. It may refer to files that were written to `scratch_directory`."""
    if settings.source_path:
        return _open_path(settings.source_path, settings, scratch_directory, content_version=None)
    dataset = entries.fetch_dataset(settings.source, scratch_directory, quiet)
    return _open_path(dataset.path, settings, scratch_directory, dataset.content_version)


def _open_path(path: str, settings: Settings, scratch_directory: str, content_version: str | None) -> Source:
    """`content_version` identifies the content of files that were extracted or generated, and so have new times."""
    file_info = files.stat_path(path)
    if file_info is None:
        if source := detect_tfrecords(SourceCandidate(path, None, settings, scratch_directory, is_pattern=True)):
            return source
        raise TfshardError(
            f"{path} does not exist. Specify a directory, array files, TFRecord files, an archive or one of "
            f"{format_list(CATALOG, 9)}.",
            "source_not_found",
        )

    head: bytes | None = None
    if file_info.kind != "directory":
        head = files.read_bytes(path, 0, HEAD_BYTES) if file_info.kind == "file" else b""
    elif content_version or settings.is_catalog_source:
        path = _skip_wrapper_directory(path)
    candidate = SourceCandidate(path, head, settings, scratch_directory, content_version)
    for detector in SOURCE_DETECTORS:
        if source := detector(candidate):
            return source

    if head and archive.has_archive_signature(head):
        output_directory = os.path.join(scratch_directory, "unpacked")
        archive.extract_archive(path, output_directory, settings)
        archive_version = content_version or f"{file_info.size} {file_info.version}"
        return _open_path(output_directory, settings, scratch_directory, archive_version)
    raise TfshardError(
        f"{path} is not a supported source. Specify a directory of images, a .zip or .tar file, .npz, .npy or idx "
        "arrays, CIFAR batches or TFRecord files. Pass a label table together with its images: "
        "tfshard convert DIRECTORY --labels TABLE",
        "unsupported_source",
    )


def _skip_wrapper_directory(directory: str) -> str:
    """Returns the only entry of `directory` if that is a directory and not a split, and otherwise `directory`.

    Archives usually wrap their content in such a directory. Skipping it gives an archive the ids of its extracted copy.
    """
    children = [entry for entry in files.scan_directory(directory, with_sizes=False) if not is_system_file(entry.name)]
    if len(children) != 1 or children[0].kind != "directory" or name_patterns.parse_split_name(children[0].name):
        return directory
    return files.join_path(directory, children[0].name)
