"""The annotation format of `--labels`: tables with classification, multi-label or regression targets."""

import math
import os
import shlex
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from beam_jobs.annotations import path_labels
from beam_jobs.annotations.boxes import coco
from beam_jobs.annotations.context import AnnotationContext
from beam_jobs.annotations.directory_layout import get_basename
from beam_jobs.annotations.source_splits import SplitAssignment, detect_layout
from beam_jobs.annotations.tables import cells, columns
from beam_jobs.annotations.tables.join import ParsedTarget, TargetCandidates, TargetParser, join_annotations
from beam_jobs.annotations.tables.table import Column, Table, find_column
from beam_jobs.builders.targets import add_target
from beam_jobs.class_names import ClassList, normalize_name
from beam_jobs.diagnostics import Diagnostics
from beam_jobs.raw_column import ColumnKind, LabelCheck, Labels, LabelSpec, RawColumn
from beam_jobs.source_scan import Exclusion, SourceScan, apply_exclusions
from schemas.errors import AmbiguousInputError, Interpretation, RejectionCode, TfshardError, UsageError, format_list
from schemas.storage import files

type RegressionRow = tuple[float, ...] | None  # None if a number is missing

_CONVENTIONAL_NAMES = ("metadata.csv", "metadata.jsonl", "_classes.csv")  # Hugging Face's and Roboflow's
_MASK_TABLE_HEADER = b"Pixel Value"  # Roboflow also gives the name `_classes.csv` to its table of mask classes
_MASK_TABLE_HEADER_BYTES = 32
_MAX_EXPLAINED_COLUMNS = 5
_MISSING_NUMBER = Exclusion("lacks a number in its row", RejectionCode.MISSING_TARGET)
_CONFLICTING_NUMBERS = Exclusion("has several rows with different numbers", RejectionCode.CONFLICTING_ANNOTATIONS)


def is_requested(context: AnnotationContext) -> bool:
    return bool(context.settings.labels)


def find_arguments(context: AnnotationContext) -> list[str]:
    return [argument for path in _find_conventional_tables(context) for argument in ("--labels", path)]


def annotate(context: AnnotationContext) -> SourceScan:
    settings = context.settings
    if settings.labels:
        table_files = [context.annotation_files.by_option_value[path] for path in dict.fromkeys(settings.labels)]
    else:
        table_files = [context.get_source_file(path) for path in _find_conventional_tables(context)]
    if coco_paths := [file.option_value for file in table_files if coco.has_boxes(file)]:
        remedy = Interpretation.from_option("", "--boxes", coco_paths)
        raise UsageError(f"{format_list(coco_paths)} holds COCO boxes, and is not a table. {remedy}", "coco_as_table")
    if settings.target:
        return join_annotations(context, table_files, _RegressionParser(context))
    return join_annotations(context, table_files, _LabelParser(context))


def _find_conventional_tables(context: AnnotationContext) -> list[str]:
    """Returns the tables with a conventional name, except those above class directories if no option needs one."""
    paths = [
        path
        for path in context.scan.auxiliary_files.files
        if get_basename(path) in _CONVENTIONAL_NAMES and not _is_mask_class_table(files.join_path(context.root, path))
    ]
    if not paths or context.settings.needs_table:
        return paths
    try:
        directory_classes = detect_layout(context).find_directory_classes()
    except TfshardError:
        return []  # it is raised again, unless another format explains the directories, as masks do
    if len(set(directory_classes.values()) - {None}) < 2:
        return paths  # next to a table, a single directory such as `images` is no class
    class_directories = [f"{directory}/" for directory, class_name in directory_classes.items() if class_name]

    def is_above_class_directory(path: str) -> bool:
        prefix = path.removesuffix(get_basename(path))
        return any(directory.startswith(prefix) for directory in class_directories)

    return [path for path in paths if not is_above_class_directory(path)]


def _is_mask_class_table(read_path: str) -> bool:
    return _MASK_TABLE_HEADER in files.read_bytes(read_path, 0, _MASK_TABLE_HEADER_BYTES)


def _may_lack_target(candidates: TargetCandidates) -> bool:
    """Returns whether a table may lack the column that an option names: it is for test, or only lists files."""
    return candidates.is_for_test or not candidates.unused_columns


class _RegressionParser(TargetParser[RegressionRow]):
    """Parses the numeric columns that `--target` names."""

    def __init__(self, context: AnnotationContext) -> None:
        super().__init__(context)
        self._value_names = context.settings.target

    def parse_target(self, candidates: TargetCandidates) -> ParsedTarget[RegressionRow] | None:
        table = candidates.table
        try:
            target_columns = [find_column(table.path, table.columns, name) for name in self.context.settings.target]
        except TfshardError:
            if _may_lack_target(candidates):
                return None
            raise
        self._value_names = tuple(normalize_name(str(column)) for column in target_columns)
        rows = zip(*(cells.parse_numbers(table, column) for column in target_columns), strict=True)
        return ParsedTarget(target_columns, [None if math.isnan(sum(row)) else row for row in rows])

    def merge_rows(self, first: RegressionRow, second: RegressionRow) -> RegressionRow | Exclusion:
        return first if first == second else _CONFLICTING_NUMBERS

    def add_target_column(self, scan: SourceScan, outcomes: Sequence[RegressionRow | Exclusion]) -> SourceScan:
        scan, rows = apply_exclusions(scan, outcomes)
        absent_row = (math.nan,) * len(self._value_names)
        matrix = np.array([row or absent_row for row in rows]).reshape(-1, len(self._value_names))
        return add_target(scan, RawColumn.from_numbers(matrix, self._value_names), _MISSING_NUMBER)


class _LabelParser(TargetParser[Labels]):
    """Parses one label for each image, or any number with `--multi-label`. Directories label the other splits."""

    def __init__(self, context: AnnotationContext) -> None:
        super().__init__(context)
        self._settings = context.settings
        self._explicit_class_list = context.annotation_files.class_list
        self._table_class_list: ClassList | None = None  # the class order of the first table that implies one
        self._column_hints: list[str] = []  # why the columns of tables without labels were not used
        self._has_table_labels = False
        self._has_directory_labels = False

    def parse_target(self, candidates: TargetCandidates) -> ParsedTarget[Labels] | None:
        label_columns = self._find_label_columns(candidates)
        if not label_columns:
            return None
        table = candidates.table
        class_names = self._explicit_class_list.names if self._explicit_class_list else ()
        row_labels = cells.parse_labels(table, label_columns, class_names, self._settings.multi_label)
        if not self._settings.multi_label:
            self._check_single_label(table, label_columns, row_labels)
        self._table_class_list = self._table_class_list or self._find_class_list(table, label_columns)
        self._has_table_labels = True
        return ParsedTarget(label_columns, row_labels)

    def _find_label_columns(self, candidates: TargetCandidates) -> list[Column]:
        label_option = self._settings.label_column
        if not label_option:
            return self._infer_label_columns(candidates)
        if columns.is_disabled(label_option):
            return []
        try:
            return columns.select_label_columns(candidates.table, label_option)
        except TfshardError:
            if _may_lack_target(candidates):
                return []
            raise

    def _infer_label_columns(self, candidates: TargetCandidates) -> list[Column]:
        table = candidates.table
        label_columns = columns.find_label_columns(
            table, candidates.unused_columns, candidates.known_classes, self._settings.multi_label
        )
        if not label_columns:
            self._add_column_hints(candidates)
        elif _contradicts_class_directories(label_columns, candidates):
            raise AmbiguousInputError(
                f"{table.path} gives splits, and the classes may come from it or from the directories.",
                [
                    Interpretation("the directories", ["--label-column", "none"]),
                    Interpretation("the table", ["--label-column", columns.format_label_option(label_columns)]),
                ],
                "ambiguous_label_source",
            )
        return label_columns

    def _add_column_hints(self, candidates: TargetCandidates) -> None:
        table = candidates.table
        for column in candidates.unused_columns[:_MAX_EXPLAINED_COLUMNS]:
            reason = columns.explain_non_label_column(table, column, candidates.known_classes)
            self._column_hints.append(
                f"In {table.path}, the column {column} {reason}; if it holds the classes nevertheless, pass "
                f"--label-column {shlex.quote(str(column))}"
            )
        if candidates.unused_columns and not self._settings.labels:
            self._column_hints.append(f"To ignore the table, pass --exclude {os.path.basename(table.path)}")

    def _check_single_label(self, table: Table, label_columns: Sequence[Column], row_labels: Sequence[Labels]) -> None:
        """Raises `TfshardError` if too many images have several labels to reject them, so the table is multi-label."""
        image_labels: Sequence[Collection[str]] = row_labels
        if not table.file_column.is_unique:
            labels_by_file: dict[str, set[str]] = defaultdict(set)
            for cell, labels in zip(table.file_column.cells, row_labels, strict=True):
                labels_by_file[cell].update(labels)
            image_labels = list(labels_by_file.values())
        has_indicators = len(label_columns) > 1
        invalid_labels = [labels for labels in image_labels if len(labels) > 1 or (has_indicators and not labels)]
        example_labels = next(filter(None, invalid_labels), None)
        if not example_labels or len(invalid_labels) <= self._settings.max_rejected * len(image_labels):
            return
        if has_indicators:
            single_label = Interpretation("one column as the label", ["--label-column", str(label_columns[0])])
        else:
            single_label = Interpretation("one label each, with every class listed in a file", ["--classes", "FILE"])
        raise AmbiguousInputError(
            f"{table.path}: {len(invalid_labels):,} images do not have exactly one label, such as the one with "
            f"{format_list(sorted(example_labels))}. Fix those rows if they are wrong.",
            [Interpretation("multi-label classification", ["--multi-label"]), single_label],
            "possible_multi_label",
        )

    def _find_class_list(self, table: Table, label_columns: Sequence[Column]) -> ClassList | None:
        """Returns the class order that the table implies, by a column of indices or by its multi-hot columns."""
        if len(label_columns) == 1:
            return _order_by_index_column(table, label_columns[0])
        if self._settings.multi_label:
            return ClassList(table.path, [normalize_name(column.header) for column in label_columns])
        return None

    def merge_rows(self, first: Labels, second: Labels) -> Labels:
        return tuple(dict.fromkeys(first + second))

    def get_outcomes_without_rows(
        self, assignment: SplitAssignment, scan: SourceScan
    ) -> Sequence[Labels | Exclusion | None]:
        directory_classes = assignment.layout.find_directory_classes()
        has_class_directories = len(set(directory_classes.values()) - {None}) > 1
        if self._column_hints and not has_class_directories and not self._has_table_labels:
            message = ". ".join(["No column or directory gives classes", *self._column_hints])
            raise TfshardError(message, "no_label_column")
        outcomes = path_labels.get_directory_labels(scan.samples, assignment.layout, directory_classes, self.context)
        self._has_directory_labels = any(isinstance(outcome, tuple) and outcome for outcome in outcomes)
        return outcomes

    def add_target_column(self, scan: SourceScan, outcomes: Sequence[Labels | Exclusion | None]) -> SourceScan:
        if self._has_directory_labels:
            scan = scan.with_diagnostics(Diagnostics(layout=("other labels from class directories",)))
        class_list = self._table_class_list
        if class_list:
            labels = {label for outcome in set(outcomes) if isinstance(outcome, tuple) for label in outcome}
            if not set(class_list.names).issuperset(map(normalize_name, labels)):
                class_list = None  # other tables or the directories have more classes
        label_outcomes = [outcome or () for outcome in outcomes]
        if not self._settings.multi_label:
            return path_labels.add_label_target(
                scan,
                label_outcomes,
                self._explicit_class_list,
                is_free_text=self._has_table_labels,
                source_class_list=class_list,
            )
        scan, sample_labels = apply_exclusions(scan, label_outcomes)
        label_spec = LabelSpec(class_list=class_list, checks=LabelCheck.SPLITS | LabelCheck.SIMILAR_NAMES)
        return add_target(scan, RawColumn.from_labels(ColumnKind.CLASS_LIST, sample_labels, label_spec))


def _contradicts_class_directories(label_columns: Sequence[Column], candidates: TargetCandidates) -> bool:
    """Returns whether columns without a label's header give the images of one class directory different labels."""
    is_caffe_list = len(candidates.table.columns) == 1 and not label_columns[0].header
    if is_caffe_list or not candidates.class_directories or any(map(columns.has_label_header, label_columns)):
        return False
    distinct_rows = set(zip(candidates.class_directories, *(column.cells for column in label_columns), strict=True))
    return len(distinct_rows) > len(set(candidates.class_directories))


def _order_by_index_column(table: Table, name_column: Column) -> ClassList | None:
    """Returns the names in the order in which another column numbers them, if it counts from 0 or 1 without gaps."""
    for column in table.columns:
        if not columns.has_label_header(column) or not columns.is_index_column(column, name_column):
            continue
        pairs = zip(column.cells, name_column.cells, strict=True)
        names_by_index = {cells.normalize_number(index): name for index, name in pairs if name}
        for first_index in (0, 1):
            indices = [str(first_index + offset) for offset in range(len(names_by_index))]
            if names_by_index.keys() == set(indices):
                return ClassList(table.path, [normalize_name(names_by_index[index]) for index in indices])
    return None
