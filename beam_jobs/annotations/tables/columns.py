"""Infers which columns of a table hold the splits and the labels. If several may, the error has an option for each."""

import os
import shlex
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from beam_jobs import name_patterns
from beam_jobs.annotations.tables import cells
from beam_jobs.annotations.tables.matching import has_image_extension
from beam_jobs.annotations.tables.table import (
    FOLD_HEADER,
    LABEL_HEADER,
    LABEL_INDEX_HEADER,
    METADATA_HEADER,
    POSSIBLE_SPLIT_HEADER,
    PREDICTION_STRING_HEADER,
    SPLIT_HEADER,
    Column,
    Table,
    find_column,
)
from beam_jobs.class_names import get_loose_key, is_integer
from schemas.errors import AmbiguousInputError, Interpretation, TfshardError

_SPLITS_BY_CODE = {"0": "train", "1": "validation", "2": "test"}
_MAX_SPLIT_VALUE_COUNT = 19  # a column with more distinct values is not searched for split names
_MIN_ROW_INDEX_LENGTH = 4  # fewer ascending integers may be labels by coincidence
_MIN_ID_COLUMN_LENGTH = 20  # and so may fewer cells that all differ
_MAX_SUGGESTED_COLUMNS = 20


class SplitColumn(NamedTuple):
    column: Column
    row_splits: list[str | None]  # None for an empty cell


class KnownClasses(NamedTuple):
    """The classes that `--classes` or other splits' directories give. They help to recognize the label column."""

    loose_keys: Collection[str]  # as `get_loose_key` returns them
    class_list_length: int  # integer labels may count its lines


def is_disabled(option_value: str | None) -> bool:
    """Returns whether a column option has the value `none`."""
    return option_value is not None and option_value.lower() == "none"


def has_label_header(column: Column) -> bool:
    patterns = (LABEL_HEADER, LABEL_INDEX_HEADER, PREDICTION_STRING_HEADER)
    return any(pattern.fullmatch(column.header_words) for pattern in patterns)


def is_flag_column(column: Column) -> bool:
    """Returns whether the cells are booleans, apart from outliers, which are reported if the column is parsed."""
    other_cells = {cell for cell in column.distinct_values if cells.parse_flag(cell) is None}
    if len(other_cells) == len(column.distinct_values):
        return False
    return not other_cells or other_cells == set(cells.find_outliers(column))


def _create_ambiguity_error(table: Table, role: str, option_values: Sequence[str]) -> AmbiguousInputError:
    """`role` is "split" or "label"."""
    return AmbiguousInputError(
        f"{table.path} has several columns that may hold the {role}.",
        [Interpretation("", [f"--{role}-column", value]) for value in option_values[:_MAX_SUGGESTED_COLUMNS]],
        f"ambiguous_{role}_column",
    )


# Splits


def find_split_column(table: Table, split_option: str | None, label_option: str | None) -> SplitColumn | None:
    """Returns the table's splits, if it has any. The options are those of `--split-column` and `--label-column`."""
    if is_disabled(split_option):
        return None
    if split_option:
        column = find_column(table.path, table.columns, split_option)
        return SplitColumn(column, _parse_splits(table, column, allows_codes=True))
    candidates = [
        SplitColumn(column, _parse_splits(table, column, allows_codes=False))
        for column in _infer_split_columns(table, label_option)
    ]
    if any(candidate.row_splits != candidates[0].row_splits for candidate in candidates):
        raise _create_ambiguity_error(table, "split", [str(candidate.column) for candidate in candidates])
    return candidates[0] if candidates else None


def _infer_split_columns(table: Table, label_option: str | None) -> list[Column]:
    label_columns = []
    if label_option:
        with suppress(TfshardError):  # a table for test may lack the column
            label_columns = select_label_columns(table, label_option)
    flag_columns = [column for column in table.columns if is_flag_column(column)]
    has_label_column = bool(label_columns) or any(map(has_label_header, table.columns))

    def is_split_column(column: Column) -> bool:
        if SPLIT_HEADER.fullmatch(column.header_words):
            return True
        if column in flag_columns:  # among one-hot columns, `train` is a class
            has_split_name = " " not in column.header_words and bool(name_patterns.parse_split_name(column.header))
            return has_split_name and (has_label_column or len(flag_columns) == 1)
        if len(column.distinct_values) > _MAX_SPLIT_VALUE_COUNT:
            return False
        splits = set(map(name_patterns.parse_split_name, column.distinct_values))  # with None for any other cell
        if POSSIBLE_SPLIT_HEADER.fullmatch(column.header_words):
            return splits != {None}
        if has_label_header(column):
            return len(splits) > 1 and None not in splits
        return None not in splits or len(splits) > 2

    return [
        column
        for column in table.columns
        if column.distinct_values and column not in label_columns and is_split_column(column)
    ]


def _parse_splits(table: Table, column: Column, allows_codes: bool) -> list[str | None]:
    """Parses split names, or a flag such as `is_valid`, or with `allows_codes` the codes 0, 1 and 2."""
    flagged_split = name_patterns.find_mentioned_split(column.header) if is_flag_column(column) else None
    unflagged_split = "test" if flagged_split == "train" else "train"
    has_codes = set(map(cells.normalize_number, column.distinct_values)) == _SPLITS_BY_CODE.keys()
    splits: dict[str, str | None] = {}
    for cell in dict.fromkeys(column.cells):
        flag = cells.parse_flag(cell)
        if flagged_split and flag is not None:
            splits[cell] = flagged_split if flag else unflagged_split
        elif has_codes and allows_codes:
            splits[cell] = _SPLITS_BY_CODE.get(cells.normalize_number(cell))
        else:
            splits[cell] = name_patterns.parse_split_name(cell)
        if cell and not splits[cell]:
            raise _create_invalid_split_error(table, column, cell, has_codes)
    return [splits[cell] for cell in column.cells]


def _create_invalid_split_error(table: Table, column: Column, cell: str, has_codes: bool) -> TfshardError:
    problem = f"{cell!r} in the column {column} is not a split name."
    if not has_codes:
        remedy = "Write train, validation or test. To ignore that column, pass --split-column none"
        return table.create_cell_error(column, cell, f"{problem} {remedy}", "invalid_split_name")
    return AmbiguousInputError(
        f"{table.path}, {table.line_unit} {table.find_line_number(column, cell)}: {problem}",
        [
            Interpretation("0, 1 and 2 as train, validation and test", ["--split-column", str(column)]),
            Interpretation("no splits from that column", ["--split-column", "none"]),
        ],
        "possible_split_codes",
    )


# Labels


def select_label_columns(table: Table, label_option: str) -> list[Column]:
    """Returns the column that `--label-column` names, or the indicator columns that it lists with commas."""
    is_one_header = any(column.header == label_option for column in table.columns)
    names = [label_option] if is_one_header else label_option.split(",")
    return [find_column(table.path, table.columns, name) for name in names]


def format_label_option(columns: Sequence[Column]) -> str:
    """Returns the value of `--label-column` that selects `columns`."""
    return ",".join(map(str, columns))


def find_label_columns(
    table: Table, columns: Sequence[Column], known_classes: KnownClasses, is_multi_label: bool
) -> list[Column]:
    """Returns which of `columns` give the labels: one, several indicator columns, or none for a plain file list."""

    def find_objection(column: Column) -> str | None:
        if is_multi_label and has_label_header(column) and _has_comma_separated_lists(column):
            return None  # `1,5` is two labels here, and no decimal
        return explain_non_label_column(table, column, known_classes)

    flag_columns = [
        column for column in columns if column.header and is_flag_column(column) and not _is_split_or_fold(column)
    ]

    def may_be_indicators() -> bool:
        return is_multi_label or _is_one_hot(flag_columns)

    if label_columns := _filter_by_label_header(columns, flag_columns):
        if len(label_columns) == 1 and (objection := find_objection(label_columns[0])):
            raise TfshardError(
                f"{table.path}: the column {label_columns[0]} {objection}. If its values are classes nevertheless, "
                f"pass --label-column {shlex.quote(str(label_columns[0]))}",
                "implausible_label_column",
            )
        candidates = [[column] for column in label_columns]
        if len(flag_columns) > 1 and set(label_columns) <= set(flag_columns) and may_be_indicators():
            candidates.append(flag_columns)
    else:
        plausible_columns = [column for column in columns if column in flag_columns or not find_objection(column)]
        class_columns = [column for column in plausible_columns if _has_known_names(column, known_classes)]
        single_columns = class_columns or [
            column for column in plausible_columns if column not in flag_columns or len(flag_columns) == 1
        ]
        candidates = [[column] for column in single_columns]
        if len(flag_columns) > 1 and (not class_columns or may_be_indicators()):
            candidates.append(flag_columns)
    if len(candidates) > 1:
        raise _create_ambiguity_error(table, "label", list(map(format_label_option, candidates)))
    return candidates[0] if candidates else []


def _filter_by_label_header(columns: Sequence[Column], flag_columns: Collection[Column]) -> list[Column]:
    """Returns the columns with a label's header, without those that only give an index for another one's names."""
    label_columns = [column for column in columns if has_label_header(column)]
    if any(column.header_words == "x" and column not in flag_columns for column in columns):
        label_columns = [column for column in label_columns if column.header_words != "y"]  # it is a coordinate
    return [column for column in label_columns if not any(is_index_column(column, other) for other in label_columns)]


def is_index_column(column: Column, name_column: Column) -> bool:
    """Returns whether `column` has numbers that correspond one-to-one to the names in `name_column`."""
    if not all(map(cells.is_number, column.distinct_values)) or all(map(cells.is_number, name_column.distinct_values)):
        return False
    pairs = set(zip(name_column.cells, column.cells, strict=True))
    return len(pairs) == len(set(name_column.cells)) == len(set(column.cells))


def explain_non_label_column(table: Table, column: Column, known_classes: KnownClasses) -> str | None:
    """Returns why the column probably holds no classes, as a predicate for a message, or None if it may."""
    is_named_label = has_label_header(column)
    if not is_named_label and (_is_split_or_fold(column) or METADATA_HEADER.fullmatch(column.header_words)):
        return "has a header that does not name a label"
    values = {cells.normalize_number(cell) for cell in column.distinct_values if not cells.is_missing_value(cell)}
    if values and all(map(cells.is_number, values)) and not all(map(is_integer, values)):
        return f"holds fractions. For regression, pass --target {shlex.quote(str(column))}"
    if any(map(has_image_extension, values)) or (values and all(map(cells.is_date, values))):
        return "holds file names or dates"
    if not is_named_label and values <= _SPLITS_BY_CODE.keys() and _is_split_table(table):
        return "may hold split codes"
    if len(values) < len(column.cells):
        return None
    if all(map(is_integer, values)) and _is_row_index(table, column, known_classes):
        return "is only a row index"
    if len(values) >= _MIN_ID_COLUMN_LENGTH and not is_named_label and not _has_known_labels(column, known_classes):
        return "differs in every row"
    return None


def _is_split_table(table: Table) -> bool:
    """Recognizes names such as `list_eval_partition.txt` and `train_test_split.txt`, but not `train_split.txt`."""
    name = os.path.basename(table.path).lower()
    return "partition" in name or ("split" in name and not name_patterns.find_mentioned_split(name))


def _is_row_index(table: Table, column: Column, known_classes: KnownClasses) -> bool:
    """`column` must hold distinct integers."""
    if column.position < table.file_column.position and not has_label_header(column):
        return len(column.cells) > 1
    integers = [int(cells.normalize_number(cell)) for cell in column.cells]
    is_ascending = len(integers) >= _MIN_ROW_INDEX_LENGTH and integers == sorted(integers)
    return is_ascending and not _has_known_labels(column, known_classes)


def _has_known_names(column: Column, known_classes: KnownClasses) -> bool:
    values = map(cells.normalize_number, column.distinct_values)
    return all(get_loose_key(value) in known_classes.loose_keys for value in values)


def _has_known_labels(column: Column, known_classes: KnownClasses) -> bool:
    """Returns whether each cell is the name of a known class, or a line number of the class list."""
    line_count = known_classes.class_list_length

    def is_known_label(value: str) -> bool:
        is_line_number = line_count > 0 and value.isdecimal() and int(value) <= line_count
        return is_line_number or get_loose_key(value) in known_classes.loose_keys

    return all(is_known_label(cells.normalize_number(cell)) for cell in column.distinct_values)


def _has_comma_separated_lists(column: Column) -> bool:
    has_comma = any("," in cell for cell in column.distinct_values)
    return has_comma and not any("." in cell for cell in column.distinct_values)


def _is_split_or_fold(column: Column) -> bool:
    return bool(FOLD_HEADER.fullmatch(column.header_words) or SPLIT_HEADER.fullmatch(column.header_words))


def _is_one_hot(flag_columns: Sequence[Column]) -> bool:
    distinct_rows = set(zip(*(column.cells for column in flag_columns), strict=True))
    return all(sum(bool(cells.parse_flag(cell)) for cell in row) == 1 for row in distinct_rows)
