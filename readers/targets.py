"""Interprets a feature's `FieldSpec`s without TensorFlow: the structure of its value, box formats and geometry."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from schemas.errors import check_choice
from schemas.features.base import Codec, Feature, FieldSpec, GeometryKind
from schemas.images import masks
from schemas.images.geometry import Geometry

MIN_BOX_SIDE_PIXELS = 1e-3  # a transformed box is kept only if both of its sides are longer
BOX_FORMATS = (
    "xyxy",
    "yxyx",
    "xywh",
    "center_xywh",
    "center_yxhw",
    "rel_xyxy",
    "rel_yxyx",
    "rel_xywh",
    "rel_center_xywh",
)


@dataclass(frozen=True)
class BoxFormat:
    """A convention for the four coordinates of a box, by its name in Keras."""

    name: str = "xyxy"

    def __post_init__(self) -> None:
        check_choice("box_format", self.name, BOX_FORMATS)

    @property
    def is_relative(self) -> bool:
        return self.name.startswith("rel_")

    @property
    def axes(self) -> list[int]:
        """The image axis along which each coordinate is measured: 0 for y, 1 for x."""
        return [1 if letter in "xw" else 0 for letter in self.name[-4:]]

    @property
    def conversion_matrix(self) -> np.ndarray:
        """The matrix `m` for which `[ymin, xmin, ymax, xmax] @ m` is the box in this format, in the same units."""
        min_corner, max_corner = np.eye(4, dtype=np.float32).reshape(2, 2, 4)
        first_pair = (min_corner + max_corner) / 2 if "center" in self.name else min_corner
        second_pair = max_corner - min_corner if "w" in self.name else max_corner
        return np.concatenate([first_pair[self.axes[:2]], second_pair[self.axes[2:]]]).T


def get_output_fields(feature: Feature) -> list[FieldSpec]:
    """Returns the fields that readers return: those with an `output_key`, or else the feature's only field."""
    fields = feature.field_specs
    return [field for field in fields if field.output_key] or list(fields)


def nest_fields(feature: Feature, values: Mapping[str, Any]) -> Any:
    """Returns the feature's value, a single array or a dict of them, from `values` by Example key."""
    values_by_output_key = {field.output_key: values[field.key] for field in get_output_fields(feature)}
    return values_by_output_key.get(None, values_by_output_key)


def flatten_fields(feature: Feature, value: Any) -> dict[str, Any]:
    """Returns the parts of the feature's value by Example key. This is the inverse of `nest_fields`."""
    return {field.key: value[field.output_key] if field.output_key else value for field in get_output_fields(feature)}


def get_instance_fields(box_field: FieldSpec, fields: Iterable[FieldSpec]) -> list[FieldSpec]:
    """Returns those of `fields` that have one row for each box of `box_field`, including `box_field` itself."""
    assert box_field.instance_group is not None, f"{box_field.key} has no instance_group"
    return [field for field in fields if field.instance_group == box_field.instance_group]


def has_geometry(feature: Feature, kind: GeometryKind) -> bool:
    return any(field.geometry_kind is kind for field in feature.field_specs)


def is_spatial(feature: Feature) -> bool:
    """Returns whether the feature's value changes when its image is cropped, resized, padded or flipped."""
    return any(field.geometry_kind is not GeometryKind.NONE for field in feature.field_specs)


def is_single_label(feature: Feature) -> bool:
    """Returns whether the feature's value is a single class index."""
    match feature.field_specs:
        case [FieldSpec(shape=(), codec=Codec.NONE, class_count=int())]:
            return True
    return False


def transform_value(feature: Feature, value: Any, geometry: Geometry) -> Any:
    """Transforms a decoded value to match its image after `geometry`."""
    if not (geometry.resizes and is_spatial(feature)):
        return value
    fields = get_output_fields(feature)
    values = flatten_fields(feature, value)
    for field in fields:
        match field.geometry_kind:
            case GeometryKind.RASTER:
                values[field.key] = masks.resize_mask(values[field.key], geometry)
            case GeometryKind.BOXES:
                boxes = _transform_boxes(values[field.key], geometry)
                values[field.key] = boxes
                has_area = (boxes[:, 2:] - boxes[:, :2] > MIN_BOX_SIDE_PIXELS).all(axis=1)
                for instance_field in get_instance_fields(field, fields):
                    values[instance_field.key] = values[instance_field.key][has_area]
    return nest_fields(feature, values)


def _transform_boxes(boxes: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Transforms rows of (xmin, ymin, xmax, ymax) in pixels, and clips them to the output image."""
    x, y = boxes.reshape(-1, 2).T.astype(np.float64)
    transformed_coordinates = geometry.transform_point(y, x)  # type: ignore[arg-type]  # it also takes arrays
    yx_points = np.transpose(transformed_coordinates).clip(0, geometry.output_size)
    return yx_points[:, ::-1].reshape(-1, 4).astype(np.float32)
