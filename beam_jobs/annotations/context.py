"""The input of every annotation parser: the scanned source, the options, and the files that the options name."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from beam_jobs.class_names import ClassList
from beam_jobs.diagnostics import Diagnostics
from beam_jobs.settings import Settings
from beam_jobs.source_scan import Exclusion, SourceScan
from schemas.errors import RejectionCode, TfshardError
from schemas.storage import files

_HEAD_BYTES = 1 << 16


class AnnotationFile(NamedTuple):
    """A file or directory of annotations."""

    display_path: str  # for messages
    read_path: str  # where workers read it
    source_path: str | None  # relative to the source, or None if it is outside the source

    @property
    def name(self) -> str:
        return self.source_path or os.path.basename(self.display_path)

    @property
    def option_value(self) -> str:
        """A path by which an option such as `--labels` can name it."""
        return self.source_path or self.display_path

    def read_head(self) -> bytes:
        """Returns the start of the file, which is enough to detect its format."""
        return files.read_bytes(self.read_path, 0, _HEAD_BYTES)


@dataclass(frozen=True)
class AnnotationFiles:
    """The files that the options name. The launcher locates them, since paths may be relative to its directory."""

    by_option_value: Mapping[str, AnnotationFile]
    class_list: ClassList | None  # that of `--classes`

    @classmethod
    def from_settings(cls, settings: Settings, root: str) -> AnnotationFiles:
        """`root` is the directory from which the source is read, which for an archive has its extracted files."""
        by_option_value = {path: _require_file(path, settings, root) for path in settings.annotation_paths}
        for split_value in settings.split:  # each names a file list, or else a directory of images
            file_list = _locate_file(split_value.value, settings, root)
            entry = file_list and files.stat_path(file_list.read_path)
            if file_list and entry and entry.kind == "file":
                by_option_value[split_value.value] = file_list
        if not settings.classes:
            return cls(by_option_value, None)
        classes_file = _require_file(settings.classes, settings, root)
        by_option_value[settings.classes] = classes_file  # the mask parser also reads pixel values or colours from it
        return cls(by_option_value, ClassList.from_file(classes_file.read_path, settings.text_encoding))

    def relocate_paths(self, share_path: Callable[[str], str], root: str) -> AnnotationFiles:
        """Returns the files at paths that a cluster's workers can read.

        `share` copies a file to shared storage and returns its new path. `root` is the source's new root.
        """

        def relocate_file(file: AnnotationFile) -> AnnotationFile:
            if file.source_path is None:
                return file._replace(read_path=share_path(file.read_path))
            return file._replace(read_path=files.join_path(root, file.source_path))

        relocated_files = {value: relocate_file(file) for value, file in self.by_option_value.items()}
        return replace(self, by_option_value=relocated_files)


def _locate_file(option_value: str, settings: Settings, root: str) -> AnnotationFile | None:
    """Resolves a path against the working directory, and then against the source, which may be an archive."""
    absolute_path = files.get_absolute_path(option_value)
    if absolute_path == settings.source_path:
        return AnnotationFile(absolute_path, root, "")
    path_in_source = files.join_path(root, absolute_path.removeprefix(os.getcwd() + os.sep))
    for read_path in (absolute_path, path_in_source):
        if files.stat_path(read_path):
            display_path = read_path if read_path == absolute_path else os.path.relpath(absolute_path)
            source_path = read_path[len(root) + 1 :].replace(os.sep, "/") if files.is_within(read_path, root) else None
            return AnnotationFile(display_path, read_path, source_path)
    return None


def _require_file(option_value: str, settings: Settings, root: str) -> AnnotationFile:
    if annotation_file := _locate_file(option_value, settings, root):
        return annotation_file
    raise TfshardError(
        f"{option_value} does not exist. Give its path relative to the working directory or to the source.",
        "annotation_file_not_found",
    )


@dataclass(frozen=True, eq=False)
class AnnotationContext:
    """What an annotation format is given to detect and parse its files."""

    scan: SourceScan
    root: str  # where workers read the source
    annotation_files: AnnotationFiles
    settings: Settings
    # Only for records, which are in no directories and have their splits already: by sample id, the path under which
    # annotations may refer to each. It is the id that the record holds, after its split, as in `train/img_7`.
    record_paths: Mapping[str, str] | None = None

    @property
    def has_directories(self) -> bool:
        """Whether sample ids are paths. A record's id is arbitrary text, in which `/` separates no directories."""
        return self.record_paths is None

    @property
    def source_name(self) -> str:
        """The source's name for messages."""
        return self.settings.source_path or self.settings.source

    def get_match_paths(self, sample_ids: Iterable[str]) -> list[str]:
        """Returns the path that table cells and annotation file names are matched against, for each sample."""
        return list(sample_ids if self.record_paths is None else map(self.record_paths.__getitem__, sample_ids))

    def get_source_file(self, path: str) -> AnnotationFile:
        """Returns the file at `path`, which is relative to the source."""
        return AnnotationFile(files.join_path(self.source_name, path), files.join_path(self.root, path), path)

    def create_unannotated_exclusion(self, annotations_description: str, entry: str = "row") -> Exclusion:
        """Returns the exclusion of an image with no `entry` in `where`. `--only-listed` ignores such an image."""
        reason = f"no {entry} in {annotations_description}"
        if self.settings.only_listed:
            return Exclusion(reason, code=None)
        return Exclusion(f"has {reason}", RejectionCode.NOT_ANNOTATED)

    def without_images(self, ids: Collection[str], ignore_reason: str = "") -> AnnotationContext:
        """Removes image files that are not samples, such as masks. They are reported only if `ignore_reason` is set."""
        is_kept = np.array([sample_id not in ids for sample_id in self.scan.samples.ids.tolist()], bool)
        diagnostics = Diagnostics.from_ignored_paths({ignore_reason: sorted(ids)} if ignore_reason else {})
        return replace(self, scan=self.scan.select_samples(is_kept).with_diagnostics(diagnostics))


def mark_consumed(scan: SourceScan, paths: Iterable[str | None]) -> SourceScan:
    """Records that the source's files at `paths` were read as annotations, so that they are not reported as ignored."""
    consumed_paths = set(paths)
    remaining_paths = [path for path in scan.auxiliary_files.files if path not in consumed_paths]
    return replace(scan, auxiliary_files=replace(scan.auxiliary_files, files=remaining_paths))
