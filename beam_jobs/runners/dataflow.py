"""The adapter for Google Cloud Dataflow: its required options, its templates, and the link to a job's console."""

import importlib
import re
from typing import Any

from beam_jobs.runners.base import JobPaths
from beam_jobs.runners.cluster import ClusterRunner, JobHandle
from schemas.errors import TfshardError, UsageError
from schemas.storage import files

_REQUIRED_OPTIONS = ("project", "region", "temp_location")
_BUCKET_DIRECTORY_PATTERN = re.compile(r"gs://[a-z0-9][-_.a-z0-9]+[a-z0-9]/[^\r\n]+")
# Dataflow starts one process for each core. The second thread works while the first waits for the bucket.
_THREADS_PER_PROCESS = 2


class DataflowRunner(ClusterRunner):
    @property
    def outlives_launcher(self) -> bool:
        return True

    @property
    def threads_per_worker(self) -> int | None:
        has_single_process = "no_use_multiple_sdk_containers" in self.option_values.get("experiments", ())
        return None if has_single_process else _THREADS_PER_PROCESS

    @property
    def runs_later(self) -> bool:
        is_dry_run = str(self.option_values.get("dry_run", "")).lower() not in ("false", "0", "")
        return is_dry_run or "template_location" in self.option_values

    @property
    def template_directory(self) -> str | None:
        if not self.runs_later:
            return None
        staging_location = self.option_values.get("staging_location", self.option_values["temp_location"])
        return files.join_path(staging_location, "tfshard-inputs")

    def get_unsupported_options(self) -> set[str]:
        return set()

    def validate_job(self, paths: JobPaths) -> None:
        self._check_cloud_options()
        self._check_paths_are_remote(paths, "Dataflow's workers", "gs://")
        try:
            importlib.import_module("google.cloud.storage")
        except ImportError:
            raise TfshardError(
                'Dataflow needs an extra. In the checkout: pip install ".[dataflow]"', "missing_extra"
            ) from None
        super().validate_job(paths)

    def _check_cloud_options(self) -> None:
        if missing_flags := [f"--{name}" for name in _REQUIRED_OPTIONS if name not in self.option_values]:
            raise UsageError(
                f"Dataflow needs {', '.join(missing_flags)}: --project P --region R --temp_location gs://B/tmp",
                "missing_dataflow_option",
            )
        # Given a location that it cannot use, Beam would create a bucket of its own.
        for name in ("temp_location", "staging_location"):
            if name in self.option_values and not _BUCKET_DIRECTORY_PATTERN.fullmatch(self.option_values[name]):
                raise UsageError(
                    f"--{name} must be a directory in an existing bucket, such as gs://BUCKET/tmp, "
                    f"got {self.option_values[name]!r}.",
                    "invalid_staging_location",
                )

    def _find_job(self, result: Any, job_name: str) -> JobHandle:
        job_id = result.job_id()
        project = self.option_values["project"]
        region = self.option_values["region"]
        return JobHandle(
            job_id,
            url=f"https://console.cloud.google.com/dataflow/jobs/{region}/{job_id}?project={project}",
            cancel_hint=f"gcloud dataflow jobs cancel {job_id} --project {project} --region {region}",
        )
