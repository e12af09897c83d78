"""Parses the masks that records hold into a raw column. Their pixels are read only when a record is written."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from beam_jobs.annotations.context import AnnotationFile
from beam_jobs.annotations.masks.class_table import MaskClassTable, read_class_table
from beam_jobs.annotations.masks.encoding_inference import InferredEncoding, infer_mask_encoding
from beam_jobs.builders.label_map import build_label_map
from beam_jobs.raw_column import ColumnKind, LabelSpec, RawColumn
from beam_jobs.sources.tfrecords import keys
from beam_jobs.sources.tfrecords.declared_classes import ClassDeclarations
from beam_jobs.sources.tfrecords.keys import ObjectKeys
from beam_jobs.sources.tfrecords.record_table import (
    ByteRange,
    RecordFile,
    RecordTable,
    create_changed_file_error,
    format_value,
    hash_bytes,
)
from schemas.errors import BadImage, RejectionCode, TfshardError
from schemas.features.mask import MaskFile, MaskReference
from schemas.images import limits
from schemas.images.codecs.signatures import detect_image_format
from schemas.images.geometry import Size
from schemas.images.masks import IGNORE_INDEX, MaskEncoding, MaskImage, decode_mask
from schemas.storage import files

_BACKGROUND = "background"


@dataclass(frozen=True)
class EmbeddedMask(MaskFile):
    """A mask inside a record of the file at `path`: one class mask, or one binary mask for each object."""

    byte_ranges: tuple[ByteRange, ...]
    image_size: Size | None  # if the record states it
    object_classes: tuple[int, ...] | None  # for binary masks, the pixel value that each is painted with

    def read_mask(self) -> MaskImage:
        mask_images = list(map(self._read_range, self.byte_ranges))
        if self.object_classes is None:
            return mask_images[0]
        shapes = {mask_image.pixels.shape for mask_image in mask_images} or {(*(self.image_size or ()), 1)}
        shape = min(shapes)
        if len(mask_images) != len(self.object_classes) or len(shapes) > 1 or shape[2] > 1:
            raise BadImage(
                "does not hold one gray mask of the image's size for each object", RejectionCode.INVALID_ANNOTATION
            )
        limits.check_source_size(*shape[:2])
        pixels = np.zeros(shape, np.uint8)
        objects = zip((mask_image.pixels > 0 for mask_image in mask_images), self.object_classes, strict=True)
        # The largest object is painted first, so that small ones stay visible.
        for is_covered, class_index in sorted(objects, key=lambda item: -np.count_nonzero(item[0])):
            pixels[is_covered] = class_index
        return MaskImage(pixels)

    def _read_range(self, byte_range: ByteRange) -> MaskImage:
        data = files.read_bytes(self.path, byte_range.offset, byte_range.length)
        if hash_bytes(data) != byte_range.content_hash:
            raise create_changed_file_error(self.path)
        has_one_byte_per_pixel = self.image_size and len(data) == self.image_size[0] * self.image_size[1]
        if self.image_size and has_one_byte_per_pixel and not detect_image_format(data):
            return MaskImage(np.frombuffer(data, np.uint8).reshape(*self.image_size, 1))
        return decode_mask(data)


def parse_masks(
    table: RecordTable,
    key: str,
    record_files: Sequence[RecordFile],
    declarations: ClassDeclarations,
    thread_count: int | None,
) -> tuple[RawColumn, str]:
    """Returns the column of the masks under `key`, and a description of how their pixels stand for classes."""
    if table.get_value_types(key) - {ByteRange}:
        raise table.create_key_error(f"{key} holds no masks", "Pass --keys mask=KEY", "invalid_mask_key")
    splits = table.get_splits()
    if key == keys.INSTANCE_MASK_KEY:
        class_names, object_classes = _index_object_classes(table, declarations)
        masks = _locate_masks(table, key, record_files, object_classes)
        # A record without objects has an empty mask, but only in a split where some record has an object.
        annotated_splits = set(itertools.compress(splits, table.columns[key]))
        masks = [mask if split in annotated_splits else None for mask, split in zip(masks, splits, strict=True)]
        inferred = InferredEncoding(
            class_names, MaskEncoding(range(len(class_names))), "each object's mask has its class"
        )
    else:
        masks = _locate_masks(table, key, record_files, [None] * len(splits))
        inferred = infer_mask_encoding(list(filter(None, masks)), _find_class_table(key, declarations), thread_count)
    references = [mask and MaskReference((mask,), inferred.encoding) for mask in masks]
    label_spec = LabelSpec(declared_names=dict(enumerate(inferred.classes)))
    column = RawColumn.from_objects(ColumnKind.MASK, references, MaskReference((), inferred.encoding), label_spec)
    return column, inferred.description


def _locate_masks(
    table: RecordTable, key: str, record_files: Sequence[RecordFile], object_classes: Sequence[tuple[int, ...] | None]
) -> list[EmbeddedMask | None]:
    """Returns each record's mask, or None if it has none. `object_classes` has None for a class mask."""
    masks: list[EmbeddedMask | None] = []
    file_indices = table.samples.rows["file_index"].tolist()
    records = zip(table.columns[key], file_indices, table.get_image_sizes(), object_classes, strict=True)
    for byte_ranges, file_index, image_size, classes in records:
        if classes is None:
            is_present = len(byte_ranges) == 1 and byte_ranges[0].length > 0
        else:
            is_present = bool(byte_ranges or image_size)
        # Ledgers store a hash of this text, so its form is fixed.
        version = f"({[byte_range.content_hash for byte_range in byte_ranges]}, {classes})"
        size = sum(byte_range.length for byte_range in byte_ranges)
        path = record_files[file_index].path
        masks.append(EmbeddedMask(key, path, size, version, byte_ranges, image_size, classes) if is_present else None)
    return masks


def _find_class_table(key: str, declarations: ClassDeclarations) -> MaskClassTable | None:
    """Returns the classes that a list or the metadata gives the masks. tfshard's own masks hold class indices."""
    is_from_tfshard = declarations.tfshard_target is not None
    class_list = None if is_from_tfshard and not declarations.explicit_file else declarations.choose_class_list()
    if class_list and class_list.path.endswith(".pbtxt") and (names_by_value := class_list.get_names_by_number()):
        names = {0: _BACKGROUND} | {value: name for value, name in names_by_value.items() if value < IGNORE_INDEX}
        return MaskClassTable(tuple(names.get(value, str(value)) for value in range(max(names) + 1)), None)
    if class_list:
        file = declarations.explicit_file or AnnotationFile(
            class_list.path, declarations.list_paths[class_list.path], None
        )
        class_table = read_class_table(file, declarations.text_encoding)
    elif declarations.names_by_key.get(key):
        class_table = MaskClassTable(tuple(declarations.names_by_key[key]), None)
    else:
        return MaskClassTable((), MaskEncoding()) if is_from_tfshard else None
    if is_from_tfshard and not class_table.encoding:
        return MaskClassTable(class_table.names, MaskEncoding(range(len(class_table.names))))
    return class_table


def _index_object_classes(
    table: RecordTable, declarations: ClassDeclarations
) -> tuple[tuple[str, ...], list[tuple[int, ...]]]:
    """Returns the classes of a mask that is painted from instance masks, and each record's objects' class indices.

    The indices become pixel values, so they are needed before the column is built. Class 0 is the background.
    """
    object_keys = ObjectKeys(keys.DETECTION_API_BOX_KEY)
    key = declarations.find_object_label_key(table, object_keys)
    cells = table.get_first_present_column(object_keys.label_keys)
    records = list(zip(table.get_splits(), cells, strict=True))
    labels_by_split = defaultdict(set)
    for split, cell in set(records):
        for value in cell:
            labels_by_split[split].add(format_value(value))
    label_spec = declarations.describe_labels(table, key, cells, object_keys.class_name_keys, has_background=True)
    label_map = build_label_map(labels_by_split, label_spec, declarations.explicit_list)
    if len(label_map.classes) >= IGNORE_INDEX:
        raise TfshardError(
            f"{key} has {len(label_map.classes):,} classes, but a mask can hold at most {IGNORE_INDEX - 1}.",
            "too_many_mask_classes",
        )
    object_classes = [
        tuple(label_map.indices[split][format_value(value)] + 1 for value in cell) for split, cell in records
    ]
    return (_BACKGROUND, *label_map.classes), object_classes
