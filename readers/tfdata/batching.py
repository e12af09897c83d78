"""Batches and pads records, and gives each element of `load` its structure: (inputs, target, extras)."""

from typing import Any

import tensorflow as tf

from readers.decoding import RecordDecoder, get_black_level
from readers.options import LoadOptions
from readers.targets import BoxFormat, get_output_fields, nest_fields
from readers.tfdata import spatial_fields
from readers.tfdata.fields import ID_FIELD, RecordTensors, cast_to_output_dtypes, get_padding_value
from readers.tfdata.images import scale_pixels
from readers.tfdata.internals import make_map_function
from schemas.errors import UsageError
from schemas.features.base import FieldSpec
from schemas.images import limits
from schemas.manifest import Manifest


class Batcher:
    """Builds the elements that the options ask for. `fields` are those that must be parsed for them."""

    def __init__(self, manifest: Manifest, options: LoadOptions) -> None:
        self._manifest = manifest
        self._options = options
        self._box_format = options.box_format or BoxFormat()
        self._target = manifest.schema.target
        requested_names = {*options.inputs, *options.extras}
        self._columns = [feature for feature in manifest.schema.columns if feature.name in requested_names]

        features = [self._target, *self._columns] if options.label_mode else self._columns
        self.fields: list[FieldSpec] = [field for feature in features for field in get_output_fields(feature)]
        if "id" in requested_names:
            self.fields.append(ID_FIELD)

    def convert_to_output_format(self, record: RecordTensors) -> RecordTensors:
        """Scales the pixels, casts the fields and converts the boxes of one record, or of a batch without boxes."""
        if self._options.scaling:
            record = record._replace(image=scale_pixels(record.image, self._options.scaling))
        record = cast_to_output_dtypes(record, self.fields)
        return spatial_fields.convert_boxes(record, self.fields, self._box_format)

    def batch_records(self, records: tf.data.Dataset) -> tf.data.Dataset:
        """Returns the elements for single `records` that are in the output format."""
        batch_size = self._options.batch_size
        if batch_size is None:
            batches = records
        elif self._options.ragged:
            batches = self._batch_ragged(records, batch_size)
        elif all(spec.shape.is_fully_defined() for spec in tf.nest.flatten(records.element_spec)):
            batches = records.batch(batch_size, self._options.drop_remainder)
        else:
            batches = self._batch_padded(records, batch_size)
        return batches.map(make_map_function(self._build_element))

    def finish_batch(self, batch: RecordTensors) -> Any:
        """Returns the element for records that were batched before their conversion to the output format.

        With `drop_remainder`, this declares the static batch size, and the caller must drop an incomplete last batch.
        """
        batch = self.convert_to_output_format(batch)
        static_batch_size = self._options.batch_size if self._options.drop_remainder else None
        for tensor in tf.nest.flatten(batch):
            tensor.set_shape([static_batch_size, *tensor.shape[1:]])
        return self._build_element(batch)

    def _batch_ragged(self, records: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
        records = records.map(make_map_function(lambda record: spatial_fields.erase_static_size(record, self.fields)))
        return records.ragged_batch(batch_size, self._options.drop_remainder)

    def _batch_padded(self, records: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
        def adjust_boxes(batch: RecordTensors) -> RecordTensors:
            return spatial_fields.adjust_to_padded_batch(batch, self.fields, self._box_format)

        self._check_padded_batch_bytes(records.element_spec.image, batch_size)
        batches = records.padded_batch(
            batch_size,
            padding_values=self._get_padding_values(records.element_spec),
            drop_remainder=self._options.drop_remainder,
        )
        return batches.map(make_map_function(adjust_boxes))

    def _check_padded_batch_bytes(self, image_spec: tf.TensorSpec, batch_size: int) -> None:
        """Raises `UsageError` if padding images to the largest one could exhaust the memory during training."""
        if image_spec.shape.is_fully_defined():
            return
        max_shape = RecordDecoder.from_manifest(self._manifest, self._options.size, self._options.fit).max_output_shape
        if limits.is_too_large_to_pad(max_shape, batch_size, image_spec.dtype.size):
            raise UsageError(
                f"Images in {self._manifest.name} reach {max_shape[0]} x {max_shape[1]}, so a padded batch of "
                f"{batch_size} could take over {limits.MAX_PADDED_BATCH_BYTES / 1e9:g} GB. Pass size=, as in size=224, "
                "with a fit other than 'shorter', or batch_size=None.",
                "padded_batch_too_large",
            )

    def _get_padding_values(self, record_spec: RecordTensors) -> RecordTensors:
        scaling = self._options.scaling
        black_level = scaling.black_level if scaling else get_black_level(self._manifest)
        return RecordTensors(
            image=tf.cast(black_level, record_spec.image.dtype),
            image_size=tf.constant(0, tf.int32),
            global_index=tf.constant(0, tf.int64),
            values={field.key: get_padding_value(field, record_spec.values[field.key].dtype) for field in self.fields},
        )

    def _build_element(self, record: RecordTensors) -> Any:
        """Returns (inputs, target, extras) without the parts that were not requested. Inputs alone are no tuple."""
        height, width = tf.unstack(tf.cast(record.image_size, tf.int64), axis=-1)
        columns = {"height": height, "width": width, **record.values}
        columns |= {feature.name: nest_fields(feature, record.values) for feature in self._columns}

        inputs = record.image
        if self._options.inputs:
            inputs = {"image": record.image} | {name: columns[name] for name in self._options.inputs}
        parts = [inputs]
        if self._options.label_mode:
            parts.append(self._build_target(record))
        if self._options.extras:
            parts.append({name: columns[name] for name in self._options.extras})
        return tuple(parts) if len(parts) > 1 else inputs

    def _build_target(self, record: RecordTensors) -> Any:
        value = nest_fields(self._target, record.values)
        match self._options.label_mode:
            case "one_hot":
                (label_field,) = self._target.field_specs
                return tf.one_hot(value, label_field.class_count)
            case "binary":
                return tf.cast(value, tf.float32)[..., None]
        return value
