"""Builds the features of a dataset, and each sample's values, from the raw columns of any source."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from beam_jobs.builders.label_map import LabelMap, LabelsBySplit, build_label_map
from beam_jobs.class_names import ClassList
from beam_jobs.diagnostics import Diagnostics
from beam_jobs.raw_column import BoxAnnotations, ColumnKind, LabelPolicy, Labels, RawColumn
from beam_jobs.source_scan import AnnotatedSamples, SourceScan
from schemas.errors import TfshardError
from schemas.features.base import NO_CLASS, Dtype, Feature, to_object_array
from schemas.features.boxes import Box, BoxesFeature, PackedBoxes
from schemas.features.classification import FoldFeature, LabelFeature, MultiLabelFeature
from schemas.features.mask import MaskFeature
from schemas.features.schema import Schema
from schemas.features.tabular import RegressionFeature, ScalarFeature
from schemas.naming import SPLITS

_SCALAR_DTYPES: dict[str, Dtype] = {"i": "int64", "f": "float32", "O": "string"}  # by NumPy's dtype kind


class BuiltColumn(NamedTuple):
    feature: Feature
    values: np.ndarray  # one for each sample, as the feature takes them
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class BuildContext:
    """What building one column depends on, besides the column."""

    splits: np.ndarray  # of each sample, as an index into `SPLITS`
    class_list: ClassList | None  # that of `--classes`, which applies only to the target
    previous_schema: Schema | None  # of the dataset that is being updated


def build_features(scan: SourceScan, class_list: ClassList | None, previous_schema: Schema | None) -> AnnotatedSamples:
    """Builds the target and the other columns of `scan`.

    `class_list` is that of `--classes`. Without one, the classes of `previous_schema` keep their indices, and new
    classes follow them, so that an update does not change what a trained model's outputs mean.
    """
    context = BuildContext(scan.samples.rows["split"], class_list, None if class_list else previous_schema)
    built_targets = [BUILDERS[scan.target.kind](scan.target, context)] if scan.target else []
    column_context = replace(context, class_list=None)
    built_columns = [*built_targets, *(BUILDERS[column.kind](column, column_context) for column in scan.columns)]

    schema = Schema(
        features=tuple(built.feature for built in built_columns),
        target_name=next((built.feature.name for built in built_targets), None),
    )
    samples = replace(scan.samples, values={built.feature.name: built.values for built in built_columns})
    notes = tuple(note for built in built_columns for note in built.notes)
    return AnnotatedSamples(samples, schema, scan.pixel_format, scan.diagnostics + Diagnostics(notes=notes))


def _build_class_column(column: RawColumn, context: BuildContext) -> BuiltColumn:
    label_map, class_lists, list_indices = _map_categories(column, context)
    class_indices = np.array([indices[0] if indices else NO_CLASS for indices in class_lists], np.int32)
    notes = label_map.get_notes()
    spec = column.label_spec
    has_class_list = context.class_list or spec.class_list
    if spec.labelling_advice and len(label_map.classes) == 1 and column.is_present.any() and not has_class_list:
        notes += (f"ONE CLASS ONLY: every image has label 0. To label them, {spec.labelling_advice}.",)
    return BuiltColumn(LabelFeature(column.feature_name, label_map.classes), class_indices[list_indices], notes)


def _build_class_list_column(column: RawColumn, context: BuildContext) -> BuiltColumn:
    label_map, class_lists, list_indices = _map_categories(column, context)
    values = to_object_array(class_lists)[list_indices]
    return BuiltColumn(MultiLabelFeature(column.feature_name, label_map.classes), values, label_map.get_notes())


def _map_categories(column: RawColumn, context: BuildContext) -> tuple[LabelMap, list[tuple[int, ...]], np.ndarray]:
    """Returns the label map, the distinct lists of sorted class indices, and the index of each sample's list.

    Only the distinct pairs of split and category are mapped in Python, since there may be millions of samples.
    """
    pair_codes, list_indices = np.unique(column.values * len(SPLITS) + context.splits, return_inverse=True)
    pairs: list[tuple[str, Labels]] = []
    labels_by_split = defaultdict(set)
    for pair_code in pair_codes.tolist():
        category_index, split_index = divmod(pair_code, len(SPLITS))
        labels = column.categories[category_index]
        pairs.append((SPLITS[split_index], labels))
        if labels:
            labels_by_split[SPLITS[split_index]].update(labels)
    if column.kind is ColumnKind.CLASS_LIST and column.label_spec.policy is LabelPolicy.CLASS_INDICES:
        for split_labels in labels_by_split.values():  # a class list must name every multi-hot column, used or not
            split_labels.update(map(str, range(column.label_spec.indicator_count)))
    label_map = _map_labels(column, labels_by_split, context)
    class_lists = [tuple(sorted({label_map.indices[split][label] for label in labels})) for split, labels in pairs]
    return label_map, class_lists, list_indices


def _map_labels(column: RawColumn, labels_by_split: LabelsBySplit, context: BuildContext) -> LabelMap:
    spec = column.label_spec
    ordered_labels = {split: labels_by_split[split] for split in SPLITS if split in labels_by_split}
    label_map = build_label_map(ordered_labels, spec, context.class_list)
    if spec.is_from_tfshard and not context.class_list:
        label_map = LabelMap(label_map.classes, label_map.indices)
    previous_feature = context.previous_schema and context.previous_schema.find_feature(column.feature_name)
    if not previous_feature:
        return label_map
    extended_map = label_map.extend_previous_classes(previous_feature.classes)
    changes_indices = extended_map.classes[: len(label_map.classes)] != label_map.classes
    keeps_values = spec.policy in (LabelPolicy.KEEP_VALUES, LabelPolicy.SKIP_BACKGROUND)
    # The source's own values are never changed. The overwrite policy then refuses the update.
    return label_map if keeps_values and changes_indices else extended_map


def _build_objects_column(column: RawColumn, context: BuildContext) -> BuiltColumn:
    annotations: Sequence[BoxAnnotations] = column.values.tolist()
    splits = [SPLITS[split_index] for split_index in context.splits.tolist()]
    labels_by_split = defaultdict(set)
    for split, annotation in zip(splits, annotations, strict=True):
        if annotation.boxes:
            labels_by_split[split].update([box.label for box in annotation.boxes])
    label_map = _map_labels(column, labels_by_split, context)
    if not label_map.classes and not column.label_spec.is_from_tfshard:
        raise TfshardError(
            "The annotations name no class, and give no image a box. Check that they belong to these images.",
            "no_boxes",
        )

    values = []
    for split, (named_boxes, size, relative, ignores_exif) in zip(splits, annotations, strict=True):
        indices = label_map.indices.get(split, {})
        boxes = [
            Box(corners, indices[label], is_crowd, difficult) for corners, label, is_crowd, difficult in named_boxes
        ]
        packed_boxes = PackedBoxes.from_boxes(boxes, size, relative)
        values.append(packed_boxes._replace(ignores_exif=True) if ignores_exif else packed_boxes)
    return BuiltColumn(
        BoxesFeature(column.feature_name, label_map.classes), to_object_array(values), label_map.get_notes()
    )


def _build_mask_column(column: RawColumn, context: BuildContext) -> BuiltColumn:
    return BuiltColumn(MaskFeature(classes=tuple(column.label_spec.declared_names.values())), column.values)


def _build_numbers_column(column: RawColumn, context: BuildContext) -> BuiltColumn:
    return BuiltColumn(RegressionFeature(names=column.value_names), column.values)


def _build_scalar_column(column: RawColumn, context: BuildContext) -> BuiltColumn:
    feature = ScalarFeature(column.name, dtype=_SCALAR_DTYPES[column.values.dtype.kind])
    absent_count = np.count_nonzero(~column.is_present)
    if not absent_count or column.label_spec.is_from_tfshard:
        return BuiltColumn(feature, column.values)
    filler = "an empty string" if feature.dtype == "string" else "NaN"
    note = f"{absent_count:,} records have no value in the column {column.name}, and get {filler}."
    return BuiltColumn(feature, column.values, (note,))


def _build_fold_column(column: RawColumn, context: BuildContext) -> BuiltColumn:
    return BuiltColumn(FoldFeature(classes=tuple(column.label_spec.declared_names.values())), column.values)


BUILDERS: dict[ColumnKind, Callable[[RawColumn, BuildContext], BuiltColumn]] = {
    ColumnKind.CLASS: _build_class_column,
    ColumnKind.CLASS_LIST: _build_class_list_column,
    ColumnKind.NUMBERS: _build_numbers_column,
    ColumnKind.SCALAR: _build_scalar_column,
    ColumnKind.OBJECTS: _build_objects_column,
    ColumnKind.MASK: _build_mask_column,
    ColumnKind.FOLD: _build_fold_column,
}
