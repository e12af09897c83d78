"""Parses cells into numbers, flags and labels, in the forms that people and spreadsheets write them."""

import ast
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from beam_jobs.annotations.tables.table import PREDICTION_STRING_HEADER, Column, Table
from beam_jobs.builders.targets import decode_indicators
from beam_jobs.class_names import check_decoded, is_integer
from beam_jobs.raw_column import Labels

FLAG_VALUES = {"1": True, "true": True, "0": False, "-1": False, "false": False, "": False}
_MISSING_VALUE = re.compile(r"|nan|NaN|NA|N/A|n/a|null|NULL|#N/A|#[A-Z/0]+[!?]")
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d{2,4}")

_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d{1,3})?")
_INTEGER_AS_FLOAT = re.compile(r"-?\d{1,15}([.,]0+|([.,]\d+)?[eE][+-]\d\d)")
_NUMBER_BY_DECIMAL_MARK = {
    decimal: re.compile(
        rf"[-+]?((\d+|[1-9]\d?\d?([{thousands}]\d{{3}})+)([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d{{1,3}})?"
    )
    for decimal, thousands in ((".", ", '’"), (",", ". '’"))
}
_MAX_FLOAT32 = 3.4e38

_LIST_OR_OBJECT = re.compile(r"\{.*\}|\[.*\]")
_PUNCTUATION_SEPARATOR = re.compile(r"\s*[|;,]\s*")
_SPACE_SEPARATOR = re.compile(r"\s+")
_MIN_COMBINATION_COUNT = 3  # "sea lion" next to "sea" and "lion" is a coincidence, but three such labels are not
_PREDICTION_STRING_STRIDE = 5  # a label and four coordinates


# Single cells


def is_missing_value(cell: str) -> bool:
    """Returns whether the cell is empty, or has a marker such as `NaN` or a spreadsheet error such as `#DIV/0!`."""
    return _MISSING_VALUE.fullmatch(cell) is not None


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def is_date(cell: str) -> bool:
    return _DATE.match(cell) is not None


def normalize_number(cell: str) -> str:
    """Returns an integer in its plain form, since spreadsheets, pandas and NumPy write 3 as `3.0` or `3.00e+00`.

    Any other cell is returned with only its non-breaking spaces replaced.
    """
    text = _normalize_digits(cell)
    if _INTEGER_AS_FLOAT.fullmatch(text):
        number = float(text.replace(",", "."))
        if number.is_integer():
            return str(int(number))
    return text if text.removeprefix("-").isdecimal() else cell.replace("\xa0", " ")


def parse_flag(cell: str) -> bool | None:
    """Returns the cell's boolean value, or None if it has none."""
    return FLAG_VALUES.get(normalize_number(cell).lower())


def _normalize_digits(cell: str) -> str:
    """Replaces full-width digits, special spaces and the Unicode minus sign with ASCII."""
    return cell if cell.isascii() else unicodedata.normalize("NFKC", cell).replace("−", "-")


# Columns of numbers


def is_numeric_column(column: Column) -> bool:
    texts = (_normalize_digits(cell) for cell in column.distinct_values if not is_missing_value(cell))
    return all(any(pattern.fullmatch(text) for pattern in _NUMBER_BY_DECIMAL_MARK.values()) for text in texts)


def parse_numbers(table: Table, column: Column) -> list[float]:
    """Returns each row's number, or NaN for a missing value. Thousands separators and decimal commas are allowed."""
    texts = {cell: _normalize_digits(cell) for cell in dict.fromkeys(column.cells) if not is_missing_value(cell)}
    thousands_separator = re.compile(rf"[^-+\deE{_infer_decimal_mark(table, column, texts)}]")
    numbers = {cell: float(thousands_separator.sub("", text).replace(",", ".")) for cell, text in texts.items()}
    for cell, number in numbers.items():
        if abs(number) > _MAX_FLOAT32:
            problem = f"{cell} is too large for a float32. Scale the column {column}."
            raise table.create_cell_error(column, cell, problem, "number_too_large")
    return [numbers.get(cell, math.nan) for cell in column.cells]


def _infer_decimal_mark(table: Table, column: Column, texts_by_cell: dict[str, str]) -> str:
    """Returns the decimal mark that fits every cell. If both do, it is the point, unless a cell has a comma."""
    marks = list(_NUMBER_BY_DECIMAL_MARK)
    for cell, text in texts_by_cell.items():
        marks = [mark for mark in marks if _NUMBER_BY_DECIMAL_MARK[mark].fullmatch(text)]
        if not marks:
            problem = f"{cell!r} in the column {column} is not a number in the format of those above it. Fix that cell."
            raise table.create_cell_error(column, cell, problem, "invalid_number")
    if len(marks) > 1:
        for cell, text in texts_by_cell.items():
            if "," in text:
                problem = (
                    f"the comma in {cell} may be a decimal mark or a thousands separator. Write the column {column} "
                    "with a decimal point."
                )
                raise table.create_cell_error(column, cell, problem, "ambiguous_decimal_mark")
    return marks[0]


def find_outliers(column: Column) -> list[str]:
    """Returns the words in a column of mostly numbers, if no word repeats but numbers do.

    They are probably typing errors, and each would become a class of one image.
    """
    cell_counts = Counter(column.cells)
    words = [cell for cell in cell_counts if cell and not is_number(normalize_number(cell))]
    are_words_rare = all(cell_counts[word] == 1 for word in words) and 2 * len(words) < len(column.cells)
    has_repeated_cell = len(cell_counts) < len(column.cells)
    return words if are_words_rare and has_repeated_cell else []


# Columns of labels


def parse_labels(
    table: Table, columns: Sequence[Column], class_names: Collection[str], is_multi_label: bool
) -> list[Labels]:
    """Returns each row's labels, from one column of labels or from several indicator columns.

    `class_names` are those of `--classes`. A cell that equals one of them is one label, whatever it contains.
    """
    if len(columns) > 1:
        return _parse_indicator_columns(table, columns)
    column = columns[0]
    distinct_cells = [cell for cell in dict.fromkeys(column.cells) if cell in class_names or not is_missing_value(cell)]
    for cell in distinct_cells:
        _check_label_cell(table, column, cell, class_names, is_multi_label)
    if PREDICTION_STRING_HEADER.fullmatch(column.header_words):
        labels = {cell: tuple(dict.fromkeys(cell.split()[::_PREDICTION_STRING_STRIDE])) for cell in distinct_cells}
    elif is_multi_label:
        labels = _parse_multi_label_cells(table, distinct_cells, class_names)
    else:
        labels = _parse_single_label_cells(table, column, distinct_cells, class_names)
    return [labels.get(cell, ()) for cell in column.cells]


def _check_label_cell(
    table: Table, column: Column, cell: str, class_names: Collection[str], is_multi_label: bool
) -> None:
    if not cell.isprintable():
        check_decoded(cell, table.path, table.find_line_number(column, cell))
    if "\n" in cell:
        problem = "a label spans several lines. Look for a quote that is not closed."
        raise table.create_cell_error(column, cell, problem, "unclosed_quote")
    if cell in class_names or not _LIST_OR_OBJECT.fullmatch(cell):
        return
    if not is_multi_label or _parse_list_literal(cell) is None:
        problem = (
            f"the label is a list or an object: {cell[:80]}. Give one class name or index, or for a flat list of "
            "them, pass --multi-label"
        )
        raise table.create_cell_error(column, cell, problem, "structured_label")


def _parse_list_literal(cell: str) -> Labels | None:
    """Parses a flat list in JSON or Python syntax. Returns None for any other cell."""
    if not cell.startswith("["):
        return None
    try:
        items = ast.literal_eval(cell)
    except ValueError, SyntaxError, RecursionError:
        return None
    if isinstance(items, list) and all(isinstance(item, str | int) for item in items):
        return tuple(map(str, items))
    return None


def _parse_multi_label_cells(
    table: Table, distinct_cells: Sequence[str], class_names: Collection[str]
) -> dict[str, Labels]:
    """Splits the cells at bars and semicolons if any has one, else at commas, else at spaces.

    Spaces are part of a label if a class name has one, or if files repeat, since each row then has one label.
    """
    separators = ["[|;]", ","]
    if table.file_column.is_unique and not any(" " in name for name in class_names):
        separators.append(" ")
    delimited_text = "\n".join(cell for cell in distinct_cells if cell not in class_names and not cell.startswith("["))
    separator = next((pattern for pattern in separators if re.search(pattern, delimited_text)), separators[0])
    labels = {}
    for cell in distinct_cells:
        parts = (cell,) if cell in class_names else _parse_list_literal(cell)
        if parts is None:
            parts = tuple(re.split(separator, cell))
        labels[cell] = tuple(dict.fromkeys(normalize_number(part.strip()) for part in parts if part.strip()))
    return labels


def _parse_single_label_cells(
    table: Table, column: Column, distinct_cells: Sequence[str], class_names: Collection[str]
) -> dict[str, Labels]:
    """Gives each cell one label, unless it evidently has several. The caller reports those."""
    labels: dict[str, Labels] = {cell: (normalize_number(cell),) for cell in distinct_cells}
    labels |= _find_multi_label_cells(column, [cell for cell in distinct_cells if cell not in class_names])
    for cell in find_outliers(column):
        if len(labels.get(cell, ())) == 1 and cell not in class_names:
            problem = (
                f"it has {cell!r} where the other labels are numbers. Fix that cell, or if it is a class, list all "
                "classes in a file and pass --classes FILE."
            )
            raise table.create_cell_error(column, cell, problem, "non_numeric_label")
    return labels


def _find_multi_label_cells(column: Column, distinct_cells: Sequence[str]) -> dict[str, Labels]:
    """Returns the labels of each cell whose parts are integers, or occur in other cells too."""
    labels: dict[str, Labels] = {}
    whole_cells = set(distinct_cells)
    for separator in (_PUNCTUATION_SEPARATOR, _SPACE_SEPARATOR):
        all_parts = {cell: tuple(filter(None, separator.split(cell))) for cell in distinct_cells if not is_number(cell)}
        compounds = {cell: parts for cell, parts in all_parts.items() if len(parts) > 1 and cell not in labels}
        if separator is _PUNCTUATION_SEPARATOR or column.header_words == "tags":
            use_counts = Counter(distinct_cells)
            use_counts.update(part for parts in compounds.values() for part in set(parts))
            labels |= {cell: parts for cell, parts in compounds.items() if all(use_counts[part] > 1 for part in parts)}
        else:  # class names often have spaces, so this takes more evidence
            combinations = {cell: parts for cell, parts in compounds.items() if whole_cells.issuperset(parts)}
            if len(combinations) >= _MIN_COMBINATION_COUNT:
                labels |= combinations
        labels |= {cell: parts for cell, parts in compounds.items() if all(map(is_integer, parts))}
    return labels


def _parse_indicator_columns(table: Table, columns: Sequence[Column]) -> list[Labels]:
    """Parses one-hot or multi-hot columns, whose headers are the labels."""
    matrix = np.empty((table.row_count, len(columns)), bool)
    for column_index, column in enumerate(columns):
        check_decoded(column.header, table.path, table.line_numbers[0] - 1)
        matrix[:, column_index] = _parse_flag_column(table, column)
    categories, category_indices = decode_indicators(matrix, [column.header or str(column) for column in columns])
    return [categories[index] for index in category_indices.tolist()]


def _parse_flag_column(table: Table, column: Column) -> np.ndarray:
    flags = {cell: parse_flag(cell) for cell in dict.fromkeys(column.cells)}
    for cell, flag in flags.items():
        if flag is None:
            problem = f"it has {cell!r} in the indicator column {column}. Fix that cell."
            raise table.create_cell_error(column, cell, problem, "invalid_indicator")
    if {"0", "-1"} <= set(map(normalize_number, flags)):
        cell = next(cell for cell in flags if normalize_number(cell) == "-1")
        problem = f"the column {column} has both -1 and 0, so -1 may mean uncertain. Replace it with 0 or 1."
        raise table.create_cell_error(column, cell, problem, "uncertain_indicator")
    return np.fromiter(map(flags.__getitem__, column.cells), bool)
