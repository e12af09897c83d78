"""Finds the TFRecord files that a path, a directory or a pattern names."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from posixpath import basename, dirname
from typing import NamedTuple

from beam_jobs.diagnostics import Diagnostics
from beam_jobs.sources.arrays.formats import detect_array_format
from beam_jobs.sources.base import SourceCandidate
from beam_jobs.sources.directory_tree import EXCLUDED, DirectoryEntries, compile_glob, is_system_file
from schemas import record_files
from schemas.errors import AmbiguousInputError, Interpretation, TfshardError, format_list
from schemas.storage import files
from schemas.storage.files import FileInfo

_SHARD_NAME = re.compile(r"(.*?)(\d{1,9})([-_]of[-_])(\d{1,6})(\D[^/]*|)", re.DOTALL)
_ANNOTATION_SUFFIXES = (".xml", ".json", ".jsonl", ".csv", ".txt", ".yaml", ".yml")
_NON_RECORD_SUFFIXES = (*_ANNOTATION_SUFFIXES, ".pbtxt", ".idx", ".ledger")
_MAX_ILLUSTRATIONS = 5  # up to this many images in one directory beside records are a README's figures, not a dataset


class ShardSeries(NamedTuple):
    """Files whose names differ only in their index, such as `train-00003-of-01024`."""

    prefix: str
    index_width: int
    separator: str  # such as `-of-`
    total: str  # as it is written, with its leading zeros
    suffix: str

    @classmethod
    def from_path(cls, path: str) -> ShardSeries | None:
        match = _SHARD_NAME.fullmatch(path)
        if not match:
            return None
        prefix, index, separator, total, suffix = match.groups()
        return cls(prefix, min(len(index), len(total)), separator, total, suffix)

    def format_path(self, index: int) -> str:
        return f"{self.prefix}{index:0{self.index_width}d}{self.separator}{self.total}{self.suffix}"


@dataclass(frozen=True)
class DiscoveredFiles:
    """The files of a TFRecord source. All paths are relative to `root`."""

    root: str
    record_files: list[FileInfo]
    compressed_paths: frozenset[str]  # of `record_files`
    neighbor_paths: Sequence[str]  # the files among and beside them, which may describe them
    unused_paths: Sequence[str]  # the source's own files that hold no records
    diagnostics: Diagnostics
    would_include: Callable[[str], bool]  # whether a file of that path would be part of the source, if it existed

    def check_shards_present(self, expected_paths: Sequence[str], allows_missing: bool) -> tuple[str, ...]:
        """Raises `TfshardError` if a path of `expected_paths` is missing, or with `allows_missing` returns a note."""
        present_paths = {file.name for file in self.record_files}
        missing_paths = [path for path in expected_paths if path not in present_paths and self.would_include(path)]
        if not missing_paths:
            return ()
        if allows_missing:
            return (f"{len(missing_paths):,} shards are missing: {format_list(missing_paths, 3)}",)
        raise TfshardError(
            f"{self.root} lacks {len(missing_paths):,} of its shards: {format_list(missing_paths, 3)}. "
            "Download them, or pass --allow-missing-shards to convert the rest.",
            "missing_shards",
        )

    def list_series_paths(self) -> list[str]:
        """Returns every path that the shards' names imply. A series counts from 0, unless it has `N-of-N`."""
        present_paths = {file.name for file in self.record_files}
        expected_paths: list[str] = []
        for series in filter(None, dict.fromkeys(map(ShardSeries.from_path, sorted(present_paths)))):
            total = int(series.total)
            first_index = 1 if series.format_path(total) in present_paths else 0
            expected_paths += map(series.format_path, range(first_index, first_index + total))
        return expected_paths


def discover_files(candidate: SourceCandidate) -> DiscoveredFiles | None:
    """Returns None if `candidate` is no TFRecord source."""
    parent, last_component = os.path.split(candidate.path)
    if candidate.head is not None:
        if not (record_files.starts_with_record(candidate.head) or record_files.has_tfrecord_name(last_component)):
            return None
        file = files.stat_path(candidate.path)
        return file and _discover_named_files(candidate, parent, [file], lambda _: False)
    if not candidate.is_pattern:
        return _discover_in_directory(candidate)
    matched_files = record_files.find_matching_files(candidate.path)
    if not matched_files:
        return None
    return _discover_named_files(
        candidate,
        record_files.get_pattern_root(candidate.path),
        matched_files,
        lambda path: record_files.matches_pattern(basename(path), last_component),
    )


def _discover_named_files(
    candidate: SourceCandidate, root: str, named_files: Sequence[FileInfo], would_match: Callable[[str], bool]
) -> DiscoveredFiles:
    """For one file or a pattern's matches. The files beside them are not part of the source, but may describe it."""
    output_path = files.get_real_path(candidate.settings.output)
    is_excluded = candidate.tree.get_exclusion_reason
    named_files = [
        file
        for file in named_files
        if not files.is_within(files.get_real_path(files.join_path(root, file.name)), output_path)
    ]
    entries = DirectoryEntries("", other_files=[file for file in named_files if not is_excluded(file.name)])
    entries.ignored_paths[EXCLUDED] += [file.name for file in named_files if is_excluded(file.name)]
    neighbor_paths = [
        files.join_path(directory, file.name).lstrip("/")
        for directory in sorted({"", *(dirname(file.name) for file in named_files)})
        for file in files.scan_directory(files.join_path(root, directory), with_sizes=False)
        if file.kind == "file" and not is_system_file(file.name)
    ]
    neighbor_paths = sorted(path for path in neighbor_paths if not is_excluded(path))
    heads = _read_heads(root, [file.name for file in entries.other_files])
    return _collect_files(candidate, root, [entries], heads, neighbor_paths, would_match)


def _discover_in_directory(candidate: SourceCandidate) -> DiscoveredFiles | None:
    settings = candidate.settings
    heads = _read_heads(candidate.path, candidate.top_levels.other_files)
    if not (_select_record_paths(heads) or settings.keys):
        return None  # which spares a directory of images the full walk
    directories = list(candidate.tree.walk_directories())
    other_paths = [file.name for directory in directories for file in directory.other_files]
    heads |= _read_heads(candidate.path, [path for path in other_paths if path not in heads])
    record_paths = _select_record_paths(heads)
    if not record_paths:
        return None

    if not settings.keys:
        image_paths = [file.name for directory in directories for file in directory.images]
        has_many_images = len(image_paths) > _MAX_ILLUSTRATIONS
        has_image_directories = len(set(map(dirname, image_paths))) > 1
        has_annotations = (
            settings.annotation_paths
            or settings.label_pattern
            or any(path.lower().endswith(_ANNOTATION_SUFFIXES) for path in other_paths)
        )
        if has_many_images and (has_image_directories or has_annotations):
            return None  # a dataset of image files, from which someone has made records
        rival_paths = [
            path for path, head in heads.items() if path not in record_paths and detect_array_format(path, head)
        ]
        if has_many_images or has_image_directories:
            rival_paths += image_paths
        _check_no_rival_source(candidate.path, record_paths, rival_paths)
    return _collect_files(candidate, candidate.path, directories, heads, other_paths, lambda _: True)


def _check_no_rival_source(root: str, record_paths: Sequence[str], rival_paths: Sequence[str]) -> None:
    if rival_paths:
        raise AmbiguousInputError(
            f"{root} holds both the TFRecords in {format_list(record_paths, 3)}, and {format_list(rival_paths, 3)}.",
            [
                Interpretation.from_option("the TFRecords", "--exclude", suggest_globs(rival_paths, record_paths)),
                Interpretation.from_option("the other files", "--exclude", suggest_globs(record_paths, rival_paths)),
            ],
            "several_source_kinds",
        )


def list_path_prefixes(path: str) -> list[str]:
    """Returns `a`, `a/b` and `a/b/c` for `a/b/c`. A glob selects a file if it matches any of them."""
    return [path[: match.start()] for match in re.finditer("/|$", path)]


def suggest_globs(selected_paths: Sequence[str], other_paths: Sequence[str]) -> list[str]:
    """Returns a short list of globs that match all of `selected_paths` and none of `other_paths`."""
    generalizations: list[Callable[[str], str]] = [
        lambda path: f"./{path.partition('/')[0]}",
        lambda path: f"./{dirname(path)}",
        lambda path: "*" + os.path.splitext(path)[1],
        lambda path: "./" + re.sub(r"\d+", "*", path, count=1),
        lambda path: "./" + re.sub(r"\d+(?=[-_]of[-_])", "*", path),
    ]
    if len(selected_paths) > 1:
        other_prefixes = {prefix for path in other_paths for prefix in list_path_prefixes(path)}
        for generalize_path in generalizations:
            globs = sorted(set(map(generalize_path, selected_paths)))
            if "./" not in globs and not any(any(map(compile_glob(glob, ""), other_prefixes)) for glob in globs):
                return globs
    return [f"./{path}" for path in selected_paths]


def _read_heads(root: str, paths: Sequence[str]) -> dict[str, bytes]:
    """Returns the first bytes of each file that may hold records. TensorBoard's logs have the same framing."""
    paths = [
        path for path in paths if not path.lower().endswith(_NON_RECORD_SUFFIXES) and "tfevents" not in basename(path)
    ]
    full_paths = [files.join_path(root, path) for path in paths]
    heads = files.map_paths(lambda path: files.read_bytes(path, 0, record_files.HEAD_BYTES), full_paths)
    return dict(zip(paths, heads, strict=True))


def _select_record_paths(heads: Mapping[str, bytes]) -> list[str]:
    """A file whose start is damaged or missing is recognized by its name, or by the other files of its series."""
    valid_paths = {path for path, head in heads.items() if record_files.starts_with_record(head)}
    known_series = set(map(ShardSeries.from_path, valid_paths)) - {None}
    return sorted(
        path
        for path in heads
        if path in valid_paths or record_files.has_tfrecord_name(path) or ShardSeries.from_path(path) in known_series
    )


def _collect_files(
    candidate: SourceCandidate,
    root: str,
    directories: Sequence[DirectoryEntries],
    heads: Mapping[str, bytes],
    neighbor_paths: Sequence[str],
    would_match: Callable[[str], bool],
) -> DiscoveredFiles:
    remaining_files = {file.name: file for directory in directories for file in directory.other_files}
    record_paths = _select_record_paths(heads)
    selected_files = [remaining_files.pop(path) for path in record_paths]
    ignored_paths: dict[str, list[str]] = defaultdict(list)
    for directory in directories:
        ignored_paths["image beside the TFRecords"] += [file.name for file in directory.images]
        for reason, paths in directory.ignored_paths.items():
            ignored_paths[reason] += paths
    return DiscoveredFiles(
        root=root,
        record_files=selected_files,
        compressed_paths=frozenset(path for path in record_paths if record_files.is_compressed(heads[path])),
        neighbor_paths=neighbor_paths,
        unused_paths=list(remaining_files),
        diagnostics=Diagnostics.from_ignored_paths(ignored_paths) + Diagnostics(notes=candidate.tree.get_notes()),
        would_include=lambda path: would_match(path) and not candidate.tree.get_exclusion_reason(path),
    )
