"""Parses YOLO datasets.

Each image with objects has a sidecar label file. A row of it is a class index and the box's center, width and height,
as fractions of the image's sides. An optional config file, usually `data.yaml`, has the class names and the splits.
"""

import copy
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from beam_jobs import class_names, name_patterns
from beam_jobs.annotations import sidecars
from beam_jobs.annotations.boxes.target import SidecarBoxCollector
from beam_jobs.annotations.context import AnnotationContext, AnnotationFile, mark_consumed
from beam_jobs.annotations.directory_layout import get_basename, get_parent
from beam_jobs.annotations.source_splits import DeclaredSplit, SplitAssignment, resolve_source_splits
from beam_jobs.annotations.tables.matching import split_path
from beam_jobs.diagnostics import Diagnostics
from beam_jobs.raw_column import BoxAnnotations, NamedBox
from beam_jobs.source_scan import Exclusion, SourceScan
from schemas.errors import AmbiguousInputError, Interpretation, RejectionCode, TfshardError, format_list
from schemas.features.boxes import Corners
from schemas.storage import files

CONFIG_SUFFIXES = (".yaml", ".yml")

_LABEL_SUFFIXES = (".txt",)
_CLASS_LIST_SUFFIXES = ("classes.txt", ".names", "_darknet.labels")
_LABEL_ROW = re.compile(rb"(\xef\xbb\xbf)?\s*\d+(\.0+(e\+\d+)?)?([ \t]+-?([01]|\d?\.\d+)(e[-+]\d+)?){4}(\s|$)")
_CONFIG_KEY = re.compile(rb"(?m)^(\xef\xbb\xbf)?(names|nc) *:")
_MAX_PROBED_FILES = 100  # enough to find a label file that is not empty
_MAX_CLASS_COUNT = 100_000


class _ConfigDocument(msgspec.Struct):
    """The keys of `data.yaml` that are used. A split's entries are directories, or files that list images."""

    names: list[str] | dict[int, str] | str = ""
    nc: int | None = None
    path: str = ""
    train: str | list[str] = ""
    val: str | list[str] = ""
    valid: str | list[str] = ""
    test: str | list[str] = ""
    kpt_shape: Any = None


@dataclass(frozen=True)
class _Config:
    """What the config files declare, with their paths resolved in the source."""

    class_names: Sequence[str] = ()
    splits: Sequence[DeclaredSplit] = ()
    has_keypoints: bool = False
    notes: tuple[str, ...] = ()


def is_config_file(location: AnnotationFile) -> bool:
    return location.display_path.lower().endswith(CONFIG_SUFFIXES)


def find_yolo_locations(directory: AnnotationFile, context: AnnotationContext) -> list[AnnotationFile]:
    """If there are label files below `directory`, returns their config files, or else `directory` itself."""
    text_files = sidecars.list_annotation_files(directory, _LABEL_SUFFIXES, context)
    label_files = list(sidecars.select_sidecars(text_files, context).values())
    probed_files = label_files[:: len(label_files) // _MAX_PROBED_FILES + 1]
    if not any(_LABEL_ROW.match(file.read_head()) for file in probed_files):
        return []
    if directory.source_path is None:
        return [directory]
    yaml_files = sidecars.list_annotation_files(directory, CONFIG_SUFFIXES, context).values()
    return [file for file in yaml_files if _CONFIG_KEY.search(file.read_head())] or [directory]


def load_yolo_annotations(locations: Sequence[AnnotationFile], context: AnnotationContext) -> SourceScan:
    """Returns the context's scan with boxes as its target. Each location is a config file or a label directory."""
    config_files = list(filter(is_config_file, locations))
    directories = [location for location in locations if not is_config_file(location)] or [context.get_source_file("")]
    config = _read_configs(config_files, context)
    assignment = resolve_source_splits(context, config.splits)
    collector = SidecarBoxCollector(assignment.scan, context, "label files")
    class_list_files = [] if config.class_names else _find_class_lists(directories, context)
    declared_names = config.class_names or _read_class_lists(class_list_files, context)
    parser = _LabelFileParser(declared_names, config.has_keypoints, collector.unsupported_counts)

    label_directories = set()
    for path, content in sidecars.read_sidecars(directories, _LABEL_SUFFIXES, context):
        sample_index = collector.matcher.find_image(path)
        if sample_index is not None:
            collector.add_sidecar(sample_index, path, parser.parse_file(path, content))
            label_directories.add(get_parent(path) or ".")
        elif _LABEL_ROW.match(content):
            collector.unmatched_paths.append(path)
    if not collector.outcomes:
        raise TfshardError(
            f"No .txt file in {format_list(directory.display_path for directory in directories)} is named like an "
            "image. Pass the directory that holds both the images and the labels as the source.",
            "no_matching_images",
        )
    background_indices = _find_background_images(assignment, collector.outcomes.keys(), context)
    collector.outcomes |= dict.fromkeys(background_indices, BoxAnnotations([]))

    layout = f"YOLO boxes from {format_list(sorted(label_directories))}"
    if config_files:
        layout += f", by {config_files[0].name}"
    scan = collector.build_scan(
        layout, context.create_unannotated_exclusion("the labels", "file"), parser.get_class_names()
    )
    scan = mark_consumed(scan, [file.source_path for file in (*config_files, *class_list_files)])
    return scan.with_diagnostics(Diagnostics(notes=config.notes))


def _find_background_images(
    assignment: SplitAssignment, labelled_indices: Collection[int], context: AnnotationContext
) -> list[int]:
    """Returns the indices of the samples that have no label file because they have no objects.

    If no image of a split directory has a label file, its images are unannotated instead.
    """
    split_directories = sorted(assignment.layout.split_directories, reverse=True)  # subdirectories before parents

    def find_split_directory(path: str) -> str:
        return next((directory for directory in split_directories if sidecars.is_within(path, directory)), "")

    image_directories = map(find_split_directory, sidecars.get_image_paths(context, assignment.scan))
    groups = list(zip(assignment.scan.samples.rows["split"].tolist(), image_directories, strict=True))
    labelled_groups = {groups[index] for index in labelled_indices}
    return [index for index, group in enumerate(groups) if index not in labelled_indices and group in labelled_groups]


class _LabelFileParser:
    """Parses label files, and counts the geometry that is not stored in `unsupported_counts`."""

    def __init__(self, declared_names: Sequence[str], has_keypoints: bool, unsupported_counts: Counter[str]) -> None:
        self._declared_names = declared_names
        self._has_keypoints = has_keypoints
        self._unsupported_counts = unsupported_counts
        self._max_class_index = -1

    def get_class_names(self) -> Sequence[str]:
        """Returns the declared names, or else the indices up to the highest that was parsed."""
        return self._declared_names or [str(index) for index in range(self._max_class_index + 1)]

    def parse_file(self, path: str, content: bytes) -> BoxAnnotations | Exclusion:
        boxes = []
        for line_number, line in enumerate(content.decode("utf-8-sig", "replace").splitlines(), 1):
            try:
                if values := [float(field) for field in line.split()]:
                    boxes.append(NamedBox(self._parse_corners(values[1:]), self._parse_label(values[0])))
            except ValueError as error:
                reason = f"has the label file {path}, whose line {line_number} cannot be parsed ({error})"
                return Exclusion(reason, RejectionCode.INVALID_ANNOTATION)
        return BoxAnnotations(boxes, relative=True)

    def _parse_label(self, value: float) -> str:
        class_count = len(self._declared_names) or _MAX_CLASS_COUNT
        if not (value.is_integer() and 0 <= value < class_count):
            raise ValueError(f"its class is {value:g}, not an integer from 0 to {class_count - 1}")
        class_index = int(value)
        self._max_class_index = max(self._max_class_index, class_index)
        return self._declared_names[class_index] if self._declared_names else str(class_index)

    def _parse_corners(self, values: Sequence[float]) -> Corners:
        """Parses a box, which keypoints, a score or a track id may follow, or else a polygon, whose bounds it takes."""
        if len(values) in (4, 5) or (self._has_keypoints and len(values) > 4):
            if self._has_keypoints:
                self._unsupported_counts["keypoints"] += 1
            center_x, center_y, width, height = values[:4]
            return center_x - width / 2, center_y - height / 2, center_x + width / 2, center_y + height / 2
        if len(values) < 6 or len(values) % 2:
            raise ValueError(f"{len(values)} numbers are neither a box nor a polygon")
        self._unsupported_counts["polygons or rotated boxes"] += 1
        x_values = values[::2]
        y_values = values[1::2]
        return min(x_values), min(y_values), max(x_values), max(y_values)


def _find_class_lists(directories: Sequence[AnnotationFile], context: AnnotationContext) -> list[AnnotationFile]:
    """Returns the files with a usual name for a class list, in `directories` and in the source."""
    return [
        file
        for directory in (*directories, context.get_source_file(""))
        for file in sidecars.list_annotation_files(directory, _CLASS_LIST_SUFFIXES, context).values()
    ]


def _read_class_lists(class_list_files: Sequence[AnnotationFile], context: AnnotationContext) -> Sequence[str]:
    """Returns the names on which all of `class_list_files` agree, or else those of `--classes`, or else nothing."""
    encoding = context.settings.text_encoding
    files_by_names = {tuple(class_names.read_class_names(file.read_path, encoding)): file for file in class_list_files}
    explicit_list = context.annotation_files.class_list
    if explicit_list and len(files_by_names) != 1:
        return explicit_list.strip_line_numbers().names
    sidecars.check_class_lists_agree(files_by_names.values(), context)
    return next(iter(files_by_names), ())


def _read_configs(config_files: Sequence[AnnotationFile], context: AnnotationContext) -> _Config:
    """Returns the first config with the splits of all. Their class names must be equal."""
    if not config_files:
        return _Config()
    configs = [_read_config(file, context) for file in config_files]
    if any(config.class_names != configs[0].class_names for config in configs):
        raise AmbiguousInputError(
            f"{format_list(file.name for file in config_files)} name different classes.",
            [Interpretation("", ["--boxes", file.option_value]) for file in config_files],
            "conflicting_yolo_configs",
        )
    splits = dict.fromkeys(split for config in configs for split in config.splits)
    return copy.replace(configs[0], splits=list(splits))


def _read_config(file: AnnotationFile, context: AnnotationContext) -> _Config:
    document = _read_config_document(file, context.settings.text_encoding)
    splits, notes = _resolve_splits(document, file, context)
    return _Config(_parse_class_names(document, file), splits, bool(document.kpt_shape), tuple(notes))


def _read_config_document(file: AnnotationFile, encoding: str | None) -> _ConfigDocument:
    import yaml

    text = class_names.decode_text(file.display_path, files.read_bytes(file.read_path), encoding)
    for line_number, line in enumerate(text.splitlines(), 1):
        class_names.check_decoded(line, file.display_path, line_number)
    try:
        # BaseLoader builds only strings, lists and dicts, whatever the tags say. So the class `no` stays a string too.
        return msgspec.convert(yaml.load(text, yaml.BaseLoader), _ConfigDocument, strict=False)
    except (yaml.YAMLError, msgspec.ValidationError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise TfshardError(
            f"{file.display_path} is not a valid YOLO data.yaml ({cause}). It needs the classes under `names`, and "
            "directories or lists under `train`, `val` and `test`.",
            "invalid_yolo_config",
        ) from None


def _parse_class_names(document: _ConfigDocument, file: AnnotationFile) -> list[str]:
    """Returns the class names in the order of their indices. A class without a name is named by its index."""
    names = document.names
    if isinstance(names, str):
        return []  # the key is absent, or it names a file, which `_find_class_lists` finds if its name is a usual one
    if isinstance(names, dict):
        if not all(0 <= index < _MAX_CLASS_COUNT for index in names):
            raise TfshardError(
                f"{file.display_path} has a class index that is not from 0 to {_MAX_CLASS_COUNT:,}. Fix it.",
                "invalid_yolo_class_index",
            )
        names = [names.get(index, "") for index in range(max(names, default=-1) + 1)]
    if document.nc not in (None, len(names)):
        raise TfshardError(
            f"{file.display_path} has {len(names)} names, but says nc: {document.nc}. Fix one of them.",
            "yolo_class_count_mismatch",
        )
    return [name.strip() or str(index) for index, name in enumerate(names)]


def _resolve_splits(
    document: _ConfigDocument, file: AnnotationFile, context: AnnotationContext
) -> tuple[list[DeclaredSplit], list[str]]:
    """Returns the splits that a config declares, and notes about the entries that could not be used."""
    image_directories = set(map(get_parent, sidecars.get_image_paths(context)))
    directories = {ancestor for directory in image_directories for ancestor in _iterate_ancestors(directory)}
    auxiliary_paths = set(context.scan.auxiliary_files.files)
    existing_paths = directories | auxiliary_paths
    config_directory = get_parent(file.source_path or "")
    entries_by_split = {"train": document.train, "validation": document.val or document.valid, "test": document.test}

    splits_by_path: dict[str, str] = {}
    notes = []
    for split, entries in entries_by_split.items():
        for entry in filter(None, [entries] if isinstance(entries, str) else entries):
            path = _resolve_path(f"{document.path}/{entry}", config_directory, existing_paths)
            if path is None:
                notes.append(f"{file.name} gives {entry} for {split}, and the source has no such images.")
                continue
            if path in directories and name_patterns.parse_split_name(get_basename(get_parent(path))) == split:
                path = get_parent(path)  # for `train/images`, the split directory is `train`
            first_split = splits_by_path.setdefault(path, split)
            if first_split != split:
                notes.append(
                    f"{file.name} gives {entry} for both {first_split} and {split}. It is stored as {first_split}."
                )
    declared_splits = [
        DeclaredSplit(split, context.get_source_file(path) if path in auxiliary_paths else path)
        for path, split in splits_by_path.items()
    ]
    return declared_splits, notes


def _iterate_ancestors(directory: str) -> Iterator[str]:
    """Yields `directory` and each of its parents, down to the empty path of the source's root."""
    yield directory
    while directory:
        directory = get_parent(directory)
        yield directory


def _resolve_path(declared_path: str, config_directory: str, existing_paths: Collection[str]) -> str | None:
    """Returns the path in the source that a config means by `declared_path`, or None.

    Such a path is usually from another machine, or starts with a wrong `../`. So this takes its longest suffix that
    exists, relative to `config_directory` or to a parent of that.
    """
    components = [component for component in split_path(declared_path) if component]
    path_suffixes = ["/".join(components[start:]) for start in range(len(components))] or [""]
    for path_suffix in path_suffixes:
        for directory in _iterate_ancestors(config_directory):
            path = posixpath.normpath(posixpath.join(directory, path_suffix))
            if path == ".":
                return ""
            if path in existing_paths:
                return path
    return None
