"""Copies stored images out of cache files, which are old shards or the output of the Preprocess step.

Each copy is checked against its hash. An image that fails the check is made from the source again.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import xxhash

from beam_jobs.output.previous_dataset import CacheFile
from beam_jobs.sample_table import NOT_CACHED, SampleTable
from beam_jobs.tasks.image_loader import ImageLoader, LoadedImage
from schemas.images import thumbnail
from schemas.images.preprocess import EncodedImage
from schemas.ledger import ImageInfo, Ledger
from schemas.storage import files

# A gap of this size between two images costs less to read than to skip.
_MAX_LOCAL_GAP_BYTES = 32 << 10
_MAX_REMOTE_GAP_BYTES = 512 << 10


class _CachedImage(NamedTuple):
    """Where a stored image is, and what its ledger says about it."""

    path: str
    offset: int
    length: int
    source_hash: int
    image_hash: int
    info: ImageInfo
    thumbnail: bytes


class _LedgerMatch(NamedTuple):
    """The samples that have a valid entry in one cache file's ledger."""

    path: str
    ledger: Ledger
    sample_indices: np.ndarray


def _match_ledgers(samples: SampleTable, cache_files: Sequence[CacheFile], config_hash: str) -> Iterator[_LedgerMatch]:
    if not cache_files:
        return
    rows = samples.rows
    for file_index in np.unique(rows["cache_file"][rows["cache_file"] != NOT_CACHED]).tolist():
        ledger = cache_files[file_index].read_ledger()
        if ledger and ledger.config_hash == config_hash:
            indices = np.flatnonzero((rows["cache_file"] == file_index) & (rows["cache_entry"] < len(ledger.entries)))
            cached_hashes = ledger.entries["source_hash"][rows["cache_entry"][indices]]
            yield _LedgerMatch(
                cache_files[file_index].path, ledger, indices[cached_hashes == rows["source_hash"][indices]]
            )


def read_cached_thumbnails(samples: SampleTable, cache_files: Sequence[CacheFile], config_hash: str) -> bytes:
    """Returns the concatenated thumbnails of all `samples`, or no bytes if any of them is not cached."""
    thumbnails = np.zeros((len(samples), thumbnail.LENGTH), np.uint8)
    is_cached = np.zeros(len(samples), bool)
    for _, ledger, indices in _match_ledgers(samples, cache_files, config_hash):
        thumbnails[indices] = ledger.thumbnails[samples.rows["cache_entry"][indices]]
        is_cached[indices] = True
    return thumbnails.tobytes() if is_cached.all() else b""


class CachedImageLoader:
    """Loads any subset of `samples`: from the cache entry that a sample's row names, or else through `loader`."""

    def __init__(self, samples: SampleTable, cache_files: Sequence[CacheFile], loader: ImageLoader) -> None:
        self._loader = loader
        self._cached_images: dict[int, _CachedImage] = {}  # by the sample's position in the source
        for path, ledger, indices in _match_ledgers(samples, cache_files, loader.storage_spec.config_hash):
            self._index_images(path, ledger, samples.rows[indices])

    def _index_images(self, path: str, ledger: Ledger, rows: np.ndarray) -> None:
        rows = rows[ledger.entries["length"][rows["cache_entry"]] > 0]
        entries = ledger.entries[rows["cache_entry"]][["offset", "length", "source_hash", "image_hash", "image_info"]]
        thumbnails = ledger.thumbnails[rows["cache_entry"]]
        image_infos = ledger.image_infos
        for position, entry, pixels in zip(rows["position"].tolist(), entries.tolist(), thumbnails, strict=True):
            offset, length, source_hash, image_hash, info_index = entry
            self._cached_images[position] = _CachedImage(
                path, offset, length, source_hash, image_hash, image_infos[info_index], pixels.tobytes()
            )

    def load_images(self, samples: SampleTable) -> Iterator[LoadedImage]:
        """Like `ImageLoader.load_images`."""
        if not self._cached_images:
            return self._loader.load_images(samples)
        cached_images = [self._cached_images.get(position) for position in samples.rows["position"].tolist()]
        is_uncached = np.array([cached is None for cached in cached_images])
        return self._merge_images(samples, cached_images, self._loader.load_images(samples[is_uncached]))

    def _merge_images(
        self, samples: SampleTable, cached_images: list[_CachedImage | None], uncached_images: Iterator[LoadedImage]
    ) -> Iterator[LoadedImage]:
        contents = _read_images([cached for cached in cached_images if cached])
        seed = self._loader.storage_spec.seed
        for index, cached in enumerate(cached_images):
            if not cached:
                yield next(uncached_images)
                continue
            data = contents.get((cached.path, cached.offset), b"")
            if xxhash.xxh3_64_intdigest(data, seed) == cached.image_hash:
                image = EncodedImage._make((data, *cached.info, cached.thumbnail))
                yield LoadedImage(cached.source_hash, cached.image_hash, image)
            else:  # the cache file is damaged, or an interrupted commit has replaced it
                yield from self._loader.load_images(samples[index : index + 1])


def _read_images(cached_images: list[_CachedImage]) -> dict[tuple[str, int], memoryview]:
    """Returns the bytes of each image by path and offset. Those of a missing file are left out."""
    contents = {}
    for group in _group_adjacent_images(cached_images):
        path = group[0].path
        start = group[0].offset
        end = group[-1].offset + group[-1].length
        with suppress(FileNotFoundError):
            data = memoryview(files.read_bytes(path, start, end - start))
            for image in group:
                contents[path, image.offset] = data[image.offset - start :][: image.length]
    return contents


def _group_adjacent_images(cached_images: list[_CachedImage]) -> list[list[_CachedImage]]:
    """Returns groups of images that are so close together in one file that a single read should fetch them."""
    is_remote = bool(cached_images) and files.is_remote(cached_images[0].path)
    max_gap_bytes = _MAX_REMOTE_GAP_BYTES if is_remote else _MAX_LOCAL_GAP_BYTES
    groups: list[list[_CachedImage]] = []
    previous = None
    for image in sorted(cached_images, key=lambda image: (image.path, image.offset)):
        if (
            previous
            and previous.path == image.path
            and image.offset - previous.offset - previous.length <= max_gap_bytes
        ):
            groups[-1].append(image)
        else:
            groups.append([image])
        previous = image
    return groups
