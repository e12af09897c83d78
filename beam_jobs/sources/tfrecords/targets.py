"""Parses the values under the target's keys into a raw column: labels, regression targets, boxes or masks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from beam_jobs.builders.targets import add_target, decode_indicators, is_indicator_matrix
from beam_jobs.diagnostics import Diagnostics
from beam_jobs.raw_column import BoxAnnotations, ColumnKind, LabelPolicy, Labels, LabelSpec, NamedBox, RawColumn
from beam_jobs.settings import Settings
from beam_jobs.source_scan import Exclusion, SourceScan, apply_exclusions
from beam_jobs.sources.tfrecords import keys
from beam_jobs.sources.tfrecords.declared_classes import ClassDeclarations
from beam_jobs.sources.tfrecords.keys import ObjectKeys
from beam_jobs.sources.tfrecords.masks import parse_masks
from beam_jobs.sources.tfrecords.record_table import Cell, RecordFile, RecordTable, format_value
from beam_jobs.sources.tfrecords.target_keys import TargetKey, TargetRole
from schemas import naming
from schemas.errors import RejectionCode, TfshardError, format_list

_LABELLING_ADVICE = "pass --keys label=KEY or --labels TABLE"
_UNLABELLED_SPLIT_REMEDY = "Pass --split test=PATH if they are for predictions, --exclude PATH to omit them, or --keys."
_MAX_RELATIVE_COORDINATE = 2  # a ymax or xmax above this is in pixels, and no fraction of the image's size
_UNEQUAL_LENGTHS = Exclusion("has unequal numbers of boxes, classes and flags", RejectionCode.INVALID_ANNOTATION)


@dataclass(frozen=True, eq=False)
class TargetParser:
    """Adds a target to `scan`, which has one sample for each row of `table`."""

    scan: SourceScan
    table: RecordTable
    record_files: Sequence[RecordFile]
    settings: Settings
    declarations: ClassDeclarations

    def parse_target(self, target_key: TargetKey, explicit_label_key: str | None) -> SourceScan:
        """`explicit_label_key` is the key of the objects' labels, if the target is boxes and an option names it."""
        role, key = target_key
        match role:
            case TargetRole.BOXES:
                object_keys = ObjectKeys(key)
                label_key = explicit_label_key or self.declarations.find_object_label_key(self.table, object_keys)
                return self._add_boxes(object_keys, label_key)
            case TargetRole.REGRESSION:
                value_keys = self.settings.target or [key]
                origin = format_list(value_keys)
                return self._add_column(self._parse_numbers(value_keys), origin, f"regression targets from {origin}")
            case TargetRole.MASK:
                column, encoding_description = parse_masks(
                    self.table, key, self.record_files, self.declarations, self.settings.workers
                )
                return self._add_column(column, key, f"masks from {key}: {encoding_description}")
            case TargetRole.LABEL if key == keys.NO_KEY:
                return self._add_column(self._create_single_class_column(), "any key", "no labels")
            case TargetRole.LABEL:
                return self._add_column(self._parse_labels(key), key, f"labels from {key}")

    def _add_column(self, column: RawColumn, origin: str, layout: str) -> SourceScan:
        return add_target(
            self.scan.with_diagnostics(Diagnostics(layout=(layout,))),
            replace(column, origin=origin),
            Exclusion(f"has no target under {origin}", RejectionCode.MISSING_TARGET),
            unlabelled_split_remedy=f"{keys.format_keys(self.table.key_descriptions)} {_UNLABELLED_SPLIT_REMEDY}",
        )

    def _create_single_class_column(self) -> RawColumn:
        """For records without labels: train is one class, named after the dataset or by a class list of one line."""
        splits = self.table.get_splits()
        class_list = self.declarations.explicit_list
        if class_list and len(class_list.names) > 1 and "train" in splits:
            raise TfshardError(
                f"The records have no labels for the classes of --classes; {_LABELLING_ADVICE}.", "no_target_key"
            )
        class_name = class_list.names[0] if class_list else self.settings.name
        label_spec = LabelSpec(
            policy=LabelPolicy.DECLARED_ORDER, declared_names={0: class_name}, labelling_advice=_LABELLING_ADVICE
        )
        sample_labels = [(class_name,) if split == "train" else () for split in splits]
        return RawColumn.from_labels(ColumnKind.CLASS, sample_labels, label_spec)

    def _parse_labels(self, key: str) -> RawColumn:
        cells = self.table.get_first_present_column([key])
        distinct_cells = list(set(cells) - {()})
        declarations = self.declarations
        if not declarations.tfshard_target and self._are_indicator_rows(key, distinct_cells):
            class_indices = [str(index) for index in range(len(distinct_cells[0]))]
            declarations = replace(declarations, names_by_key={key: class_indices, **declarations.names_by_key})
            categories, category_indices = decode_indicators(np.array(distinct_cells), class_indices)
            cleaned_cells = {
                cell: tuple(map(int, categories[index]))
                for cell, index in zip(distinct_cells, category_indices, strict=True)
            }
            is_multi_label = any(len(labels) != 1 for labels in categories)
        else:
            # An empty string and NaN, which differs from itself, are no labels.
            cleaned_cells = {
                cell: tuple(value for value in cell if value != b"" and value == value) for cell in distinct_cells
            }
            is_multi_label = any(len(cell) > 1 for cell in distinct_cells)
        if declarations.tfshard_target:
            is_multi_label = declarations.tfshard_target.kind == "labels"

        cells = [cleaned_cells.get(cell, ()) for cell in cells]
        label_spec = declarations.describe_labels(self.table, key, cells, keys.CLASS_NAME_KEYS, has_background=False)
        labels_by_cell: dict[Cell, Labels] = {cell: tuple(map(format_value, cell)) for cell in set(cells)}
        kind = ColumnKind.CLASS_LIST if is_multi_label or self.settings.multi_label else ColumnKind.CLASS
        return RawColumn.from_labels(kind, [labels_by_cell[cell] for cell in cells], label_spec)

    def _are_indicator_rows(self, key: str, distinct_cells: Sequence[Cell]) -> bool:
        """A list of class indices repeats none, so rows of one length with only 0 and 1 are one-hot or multi-hot."""
        lengths = set(map(len, distinct_cells))
        if len(lengths) != 1 or lengths == {1} or not self.table.get_value_types(key) <= {int, float}:
            return False
        return is_indicator_matrix(np.array(distinct_cells))

    def _parse_numbers(self, value_keys: Sequence[str]) -> RawColumn:
        value_names: list[str] = []
        for key in value_keys:
            if not self.table.get_value_types(key) <= {int, float}:
                raise self.table.create_key_error(
                    f"--target: {key} holds no numbers", "Name another key.", "invalid_target_key"
                )
            width = max(map(len, self.table.columns[key]))
            value_names += [key] if width == 1 else [f"{key}[{index}]" for index in range(width)]
        absent_row = (math.nan,) * len(value_names)
        rows = [sum(cells, ()) for cells in zip(*(self.table.columns[key] for key in value_keys), strict=True)]
        matrix = np.array([row if len(row) == len(absent_row) else absent_row for row in rows], np.float64)
        if target := self.declarations.tfshard_target:
            return RawColumn.from_numbers(matrix, target.field_specs[0].value_names)
        return RawColumn.from_numbers(matrix, map(naming.escape_control_characters, value_names))

    def _add_boxes(self, object_keys: ObjectKeys, label_key: str) -> SourceScan:
        table = self.table
        box_key = object_keys.box_key
        has_boxes = table.find_present_keys([box_key, *object_keys.coordinate_keys])
        if not (has_boxes and table.find_present_keys([label_key])) and not self.declarations.tfshard_target:
            raise table.create_key_error(
                f"The records have no boxes with classes under {box_key}", "Pass --keys boxes=KEY,label=KEY", "no_boxes"
            )
        coordinate_columns = self._get_coordinate_columns(object_keys)
        is_relative = _are_coordinates_relative(coordinate_columns)
        label_cells = table.get_first_present_column([label_key])
        # The Object Detection API and Model Garden, whose keys start with `image/`, count classes from 1.
        label_spec = self.declarations.describe_labels(
            table, label_key, label_cells, object_keys.class_name_keys, has_background=label_key.startswith("image/")
        )

        outcomes: list[BoxAnnotations | Exclusion] = []
        records = zip(
            table.get_image_sizes(),
            label_cells,
            table.get_first_present_column(object_keys.crowd_keys),
            table.get_first_present_column(object_keys.difficult_keys),
            *coordinate_columns,
            strict=True,
        )
        for size, labels, crowd_flags, difficult_flags, *coordinates in records:
            unset_flags = (0,) * len(labels)
            object_cells = (labels, crowd_flags or unset_flags, difficult_flags or unset_flags, *coordinates)
            if any(len(cell) != len(labels) for cell in object_cells):
                outcomes.append(_UNEQUAL_LENGTHS)
                continue
            boxes = [
                NamedBox((xmin, ymin, xmax, ymax), format_value(label), bool(is_crowd), bool(difficult))
                for label, is_crowd, difficult, ymin, xmin, ymax, xmax in zip(*object_cells, strict=True)
            ]
            outcomes.append(BoxAnnotations(boxes, size, is_relative, ignores_exif=True))

        layout = f"boxes from {box_key}" if is_relative else f"boxes from {box_key}, in pixels"
        scan = self.scan.with_diagnostics(Diagnostics(layout=(layout,), notes=self._note_instance_masks()))
        scan, annotations = apply_exclusions(scan, outcomes)
        return add_target(scan, RawColumn.from_objects(ColumnKind.OBJECTS, annotations, BoxAnnotations([]), label_spec))

    def _get_coordinate_columns(self, object_keys: ObjectKeys) -> list[list[Cell]]:
        """Returns the columns of ymin, xmin, ymax and xmax, whether they are interleaved under one key or not."""
        table = self.table
        if table.find_present_keys([object_keys.box_key]):
            columns = [[cell[index::4] for cell in table.columns[object_keys.box_key]] for index in range(4)]
        else:
            columns = [table.get_first_present_column([key]) for key in object_keys.coordinate_keys]
        if not all(type(value) in (int, float) for column in columns for cell in column for value in cell):
            raise table.create_key_error(
                f"{object_keys.box_key} holds no numbers", "Pass --keys boxes=KEY", "invalid_box_key"
            )
        return columns

    def _note_instance_masks(self) -> tuple[str, ...]:
        if not self.table.find_present_keys([keys.INSTANCE_MASK_KEY]):
            return ()
        return (
            f"Instance masks are not stored. For masks in place of boxes, pass --keys mask={keys.INSTANCE_MASK_KEY}",
        )


def _are_coordinates_relative(coordinate_columns: Sequence[Sequence[Cell]]) -> bool:
    """Coordinates are in pixels only if every box has a ymax or an xmax that is too large for a fraction."""
    _, _, ymax_cells, xmax_cells = coordinate_columns
    far_coordinates = (
        max(ymax, xmax)
        for ymaxes, xmaxes in zip(ymax_cells, xmax_cells, strict=True)
        for ymax, xmax in zip(ymaxes, xmaxes, strict=False)
    )
    return min(far_coordinates, default=0) <= _MAX_RELATIVE_COORDINATE
