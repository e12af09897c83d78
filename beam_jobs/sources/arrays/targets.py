"""Parses label arrays into raw columns: class indices, names, one-hot or multi-hot rows, or regression targets."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from beam_jobs.builders.targets import (
    add_target,
    check_only_test_is_unlabelled,
    create_invalid_label_error,
    decode_indicators,
    is_indicator_matrix,
)
from beam_jobs.raw_column import ColumnKind, LabelPolicy, Labels, LabelSpec, PlaceholderRule, RawColumn
from beam_jobs.settings import Settings
from beam_jobs.source_scan import Exclusion, SourceScan
from beam_jobs.sources.arrays.model import ArrayDataset, ArrayPart
from schemas import naming
from schemas.errors import RejectionCode, TfshardError
from schemas.features.classification import COARSE_LABEL

_MAX_LABEL = 2**53  # integers are exact as floats up to here
_NO_LABEL = Exclusion("has no label", RejectionCode.MISSING_TARGET)
_NOT_FINITE = Exclusion("has a target that is NaN or infinite", RejectionCode.MISSING_TARGET)

type EncodedLabels = tuple[list[Labels], np.ndarray]  # distinct lists of labels, and the index of each row's list


def add_array_target(scan: SourceScan, arrays: ArrayDataset, settings: Settings) -> SourceScan:
    """Adds the target that the label arrays give. `scan` has every row of every part, in order."""
    parts = arrays.parts
    # Where no array has labels, train is one class.
    needs_train_labels = any(part.labels for part in parts) or bool(settings.target) or settings.multi_label
    lacks_labels = [not part.labels and (needs_train_labels or part.split != "train") for part in parts]
    check_only_test_is_unlabelled(
        scan.samples, np.repeat(lacks_labels, _count_rows(parts)), "labels", "Name their array with --keys."
    )
    if settings.target:
        return add_target(scan, _parse_regression_targets(parts, settings.target[0]), _NOT_FINITE)
    if settings.multi_label:
        return add_target(scan, _parse_multi_hot_rows(arrays))
    if all(part.coarse_labels for part in parts):
        scan = scan.with_column(_parse_coarse_labels(arrays))
    return add_target(scan, _parse_single_labels(arrays, settings), _NO_LABEL)


def _count_rows(parts: Sequence[ArrayPart]) -> list[int]:
    return [part.images.shape[0] for part in parts]


def _read_label_matrix(parts: Sequence[ArrayPart], fill_value: float) -> np.ndarray:
    """Concatenates the label arrays as float32, with rows of `fill_value` for a part that has none."""
    matrices = [part.labels.map_array().reshape(part.images.shape[0], -1) if part.labels else None for part in parts]
    present_matrices = [matrix for matrix in matrices if matrix is not None]
    widths = {matrix.shape[1] for matrix in present_matrices}
    if len(widths) != 1 or any(matrix.dtype.kind in "US" for matrix in present_matrices):
        raise TfshardError(
            f"The label arrays of {parts[0].name} must hold numbers, and the same count of them in each row. "
            "Save them in that form.",
            "invalid_label_array",
        )
    (width,) = widths
    filled_matrices = [
        np.full((row_count, width), fill_value) if matrix is None else matrix
        for matrix, row_count in zip(matrices, _count_rows(parts), strict=True)
    ]
    with np.errstate(over="ignore"):
        return np.concatenate(filled_matrices, dtype=np.float32)


def _parse_regression_targets(parts: Sequence[ArrayPart], array_name: str) -> RawColumn:
    matrix = _read_label_matrix(parts, np.nan)
    width = matrix.shape[1]
    value_names = [f"{array_name}[{index}]" for index in range(width)] if width > 1 else [array_name]
    return RawColumn.from_numbers(matrix, map(naming.escape_control_characters, value_names))


def _parse_multi_hot_rows(arrays: ArrayDataset) -> RawColumn:
    source_name = arrays.parts[0].name
    matrix = _read_label_matrix(arrays.parts, 0)
    width = matrix.shape[1]
    if not is_indicator_matrix(matrix, allows_signs=True):
        raise TfshardError(
            f"--multi-label needs a column of 0 and 1, or of -1 and 1, for each class in {source_name}.",
            "invalid_label_array",
        )
    if 0 < len(arrays.class_names) < width:
        raise TfshardError(f"{source_name} has {width} columns of labels. Name a class for each.", "unnamed_label")
    label_spec = LabelSpec(
        policy=LabelPolicy.CLASS_INDICES, declared_names=dict(enumerate(arrays.class_names)), indicator_count=width
    )
    return RawColumn.from_categories(ColumnKind.CLASS_LIST, *_decode_hot_rows(matrix), label_spec)


def _decode_hot_rows(matrix: np.ndarray) -> EncodedLabels:
    return decode_indicators(matrix, [str(index) for index in range(matrix.shape[1])])


def _parse_single_labels(arrays: ArrayDataset, settings: Settings) -> RawColumn:
    categories: list[Labels] = []
    index_arrays = []
    for part in arrays.parts:
        part_categories, category_indices = _parse_part_labels(part, arrays.class_names, settings.name)
        index_arrays.append(category_indices + len(categories))
        categories += part_categories
    category_indices = np.concatenate(index_arrays)

    multi_label_count = np.count_nonzero(np.array([len(labels) > 1 for labels in categories])[category_indices])
    if multi_label_count > settings.max_rejected * len(category_indices):
        raise TfshardError(
            f"{multi_label_count:,} images in {arrays.parts[0].name} have several labels. "
            "For multi-label classification, pass --multi-label",
            "multiple_labels",
        )

    label_spec = LabelSpec(labelling_advice="name their labels with --keys")
    if numeric_arrays := [part.labels for part in arrays.parts if part.labels and not part.labels.is_text]:
        label_spec = replace(
            label_spec,
            policy=LabelPolicy.CLASS_INDICES,
            declared_names=dict(enumerate(arrays.class_names)),
            indicator_count=max(array.shape[1] if len(array.shape) > 1 else 0 for array in numeric_arrays),
            placeholder_rule=PlaceholderRule.ONLY_FOR_TEST,
        )
    origin = arrays.parts[0].labels_key
    return RawColumn.from_categories(ColumnKind.CLASS, categories, category_indices, label_spec, origin=origin)


def _parse_part_labels(part: ArrayPart, class_names: Sequence[str], default_class: str) -> EncodedLabels:
    """Returns the labels of one part. A train part without a label array has `default_class`."""
    row_count = part.images.shape[0]
    if part.labels is None:
        return [() if part.split == "test" else (default_class,)], np.zeros(row_count, np.intp)
    matrix = part.labels.read_all_rows().reshape(row_count, -1)
    if part.labels.is_text:
        distinct_values, category_indices = np.unique(matrix[:, 0], return_inverse=True)
        names = [_decode_name(value) for value in distinct_values.tolist()]
        return [(name,) if name else () for name in names], category_indices
    if matrix.shape[1] == 1:
        encoded_labels = _parse_class_indices(matrix[:, 0], part)
    elif is_indicator_matrix(matrix):
        encoded_labels = _decode_hot_rows(matrix)
    else:
        raise TfshardError(
            f"The labels in {part.name} have {matrix.shape[1]} columns but are not one-hot. "
            f"For regression, pass --target {shlex.quote(part.labels_key)}",
            "invalid_label_array",
        )
    if class_names:
        _check_labels_are_named(part, encoded_labels, len(class_names))
    return encoded_labels


def _decode_name(value: bytes | str) -> str:
    return (value.decode(errors="surrogateescape") if isinstance(value, bytes) else value).strip()


def _parse_class_indices(values: np.ndarray, part: ArrayPart) -> EncodedLabels:
    """NaN is no label. -1 is passed on, since the column's `PlaceholderRule` decides what it means."""
    numbers = values.astype(np.float64)
    is_valid = np.isnan(numbers) | ((numbers == np.floor(numbers)) & (numbers >= -1) & (numbers < _MAX_LABEL))
    if not is_valid.all():
        row = np.argmin(is_valid)
        raise create_invalid_label_error(f"{part.name}#{row}", values[row], part.labels_key)
    distinct_numbers, category_indices = np.unique(numbers, return_inverse=True)
    return [() if np.isnan(number) else (str(int(number)),) for number in distinct_numbers], category_indices


def _check_labels_are_named(part: ArrayPart, encoded_labels: EncodedLabels, class_count: int) -> None:
    categories, category_indices = encoded_labels
    row_labels = np.array([int(labels[0]) if len(labels) == 1 else -1 for labels in categories])[category_indices]
    if len(unnamed_rows := np.flatnonzero(row_labels >= class_count)):
        row = unnamed_rows[0]
        raise TfshardError(
            f"{part.name}#{row} has the label {row_labels[row]}, but only {class_count} classes are named "
            f"(0 to {class_count - 1}). Add the missing names, or check that the file is complete and in this layout.",
            "unnamed_label",
        )


def _parse_coarse_labels(arrays: ArrayDataset) -> RawColumn:
    """Returns CIFAR-100's superclasses, as a column beside the target."""
    index_arrays = [part.coarse_labels.read_all_rows().astype(np.intp) for part in arrays.parts if part.coarse_labels]
    class_indices = np.concatenate(index_arrays)
    categories: list[Labels] = [(str(index),) for index in range(class_indices.max() + 1)]
    if arrays.coarse_class_names:
        for part, part_indices in zip(arrays.parts, index_arrays, strict=True):
            _check_labels_are_named(part, (categories, part_indices), len(arrays.coarse_class_names))
    label_spec = LabelSpec(policy=LabelPolicy.CLASS_INDICES, declared_names=dict(enumerate(arrays.coarse_class_names)))
    return RawColumn.from_categories(ColumnKind.CLASS, categories, class_indices, label_spec, name=COARSE_LABEL)
