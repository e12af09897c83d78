"""The launcher's validation and default flags for Flink, against a mock of the JobManager's REST API."""

import http.server
import json
import sys
import threading

import pytest

import beam_jobs
from beam_jobs.runners import registry
from beam_jobs.runners.base import JobPaths
from beam_jobs.runners.flags import BeamOptions
from tests.helpers import write_pets

POOL_FLAGS = "--environment_type=EXTERNAL --environment_config=localhost:50000"
REMOTE_PATHS = JobPaths("s3://bucket/src", "s3://bucket/out")


class MockJobManager(http.server.HTTPServer):
    """Reports three equal TaskManagers, of which one is busy."""

    flink_release = "1.20.3"
    core_count = 8  # of each TaskManager
    slot_count = 4


class JobManagerHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        task_manager = {"slotsNumber": server.slot_count, "hardware": {"cpuCores": server.core_count}}
        responses = {
            "/overview": {
                "flink-version": server.flink_release,
                "slots-total": 3 * server.slot_count,
                "slots-available": 2 * server.slot_count,
            },
            "/taskmanagers": {"taskmanagers": [task_manager] * 3},
        }
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(responses[self.path]).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def job_manager():
    with MockJobManager(("127.0.0.1", 0), JobManagerHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def create_validated_runner(job_manager, flags, paths=REMOTE_PATHS):
    all_flags = [
        "--runner=flink",
        f"--flink_master=127.0.0.1:{job_manager.server_port}",
        f"--job_server_java_launcher={sys.executable}",  # any program will do, because no job server is started
        *flags.split(),
    ]
    runner = registry.create_runner(BeamOptions.from_flags(all_flags))
    runner.validate_job(paths)
    return runner


# For each case: the flags, the error's code, and a pattern for the option or value that its message names.
INVALID_FLAGS = {
    "no worker environment": ("", "worker_environment_required", "--environment_type"),
    "custom image, local output": ("--environment_config=image", "output_unreachable", "Docker.*/out"),
    "Beam's image, local output": ("--artifacts_dir=/shared", "output_unreachable", "Docker.*/out"),
    "pool without address": ("--environment_type=EXTERNAL", "invalid_beam_option", "external_service_address"),
    "lowercase environment type": (
        "--environment_type=external --environment_config=localhost:1",
        "invalid_choice",
        "EXTERNAL",
    ),
    "detached loopback": (
        "--environment_type=LOOPBACK --no_wait_until_finish",
        "cannot_detach",
        "--no_wait_until_finish",
    ),
    "staged package": (f"{POOL_FLAGS} --extra_package=more.whl", "staged_files_unreachable", "--extra_package "),
    "other Flink version": (f"{POOL_FLAGS} --flink_version=2.2", "flink_version_mismatch", "Flink 1.20.3"),
    "missing jar": (f"{POOL_FLAGS} --flink_job_server_jar=nowhere.jar", "job_server_jar_not_found", "nowhere.jar"),
    "missing Java": (f"{POOL_FLAGS} --job_server_java_launcher=no-java", "java_not_found", "no-java"),
    "invalid Java-side value": (f"{POOL_FLAGS} --execution_mode_for_batch=FAST", "invalid_beam_option", "BATCH_FORCED"),
    "misspelt flag": (f"{POOL_FLAGS} --execution_mode_for_bach=BATCH", "unknown_option", "--execution_mode_for_bach"),
    "non-integer process count": (
        f"{POOL_FLAGS} --sdk_worker_parallelism=all",
        "invalid_integer",
        "--sdk_worker_parallelism",
    ),
    "jar output": (
        f"{POOL_FLAGS} --output_executable_path=job.jar",
        "unsupported_beam_option",
        "--output_executable_path",
    ),
}


@pytest.mark.parametrize("flags, expected_code, expected_pattern", INVALID_FLAGS.values(), ids=INVALID_FLAGS)
def test_invalid_flags_fail_validation(job_manager, tmp_path, flags, expected_code, expected_pattern):
    with pytest.raises(beam_jobs.TfshardError, match=expected_pattern) as caught:
        create_validated_runner(job_manager, flags, JobPaths(None, str(tmp_path / "out")))
    assert caught.value.code == expected_code


def test_local_source_is_allowed_for_a_worker_pool_but_not_for_docker(job_manager, tmp_path):
    paths = JobPaths(str(write_pets(tmp_path / "src")), "s3://bucket/out")
    assert create_validated_runner(job_manager, POOL_FLAGS, paths).is_remote
    with pytest.raises(beam_jobs.UsageError) as caught:
        create_validated_runner(job_manager, "--environment_config=image", paths)
    assert caught.value.code == "input_unreachable"
    assert paths.source in str(caught.value)


@pytest.mark.parametrize(
    "flags, expected",
    [
        pytest.param(
            f"{POOL_FLAGS} --execution_mode_for_batch BATCH_FORCED --object_reuse --max_bundle_size=5",
            False,
            id="worker pool with Java-side options",
        ),
        pytest.param("--environment_config=image", False, id="custom image"),
        pytest.param("--environment_type=LOOPBACK", False, id="loopback"),
        pytest.param("--artifacts_dir=/shared --extra_package=more.whl", True, id="shared artifacts directory"),
        pytest.param("--flink_submit_uber_jar", True, id="uber jar"),
    ],
)
def test_wheel_is_staged_only_if_workers_can_fetch_it(job_manager, flags, expected):
    assert create_validated_runner(job_manager, flags).can_stage_files == expected


@pytest.mark.parametrize(
    "core_count, slot_count, flags, expected_processes, expected_threads",
    [
        pytest.param(32, 16, "", 16, 2, id="two cores per slot"),
        pytest.param(32, 32, "", 16, 2, id="one core per slot"),
        pytest.param(32, 1, "", 1, 32, id="one slot"),
        pytest.param(2, 2, "", 1, 2, id="two cores"),
        pytest.param(32, 16, "--sdk_worker_parallelism=1", 1, 32, id="one process requested"),
        pytest.param(32, 16, "--sdk_worker_parallelism=3", 3, 11, id="three processes requested"),
    ],
)
def test_defaults_use_all_cores_of_a_task_manager(
    job_manager, core_count, slot_count, flags, expected_processes, expected_threads
):
    job_manager.core_count = core_count
    job_manager.slot_count = slot_count
    runner = create_validated_runner(job_manager, f"{POOL_FLAGS} {flags}")
    default_flags = runner.get_default_flags()
    assert f"--sdk_worker_parallelism={expected_processes}" in default_flags
    assert f"--parallelism={2 * slot_count}" in default_flags
    assert "--flink_version=1.20" in default_flags
    assert runner.threads_per_worker == expected_threads


def test_unsupported_flink_version_requires_a_custom_job_server(job_manager):
    job_manager.flink_release = "1.15.4"
    with pytest.raises(beam_jobs.UsageError, match=r"Flink 1\.15\.4.*1\.20") as caught:
        create_validated_runner(job_manager, POOL_FLAGS)
    assert caught.value.code == "unsupported_flink_version"

    runner = create_validated_runner(job_manager, f"{POOL_FLAGS} --flink_job_server_jar={__file__}")
    assert not any("flink_version" in flag for flag in runner.get_default_flags())
