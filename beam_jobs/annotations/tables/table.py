"""A parsed table, stored by column, and the patterns that recognize its headers."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from beam_jobs import name_patterns
from schemas.errors import TfshardError, format_list

# Each pattern matches a header as `normalize_header` returns it.
_IMAGE_WORD = "(image|img|photo|picture|pic|file|frame)s?"
FILE_HEADER = re.compile(rf"(.+ )?({_IMAGE_WORD}( ?(id|name|path|no|nr|number|index|file))*|f?path|fname)")
ID_HEADER = re.compile(r"id|name")  # identifies the file, unless another column has a `FILE_HEADER`
LABEL_HEADER = re.compile(r"(labels?|class(es)?|category|target|breed|species|diagnosis|dx|tags?|y)( ?name)?")
LABEL_INDEX_HEADER = re.compile(r"(label|class|category) ?(id|index|idx|number)")
PREDICTION_STRING_HEADER = re.compile("prediction string")  # ImageNet's: a label and four numbers for each object
SPLIT_HEADER = re.compile(r"(.+ )?(splits?|partition)|set|subset|is (train|val|test).*")
POSSIBLE_SPLIT_HEADER = re.compile(r"usage|phase|stage|data ?set")
FOLD_HEADER = re.compile(r"(.+ |k)?folds?( id)?")
METADATA_HEADER = re.compile(
    r"(.+ )?(width|height|[xy] ?(min|max|1|2)|date|time(stamp)?|notes?|comments?|remarks?|caption|text|url"
    r"|(patient|subject|lesion|study|video|row)( ?id)?)|index|idx|id|unnamed \d+"
)


def normalize_header(header: str) -> str:
    """Returns the header's words in lowercase, joined by spaces: `imageID` gives `image id`."""
    return " ".join(name_patterns.split_words(header))


def is_file_or_id_header(header_words: str) -> bool:
    return any(pattern.fullmatch(header_words) for pattern in (FILE_HEADER, ID_HEADER))


def is_annotation_header(header_words: str) -> bool:
    """Returns whether the header announces labels, splits or folds, and so no file names."""
    patterns = (LABEL_HEADER, LABEL_INDEX_HEADER, SPLIT_HEADER, FOLD_HEADER)
    return any(pattern.fullmatch(header_words) for pattern in patterns)


@dataclass(frozen=True, eq=False)
class Column:
    position: int  # from 1, as options count
    header: str  # empty if it has none
    cells: Sequence[str]

    @functools.cached_property
    def header_words(self) -> str:
        return normalize_header(self.header)

    @functools.cached_property
    def distinct_values(self) -> set[str]:
        """The distinct cells that are not empty."""
        return set(self.cells) - {""}

    @property
    def is_unique(self) -> bool:
        """Whether no cell is empty or repeated."""
        return len(self.distinct_values) == len(self.cells)

    def __str__(self) -> str:
        """Returns the value by which an option selects the column."""
        return self.header if self.header and not self.header.isdecimal() else str(self.position)


@dataclass(frozen=True, eq=False)
class Table:
    """The rows that name a file of the source. Titles, totals and other rows must not affect column inference."""

    path: str  # for messages
    line_numbers: Sequence[int]  # of each row
    file_column: Column
    columns: Sequence[Column]  # all the others
    missing_files: Sequence[str]  # the file cells of the rows that name no file of the source
    line_unit: str = "line"  # what `line_numbers` count

    @property
    def row_count(self) -> int:
        return len(self.line_numbers)

    def find_line_number(self, column: Column, cell: str) -> int:
        """Returns the line of the first row that has `cell` in `column`."""
        return self.line_numbers[column.cells.index(cell)]

    def create_cell_error(self, column: Column, cell: str, problem: str, code: str) -> TfshardError:
        """Returns an error that names the file and the first line that has `cell` in `column`."""
        return TfshardError(f"{self.path}, {self.line_unit} {self.find_line_number(column, cell)}: {problem}", code)


def find_column(path: str, columns: Sequence[Column], name: str) -> Column:
    """Returns the column that an option names: by its exact header, else by its header's words, else by position."""
    name_words = normalize_header(name)
    matches = (
        [column for column in columns if column.header == name.strip()]
        or [column for column in columns if name_words and column.header_words == name_words]
        or [column for column in columns if str(column.position) == name.strip()]
    )
    if len(matches) == 1:
        return matches[0]
    remedy = f"Give a position from 1, or one of: {format_list(columns, 20)}"
    if matches:
        raise TfshardError(f"{path} has several columns {name!r}. {remedy}", "repeated_column")
    raise TfshardError(f"{path} has no column {name!r}. {remedy}", "column_not_found")
