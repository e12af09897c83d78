"""An export as a `Job`: one task rewrites each part of the dataset into one exported file."""

import itertools
import json
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Self, override

import msgspec

from beam_jobs import executor
from beam_jobs.exports.model_garden import build_label_map_files, create_model_garden_task
from beam_jobs.exports.records import ExportPart, RecordRewriter, RewriteSpec, plan_export_parts
from beam_jobs.output import directory, shard_checkpoints
from beam_jobs.output.commit import commit_output
from beam_jobs.output.directory import OutputDirectory
from beam_jobs.output.overwrite_policy import ExportOverwritePolicy
from beam_jobs.output.shard_checkpoints import Checkpoint
from beam_jobs.pipeline.job import Job
from beam_jobs.tasks.progress import ProgressReporter
from beam_jobs.tasks.task import StagedValue, StepOutput, stage_shard_files, stage_values
from schemas import concurrency, export_format, naming, tfrecord
from schemas.errors import DatasetError
from schemas.export_format import ExportedShard, ExportManifest
from schemas.hashing import Checksum, compute_checksum
from schemas.manifest import Manifest
from schemas.shard_io import ShardReader, append_records
from schemas.storage import files

ExportCheckpoint = Checkpoint[ExportedShard]

_MIN_REMOTE_THREAD_COUNT = 8  # concurrent requests for one file, which hide a store's latency
_MAX_PENDING_INPUT_BYTES = 128 << 20  # of the dataset, for all blocks of a task that are in progress


@dataclass(frozen=True, kw_only=True)
class ExportJob(Job[ExportOverwritePolicy, Manifest, None, ExportCheckpoint, ExportManifest]):
    transform_name = "ExportRecords"
    progress_description = "Exporting"

    dataset_directory: str
    manifest_checksum: str  # stands for the manifest, which would make the job grow with the data

    @property
    def _manifest_path(self) -> str:
        return files.join_path(self.dataset_directory, naming.MANIFEST_FILE)

    def _read_manifest(self) -> Manifest:
        content = files.read_if_exists(self._manifest_path)
        if content is None or compute_checksum(content) != self.manifest_checksum:
            raise DatasetError(
                f"{self.dataset_directory} was replaced while it was exported, or a cluster's workers cannot see it. "
                "Run the command again once they can.",
                "dataset_replaced",
            )
        return Manifest.from_bytes(content, self._manifest_path)

    @override
    def reopen_inputs(self) -> Self:
        return replace(self, manifest_checksum=compute_checksum(files.read_bytes(self._manifest_path)))

    @override
    def scan_input(self) -> StepOutput[Manifest]:
        self.output.check_lease()
        return StepOutput(self._read_manifest())

    @override
    def plan_shards(self, scan_result: Manifest, preprocess_results: Iterable[Any]) -> StepOutput[None]:
        manifest = scan_result
        rewriting = RewriteSpec.from_manifest(manifest)
        config_hash = _compute_config_hash(rewriting)
        parts_by_fingerprint = {_compute_fingerprint(part, config_hash): part for part in plan_export_parts(manifest)}
        previous_export = directory.read_previous_export(self.output)
        committed_shards = {shard.fingerprint: shard for shard in previous_export.shards} if previous_export else {}

        new_parts = [part for fingerprint, part in parts_by_fingerprint.items() if fingerprint not in committed_shards]
        if len(new_parts) > 1:  # a single file is written as fast on this process's threads
            executor.start_process_pool(
                sum(rewriting.estimate_cost(part.shard, len(part.record_indices)) for part in new_parts)
            )
        thread_count = executor.get_threads_per_task(len(new_parts), self.workers)
        writer = ExportWriter(self.dataset_directory, rewriting, thread_count, self.output, self.progress)
        (staged_writer,) = stage_values(self.output, [writer])
        tasks = [
            ExportTask(part, fingerprint, committed_shards.get(fingerprint), staged_writer)
            for fingerprint, part in parts_by_fingerprint.items()
        ]
        self.progress.start_writing(sum(manifest.splits.values()), {})
        return StepOutput(None, tasks)

    @override
    def commit_shards(self, plan: None, checkpoints: Iterable[ExportCheckpoint]) -> ExportManifest:
        manifest = self._read_manifest()  # again, to notice a dataset that was replaced in the meantime
        checkpoints_by_name = {checkpoint.shard.name: checkpoint for checkpoint in checkpoints}
        ordered_checkpoints = [checkpoints_by_name[part.filename] for part in plan_export_parts(manifest)]
        trainer_task = create_model_garden_task(manifest.target)
        label_map_files = (
            build_label_map_files(manifest.target.classes, trainer_task.first_label) if trainer_task else {}
        )
        export_manifest = ExportManifest(
            name=manifest.name,
            source=self.overwrite_policy.source_identity,
            features=manifest.features,
            dtype=RewriteSpec.from_manifest(manifest).exported_dtype,
            shape=manifest.shape,
            shards=[checkpoint.shard for checkpoint in ordered_checkpoints],
            files=list(label_map_files),
        )
        metadata_files = {**label_map_files, export_format.MANIFEST_FILE: export_manifest.to_bytes()}
        commit_output(self.output, directory.EXPORT_OUTPUT, ordered_checkpoints, metadata_files)
        return export_manifest


def _hash_json(content: dict[str, Any]) -> str:
    return compute_checksum(json.dumps(content, sort_keys=True).encode())


def _compute_config_hash(rewriting: RewriteSpec) -> str:
    """Returns a hash of all that determines what a record becomes. The features have the keys of the manifest."""
    return _hash_json(
        {
            "release": naming.RELEASE,
            "features": msgspec.to_builtins(rewriting.features, str_keys=True),
            "raw_dtype": rewriting.raw_dtype,
            "dtype": rewriting.exported_dtype,
        }
    )


def _compute_fingerprint(part: ExportPart, config_hash: str) -> str:
    """Returns a hash of every input that determines the exported file's bytes."""
    return _hash_json(
        {
            "config_hash": config_hash,
            "name": part.filename,
            "shard_checksum": part.shard.checksum,
            "records": [part.record_indices.start, part.record_indices.stop],
            "first_source_id": part.first_source_id,
        }
    )


@dataclass(frozen=True)
class ExportTask:
    """Writes one exported file, unless an earlier run finished it."""

    part: ExportPart
    fingerprint: str
    committed_shard: ExportedShard | None  # the previous export's file with that fingerprint
    writer: StagedValue[ExportWriter]

    def run_task(self) -> ExportCheckpoint:
        writer = self.writer.read_value()
        output = writer.output
        output.check_lease()
        kept_checkpoint = shard_checkpoints.find_staged_checkpoint(self.fingerprint, output, ExportCheckpoint)
        if not kept_checkpoint and self.committed_shard:
            kept_checkpoint = shard_checkpoints.verify_checkpoint_files(
                Checkpoint(self.committed_shard, [], {}), output
            )
        checkpoint = kept_checkpoint or writer.write_part(self.part, self.fingerprint)
        checkpoint.save_to_staging(output)
        writer.progress.finish_shard(self.part.filename, checkpoint.shard.count, was_kept=bool(kept_checkpoint))
        return checkpoint


@dataclass(frozen=True)
class ExportWriter:
    """What all files of an export are written with."""

    dataset_directory: str
    rewriting: RewriteSpec
    thread_count: int | None  # None means one for each core
    output: OutputDirectory
    progress: ProgressReporter

    def write_part(self, part: ExportPart, fingerprint: str) -> ExportCheckpoint:
        checksum = Checksum()
        size = 0
        with (
            stage_shard_files(self.output, part.filename) as staged_files,
            files.create_file(staged_files.get_path(part.filename)) as file,
            closing(self._rewrite_blocks(part)) as blocks,
        ):
            for data, record_lengths in blocks:
                executor.raise_if_cancelled()
                append_records(file, data)
                checksum.update(data)
                size += len(data)
                self.progress.add_progress(len(record_lengths))
        shard = ExportedShard(
            part.filename, part.shard.split, len(part.record_indices), size, checksum.hexdigest(), fingerprint
        )
        return Checkpoint(shard, [], staged_files.staged_names)

    def _rewrite_blocks(self, part: ExportPart) -> Generator[tuple[bytes, list[int]]]:
        """Yields the framed records and their lengths, for each block of the dataset's shard that `part` overlaps."""
        reader = ShardReader(self.dataset_directory, part.shard)
        rewriter = RecordRewriter(self.rewriting)
        thread_count = self.thread_count or concurrency.count_usable_cores()
        if files.is_remote(self.dataset_directory):
            thread_count = max(thread_count, _MIN_REMOTE_THREAD_COUNT)

        def rewrite_block(block: tuple[int, slice]) -> tuple[bytes, list[int]]:
            block_index, record_slice = block
            first_record_index = reader.block_boundaries[block_index] + record_slice.start
            source_ids = itertools.count(part.first_source_id + first_record_index - part.record_indices.start)
            payloads = reader.read_block(block_index)[record_slice]
            return tfrecord.frame_records(list(map(rewriter.rewrite_record, payloads, source_ids, strict=False)))

        def get_capacity_fraction(block: tuple[int, slice]) -> float:
            block_index, _ = block
            start, end = reader.offsets[reader.block_boundaries[block_index : block_index + 2]]
            return max(1 / (2 * thread_count), (end - start) / _MAX_PENDING_INPUT_BYTES)

        pool = concurrency.get_thread_pool(thread_count)
        yield from concurrency.map_ordered(
            pool, rewrite_block, reader.find_blocks(part.record_indices), 1, get_capacity_fraction
        )
