"""Selects the annotation format of a source, from the options or else from its files, and runs its parser."""

from typing import Protocol

from beam_jobs.annotations import path_labels
from beam_jobs.annotations.boxes import format as boxes
from beam_jobs.annotations.context import AnnotationContext
from beam_jobs.annotations.masks import format as masks
from beam_jobs.annotations.tables import format as tables
from beam_jobs.settings import Settings
from beam_jobs.source_scan import SourceScan
from schemas.errors import AmbiguousInputError, Interpretation, UsageError


class AnnotationFormat(Protocol):
    """The functions that each format's module defines."""

    def is_requested(self, context: AnnotationContext) -> bool:
        """Returns whether an option selects this format."""

    def find_arguments(self, context: AnnotationContext) -> list[str]:
        """Returns the unquoted command-line arguments that would select the source's files of this format, if any."""

    def annotate(self, context: AnnotationContext) -> SourceScan:
        """Returns the scan with its splits and its target, in the annotations' order if they have one."""


FORMATS: list[AnnotationFormat] = [tables, path_labels, boxes, masks]


def parse_annotations(context: AnnotationContext) -> SourceScan:
    """Returns the scan with its splits and its target. Without annotations, the directories are the classes."""
    annotation_format = _find_requested_format(context) or _detect_format(context)
    _check_table_options(context.settings, annotation_format)
    return (annotation_format or path_labels).annotate(context)


def _find_requested_format(context: AnnotationContext) -> AnnotationFormat | None:
    requested_formats = [candidate for candidate in FORMATS if candidate.is_requested(context)]
    if len(requested_formats) > 1:
        raise UsageError(
            "The options give annotations of several kinds, but a record has one target. Pass one kind.",
            "conflicting_annotation_options",
        )
    return requested_formats[0] if requested_formats else None


def _detect_format(context: AnnotationContext) -> AnnotationFormat | None:
    matches = [(candidate, arguments) for candidate in FORMATS if (arguments := candidate.find_arguments(context))]
    if len(matches) > 1:
        raise AmbiguousInputError(
            f"{context.source_name} holds annotations of several kinds.",
            [Interpretation("", arguments) for _, arguments in matches],
            "ambiguous_annotation_format",
        )
    return matches[0][0] if matches else None


def _check_table_options(settings: Settings, annotation_format: AnnotationFormat | None) -> None:
    """Raises `UsageError` if an option refers to a table's columns, and no table will be read."""
    reads_any_file = bool(settings.split or annotation_format)  # a file list of `--split` has columns too
    has_unused_column_option = (settings.file_column or settings.split_column) and not reads_any_file
    may_read_box_table = annotation_format is boxes and not (settings.multi_label or settings.target)
    reads_table = annotation_format is tables or may_read_box_table
    if has_unused_column_option or (settings.needs_table and not reads_table):
        raise UsageError(
            "The column options, --multi-label and --target need a table. Pass --labels TABLE", "option_needs_table"
        )
