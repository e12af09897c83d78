"""Reads one epoch of serialized records: blocks in any order, each verified against the manifest, then a shuffle.

`schemas.shard_io` defines a block, which is about 1 MiB of consecutive records, and its sum.
"""

import atexit
import functools
import itertools
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from readers.dataset import Dataset
from readers.split_spec import ShardSlice
from readers.tfdata.internals import make_map_function
from schemas import tfrecord
from schemas.errors import DatasetError
from schemas.shard_io import REPAIR_ADVICE, SUM_WORDS, ShardReader, compute_block_sum
from schemas.storage import files

SHUFFLE_BUFFER_BYTES = 128 << 20
_SHUFFLE_OVERHEAD_BYTES = 400  # for each record in the shuffle buffer, besides its payload
_PARALLEL_READS = 4
_PARALLEL_REQUESTS = 16  # to an object store that Python reads
_DAMAGE_MESSAGE = f"is missing, unreadable, truncated, damaged or was replaced. {REPAIR_ADVICE}"


class SerializedRecord(NamedTuple):
    """One record, or a batch of them."""

    payload: tf.Tensor  # a serialized Example
    global_index: tf.Tensor  # the index among all records of the dataset


class _Block(NamedTuple):
    """One row of the block table. In the graph, the attributes are int64 tensors."""

    slice_index: int  # of the `ShardSlice` that selects the block
    index_in_shard: int
    byte_offset: int
    first_global_index: int  # of its first record
    record_count: int
    selected_start: int  # the selected records, as indices within the block
    selected_stop: int
    payload_bytes: int
    has_sum: int  # 0 in format 1
    expected_sum: int


class _ReadRange(NamedTuple):
    """Consecutive blocks that are read through one open file: a single block, except on Google Cloud Storage."""

    path: tf.Tensor
    byte_offset: tf.Tensor
    record_count: tf.Tensor
    first_block_index: tf.Tensor  # in the block table


class BlockReader:
    """Builds the ops that read the selected records, with TensorFlow's file I/O where possible, else with Python's."""

    def __init__(self, dataset: Dataset, slices: Sequence[ShardSlice]) -> None:
        self._dataset = dataset
        self._uses_native_io = _can_tensorflow_open(dataset.directory)
        self._blocks_per_read = _get_blocks_per_read(dataset.directory) if self._uses_native_io else 1

        paths = [files.join_path(dataset.directory, shard.name) for shard, _ in slices]
        shards_by_path = {path: shard for path, (shard, _) in zip(paths, slices, strict=True)}
        shard_readers = list(files.map_paths(lambda path: ShardReader(dataset.directory, shards_by_path[path]), paths))

        blocks: list[_Block] = []
        range_starts: list[int] = []  # the index of the first block of each read range
        for slice_index, (shard_slice, shard_reader) in enumerate(zip(slices, shard_readers, strict=True)):
            first_block_index = len(blocks)
            blocks += _list_blocks(dataset, shard_slice, shard_reader, slice_index)
            range_starts += range(first_block_index, len(blocks), self._blocks_per_read)
        block_groups = [blocks[start:stop] for start, stop in itertools.pairwise([*range_starts, len(blocks)])]

        self._read_ranges = _ReadRange(
            path=tf.constant([paths[group[0].slice_index] for group in block_groups], tf.string),
            byte_offset=tf.constant([group[0].byte_offset for group in block_groups], tf.int64),
            record_count=tf.constant([sum(block.record_count for block in group) for group in block_groups], tf.int64),
            first_block_index=tf.constant(range_starts, tf.int64),
        )
        self._block_table = tf.constant(np.array(blocks, np.int64).reshape(-1, len(_Block._fields)))
        self._damage_messages = tf.constant([f"{path} {_DAMAGE_MESSAGE}" for path in paths], tf.string)
        self._shard_readers = [] if self._uses_native_io else shard_readers

        record_count = sum(block.record_count for block in blocks)
        self.mean_record_bytes = sum(block.payload_bytes for block in blocks) // max(1, record_count)

    def assert_manifest_unchanged(self) -> tf.Operation:
        """Returns an op that fails if the dataset was replaced after it was opened."""
        if not self._uses_native_io:
            return tf.numpy_function(_exit_guard.track_call()(self._dataset.check_unchanged), [], [])
        is_unchanged = tf.io.read_file(self._dataset.manifest_path) == self._dataset.manifest_bytes
        return tf.debugging.Assert(is_unchanged, [self._dataset.replaced_message])

    def read_records(self, shuffle_seed: tf.Tensor | None) -> tf.data.Dataset:
        """Returns a dataset of `SerializedRecord`, in stored order if `shuffle_seed` is None."""
        order = tf.range(self._read_ranges.path.shape[0])
        if shuffle_seed is not None:
            order = tf.random.experimental.stateless_shuffle(order, shuffle_seed)
        ordered_ranges = _ReadRange(*(tf.gather(column, order) for column in self._read_ranges))
        blocks = self._read_blocks(tf.data.Dataset.from_tensor_slices(ordered_ranges))
        records = blocks.map(make_map_function(self._verify_block), _PARALLEL_READS).unbatch()
        if shuffle_seed is None:
            return records

        # Records are stored shuffled and the block order changes in each epoch, so a small buffer mixes them well.
        buffer_size = max(1, SHUFFLE_BUFFER_BYTES // (self.mean_record_bytes + _SHUFFLE_OVERHEAD_BYTES))
        buffer_seed = tf.random.stateless_uniform([], shuffle_seed, minval=None, maxval=None, dtype=tf.int64)
        return records.shuffle(buffer_size, buffer_seed, reshuffle_each_iteration=False)

    def _get_block(self, block_index: tf.Tensor) -> _Block:
        return _Block(*tf.unstack(tf.gather(self._block_table, block_index), axis=-1))

    def _read_blocks(self, read_ranges: tf.data.Dataset) -> tf.data.Dataset:
        """Returns a dataset with one (block index, payloads) for each block of `read_ranges`."""
        if not self._uses_native_io:
            return read_ranges.map(make_map_function(self._request_block), _PARALLEL_REQUESTS)
        payloads_by_range = read_ranges.interleave(
            make_map_function(self._read_range), _PARALLEL_READS, num_parallel_calls=_PARALLEL_READS
        )
        if self._blocks_per_read == 1:
            return payloads_by_range
        return payloads_by_range.flat_map(make_map_function(self._split_into_blocks))

    def _read_range(self, read_range: _ReadRange) -> tf.data.Dataset:
        """Returns a dataset of one element: the index of the range's first block, and the payloads of all its blocks.

        TensorFlow checks each record's CRC, but its error does not name the file. So the error is only logged, and
        the unread payloads are empty strings, which `_verify_block` reports.
        """
        variant = tf.raw_ops.TFRecordDatasetV2(
            filenames=read_range.path, compression_type="", buffer_size=0, byte_offsets=read_range.byte_offset
        )
        payloads = tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))
        block_index = tf.data.Dataset.from_tensors(read_range.first_block_index)
        empty_payloads = tf.data.Dataset.from_tensors("").repeat()
        # Zipping with one element allows one attempt. Otherwise `ignore_errors` would retry a missing file forever.
        attempt = tf.data.Dataset.zip(block_index, payloads.concatenate(empty_payloads).batch(read_range.record_count))
        fallback = tf.data.Dataset.zip(block_index, empty_payloads.batch(read_range.record_count))
        return attempt.ignore_errors(log_warning=True).concatenate(fallback).take(1)

    def _split_into_blocks(self, first_block_index: tf.Tensor, payloads: tf.Tensor) -> tf.data.Dataset:
        """Splits the payloads of a read range. If it has fewer blocks than usual, `zip` ends with the payloads."""
        stop_index = tf.minimum(first_block_index + self._blocks_per_read, self._block_table.shape[0])
        block_indices = tf.range(first_block_index, stop_index)
        block_payloads = tf.data.Dataset.from_tensors(payloads).rebatch(self._get_block(block_indices).record_count)
        return tf.data.Dataset.zip(tf.data.Dataset.from_tensor_slices(block_indices), block_payloads)

    def _request_block(self, read_range: _ReadRange) -> tuple[tf.Tensor, tf.Tensor]:
        """Reads a range of one block with Python, and returns the block's index and payloads."""
        block = self._get_block(read_range.first_block_index)
        read_payloads = functools.partial(_read_block_payloads, self._dataset, self._shard_readers)
        payloads = tf.numpy_function(read_payloads, [block.slice_index, block.index_in_shard], tf.string)
        return read_range.first_block_index, tf.ensure_shape(payloads, [None])

    def _verify_block(self, block_index: tf.Tensor, payloads: tf.Tensor) -> SerializedRecord:
        """Returns the block's selected records, after asserting its length and sum.

        The sum detects a well-formed shard of another dataset, which passes the CRCs. Format 1 has only the length.
        """
        block = self._get_block(block_index)
        data = tf.strings.reduce_join(payloads)
        byte_count = tf.strings.length(data)
        padded_byte_count = byte_count + (-byte_count - 1) % (8 * SUM_WORDS) + 1  # whole rows, and at least one
        words = tf.io.decode_raw(data, tf.int64, fixed_length=padded_byte_count)
        has_expected_sum = compute_block_sum(tf.reshape(words, [-1, SUM_WORDS]), tf.reduce_sum) == block.expected_sum
        has_expected_length = tf.cast(byte_count, tf.int64) == block.payload_bytes
        is_intact = has_expected_length & (has_expected_sum | (block.has_sum == 0))
        assertion = tf.debugging.Assert(is_intact, [tf.gather(self._damage_messages, block.slice_index)])
        with tf.control_dependencies([assertion]):
            return SerializedRecord(
                payload=payloads[block.selected_start : block.selected_stop],
                global_index=block.first_global_index + tf.range(block.selected_start, block.selected_stop),
            )


def _can_tensorflow_open(directory: str) -> bool:
    """Returns whether TensorFlow's file I/O can read `directory`, which must be local or on Google Cloud Storage.

    TensorFlow ignores the setting for an emulator, and searches for credentials even if a bucket is public.
    """
    if directory.startswith("gs://"):
        return not (os.environ.get("STORAGE_EMULATOR_HOST") or files.is_public(directory))
    return not files.is_remote(directory)


def _get_blocks_per_read(directory: str) -> int:
    """TensorFlow fetches 64 MiB whenever it opens a remote object, however little of it is read."""
    return 64 if files.is_remote(directory) else 1


def _list_blocks(dataset: Dataset, shard_slice: ShardSlice, reader: ShardReader, slice_index: int) -> Iterator[_Block]:
    """Yields the blocks that contain records of `shard_slice`."""
    earlier_shards = itertools.takewhile(lambda shard: shard.name != shard_slice.shard.name, dataset.manifest.shards)
    shard_start = sum(shard.count for shard in earlier_shards)
    block_sums = reader.get_block_sums()
    for index_in_shard, selected in reader.find_blocks(shard_slice.indices):
        record_start, record_stop = reader.block_boundaries[index_in_shard : index_in_shard + 2]
        byte_start, byte_stop = reader.offsets[[record_start, record_stop]].tolist()
        record_count = record_stop - record_start
        framing_bytes = record_count * (tfrecord.HEADER_BYTES + tfrecord.FOOTER_BYTES)
        yield _Block(
            slice_index=slice_index,
            index_in_shard=index_in_shard,
            byte_offset=byte_start,
            first_global_index=shard_start + record_start,
            record_count=record_count,
            selected_start=selected.start,
            selected_stop=selected.stop,
            payload_bytes=byte_stop - byte_start - framing_bytes,
            has_sum=bool(block_sums),
            expected_sum=block_sums[index_in_shard] if block_sums else 0,
        )


class _ExitGuard:
    """Stops TensorFlow's prefetching threads from calling into Python before the interpreter shuts down.

    Such a call during shutdown aborts or hangs the process. So at exit, further calls fail, which ends the prefetching.
    """

    _IDLE_SECONDS = 0.05  # without a call for this long, the prefetching has ended

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._active_call_count = 0
        self._last_call_time = 0.0
        self._is_exiting = False

    @contextmanager
    def track_call(self) -> Iterator[None]:
        """Wraps a call from TensorFlow into Python, as a context manager or as a decorator."""
        with self._lock:
            self._active_call_count += 1
        try:
            if self._is_exiting:
                raise RuntimeError("the interpreter is exiting")
            yield
        finally:
            with self._lock:
                self._active_call_count -= 1
                self._last_call_time = time.monotonic()

    def drain_calls(self) -> None:
        """Makes further calls fail, and waits until none arrives any more."""
        self._is_exiting = True
        while self._active_call_count or time.monotonic() - self._last_call_time < self._IDLE_SECONDS:
            time.sleep(0.01)


_exit_guard = _ExitGuard()
atexit.register(_exit_guard.drain_calls)


@_exit_guard.track_call()
def _read_block_payloads(
    dataset: Dataset, shard_readers: Sequence[ShardReader], slice_index: int, index_in_shard: int
) -> np.ndarray:
    try:
        return np.array(shard_readers[slice_index].read_block(int(index_in_shard)), object)
    except DatasetError:
        dataset.check_unchanged()  # gives the more precise error if a replacement is the cause
        raise
