"""Computes each record's crop, resize, padding and flip once, so that its image and its targets get the same."""

from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from readers.decoding import RecordDecoder
from readers.options import LoadOptions
from readers.tfdata.augmentation import StatelessRandom, sample_crop_windows, sample_flips
from readers.tfdata.fields import RecordTensors
from schemas.images.geometry import Size
from schemas.manifest import Manifest


class GeometryTensors(NamedTuple):
    """The crop, resize, padding and flip of one record or of a chunk, applied in that order.

    Sizes are (height, width), and offsets are (y, x).
    """

    source_size: tf.Tensor  # int32
    window_offset: tf.Tensor  # float64: the top left corner of the crop window, in source pixels
    window_size: tf.Tensor  # float64
    scaled_size: tf.Tensor  # int32: the size to which the window is resized
    output_size: tf.Tensor  # int32: the size in which the resized window is centred
    is_flipped: tf.Tensor  # bool: whether the output is mirrored horizontally

    @property
    def leading_padding(self) -> tf.Tensor:
        """The padding at the top and on the left."""
        return (self.output_size - self.scaled_size) // 2


@dataclass(frozen=True)
class TransformSpec:
    """The geometric options of a pipeline, which are known when its graph is built."""

    output_shape: tuple[int | None, ...]  # HWC; None where it varies between records
    size: Size | None = None  # None if images are not resized
    fit: str = "stretch"
    random_crop: bool = False  # stretches a random window to `size`
    random_flip: bool = False

    @classmethod
    def from_options(cls, manifest: Manifest, options: LoadOptions) -> TransformSpec:
        random_flip = "flip" in options.augment
        if "crop" in options.augment:
            max_height, max_width, channels = manifest.largest_shape
            size = options.size or (max_height, max_width)
            return cls((*size, channels), size, random_crop=True, random_flip=random_flip)
        decoder = RecordDecoder.from_manifest(manifest, options.size, options.fit)
        resized_size = options.size if decoder.resize_options else None
        return cls(decoder.output_shape, resized_size, options.fit, random_flip=random_flip)

    @property
    def is_identity(self) -> bool:
        return not (self.size or self.random_flip)

    def compute_geometry(self, chunk: RecordTensors, random: StatelessRandom) -> GeometryTensors:
        """Takes a whole chunk, because that costs far less than running the same ops for each record."""
        if self.random_flip:
            is_flipped = sample_flips(chunk.global_index, random)
        else:
            is_flipped = tf.zeros_like(chunk.global_index, tf.bool)
        if not self.random_crop:
            return self._compute_centred_geometry(chunk.image_size, is_flipped)

        window_offset, window_size = sample_crop_windows(chunk.image_size, chunk.global_index, random)
        output_size = tf.zeros_like(chunk.image_size) + self.size
        return GeometryTensors(
            source_size=chunk.image_size,
            window_offset=tf.cast(window_offset, tf.float64),
            window_size=tf.cast(window_size, tf.float64),
            scaled_size=output_size,
            output_size=output_size,
            is_flipped=is_flipped,
        )

    def pad_and_flip(self, pixels: tf.Tensor, geometry: GeometryTensors, padding_value: float) -> tf.Tensor:
        """Applies the last two steps to one resized HWC image or raster."""
        if self.size and self.fit == "pad":
            trailing_padding = geometry.output_size - geometry.scaled_size - geometry.leading_padding
            spatial_paddings = tf.stack([geometry.leading_padding, trailing_padding], axis=1)
            paddings = tf.concat([spatial_paddings, [[0, 0]]], axis=0)
            pixels = tf.pad(pixels, paddings, constant_values=tf.cast(padding_value, pixels.dtype))
        if not self.random_flip:
            return pixels
        return tf.cond(geometry.is_flipped, lambda: tf.reverse(pixels, [1]), lambda: pixels)

    def _compute_centred_geometry(self, source_size: tf.Tensor, is_flipped: tf.Tensor) -> GeometryTensors:
        """`ImageOptions.compute_geometry` in TensorFlow ops. Both use float64, so they round alike."""
        float_source_size = tf.cast(source_size, tf.float64)
        window_size = float_source_size
        output_size = tf.zeros_like(source_size) + self.size if self.size else source_size
        scaled_size = output_size

        def compute_scale_factors() -> tf.Tensor:
            return tf.cast(output_size, tf.float64) / float_source_size

        def scale_source_size(scale: tf.Tensor) -> tf.Tensor:
            return tf.maximum(1, tf.cast(tf.round(float_source_size * scale), tf.int32))

        match self.fit if self.size else None:
            case "crop":
                scale = tf.reduce_max(compute_scale_factors(), axis=1, keepdims=True)
                window_size = tf.minimum(float_source_size, tf.cast(output_size, tf.float64) / scale)
            case "pad":
                scale = tf.reduce_min(compute_scale_factors(), axis=1, keepdims=True)
                scaled_size = scale_source_size(scale)
            case "shorter":
                scale = tf.reduce_max(compute_scale_factors(), axis=1, keepdims=True)
                scaled_size = output_size = scale_source_size(tf.minimum(scale, 1))  # never enlarges

        window_offset = (float_source_size - window_size) / 2
        return GeometryTensors(source_size, window_offset, window_size, scaled_size, output_size, is_flipped)
