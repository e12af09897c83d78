"""The rules for targets that every source shares: which samples may lack one, what -1 means, and one-hot rows."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from beam_jobs.class_names import ClassList, is_integer
from beam_jobs.raw_column import ColumnKind, Labels, PlaceholderRule, RawColumn
from beam_jobs.sample_table import TEST, SampleTable
from beam_jobs.source_scan import Exclusion, SourceScan
from schemas.errors import RejectionCode, TfshardError, format_list
from schemas.naming import SPLITS

PLACEHOLDER = "-1"
_HAS_PLACEHOLDER = Exclusion("has the label -1, which means no label", RejectionCode.PLACEHOLDER_LABEL)
_HAS_NO_TARGET = Exclusion("has no target", RejectionCode.MISSING_TARGET)


def add_target(
    scan: SourceScan,
    column: RawColumn,
    if_absent: Exclusion = _HAS_NO_TARGET,
    class_list: ClassList | None = None,
    unlabelled_split_remedy: str | None = None,
) -> SourceScan:
    """Returns `scan` with `column` as its target, and without the samples whose value is unusable.

    A sample without a value is excluded as `if_absent` says, unless it is in a test split in which no sample has one.
    A sample with several labels in a CLASS column is rejected. `class_list` is that of `--classes`, which can make a
    class of the label -1. With `unlabelled_split_remedy`, another split in which no sample has a value is an error.
    """
    splits = scan.samples.rows["split"]
    exclusions: dict[int, Exclusion] = {}
    has_placeholder = np.zeros(len(splits), bool)
    if column.categories:
        has_placeholder = _find_placeholders(scan.samples, column, class_list or column.label_spec.class_list)
        column = _remove_placeholders(column, has_placeholder)
    if column.kind is ColumnKind.CLASS:
        exclusions |= _reject_multiple_labels(column)
    if unlabelled_split_remedy:
        is_in_unlabelled_split = ~np.isin(splits, splits[column.is_present])
        what = f"target in {column.origin}"
        check_only_test_is_unlabelled(scan.samples, is_in_unlabelled_split, what, unlabelled_split_remedy)
    is_usable = column.is_present.copy()
    is_usable[list(exclusions)] = False
    lacks_target = ~column.is_present & ~find_unlabelled_test_samples(splits, is_usable)
    for index in np.flatnonzero(lacks_target).tolist():
        exclusions[index] = _HAS_PLACEHOLDER if has_placeholder[index] else if_absent
    return replace(scan, target=column).exclude_samples(dict(sorted(exclusions.items())))


def find_unlabelled_test_samples(splits: np.ndarray, has_target: np.ndarray) -> np.ndarray:
    """Returns a mask of the samples that may lack a target: those of the test split, if none of them has one."""
    is_test = splits == TEST
    return is_test & ~has_target[is_test].any()


def check_only_test_is_unlabelled(samples: SampleTable, is_unlabelled: np.ndarray, what: str, remedy: str) -> None:
    """Raises `TfshardError` if a sample of `is_unlabelled` is outside the test split.

    It is for samples whose whole directory, array or split has no `what`, such as "labels". That is a mistake in the
    options, and not a fault of single images.
    """
    invalid_indices = np.flatnonzero(is_unlabelled & (samples.rows["split"] != TEST))
    if len(invalid_indices):
        index = invalid_indices[0]
        split = SPLITS[samples.rows["split"][index]]
        raise TfshardError(
            f"The {split} images, such as {samples.ids[index]}, have no {what}, and only a test split may lack a "
            f"target. {remedy}",
            "unlabelled_split",
        )


def is_indicator_matrix(matrix: np.ndarray, allows_signs: bool = False) -> bool:
    """Returns whether `matrix` has one-hot or multi-hot rows: only 0 and 1, or with `allows_signs` only -1 and 1."""
    return bool(np.isin(matrix, (0, 1)).all() or (allows_signs and np.isin(matrix, (-1, 1)).all()))


def decode_indicators(matrix: np.ndarray, column_labels: Sequence[str]) -> tuple[list[Labels], np.ndarray]:
    """Decodes one-hot or multi-hot rows, in which 1 or True marks the label that `column_labels` gives the column.

    Returns the distinct lists of labels, and the index of each row's list, as `RawColumn.from_categories` takes them.
    """
    packed_rows, category_indices = np.unique(np.packbits(matrix == 1, axis=1), axis=0, return_inverse=True)
    distinct_rows = np.unpackbits(packed_rows, axis=1, count=len(column_labels)).astype(bool)
    labels = np.array(column_labels, object)
    return [tuple(labels[row]) for row in distinct_rows], category_indices.ravel()


def _find_placeholders(samples: SampleTable, column: RawColumn, class_list: ClassList | None) -> np.ndarray:
    """Returns a mask of the samples that have the label -1 where it means "no label"."""
    has_minus_one = np.array([PLACEHOLDER in labels for labels in column.categories], bool)[column.values]
    if not has_minus_one.any():
        return has_minus_one
    is_test = samples.rows["split"] == TEST
    test_labels = _collect_labels(column, is_test)
    other_labels = _collect_labels(column, ~is_test)
    is_in_placeholder_test = has_minus_one & is_test & (test_labels == {PLACEHOLDER})

    match column.label_spec.placeholder_rule:
        case PlaceholderRule.NEVER:
            is_placeholder = False
        case PlaceholderRule.ALWAYS:
            is_placeholder = True
        case PlaceholderRule.BESIDE_ZERO:
            integers = {int(label) for label in test_labels | other_labels if is_integer(label)}
            if class_list:
                is_placeholder = min(integers) == -1 and PLACEHOLDER not in class_list.names
            else:
                is_placeholder = min(integers) == -1 and (0 in integers or len(integers) == 1)
        case PlaceholderRule.UNLESS_SIGNS:
            return is_in_placeholder_test if other_labels == {"-1", "1"} else has_minus_one
        case PlaceholderRule.ONLY_FOR_TEST:
            invalid_ids = samples.ids[has_minus_one & ~is_in_placeholder_test]
            if len(invalid_ids):
                raise create_invalid_label_error(invalid_ids[0], PLACEHOLDER, column.origin)
            is_placeholder = True
    return has_minus_one & is_placeholder


def create_invalid_label_error(sample_id: str, label: object, array_name: str) -> TfshardError:
    """Returns the error for a number in a label array that is no class index."""
    return TfshardError(
        f"{sample_id} has the label {label}. Labels must be names, or integers from 0; save other values as strings "
        f"to make a class of each. For regression, pass --target {shlex.quote(array_name)}",
        "invalid_label",
    )


def _collect_labels(column: RawColumn, selection: np.ndarray) -> set[str]:
    """Returns the labels of the selected samples, without those that are rejected for having several."""
    used_categories = (column.categories[index] for index in np.unique(column.values[selection]).tolist())
    if column.kind is ColumnKind.CLASS:
        return {labels[0] for labels in used_categories if len(labels) == 1}
    return {label for labels in used_categories for label in labels}


def _remove_placeholders(column: RawColumn, has_placeholder: np.ndarray) -> RawColumn:
    """Gives each sample of `has_placeholder` a copy of its category without the label -1."""
    if not has_placeholder.any():
        return column
    is_list = column.kind is ColumnKind.CLASS_LIST
    cleaned_categories = [
        tuple(label for label in labels if label != PLACEHOLDER) if is_list or len(labels) == 1 else labels
        for labels in column.categories
    ]
    return RawColumn.from_categories(
        column.kind,
        [*column.categories, *cleaned_categories],
        np.where(has_placeholder, column.values + len(column.categories), column.values),
        column.label_spec,
        name=column.name,
        origin=column.origin,
    )


def _reject_multiple_labels(column: RawColumn) -> dict[int, Exclusion]:
    exclusions_by_category = {
        index: Exclusion(f"has several labels: {format_list(sorted(labels))}", RejectionCode.MULTIPLE_LABELS)
        for index, labels in enumerate(column.categories)
        if len(labels) > 1
    }
    sample_indices = np.flatnonzero(np.isin(column.values, list(exclusions_by_category))).tolist()
    return {index: exclusions_by_category[column.values[index]] for index in sample_indices}
