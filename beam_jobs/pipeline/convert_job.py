"""A conversion as a `Job`: its steps, and how its inputs reach workers on other machines."""

import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self, override

from beam_jobs import executor
from beam_jobs.annotations.context import AnnotationFiles
from beam_jobs.class_names import ClassList
from beam_jobs.environment import CODEC_PACKAGES, EnvironmentVersions, get_installed_versions
from beam_jobs.output.directory import SCRATCH_DIRECTORY
from beam_jobs.output.overwrite_policy import OverwritePolicy
from beam_jobs.output.previous_dataset import CacheFile
from beam_jobs.output.shard_checkpoints import ShardCheckpoint
from beam_jobs.pipeline.job import Job
from beam_jobs.planning import sharding
from beam_jobs.planning.cache_index import PreprocessResult
from beam_jobs.planning.dataset_spec import DatasetSpec, StorageSpec, add_sample_keys
from beam_jobs.planning.sharding import Plan
from beam_jobs.sample_table import SampleTable
from beam_jobs.settings import Settings
from beam_jobs.sources.base import Source
from beam_jobs.sources.detection import detect_source
from beam_jobs.tasks import preprocess
from beam_jobs.tasks.commit_dataset import commit_dataset
from beam_jobs.tasks.image_loader import ImageLoader
from beam_jobs.tasks.preprocess import PreprocessTask
from beam_jobs.tasks.scan import scan_source
from beam_jobs.tasks.task import StagedValue, StepOutput, create_staging_error, stage_values
from beam_jobs.tasks.write_shard import ShardBuilder, ShardTask
from schemas.manifest import Manifest
from schemas.storage import files

type _PathMapper = Callable[[str], str]


@dataclass(frozen=True)
class ScannedDataset:
    dataset_spec: DatasetSpec
    samples: StagedValue[SampleTable]


@dataclass(frozen=True, kw_only=True)
class ConvertJob(Job[OverwritePolicy, ScannedDataset, Plan, ShardCheckpoint, Manifest]):
    transform_name = "ConvertImages"
    progress_description = "Converting"

    source: Source
    annotation_files: AnnotationFiles
    versions: Mapping[str, str]  # of tfshard and the codecs
    needs_lease: bool = False  # in a user's own pipeline, no launcher has taken the output's lease

    @classmethod
    def from_policy(cls, overwrite_policy: OverwritePolicy, scratch_directory: str, quiet: bool = True) -> ConvertJob:
        """Opens the source that the policy's settings name. What must be unpacked goes to `scratch_directory`."""
        settings = overwrite_policy.settings
        source = detect_source(settings, scratch_directory, quiet)
        return cls(
            overwrite_policy=overwrite_policy,
            workers=settings.workers,
            source=source,
            annotation_files=AnnotationFiles.from_settings(settings, source.root),
            versions=get_installed_versions("tfshard", *CODEC_PACKAGES),
        )

    @property
    def settings(self) -> Settings:
        return self.overwrite_policy.settings

    # The steps

    @override
    def scan_input(self) -> StepOutput[ScannedDataset]:
        if self.needs_lease:
            self.output.acquire_lease()
        self.output.check_lease()
        previous_manifest = self.overwrite_policy.get_previous_manifest()
        previous_schema = previous_manifest.schema if previous_manifest else None
        annotated = scan_source(self.source, self.annotation_files, self.settings, previous_schema)
        self.overwrite_policy.check_schema(annotated.schema.features, annotated.pixel_format.dtype)
        dataset_spec = DatasetSpec.from_samples(annotated, self.settings, self.versions)
        samples = add_sample_keys(annotated.samples, self.settings.seed)
        del annotated  # frees the rows that `samples` has copied

        storage_spec = dataset_spec.storage_spec
        pool = executor.start_process_pool(int(storage_spec.estimate_costs(samples).sum()))
        process_count = pool.process_count if pool else 0
        plan_needs_images = self.settings.has_sampled_splits or previous_manifest is not None
        tasks = []
        if plan_needs_images or self._has_too_few_shards(samples, storage_spec, process_count):
            tasks = self._create_preprocess_tasks(samples, storage_spec, process_count)
        (staged_samples,) = stage_values(self.output, [samples])
        return StepOutput(ScannedDataset(dataset_spec, staged_samples), tasks)

    def _has_too_few_shards(self, samples: SampleTable, storage_spec: StorageSpec, process_count: int) -> bool:
        """Returns whether preprocessing would use worker processes that the shards alone would leave idle."""
        if not process_count or storage_spec.is_passthrough:  # such rows need no decoding, and are never cached
            return False
        if files.is_remote(self.output.directory):  # the cache would triple the traffic, so each task uses threads
            return False
        return not sharding.can_shards_occupy_workers(samples, storage_spec, self.settings, process_count)

    def _create_preprocess_tasks(
        self, samples: SampleTable, storage_spec: StorageSpec, process_count: int
    ) -> list[PreprocessTask]:
        previous_dataset = self.overwrite_policy.load_previous_dataset()
        tables = preprocess.split_pending_samples(samples, previous_dataset, storage_spec, process_count)
        if not tables:
            return []
        thread_count = executor.get_threads_per_task(len(tables), self.workers)
        known_hashes = preprocess.get_known_hashes(previous_dataset, storage_spec)
        loader = ImageLoader(self.source, storage_spec, thread_count, known_hashes)
        staged_loader, *staged_tables = stage_values(self.output, [loader, *tables])
        self.progress.start_preprocessing(sum(map(len, tables)))
        return [PreprocessTask(table, staged_loader, self.output, self.progress) for table in staged_tables]

    @override
    def plan_shards(self, scan_result: ScannedDataset, preprocess_results: Iterable[CacheFile]) -> StepOutput[Plan]:
        dataset_spec = scan_result.dataset_spec
        results = map(self._read_preprocess_result, preprocess_results)
        plan, samples, cache_files = sharding.plan_dataset(
            dataset_spec, scan_result.samples.read_value(), results, self.overwrite_policy
        )
        shards = sharding.assign_shards(samples, dataset_spec.storage_spec, self.settings)

        thread_count = executor.get_threads_per_task(len(shards), self.workers)
        loader = ImageLoader(self.source, dataset_spec.storage_spec, thread_count)
        builder = ShardBuilder(loader, dataset_spec.schema, cache_files, self.output, self.progress)
        tables = (samples[indices] for indices in shards.values())
        staged_builder, *staged_tables = stage_values(self.output, itertools.chain([builder], tables))
        tasks = [ShardTask(name, table, staged_builder) for name, table in zip(shards, staged_tables, strict=True)]
        self.progress.start_writing(len(samples), plan.update.changes if plan.update else {})
        return StepOutput(plan, tasks)

    def _read_preprocess_result(self, cache_file: CacheFile) -> PreprocessResult:
        ledger = cache_file.read_ledger()
        if not ledger:
            raise create_staging_error(self.output, cache_file.ledger_path)
        return PreprocessResult(cache_file, ledger)

    @override
    def commit_shards(self, plan: Plan, checkpoints: Iterable[ShardCheckpoint]) -> Manifest:
        return commit_dataset(plan, checkpoints, self.settings, self.overwrite_policy)

    # Inputs for workers on other machines

    def stage_local_inputs(self, scratch_directory: str) -> Self:
        """Copies the inputs that only this machine has into staging, and returns a job that reads those copies."""
        copy_input = self._create_input_copier(
            self.output.get_staging_path(SCRATCH_DIRECTORY, self.output.run_id), scratch_directory
        )
        return self._with_inputs(self.source.relocate_paths(copy_input), copy_input)

    def adapt_to_cluster(
        self, scratch_directory: str, threads_per_worker: int | None, template_directory: str | None
    ) -> Self:
        """`threads_per_worker` is the default of `--workers`. A template keeps local files in `template_directory`."""
        job = replace(
            self,
            environment=EnvironmentVersions.from_this_process(),
            workers=self.workers or threads_per_worker,
            is_template=bool(template_directory),
        )
        if not template_directory:
            return job.stage_local_inputs(scratch_directory)
        copy_input = self._create_input_copier(
            files.join_path(template_directory, self.output.run_id), scratch_directory
        )
        source = self.source if self._has_remote_source else self.source.relocate_paths(copy_input)
        return job._with_inputs(source, copy_input)

    @override
    def reopen_inputs(self) -> Self:
        """Reopens the source and the class list if they are in an object store. Local files were copied once."""
        if not self._has_remote_source:
            return self._reread_class_list() if files.is_remote(self.settings.classes or "") else self
        with tempfile.TemporaryDirectory(prefix="tfshard-") as scratch_directory:
            source = detect_source(self.settings, scratch_directory, quiet=True)
            job = self._with_inputs(source, lambda path: path)
            return job._reread_class_list().stage_local_inputs(scratch_directory)

    @property
    def _has_remote_source(self) -> bool:
        return files.is_remote(self.settings.source_path or "")

    def _reread_class_list(self) -> Self:
        if not self.settings.classes:
            return self
        path = self.annotation_files.by_option_value[self.settings.classes].read_path
        class_list = ClassList.from_file(path, self.settings.text_encoding)
        return replace(self, annotation_files=replace(self.annotation_files, class_list=class_list))

    def _with_inputs(self, source: Source, map_annotation_path: _PathMapper) -> Self:
        annotation_files = self.annotation_files.relocate_paths(map_annotation_path, source.root)
        return replace(self, source=source, annotation_files=annotation_files, is_remote=True)

    def _create_input_copier(self, target_directory: str, scratch_directory: str) -> _PathMapper:
        """Returns a function that gives the path at which workers find an input, after copying it there if needed.

        A user's own directory is never copied: it must be on a shared disk.
        """
        copied_paths: dict[str, str] = {}

        def copy_input(path: str) -> str:
            if files.is_remote(path) or files.is_within(path, self.output.directory):
                return path
            if (
                os.path.isdir(path)
                and not self.settings.is_catalog_source
                and not files.is_within(path, scratch_directory)
            ):
                return path
            if path not in copied_paths:
                copied_paths[path] = files.join_path(target_directory, f"shared-{len(copied_paths)}")
                files.copy_tree(path, copied_paths[path])
            return copied_paths[path]

        return copy_input
