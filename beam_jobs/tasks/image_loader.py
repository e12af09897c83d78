"""Reads images from the source, and turns each into the image that is stored."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from beam_jobs import worker_process
from beam_jobs.planning.dataset_spec import StorageSpec
from beam_jobs.sample_table import SampleTable
from beam_jobs.sources.base import ImageData, Source
from schemas.errors import BadImage
from schemas.images.preprocess import EncodedImage, preprocess_image

_hash_bytes = xxhash.xxh3_64_intdigest


class LoadedImage(NamedTuple):
    source_hash: int  # of the source's file or array row
    image_hash: int  # of the stored image, or 0 if there is none
    image: EncodedImage | BadImage | None  # None if the loader only hashed the source


@dataclass(frozen=True, eq=False)
class ImageLoader:
    source: Source
    storage_spec: StorageSpec
    thread_count: int | None  # for decoding; None means one for each core
    known_hashes: np.ndarray | None = None  # sorted; a source with one of these hashes is not decoded
    hashes_only: bool = False  # no source is decoded

    def load_images(self, samples: SampleTable) -> Iterator[LoadedImage]:
        """Returns an item for each sample. Requests to a store start at once; each image is decoded when it is due."""
        ids = samples.ids.tolist()
        contents = self.source.read_images(samples) if ids else ()
        if self._stores_rows_unchecked:
            return self._copy_rows(ids, contents)
        return self._preprocess_images(ids, contents)

    @functools.cached_property
    def _stores_rows_unchecked(self) -> bool:
        """Whether the images are array rows of which every value is valid and is stored unchanged."""
        spec = self.storage_spec
        needs_pixels = spec.image_options.color or spec.needs_thumbnails or spec.pixel_format.dtype != "uint8"
        skips_images = self.hashes_only or self.known_hashes is not None
        return spec.is_passthrough and not needs_pixels and not skips_images

    def _copy_rows(self, ids: Sequence[str], contents: Iterable[ImageData]) -> Iterator[LoadedImage]:
        """The fast path: rows of one shape differ only in their bytes, so only the first is preprocessed."""
        worker_process.set_current_file(ids[0] if ids else "")
        rows: list[Any] = list(contents)
        if len({getattr(row, "shape", None) for row in rows}) != 1 or not isinstance(rows[0], np.ndarray):
            yield from self._preprocess_images(ids, rows)
            return
        seed = self.storage_spec.seed
        _, *shared_fields = preprocess_image(rows[0], self.storage_spec.image_options)
        for row in rows:
            data = row.tobytes()
            data_hash = _hash_bytes(data, seed)
            yield LoadedImage(data_hash, data_hash, EncodedImage._make([data, *shared_fields]))

    def _preprocess_images(self, ids: Sequence[str], contents: Iterable[ImageData]) -> Iterator[LoadedImage]:
        spec = self.storage_spec
        intensity_range = spec.pixel_format.intensity_range
        is_unchanged = spec.is_passthrough and not spec.image_options.color
        # `contents` reads lazily, so each file is recorded as current before it is opened.
        for _, content in zip(map(worker_process.set_current_file, ids), contents, strict=True):
            if isinstance(content, BadImage):
                yield LoadedImage(_hash_bytes(b"", spec.seed), 0, content)
                continue
            source_hash = _hash_bytes(content, spec.seed)
            if self.hashes_only or (self.known_hashes is not None and _contains_hash(self.known_hashes, source_hash)):
                yield LoadedImage(source_hash, 0, None)
                continue
            try:
                image = preprocess_image(content, spec.image_options, intensity_range, spec.needs_thumbnails)
            except BadImage as error:
                # A copy has no traceback, which would keep the file's content in memory.
                yield LoadedImage(source_hash, 0, BadImage(str(error), error.code))
            else:
                image_hash = source_hash if is_unchanged else _hash_bytes(image.data, spec.seed)
                yield LoadedImage(source_hash, image_hash, image)


def _contains_hash(sorted_hashes: np.ndarray, value: int) -> bool:
    index = int(sorted_hashes.searchsorted(np.uint64(value)))
    return index < len(sorted_hashes) and sorted_hashes.item(index) == value
