"""Parses the class table of a set of masks: names alone, or each name with its color or its pixel value."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from beam_jobs import class_names, name_patterns
from beam_jobs.annotations.context import AnnotationFile
from beam_jobs.annotations.tables import cells
from beam_jobs.annotations.tables.parsing import SEPARATORS
from schemas.errors import TfshardError
from schemas.images.masks import IGNORE_INDEX, MaskEncoding
from schemas.storage import files

_OUTSIDE_QUOTES = r'(?=(?:[^"]*"[^"]*")*[^"]*$)'
_TUPLE_START = r"[(\[](?=\s*\d+\s*,)"  # the bracket of `road (128, 64, 128)`
_FIELD_SEPARATOR = re.compile(rf"(?:[{''.join(SEPARATORS)}:=]|{_TUPLE_START}){_OUTSIDE_QUOTES}")
_TUPLE_ITEM = re.compile(r"[^\s,()\[\]]+")
_HEX_COLOR = re.compile(r"#([0-9a-f]{6})", re.IGNORECASE)
_IGNORE_NAME = re.compile(r"_*(ignored?|void|unlabell?ed)_*", re.IGNORECASE)
_CHANNELS_BY_HEADER = {"r": 0, "red": 0, "g": 1, "green": 1, "b": 2, "blue": 2}


class MaskClassTable(NamedTuple):
    names: tuple[str, ...]
    encoding: MaskEncoding | None  # None if the table does not say which pixels stand for each class


class _Line(NamedTuple):
    number: int
    text: str
    name: str
    values: list[int]  # a pixel value, a color, or a color and a class index


def read_class_table(file: AnnotationFile, text_encoding: str | None) -> MaskClassTable:
    """Reads lines such as `road`, `7 road` or `road,128,64,128`. `encoding` is that of `--text-encoding`."""
    path = file.display_path
    text = class_names.decode_text(path, files.read_bytes(file.read_path), text_encoding)
    lines = [_parse_line(number, line_text) for number, line_text in enumerate(text.splitlines(), 1)]
    lines = [line for line in lines if line.name or line.values]
    for line in lines:
        class_names.check_decoded(line.text, path, line.number)
    table = _parse_table(lines, path)
    if table is None:
        table = MaskClassTable(tuple(class_names.ClassList.from_file(file.read_path, text_encoding).names), None)
    if len(table.names) > IGNORE_INDEX:
        raise TfshardError(
            f"{path} lists {len(table.names):,} classes, and a mask can have at most {IGNORE_INDEX}.",
            "too_many_mask_classes",
        )
    return table


def _parse_line(line_number: int, text: str) -> _Line:
    """Splits a line into a name and integers. Of several fields with text, the first is the name."""
    fields = [field.strip().strip('"').strip() for field in _FIELD_SEPARATOR.split(text)]
    has_separators = len(fields) > 1
    words: list[str] = []
    values: list[int] = []
    for token in filter(None, fields) if has_separators else text.split():
        if integers := _parse_integers(token):
            values += integers
        else:
            words.append(cells.normalize_number(token))
    text = text.strip()
    if has_separators:
        words = words[:1]
    elif len(values) == 1 and not text[0].isdecimal():  # `grade 2` is a name
        words = [text]
        values = []
    return _Line(line_number, text, class_names.normalize_name(" ".join(words)), values)


def _parse_integers(token: str) -> list[int]:
    """Parses `7`, `(128, 64, 128)` or `#804080`. Returns nothing for any other text."""
    if match := _HEX_COLOR.fullmatch(token):
        return list(bytes.fromhex(match[1]))
    items = [cells.normalize_number(item) for item in _TUPLE_ITEM.findall(token)]
    return list(map(int, items)) if all(map(class_names.is_integer, items)) else []


def _parse_table(lines: Sequence[_Line], path: str) -> MaskClassTable | None:
    """Returns None if the lines are only names, some of which may contain a number."""
    value_count = next((len(line.values) for line in reversed(lines) if line.values), 0)
    if not value_count:
        return None
    # Titles and a header precede the first line that has several values, or one value if the rows have only one.
    header_lines = list(itertools.takewhile(lambda line: len(line.values) < min(value_count, 2), lines))
    rows = lines[len(header_lines) :]
    if len(rows) < 2 and value_count < 3:
        return None
    if value_count == 1 and not all(row.values and row.name for row in rows):
        return None
    for row in rows:
        if len(row.values) != value_count or value_count not in (1, 3, 4):
            problem = "has no color or pixel value like the other lines"
            raise _create_line_error(path, row, problem, "inconsistent_class_table")
    if value_count == 1:
        return _parse_level_rows(rows, path)
    if value_count == 4:
        rows = _sort_by_index_column(rows, path)
    red, green, blue = _find_channel_order(header_lines[-1].text if header_lines else "")
    colors = tuple((row.values[red], row.values[green], row.values[blue]) for row in rows)
    return _create_table(rows, MaskEncoding(colors=colors), path)


def _parse_level_rows(rows: Sequence[_Line], path: str) -> MaskClassTable:
    """Orders the classes by their pixel values. A row such as `255 void` is no class."""
    class_rows = [row for row in rows if not (row.values == [IGNORE_INDEX] and _IGNORE_NAME.fullmatch(row.name))]
    class_rows.sort(key=lambda row: row.values)
    levels = tuple(row.values[0] for row in class_rows)
    # Values that only count the lines say nothing about the pixels, which may still be black and white.
    are_line_numbers = levels == tuple(range(len(rows)))
    return _create_table(class_rows, None if are_line_numbers else MaskEncoding(levels), path)


def _sort_by_index_column(rows: Sequence[_Line], path: str) -> list[_Line]:
    """Sorts rows of four values by the first or the last, whichever counts from 0 or 1, and keeps the other three."""
    for index_column, color_columns in ((0, slice(1, 4)), (3, slice(0, 3))):
        sorted_rows = sorted(rows, key=lambda row: row.values[index_column])
        indices = [row.values[index_column] for row in sorted_rows]
        if any(indices == list(range(start, start + len(rows))) for start in (0, 1)):
            return [row._replace(values=row.values[color_columns]) for row in sorted_rows]
    problem = "has four numbers, and neither the first nor the last is a class index"
    raise _create_line_error(path, rows[0], problem, "missing_class_index")


def _find_channel_order(header: str) -> list[int]:
    """Returns the positions of red, green and blue among a row's values. The order is RGB unless `header` gives one."""
    words = name_patterns.split_words(header)
    channels = [_CHANNELS_BY_HEADER[word] for word in words if word in _CHANNELS_BY_HEADER]
    if not channels and "bgr" in words:
        return [2, 1, 0]
    if sorted(channels) != [0, 1, 2]:
        return [0, 1, 2]
    return [channels.index(channel) for channel in range(3)]


def _create_table(rows: Sequence[_Line], encoding: MaskEncoding | None, path: str) -> MaskClassTable:
    """Returns the table of `rows`, after checking that each has a unique name and unique 8-bit values."""
    seen_names = set[str]()
    seen_values = set[tuple[int, ...]]()
    for row in rows:
        if not row.name:
            raise _create_line_error(path, row, "has no name", "missing_class_name")
        if not all(0 <= value <= 255 for value in row.values):
            raise _create_line_error(path, row, "has a number that is not from 0 to 255", "invalid_pixel_value")
        if row.name in seen_names or tuple(row.values) in seen_values:
            raise _create_line_error(
                path, row, "repeats the name or the numbers of another line", "repeated_mask_class"
            )
        seen_names.add(row.name)
        seen_values.add(tuple(row.values))
    return MaskClassTable(tuple(row.name for row in rows), encoding)


def _create_line_error(path: str, line: _Line, problem: str, code: str) -> TfshardError:
    return TfshardError(
        f"{path}, line {line.number}: {line.text!r} {problem}. Give each class one line, with its name and its color "
        "or pixel value, as in 'road,128,64,128' or 'road,7'.",
        code,
    )
