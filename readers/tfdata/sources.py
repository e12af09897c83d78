"""The two sources of an epoch's parsed records: the shard files, and a cache of decoded records in memory."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from readers.dataset import Dataset
from readers.split_spec import ShardSlice
from readers.tfdata.blocks import BlockReader, SerializedRecord
from readers.tfdata.fields import RecordTensors, needs_record_decoding, parse_chunk
from readers.tfdata.images import decode_raw_pixels
from readers.tfdata.internals import create_local_variable, make_map_function
from schemas.features.base import FieldSpec

PARALLEL_CHUNKS = 4
_CACHE_FILL_BATCH_SIZE = 32

type ChunkFunction = Callable[[RecordTensors], Any]
type _Columns = tuple[tf.Tensor, ...]  # the flattened tensors of a `RecordTensors` that holds all records


class RecordSource(Protocol):
    is_decoded: bool  # whether its chunks hold pixels, and no field that `needs_record_decoding` is still encoded
    mean_record_bytes: int

    def map_chunks(self, function: ChunkFunction, chunk_size: int, shuffle_seed: tf.Tensor | None) -> tf.data.Dataset:
        """Returns `function` of each chunk of an epoch. The records are in stored order if `shuffle_seed` is None.

        The function runs in the map stage that produces the chunk, which saves a stage.
        """


class ShardSource:
    """Parses records from the shards. Raw images of uniform size are decoded for a whole chunk at once."""

    def __init__(self, dataset: Dataset, slices: Sequence[ShardSlice], fields: Sequence[FieldSpec]) -> None:
        self._manifest = dataset.manifest
        self._decodes_images = dataset.manifest.raw and None not in dataset.manifest.shape
        self._fields = fields
        self.block_reader = BlockReader(dataset, slices)
        self.is_decoded = self._decodes_images and not any(map(needs_record_decoding, fields))
        self.mean_record_bytes = self.block_reader.mean_record_bytes

    def map_chunks(self, function: ChunkFunction, chunk_size: int, shuffle_seed: tf.Tensor | None) -> tf.data.Dataset:
        def parse_and_apply(serialized_chunk: SerializedRecord) -> Any:
            chunk = parse_chunk(serialized_chunk, self._fields)
            if self._decodes_images:
                pixels = decode_raw_pixels(chunk.image, [-1, *self._manifest.shape], tf.as_dtype(self._manifest.dtype))
                chunk = chunk._replace(image=pixels)
            return function(chunk)

        serialized_chunks = self.block_reader.read_records(shuffle_seed).batch(chunk_size)
        return serialized_chunks.map(make_map_function(parse_and_apply), PARALLEL_CHUNKS)


class TensorCache:
    """Caches decoded records as one tensor for each column, from which every epoch gathers its chunks.

    `Dataset.cache` holds separate tensors for each record, which are several times slower to shuffle and batch, and it
    writes all of them to every checkpoint.
    """

    is_decoded = True

    def __init__(self, records: tf.data.Dataset, record_count: int) -> None:
        """`records` are unbatched and have static shapes. They are read when the first epoch starts."""
        self._records = records
        self._record_count = record_count
        self._column_specs = tf.nest.flatten(records.element_spec)
        self._variables = [
            create_local_variable(_make_empty_column(spec), spec.dtype, tf.TensorShape([None, *spec.shape]))
            for spec in self._column_specs
        ]
        # As a separate dataset, the reading costs nothing in the epochs that skip it.
        self._column_loader = tf.data.Dataset.from_tensors(0).map(make_map_function(lambda _: self._read_columns()))

        image_spec = records.element_spec.image
        self.mean_record_bytes = image_spec.shape.num_elements() * image_spec.dtype.size

    def release_memory(self) -> None:
        """Empties the cache. A running epoch keeps its tensors, and a later epoch fills the cache again."""
        with tf.init_scope():
            for variable, spec in zip(self._variables, self._column_specs, strict=True):
                variable.assign(_make_empty_column(spec))

    def map_chunks(self, function: ChunkFunction, chunk_size: int, shuffle_seed: tf.Tensor | None) -> tf.data.Dataset:
        cached_columns = tuple(variable.read_value() for variable in self._variables)
        is_filled = tf.reduce_min([tf.size(column, tf.int64) for column in cached_columns]) > 0
        columns = tf.cond(is_filled, lambda: cached_columns, self._fill_cache)
        all_records = tf.nest.pack_sequence_as(self._records.element_spec, list(columns))

        order = tf.range(self._record_count, dtype=tf.int64)
        if shuffle_seed is not None:
            order = tf.random.experimental.stateless_shuffle(order, shuffle_seed)

        def gather_and_apply(start: tf.Tensor) -> Any:
            row_indices = order[start : start + chunk_size]
            return function(tf.nest.map_structure(lambda column: tf.gather(column, row_indices), all_records))

        chunk_starts = tf.data.Dataset.range(0, self._record_count, chunk_size)
        return chunk_starts.map(make_map_function(gather_and_apply), PARALLEL_CHUNKS)

    def _fill_cache(self) -> _Columns:
        columns = self._column_loader.get_single_element()
        for variable, column in zip(self._variables, columns, strict=True):
            variable.assign(column, read_value=False)
        return columns

    def _read_columns(self) -> _Columns:
        """Copies the records into preallocated columns in place, so that they are never in memory twice."""

        def write_rows(columns: _Columns, indexed_batch: tuple[tf.Tensor, RecordTensors]) -> _Columns:
            row_indices, batch = indexed_batch
            row_indices = tf.cast(row_indices, tf.int32)
            return tuple(
                tf.raw_ops.InplaceUpdate(x=column, i=row_indices, v=rows)
                for column, rows in zip(columns, tf.nest.flatten(batch), strict=True)
            )

        uninitialized_columns = tuple(
            tf.raw_ops.Empty(shape=[self._record_count, *spec.shape], dtype=spec.dtype) for spec in self._column_specs
        )
        indexed_batches = self._records.enumerate().batch(_CACHE_FILL_BATCH_SIZE)
        return indexed_batches.reduce(uninitialized_columns, make_map_function(write_rows))


def _make_empty_column(spec: tf.TensorSpec) -> np.ndarray:
    return np.zeros([0, *spec.shape], spec.dtype.as_numpy_dtype)
