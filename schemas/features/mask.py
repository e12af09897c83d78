"""The semantic segmentation feature: a class index for each pixel, stored as a grayscale PNG."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from schemas import example
from schemas.errors import BadImage, RejectionCode, format_list
from schemas.example import EncodedField, StoredRecord
from schemas.features.base import (
    Codec,
    Feature,
    FieldSpec,
    GeometryKind,
    GeometryResult,
    Stats,
    Values,
    make_tfds_feature,
)
from schemas.images import limits, masks
from schemas.images.codecs import png
from schemas.images.geometry import UPRIGHT, Geometry, uses_file_orientation
from schemas.images.masks import IGNORE_INDEX, MaskEncoding, MaskImage
from schemas.images.resize import apply_orientation
from schemas.storage import files


@dataclass(frozen=True)
class MaskFile:
    """The location and version of a mask file that the scan listed but did not read."""

    name: str  # identifies the file in messages and hashes
    path: str  # where workers read it, which may differ between runs
    size: int  # in bytes; negative for a broken link
    version: str  # changes whenever the content may have changed

    def read_mask(self) -> MaskImage:
        """Reads and decodes the file. Raises `BadImage` with a reason that completes "the mask ..."."""
        if self.size < 0:
            raise BadImage("is a link to a file that does not exist", RejectionCode.BROKEN_LINK)
        if self.size > limits.MAX_FILE_BYTES:
            raise BadImage(f"is too large: {self.size:,} bytes", RejectionCode.TOO_LARGE)
        return masks.decode_mask(files.read_scanned_file(self.path, self.size))


class MaskReference(NamedTuple):
    """The unread mask of one image. It has no file in a split without targets, and may have one for each object."""

    files: tuple[MaskFile, ...]
    encoding: MaskEncoding


class EncodedMask(NamedTuple):
    """A mask of class indices that is aligned with its stored image."""

    png: bytes
    pixel_counts: dict[int, int]  # by class index, without `IGNORE_INDEX`


type _MaskValue = MaskReference | EncodedMask | np.ndarray  # the array is the decoded form


@dataclass(frozen=True)
class MaskFeature(Feature):
    """Semantic segmentation. If the source names no classes, `classes` is empty until `with_stats` derives it."""

    depends_on_image: ClassVar[bool] = True

    kind: str = field(default="mask", kw_only=True)
    name: str = "mask"

    @property
    def field_specs(self) -> Sequence[FieldSpec]:
        return [
            FieldSpec(
                self.name,
                "string",
                padding=IGNORE_INDEX,
                codec=Codec.PNG,
                geometry_kind=GeometryKind.RASTER,
                class_count=len(self.classes),
                output_dtype="int32",
            )
        ]

    def apply_geometry(self, value: MaskReference, geometry: Geometry) -> GeometryResult:
        """Reads, merges, orients and resizes the mask files. Without a file, every pixel is `IGNORE_INDEX`."""
        if not value.files:
            ignored_pixels = np.full((*geometry.output_size, 1), IGNORE_INDEX, np.uint8)
            return GeometryResult(EncodedMask(png.encode_png(ignored_pixels), {}))

        first_file, *other_files = value.files
        changes: list[str] = []
        with limits.reserve_memory(geometry.source_size[0] * geometry.source_size[1]):
            mask = _read_upright_mask(first_file, value.encoding, geometry, changes)
            for file in other_files:
                # Changes are counted once for each image, so those of further files are discarded.
                mask = _merge_masks(mask, _read_upright_mask(file, value.encoding, geometry, changes=[]))
            if other_files:
                changes.append("with several masks joined")
            if geometry.resizes:
                mask = MaskImage(masks.resize_mask(mask.pixels, geometry))
            png_bytes = mask.png or png.encode_png(mask.pixels)
            return GeometryResult(EncodedMask(png_bytes, _drop_ignored(mask.histogram)), changes)

    def encode_value(self, value: EncodedMask) -> tuple[EncodedField, ...]:
        return (example.encode_bytes(self.name, value.png),)

    def decode_value(self, record: StoredRecord) -> np.ndarray:
        """Returns int32 class indices of shape (height, width, 1). Raises `ValueError` if the image differs in size."""
        pixels = png.decode_stored_png(record.get_bytes(self.name))
        if pixels.shape != (*record.shape[:2], 1):
            raise ValueError(f"its mask has the shape {pixels.shape}, and its image {record.shape}")
        return pixels.astype(np.int32)

    def compute_stats(self, values: Values) -> Stats:
        """Counts the pixels of each class, and the records that have at least one pixel of a class."""
        labelled_count = 0
        total_pixel_counts = Counter[int]()
        for value in values:
            if pixel_counts := _count_class_pixels(value):
                labelled_count += 1
                total_pixel_counts.update(pixel_counts)
        return Stats(labelled_count, dict(sorted(total_pixel_counts.items())))

    def get_strata(self, values: Values) -> np.ndarray:
        """A record's stratum is the class in its mask that is least frequent in the dataset."""
        return self.find_rarest_classes(map(_list_classes, values))

    def format_value(self, value: _MaskValue) -> str:
        """Lists the names of the classes in the mask, or the names of its files if it is unread."""
        if isinstance(value, MaskReference):
            return format_list(file.name for file in value.files) or "none"
        return ", ".join(self.classes[label] for label in _count_class_pixels(value)) or "none"

    def describe_feature(self) -> str:
        return "semantic segmentation; class counts are pixels"

    def to_tfds_feature(self) -> dict[str, Any]:
        image = {
            "shape": {"dimensions": ["-1", "-1", "1"]},
            "dtype": "uint8",
            "encodingFormat": "png",
            "useColormap": True,
            "label": {"numClasses": str(len(self.classes))},
        }
        return make_tfds_feature("labeled_image.LabeledImage", image=image)

    def serialize_values(self, values: np.ndarray) -> bytes:
        """Serializes the name, size and version of each mask file, and the encoding, without reading any pixels.

        Format 2 fixes the literals in the result, so they do not follow the names in the code.
        """
        file_versions = [[(file.name, file.size, file.version) for file in value.files] for value in values]
        encoding_text = ""
        if len(values):
            encoding = values[0].encoding
            encoding_text = (
                f"Coding(levels={encoding.levels!a}, colors={encoding.colors!a}, soft_edges={encoding.has_soft_edges})"
            )
        return f"({file_versions!a}, [{encoding_text}])".encode()

    def with_stats(self, stats: Mapping[str, Stats]) -> Self:
        """If `classes` is empty, also names the classes "0", "1", ... up to the largest index in `stats`."""
        max_label = max((label for split_stats in stats.values() for label in split_stats.counts), default=-1)
        classes = self.classes or tuple(str(label) for label in range(max_label + 1))
        return dataclasses.replace(self, stats=dict(stats), classes=classes)


def _read_upright_mask(file: MaskFile, encoding: MaskEncoding, geometry: Geometry, changes: list[str]) -> MaskImage:
    """Returns the file's class indices in the orientation of the upright image, and appends to `changes`."""
    try:
        mask = encoding.to_class_indices(file.read_mask(), changes)
    except BadImage as error:
        raise BadImage(f"has the mask {file.name}, which {error}", error.code) from None
    mask_size = mask.pixels.shape[:2]
    is_in_file_orientation = uses_file_orientation(mask_size, geometry, f"the mask {file.name}, which is")
    if geometry.orientation != UPRIGHT:
        changes.append("with a mask turned too" if is_in_file_orientation else "with a mask taken as upright already")
    if is_in_file_orientation:
        return MaskImage(apply_orientation(mask.pixels, geometry.orientation))
    return mask


def _merge_masks(first: MaskImage, second: MaskImage) -> MaskImage:
    """Returns the union of two masks whose background is class 0. Raises `BadImage` if their foregrounds disagree."""
    is_conflict = (first.pixels != second.pixels) & (first.pixels != 0) & (second.pixels != 0)
    if is_conflict.any():
        raise BadImage(
            "has several masks that assign different classes to the same pixel", RejectionCode.CONFLICTING_ANNOTATIONS
        )
    return MaskImage(np.maximum(first.pixels, second.pixels))


def _count_class_pixels(value: _MaskValue) -> Mapping[int, int]:
    """Returns the number of pixels by class index. The result is empty for an unread mask."""
    if isinstance(value, np.ndarray):
        return _drop_ignored(masks.count_values(value))
    return value.pixel_counts if isinstance(value, EncodedMask) else {}


def _list_classes(value: _MaskValue) -> list[int]:
    """Returns the classes in a mask. All unread masks count as class 0, so that they form one stratum."""
    if isinstance(value, MaskReference) and value.files:
        return [0]
    return list(_count_class_pixels(value))


def _drop_ignored(histogram: Mapping[int, int]) -> dict[int, int]:
    return {label: count for label, count in histogram.items() if label != IGNORE_INDEX}
