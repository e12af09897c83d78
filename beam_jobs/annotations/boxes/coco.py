"""Parses COCO JSON: lists of images, of categories, and of annotations whose box is x, y, width, height in pixels."""

import codecs
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence

import msgspec

from beam_jobs import name_patterns
from beam_jobs.annotations import sidecars
from beam_jobs.annotations.boxes.target import BoxTargetParser, parse_image_size
from beam_jobs.annotations.context import AnnotationContext, AnnotationFile
from beam_jobs.annotations.directory_layout import get_basename
from beam_jobs.annotations.tables.join import ParsedTarget, TargetCandidates, join_annotations
from beam_jobs.annotations.tables.matching import FileMatcher
from beam_jobs.annotations.tables.table import Column, Table
from beam_jobs.diagnostics import Diagnostics
from beam_jobs.raw_column import BoxAnnotations, NamedBox
from beam_jobs.source_scan import SourceScan
from schemas.errors import TfshardError, format_list
from schemas.storage import files

SUFFIXES = (".json",)

# The files that the COCO dataset has beside `instances_*.json`. They are read only if `--boxes` names them.
_OTHER_TASK_PREFIX = re.compile(r"(captions|person_keypoints|stuff|panoptic|image_info)_")
_TOP_LEVEL_LIST = re.compile(rb'"(images|annotations|categories|licenses)"\s*:\s*\[')
_REQUIRED_KEYS = {b'"images"', b'"annotations"', b'"categories"', b'"file_name"'}
_BOX_KEY = b'"bbox"'
_ANNOTATION_KEY = b'"image_id"'
_CHUNK_BYTES = 1 << 20
_MAX_EMPTY_LIST_BYTES = len("[[ ]]")

type _Id = int | str


class _CocoImage(msgspec.Struct, gc=False):
    id: _Id
    file_name: str
    height: float | None = None
    width: float | None = None


class _CocoCategory(msgspec.Struct):
    id: _Id
    name: int | str


class _CocoAnnotation(msgspec.Struct, gc=False):
    image_id: _Id
    category_id: _Id | None = None
    bbox: tuple[float, ...] | None = None
    iscrowd: int | bool | None = None
    # These are most of a file. They stay undecoded, and only their length is used.
    segmentation: msgspec.Raw = msgspec.Raw()
    keypoints: msgspec.Raw = msgspec.Raw()


class _CocoDocument(msgspec.Struct):
    images: list[_CocoImage]
    categories: list[_CocoCategory] = []
    annotations: list[_CocoAnnotation] = []


def find_coco_files(directory: AnnotationFile, context: AnnotationContext) -> list[AnnotationFile]:
    """Returns the COCO detection files below `directory`."""
    json_files = sidecars.list_multi_image_files(directory, SUFFIXES, context)
    return [
        file for file in json_files if not _OTHER_TASK_PREFIX.match(get_basename(file.display_path)) and has_boxes(file)
    ]


def has_boxes(file: AnnotationFile) -> bool:
    """Returns whether `file` is COCO JSON whose annotations, if it has any, have boxes.

    It searches the bytes only until it has seen all the keys, which for most files takes the first and last chunk.
    """
    if not _TOP_LEVEL_LIST.search(file.read_head()):
        return False
    seen_keys = set[bytes]()
    for chunk in _read_chunks_from_both_ends(file):
        seen_keys.update(key for key in (*_REQUIRED_KEYS, _BOX_KEY, _ANNOTATION_KEY) if key in chunk)
        if seen_keys >= {*_REQUIRED_KEYS, _BOX_KEY}:
            return True
    return seen_keys >= _REQUIRED_KEYS and _ANNOTATION_KEY not in seen_keys


def _read_chunks_from_both_ends(file: AnnotationFile) -> Iterator[bytes]:
    """Yields the first chunk, the last, the second, and so on. Chunks overlap, so each key is whole in one of them."""
    entry = files.stat_path(file.read_path)
    offsets = deque(range(0, entry.size if entry else 0, _CHUNK_BYTES))
    overlap_bytes = max(map(len, _REQUIRED_KEYS))
    for chunk_index in range(len(offsets)):
        offset = offsets.pop() if chunk_index % 2 else offsets.popleft()
        yield files.read_bytes(file.read_path, offset, _CHUNK_BYTES + overlap_bytes)


def load_coco_annotations(coco_files: Sequence[AnnotationFile], context: AnnotationContext) -> SourceScan:
    """Returns the context's scan with the boxes of `coco_files` as its target."""
    parser = _CocoParser(context)
    scan = join_annotations(context, coco_files, parser)
    if not parser.matched_image_count:
        raise TfshardError(
            f"{format_list(file.display_path for file in coco_files)} names none of the source's images. "
            f"Pass the directory of its images as the source. {' '.join(scan.diagnostics.notes[:1])}",
            "no_matching_images",
        )
    json_names = set(map(get_basename, sidecars.find_by_suffix(SUFFIXES, context)))
    unread_names = json_names - {get_basename(file.display_path) for file in coco_files}
    if other_task_names := sorted(filter(_OTHER_TASK_PREFIX.match, unread_names)):
        note = f"Not read: {format_list(other_task_names, 8)}. Only boxes are stored."
        return scan.with_diagnostics(Diagnostics(notes=(note,)))
    return scan


def _read_coco_document(file: AnnotationFile) -> _CocoDocument:
    data = files.read_bytes(file.read_path)
    try:
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=_CocoDocument, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise TfshardError(
            f"{file.display_path} is not a valid COCO file ({error}). It must be JSON in UTF-8, with the lists images, "
            "categories and annotations.",
            "invalid_coco_file",
        ) from None


def _create_duplicate_id_error(
    file: AnnotationFile, list_name: str, items: Sequence[_CocoImage | _CocoCategory]
) -> TfshardError:
    duplicate_id = Counter(str(item.id) for item in items).most_common(1)[0][0]
    return TfshardError(
        f"{file.display_path} has several {list_name} with the id {duplicate_id}. Give each a unique id.",
        "duplicate_coco_id",
    )


class _CocoParser(BoxTargetParser):
    """Presents each COCO file to `join_annotations` as a table with one row for each image."""

    def __init__(self, context: AnnotationContext) -> None:
        super().__init__(context)
        self.matched_image_count = 0
        self._categories: list[_CocoCategory] = []
        # For each row of the table that was read last. It is None for a test file that only lists images.
        self._row_annotations: list[BoxAnnotations] | None = None

    def read_table(self, matcher: FileMatcher, annotation_file: AnnotationFile) -> Table:
        document = _read_coco_document(annotation_file)
        self._categories += document.categories
        annotations_by_id = self._group_boxes_by_image(document, annotation_file)
        matched_images = []
        missing_names = []
        for image in document.images:
            if matcher.matches_any_file(image.file_name):
                matched_images.append(image)
            else:
                missing_names.append(image.file_name)
        self.matched_image_count += len(matched_images)

        split = name_patterns.find_mentioned_split(get_basename(annotation_file.display_path))
        if split == "test" and not document.annotations:
            self._row_annotations = None
        else:
            self._row_annotations = [annotations_by_id[str(image.id)] for image in matched_images]
        file_column = Column(1, "file_name", [image.file_name for image in matched_images])
        row_numbers = range(1, len(matched_images) + 1)
        return Table(annotation_file.display_path, row_numbers, file_column, [], missing_names, line_unit="image")

    def _group_boxes_by_image(self, document: _CocoDocument, file: AnnotationFile) -> dict[str, BoxAnnotations]:
        """Keys are image ids as text, because some tools write an id as a number in one list and as text in another."""
        annotations_by_id = {
            str(image.id): BoxAnnotations([], parse_image_size(image.height, image.width)) for image in document.images
        }
        if len(annotations_by_id) < len(document.images):
            raise _create_duplicate_id_error(file, "images", document.images)
        labels_by_id = {str(category.id): str(category.name) for category in document.categories}
        if len(labels_by_id) < len(document.categories):
            raise _create_duplicate_id_error(file, "categories", document.categories)

        orphan_count = 0
        for number, annotation in enumerate(document.annotations, 1):
            if not annotation.bbox or len(annotation.bbox) != 4:
                raise TfshardError(
                    f"{file.display_path}, annotation {number} has no bbox of x, y, width and height. "
                    "Export axis-aligned boxes.",
                    "invalid_coco_bbox",
                )
            label = labels_by_id.get(str(annotation.category_id))
            if label is None:
                raise TfshardError(
                    f"{file.display_path}, annotation {number}: its category_id {annotation.category_id} is not among "
                    f"the categories ({format_list(labels_by_id)}). Add it there.",
                    "unknown_coco_category",
                )
            x, y, width, height = annotation.bbox
            if image_annotations := annotations_by_id.get(str(annotation.image_id)):
                image_annotations.boxes.append(NamedBox((x, y, x + width, y + height), label, bool(annotation.iscrowd)))
            else:
                orphan_count += 1
            self.unsupported_counts["instance masks"] += len(annotation.segmentation) > _MAX_EMPTY_LIST_BYTES
            self.unsupported_counts["keypoints"] += len(annotation.keypoints) > _MAX_EMPTY_LIST_BYTES
        if orphan_count:
            self.notes.append(f"{orphan_count:,} boxes of {file.name} are for images that it does not list.")
        return annotations_by_id

    def parse_target(self, candidates: TargetCandidates) -> ParsedTarget[BoxAnnotations] | None:
        return None if self._row_annotations is None else ParsedTarget([], self._row_annotations)

    def describe_columns(self, table: Table, target: ParsedTarget[BoxAnnotations] | None) -> list[str]:
        return ["COCO boxes" if target else "a list of images"]

    def get_class_names(self) -> Sequence[str]:
        """Orders the categories by id. Comparing lengths first sorts numbers by value, even those written as text."""
        categories = sorted(self._categories, key=lambda category: (len(str(category.id)), str(category.id)))
        return [str(category.name) for category in categories]
