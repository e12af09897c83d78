"""The object detection feature: a bounding box and a class for each object in an image."""

import math
import struct
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from schemas import example, naming
from schemas.errors import BadImage, RejectionCode
from schemas.example import EncodedField, StoredRecord
from schemas.features.base import (
    NO_CLASS,
    Feature,
    FieldSpec,
    GeometryKind,
    GeometryResult,
    Stats,
    Values,
    make_tfds_class_label,
    make_tfds_feature,
    make_tfds_scalar,
    make_tfds_sequence,
)
from schemas.images.geometry import UPRIGHT, Geometry, Size, orient_point, swaps_axes, uses_file_orientation

type Corners = tuple[float, float, float, float]  # xmin, ymin, xmax, ymax

_BOX_STRUCT = struct.Struct("<4di??")  # corners, label, is_crowd, difficult
_SWAP_X_AND_Y = (1, 0, 3, 2)  # converts between `Corners` and the stored order: ymin, xmin, ymax, xmax

# How far a box may extend beyond the image, as a fraction of the image's side. Some annotation tools include the
# hidden part of an object that the image border truncates.
_MAX_OVERHANG_FRACTION = 0.5
_TOLERANCE_PIXELS = 1e-3  # a box side or an overhang up to this length is a rounding error


class Box(NamedTuple):
    corners: Corners
    label: int
    is_crowd: bool = False
    difficult: bool = False


class PackedBoxes(NamedTuple):
    """The boxes of one image, packed into bytes because a dataset can have millions of them.

    Attributes:
        packed: The concatenated boxes.
        size: The size of the image that was annotated, if the annotation declares it.
        relative: Whether coordinates are in [0, 1] instead of in pixels.
        ignores_exif: Whether coordinates refer to the pixels before EXIF orientation, unless `size` proves otherwise.
    """

    packed: bytes = b""
    size: Size | None = None
    relative: bool = False
    ignores_exif: bool = False

    @classmethod
    def from_boxes(cls, boxes: Iterable[Box], size: Size | None = None, relative: bool = False) -> PackedBoxes:
        rows = [_BOX_STRUCT.pack(*corners, label, is_crowd, difficult) for corners, label, is_crowd, difficult in boxes]
        return cls(b"".join(rows), size, relative)

    def unpack_boxes(self) -> list[Box]:
        return [Box(row[:4], *row[4:]) for row in _BOX_STRUCT.iter_unpack(self.packed)]


type _BoxesValue = PackedBoxes | dict[str, np.ndarray]  # the dict is the decoded form


@dataclass(frozen=True)
class BoxesFeature(Feature):
    """Object detection. Boxes are stored as in TFDS: (ymin, xmin, ymax, xmax), relative to the stored image."""

    depends_on_image: ClassVar[bool] = True

    kind: str = field(default="boxes", kw_only=True)
    name: str = "objects"

    @property
    def field_specs(self) -> Sequence[FieldSpec]:
        return [
            FieldSpec(
                f"{self.name}/bbox",
                "float32",
                (None, 4),
                padding=-1,
                geometry_kind=GeometryKind.BOXES,
                instance_group=self.name,
                output_key="boxes",
            ),
            FieldSpec(
                f"{self.name}/label",
                "int64",
                (None,),
                padding=NO_CLASS,
                instance_group=self.name,
                class_count=len(self.classes),
                output_key="labels",
                output_dtype="int32",
            ),
            FieldSpec(f"{self.name}/is_crowd", "int64", (None,), instance_group=self.name),
            FieldSpec(f"{self.name}/difficult", "int64", (None,), instance_group=self.name),
        ]

    def apply_geometry(self, value: PackedBoxes, geometry: Geometry) -> GeometryResult:
        """Clips, orients and transforms each box, and drops those without area. The result is relative."""
        annotated_size, uses_file_orientation = _find_annotated_size(value, geometry)
        is_image_reoriented = geometry.orientation != UPRIGHT
        is_resized = geometry.resizes
        y_factor = 1 / geometry.output_size[0]
        x_factor = 1 / geometry.output_size[1]

        boxes = []
        changes = []
        for annotated_corners, label, is_crowd, difficult in value.unpack_boxes():
            if value.relative:
                annotated_corners = _scale_corners(annotated_corners, *annotated_size)
            overhang_pixels = _measure_overhang(annotated_corners, annotated_size)
            corners = _clip_corners(annotated_corners, annotated_size)
            if corners is None:
                changes.append("boxes without area dropped")
                continue
            if overhang_pixels > _TOLERANCE_PIXELS:
                changes.append("boxes clipped to the image")
            if is_image_reoriented and uses_file_orientation:
                corners = _orient_corners(corners, geometry)
            if is_resized:
                corners = _transform_corners(corners, geometry)
            if corners is None:
                changes.append("boxes outside the crop dropped")
                continue
            boxes.append(Box(_scale_corners(corners, y_factor, x_factor), label, is_crowd, difficult))

        if value.packed and is_image_reoriented:
            changes.append("with boxes turned too" if uses_file_orientation else "with boxes taken as upright already")
        return GeometryResult(PackedBoxes.from_boxes(boxes, relative=True), changes)

    def encode_value(self, value: PackedBoxes) -> tuple[EncodedField, ...]:
        boxes = value.unpack_boxes()
        coordinates = [box.corners[index] for box in boxes for index in _SWAP_X_AND_Y]
        return (
            example.encode_floats(f"{self.name}/bbox", coordinates),
            example.encode_integers(f"{self.name}/label", [box.label for box in boxes]),
            example.encode_integers(f"{self.name}/is_crowd", [box.is_crowd for box in boxes]),
            example.encode_integers(f"{self.name}/difficult", [box.difficult for box in boxes]),
        )

    def decode_value(self, record: StoredRecord) -> dict[str, np.ndarray]:
        """Returns "boxes" as (xmin, ymin, xmax, ymax) in pixels, and "labels"."""
        labels = np.array(record.get_integers(f"{self.name}/label"), np.int32)
        stored_boxes = np.array(record.get_floats(f"{self.name}/bbox"), np.float32).reshape(len(labels), 4)
        height, width, _ = record.shape
        boxes = stored_boxes[:, _SWAP_X_AND_Y] * np.array([width, height, width, height], np.float32)
        return {"boxes": boxes, "labels": labels}

    def compute_stats(self, values: Values) -> Stats:
        return Stats.from_class_lists(map(_get_labels, values))

    def get_strata(self, values: Values) -> np.ndarray:
        """A record's stratum is the class among its boxes that is least frequent in the dataset."""
        return self.find_rarest_classes(map(_get_labels, values))

    def serialize_values(self, values: np.ndarray) -> bytes:
        """Serializes each image's boxes and their coordinate system.

        Format 2 fixes the literals in the result, so they do not follow the names in the code.
        """
        texts = [
            f"Objects(packed={value.packed!a}, size={value.size}, relative={value.relative}, "
            f"on_file_pixels={value.ignores_exif})"
            for value in values
        ]
        return f"[{', '.join(texts)}]".encode()

    def format_value(self, value: _BoxesValue) -> str:
        counts = Counter(_get_labels(value))
        return ", ".join(f"{counts[label]} {self.classes[label]}" for label in sorted(counts)) or "no objects"

    def describe_feature(self) -> str:
        return "object detection; class counts are objects"

    def to_tfds_feature(self) -> dict[str, Any]:
        bounding_box = {"shape": {"dimensions": ["4"]}, "dtype": "float32", "bboxFormat": "REL_YXYX"}
        features = {
            "bbox": make_tfds_feature("bounding_boxes.BBoxFeature", boundingBox=bounding_box),
            "label": make_tfds_class_label(len(self.classes)),
            "is_crowd": make_tfds_scalar("bool"),
            "difficult": make_tfds_scalar("bool"),
        }
        return make_tfds_sequence(make_tfds_feature("features_dict.FeaturesDict", featuresDict={"features": features}))

    def get_tfds_files(self) -> dict[str, str]:
        return {f"{self.name}-label{naming.TFDS_CLASSES_SUFFIX}": "\n".join(self.classes)}


def _get_labels(value: _BoxesValue) -> list[int]:
    if isinstance(value, PackedBoxes):
        return [row[4] for row in _BOX_STRUCT.iter_unpack(value.packed)]
    return value["labels"].tolist()


def _find_annotated_size(value: PackedBoxes, geometry: Geometry) -> tuple[Size, bool]:
    """Returns the image size that the coordinates refer to, and whether it is that before EXIF orientation.

    Raises `BadImage` if the annotation declares a size that fits the image in neither orientation.
    """
    upright_size = geometry.source_size
    if value.ignores_exif and (value.relative or not value.size):
        file_size = upright_size[::-1] if swaps_axes(geometry.orientation) else upright_size
        if value.size == upright_size and upright_size != file_size:
            return upright_size, False
        return file_size, True
    annotated_size = value.size or upright_size
    return annotated_size, uses_file_orientation(annotated_size, geometry, "an annotation")


def _measure_overhang(corners: Corners, size: Size) -> float:
    """Returns how many pixels a box extends beyond an image of `size`.

    Raises `BadImage` if the box is so far outside that it cannot have been annotated on that image.
    """
    xmin, ymin, xmax, ymax = corners
    height, width = size
    x_overhang = max(-xmin, xmax - width)
    y_overhang = max(-ymin, ymax - height)
    distance_to_image = max(-xmax, xmin - width, -ymax, ymin - height)
    if (
        distance_to_image > 1
        or x_overhang > _MAX_OVERHANG_FRACTION * width
        or y_overhang > _MAX_OVERHANG_FRACTION * height
        or math.isnan(sum(corners))
    ):
        raise BadImage(
            f"has a box far outside its {width} x {height} pixels: from {xmin:g}, {ymin:g} to {xmax:g}, {ymax:g}",
            RejectionCode.BOX_OUTSIDE_IMAGE,
        )
    return max(x_overhang, y_overhang)


def _clip_corners(corners: Corners, size: Size) -> Corners | None:
    """Clips a box to an image of `size`. Returns None if no area remains."""
    height, width = size
    xmin = max(corners[0], 0)
    ymin = max(corners[1], 0)
    xmax = min(corners[2], width)
    ymax = min(corners[3], height)
    if xmax - xmin > _TOLERANCE_PIXELS and ymax - ymin > _TOLERANCE_PIXELS:
        return xmin, ymin, xmax, ymax
    return None


def _orient_corners(corners: Corners, geometry: Geometry) -> Corners:
    """Maps a box from the file's pixels to the upright image."""
    xmin, ymin, xmax, ymax = corners
    y1, x1 = orient_point(ymin, xmin, geometry.source_size, geometry.orientation)
    y2, x2 = orient_point(ymax, xmax, geometry.source_size, geometry.orientation)
    return min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)


def _transform_corners(corners: Corners, geometry: Geometry) -> Corners | None:
    """Maps a box from the upright image to the stored image. Returns None if the crop removes it."""
    xmin, ymin, xmax, ymax = corners
    top, left = geometry.transform_point(ymin, xmin)
    bottom, right = geometry.transform_point(ymax, xmax)
    return _clip_corners((left, top, right, bottom), geometry.output_size)


def _scale_corners(corners: Corners, y_factor: float, x_factor: float) -> Corners:
    xmin, ymin, xmax, ymax = corners
    return xmin * x_factor, ymin * y_factor, xmax * x_factor, ymax * y_factor
