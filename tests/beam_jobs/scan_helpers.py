"""Scans a source without Beam and without decoding images, and parses the options that errors suggest."""

import re
import shlex
import tempfile
from dataclasses import dataclass

import pytest

from beam_jobs import TfshardError
from beam_jobs.annotations.context import AnnotationFiles
from beam_jobs.cli.arguments import parse_arguments
from beam_jobs.settings import Settings
from beam_jobs.sources.detection import detect_source
from beam_jobs.tasks.scan import scan_source
from schemas.naming import SPLITS
from tests.helpers import write_tree

_OPTION_VALUE = r"(?:'[^']*'|[^\s']*[^\s'.,;:])"
_OPTION_SEQUENCE = re.compile(rf"(?:(?:--only-listed|--multi-label|--[a-z-]+ {_OPTION_VALUE}) ?)+")
_PLACEHOLDER = re.compile(r"\b[A-Z]{4,}\b")  # such as FILE


@dataclass
class ScannedLabels:
    """The result of scanning a classification source."""

    classes: list[str]
    labels: dict[str, tuple[str, str | None]]  # each id's split and class name, in the source's order
    class_indices: dict[str, int]  # each id's class index
    rejection_reasons: dict[str, str]  # each rejected id's reason
    rejection_codes: dict[str, str]
    ignored_counts: dict[str, int]  # the number of files, by reason
    notes: str
    layout: str  # the report's description of the layout

    @classmethod
    def from_samples(cls, annotated):
        samples = annotated.samples
        diagnostics = annotated.diagnostics
        target = annotated.schema.target
        class_indices = target.get_strata(samples.values[target.name]).tolist()
        class_names = [*target.classes, None]  # the index -1 means no label
        rows = zip(samples.ids, samples.rows["split"], class_indices, strict=True)
        return cls(
            classes=list(target.classes),
            labels={sample_id: (SPLITS[split], class_names[index]) for sample_id, split, index in rows},
            class_indices=dict(zip(samples.ids, class_indices, strict=True)),
            rejection_reasons={sample_id: reason for sample_id, reason, _ in diagnostics.rejected},
            rejection_codes={sample_id: code for sample_id, _, code in diagnostics.rejected},
            ignored_counts={reason: files.count for reason, files in diagnostics.ignored.items()},
            notes="\n".join(diagnostics.notes),
            layout="; ".join(diagnostics.layout),
        )

    def format_labels(self):
        """Returns a text such as `train cat` for each id."""
        return {sample_id: f"{split} {class_name}" for sample_id, (split, class_name) in self.labels.items()}


def write_empty_files(root, *paths):
    """Writes an empty file at each path, since a scan needs only names. A dict gives paths with their content."""
    return write_tree(root, *(path if isinstance(path, dict) else {path: ""} for path in paths))


def scan_samples(source, **options):
    settings = Settings(source, **options)
    with tempfile.TemporaryDirectory() as scratch_directory:
        detected_source = detect_source(settings, scratch_directory, quiet=True)
        return scan_source(detected_source, AnnotationFiles.from_settings(settings, detected_source.root), settings)


def scan_labels(source, **options):
    return ScannedLabels.from_samples(scan_samples(source, **options))


def get_scan_error(source, **options):
    with pytest.raises(TfshardError) as caught:
        scan_samples(source, **options)
    return caught.value


def parse_suggested_options(message):
    """Returns keyword arguments for each sequence of options in `message` that has no placeholder."""
    return _parse_argument_lists(shlex.split(match[0]) for match in _OPTION_SEQUENCE.finditer(message))


def get_suggested_options(error):
    """Returns keyword arguments for each interpretation of `error`, or else for the options in its message."""
    if interpretations := getattr(error, "interpretations", None):
        return _parse_argument_lists(interpretation.arguments for interpretation in interpretations)
    return parse_suggested_options(str(error))


def _parse_argument_lists(argument_lists):
    all_options = [
        parse_arguments(["convert", "source", *arguments]).options
        for arguments in argument_lists
        if "--max-rejected" not in arguments and not any(map(_PLACEHOLDER.search, arguments))
    ]
    return [{key: value for key, value in options.items() if value and key != "source"} for options in all_options]
