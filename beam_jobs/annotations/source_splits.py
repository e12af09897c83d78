"""Assigns the splits that directories and `--split` decide. This is the first step of every annotation format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from beam_jobs.annotations.context import AnnotationContext, AnnotationFile, mark_consumed
from beam_jobs.annotations.directory_layout import (
    DirectoryLayout,
    create_unknown_split_path_error,
    get_basename,
    get_parent,
)
from beam_jobs.annotations.tables.matching import FileMatcher
from beam_jobs.annotations.tables.reading import read_table
from beam_jobs.diagnostics import Diagnostics
from beam_jobs.sample_table import TRAIN
from beam_jobs.source_scan import Exclusion, SourceScan, apply_exclusions
from schemas.errors import RejectionCode, TfshardError
from schemas.naming import SPLITS

STRAY_IMAGE = Exclusion("image outside the class folders", code=None)  # the text is a key of the report's `ignored`
_IN_SEVERAL_LISTS = Exclusion("is in the file lists of several splits", RejectionCode.CONFLICTING_SPLITS)


@dataclass(frozen=True, eq=False)
class SplitAssignment:
    scan: SourceScan  # whose samples have their splits
    layout: DirectoryLayout  # which is empty for records
    explicit_ids: frozenset[str] = frozenset()  # of the samples that a file list puts into a split


class DeclaredSplit(NamedTuple):
    """A split that the annotations define, as YOLO's `data.yaml` does. It applies unless `--split` is passed."""

    split: str
    location: AnnotationFile | str  # a file list, or a directory of the source


class _FileList(NamedTuple):
    """A file that lists the images of one split."""

    split: str
    file: AnnotationFile


def detect_layout(context: AnnotationContext, declared_splits: Sequence[DeclaredSplit] = ()) -> DirectoryLayout:
    """Returns the layout of the source's directories. Records are in no directories, so theirs is empty."""
    explicit_splits = {
        split_value.value: split_value.split
        for split_value in context.settings.split
        if split_value.value not in context.annotation_files.by_option_value
    }
    if not context.has_directories:
        if explicit_splits:
            raise create_unknown_split_path_error(context.source_name, next(iter(explicit_splits)))
        return DirectoryLayout((), context.source_name, {}, ())
    explicit_splits |= {location or "./": split for split, location in declared_splits if isinstance(location, str)}
    class_list = context.annotation_files.class_list
    class_names = class_list.names if class_list else ()
    return DirectoryLayout(context.scan.samples.ids.tolist(), context.source_name, explicit_splits, class_names)


def has_class_directories(context: AnnotationContext) -> bool:
    """Returns whether the images are directly in directories that would give them more than one class."""
    try:
        layout = detect_layout(context)
        directory_classes = layout.find_directory_classes()
    except TfshardError:
        return False
    class_names = {
        name for path, name in directory_classes.items() if layout.image_counts[path] and name == get_basename(path)
    }
    return len(class_names) > 1


def resolve_source_splits(
    context: AnnotationContext, annotation_splits: Sequence[DeclaredSplit] = ()
) -> SplitAssignment:
    """Assigns splits by directory, and then by file list. `implied` are the splits that the annotations declare."""
    declared_splits = () if context.settings.split else annotation_splits
    layout = detect_layout(context, declared_splits)
    scan = _assign_directory_splits(context.scan, layout) if context.has_directories else context.scan

    option_files = context.annotation_files.by_option_value
    file_lists = [
        _FileList(split_value.split, option_files[split_value.value])
        for split_value in context.settings.split
        if split_value.value in option_files
    ]
    file_lists += [_FileList(split, file) for split, file in declared_splits if isinstance(file, AnnotationFile)]
    consumed_files = [*option_files.values(), *(file_list.file for file_list in file_lists)]
    assignment = SplitAssignment(mark_consumed(scan, [file.source_path for file in consumed_files]), layout)
    if not file_lists:
        return assignment
    return _apply_file_lists(assignment, file_lists, context, are_declared=bool(declared_splits))


def _assign_directory_splits(scan: SourceScan, layout: DirectoryLayout) -> SourceScan:
    split_indices = {directory: SPLITS.index(split) for directory, split in layout.splits.items()}
    outcomes = [split_indices.get(get_parent(sample_id), STRAY_IMAGE) for sample_id in scan.samples.ids.tolist()]
    scan, splits = apply_exclusions(scan, outcomes)
    scan = scan.with_splits(np.array(splits))
    if layout.split_directories:
        return scan.with_diagnostics(Diagnostics(layout=(layout.describe_splits(),)))
    return scan


def _apply_file_lists(
    assignment: SplitAssignment, file_lists: Sequence[_FileList], context: AnnotationContext, are_declared: bool
) -> SplitAssignment:
    """Moves each listed sample into its list's split. `are_declared` says that the lists are not from `--split`."""
    scan = assignment.scan
    matcher = FileMatcher(scan, context, assignment.layout)
    if are_declared:  # a dataset may come with an empty list, or with one for images that are distributed separately
        file_lists = [file_list for file_list in file_lists if matcher.lists_any_file(file_list.file)]

    listed_splits: dict[int, int | Exclusion] = {}  # by sample index
    for split, file in file_lists:
        split_index = SPLITS.index(split)
        table = read_table(file, matcher.file_index, context.settings)
        matches = matcher.match_rows(table, file, [split] * table.row_count)
        for sample_index in matches.sample_indices:
            if sample_index is not None and listed_splits.setdefault(sample_index, split_index) != split_index:
                listed_splits[sample_index] = _IN_SEVERAL_LISTS
        scan = scan.with_diagnostics(Diagnostics(layout=(f"{split} from {file.name}",), notes=matches.notes))

    # With a list for train, an unlisted train image is in no split. Without one, it stays in train.
    unlisted_outcome: int | Exclusion = TRAIN
    if any(file_list.split == "train" for file_list in file_lists):
        unlisted_outcome = context.create_unannotated_exclusion(
            "the lists of splits" if are_declared else "the lists of --split"
        )
    outcomes = [
        listed_splits.get(sample_index, unlisted_outcome if split_index == TRAIN else split_index)
        for sample_index, split_index in enumerate(scan.samples.rows["split"].tolist())
    ]
    ids = scan.samples.ids.tolist()
    excluded_ids = [ids[index] for index, outcome in enumerate(outcomes) if isinstance(outcome, Exclusion)]
    scan, splits = apply_exclusions(scan, outcomes)
    excluded_paths = [*scan.auxiliary_files.excluded, *context.get_match_paths(excluded_ids)]
    auxiliary_files = replace(scan.auxiliary_files, excluded=excluded_paths)
    scan = replace(scan.with_splits(np.array(splits)), auxiliary_files=auxiliary_files)
    return SplitAssignment(scan, assignment.layout, frozenset(ids[index] for index in listed_splits))
