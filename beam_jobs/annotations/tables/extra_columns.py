"""Collects a table's columns besides the target: those that `--columns` stores, and the one that `--group` names."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from beam_jobs.annotations.tables import cells
from beam_jobs.annotations.tables.table import Column, Table, find_column
from beam_jobs.builders.groups import GROUP_HEADER_PATTERN, check_no_group_leakage, with_groups
from beam_jobs.class_names import check_decoded, normalize_name
from beam_jobs.raw_column import RawColumn
from beam_jobs.settings import NO_GROUPS, Settings
from beam_jobs.source_scan import SourceScan
from schemas import example
from schemas.errors import TfshardError, format_list
from schemas.features.base import FOLD, to_object_array

_INT64 = re.compile(r"-?(0|[1-9]\d{0,17})")
_DIGIT_CODE = re.compile(r"0\d+|\d{19,}")  # such as 007, which a number would not preserve
_POSSIBLE_THOUSANDS = re.compile(r"\d[.,]\d{3}$")  # `1.000` may be one or one thousand
_MAX_EXACT_FLOAT32_INTEGER = 2**24


class _ColumnPart(NamedTuple):
    """The part of a stored column that one table has."""

    table: Table
    column: Column
    row_ids: Sequence[str | None]  # the id of each row's sample, if it has one


class ExtraColumns:
    """Collects the columns from each table, and then adds them to the scan. Each must be in at least one table."""

    def __init__(self, settings: Settings) -> None:
        self._stored_parts: dict[str, list[_ColumnPart]] = {name: [] for name in settings.columns}
        self._group_name = None if settings.group == NO_GROUPS else settings.group
        self._checks_leakage = settings.has_sampled_splits and not (settings.group or settings.group_pattern)
        self._group_values: dict[str, dict[str, str]] = defaultdict(dict)  # by column name and sample id
        self._column_names: dict[str, None] = {}  # an ordered set, for messages

    def find_columns(self, table: Table) -> list[Column]:
        """Returns the table's columns that `--columns` or `--group` names."""
        return [*self._find_stored_columns(table).values(), *self._find_group_columns(table)]

    def add_table(self, table: Table, row_ids: Sequence[str | None], target_columns: Sequence[Column]) -> None:
        """`row_ids` has the id of each row's sample, or None."""
        self._column_names |= dict.fromkeys(map(str, table.columns))
        for name, column in self._find_stored_columns(table).items():
            self._stored_parts[name].append(_ColumnPart(table, column, row_ids))
        for column in self._find_group_columns(table):
            self._add_groups(table, column, row_ids)
        if self._checks_leakage:
            for column in table.columns:
                if column not in target_columns and GROUP_HEADER_PATTERN.fullmatch(column.header_words):
                    self._add_groups(table, column, row_ids)

    def add_to_scan(self, scan: SourceScan) -> SourceScan:
        for name, parts in self._stored_parts.items():
            if not parts:
                raise self._create_missing_column_error("--columns", name)
            key = normalize_name(str(parts[0].column) if name.isdecimal() else name)
            if key in {*example.RESERVED_KEYS, FOLD, *scan.feature_names} or "/" in key:
                raise TfshardError(
                    f"--columns: a record cannot have the additional key {key!r}. Rename that column.",
                    "reserved_column_name",
                )
            scan = scan.with_column(RawColumn.from_scalars(key, _parse_scalars(parts, scan.samples.ids.tolist())))

        if not self._group_name:
            check_no_group_leakage(scan, self._group_values, "the table")
            return scan
        if self._group_name not in self._group_values:
            raise self._create_missing_column_error("--group", self._group_name)
        group_names = map(self._group_values[self._group_name].get, scan.samples.ids.tolist())
        return with_groups(scan, group_names, f"--group {self._group_name}")

    def _find_stored_columns(self, table: Table) -> dict[str, Column]:
        columns = {}
        for name in self._stored_parts:
            with suppress(TfshardError):  # another table may have it
                columns[name] = find_column(table.path, [table.file_column, *table.columns], name)
        return columns

    def _find_group_columns(self, table: Table) -> list[Column]:
        if self._group_name:
            with suppress(TfshardError):  # another table may have it
                return [find_column(table.path, table.columns, self._group_name)]
        return []

    def _add_groups(self, table: Table, column: Column, row_ids: Sequence[str | None]) -> None:
        groups = self._group_values[self._group_name or str(column)]
        for sample_id, cell in zip(row_ids, column.cells, strict=True):
            if sample_id is None or cells.is_missing_value(cell):
                continue
            first_group = groups.setdefault(sample_id, cell)
            if first_group != cell and self._group_name:
                problem = f"{sample_id} is in the groups {first_group!r} and {cell!r}. Keep one."
                raise table.create_cell_error(column, cell, problem, "conflicting_groups")

    def _create_missing_column_error(self, flag: str, name: str) -> TfshardError:
        return TfshardError(
            f"{flag}: no table has the column {name!r}. They have {format_list(self._column_names, 20)}.",
            "column_not_found",
        )


def _parse_scalars(parts: Sequence[_ColumnPart], ids: Sequence[str]) -> np.ndarray:
    """Returns each sample's value as an int64, else as a float32, else as a string if a number would lose digits."""
    cells_by_id = _index_by_sample_id(parts, [part.column.cells for part in parts])
    sample_cells = [cells_by_id.get(sample_id, "") for sample_id in ids]
    distinct_cells = set(sample_cells)
    filled_cells = {cell for cell in distinct_cells if not cells.is_missing_value(cell)}
    has_missing_values = len(filled_cells) < len(distinct_cells)  # so it needs NaN, which integers lack

    are_numbers = bool(filled_cells) and all(cells.is_numeric_column(part.column) for part in parts)
    are_integers = all(_INT64.fullmatch(cells.normalize_number(cell)) for cell in filled_cells)
    would_be_rounded = (
        are_integers
        and has_missing_values
        and any(abs(int(cells.normalize_number(cell))) > _MAX_EXACT_FLOAT32_INTEGER for cell in filled_cells)
    )
    if not are_numbers or would_be_rounded or any(map(_DIGIT_CODE.fullmatch, filled_cells)):
        for part in parts:
            for line_number, cell in zip(part.table.line_numbers, part.column.cells, strict=True):
                check_decoded(cell, part.table.path, line_number)
        return to_object_array(sample_cells)
    if are_integers and not has_missing_values and not any(map(_POSSIBLE_THOUSANDS.search, filled_cells)):
        return np.array([int(cells.normalize_number(cell)) for cell in sample_cells], np.int64)
    numbers = _index_by_sample_id(parts, [cells.parse_numbers(part.table, part.column) for part in parts])
    return np.array([numbers.get(sample_id, math.nan) for sample_id in ids], np.float32)


def _index_by_sample_id[Value](
    parts: Sequence[_ColumnPart], part_values: Sequence[Sequence[Value]]
) -> dict[str, Value]:
    """`part_values` has a value for each row of each part. Raises `TfshardError` if one sample's cells differ."""
    values_by_id: dict[str, Value] = {}
    first_cells: dict[str, str] = {}
    for (table, column, row_ids), values in zip(parts, part_values, strict=True):
        for sample_id, cell, value in zip(row_ids, column.cells, values, strict=True):
            if sample_id is None or not cell:
                continue
            first_cell = first_cells.setdefault(sample_id, cell)
            if first_cell != cell:
                problem = f"{sample_id} has both {first_cell!r} and {cell!r} in the column {column}. Keep one."
                raise table.create_cell_error(column, cell, problem, "conflicting_column_values")
            values_by_id[sample_id] = value
    return values_by_id
