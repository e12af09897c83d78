"""The Preprocess step: converts images into cache files in staging, from which the shards later copy them.

It runs where the plan must know the images' hashes and thumbnails, which is for sampled splits and for updates. It also
spreads the decoding over all workers when there are too few shards to do that.
"""

import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, NamedTuple

import numpy as np

from beam_jobs.output.directory import IMAGE_CACHE_DIRECTORY, UNFINISHED_SUFFIX, OutputDirectory
from beam_jobs.output.previous_dataset import CacheFile, PreviousDataset
from beam_jobs.planning.dataset_spec import StorageSpec
from beam_jobs.sample_table import TEST, SampleTable, split_by_cost
from beam_jobs.tasks.batch_processor import process_batches
from beam_jobs.tasks.image_loader import ImageLoader, LoadedImage
from beam_jobs.tasks.ledger_writer import LedgerBatch, LedgerWriter
from beam_jobs.tasks.progress import ProgressReporter
from beam_jobs.tasks.task import StagedValue, create_unique_suffix
from schemas.hashing import Checksum
from schemas.images.preprocess import EncodedImage
from schemas.ledger import Ledger
from schemas.storage import files

# The size of a task, in bytes of the source.
_MIN_TASK_BYTES = 4 << 20
_MAX_TASK_BYTES = 128 << 20
_MIN_BYTES_PER_IMAGE = 16 << 10  # a tiny image counts as this much
_TASKS_PER_PROCESS = 16  # more tasks shorten the wait for the last one, but each has a fixed cost


def split_pending_samples(
    samples: SampleTable, previous_dataset: PreviousDataset | None, storage_spec: StorageSpec, process_count: int = 0
) -> list[SampleTable]:
    """Returns the samples that are new or changed since `previous_dataset`, as one table for each task.

    They are sorted as they will be stored, so that a shard finds its images next to each other. `process_count` is the
    size of the process pool, or 0 if each task uses all cores by itself.
    """
    rows = samples.rows
    indices = np.arange(len(rows))
    if previous_dataset:
        indices = np.flatnonzero(previous_dataset.find_unchanged_entries(rows, storage_spec.config_hash) < 0)
    is_test = rows["split"][indices] == TEST
    sort_keys = np.where(is_test, rows["position"][indices], rows["id_hash"][indices])
    indices = indices[np.lexsort((sort_keys, is_test))]

    sizes = np.maximum(rows["size"][indices], _MIN_BYTES_PER_IMAGE)
    task_bytes = _MAX_TASK_BYTES
    if process_count:
        even_share = int(sizes.sum()) // (_TASKS_PER_PROCESS * process_count)
        task_bytes = min(max(even_share, _MIN_TASK_BYTES), _MAX_TASK_BYTES)
    without_values = SampleTable(samples.ids, rows)
    return [without_values[indices[task_slice]] for task_slice in split_by_cost(sizes, task_bytes)]


def get_known_hashes(previous_dataset: PreviousDataset | None, storage_spec: StorageSpec) -> np.ndarray | None:
    """Returns the sorted source hashes of the files whose stored image can be copied, whatever they are now called.

    Returns None for array rows, which equal bytes do not identify: they also have a shape.
    """
    if not previous_dataset or not storage_spec.pixel_format.is_encoded:
        return None
    is_usable = previous_dataset.has_config_hash(storage_spec.config_hash)
    return np.unique(previous_dataset.entries["source_hash"][is_usable])


class _CacheBatch(NamedTuple):
    data: bytes  # the stored images, concatenated
    ledger_batch: LedgerBatch


def _encode_cache_batch(storage_spec: StorageSpec, samples: SampleTable, images: list[LoadedImage]) -> _CacheBatch:
    contents = [loaded.image.data for loaded in images if isinstance(loaded.image, EncodedImage)]
    *offsets, _ = itertools.accumulate(map(len, contents), initial=0)
    data = b"" if storage_spec.is_passthrough else b"".join(contents)
    return _CacheBatch(data, LedgerBatch.from_images(images, offsets, storage_spec))


def preprocess_images(
    samples: SampleTable, loader: ImageLoader, file: IO[bytes] | None = None, progress: ProgressReporter | None = None
) -> Ledger:
    """Writes the stored images to `file`, if there is one, and returns their ledger.

    The entry of an image that is rejected, or that `loader` skips, has only the source hash.
    """
    ledger_writer = LedgerWriter(samples, loader.storage_spec)
    encode_batch = functools.partial(_encode_cache_batch, loader.storage_spec)
    file_offset = 0
    for batch in process_batches(samples, loader, encode_batch, progress):
        if file:
            file.write(batch.data)
        ledger_writer.append_batch(batch.ledger_batch, file_offset)
        file_offset += len(batch.data)
    return ledger_writer.build_ledger()


@dataclass(frozen=True)
class PreprocessTask:
    """Writes one cache file, unless an earlier run finished it."""

    samples: StagedValue[SampleTable]
    loader: StagedValue[ImageLoader]
    output: OutputDirectory
    progress: ProgressReporter

    def run_task(self) -> CacheFile:
        self.output.check_lease()
        samples = self.samples.read_value()
        loader = self.loader.read_value()
        path = self.output.get_staging_path(IMAGE_CACHE_DIRECTORY, _compute_fingerprint(samples, loader))
        cache_file = CacheFile(path, f"{path}.ledger")
        if cache_file.read_ledger():
            self.progress.add_progress(len(samples))
            return cache_file
        with _create_file_atomically(path) as file:
            ledger = preprocess_images(samples, loader, file, self.progress)
        with _create_file_atomically(cache_file.ledger_path) as file:
            file.write(ledger.to_bytes())
        return cache_file


def _compute_fingerprint(samples: SampleTable, loader: ImageLoader) -> str:
    """Returns a hash of every input that determines a cache file."""
    fingerprint = Checksum(loader.storage_spec.config_hash.encode())
    if loader.known_hashes is not None:
        fingerprint.update(loader.known_hashes.tobytes())
    for column in ("id_hash", "size", "version_hash"):
        fingerprint.update(samples.rows[column].tobytes())
    return fingerprint.hexdigest()


@contextmanager
def _create_file_atomically(path: str) -> Iterator[IO[bytes]]:
    """On a cluster, two copies of a task may write one file at once. An object store is atomic by itself.

    The file is not synced to the disk, because each image is checked when it is copied.
    """
    if files.is_remote(path):
        with files.create_file(path, durable=False) as file:
            yield file
        return
    temporary_path = f"{path}.{create_unique_suffix()}{UNFINISHED_SUFFIX}"
    try:
        with files.create_file(temporary_path, durable=False) as file:
            yield file
        files.move_file(temporary_path, path)
    finally:
        files.delete_file(temporary_path)
