"""What the steps after the scan know about the dataset besides its samples: its schema and how images are stored."""

import copy
import functools
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from beam_jobs.diagnostics import Diagnostics
from beam_jobs.sample_table import NOT_CACHED, SampleTable, hash_strings
from beam_jobs.settings import Settings
from beam_jobs.source_scan import AnnotatedSamples, PixelFormat
from schemas.features.schema import Schema
from schemas.hashing import compute_checksum
from schemas.images.options import ImageOptions

# Rough size ratios, for estimates only.
_JPEG_TO_RAW_RATIO = 0.3
_DECODED_TO_FILE_RATIO = 8  # of raw pixels or a PNG to the image file that they come from


@dataclass(frozen=True)
class StorageSpec:
    """How the source's images are stored: the user's options, completed with what the scan found."""

    image_options: ImageOptions
    pixel_format: PixelFormat
    seed: int  # of the hashes
    needs_thumbnails: bool  # for finding near-duplicates
    versions: Mapping[str, str]  # of the packages that determine the stored bytes

    @classmethod
    def from_settings(cls, settings: Settings, annotated: AnnotatedSamples, versions: Mapping[str, str]) -> StorageSpec:
        pixel_format = annotated.pixel_format
        is_16_bit = pixel_format.from_files and pixel_format.dtype == "uint16"
        image_options = copy.replace(
            settings.image_options, depth=16 if is_16_bit else 8, color=settings.color or pixel_format.color
        )
        # Thumbnails keep near-duplicates together in sampled splits, and show data leakage in the source's own.
        has_source_splits = bool(np.ptp(annotated.samples.rows["split"]))
        needs_thumbnails = settings.has_sampled_splits or (pixel_format.is_encoded and has_source_splits)
        return cls(image_options, pixel_format, settings.seed, needs_thumbnails, dict(versions))

    @functools.cached_property
    def config_hash(self) -> str:
        """Equal for two specs only if they give the same stored image and ledger entry for the same source."""
        options = self.image_options
        config = {
            "size": options.size,
            "fit": options.fit,
            "color": options.color,
            "encoding": options.encoding,
            "quality": options.quality,
            "depth": options.depth,
            "is_depth_explicit": options.is_depth_explicit,
            "is_source_encoded": self.pixel_format.is_encoded,
            "dtype": self.pixel_format.dtype,
            "intensity_range": [float(level) for level in self.pixel_format.intensity_range or ()],
            "seed": int(self.seed),
            "has_thumbnails": bool(self.needs_thumbnails),
            "versions": self.versions,
        }
        return compute_checksum(json.dumps(config, sort_keys=True).encode())

    @property
    def is_raw(self) -> bool:
        """Whether records hold pixels instead of image files."""
        encoding = self.image_options.encoding
        return encoding == "raw" or (encoding == "auto" and not self.pixel_format.is_encoded)

    @property
    def is_passthrough(self) -> bool:
        """Whether array rows are stored as raw pixels at their own size."""
        return self.is_raw and not self.pixel_format.is_encoded and not self.image_options.size

    def estimate_stored_sizes(self, source_sizes: np.ndarray) -> np.ndarray:
        """Returns a rough size in bytes for each record."""
        options = self.image_options
        if options.size:
            channel_count = 1 if options.color == "gray" else 3
            raw_bytes = math.prod(options.size) * channel_count * options.depth // 8
            is_lossless = self.is_raw or options.encoding == "png" or options.depth == 16
            return np.full(len(source_sizes), raw_bytes if is_lossless else int(raw_bytes * _JPEG_TO_RAW_RATIO))
        is_decoded = self.pixel_format.is_encoded and options.encoding in ("raw", "png")
        return source_sizes * (_DECODED_TO_FILE_RATIO if is_decoded else 1)

    def estimate_costs(self, samples: SampleTable) -> np.ndarray:
        """Returns the work to store each sample, in the unit of `executor`."""
        source_sizes = samples.rows["size"]
        stored_sizes = self.estimate_stored_sizes(source_sizes)
        conversion_costs = np.maximum(source_sizes, stored_sizes) + self.pixel_format.opening_cost
        return np.where(samples.rows["cache_file"] == NOT_CACHED, conversion_costs, stored_sizes // 2)


@dataclass(frozen=True)
class DatasetSpec:
    schema: Schema  # its target has the statistics of all scanned samples, on which the strata depend
    storage_spec: StorageSpec
    diagnostics: Diagnostics

    @classmethod
    def from_samples(cls, annotated: AnnotatedSamples, settings: Settings, versions: Mapping[str, str]) -> DatasetSpec:
        target = annotated.schema.target
        target = target.with_stats({"scanned": target.compute_stats(annotated.samples.values[target.name])})
        storage_spec = StorageSpec.from_settings(settings, annotated, versions)
        return cls(annotated.schema.with_feature(target), storage_spec, annotated.diagnostics)


def add_sample_keys(samples: SampleTable, seed: int) -> SampleTable:
    """Fills in the two columns by which records are identified and sorted: `id_hash` and `position`."""
    id_hashes = hash_strings(samples.get_stored_ids(), seed)
    return samples.with_columns(id_hash=id_hashes, position=np.arange(len(samples)))
