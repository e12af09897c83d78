"""Joins the rows of tables to the samples, for any kind of target. Every sample gets a split or an exclusion."""

import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from beam_jobs import name_patterns
from beam_jobs.annotations.context import AnnotationContext, AnnotationFile, mark_consumed
from beam_jobs.annotations.source_splits import SplitAssignment, resolve_source_splits
from beam_jobs.annotations.tables import reading
from beam_jobs.annotations.tables.columns import KnownClasses, SplitColumn, find_split_column, has_label_header
from beam_jobs.annotations.tables.extra_columns import ExtraColumns
from beam_jobs.annotations.tables.matching import FileMatcher
from beam_jobs.annotations.tables.table import Column, Table
from beam_jobs.class_names import get_loose_key
from beam_jobs.diagnostics import Diagnostics
from beam_jobs.sample_table import TEST, TRAIN
from beam_jobs.source_scan import Exclusion, SourceScan
from schemas.errors import RejectionCode, TfshardError, format_list
from schemas.naming import SPLITS

_EMPTY_SPLIT = Exclusion("has no split in its row", RejectionCode.MISSING_SPLIT)


class TargetCandidates(NamedTuple):
    """A table, and what a `TargetParser` needs to find the target among its columns."""

    table: Table
    unused_columns: Sequence[Column]  # that hold neither the files, nor the splits, nor what an option names
    known_classes: KnownClasses
    is_for_test: bool  # so it may lack the target's columns
    # Each row's directory, if directories give classes and the table gives splits, which may be its only purpose.
    class_directories: Sequence[str]


class ParsedTarget[Value](NamedTuple):
    columns: Sequence[Column]  # that the values come from
    values: Sequence[Value]  # for each row


class TargetParser[Value](ABC):
    """Parses one kind of target from tables. `Value` is the target of one row."""

    annotations_description = "the label table"  # completes the reason "has no row in ..."

    def __init__(self, context: AnnotationContext) -> None:
        self.context = context

    def read_table(self, matcher: FileMatcher, annotation_file: AnnotationFile) -> Table:
        return reading.read_table(annotation_file, matcher.file_index, self.context.settings)

    def describe_columns(self, table: Table, target: ParsedTarget[Value] | None) -> list[str]:
        """Returns phrases for the report that say which columns were used."""
        phrases = [f"files from column {table.file_column}"]
        if target:
            phrases.append(f"targets from column {format_list(target.columns)}")
        return phrases

    @abstractmethod
    def parse_target(self, candidates: TargetCandidates) -> ParsedTarget[Value] | None:
        """Returns each row's target, or None for a table that only lists files."""

    @abstractmethod
    def merge_rows(self, first: Value, second: Value) -> Value | Exclusion:
        """Returns the target of an image that has both values."""

    def get_outcomes_without_rows(
        self, assignment: SplitAssignment, scan: SourceScan
    ) -> Sequence[Value | Exclusion | None]:
        """Returns the outcome for each sample of `scan`, whose source split gets no targets from any table."""
        unlisted = self.context.create_unannotated_exclusion(self.annotations_description)
        return [None if split == TEST else unlisted for split in scan.samples.rows["split"].tolist()]

    @abstractmethod
    def add_target_column(self, scan: SourceScan, outcomes: Sequence[Value | Exclusion | None]) -> SourceScan:
        """Returns `scan` with its target. `outcomes` has one item for each sample, and None means no target."""


def join_annotations[Value](
    context: AnnotationContext, annotation_files: Sequence[AnnotationFile], parser: TargetParser[Value]
) -> SourceScan:
    """Returns the scan with the splits, the target and the extra columns of the tables, in the order of their rows."""
    join = _TableJoin(context, parser)
    # Tables with a split in their name come first, which shows which splits are left for the others.
    for table_file in sorted(annotation_files, key=lambda file: not _parse_filename_split(file)):
        join.add_table(table_file)
    return mark_consumed(join.build_scan(), [file.source_path for file in annotation_files])


def _parse_filename_split(table_file: AnnotationFile) -> str | None:
    if _is_sample_submission(table_file):
        return "test"
    return name_patterns.find_mentioned_split(os.path.basename(table_file.display_path))


def _is_sample_submission(table_file: AnnotationFile) -> bool:
    """A competition's sample submission lists the test images, with placeholder targets."""
    return {"sample", "submission"} <= set(name_patterns.split_words(os.path.basename(table_file.display_path)))


class _TableJoin[Value]:
    """Accumulates what the tables say about each sample, by its index. `FileMatcher` defines "source split"."""

    def __init__(self, context: AnnotationContext, parser: TargetParser[Value]) -> None:
        self._context = context
        self._parser = parser
        self._assignment = resolve_source_splits(context)
        layout = self._assignment.layout
        self._ids: list[str] = self._assignment.scan.samples.ids.tolist()
        self._matcher = FileMatcher(self._assignment.scan, context, layout)
        self._extra_columns = ExtraColumns(context.settings)
        self._directory_classes: dict[str, set[str]] = defaultdict(set)  # by source split
        with suppress(TfshardError):  # it is raised again if the directories' classes are needed
            for directory, class_name in layout.find_directory_classes().items():
                if class_name:
                    self._directory_classes[layout.splits[directory]].add(class_name)
        self._splits_with_classes = {split for split, names in self._directory_classes.items() if len(names) > 1}

        self._listed_samples: dict[int, None] = {}  # an ordered set of the samples that have a row
        self._values: dict[int, Value | Exclusion] = {}
        self._column_splits: dict[int, set[str | None]] = defaultdict(set)  # from the tables' split columns
        self._filename_splits: dict[int, set[str | None]] = defaultdict(set)  # from the tables' names
        self._splits_with_targets: set[str] = set()  # the source splits in which a table gives targets
        self._has_train_list = False  # a table without targets lists the train images
        self._diagnostics = Diagnostics()

    def add_table(self, table_file: AnnotationFile) -> None:
        settings = self._context.settings
        table = self._parser.read_table(self._matcher, table_file)
        filename_split = _parse_filename_split(table_file)
        split_column = find_split_column(table, settings.split_column, settings.label_column)
        target = None
        if not _is_sample_submission(table_file):
            target = self._parser.parse_target(self._find_target_candidates(table, split_column, filename_split))

        row_splits = split_column.row_splits if split_column else [filename_split] * table.row_count
        labelled_splits = self._splits_with_targets | self._splits_with_classes
        matches = self._matcher.match_rows(table, table_file, row_splits, labelled_splits)
        for row_index, sample_index in enumerate(matches.sample_indices):
            if sample_index is None:
                continue
            self._listed_samples[sample_index] = None
            if target:
                self._add_value(sample_index, target.values[row_index])
            if split_column:
                self._column_splits[sample_index].add(row_splits[row_index])
            elif filename_split:
                self._filename_splits[sample_index].add(filename_split)
        row_ids = [None if index is None else self._ids[index] for index in matches.sample_indices]
        self._extra_columns.add_table(table, row_ids, target.columns if target else ())
        if not target and "train" in row_splits:
            self._has_train_list = True

        phrases = self._parser.describe_columns(table, target)
        if split_column:
            phrases.append(f"splits from column {split_column.column}")
        elif filename_split:
            phrases.append(f"{filename_split} by its name")
        self._diagnostics += Diagnostics(layout=(f"{table_file.name}: {', '.join(phrases)}",), notes=matches.notes)

    def _find_target_candidates(
        self, table: Table, split_column: SplitColumn | None, filename_split: str | None
    ) -> TargetCandidates:
        used_columns = self._extra_columns.find_columns(table)
        if split_column:
            used_columns.append(split_column.column)
        unused_columns = [
            column
            for column in table.columns
            if column not in used_columns and (column.distinct_values or has_label_header(column))
        ]
        source_splits = self._matcher.find_source_splits(table)
        may_give_only_splits = (split_column or filename_split) and source_splits & self._splits_with_classes
        return TargetCandidates(
            table,
            unused_columns,
            self._get_known_classes(source_splits),
            is_for_test=filename_split == "test" or source_splits == {"test"},
            class_directories=self._matcher.find_row_directories(table) if may_give_only_splits else (),
        )

    def _get_known_classes(self, table_splits: set[str]) -> KnownClasses:
        """Returns the classes of `--classes`, and those of the directories outside `table_splits`."""
        class_list = self._context.annotation_files.class_list
        listed_names = class_list.strip_line_numbers().names if class_list else ()
        loose_keys = set(map(get_loose_key, listed_names))
        for split, class_names in self._directory_classes.items():
            if split not in table_splits:
                loose_keys.update(map(get_loose_key, class_names))
        return KnownClasses(loose_keys, len(listed_names))

    def _add_value(self, sample_index: int, value: Value) -> None:
        if sample_index not in self._values:
            self._values[sample_index] = value
            self._splits_with_targets.add(self._matcher.source_splits[sample_index])
            return
        previous_value = self._values[sample_index]
        if not isinstance(previous_value, Exclusion):
            self._values[sample_index] = self._parser.merge_rows(previous_value, value)

    def build_scan(self) -> SourceScan:
        scan = self._assignment.scan
        source_splits = self._matcher.source_splits
        unlisted = self._context.create_unannotated_exclusion(self._parser.annotations_description)
        splits_with_rows = {source_splits[index] for index in self._listed_samples}
        splits = scan.samples.rows["split"].tolist()
        outcomes: list[Value | Exclusion | None] = [None] * len(splits)
        remaining_indices = []  # of the samples whose target, if any, is not in a table
        for index, source_split in enumerate(source_splits):
            split = self._resolve_split(index, splits[index])
            if isinstance(split, Exclusion):
                outcomes[index] = split
                continue
            splits[index] = split
            is_listed = index in self._listed_samples or self._ids[index] in self._assignment.explicit_ids
            if index in self._values:
                outcomes[index] = self._values[index]
            elif source_split in self._splits_with_targets:
                outcomes[index] = None if split == TEST and is_listed else unlisted
            elif source_split in splits_with_rows and not is_listed:
                outcomes[index] = unlisted
            else:
                remaining_indices.append(index)

        scan = scan.with_splits(np.array(splits)).with_diagnostics(self._diagnostics)
        if remaining_indices:
            remaining_scan = scan.select_samples(np.array(remaining_indices))
            remaining_outcomes = self._parser.get_outcomes_without_rows(self._assignment, remaining_scan)
            for index, outcome in zip(remaining_indices, remaining_outcomes, strict=True):
                outcomes[index] = outcome
        order = [*self._listed_samples, *(index for index in range(len(splits)) if index not in self._listed_samples)]
        scan = scan.select_samples(np.array(order, int))
        scan = self._parser.add_target_column(scan, [outcomes[index] for index in order])
        return self._extra_columns.add_to_scan(scan)

    def _resolve_split(self, sample_index: int, assigned_split: int) -> int | Exclusion:
        """In order of precedence: a file list, a split column, a source split other than train, a table's name."""
        if self._ids[sample_index] in self._assignment.explicit_ids:
            return assigned_split
        column_splits = self._column_splits.get(sample_index)
        stated_splits = column_splits and column_splits - {None}
        if not stated_splits:
            if assigned_split != TRAIN:
                return assigned_split
            stated_splits = self._filename_splits.get(sample_index)
        if stated_splits:
            split_names = sorted(map(str, stated_splits))
            if len(split_names) > 1:
                return Exclusion(f"is in several splits: {format_list(split_names)}", RejectionCode.CONFLICTING_SPLITS)
            return SPLITS.index(split_names[0])
        if column_splits:
            return _EMPTY_SPLIT
        return self._context.create_unannotated_exclusion("the lists of splits") if self._has_train_list else TRAIN
