"""Encodes a batch of samples and their images as framed TFRecord records."""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from beam_jobs import worker_process
from beam_jobs.planning.dataset_spec import StorageSpec
from beam_jobs.sample_table import SampleTable
from beam_jobs.tasks.image_loader import LoadedImage
from beam_jobs.tasks.ledger_writer import LedgerBatch
from schemas import example, tfrecord
from schemas.errors import BadImage
from schemas.features.base import Feature, Stats
from schemas.features.schema import Schema
from schemas.images.preprocess import EncodedImage
from schemas.manifest import Rejection


def reduce_shapes(reducer: Callable[[Iterable[int]], int], shapes: Iterable[Sequence[int]]) -> list[int]:
    """Applies `min` or `max` to the heights, the widths and the channel counts. Empty shapes are skipped."""
    return [reducer(sizes) for sizes in zip(*filter(None, shapes), strict=True)]


@dataclass(frozen=True)
class ImageStats:
    """What the manifest says about the images of a shard. The defaults describe no image."""

    min_shape: list[int] = field(default_factory=list)
    max_shape: list[int] = field(default_factory=list)
    min_value: float = math.inf
    max_value: float = -math.inf
    encodings: Counter[str] = field(default_factory=Counter)
    changes: Counter[str] = field(default_factory=Counter)

    @classmethod
    def from_images(cls, images: Sequence[EncodedImage]) -> ImageStats:
        shapes = {image.shape for image in images}
        value_ranges = {image.value_range for image in images}
        return cls(
            reduce_shapes(min, shapes),
            reduce_shapes(max, shapes),
            min((low for low, _ in value_ranges), default=math.inf),
            max((high for _, high in value_ranges), default=-math.inf),
            Counter([image.encoding for image in images]),
            Counter([change for image in images for change in image.changes]),
        )

    def __add__(self, other: ImageStats) -> ImageStats:
        return ImageStats(
            reduce_shapes(min, [self.min_shape, other.min_shape]),
            reduce_shapes(max, [self.max_shape, other.max_shape]),
            min(self.min_value, other.min_value),
            max(self.max_value, other.max_value),
            self.encodings + other.encodings,
            self.changes + other.changes,
        )


@dataclass(frozen=True)
class RecordBatch:
    data: bytes  # the framed records, concatenated
    record_lengths: list[int]
    image_stats: ImageStats
    target_stats: Stats  # only for a target that depends on the image, such as boxes
    rejections: list[Rejection]
    ledger_batch: LedgerBatch


def encode_record_batch(
    schema: Schema, storage_spec: StorageSpec, samples: SampleTable, loaded_images: list[LoadedImage]
) -> RecordBatch:
    """Makes a record of each sample that is not rejected. The ledger gets an entry for every sample."""
    ids = samples.get_stored_ids()
    features = (schema.target, *schema.columns)
    columns = [samples.values[feature.name].tolist() for feature in features]
    outcomes = [loaded.image for loaded in loaded_images]
    target_stats = Stats()
    if schema.target.depends_on_image:
        target_stats = _apply_geometries(schema.target, ids, columns[0], outcomes)

    images = [outcome for outcome in outcomes if isinstance(outcome, EncodedImage)]
    rejections = []
    if len(images) < len(outcomes):
        rejections = [
            Rejection(sample_id, str(outcome), outcome.code)
            for sample_id, outcome in zip(ids, outcomes, strict=True)
            if isinstance(outcome, BadImage)
        ]
        is_stored = [isinstance(outcome, EncodedImage) for outcome in outcomes]
        loaded_images = [
            loaded if stored else LoadedImage(loaded.source_hash, 0, None)
            for loaded, stored in zip(loaded_images, is_stored, strict=True)
        ]
        ids = list(itertools.compress(ids, is_stored))
        columns = [list(itertools.compress(column, is_stored)) for column in columns]

    encoded_fields = map(schema.target.encode_value, columns[0])
    for feature, column in zip(schema.columns, columns[1:], strict=True):
        encoded_fields = map(operator.add, encoded_fields, map(feature.encode_value, column), strict=False)
    values_recur = not schema.target.depends_on_image
    record_parts = [
        example.encode_record_parts(image.data, image.shape, sample_id, fields, values_recur)
        for image, sample_id, fields in zip(images, ids, encoded_fields, strict=True)
    ]
    data, record_lengths = tfrecord.frame_records(list(map(b"".join, record_parts)))

    # The image is the second to last part of a record, so its offset is counted back from the record's end.
    tail_lengths = [len(parts[-2]) + len(parts[-1]) + tfrecord.FOOTER_BYTES for parts in record_parts]
    image_offsets = np.cumsum(record_lengths) - tail_lengths
    ledger_batch = LedgerBatch.from_images(loaded_images, image_offsets, storage_spec)
    return RecordBatch(data, record_lengths, ImageStats.from_images(images), target_stats, rejections, ledger_batch)


def _apply_geometries(
    target: Feature, ids: list[str], values: list[Any], outcomes: list[EncodedImage | BadImage | None]
) -> Stats:
    """Transforms each of `values` in place as its image was transformed, and returns the statistics of the results.

    Where a value does not fit its image, the image's item in `outcomes` is replaced with the error.
    """
    transformed_values = []
    for index, image in enumerate(outcomes):
        if not isinstance(image, EncodedImage):
            continue
        worker_process.set_current_file(ids[index])
        try:
            values[index], changes = target.apply_geometry(values[index], image.geometry)
        except BadImage as error:
            outcomes[index] = error
        else:
            outcomes[index] = image._replace(changes=[*image.changes, *changes])
            transformed_values.append(values[index])
    return target.compute_stats(transformed_values) if transformed_values else Stats()
