"""Reads a table: selects the parse that names the source's files, and finds its header and its file column."""

import re
from collections.abc import Callable, Sequence

from beam_jobs.annotations.context import AnnotationFile
from beam_jobs.annotations.tables.cells import FLAG_VALUES, is_number
from beam_jobs.annotations.tables.matching import FileIndex, has_image_extension, split_path
from beam_jobs.annotations.tables.parsing import Row, TableCandidate, create_unclosed_quote_error, list_candidates
from beam_jobs.annotations.tables.table import (
    FILE_HEADER,
    ID_HEADER,
    LABEL_HEADER,
    Column,
    Table,
    find_column,
    is_annotation_header,
    is_file_or_id_header,
    normalize_header,
)
from beam_jobs.class_names import check_decoded
from beam_jobs.settings import Settings
from schemas.errors import AmbiguousInputError, Interpretation, TfshardError
from schemas.storage import files

_HEADER_SEARCH_ROW_COUNT = 50
_PATH_WITH_DIRECTORY = re.compile(r"[\W\d]*[^\W\d].*[/\\]")  # it needs a letter, so that a date is none
_ANY_EXTENSION = re.compile(r"\.\w{3,4}$")
_ANY_SEPARATOR = re.compile(r"[\n,;|\t]")


def read_table(table_file: AnnotationFile, file_index: FileIndex, settings: Settings) -> Table:
    """Returns the rows that name a file of `file_index`. A parse error is raised only if every candidate fails."""
    path = table_file.display_path
    allows_spaced_labels = settings.multi_label or settings.label_column == "2"
    data = files.read_bytes(table_file.read_path)
    candidates = list_candidates(path, data, settings.text_encoding, allows_spaced_labels)
    tables = {}
    errors = []
    for candidate in _select_candidates(candidates, file_index):
        try:
            tables[candidate] = _TableReader(path, candidate, file_index, settings.file_column).build_table()
        except TfshardError as error:
            errors.append(error)
    if not tables:
        raise errors[0] if errors else _create_no_files_error(path)

    max_row_count = max(table.row_count for table in tables.values())
    best, *rivals = (
        candidate
        for candidate, table in tables.items()
        if table.row_count == max_row_count or not candidate.has_weak_separator
    )
    if rivals and not best.has_weak_separator:
        raise TfshardError(
            f"{path} is ambiguous: both {best.description} and {rivals[0].description} give a table of the files. "
            "Save the intended table by itself, with a header.",
            "ambiguous_table_format",
        )
    return tables[best]


def _select_candidates(candidates: list[TableCandidate], file_index: FileIndex) -> list[TableCandidate]:
    """Drops each candidate that finds files on only a subset of the sampled lines on which another finds them.

    Numbers count only if no other cell names a file. Candidates with a separator take precedence over whitespace.
    """
    samples = {candidate: candidate.sample_rows() for candidate in candidates}

    def find_lines_with_files(rows: Sequence[Row], are_numbers: bool) -> set[int]:
        return {
            row.line_number
            for row in rows
            if any(file_index.find_files(cell).file_indices for cell in row.cells if is_number(cell) == are_numbers)
        }

    for are_numbers in (False, True):
        line_sets = {candidate: find_lines_with_files(rows, are_numbers) for candidate, rows in samples.items()}
        best_candidates = [
            candidate
            for candidate, lines in line_sets.items()
            if lines and not any(lines < other_lines for other_lines in line_sets.values())
        ]
        if best_candidates:
            delimited_candidates = [
                candidate
                for candidate in best_candidates
                if not candidate.has_weak_separator and any(len(row.cells) > 1 for row in samples[candidate])
            ]
            return delimited_candidates or best_candidates
    return candidates


def _create_no_files_error(path: str, detail: str = "", code: str = "no_matching_files") -> TfshardError:
    return TfshardError(f"{path} names none of the source's images. It needs a column of file names.{detail}", code)


class _TableReader:
    """Builds a `Table` from one candidate's rows, which may include titles, repeated headers and totals."""

    def __init__(
        self, path: str, candidate: TableCandidate, file_index: FileIndex, explicit_file_column: str | None
    ) -> None:
        self._path = path
        self._file_index = file_index
        self._explicit_file_column = explicit_file_column
        self._has_weak_separator = candidate.has_weak_separator
        self._rows = candidate.parse_rows()

    def build_table(self) -> Table:
        if not self._rows:
            raise _create_no_files_error(self._path, " It is empty.", "empty_table")
        known_header = next(filter(self._is_known_header, self._rows[:_HEADER_SEARCH_ROW_COUNT]), None)
        body_rows = _get_rows_below(known_header, self._rows)
        column_index = self._find_file_column_index(known_header, body_rows)
        body_rows = [row for row in body_rows if len(row.cells) > column_index]
        file_rows = [row for row in body_rows if self._file_index.find_files(row.cells[column_index]).file_indices]
        if len(file_rows) > 1 and _is_numeric_preamble(file_rows[0], file_rows[1], column_index):
            body_rows.remove(file_rows.pop(0))

        header = self._find_header(file_rows, column_index)
        self._check_quotes(body_rows)
        columns = _create_columns(self._get_column_names(header, file_rows, column_index), file_rows)
        file_column = columns.pop(column_index)

        line_numbers = [row.line_number for row in file_rows]
        matched_lines = set(line_numbers)
        unmatched_rows = [row for row in _get_rows_below(header, body_rows) if row.line_number not in matched_lines]
        for row in unmatched_rows:  # a wrong text encoding may be why the file was not found
            check_decoded(row.cells[column_index], self._path, row.line_number)
        missing_files = [row.cells[column_index] for row in unmatched_rows]
        return Table(self._path, line_numbers, file_column, columns, missing_files)

    def _has_header_width(self, row: Row) -> bool:
        """Tells a header from a title, which has one cell, or with a weak separator any number of cells."""
        typical_width = len(self._rows[len(self._rows) // 2].cells)
        if self._has_weak_separator:
            fits_width = len(row.cells) in (typical_width, typical_width - 1)
            return fits_width and not any(cell.endswith(":") for cell in row.cells)
        if row.filled_width > 1 or typical_width == 1:
            return True
        return len(row.cells) == 1 and bool(LABEL_HEADER.fullmatch(normalize_header(row.cells[0])))

    def _is_known_header(self, row: Row) -> bool:
        """Returns whether the row has a usual header name. If it names a file it needs two, as one may be a label."""
        cell_words = [normalize_header(cell) for cell in row.cells if not has_image_extension(cell)]
        known_count = sum(is_annotation_header(words) or is_file_or_id_header(words) for words in cell_words)
        has_file = any(
            has_image_extension(cell) or self._file_index.find_files(cell).file_indices for cell in row.cells
        )
        return known_count >= (2 if has_file else 1) and self._has_header_width(row)

    def _find_file_column_index(self, header: Row | None, rows: list[Row]) -> int:
        if not rows:
            raise _create_no_files_error(self._path)
        explicit_name = self._explicit_file_column
        if explicit_name and not header and not explicit_name.isdecimal():
            name_words = normalize_header(explicit_name)
            header = next((row for row in rows if name_words in map(normalize_header, row.cells)), None)
        names = header.cells if header else []
        if names and len(names) + 1 == rows[0].filled_width == len(rows[-1].cells):
            names = ["", *names]  # a guess, which `_get_column_names` verifies
        columns = _create_columns(names, rows)
        if explicit_name:
            columns = [find_column(self._path, columns, explicit_name)]
        if file_column := _infer_file_column(self._path, columns, self._file_index):
            return file_column.position - 1
        for row in rows:
            for cell in filter(has_image_extension, row.cells):
                check_decoded(cell, self._path, row.line_number)
        raise _create_no_files_error(self._path, f" Its last line is: {' '.join(rows[-1].cells)[:200]}")

    def _find_header(self, file_rows: list[Row], column_index: int) -> Row | None:
        """Searches above the first row with a file, where there may also be titles and rows of missing files."""
        first_row = file_rows[0]
        rows_above = [row for row in self._rows[:_HEADER_SEARCH_ROW_COUNT] if row.line_number < first_row.line_number]
        if known_headers := list(filter(self._is_known_header, rows_above)):
            return known_headers[-1]
        body_values = {
            cell
            for row in file_rows[:_HEADER_SEARCH_ROW_COUNT]
            for index, cell in enumerate(row.cells)
            if cell and index != column_index
        }

        def is_data_row(row: Row) -> bool:
            file_cell = row.cells[column_index] if column_index < len(row.cells) else ""
            is_numeric_id = is_number(file_cell) and is_number(first_row.cells[column_index])
            return has_image_extension(file_cell) or is_numeric_id or not body_values.isdisjoint(row.cells)

        return next((row for row in reversed(rows_above) if self._has_header_width(row) and not is_data_row(row)), None)

    def _get_column_names(self, header: Row | None, file_rows: list[Row], column_index: int) -> list[str]:
        """Returns the headers of the columns, if any. Raises `TfshardError` if a row has another number of cells."""
        widest_row = max(file_rows, key=lambda row: row.filled_width)
        max_width = widest_row.filled_width
        names = header.cells[: header.filled_width] if header else []
        if names and len(names) + 1 == max_width and _is_first_column_unnamed(names, file_rows, column_index):
            names = ["", *names]
        elif header and self._has_weak_separator and len(names) < max_width and not self._is_known_header(header):
            header = None  # it is a title
            names = []
        width = len(names) or max_width
        for row in file_rows:
            if len(row.cells) != width and not row.filled_width <= width <= len(row.cells):
                message = (
                    f"{self._path}, line {row.line_number}: it has {row.filled_width} cells, and line "
                    f"{(header or widest_row).line_number} has {width}. Give every row all its cells and every column "
                    "a header, and put quotes around a cell that contains the separator."
                )
                if self._has_weak_separator and column_index == 0:
                    message += " If everything after the file name is one label, pass --label-column 2"
                raise TfshardError(message, "inconsistent_row_width")
        return names

    def _check_quotes(self, rows: list[Row]) -> None:
        """Raises `TfshardError` if two stray quotes have made one cell of the rows between them."""
        for row in rows:
            if "\n" not in "".join(row.cells):
                continue
            for cell in row.cells:
                parts = _ANY_SEPARATOR.split(cell.partition("\n")[2])
                if len(parts) > 1 and any(self._file_index.find_files(part.strip()).file_indices for part in parts):
                    raise create_unclosed_quote_error(self._path, row.line_number)


def _get_rows_below(header: Row | None, rows: list[Row]) -> list[Row]:
    """Returns the rows after `header`, without the copies of it that concatenated tables have."""
    if not header:
        return rows
    return [row for row in rows if row.line_number > header.line_number and row.cells != header.cells]


def _create_columns(names: Sequence[str], rows: Sequence[Row]) -> list[Column]:
    """Transposes `rows`. Missing cells and names are empty."""
    width = max(len(names), *(len(row.cells) for row in rows))
    padded_names = [*names, *[""] * (width - len(names))]
    padded_rows = (row.cells + [""] * (width - len(row.cells)) for row in rows)
    return [Column(index + 1, padded_names[index], cells) for index, cells in enumerate(zip(*padded_rows, strict=True))]


def _is_numeric_preamble(first_row: Row, second_row: Row, column_index: int) -> bool:
    """Returns whether `first_row` matches a file by coincidence: it is a row count, or pandas' header `0,1,2`."""
    is_row_count = len(first_row.cells) < len(second_row.cells)
    is_default_header = first_row.cells == list(map(str, range(len(first_row.cells))))
    if not is_row_count and not is_default_header:
        return False
    return is_number(first_row.cells[column_index]) and has_image_extension(second_row.cells[column_index])


def _is_first_column_unnamed(names: list[str], file_rows: list[Row], column_index: int) -> bool:
    """For a header that is one name short, returns whether it omits the first, as R and CelebA do, and not the last."""
    if column_index:
        return bool(FILE_HEADER.fullmatch(normalize_header(names[column_index - 1])))
    first_words = normalize_header(names[0])
    if is_file_or_id_header(first_words):
        return False
    if len(names) == 1:
        return is_annotation_header(first_words)
    return FLAG_VALUES.keys() >= {cell for row in file_rows for cell in row.cells[1:]}


# The file column


def _infer_file_column(path: str, columns: Sequence[Column], file_index: FileIndex) -> Column | None:
    """Returns the column that names the files, or None if none names any. Each step rules out some candidates."""
    match_counts = {
        column: sum(bool(file_index.find_files(cell).file_indices) for cell in column.distinct_values)
        for column in columns
    }
    candidates = [column for column in columns if match_counts[column]]
    if not candidates:
        return None
    candidates = _prefer_columns(
        candidates, lambda column: _has_file_names(column) or not is_annotation_header(column.header_words)
    )
    # A column of labels or folds matches files only by coincidence, and then few of them.
    max_count = max(match_counts[column] for column in candidates)
    candidates = [column for column in candidates if _has_file_names(column) or 2 * match_counts[column] > max_count]
    candidates = _prefer_columns(candidates, lambda column: not _has_only_numbers(column))
    if _has_only_numbers(candidates[0]) and (name_column := next(filter(_has_file_names, columns), None)):
        raise AmbiguousInputError(
            f"{path}: the column {name_column} has file names, but the source has none of those files. The numbers in "
            "another column match its files.",
            [Interpretation("files named by those numbers", ["--file-column", str(column)]) for column in candidates],
            "unmatched_file_column",
        )
    if all(_has_same_files(candidates[0], column) for column in candidates[1:]):
        return max(candidates, key=lambda column: (match_counts[column], len(column.cells[-1])))

    candidates = _prefer_columns(candidates, lambda column: FILE_HEADER.fullmatch(column.header_words))
    candidates = _prefer_columns(candidates, lambda column: column.header)  # pandas and R write an unnamed row index
    if sum(bool(column.distinct_values) for column in columns) == 2:  # the other column must then be the label
        candidates = _prefer_columns(candidates, lambda column: ID_HEADER.fullmatch(column.header_words))
        candidates = _prefer_columns(candidates, lambda column: column.is_unique)
    if len(candidates) > 1:
        raise AmbiguousInputError(
            f"{path} has several columns that may name the files.",
            [Interpretation("", ["--file-column", str(column)]) for column in candidates],
            "ambiguous_file_column",
        )
    return candidates[0]


def _prefer_columns(columns: list[Column], predicate: Callable[[Column], object]) -> list[Column]:
    """Returns the columns that satisfy `predicate`, or all of them if none does."""
    return [column for column in columns if predicate(column)] or columns


def _has_file_names(column: Column) -> bool:
    """Returns whether the cells look like file names or paths, whether or not those files exist."""
    if any(map(has_image_extension, column.distinct_values)):
        return True
    return len(column.cells) > 1 and column.is_unique and all(map(_PATH_WITH_DIRECTORY.match, column.distinct_values))


def _has_only_numbers(column: Column) -> bool:
    """Checks the lower half without its last cell, since titles and a header may be above, and a total below."""
    lower_cells = column.cells[len(column.cells) // 2 :]
    return all(is_number(cell) for cell in lower_cells[:-1] or lower_cells if cell)


def _has_same_files(first: Column, second: Column) -> bool:
    """Returns whether both columns name the same file in each row, as a name and its path do."""
    for first_cell, second_cell in zip(first.cells, second.cells, strict=True):
        first_components = split_path(_ANY_EXTENSION.sub("", first_cell))
        second_components = split_path(_ANY_EXTENSION.sub("", second_cell))
        depth = min(len(first_components), len(second_components))
        if first_components[-depth:] != second_components[-depth:]:
            return False
    return True
