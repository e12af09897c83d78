"""Decodes, crops, resizes and scales images with TensorFlow ops."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from readers.decoding import PixelScaling, get_black_level
from readers.tfdata.augmentation import StatelessRandom
from readers.tfdata.fields import RecordTensors
from readers.tfdata.geometry import GeometryTensors, TransformSpec
from schemas.images.codecs import jpeg
from schemas.manifest import Manifest

_DCT_METHOD = "INTEGER_ACCURATE"  # as in `records` and `convert`; TensorFlow's default differs by a few levels
_JPEG_SIGNATURE = b"\xff\xd8"


class DecodePlan(NamedTuple):
    """A record with the parameters that were computed for its whole chunk. They are None for the identity transform."""

    record: RecordTensors
    geometry: GeometryTensors | None
    ratio_index: tf.Tensor | None  # the JPEG decoder downscales by 2**ratio_index


@dataclass(frozen=True)
class ImageDecoder:
    """Builds the ops that decode and transform the images of one dataset."""

    encodings: frozenset[str]  # all that occur in the dataset
    dtype: tf.DType
    channels: int
    black_level: float

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> ImageDecoder:
        return cls(
            encodings=frozenset(encoding for shard in manifest.shards for encoding in shard.encodings),
            dtype=tf.as_dtype(manifest.dtype),
            channels=manifest.largest_shape[2],
            black_level=get_black_level(manifest),
        )

    def plan_chunk(self, chunk: RecordTensors, spec: TransformSpec, random: StatelessRandom) -> DecodePlan:
        if spec.is_identity:
            return DecodePlan(chunk, None, None)
        geometry = spec.compute_geometry(chunk, random)
        return DecodePlan(chunk, geometry, self._select_ratio_indices(chunk.image, geometry))

    def decode_and_transform(self, plan: DecodePlan, spec: TransformSpec) -> RecordTensors:
        """Returns one record with its transformed pixels, in the stored dtype."""
        record, geometry, ratio_index = plan
        if geometry is None:
            pixels = self._decode_image(record.image, record.image_size)
            return record._replace(image=tf.ensure_shape(pixels, spec.output_shape))

        if spec.random_crop:
            pixels = self._round_to_dtype(self._decode_random_crop(record.image, geometry, ratio_index))
        elif spec.size:
            pixels = self._round_to_dtype(self._decode_and_resize(record.image, geometry, ratio_index))
        else:
            pixels = self._decode_image(record.image, geometry.source_size)
        pixels = spec.pad_and_flip(pixels, geometry, self.black_level)
        return record._replace(image=tf.ensure_shape(pixels, spec.output_shape), image_size=geometry.output_size)

    def _decode_image(self, image: tf.Tensor, size: tf.Tensor, ratio: int = 1) -> tf.Tensor:
        """Returns HWC pixels. `image` may be decoded already. A JPEG is downscaled by `ratio`."""
        if image.dtype != tf.string:
            return image
        if "raw" in self.encodings:
            return decode_raw_pixels(image, [size[0], size[1], self.channels], self.dtype)
        if "jpeg" in self.encodings:  # this op also decodes an 8-bit PNG
            return tf.io.decode_jpeg(image, self.channels, ratio, dct_method=_DCT_METHOD)
        return tf.io.decode_png(image, self.channels, self.dtype)

    def _may_be_jpeg(self, image: tf.Tensor) -> bool:
        return image.dtype == tf.string and "jpeg" in self.encodings

    def _select_ratio_indices(self, images: tf.Tensor, geometry: GeometryTensors) -> tf.Tensor:
        """Applies the converter's rule for downscaled JPEG decoding to a chunk. Other encodings get index 0."""
        window_size = tf.cast(geometry.window_size, tf.float32)
        ratios = window_size / tf.cast(geometry.scaled_size, tf.float32)
        min_ratio = tf.reduce_min(ratios, axis=1)
        mean_ratio = tf.sqrt(tf.reduce_prod(ratios, axis=1))
        max_factor = tf.where(
            tf.reduce_prod(window_size, axis=1) >= jpeg.MIN_CAMERA_PIXELS,
            tf.minimum(min_ratio / jpeg.CAMERA_SHRINK_MARGIN, mean_ratio / jpeg.CAMERA_MEAN_SHRINK_MARGIN),
            min_ratio / jpeg.SHRINK_MARGIN,
        )
        max_factor = tf.minimum(max_factor, tf.reduce_min(window_size, axis=1) / jpeg.MIN_SHRUNK_SIDE)
        indices = tf.reduce_sum(tf.cast(max_factor[:, None] >= jpeg.SHRINK_FACTORS[1:], tf.int32), axis=1)
        if not self._may_be_jpeg(images):
            return tf.zeros_like(indices)
        return indices * tf.cast(_is_jpeg(images), tf.int32)

    def _switch_on_ratio(
        self, image: tf.Tensor, ratio_index: tf.Tensor, decode: Callable[[int], tf.Tensor]
    ) -> tf.Tensor:
        """Returns `decode(ratio)`. The JPEG ops take their ratio as a constant, so each ratio has a branch."""
        if not self._may_be_jpeg(image):
            return decode(1)
        return tf.switch_case(ratio_index, [functools.partial(decode, ratio) for ratio in jpeg.SHRINK_FACTORS])

    def _decode_and_resize(self, image: tf.Tensor, geometry: GeometryTensors, ratio_index: tf.Tensor) -> tf.Tensor:
        """Resizes with an antialiased bilinear filter, as `convert` does. The window may have fractional bounds."""
        decode = functools.partial(self._decode_image, image, geometry.source_size)
        pixels = self._switch_on_ratio(image, ratio_index, decode)
        scale = tf.cast(geometry.scaled_size, tf.float32) / tf.cast(geometry.window_size, tf.float32)
        return tf.raw_ops.ScaleAndTranslate(
            images=_to_resize_input(pixels),
            size=geometry.scaled_size,
            scale=scale * tf.gather(tf.constant(jpeg.SHRINK_FACTORS, tf.float32), ratio_index),
            translation=-tf.cast(geometry.window_offset, tf.float32) * scale,
            kernel_type="triangle",
        )[0]

    def _decode_random_crop(self, image: tf.Tensor, geometry: GeometryTensors, ratio_index: tf.Tensor) -> tf.Tensor:
        """Decodes and resizes the window. Area averaging costs half as much as an antialiased bilinear filter."""
        window_size = tf.cast(geometry.window_size, tf.int32)
        window = tf.concat([tf.cast(geometry.window_offset, tf.int32), window_size], axis=0)
        images = _to_resize_input(self._decode_window(image, window, geometry.source_size, ratio_index))
        size = geometry.scaled_size
        downscale = functools.partial(tf.raw_ops.ResizeArea, images=images, size=size)
        upscale = functools.partial(tf.raw_ops.ResizeBilinear, images=images, size=size, half_pixel_centers=True)
        return tf.squeeze(tf.cond(tf.reduce_any(window_size > size), downscale, upscale), axis=0)

    def _decode_window(
        self, image: tf.Tensor, window: tf.Tensor, source_size: tf.Tensor, ratio_index: tf.Tensor
    ) -> tf.Tensor:
        """Returns the pixels of `window`, which is (top, left, height, width). Of a JPEG, only those are decoded."""

        def decode_jpeg_at_ratio(ratio: int) -> tf.Tensor:
            return tf.io.decode_and_crop_jpeg(image, window // ratio, self.channels, ratio, dct_method=_DCT_METHOD)

        def decode_jpeg_window() -> tf.Tensor:
            return self._switch_on_ratio(image, ratio_index, decode_jpeg_at_ratio)

        def decode_and_slice() -> tf.Tensor:
            top, left, height, width = tf.unstack(window)
            return tf.slice(self._decode_image(image, source_size), [top, left, 0], [height, width, self.channels])

        if not self._may_be_jpeg(image):
            return decode_and_slice()
        if self.encodings == {"jpeg"}:
            return decode_jpeg_window()
        return tf.cond(_is_jpeg(image), decode_jpeg_window, decode_and_slice)

    def _round_to_dtype(self, pixels: tf.Tensor) -> tf.Tensor:
        """Converts resized float32 pixels to the stored dtype."""
        if self.dtype.is_unsigned:
            return tf.cast(pixels + 0.5, self.dtype)  # several times faster than `rint`
        return tf.cast(pixels if self.dtype.is_floating else tf.math.rint(pixels), self.dtype)


def scale_pixels(pixels: tf.Tensor, scaling: PixelScaling) -> tf.Tensor:
    """Converts one image or a batch from stored values to float32."""
    if pixels.dtype == tf.uint8:
        # This op casts, multiplies and adds in one pass, which halves the cost of a cached batch.
        max_value = scaling.offset + 255 * scaling.factor
        pixels = tf.quantization.dequantize(tf.bitcast(pixels, tf.quint8), scaling.offset, max_value)
    else:
        pixels = tf.cast(pixels, tf.float32) * scaling.factor + scaling.offset
    return tf.clip_by_value(pixels, 0, 1) if scaling.clips_to_unit_range else pixels


def decode_raw_pixels(data: tf.Tensor, shape: list[Any], dtype: tf.DType) -> tf.Tensor:
    """Decodes one raw image or several. It goes through uint8, because `decode_raw` supports only some dtypes."""
    byte_values = tf.io.decode_raw(data, tf.uint8)
    if dtype.size == 1:
        return tf.cast(tf.reshape(byte_values, shape), dtype)
    return tf.bitcast(tf.reshape(byte_values, [*shape, dtype.size]), dtype)


def _is_jpeg(images: tf.Tensor) -> tf.Tensor:
    return tf.strings.substr(images, 0, len(_JPEG_SIGNATURE)) == _JPEG_SIGNATURE


def _to_resize_input(pixels: tf.Tensor) -> tf.Tensor:
    """Returns a batch of one image, in a dtype that every resize op accepts."""
    return tf.expand_dims(pixels if pixels.dtype == tf.uint8 else tf.cast(pixels, tf.float32), 0)
