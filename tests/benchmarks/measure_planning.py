"""Times the planning step alone on synthetic samples, and prints the seconds.

    python -m tests.benchmarks.measure_planning SAMPLE_COUNT

It samples a validation split from smooth random thumbnails in 100 classes. No other benchmark calls the planner's
internals.
"""

import sys
import time

import numpy as np

from beam_jobs.diagnostics import Diagnostics
from beam_jobs.output.overwrite_policy import OverwritePolicy
from beam_jobs.planning.cache_index import PreprocessResult
from beam_jobs.planning.dataset_spec import DatasetSpec, add_sample_keys
from beam_jobs.planning.sharding import plan_dataset
from beam_jobs.sample_table import SampleTable
from beam_jobs.settings import Settings
from beam_jobs.source_scan import AnnotatedSamples, PixelFormat
from schemas.features.classification import LabelFeature
from schemas.features.schema import Schema
from schemas.images import thumbnail
from schemas.ledger import ENTRY_DTYPE, Ledger

CLASS_COUNT = 100
SAMPLES_PER_CACHE_FILE = 8192


def make_cache_file(samples, rng):
    """Returns what preprocessing would report for `samples`: distinct hashes, and thumbnails of 4 x 4 random cells."""
    entries = np.zeros(len(samples), ENTRY_DTYPE)
    for field_name in ("id_hash", "source_hash", "image_hash"):
        entries[field_name] = samples.rows["id_hash"]
    cells = rng.integers(60, 200, (len(samples), 4, 4), np.uint8)
    cell_side = thumbnail.SIDE // 4
    thumbnails = cells.repeat(cell_side, 1).repeat(cell_side, 2)
    return PreprocessResult(None, Ledger.from_entries("", entries, thumbnails.tobytes(), []))


def measure_planning_seconds(sample_count):
    settings = Settings("data", validation=0.2, overwrite=True)
    rng = np.random.default_rng(0)
    target = LabelFeature(classes=tuple(map(str, range(CLASS_COUNT))))
    samples = SampleTable.from_ids([f"class/{index:07d}.jpg" for index in range(sample_count)], size=50_000)
    samples = samples.with_values("label", rng.integers(0, CLASS_COUNT, sample_count, np.int32))
    scan = AnnotatedSamples(samples, Schema((target,), "label"), PixelFormat(is_encoded=True), Diagnostics())
    samples = add_sample_keys(samples, settings.seed)
    starts = range(0, sample_count, SAMPLES_PER_CACHE_FILE)
    batches = [samples[start : start + SAMPLES_PER_CACHE_FILE] for start in starts]

    start_time = time.perf_counter()
    plan_dataset(
        DatasetSpec.from_samples(scan, settings, {}),
        samples,
        (make_cache_file(batch, rng) for batch in batches),
        OverwritePolicy.from_settings(settings),
    )
    return time.perf_counter() - start_time


if __name__ == "__main__":
    print(measure_planning_seconds(int(sys.argv[1])))
