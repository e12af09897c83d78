"""The annotation format of `--boxes`. It detects the file format of the boxes, and calls that format's parser."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from beam_jobs.annotations import sidecars
from beam_jobs.annotations.boxes import coco, table, voc, yolo
from beam_jobs.annotations.context import AnnotationContext, AnnotationFile
from beam_jobs.annotations.masks.format import ignore_masks
from beam_jobs.annotations.source_splits import has_class_directories
from beam_jobs.source_scan import SourceScan
from schemas.errors import AmbiguousInputError, Interpretation, TfshardError, UsageError
from schemas.storage import files


@dataclass(frozen=True)
class _BoxFormat:
    """One file format for boxes. A location is a file or a directory, as `--boxes` may name it."""

    description: str
    suffixes: tuple[str, ...]  # of the files that `--boxes` may name
    find_locations: Callable[[AnnotationFile, AnnotationContext], list[AnnotationFile]]  # below a directory
    load_annotations: Callable[[Sequence[AnnotationFile], AnnotationContext], SourceScan]


_COCO = _BoxFormat("the COCO boxes", coco.SUFFIXES, coco.find_coco_files, coco.load_coco_annotations)
_VOC = _BoxFormat("the VOC boxes", voc.SUFFIXES, voc.find_voc_directories, voc.load_voc_annotations)
_YOLO = _BoxFormat("the YOLO boxes", yolo.CONFIG_SUFFIXES, yolo.find_yolo_locations, yolo.load_yolo_annotations)
_TABLE = _BoxFormat("the box tables", table.SUFFIXES, table.find_box_tables, table.load_box_tables)
_FORMATS = (_COCO, _VOC, _YOLO, _TABLE)

type _LocationsByFormat = dict[_BoxFormat, list[AnnotationFile]]


class MultipleBoxFormatsError(AmbiguousInputError, UsageError):
    """The source, or the paths of `--boxes`, hold boxes in several file formats."""


def is_requested(context: AnnotationContext) -> bool:
    return bool(context.settings.boxes)


def find_arguments(context: AnnotationContext) -> list[str]:
    """Returns the arguments that select the source's boxes. If they are in several formats, `annotate` raises."""
    locations_by_format = _search_directory(context.get_source_file(""), context)
    all_locations = [location for locations in locations_by_format.values() for location in locations]
    arguments = list(_create_interpretation("", all_locations).arguments)
    if _VOC in locations_by_format:
        xml_count = len(sidecars.find_by_suffix(voc.SUFFIXES, context))
        if sidecars.is_partially_annotated(voc.IMAGE_SETS_DIRECTORY, xml_count, ignore_masks(context)):
            arguments.append("--only-listed")
    return arguments


def annotate(context: AnnotationContext) -> SourceScan:
    """Returns the scan with boxes as its target: those that `--boxes` names, or else those in the source."""
    box_format, locations = _select_format(context)
    if context.settings.needs_table and box_format is not _TABLE:
        raise UsageError(
            f"The column options apply only to tables, not to {box_format.description}. Remove them.",
            "column_options_without_table",
        )
    context = ignore_masks(context)
    if not is_requested(context):
        _check_no_class_directories(box_format, locations, context)
    return box_format.load_annotations(locations, context)


def _select_format(context: AnnotationContext) -> tuple[_BoxFormat, list[AnnotationFile]]:
    """Returns the only format that the boxes have, and its locations."""
    locations_by_format: _LocationsByFormat = {}
    if not is_requested(context):
        locations_by_format = _search_directory(context.get_source_file(""), context)
    for option_value in dict.fromkeys(context.settings.boxes):
        location = context.annotation_files.by_option_value[option_value]
        for box_format, locations in _detect_formats(location, context).items():
            locations_by_format.setdefault(box_format, []).extend(locations)
    if len(locations_by_format) > 1:
        raise MultipleBoxFormatsError(
            "There are boxes in several formats, and a conversion reads only one.",
            [
                _create_interpretation(box_format.description, locations)
                for box_format, locations in locations_by_format.items()
            ],
            "multiple_box_formats",
        )
    return locations_by_format.popitem()


def _search_directory(directory: AnnotationFile, context: AnnotationContext) -> _LocationsByFormat:
    """Returns the formats that occur below `directory`, with their locations."""
    return {
        box_format: locations for box_format in _FORMATS if (locations := box_format.find_locations(directory, context))
    }


def _detect_formats(location: AnnotationFile, context: AnnotationContext) -> _LocationsByFormat:
    """Returns the formats at a path of `--boxes`. A file with an unknown suffix is a table."""
    entry = files.stat_path(location.read_path)
    if entry and entry.kind != "directory":
        path = location.display_path.lower()
        return {next((box_format for box_format in _FORMATS if path.endswith(box_format.suffixes)), _TABLE): [location]}
    if locations_by_format := _search_directory(location, context):
        return locations_by_format
    raise TfshardError(
        f"--boxes: {location.display_path} holds no boxes for the source's images. Pass a COCO JSON file, a directory "
        "of VOC XML files that are named like their images, a YOLO data.yaml or a table.",
        "no_boxes_found",
    )


def _check_no_class_directories(
    box_format: _BoxFormat, locations: Sequence[AnnotationFile], context: AnnotationContext
) -> None:
    """Raises `AmbiguousInputError` if the images' directories could be the target as well as the boxes."""
    has_yolo_config = yolo.is_config_file(locations[0])  # which declares what the directories are
    if has_yolo_config or not has_class_directories(context):
        return
    annotation_paths = sidecars.find_by_suffix((*box_format.suffixes, ".txt"), context)
    globs = sorted({"*" + os.path.splitext(path)[1] for path in annotation_paths})
    raise AmbiguousInputError(
        f"{context.source_name} is ambiguous: it has boxes, and its directories may be classes.",
        [
            _create_interpretation("the boxes", locations),
            Interpretation.from_option("the class directories", "--exclude", globs),
        ],
        "boxes_or_class_directories",
    )


def _create_interpretation(description: str, locations: Sequence[AnnotationFile]) -> Interpretation:
    return Interpretation.from_option(description, "--boxes", [location.option_value for location in locations])
