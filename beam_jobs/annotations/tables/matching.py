"""Matches the file names and paths in a table's cells to the source's samples."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from beam_jobs import name_patterns
from beam_jobs.annotations.context import AnnotationContext, AnnotationFile
from beam_jobs.annotations.directory_layout import DirectoryLayout, get_basename, get_parent
from beam_jobs.annotations.tables.table import Table
from beam_jobs.class_names import decode_text
from beam_jobs.source_scan import SourceScan
from schemas.errors import TfshardError, format_list
from schemas.storage import files

_IMAGE_EXTENSION = re.compile(rf"(?:{name_patterns.IMAGE_SUFFIX}|\.npy)$", re.IGNORECASE)
_NUMERIC_STEM = re.compile(r"0*(\d+)(?:[.,]0+)?")  # spreadsheets turn the id 007 into 7 or 7.0


class FileMatch(NamedTuple):
    """The files that a cell may mean."""

    file_indices: Sequence[int]  # into `FileIndex.paths`
    outer_prefix: str = ""  # the leading directories of the cell that are not part of those files' paths


_NO_MATCH = FileMatch(())


def has_image_extension(cell: str) -> bool:
    return _IMAGE_EXTENSION.search(cell) is not None


def split_path(path: str) -> list[str]:
    """Returns the components of a POSIX or Windows path, in Unicode's NFC form. There is at least one."""
    text = path if path.isascii() else unicodedata.normalize("NFC", path)
    if "/" not in text and "\\" not in text:
        return [text]
    return [component for component in text.replace("\\", "/").split("/") if component not in ("", ".")] or [""]


def _get_lookup_key(directories: Sequence[str], stem: str) -> str:
    number_match = _NUMERIC_STEM.fullmatch(stem)
    return "/".join([*directories, number_match[1] if number_match else stem]).lower()


class FileIndex:
    """Finds the paths that end with a cell's path, or with which it ends, in whole components.

    A cell may omit the extension or leading zeros, or differ in letter case. Exact matches take precedence.
    """

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths
        self._max_depth = 1 + max((path.count("/") + path.count("\\") for path in paths), default=0)
        self._indices_by_depth: dict[int, dict[str, list[int]]] = {}
        self._match_cache: dict[str, FileMatch] = {}

    def find_files(self, cell: str) -> FileMatch:
        if cell not in self._match_cache:
            self._match_cache[cell] = self._match_components(split_path(cell))
        return self._match_cache[cell]

    def _get_indices_by_key(self, depth: int) -> dict[str, list[int]]:
        """Returns the files by the key of their last `depth` components, or of all if they have fewer."""
        if depth not in self._indices_by_depth:
            indices_by_key = defaultdict(list)
            for file_index, path in enumerate(self.paths):
                *directories, name = split_path(path)[-depth:]
                indices_by_key[_get_lookup_key(directories, _IMAGE_EXTENSION.sub("", name))].append(file_index)
            self._indices_by_depth[depth] = indices_by_key
        return self._indices_by_depth[depth]

    def _match_components(self, components: list[str]) -> FileMatch:
        depth = min(len(components), self._max_depth)
        indices_by_key = self._get_indices_by_key(depth)
        name = components[-1]
        stem = _IMAGE_EXTENSION.sub("", name)
        for length in range(depth, 0, -1):
            directories = components[-length:-1]
            indices = indices_by_key.get(_get_lookup_key(directories, stem), [])
            if stem != name:  # a name with an extension must match in full, or be the stem of `a.jpg.png`
                indices = [index for index in indices if split_path(self.paths[index])[-1].lower() == name.lower()]
                indices = indices or indices_by_key.get(_get_lookup_key(directories, name), [])
            if len(indices) > 1:
                indices = [index for index in indices if self._is_exact_match(index, components[-length:])] or indices
            if indices:
                return FileMatch(indices, "/".join(components[:-length]))
        return _NO_MATCH

    def _is_exact_match(self, file_index: int, components: list[str]) -> bool:
        *directories, name = split_path(self.paths[file_index])[-len(components) :]
        return directories == components[:-1] and components[-1] in (name, _IMAGE_EXTENSION.sub("", name))


class RowMatches(NamedTuple):
    sample_indices: list[int | None]  # for each row; None if its file is missing or excluded
    notes: tuple[str, ...]


class FileMatcher:
    """Finds the one sample that each row of a table means, also where file names repeat across directories.

    A sample's "source split" is the one that its directory or its record gives it, before any list or table applies.
    """

    def __init__(self, scan: SourceScan, context: AnnotationContext, layout: DirectoryLayout) -> None:
        self._context = context
        self._ids: list[str] = scan.samples.ids.tolist()
        paths = context.get_match_paths(self._ids)
        if context.has_directories:
            self.source_splits = [layout.splits[get_parent(path)] for path in paths]
            self._splits_by_directory = layout.splits if layout.split_directories else {}
        else:
            self.source_splits = [path.partition("/")[0] for path in paths]
            self._splits_by_directory = {split: split for split in self.source_splits}
        # Excluded files follow the samples, so that their rows are neither reported nor given to a same-named file.
        self.file_index = FileIndex([*paths, *scan.auxiliary_files.excluded])

    def matches_any_file(self, cell: str) -> bool:
        return bool(self.file_index.find_files(cell).file_indices)

    def lists_any_file(self, file_list: AnnotationFile) -> bool:
        """Returns whether a line of `file_list`, or its first word, matches a file of the source."""
        data = files.read_bytes(file_list.read_path)
        lines = decode_text(file_list.display_path, data, self._context.settings.text_encoding).splitlines()
        return any(self.matches_any_file(cell) for line in lines for cell in (line.strip(), *line.split()[:1]))

    def find_source_splits(self, table: Table) -> set[str]:
        """Returns the source splits of all files that the table's rows may mean."""
        return {
            self._get_source_split(file_index)
            for cell in table.file_column.distinct_values
            for file_index in self.file_index.find_files(cell).file_indices
        }

    def find_row_directories(self, table: Table) -> list[str]:
        """Returns, for each row, the directory of the first file that it may mean."""
        first_indices = (self.file_index.find_files(cell).file_indices[0] for cell in table.file_column.cells)
        return [get_parent(self.file_index.paths[file_index]) for file_index in first_indices]

    def match_rows(
        self,
        table: Table,
        table_file: AnnotationFile,
        row_splits: Sequence[str | None],
        labelled_splits: Collection[str] = (),
    ) -> RowMatches:
        """Returns each row's sample. Raises `TfshardError` if a row may mean several.

        `row_splits` has the split that the table states for each row, if any. `labelled_splits` are the source splits
        that have labels from elsewhere.
        """
        table_directory = get_parent(table_file.source_path or "")
        matches = [self._match_cell(cell, table_directory) for cell in table.file_column.cells]
        candidates = self._filter_by_outer_prefix(matches, table)
        candidates = self._filter_by_split(candidates, table, table_directory, row_splits, labelled_splits)

        sample_count = len(self._ids)
        sample_indices: list[int | None] = []
        missing_cells = [cell for cell in table.missing_files if cell]
        for file_indices, cell in zip(candidates, table.file_column.cells, strict=True):
            row_samples = [index for index in file_indices if index < sample_count]
            if len(row_samples) > 1:
                ids = format_list(self._ids[index] for index in row_samples)
                problem = f"{cell} may be {ids}. Give paths, or omit the other files with --exclude."
                raise table.create_cell_error(table.file_column, cell, problem, "ambiguous_file_name")
            sample_indices.append(row_samples[0] if row_samples else None)
            if not file_indices:
                missing_cells.append(cell)
        note = f"{len(missing_cells):,} rows of {table_file.name} have no file: {format_list(missing_cells)}"
        return RowMatches(sample_indices, (note,) if missing_cells else ())

    def _match_cell(self, cell: str, table_directory: str) -> FileMatch:
        """Prefers the file that `cell` names as a path relative to the table's directory."""
        if table_directory:
            match = self.file_index.find_files(f"{table_directory}/{cell}")
            if not match.file_indices or match.outer_prefix:
                return self.file_index.find_files(cell)
        else:
            match = self.file_index.find_files(cell)
        if len(match.file_indices) < 2:
            return match
        depth = len(split_path(f"{table_directory}/{cell}"))
        full_matches = [index for index in match.file_indices if len(split_path(self.file_index.paths[index])) == depth]
        return FileMatch(full_matches) if full_matches else match

    def _filter_by_outer_prefix(self, matches: Sequence[FileMatch], table: Table) -> list[Sequence[int]]:
        """Returns each row's files. If some paths lead through the source's directory, those of others match none."""
        prefixes = {match.outer_prefix for match in matches if match.outer_prefix}
        source_basename = os.path.basename(self._context.source_name).lower()
        if source_prefixes := {prefix for prefix in prefixes if get_basename(prefix).lower() == source_basename}:
            source_prefixes.add("")
            return [match.file_indices if match.outer_prefix in source_prefixes else () for match in matches]
        if len(prefixes) > 1:
            self._check_one_prefix_per_file(matches, table)
        return [match.file_indices for match in matches]

    def _check_one_prefix_per_file(self, matches: Sequence[FileMatch], table: Table) -> None:
        first_prefixes: dict[int, str] = {}
        for (file_indices, prefix), cell in zip(matches, table.file_column.cells, strict=True):
            if prefix and first_prefixes.setdefault(file_indices[0], prefix) != prefix:
                problem = (
                    f"{self.file_index.paths[file_indices[0]]} has rows in both {first_prefixes[file_indices[0]]} and "
                    f"{prefix}. Convert the parent of those directories, or keep the rows of one."
                )
                raise table.create_cell_error(table.file_column, cell, problem, "conflicting_path_prefixes")

    def _filter_by_split(
        self,
        candidates: list[Sequence[int]],
        table: Table,
        table_directory: str,
        row_splits: Sequence[str | None],
        labelled_splits: Collection[str],
    ) -> list[Sequence[int]]:
        """Keeps each row's files to one split, if names repeat across splits or the table is in a split's directory.

        That also applies to a row with one match: if its file is missing, it must not label that of another split.
        """
        directory_split = self._splits_by_directory.get(table_directory) if table_directory else None
        tied_splits = {self._get_source_split(index) for indices in candidates if len(indices) > 1 for index in indices}
        if len(tied_splits) < 2 and not directory_split:
            return candidates
        default_split = directory_split or _infer_table_split(table, tied_splits, labelled_splits, row_splits)
        matched_splits = {self._get_source_split(index) for indices in candidates for index in indices}
        filtered_candidates = []
        for indices, row_split, cell in zip(candidates, row_splits, table.file_column.cells, strict=True):
            if "/" in cell and len(indices) == 1:
                filtered_candidates.append(indices)
                continue
            split = row_split or default_split
            if row_split and row_split not in matched_splits:
                split = "train"  # the table moves images from train to a split that has no directory
            filtered_candidates.append([index for index in indices if self._get_source_split(index) == split])
        return filtered_candidates

    def _get_source_split(self, file_index: int) -> str:
        if file_index < len(self.source_splits):
            return self.source_splits[file_index]
        directories = get_parent(self.file_index.paths[file_index]).split("/")  # an excluded file is in no layout
        return next(filter(None, map(name_patterns.parse_split_name, directories)), "train")


def _infer_table_split(
    table: Table, tied_splits: set[str], labelled_splits: Collection[str], row_splits: Sequence[str | None]
) -> str:
    """Returns the split of the rows that state none: that of `tied_splits` which needs labels. Test may have none."""
    unlabelled_splits = tied_splits - set(labelled_splits)
    if table.file_column.is_unique:  # a repeated name may have a row for each split
        unlabelled_splits = unlabelled_splits - {"test"} or unlabelled_splits
    possible_splits = sorted(unlabelled_splits or tied_splits)
    if len(unlabelled_splits) != 1 and None in row_splits:
        raise TfshardError(
            f"{table.path} may describe {' or '.join(possible_splits)}, which have files of the same names. Put the "
            "split into the table's name, as in val.csv, or give paths in it.",
            "ambiguous_table_split",
        )
    return possible_splits[0]
