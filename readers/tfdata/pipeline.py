"""Connects the stages of `load`: read blocks, shuffle, parse, decode, apply geometry, scale, transform and batch.

A *chunk* is a group of records that are parsed together. Its size is unrelated to the batch size, except where a chunk
needs no further decoding and becomes a batch directly.
"""

import copy
import functools
import math
import weakref
from collections.abc import Callable, Sequence

import tensorflow as tf

from readers.dataset import Dataset
from readers.options import LoadOptions
from readers.split_spec import ShardSlice, count_records
from readers.targets import is_spatial
from readers.tfdata import fields, spatial_fields
from readers.tfdata.augmentation import StatelessRandom, apply_user_transform
from readers.tfdata.batching import Batcher
from readers.tfdata.fields import RecordTensors
from readers.tfdata.geometry import TransformSpec
from readers.tfdata.images import DecodePlan, ImageDecoder
from readers.tfdata.internals import create_local_variable, make_map_function
from readers.tfdata.sources import PARALLEL_CHUNKS, RecordSource, ShardSource, TensorCache
from schemas.concurrency import count_usable_cores

_DEFAULT_CACHE_LIMIT_BYTES = 1 << 30
_MAX_CHUNK_BYTES = 2 << 20
_MAX_CHUNK_RECORDS = 256
_DECODE_CALLS_PER_CORE = 4  # more than 1, so that one slow image does not leave the other cores idle
_PREFETCHED_BATCHES = 2


def build_dataset(dataset: Dataset, slices: Sequence[ShardSlice], options: LoadOptions) -> tf.data.Dataset:
    """Returns the dataset that `load` documents, for the records in `slices`."""
    builder = _EpochBuilder(dataset, slices, options)
    batches = _create_epoch_counter(int(options.start_epoch)).flat_map(make_map_function(builder.build_epoch))
    batches = batches.apply(tf.data.experimental.assert_cardinality(builder.step_count))
    if options.epoch_count != 1:
        batches = batches.repeat(options.epoch_count)
    batches = batches.with_options(_create_tfdata_options(options))
    if builder.cache:
        # Traced functions form reference cycles, so the cache would otherwise stay until a full garbage collection.
        weakref.finalize(batches, builder.cache.release_memory).atexit = False
    return batches


class _EpochBuilder:
    """Holds the state that all epochs share, including the cache, and builds the dataset of one epoch."""

    def __init__(self, dataset: Dataset, slices: Sequence[ShardSlice], options: LoadOptions) -> None:
        manifest = dataset.manifest
        target = manifest.schema.target
        self._options = options
        self._spatial_target = target if options.label_mode and is_spatial(target) else None
        self._record_count = count_records(slices)
        self._batcher = Batcher(manifest, options)
        self._fields = self._batcher.fields
        self._shard_source = ShardSource(dataset, slices, self._fields)
        self._image_decoder = ImageDecoder.from_manifest(manifest)
        self.step_count = options.count_steps(self._record_count)

        # `_epoch_spec` is applied in every epoch. A cache takes over the part that is the same in all of them.
        self._epoch_spec = TransformSpec.from_options(manifest, options)
        self.cache: TensorCache | None = None
        cached_spec, remaining_spec = _split_transform_spec(self._epoch_spec, tuple(manifest.shape))
        if self._should_cache(cached_spec.output_shape):
            self.cache = self._create_cache(cached_spec)
            self._epoch_spec = remaining_spec

    def build_epoch(self, epoch: tf.Tensor) -> tf.data.Dataset:
        with tf.control_dependencies([self._shard_source.block_reader.assert_manifest_unchanged()]):
            random = StatelessRandom(int(self._options.seed), tf.identity(epoch))
        shuffle_seed = random.get_epoch_seed() if self._options.shuffle else None
        source: RecordSource = self.cache or self._shard_source
        spec = self._epoch_spec
        batch_size = min(int(self._options.batch_size or 1), max(1, self._record_count))

        if not self._can_batch_early():
            finish_record = functools.partial(self._finish_record, random=random)
            records = self._decode_records(source, spec, random, shuffle_seed, finish_record)
            batches = self._batcher.batch_records(records)
        elif source.is_decoded and spec.is_identity:
            batches = source.map_chunks(self._batcher.finish_batch, batch_size, shuffle_seed)
        else:
            batches = self._decode_records(source, spec, random, shuffle_seed).batch(batch_size)
            batches = batches.map(make_map_function(self._batcher.finish_batch), PARALLEL_CHUNKS)
        return batches.take(self.step_count).prefetch(_PREFETCHED_BATCHES)

    def _can_batch_early(self) -> bool:
        """Returns whether records can be batched before scaling, which copies fewer bytes and runs fewer ops."""
        options = self._options
        if not options.batch_size or options.transform or options.ragged:
            return False
        return None not in self._epoch_spec.output_shape and not any(map(fields.has_variable_length, self._fields))

    def _finish_record(self, record: RecordTensors, random: StatelessRandom) -> RecordTensors:
        """Converts one decoded record to the output format, and applies the user's transform."""
        record = self._batcher.convert_to_output_format(record)
        if not self._options.transform:
            return record
        return apply_user_transform(self._options.transform, record, self._spatial_target, random)

    def _decode_records(
        self,
        source: RecordSource,
        spec: TransformSpec,
        random: StatelessRandom,
        shuffle_seed: tf.Tensor | None,
        postprocess: Callable[[RecordTensors], RecordTensors] = lambda record: record,
    ) -> tf.data.Dataset:
        """Returns single records, decoded and transformed by `spec`. `postprocess` runs in the same map stage."""

        def plan_chunk(chunk: RecordTensors) -> DecodePlan:
            return self._image_decoder.plan_chunk(chunk, spec, random)

        def decode_record(plan: DecodePlan) -> RecordTensors:
            record = self._image_decoder.decode_and_transform(plan, spec)
            record = fields.decode_record_fields(record, self._fields)
            record = spatial_fields.transform_fields(record, self._fields, plan.geometry, spec)
            return postprocess(record)

        chunk_size = max(1, min(_MAX_CHUNK_RECORDS, _MAX_CHUNK_BYTES // max(1, source.mean_record_bytes)))
        plans = source.map_chunks(plan_chunk, chunk_size, shuffle_seed).unbatch()
        return plans.map(make_map_function(decode_record), _DECODE_CALLS_PER_CORE * count_usable_cores())

    def _should_cache(self, image_shape: tuple[int | None, ...]) -> bool:
        """Only images of uniform shape can be cached, even with `cache=True`."""
        if not self._record_count or None in image_shape:
            return False
        if self._options.cache is not None:
            return self._options.cache
        pixel_count = math.prod(filter(None, image_shape[:2]))
        image_bytes = pixel_count * self._image_decoder.channels * self._image_decoder.dtype.size
        field_bytes = sum(fields.estimate_decoded_bytes(field, pixel_count) for field in self._fields)
        return self._record_count * (image_bytes + field_bytes) <= _DEFAULT_CACHE_LIMIT_BYTES

    def _create_cache(self, spec: TransformSpec) -> TensorCache:
        unused_random = StatelessRandom(0, tf.constant(0, tf.int64))  # `spec` has no random step
        serialize_fields = functools.partial(fields.serialize_variable_fields, fields=self._fields)
        records = self._decode_records(self._shard_source, spec, unused_random, None, serialize_fields)
        return TensorCache(records, self._record_count)


def _split_transform_spec(
    spec: TransformSpec, stored_shape: tuple[int | None, ...]
) -> tuple[TransformSpec, TransformSpec]:
    """Splits `spec` into a deterministic part, whose output can be cached, and the part that follows it."""
    if spec.random_crop:
        return TransformSpec(stored_shape), spec
    return copy.replace(spec, random_flip=False), TransformSpec(spec.output_shape, random_flip=spec.random_flip)


def _create_epoch_counter(start_epoch: int) -> tf.data.Dataset:
    """Returns a dataset of one element, the epoch index, which increases by 1 with each iteration.

    Restoring an iterator calls `start_epoch_at` again with the saved index, so later epochs continue from there. That
    function is nested because a serialized dataset gets a copy of the variable for each outermost function.
    """
    next_epoch = create_local_variable(start_epoch, tf.int64)

    def start_epoch_at(epoch: tf.Tensor) -> tf.data.Dataset:
        next_epoch.assign(epoch + 1, read_value=False)
        return tf.data.Dataset.from_tensors(epoch)

    def start_next_epoch(_: tf.Tensor) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensors(next_epoch.read_value()).flat_map(make_map_function(start_epoch_at))

    return tf.data.Dataset.from_tensors(0).flat_map(make_map_function(start_next_epoch))


def _create_tfdata_options(options: LoadOptions) -> tf.data.Options:
    tfdata_options = tf.data.Options()
    # Nothing here needs tuning, and the autotuner's thread can delay the end of an epoch for seconds.
    tfdata_options.autotune.enabled = False
    # An iterator that is never read must not advance the epoch on one worker and not on another.
    tfdata_options.experimental_warm_start = False
    # The only state outside an iterator is the epoch index and the cache, and restoring an iterator rebuilds both.
    tfdata_options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    policies = tf.data.experimental.AutoShardPolicy
    tfdata_options.experimental_distribute.auto_shard_policy = policies.DATA if options.shard is None else policies.OFF
    return tfdata_options
