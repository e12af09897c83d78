"""Parses tables with one row for each box: an image file, a class, and the corners xmin, ymin, xmax and ymax."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

from beam_jobs import class_names, name_patterns
from beam_jobs.annotations import sidecars
from beam_jobs.annotations.boxes.target import BoxTargetParser, parse_image_size
from beam_jobs.annotations.context import AnnotationContext, AnnotationFile
from beam_jobs.annotations.directory_layout import get_basename
from beam_jobs.annotations.tables import cells, columns
from beam_jobs.annotations.tables.join import ParsedTarget, TargetCandidates, join_annotations
from beam_jobs.annotations.tables.table import Column, Table, find_column
from beam_jobs.raw_column import BoxAnnotations, NamedBox
from beam_jobs.source_scan import SourceScan
from schemas.errors import TfshardError, format_list
from schemas.features.boxes import Corners
from schemas.images.geometry import Size

SUFFIXES = (".csv", ".tsv")

_ROBOFLOW_FILE_NAME = "_annotations.csv"  # it may have no header, and then its columns are file, corners and class
_DEFAULT_LABEL = "object"
_MAX_RELATIVE_COORDINATE = 1.5  # if no coordinate of a table is higher, all are fractions of the image's sides

# Patterns for `Column.header_words`.
_CORNER_HEADERS = [
    f"(b?box ?)?({words})"
    for words in ("x ?min|min ?x|x ?1", "y ?min|min ?y|y ?1", "x ?max|max ?x|x ?2", "y ?max|max ?y|y ?2")
]
_HEIGHT_HEADER = "((image|img) ?)?(height|h)"
_WIDTH_HEADER = "((image|img) ?)?(width|w)"
_CROWD_HEADER = "(is ?)?(crowd|group ?of)"
_DIFFICULT_HEADER = "(is ?)?difficult"


def find_box_tables(directory: AnnotationFile, context: AnnotationContext) -> list[AnnotationFile]:
    """Returns the tables below `directory` whose name or header shows that they hold boxes."""
    table_files = sidecars.list_multi_image_files(directory, SUFFIXES, context)
    return [
        file
        for file in table_files
        if get_basename(file.display_path) == _ROBOFLOW_FILE_NAME or _has_corner_headers(file)
    ]


def _has_corner_headers(file: AnnotationFile) -> bool:
    text = file.read_head().replace(b"\0", b"").decode(errors="replace")  # without zero bytes, UTF-16 reads as ASCII
    header_words = " ".join(name_patterns.split_words(text.partition("\n")[0]))
    return all(re.search(rf"\b{corner}\b", header_words) for corner in ("x ?min", "y ?min", "x ?max", "y ?max"))


def load_box_tables(table_files: Sequence[AnnotationFile], context: AnnotationContext) -> SourceScan:
    """Returns the context's scan with the boxes of `table_files` as its target."""
    return join_annotations(context, table_files, _BoxTableParser(context))


class _BoxTableParser(BoxTargetParser):
    def parse_target(self, candidates: TargetCandidates) -> ParsedTarget[BoxAnnotations] | None:
        """Gives each row all the boxes of its image, so that the rows of one image are equal when they are merged."""
        table = candidates.table
        corner_columns = _find_corner_columns(table)
        if candidates.is_for_test and not corner_columns:
            return None
        if len(corner_columns) < 4:
            raise TfshardError(
                f"{table.path} has the columns {format_list(table.columns, 12)}. A table of boxes needs a header with "
                "xmin, ymin, xmax and ymax.",
                "missing_corner_columns",
            )
        height_column = _find_column_by_header(table, _HEIGHT_HEADER)
        width_column = _find_column_by_header(table, _WIDTH_HEADER)
        crowd_column = _find_column_by_header(table, _CROWD_HEADER)
        difficult_column = _find_column_by_header(table, _DIFFICULT_HEADER)
        box_columns = (*corner_columns, height_column, width_column, crowd_column, difficult_column)
        other_columns = [column for column in candidates.unused_columns if column not in box_columns]
        label_column = self._find_label_column(candidates, other_columns)

        row_corners = list(zip(*(cells.parse_numbers(table, column) for column in corner_columns), strict=True))
        boxes_by_file = _group_boxes_by_file(table, row_corners, label_column, crowd_column, difficult_column)
        is_relative = bool(boxes_by_file) and not any(max(row) > _MAX_RELATIVE_COORDINATE for row in row_corners)
        if is_relative:
            self.notes.append(f"The corners in {get_basename(table.path)} are read as fractions from 0 to 1.")
        image_sizes = _parse_image_sizes(table, row_corners, height_column, width_column)
        annotations = [
            BoxAnnotations(boxes_by_file[file_cell], image_size, is_relative)
            for file_cell, image_size in zip(table.file_column.cells, image_sizes, strict=True)
        ]
        return ParsedTarget([*corner_columns, label_column] if label_column else corner_columns, annotations)

    def _find_label_column(self, candidates: TargetCandidates, other_columns: Sequence[Column]) -> Column | None:
        """Returns the column of `--label-column`, or else the one among `other_columns` that holds classes."""
        table = candidates.table
        if column_name := self.context.settings.label_column:
            return find_column(table.path, table.columns, column_name)
        # Flags such as `occluded` are attributes of a box, and not one-hot classes.
        eligible_columns = [
            column for column in other_columns if columns.has_label_header(column) or not columns.is_flag_column(column)
        ]
        label_columns = columns.find_label_columns(
            table, eligible_columns, candidates.known_classes, is_multi_label=False
        )
        if label_columns:
            return label_columns[0]
        self.notes.append(
            f"No column of {get_basename(table.path)} holds classes, so each box has the class {_DEFAULT_LABEL!r}. "
            "See --label-column."
        )
        return None


def _find_column_by_header(table: Table, pattern: str) -> Column | None:
    matching_columns = [column for column in table.columns if re.fullmatch(pattern, column.header_words)]
    if len(matching_columns) > 1:
        raise TfshardError(
            f"{table.path} has the columns {format_list(matching_columns)}, which have the same meaning. "
            "Keep one of them.",
            "duplicate_box_column",
        )
    return matching_columns[0] if matching_columns else None


def _find_corner_columns(table: Table) -> list[Column]:
    """Returns those of the columns xmin, ymin, xmax and ymax that `table` has, in that order."""
    if get_basename(table.path) == _ROBOFLOW_FILE_NAME and len(table.columns) == 5 and not table.file_column.header:
        return list(table.columns[:4])
    return [column for pattern in _CORNER_HEADERS if (column := _find_column_by_header(table, pattern))]


def _parse_flags(column: Column | None, row_count: int) -> list[bool]:
    return [bool(cells.parse_flag(cell)) for cell in column.cells] if column else [False] * row_count


def _group_boxes_by_file(
    table: Table,
    row_corners: Sequence[Corners],
    label_column: Column | None,
    crowd_column: Column | None,
    difficult_column: Column | None,
) -> defaultdict[str, list[NamedBox]]:
    """Returns the boxes by the cell that names their image. A row without corners is an image without objects."""
    row_count = len(row_corners)
    if label_column:
        labels_by_cell = {cell: cells.normalize_number(cell) for cell in label_column.distinct_values}
        labels = [labels_by_cell.get(cell, "") for cell in label_column.cells]
    else:
        labels = [_DEFAULT_LABEL] * row_count
    crowd_flags = _parse_flags(crowd_column, row_count)
    difficult_flags = _parse_flags(difficult_column, row_count)
    boxes_by_file = defaultdict(list)
    for row, (corners, label) in enumerate(zip(row_corners, labels, strict=True)):
        if label and not math.isnan(sum(corners)):
            class_names.check_decoded(label, table.path, table.line_numbers[row])
            box = NamedBox(corners, label, crowd_flags[row], difficult_flags[row])
            boxes_by_file[table.file_column.cells[row]].append(box)
        elif not all(map(math.isnan, corners)):
            raise TfshardError(
                f"{table.path}, line {table.line_numbers[row]}: the box lacks its class or a corner. Fill it in.",
                "incomplete_box",
            )
    return boxes_by_file


def _parse_image_sizes(
    table: Table, row_corners: Sequence[Corners], height_column: Column | None, width_column: Column | None
) -> list[Size | None]:
    """Returns the size of each row's image. All are None if a column is missing, or if both measure the boxes."""
    heights = cells.parse_numbers(table, height_column) if height_column else []
    widths = cells.parse_numbers(table, width_column) if width_column else []
    if height_column and width_column:
        differs_from_boxes = any(
            abs(ymax - ymin - height) > 1 or abs(xmax - xmin - width) > 1
            for (xmin, ymin, xmax, ymax), height, width in zip(row_corners, heights, widths, strict=True)
        )
        if differs_from_boxes:
            return list(map(parse_image_size, heights, widths, strict=True))
    return [None] * len(row_corners)
