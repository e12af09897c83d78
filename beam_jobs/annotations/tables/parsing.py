"""Lists the candidate parses of a table file: each sheet of a workbook, JSON, or text with each separator."""

import functools
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from beam_jobs.class_names import decode_text
from schemas.errors import TfshardError

SEPARATORS = (",", "\t", ";", "|")
_SPACE = " "
_NO_SEPARATOR = "\x1f"  # it does not occur in text, so each line is one cell
_WORKBOOK_SIGNATURES = (b"PK\3\4", b"\xd0\xcf\x11\xe0")  # ZIP for .xlsx and .ods, OLE for .xls
_JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[]["{])')
_INNER_WHITESPACE = re.compile(r"\S[ \t]+\S")
_QUOTED_TEXT = r'[^"]*+(?:""[^"]*+)*+'  # between a cell's quotes, where a quote is doubled
_SAMPLE_LINE_COUNT = 1000


class Row(NamedTuple):
    line_number: int  # where it starts, since a quoted cell may span lines
    cells: list[str]

    @property
    def filled_width(self) -> int:
        """The number of cells, without trailing empty ones."""
        width = len(self.cells)
        while width and not self.cells[width - 1]:
            width -= 1
        return width


@dataclass(frozen=True)
class TableCandidate:
    """One way to parse a file. It is lazy, because most candidates are discarded after a sample."""

    description: str  # for messages
    parse_rows: Callable[[], list[Row]]  # returns the rows that are not empty, or raises `TfshardError`
    sample_rows: Callable[[], list[Row]]  # parses lines from all over the file, each by itself, and never raises
    has_weak_separator: bool = False  # it is whitespace, which also occurs within cells and titles, or there is none


def list_candidates(path: str, data: bytes, encoding: str | None, allows_spaced_labels: bool) -> list[TableCandidate]:
    """Returns every plausible parse of `data`. With `allows_spaced_labels`, all after the first space may be a cell."""
    if data.startswith(_WORKBOOK_SIGNATURES):
        sheets = _parse_workbook(path, data)
        return [_create_parsed_candidate(f"the sheet {name!r}", rows) for name, rows in sheets.items()]
    text = decode_text(path, data, encoding).replace("\0", "").replace("\r\n", "\n").replace("\r", "\n")
    if _JSON_START.match(text):
        return [_create_parsed_candidate("JSON", _parse_json(path, text))]

    lines = text.split("\n")
    candidates = [_create_delimited_candidate(path, lines, separator) for separator in SEPARATORS if separator in text]
    if _INNER_WHITESPACE.search(text):
        candidates.append(_create_delimited_candidate(path, lines, _SPACE))
        # Caffe's lists have spaces in file names, and other lists have them in labels.
        candidates.append(_create_two_column_candidate("the last space", lines, str.rsplit))
        if allows_spaced_labels:
            candidates.append(_create_two_column_candidate("the first space", lines, str.split))
    candidates.append(_create_delimited_candidate(path, lines, _NO_SEPARATOR))
    return candidates


def _create_parsed_candidate(description: str, rows: Iterable[Row]) -> TableCandidate:
    filled_rows = _remove_empty_rows(rows)
    return TableCandidate(description, lambda: filled_rows, lambda: filled_rows)


def _create_delimited_candidate(path: str, lines: Sequence[str], separator: str) -> TableCandidate:
    dialect = Dialect(separator)
    return TableCandidate(
        repr(separator),
        parse_rows=lambda: _remove_empty_rows(dialect.parse_lines(path, lines)),
        sample_rows=functools.partial(_sample_rows, lines, dialect.parse_line),
        has_weak_separator=separator not in SEPARATORS,
    )


def _create_two_column_candidate(
    description: str, lines: Sequence[str], split_text: Callable[[str, None, int], list[str]]
) -> TableCandidate:
    def parse_line(line: str) -> list[str]:
        return split_text(line.strip(), None, 1)

    return TableCandidate(
        description,
        parse_rows=lambda: _remove_empty_rows(Row(number, parse_line(line)) for number, line in enumerate(lines, 1)),
        sample_rows=functools.partial(_sample_rows, lines, parse_line),
        has_weak_separator=True,
    )


def _sample_rows(lines: Sequence[str], parse_line: Callable[[str], list[str]]) -> list[Row]:
    """Parses the first lines, and as many again that are evenly spaced."""
    first_indices = range(min(len(lines), _SAMPLE_LINE_COUNT))
    spaced_indices = range(0, len(lines), len(lines) // _SAMPLE_LINE_COUNT + 1)
    return [Row(index + 1, parse_line(lines[index])) for index in sorted({*first_indices, *spaced_indices})]


def _remove_empty_rows(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if any(row.cells)]


class Dialect:
    """Parses CSV with one separator, and strips each cell. With a space, any run of spaces and tabs separates cells.

    The `csv` module cannot be used: its limit on a cell's length is process-wide, and its default is too low for a
    run-length mask or a polygon. The grammar is that of `csv.reader` with `skipinitialspace`.
    """

    def __init__(self, separator: str) -> None:
        self._separator = separator
        delimiter = re.escape(separator)
        valid_cell = rf' *+(?:"{_QUOTED_TEXT}"|(?!")[^{delimiter}\n]*+)'
        self._valid_row = re.compile(rf"{valid_cell}(?:{delimiter}{valid_cell})*+(?=\n)")
        self._cell = re.compile(rf'{delimiter} *+(?:"({_QUOTED_TEXT})"?)?([^{delimiter}]*+)')
        self._padded_quote = re.compile(rf'" +(?={delimiter}|$)')

    def parse_lines(self, path: str, lines: Sequence[str]) -> Iterator[Row]:
        """Yields every row. Raises `TfshardError` if a quote is not closed, or text follows a closing quote."""
        lines = [self._remove_padding(line) for line in lines]
        text = "\n".join(lines) + "\n"
        line_index = 0
        offset = 0
        while line_index < len(lines):
            row_text = lines[line_index]
            if '"' in row_text:  # a quoted cell may continue on later lines
                match = self._valid_row.match(text, offset)
                if not match:
                    raise create_unclosed_quote_error(path, line_index + 1)
                row_text = match[0]
            yield Row(line_index + 1, self._split_cells(row_text))
            line_index += row_text.count("\n") + 1
            offset += len(row_text) + 1

    def parse_line(self, line: str) -> list[str]:
        """Returns the cells of a line by itself. Invalid quoting is tolerated."""
        return self._split_cells(self._remove_padding(line))

    def _remove_padding(self, line: str) -> str:
        if self._separator == _SPACE:
            return line.replace("\t", " ").strip()
        return self._padded_quote.sub('"', line) if '" ' in line else line

    def _split_cells(self, row_text: str) -> list[str]:
        if '"' in row_text:
            cell_parts = self._cell.findall(self._separator + row_text)
            return [(quoted.replace('""', '"') + unquoted).strip() for quoted, unquoted in cell_parts]
        if self._separator == _SPACE:
            return [cell.strip() for cell in row_text.split(_SPACE) if cell]
        return [cell.strip() for cell in row_text.split(self._separator)] if row_text else []


def create_unclosed_quote_error(path: str, line_number: int) -> TfshardError:
    return TfshardError(
        f"{path}, line {line_number}: a quote is not closed at the end of its cell. Fix that line.", "unclosed_quote"
    )


def _parse_workbook(path: str, data: bytes) -> dict[str, list[Row]]:
    """Returns the rows of each sheet, by its name."""
    import python_calamine

    try:
        workbook = python_calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
        sheets = {
            name: workbook.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in workbook.sheet_names
        }
    except python_calamine.CalamineError as error:
        raise TfshardError(
            f"{path} is not a readable workbook ({error}). Save it as .xlsx or .csv.", "invalid_workbook"
        ) from None
    return {
        name: [Row(number, list(map(_format_cell, values))) for number, values in enumerate(sheet, 1)]
        for name, sheet in sheets.items()
    }


def _parse_json(path: str, text: str) -> list[Row]:
    """Parses JSON Lines, or an array, whose objects are numbered as if they were lines. Row 0 has the keys."""
    try:
        if text.lstrip().startswith("["):
            objects = dict(enumerate(json.loads(text), 1))
        else:
            objects = {number: json.loads(line) for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    except ValueError, RecursionError:
        objects = {}
    if not objects or not all(isinstance(item, dict) for item in objects.values()):
        raise TfshardError(
            f"{path} is invalid JSON, or JSON that is not a table. A table is an array of flat objects, or one such "
            'object on each line: {"file": "a.jpg", "label": "cat"}',
            "invalid_json_table",
        )
    keys = list(dict.fromkeys(key for item in objects.values() for key in item))
    rows = [Row(number, [_format_cell(item.get(key)) for key in keys]) for number, item in objects.items()]
    return [Row(0, keys), *rows]


def _format_cell(value: Any) -> str:
    """Returns a workbook's or JSON's value as a text file would hold it."""
    if isinstance(value, list | dict):
        return json.dumps(value)
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return "" if value is None else str(value).strip()
