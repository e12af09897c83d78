"""Parses Pascal VOC XML: one sidecar file for each image, with the corners of its boxes in pixels."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from xml.etree import ElementTree

from beam_jobs.annotations import sidecars
from beam_jobs.annotations.boxes.target import SidecarBoxCollector, parse_image_size
from beam_jobs.annotations.context import AnnotationContext, AnnotationFile
from beam_jobs.annotations.directory_layout import get_basename, get_parent
from beam_jobs.annotations.source_splits import resolve_source_splits
from beam_jobs.annotations.tables import cells
from beam_jobs.raw_column import BoxAnnotations, NamedBox
from beam_jobs.source_scan import Exclusion, SourceScan
from schemas.errors import RejectionCode, TfshardError, format_list

SUFFIXES = (".xml",)
IMAGE_SETS_DIRECTORY = "Main"  # in `ImageSets`, with the split lists for detection

_ROOT_TAG = re.compile(rb"<annotation[\s>]")
_UNSUPPORTED_GEOMETRY_BY_TAG = {"part": "parts", "polygon": "polygons", "point": "points", "robndbox": "rotated boxes"}
_MAX_SUGGESTED_DIRECTORIES = 5  # more are replaced by their common parent, to keep the suggested options short


def find_voc_directories(directory: AnnotationFile, context: AnnotationContext) -> list[AnnotationFile]:
    """Returns the directories below `directory` whose first XML file is a VOC annotation."""
    first_files: dict[str, AnnotationFile] = {}
    for path, file in sidecars.list_annotation_files(directory, SUFFIXES, context).items():
        first_files.setdefault(get_parent(path), file)
    voc_paths = sorted(path for path, file in first_files.items() if _ROOT_TAG.search(_to_ascii(file.read_head())))
    if voc_paths and directory.source_path is None:
        return [directory]
    if len(voc_paths) > _MAX_SUGGESTED_DIRECTORIES:
        voc_paths = [posixpath.commonpath(voc_paths)]
    return [context.get_source_file(path) for path in voc_paths]


def load_voc_annotations(locations: Sequence[AnnotationFile], context: AnnotationContext) -> SourceScan:
    """Returns the context's scan with boxes as its target. Each location is an XML file or a directory of them."""
    scan = resolve_source_splits(context, sidecars.find_image_sets(IMAGE_SETS_DIRECTORY, context)).scan
    collector = SidecarBoxCollector(scan, context, "XML files")
    for path, data in sidecars.read_sidecars(locations, SUFFIXES, context):
        sample_index = collector.matcher.find_image(path)
        outcome: BoxAnnotations | Exclusion
        try:
            root = _parse_xml(data, context.settings.text_encoding)
            # <filename> is only the fallback, because people rename an image and its sidecar without updating it.
            if sample_index is None and (image_name := _get_image_name(root)):
                sample_index = collector.matcher.find_image(posixpath.join(get_parent(path), image_name))
            outcome = _parse_boxes(root, collector.unsupported_counts)
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            reason = f"has the annotation {path}, which cannot be parsed ({error})"
            outcome = Exclusion(reason, RejectionCode.INVALID_ANNOTATION)
        if sample_index is None:
            collector.unmatched_paths.append(path)
        else:
            collector.add_sidecar(sample_index, path, outcome)
    if not collector.outcomes:
        raise TfshardError(
            f"No XML file in {format_list(location.display_path for location in locations)} is named like an image, "
            "or names one. Pass the directory of their images as the source.",
            "no_matching_images",
        )
    layout = f"VOC boxes from {format_list(location.name for location in locations)}"
    return collector.build_scan(layout, context.create_unannotated_exclusion("the annotations", "file"))


def _to_ascii(data: bytes) -> bytes:
    """Removes the zero bytes of UTF-16 and UTF-32, so that markup can be searched for in any encoding."""
    return data.replace(b"\0", b"")


def _parse_xml(data: bytes, encoding: str | None) -> ElementTree.Element:
    """Returns the <annotation> element. Entities are refused, because they can expand without bound."""
    if b"<!ENTITY" in _to_ascii(data):
        raise ValueError("it declares entities")
    root = ElementTree.fromstring(data.decode(encoding).strip() if encoding else data.lstrip())
    if root.tag != "annotation":
        raise ValueError(f"its root element is <{root.tag}>, not <annotation>")
    return root


def _get_image_name(root: ElementTree.Element) -> str:
    """Returns the last component of <filename>, which may be a Windows path."""
    return get_basename(_get_child_text(root, "filename").replace("\\", "/"))


def _parse_boxes(root: ElementTree.Element, unsupported_counts: Counter[str]) -> BoxAnnotations:
    """Returns the boxes of one image, and counts its other geometry in `unsupported_counts`.

    Corners are taken as written. A file does not tell whether they count from 0 or from 1, a difference of one pixel.
    """
    boxes = []
    for element in root.iterfind("object"):
        other_geometry = [name for tag, name in _UNSUPPORTED_GEOMETRY_BY_TAG.items() if element.find(tag) is not None]
        unsupported_counts.update(other_geometry)
        box = element.find("bndbox")
        if box is None and other_geometry:
            continue
        label = _get_child_text(element, "name")
        if box is None or not label:
            raise ValueError("an object has no name or no bndbox")
        corners = (
            _parse_number(box, "xmin"),
            _parse_number(box, "ymin"),
            _parse_number(box, "xmax"),
            _parse_number(box, "ymax"),
        )
        boxes.append(NamedBox(corners, label, _parse_flag(element, "iscrowd"), _parse_flag(element, "difficult")))
    size = root.find("size")
    if size is None:
        return BoxAnnotations(boxes)
    return BoxAnnotations(
        boxes, parse_image_size(_parse_number(size, "height", "0"), _parse_number(size, "width", "0"))
    )


def _get_child_text(element: ElementTree.Element, tag: str) -> str:
    return (element.findtext(tag) or "").strip()


def _parse_number(element: ElementTree.Element, tag: str, default: str = "") -> float:
    text = _get_child_text(element, tag) or default
    if not cells.is_number(text):
        raise ValueError(f"its {tag} is {text!r}")
    return float(text.replace(",", "."))


def _parse_flag(element: ElementTree.Element, tag: str) -> bool:
    return cells.FLAG_VALUES.get(_get_child_text(element, tag).lower(), False)
