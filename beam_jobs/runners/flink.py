"""The adapter for Flink: it checks the worker environment, and sizes and finds a job through the REST API."""

import functools
import json
import math
import os
import pickle
import shutil
import socket
import time
import urllib.parse
from typing import Any, NamedTuple

from beam_jobs.environment import EnvironmentVersions
from beam_jobs.runners.base import JobPaths
from beam_jobs.runners.cluster import ClusterRunner, JobHandle
from schemas.errors import TfshardError, UsageError, check_choice, format_list

_REQUEST_TIMEOUT_SECONDS = 10
_HEARTBEAT_TIMEOUT_SECONDS = 90
_CORES_PER_PROCESS = 2  # on small arrays, the GIL keeps one process from using more
_ENVIRONMENT_TYPES = ("EXTERNAL", "DOCKER", "PROCESS", "LOOPBACK")
_OPTIONS_THAT_STAGE_FILES = ("extra_packages", "requirements_file", "setup_file", "files_to_stage")
_WORKER_POOL_FLAGS = "--environment_type EXTERNAL --environment_config localhost:50000"
_ARTIFACTS_DIR_HINT = "--artifacts_dir with a directory that every TaskManager can read"


class _TaskManager(NamedTuple):
    core_count: int
    slot_count: int


class FlinkRunner(ClusterRunner):
    # By default Flink retries no batch task, and a job cannot request it: Beam's option affects only streaming jobs.
    max_attempts = 3

    @property
    def _master_url(self) -> str | None:
        """The URL of the JobManager's REST API, or None if Beam starts an embedded Flink."""
        master = self.option_values.get("flink_master", "[auto]").rstrip("/")
        if master.startswith("["):
            return None
        return master if "://" in master else f"http://{master}"

    @property
    def _environment_type(self) -> str:
        """Where Beam runs the Python workers. LOOPBACK means in the launcher's process."""
        return self.option_values.get("environment_type", "DOCKER" if self._master_url else "LOOPBACK")

    @property
    def outlives_launcher(self) -> bool:
        return bool(self._master_url) and self._environment_type != "LOOPBACK"

    @property
    def can_stage_files(self) -> bool:
        # By default, the job server keeps staged files in the launcher's temporary directory.
        return not self._master_url or self._has_any_option("artifacts_dir", "flink_submit_uber_jar")

    def _has_any_option(self, *names: str) -> bool:
        return any(name in self.option_values for name in names)

    def get_unsupported_options(self) -> set[str]:
        # With `output_executable_path`, Beam writes a jar and runs nothing.
        return super().get_unsupported_options() | (self.option_values.keys() & {"output_executable_path"})

    def validate_job(self, paths: JobPaths) -> None:
        self._check_options_are_supported()
        process_count = self.option_values.get("sdk_worker_parallelism", "1")
        if not process_count.isdecimal():
            raise UsageError(
                "--sdk_worker_parallelism must be the number of processes for each TaskManager, such as 4, "
                f"got {process_count!r}.",
                "invalid_integer",
            )
        check_choice("--environment_type", self._environment_type, _ENVIRONMENT_TYPES)
        if self._master_url:
            self._fetch_json("overview")  # fails if the JobManager is unreachable
            self._check_worker_environment(self._master_url)
        if self._environment_type == "DOCKER":
            self._check_paths_are_remote(paths, "Workers in Docker, which share no directory with their host,", "s3://")
        if not self._has_any_option("job_endpoint", "flink_submit_uber_jar"):
            self._check_job_server()
        super().validate_job(paths)

    def _check_worker_environment(self, master_url: str) -> None:
        """Checks that the TaskManagers can reach Python workers, and that those can get the job's code."""
        has_custom_image = self._has_any_option("environment_config", "environment_options")
        if self._environment_type == "DOCKER" and not has_custom_image and not self.can_stage_files:
            raise UsageError(
                "Specify where Flink's Python workers run, because Beam's Docker image cannot fetch tfshard from this "
                f"machine. For a worker pool beside each TaskManager, pass {_WORKER_POOL_FLAGS}. For a Docker image "
                f"that has tfshard, pass --environment_config IMAGE. For Beam's image, pass {_ARTIFACTS_DIR_HINT}. "
                "See docs/clusters.md.",
                "worker_environment_required",
            )
        if self._environment_type == "LOOPBACK" and not _is_local_url(master_url):
            raise UsageError(
                f"LOOPBACK workers run in this process, where the TaskManagers of {master_url} cannot reach them. "
                f"Start a worker pool beside each TaskManager, and pass {_WORKER_POOL_FLAGS}.",
                "loopback_unreachable",
            )
        if self.outlives_launcher and not self.can_stage_files:
            for name in self.option_values.keys() & _OPTIONS_THAT_STAGE_FILES:
                raise UsageError(
                    f"{self.options.get_flag(name)} stages files on this machine, where Flink's workers cannot fetch "
                    f"them. Install them on the workers, or pass {_ARTIFACTS_DIR_HINT}.",
                    "staged_files_unreachable",
                )

    def _check_job_server(self) -> None:
        """Checks that the launcher can start Beam's job server, a Java program that submits the job to Flink."""
        java = self.option_values.get("job_server_java_launcher", "java")
        if not shutil.which(java):
            raise TfshardError(
                f"Beam needs Java on this machine to submit a job to Flink, and {java} was not found. Install it.",
                "java_not_found",
            )
        jar_path = self.option_values.get("flink_job_server_jar", "")
        if jar_path and "://" not in jar_path and not os.path.isfile(jar_path):
            raise UsageError(f"--flink_job_server_jar must be a file, got {jar_path!r}.", "job_server_jar_not_found")

    def _fetch_json(self, endpoint: str) -> Any:
        """Returns the response of the JobManager's REST API to a GET of `endpoint`."""
        import urllib.request

        try:
            with urllib.request.urlopen(f"{self._master_url}/{endpoint}", timeout=_REQUEST_TIMEOUT_SECONDS) as response:
                return json.load(response)
        except (OSError, ValueError) as error:
            raise TfshardError(
                f"Cannot reach Flink at {self._master_url} ({error}). Check --flink_master.", "flink_unreachable"
            ) from None

    def _fetch_task_managers(self) -> list[dict[str, Any]]:
        return self._fetch_json("taskmanagers")["taskmanagers"]

    @functools.cached_property
    def _largest_task_manager(self) -> _TaskManager | None:
        """None if the workers run in the launcher, or the cluster starts TaskManagers only once it has a job."""
        if not self.outlives_launcher:
            return None
        task_managers = [
            _TaskManager(entry["hardware"]["cpuCores"], entry["slotsNumber"]) for entry in self._fetch_task_managers()
        ]
        return max(task_managers, default=None)

    @property
    def _processes_per_task_manager(self) -> int:
        """The count of Python workers. Beam's default is one for all slots, and a slot uses only one at a time."""
        if not self._largest_task_manager:
            return 1
        core_count, slot_count = self._largest_task_manager
        default_count = math.ceil(core_count / _CORES_PER_PROCESS)
        requested_count = int(self.option_values.get("sdk_worker_parallelism", default_count))
        return min(requested_count or core_count, slot_count)  # for 0, Beam starts about one for each core

    @property
    def threads_per_worker(self) -> int | None:
        if not self._largest_task_manager:
            return None
        return math.ceil(self._largest_task_manager.core_count / self._processes_per_task_manager)

    def get_default_flags(self) -> list[str]:
        flags = ["--job_server_timeout=300"]
        if not self._master_url:
            return flags
        overview = self._fetch_json("overview")
        flags.append(f"--sdk_worker_parallelism={self._processes_per_task_manager}")
        if "flink_job_server_jar" not in self.option_values:
            flags.append(f"--flink_version={self._select_job_server_version(overview['flink-version'])}")
        if "parallelism" in self.option_values:
            return flags
        if not overview["slots-total"]:
            raise TfshardError(
                f"{self._master_url} has no task slots. Start a TaskManager, or pass --parallelism N.", "no_task_slots"
            )
        return [*flags, f"--parallelism={overview['slots-available'] or overview['slots-total']}"]

    def _select_job_server_version(self, flink_release: str) -> str:
        """Returns the major and minor version of the job server that Beam must download for `flink_release`.

        A job server for another version would fail only after it has submitted the job.
        """
        from apache_beam.options.pipeline_options import FlinkRunnerOptions

        version = ".".join(flink_release.split(".")[:2])
        published_versions = FlinkRunnerOptions.PUBLISHED_FLINK_VERSIONS
        if version not in published_versions:
            raise UsageError(
                f"{self._master_url} runs Flink {flink_release}, but this Beam has job servers for "
                f"{format_list(published_versions, 9)}. Use one of those, or pass your own as --flink_job_server_jar.",
                "unsupported_flink_version",
            )
        if self.option_values.get("flink_version", version) != version:
            raise UsageError(
                f"{self._master_url} runs Flink {flink_release}. Omit --flink_version.", "flink_version_mismatch"
            )
        return version

    def _add_runner_steps(self, pipeline: Any) -> None:
        """Adds a step that fails at once on each worker that lacks tfshard or has other versions of it or its codecs.

        If a worker cannot unpickle its first DoFn, Flink waits three minutes and then loses the error. This DoFn can be
        unpickled without tfshard's code, so its error reaches the launcher.
        """
        import apache_beam as beam

        pickled_versions = pickle.dumps(EnvironmentVersions.from_this_process())

        class CheckWorkerFn(beam.DoFn):  # a local class is pickled by value
            def process(self, impulse: bytes) -> None:
                pass

            def finish_bundle(self) -> None:  # Flink gives every slot a bundle, even an empty one
                pickle.loads(pickled_versions)

        _ = pipeline | "StartWorkerCheck" >> beam.Impulse() | "CheckWorkers" >> beam.ParDo(CheckWorkerFn())

    def _create_handle_from_name(self, job_name: str) -> JobHandle:
        return JobHandle(job_name, cancel_hint=f"Flink's dashboard, where it is called {job_name}")

    def _find_job(self, result: Any, job_name: str) -> JobHandle | None:
        """Polls the JobManager for a running job of that name, because Beam's result does not have Flink's id."""
        while self._master_url and result.state not in ("DONE", "FAILED", "CANCELLED"):
            for job in self._fetch_json("jobs/overview")["jobs"]:
                is_running = job["end-time"] < 0
                if job["name"] == job_name and is_running:
                    return JobHandle(
                        job["jid"],
                        url=f"{self._master_url}/#/job/running/{job['jid']}/overview",
                        cancel_hint=f"curl -X PATCH {self._master_url}/jobs/{job['jid']}",
                    )
            time.sleep(0.3)
        return None

    def _wait_for_failure_detection(self) -> None:
        """Waits until each TaskManager has sent a new heartbeat or has been removed.

        A dead TaskManager's slots are offered until its heartbeat times out, and a job would wait for them.
        """
        if not self._master_url:
            return
        initial_heartbeats = self._fetch_heartbeats()
        deadline = time.monotonic() + _HEARTBEAT_TIMEOUT_SECONDS
        while initial_heartbeats & self._fetch_heartbeats() and time.monotonic() < deadline:
            time.sleep(0.5)

    def _fetch_heartbeats(self) -> set[tuple[str, int]]:
        """Returns each TaskManager's id and the timestamp of its last heartbeat, which the API misnames."""
        return {(entry["id"], entry["timeSinceLastHeartbeat"]) for entry in self._fetch_task_managers()}

    def _format_interrupt_message(self, handle: JobHandle) -> str:
        if not self.outlives_launcher:
            return "The workers ran in this process, so the job cannot finish. Run the same command to resume."
        return super()._format_interrupt_message(handle)

    def _translate_error(self, error: Exception) -> TfshardError:
        if "Service failed to start up" in str(error):  # Beam has no error type for this
            return TfshardError(
                "Beam's job server did not start, so nothing was submitted. To see why, run `java -jar` on "
                "--flink_job_server_jar, or on the file that Beam downloaded to ~/.apache_beam/cache/jars.",
                "job_server_failed",
            )
        return super()._translate_error(error)


def _is_local_url(url: str) -> bool:
    """Returns whether the URL's host is this machine, which can bind only its own addresses."""
    try:
        family, *_, address = socket.getaddrinfo(urllib.parse.urlsplit(url).hostname, 0)[0]
        with socket.socket(family) as probe:
            probe.bind(address)
    except OSError:
        return False
    return True
