"""Keeps rasters and boxes aligned with their image. In the pipeline, only this module interprets `GeometryKind`."""

from collections.abc import Sequence

import tensorflow as tf

from readers.targets import MIN_BOX_SIDE_PIXELS, BoxFormat, get_instance_fields
from readers.tfdata.fields import RecordTensors
from readers.tfdata.geometry import GeometryTensors, TransformSpec
from schemas.features.base import FieldSpec, GeometryKind


def transform_fields(
    record: RecordTensors, fields: Sequence[FieldSpec], geometry: GeometryTensors | None, spec: TransformSpec
) -> RecordTensors:
    """Applies `geometry` to the decoded fields of one record, whose image is already transformed.

    `geometry` is None if `spec` is the identity. Boxes keep their stored format.
    """
    values = dict(record.values)
    for field in fields:
        match field.geometry_kind:
            case GeometryKind.RASTER:
                raster = values[field.key]
                if geometry is not None:
                    raster = _transform_raster(raster, field.padding, geometry, spec)
                values[field.key] = tf.ensure_shape(raster, [*spec.output_shape[:2], 1])
            case GeometryKind.BOXES:
                if geometry is not None:
                    values[field.key] = _transform_boxes(values[field.key], geometry)
                # This also drops the rows that padded the record within its chunk, because they have no area.
                kept_indices = _find_boxes_with_area(values[field.key], record.image_size)
                for instance_field in get_instance_fields(field, fields):
                    values[instance_field.key] = tf.gather(values[instance_field.key], kept_indices)
    return record._replace(values=values)


def convert_boxes(record: RecordTensors, fields: Sequence[FieldSpec], box_format: BoxFormat) -> RecordTensors:
    """Converts the boxes of one record from the stored format to `box_format`. Without boxes, a batch is accepted."""
    values = {}
    for field in _filter_fields(fields, GeometryKind.BOXES):
        scale = 1.0 if box_format.is_relative else tf.cast(tf.tile(record.image_size, [2]), tf.float32)
        values[field.key] = tf.matmul(record.values[field.key] * scale, box_format.conversion_matrix)
    return record.with_values(values)


def adjust_to_padded_batch(batch: RecordTensors, fields: Sequence[FieldSpec], box_format: BoxFormat) -> RecordTensors:
    """Makes relative boxes relative to the padded images.

    Boxes in pixels need no change, because a batch pads its images at the bottom and on the right.
    """
    if not box_format.is_relative:
        return batch
    values = {}
    for field in _filter_fields(fields, GeometryKind.BOXES):
        boxes = batch.values[field.key]
        size_fractions = tf.cast(batch.image_size / tf.shape(batch.image)[1:3], boxes.dtype)
        coordinate_factors = tf.gather(size_fractions, box_format.axes, axis=1)[:, None]
        is_padding = tf.reduce_all(boxes == field.padding, axis=2, keepdims=True)
        values[field.key] = tf.where(is_padding, boxes, boxes * coordinate_factors)
    return batch.with_values(values)


def erase_static_size(record: RecordTensors, fields: Sequence[FieldSpec]) -> RecordTensors:
    """Makes the static height and width of one record's image and rasters unknown.

    `Dataset.ragged_batch` makes only unknown dimensions ragged.
    """

    def erase_size(pixels: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.PlaceholderWithDefault(input=pixels, shape=[None, None, *pixels.shape[2:]])

    rasters = {field.key: erase_size(record.values[field.key]) for field in _filter_fields(fields, GeometryKind.RASTER)}
    return record._replace(image=erase_size(record.image)).with_values(rasters)


def _filter_fields(fields: Sequence[FieldSpec], kind: GeometryKind) -> list[FieldSpec]:
    return [field for field in fields if field.geometry_kind is kind]


def _transform_raster(
    raster: tf.Tensor, padding_value: int, geometry: GeometryTensors, spec: TransformSpec
) -> tf.Tensor:
    """Each output pixel takes the value under its centre, as in `schemas.images.masks.resize_mask`."""
    if spec.size:
        plane = raster[..., 0]
        strides = geometry.window_size / tf.cast(geometry.scaled_size, tf.float64)
        for axis in (0, 1):
            centres = tf.cast(tf.range(geometry.scaled_size[axis]), tf.float64) + 0.5
            source_indices = tf.cast(geometry.window_offset[axis] + centres * strides[axis], tf.int32)
            plane = tf.gather(plane, source_indices, axis=axis)
        raster = plane[..., None]
    return spec.pad_and_flip(raster, geometry, padding_value)


def _transform_boxes(boxes: tf.Tensor, geometry: GeometryTensors) -> tf.Tensor:
    """Maps relative (ymin, xmin, ymax, xmax) from the source to the output image, clipped to the crop window."""
    source_points = tf.cast(tf.reshape(boxes, [-1, 2]), tf.float64) * tf.cast(geometry.source_size, tf.float64)
    window_fractions = tf.clip_by_value((source_points - geometry.window_offset) / geometry.window_size, 0, 1)
    scaled_points = window_fractions * tf.cast(geometry.scaled_size, tf.float64)
    output_points = scaled_points + tf.cast(geometry.leading_padding, tf.float64)
    output_fractions = output_points / tf.cast(geometry.output_size, tf.float64)
    boxes = tf.cast(tf.reshape(output_fractions, [-1, 4]), tf.float32)
    # (ymin, 1 - xmax, ymax, 1 - xmin)
    flipped_boxes = tf.gather(boxes, [0, 3, 2, 1], axis=1) * [1, -1, 1, -1] + [0, 1, 0, 1]
    return tf.where(geometry.is_flipped, flipped_boxes, boxes)


def _find_boxes_with_area(boxes: tf.Tensor, image_size: tf.Tensor) -> tf.Tensor:
    """Returns the row indices of the relative `boxes` whose sides both exceed `MIN_BOX_SIDE_PIXELS`."""
    sides = (boxes[:, 2:] - boxes[:, :2]) * tf.cast(image_size, tf.float32)
    return tf.where(tf.reduce_all(sides > MIN_BOX_SIDE_PIXELS, axis=1))[:, 0]
