"""Classification labels from the images' paths: from class directories, or from file names by `--label-pattern`."""

import re
import shlex
from collections.abc import Mapping, Sequence

import numpy as np

from beam_jobs.annotations import sidecars
from beam_jobs.annotations.context import AnnotationContext
from beam_jobs.annotations.directory_layout import DirectoryLayout, get_basename, get_parent
from beam_jobs.annotations.masks import discovery
from beam_jobs.annotations.source_splits import STRAY_IMAGE, resolve_source_splits
from beam_jobs.builders.targets import add_target, check_only_test_is_unlabelled
from beam_jobs.class_names import ClassList
from beam_jobs.diagnostics import Diagnostics
from beam_jobs.raw_column import ColumnKind, LabelCheck, Labels, LabelSpec, PlaceholderRule, RawColumn
from beam_jobs.sample_table import TEST, SampleTable
from beam_jobs.source_scan import Exclusion, SourceScan, apply_exclusions
from schemas.errors import RejectionCode, TfshardError, format_list

_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl")
_LABELLING_ADVICE = "put them in one directory for each class, or pass --labels TABLE or --label-pattern REGEX"
_EMPTY_LABEL = Exclusion("has no label in its row", RejectionCode.MISSING_TARGET)
_UNMATCHED_NAME = Exclusion("has a name that --label-pattern does not match", RejectionCode.MISSING_TARGET)


def is_requested(context: AnnotationContext) -> bool:
    return bool(context.settings.label_pattern)


def find_arguments(context: AnnotationContext) -> list[str]:
    """Returns nothing: a pattern is never guessed, and class directories are the default."""
    return []


def annotate(context: AnnotationContext) -> SourceScan:
    if context.settings.label_pattern:
        return _annotate_by_pattern(context, re.compile(context.settings.label_pattern))
    return _annotate_by_directory(context)


def add_label_target(
    scan: SourceScan,
    outcomes: Sequence[Labels | Exclusion],
    class_list: ClassList | None,
    *,
    is_free_text: bool,
    source_class_list: ClassList | None = None,
    if_absent: Exclusion = _EMPTY_LABEL,
) -> SourceScan:
    """Adds a target of one class for each sample. `class_list` is that of `--classes`.

    `is_free_text` says that people typed the labels, so that `Cat` and `cat` may be meant as one class.
    """
    scan, sample_labels = apply_exclusions(scan, outcomes)
    label_spec = LabelSpec(
        class_list=source_class_list,
        placeholder_rule=PlaceholderRule.BESIDE_ZERO,
        checks=LabelCheck.SPLITS | LabelCheck.SIMILAR_NAMES if is_free_text else LabelCheck.SPLITS,
        labelling_advice=_LABELLING_ADVICE,
    )
    return add_target(scan, RawColumn.from_labels(ColumnKind.CLASS, sample_labels, label_spec), if_absent, class_list)


def _annotate_by_pattern(context: AnnotationContext, pattern: re.Pattern[str]) -> SourceScan:
    """Labels each sample with the first group that `pattern` finds in its file name, or in a record's whole id."""
    assignment = resolve_source_splits(context)
    ids = assignment.scan.samples.ids.tolist()
    if context.has_directories:
        _check_no_unread_masks(ids, assignment.layout, context)
        names = [get_basename(sample_id) for sample_id in ids]
    else:
        names = [path.partition("/")[2] for path in context.get_match_paths(ids)]
    labels = [(match[1],) if match and match[1] else () for match in map(pattern.search, names)]
    if not any(labels):
        raise TfshardError(
            f"--label-pattern {pattern.pattern} matches no file name, such as {names[0]}", "unmatched_label_pattern"
        )
    scan = assignment.scan.with_diagnostics(Diagnostics(layout=("labels from file names",)))
    class_list = context.annotation_files.class_list
    return add_label_target(scan, labels, class_list, is_free_text=True, if_absent=_UNMATCHED_NAME)


def _annotate_by_directory(context: AnnotationContext) -> SourceScan:
    """Labels each sample with its class directory. Without class directories, all of train is one class."""
    assignment = resolve_source_splits(context)
    layout = assignment.layout
    class_list = context.annotation_files.class_list
    directory_classes = layout.find_directory_classes()
    if any(directory_classes.values()):
        description = "labels from class directories"
        note = _describe_empty_directories(assignment.scan, layout, directory_classes)
    else:
        description = "a flat directory"
        note = _describe_unread_tables(context)
        only_class = class_list.names[0] if class_list and len(class_list.names) == 1 else context.settings.name
        directory_classes = {path: only_class if layout.splits[path] == "train" else None for path in directory_classes}
    outcomes = get_directory_labels(assignment.scan.samples, layout, directory_classes, context)
    scan = assignment.scan.with_diagnostics(Diagnostics(layout=(description,), notes=(note,) if note else ()))
    return add_label_target(scan, outcomes, class_list, is_free_text=False)


def get_directory_labels(
    samples: SampleTable,
    layout: DirectoryLayout,
    directory_classes: Mapping[str, str | None],
    context: AnnotationContext,
) -> Sequence[Labels | Exclusion]:
    """Returns the label that each sample's directory gives it. Raises `TfshardError` if it gives none outside test."""
    if not context.has_directories:
        remedy = f"To label them, pass --labels TABLE or --label-pattern REGEX. {_describe_unread_tables(context)}"
        check_only_test_is_unlabelled(samples, np.ones(len(samples), bool), "labels", remedy.rstrip())
        return [()] * len(samples)

    ids = samples.ids.tolist()
    _check_no_unread_masks(ids, layout, context)
    directories = [get_parent(sample_id) for sample_id in ids]
    layout.check_stray_image_count(sorted(set(directories) - directory_classes.keys()))
    outcomes_by_directory: dict[str, Labels | Exclusion] = {
        directory: (class_name,) if class_name else () for directory, class_name in directory_classes.items()
    }
    outcomes = [outcomes_by_directory.get(directory, STRAY_IMAGE) for directory in directories]
    if () in outcomes:
        is_unlabelled = np.array([outcome == () for outcome in outcomes])
        remedies = [f"To label them, {_LABELLING_ADVICE}.", _describe_unread_tables(context)]
        invalid_indices = np.flatnonzero(is_unlabelled & (samples.rows["split"] != TEST))
        if len(invalid_indices) and (directory := directories[invalid_indices[0]]):
            remedies.append(f"To omit them, pass --exclude {shlex.quote(directory)}")
        check_only_test_is_unlabelled(samples, is_unlabelled, "labels", " ".join(filter(None, remedies)))
    return outcomes


def _check_no_unread_masks(ids: Sequence[str], layout: DirectoryLayout, context: AnnotationContext) -> None:
    class_list = context.annotation_files.class_list
    discovery.check_no_unread_masks(ids, layout.splits, context.source_name, class_list.names if class_list else ())


def _describe_empty_directories(
    scan: SourceScan, layout: DirectoryLayout, directory_classes: Mapping[str, str | None]
) -> str:
    """Returns a note about siblings of the class directories that hold no image, or "" if there are none."""
    class_parents = set(map(get_parent, directory_classes)) - directory_classes.keys()
    empty_directories = [
        path
        for path in scan.auxiliary_files.directories
        if get_parent(path) in class_parents and path not in layout.splits and not layout.subdirectories[path]
    ]
    if not empty_directories:
        return ""
    return f"These directories hold no image, so they give no class: {format_list(empty_directories)}"


def _describe_unread_tables(context: AnnotationContext) -> str:
    """Returns a hint that names the source's tables that no option selects, or "" if there are none."""
    selected_paths = {file.source_path for file in context.annotation_files.by_option_value.values()}
    table_paths = [path for path in sidecars.find_by_suffix(_TABLE_SUFFIXES, context) if path not in selected_paths]
    return f"The labels may be in {format_list(table_paths)}, which no option names." if table_paths else ""
