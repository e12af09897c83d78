"""Random augmentation: stateless random numbers, the sampling of flips and crops, and the user's `transform`."""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from readers.targets import flatten_fields, nest_fields
from readers.tfdata.fields import RecordTensors
from schemas.errors import UsageError
from schemas.features.base import Feature

_FLOAT32_STEPS = 2**24  # float32 represents this many equally spaced values in [0, 1)

# Inception's random resized crop, as torchvision samples it
_MIN_CROP_AREA_FRACTION = 0.08
_MAX_CROP_ASPECT_RATIO = 4 / 3
_CROP_ATTEMPTS = 10


class StatelessRandom(NamedTuple):
    """Random numbers that are a hash of the seed, a stream name, the epoch and the record's index in the dataset.

    So they are the same in every process, in any reading order, and after a checkpoint is restored.
    """

    seed: int
    epoch: tf.Tensor

    def sample_integers(self, stream: str, global_indices: tf.Tensor, count: int) -> tf.Tensor:
        """Returns `count` int64 values for each record, with shape (records, count)."""
        stream_key = tf.strings.join([f"{self.seed} {stream} ", tf.as_string(self.epoch)])
        stream_offset = tf.bitcast(tf.fingerprint(tf.expand_dims(stream_key, 0)), tf.int64)
        counters = tf.reshape(stream_offset + tf.expand_dims(global_indices, -1) * count + np.arange(count), [-1])
        return tf.reshape(tf.bitcast(tf.fingerprint(counters), tf.int64), [-1, count])

    def sample_uniform(self, stream: str, global_indices: tf.Tensor, count: int) -> tf.Tensor:
        """Returns `count` float32 values in [0, 1) for each record, with shape (records, count)."""
        integers = self.sample_integers(stream, global_indices, count)
        return tf.cast(integers % _FLOAT32_STEPS, tf.float32) / _FLOAT32_STEPS

    def get_epoch_seed(self) -> tf.Tensor:
        """Returns a seed for TensorFlow's stateless ops that is constant within the epoch."""
        return tf.stack([tf.constant(self.seed, tf.int64), self.epoch])


def sample_flips(global_indices: tf.Tensor, random: StatelessRandom) -> tf.Tensor:
    """Returns whether to flip each record."""
    return random.sample_uniform("flip", global_indices, 1)[:, 0] < 0.5


def sample_crop_windows(
    image_sizes: tf.Tensor, global_indices: tf.Tensor, random: StatelessRandom
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the top left corner and the size of a random window for each record, as float32 whole pixels.

    The window is the first attempt that fits in the image. If none does, it is the largest centred window whose aspect
    ratio is allowed.
    """
    samples = random.sample_uniform("crop", global_indices, 2 * _CROP_ATTEMPTS + 2)
    area_samples, aspect_samples, offset_samples = tf.split(samples, [_CROP_ATTEMPTS, _CROP_ATTEMPTS, 2], axis=1)
    sizes = tf.cast(image_sizes, tf.float32)

    area_fractions = _MIN_CROP_AREA_FRACTION + (1 - _MIN_CROP_AREA_FRACTION) * area_samples
    square_sides = tf.sqrt(tf.reduce_prod(sizes, axis=1, keepdims=True) * area_fractions)
    aspect_roots = tf.exp((aspect_samples - 0.5) * math.log(_MAX_CROP_ASPECT_RATIO))  # sqrt(width / height)
    attempts = tf.stack([square_sides / aspect_roots, square_sides * aspect_roots], axis=2)
    attempts = tf.maximum(1.0, tf.round(attempts))

    attempt_fits = tf.reduce_all(attempts <= sizes[:, None], axis=2)
    any_attempt_fits = tf.reduce_any(attempt_fits, axis=1, keepdims=True)
    first_fitting_sizes = tf.gather(attempts, tf.argmax(attempt_fits, axis=1), batch_dims=1)
    fallback_sizes = tf.minimum(sizes, tf.round(sizes[:, ::-1] * _MAX_CROP_ASPECT_RATIO))
    window_sizes = tf.where(any_attempt_fits, first_fitting_sizes, fallback_sizes)
    window_offsets = tf.floor((sizes - window_sizes + 1) * tf.where(any_attempt_fits, offset_samples, 0.5))
    return window_offsets, window_sizes


def apply_user_transform(
    transform: Callable[..., Any], record: RecordTensors, spatial_target: Feature | None, random: StatelessRandom
) -> RecordTensors:
    """Applies `transform` to one record's image, or to its (image, target) if there is a `spatial_target`."""
    if spatial_target is None:
        return _replace_image(record, _call_transform(transform, [record.image], record, random))

    _check_accepts_target(transform)
    target_value = nest_fields(spatial_target, record.values)
    arguments = [record.image, target_value]
    result = _call_transform(transform, arguments, record, random)
    try:
        tf.nest.assert_same_structure(arguments, result, check_types=False)
    except ValueError:
        structure = f"a dict of {' and '.join(target_value)}" if isinstance(target_value, dict) else "a tensor"
        message = f"transform must return (image, target), where target is {structure}."
        raise UsageError(message, "invalid_transform_result") from None

    image, transformed_value = result
    values = flatten_fields(spatial_target, transformed_value)
    record = record.with_values({key: _restore_rank(value, record.values[key]) for key, value in values.items()})
    return _replace_image(record, image)


def _check_accepts_target(transform: Callable[..., Any]) -> None:
    """Rejects a function of only the image, which might move pixels without moving the target."""
    signature = inspect.signature(transform)
    try:
        accepts_target = "seed" not in signature.bind_partial(None, None).arguments
    except TypeError:
        accepts_target = False
    if not accepts_target:
        raise UsageError(
            "With masks or boxes, transform takes and returns (image, target), as in "
            "transform=lambda image, target: (tf.image.random_brightness(image, 0.1), target)",
            "transform_needs_target",
        )


def _requires_seed(transform: Callable[..., Any]) -> bool:
    """An optional `seed` does not count: in `tf.image.random_flip_left_right` and similar ops it is a Python int."""
    parameter = inspect.signature(transform).parameters.get("seed")
    return parameter is not None and parameter.default is parameter.empty


def _call_transform(
    transform: Callable[..., Any], arguments: list[Any], record: RecordTensors, random: StatelessRandom
) -> Any:
    """Calls `transform(*arguments)`, with the record's stateless seed if it requires one."""
    requires_seed = _requires_seed(transform)
    record_seed = random.sample_integers("transform", record.global_index, 2)[0]

    @tf.function  # so that AutoGraph converts the user's code, as `Dataset.map` would
    def run_transform(arguments: list[Any], seed: tf.Tensor) -> Any:
        return transform(*arguments, seed=seed) if requires_seed else transform(*arguments)

    try:
        # Calling the `tf.function` directly would warn about retracing after a few datasets.
        return run_transform.get_concrete_function(arguments, record_seed)(arguments, record_seed)
    except RuntimeError as error:
        if "require a seed" not in str(error):  # TensorFlow has no error type for it
            raise
        raise UsageError(
            "With op determinism, this transform would sample the same numbers in every epoch. Give it the parameters "
            "(image, seed) and use stateless ops, as in transform=tf.image.stateless_random_flip_left_right.",
            "stateful_transform",
        ) from None


def _restore_rank(output: tf.Tensor, original: tf.Tensor) -> tf.Tensor:
    """The output of `tf.numpy_function` has an unknown rank, but padding needs the rank."""
    return tf.ensure_shape(output, [None] * original.shape.rank) if output.shape.rank is None else output


def _replace_image(record: RecordTensors, transform_output: Any) -> RecordTensors:
    """Also updates `image_size`, unless the output has a rank other than that of an HWC image."""
    image = tf.convert_to_tensor(transform_output)
    if image.shape.rank not in (None, 3):
        return record._replace(image=image)
    image = tf.ensure_shape(image, [None, None, None])
    return record._replace(image=image, image_size=tf.shape(image)[:2])
