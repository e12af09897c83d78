"""Builds the ledger of a shard or of a cache file, batch by batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from beam_jobs.planning.dataset_spec import StorageSpec
from beam_jobs.sample_table import SampleTable
from beam_jobs.tasks.image_loader import LoadedImage
from schemas.images import thumbnail
from schemas.images.preprocess import EncodedImage
from schemas.ledger import ENTRY_DTYPE, Ledger

type _ImageInfoFields = tuple[Any, ...]  # an `ImageInfo` as a plain tuple, which is faster to build for each image


class LedgerBatch(NamedTuple):
    """The ledger entries of one batch. Their offsets and their indices into `image_infos` are relative to the batch."""

    entries: np.ndarray
    image_infos: list[_ImageInfoFields]
    thumbnails: bytes

    @classmethod
    def from_images(
        cls, loaded_images: Sequence[LoadedImage], offsets: Sequence[int] | np.ndarray, storage_spec: StorageSpec
    ) -> LedgerBatch:
        """`offsets` has an item for each image that is stored, and none for a rejected or skipped one."""
        source_hashes, image_hashes, images = zip(*loaded_images, strict=True)
        entries = np.zeros(len(loaded_images), ENTRY_DTYPE)
        entries["source_hash"] = np.array(source_hashes, np.uint64)
        entries["image_hash"] = np.array(image_hashes, np.uint64)

        info_indices: dict[_ImageInfoFields, int] = {}
        if not storage_spec.is_passthrough:  # such images are copied from the source as fast as from a cache
            is_stored = np.array([isinstance(image, EncodedImage) for image in images], bool)
            stored_images = [image for image in images if isinstance(image, EncodedImage)]
            infos = [
                (image.shape, image.encoding, image.geometry, tuple(image.changes), image.value_range)
                for image in stored_images
            ]
            entries["offset"][is_stored] = offsets
            entries["length"][is_stored] = [len(image.data) for image in stored_images]
            entries["image_info"][is_stored] = [info_indices.setdefault(info, len(info_indices)) for info in infos]

        thumbnails = b""
        if storage_spec.needs_thumbnails:
            thumbnails = b"".join(getattr(image, "thumbnail", thumbnail.BLANK) for image in images)
        return cls(entries, list(info_indices), thumbnails)


class LedgerWriter:
    """Takes the batches of `samples` in order."""

    def __init__(self, samples: SampleTable, storage_spec: StorageSpec) -> None:
        self._samples = samples
        self._config_hash = storage_spec.config_hash
        self._entries = np.zeros(len(samples), ENTRY_DTYPE)
        self._entry_count = 0
        self._thumbnails: list[bytes] = []
        self._info_indices: dict[_ImageInfoFields, int] = {}

    def append_batch(self, batch: LedgerBatch, file_offset: int) -> None:
        """`file_offset` is where the batch's data starts in the file that the ledger describes."""
        entries = self._entries[self._entry_count : self._entry_count + len(batch.entries)]
        entries[:] = batch.entries
        self._entry_count += len(entries)
        self._thumbnails.append(batch.thumbnails)
        if batch.image_infos:
            indices = [self._info_indices.setdefault(info, len(self._info_indices)) for info in batch.image_infos]
            is_stored = entries["length"] > 0
            entries["image_info"][is_stored] = np.array(indices)[entries["image_info"][is_stored]]
            entries["offset"][is_stored] += file_offset

    def build_ledger(self, target_hashes: np.ndarray | int = 0, thumbnails: bytes = b"") -> Ledger:
        """`thumbnails` are those of all samples, for images that were loaded without them."""
        for column in ("id_hash", "size", "version_hash", "group_hash", "split", "fold"):
            self._entries[column] = self._samples.rows[column]
        self._entries["target_hash"] = target_hashes
        return Ledger.from_entries(
            self._config_hash,
            self._entries,
            thumbnails or b"".join(self._thumbnails),
            self._samples.get_stored_ids(),
            list(self._info_indices),
        )
