"""The WriteShard step of a conversion: writes one shard into staging, unless an earlier run finished it."""

import copy
import functools
import json
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from beam_jobs.output import shard_checkpoints
from beam_jobs.output.directory import OutputDirectory
from beam_jobs.output.previous_dataset import CacheFile
from beam_jobs.output.shard_checkpoints import ShardCheckpoint
from beam_jobs.sample_table import SampleTable, get_sort_keys, hash_values
from beam_jobs.tasks.batch_processor import process_batches
from beam_jobs.tasks.image_cache import read_cached_thumbnails
from beam_jobs.tasks.image_loader import ImageLoader
from beam_jobs.tasks.ledger_writer import LedgerWriter
from beam_jobs.tasks.progress import ProgressReporter
from beam_jobs.tasks.record_batch import ImageStats, RecordBatch, encode_record_batch
from beam_jobs.tasks.task import StagedValue, stage_shard_files
from schemas import example, naming
from schemas.features.base import Stats
from schemas.features.schema import Schema
from schemas.hashing import Checksum, compute_checksum
from schemas.manifest import FORMAT_VERSION, Shard
from schemas.shard_io import ShardReader, ShardWriter, serialize_index
from schemas.storage import files


@dataclass(frozen=True)
class ShardTask:
    shard_name: str
    samples: StagedValue[SampleTable]
    builder: StagedValue[ShardBuilder]

    def run_task(self) -> ShardCheckpoint:
        return self.builder.read_value().build_shard(self.shard_name, self.samples.read_value())


@dataclass(frozen=True)
class ShardBuilder:
    """What all shards of a run are built with."""

    loader: ImageLoader
    schema: Schema
    cache_files: Sequence[CacheFile]  # that the samples' `cache_file` column indexes
    output: OutputDirectory
    progress: ProgressReporter

    def build_shard(self, shard_name: str, samples: SampleTable) -> ShardCheckpoint:
        """Keeps an intact shard with the same fingerprint, staged or committed, and writes a new one otherwise."""
        self.output.check_lease()
        sort_keys = get_sort_keys(samples.rows, samples.rows["split"][0])
        samples = samples[np.lexsort((samples.rows["position"], sort_keys))]
        fingerprint = self._compute_fingerprint(shard_name, samples)
        was_kept = True
        checkpoint = shard_checkpoints.find_staged_checkpoint(fingerprint, self.output)
        if not checkpoint:
            checkpoint = shard_checkpoints.find_committed_checkpoint(fingerprint, samples, self.output)
            if not checkpoint:
                was_kept = False
                checkpoint = self._write_files(shard_name, samples, fingerprint)
            checkpoint = self._add_feature_stats(checkpoint, samples)
            # A committed shard needs a staged checkpoint too, because the commit removes the old manifest.
            checkpoint.save_to_staging(self.output)
        self.progress.finish_shard(shard_name, len(samples), was_kept)
        return checkpoint

    def _compute_fingerprint(self, shard_name: str, samples: SampleTable) -> str:
        """Returns a hash of every input that determines the shard's bytes."""
        header = {
            "format_version": FORMAT_VERSION,
            "shard_name": shard_name,
            "config_hash": self.loader.storage_spec.config_hash,
            "feature_names": [feature.name for feature in self.schema.features],
        }
        fingerprint = Checksum(json.dumps(header, sort_keys=True).encode())
        for column in ("id_hash", "size", "version_hash", "group_hash"):
            fingerprint.update(samples.rows[column].tobytes())
        for feature in self.schema.features:
            fingerprint.update(feature.serialize_values(samples.values[feature.name]))
        return fingerprint.hexdigest()

    def _add_feature_stats(self, checkpoint: ShardCheckpoint, samples: SampleTable) -> ShardCheckpoint:
        """Returns `checkpoint` with the statistics of each feature over the samples that were not rejected."""
        if rejected_ids := {rejection.id for rejection in checkpoint.rejected}:
            samples = samples[np.array([sample_id not in rejected_ids for sample_id in samples.get_stored_ids()])]
        stats = {feature.name: feature.compute_stats(samples.values[feature.name]) for feature in self.schema.features}
        target = self.schema.target
        if target.depends_on_image:  # what is stored differs from `samples.values`
            stats[target.name] = checkpoint.stats.get(target.name) or self._read_target_stats(checkpoint.shard)
        return copy.replace(checkpoint, stats=stats)

    def _read_target_stats(self, committed_shard: Shard) -> Stats:
        target = self.schema.target
        records = map(example.decode_record, ShardReader(self.output.directory, committed_shard))
        record_stats = (target.compute_stats([target.decode_value(record)]) for record in records)
        return functools.reduce(Stats.merge, record_stats, Stats())

    def _encode_batches(self, samples: SampleTable, has_thumbnails: bool) -> Generator[RecordBatch]:
        """With `has_thumbnails`, the ledger gets its thumbnails from the cache, so that none is computed."""
        loader = self.loader
        if has_thumbnails:
            loader = copy.replace(loader, storage_spec=copy.replace(loader.storage_spec, needs_thumbnails=False))
        cache_files = () if loader.storage_spec.is_passthrough else self.cache_files
        encode_batch = functools.partial(encode_record_batch, self.schema, loader.storage_spec)
        return process_batches(samples, loader, encode_batch, self.progress, cache_files)

    def _write_files(self, shard_name: str, samples: SampleTable, fingerprint: str) -> ShardCheckpoint:
        """Writes the shard, its index and its ledger."""
        storage_spec = self.loader.storage_spec
        target = self.schema.target
        index_name = naming.get_index_filename(shard_name)
        ledger_name = naming.get_ledger_filename(shard_name)
        cached_thumbnails = b""
        if storage_spec.is_passthrough and storage_spec.needs_thumbnails:  # the cache has these, but not the images
            cached_thumbnails = read_cached_thumbnails(samples, self.cache_files, storage_spec.config_hash)

        ledger_writer = LedgerWriter(samples, storage_spec)
        image_stats = ImageStats()
        target_stats = Stats()
        rejections = []
        with stage_shard_files(self.output, shard_name, index_name, ledger_name) as staged_files:
            batches = self._encode_batches(samples, bool(cached_thumbnails))
            with files.create_file(staged_files.get_path(shard_name)) as file, closing(batches):
                writer = ShardWriter(file)
                for batch in batches:
                    ledger_writer.append_batch(batch.ledger_batch, writer.offsets[-1])
                    writer.append_records(batch.data, batch.record_lengths)
                    image_stats += batch.image_stats
                    target_stats = target_stats.merge(batch.target_stats)
                    rejections += batch.rejections
                files.start_writeback(file)  # the disk catches up while the index and the ledger are built
                index = serialize_index(writer.offsets)
                target_hashes = hash_values(target, samples.values[target.name])
                ledger = ledger_writer.build_ledger(target_hashes, cached_thumbnails).to_bytes()
            files.write_bytes(staged_files.get_path(index_name), index)
            files.write_bytes(staged_files.get_path(ledger_name), ledger)

        shard = Shard(
            name=shard_name,
            split=naming.SPLITS[samples.rows["split"][0]],
            count=len(writer.offsets) - 1,
            size=writer.offsets[-1],
            checksum=writer.get_checksum(),
            index_checksum=compute_checksum(index),
            block_checksums=writer.get_block_checksums(),
            fingerprint=fingerprint,
            smallest=image_stats.min_shape,
            largest=image_stats.max_shape,
            value_range=[image_stats.min_value, image_stats.max_value] if image_stats.max_shape else [],
            encodings=dict(sorted(image_stats.encodings.items())),
            changes=dict(sorted(image_stats.changes.items())),
            ledger_checksum=compute_checksum(ledger),
        )
        return ShardCheckpoint(shard, rejections, staged_files.staged_names, {target.name: target_stats})
