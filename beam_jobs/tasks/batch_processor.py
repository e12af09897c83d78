"""Loads a task's images in batches, on the task's threads, in order and in bounded memory."""

from collections.abc import Callable, Generator, Iterator, Sequence

from beam_jobs import executor, worker_process
from beam_jobs.output.previous_dataset import CacheFile
from beam_jobs.sample_table import SampleTable, split_by_cost
from beam_jobs.tasks.image_cache import CachedImageLoader
from beam_jobs.tasks.image_loader import ImageLoader, LoadedImage
from beam_jobs.tasks.progress import ProgressReporter
from schemas import concurrency
from schemas.images.preprocess import EncodedImage

type BatchEncoder[Result] = Callable[[SampleTable, list[LoadedImage]], Result]

_BATCH_COST = 1 << 20  # large enough to amortize handing a batch to a thread
_MAX_OUTPUT_BYTES = 16 << 20  # small files can hold huge images, so a batch is cut once it has produced this much
_MAX_PENDING_INPUT_BYTES = 128 << 20  # of the source, for all batches of a task that are in progress


class _Batch[Result]:
    """Samples whose reading has started. `process_part` consumes them from the front."""

    def __init__(
        self,
        samples: SampleTable,
        images: Iterator[LoadedImage],
        encode_batch: BatchEncoder[Result],
        progress: ProgressReporter | None,
    ) -> None:
        self.input_bytes = int(samples.rows["size"].sum())
        self.is_finished = False
        self._samples = samples
        self._images = images
        self._encode_batch = encode_batch
        self._progress = progress

    def process_part(self) -> tuple[_Batch[Result], Result]:
        """Decodes and encodes the remaining samples, or as many as fit `_MAX_OUTPUT_BYTES`. Also returns the batch."""
        images = self._take_images()
        samples = self._samples
        self.is_finished = len(images) == len(samples)
        if not self.is_finished:
            self._samples = samples[len(images) :]
            samples = samples[: len(images)]
        result = self._encode_batch(samples, images)
        worker_process.set_current_file("")
        if self._progress:
            self._progress.add_progress(len(samples))
        return self, result

    def _take_images(self) -> list[LoadedImage]:
        images = []
        output_bytes = 0
        for loaded in self._images:
            images.append(loaded)
            if isinstance(loaded.image, EncodedImage):
                output_bytes += len(loaded.image.data)
                if output_bytes > _MAX_OUTPUT_BYTES:
                    break
        return images


def process_batches[Result](
    samples: SampleTable,
    loader: ImageLoader,
    encode_batch: BatchEncoder[Result],
    progress: ProgressReporter | None = None,
    cache_files: Sequence[CacheFile] = (),
) -> Generator[Result]:
    """Yields `encode_batch(batch_samples, batch_images)` for consecutive batches that cover `samples`."""
    cached_loader = CachedImageLoader(samples, cache_files, loader)
    batch_slices = split_by_cost(loader.storage_spec.estimate_costs(samples), _BATCH_COST)
    tables = (samples[batch_slice] for batch_slice in batch_slices)
    batches = (_Batch(table, cached_loader.load_images(table), encode_batch, progress) for table in tables)

    thread_count = loader.thread_count or concurrency.count_usable_cores()
    # Enough to keep every thread busy and to hide a store's latency. Threads do not speed up plain copying.
    max_pending_batches = 2 if loader.storage_spec.is_passthrough else 2 * thread_count + 2

    def get_capacity_fraction(batch: _Batch[Result]) -> float:
        return max(1 / max_pending_batches, batch.input_bytes / _MAX_PENDING_INPUT_BYTES)

    # Tasks on threads share the pool even if it has one thread, which holds them all to `--workers`.
    runs_inline = thread_count == 1 and worker_process.is_worker()
    pool = concurrency.get_thread_pool(thread_count)
    first_parts: Iterator[tuple[_Batch[Result], Result]]
    if runs_inline:
        first_parts = map(_Batch.process_part, concurrency.prefetch_items(batches, 1, get_capacity_fraction))
    else:
        first_parts = concurrency.map_ordered(pool, _Batch.process_part, batches, 1, get_capacity_fraction)
    for batch, result in first_parts:
        executor.raise_if_cancelled()
        yield result
        while not batch.is_finished:
            _, result = (
                batch.process_part() if runs_inline else concurrency.wait_for_result(pool.submit(batch.process_part))
            )
            yield result
