"""Jobs on a real Flink cluster of simulated machines. Their output must equal that of a local run, byte for byte."""

import re
import shutil
import subprocess
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest

from beam_jobs import export
from beam_jobs.runners.flags import FLINK_BOOLEAN_OPTIONS, FLINK_INTEGER_OPTIONS, FLINK_STRING_OPTIONS
from schemas.storage import files
from tests.beam_jobs.annotation_helpers import SPATIAL_TARGET_KINDS, write_annotated_source
from tests.cluster.flink import TASK_MANAGERS, TOTAL_SLOT_COUNT, FlinkCluster
from tests.cluster.helpers import CHECKPOINT_DIRECTORY, STAGED_SHARD_PATTERN, read_objects, upload_tree
from tests.cluster.machines import SHARED_DISK, find_missing_prerequisite
from tests.helpers import (
    TFSHARD,
    convert_quietly,
    make_image,
    read_files,
    wait_until,
    write_cifar,
    write_pets,
    write_tree,
)
from tests.stores import use_emulator

pytestmark = pytest.mark.cluster


class PhotoSource(NamedTuple):
    convert_arguments: list[str]
    expected_files: dict[str, bytes]  # the output of a local run


@pytest.fixture(scope="module")
def flink(tmp_path_factory):
    if prerequisite := find_missing_prerequisite():
        pytest.skip(f"the Flink cluster needs Linux and {prerequisite}")
    if not shutil.which("java") or not shutil.which("mvn"):
        pytest.fail("make test-cluster needs Java 11 or 17, and Maven")
    with use_emulator("s3") as store:
        cluster = FlinkCluster(tmp_path_factory.mktemp("flink"), store)
        try:
            cluster.start_cluster()
            yield cluster
        finally:
            cluster.stop_cluster()


@pytest.fixture
def launcher(flink):
    yield flink.start_launcher()
    flink.stop_machine("launcher")


@pytest.fixture
def base_url(flink):
    """An empty directory in the object store."""
    return f"{flink.store.root}/{uuid.uuid4().hex}"


@pytest.fixture(scope="module")
def photos(flink, tmp_path_factory):
    """100 valid images and an invalid one in the object store, to be converted to 16 shards."""
    root = tmp_path_factory.mktemp("photos")
    directory = write_tree(write_pets(root / "src", 50), {"cat/bad.jpg": "<html>"})
    source = upload_tree(directory, f"{flink.store.root}/photos")
    convert_quietly(source, size=20, shards=16, output=root / "local")
    return PhotoSource(["convert", source, "--size=20", "--shards=16"], read_files(root / "local"))


def assert_matches_local_output(actual_files, local_directory):
    expected_files = read_files(local_directory)
    assert expected_files
    assert actual_files == expected_files


@pytest.fixture
def compare_with_local_run(flink, launcher, base_url):
    """A function that runs a command locally and on Flink, compares the outputs, and returns the Flink run's result."""

    def compare_outputs(*arguments, beam_flags=()):
        launcher.run_checked(*TFSHARD, *arguments, "--output=/tmp/local")
        result = launcher.run_checked(*TFSHARD, *arguments, f"--output={base_url}/out", *flink.flags, *beam_flags)
        assert_matches_local_output(read_objects(f"{base_url}/out"), launcher.get_host_path("/tmp/local"))
        return result

    return compare_outputs


def wait_for_job(flink, launcher_log, timeout_seconds):
    """Waits for the end of the job that `launcher_log` announces, and returns Flink's details of it."""
    job_id = re.search(r"Started job ([0-9a-f]{32}) http", launcher_log)[1]
    wait_until(lambda: flink.fetch_json(f"jobs/{job_id}")["end-time"] > 0, timeout_seconds)
    return flink.fetch_json(f"jobs/{job_id}")


def test_documented_command_finishes_after_the_launcher_shuts_down(flink, launcher, photos, base_url):
    flags = [f"--output={base_url}", *flink.flags, "--no_wait_until_finish", "--execution_mode_for_batch=BATCH_FORCED"]
    with flink.block_requests(lambda machine_name, path: True):
        result = launcher.run_checked(*TFSHARD, *photos.convert_arguments, *flags)
        flink.stop_machine("launcher")
    assert "was submitted" in result.stdout

    job = wait_for_job(flink, result.stderr, 300)
    assert job["state"] == "FINISHED"
    assert read_objects(base_url) == photos.expected_files
    for name in TASK_MANAGERS:
        assert flink.count_shard_uploads(name, base_url) > 0
    assert max(vertex["parallelism"] for vertex in job["vertices"]) == TOTAL_SLOT_COUNT
    assert "BATCH_FORCED" in str(flink.fetch_json(f"jobs/{job['jid']}/config"))


def test_listed_flink_options_match_those_of_the_job_server(flink):
    from apache_beam.options.pipeline_options import PipelineOptions
    from apache_beam.portability.api import beam_job_api_pb2 as job_api
    from apache_beam.runners.portability.flink_runner import FlinkJarJobServer

    options = PipelineOptions([f"--flink_job_server_jar={flink.job_server_jar}"])
    server = FlinkJarJobServer(options)
    try:
        descriptors = server.start().DescribePipelineOptions(job_api.DescribePipelineOptionsRequest()).options
    finally:
        server.stop()
    omitted_names = {"attached_mode", "default_environment_type", "default_environment_config"}
    omitted_names.update(options.get_all_options())  # those that Python declares too
    java_only_option_types = {
        descriptor.name: job_api.PipelineOptionType.Enum.Name(descriptor.type)
        for descriptor in descriptors
        if descriptor.group.endswith(("FlinkPipelineOptions", "PortablePipelineOptions"))
        and descriptor.name not in omitted_names
    }
    assert java_only_option_types == {
        **dict.fromkeys(FLINK_BOOLEAN_OPTIONS, "BOOLEAN"),
        **dict.fromkeys(FLINK_INTEGER_OPTIONS, "INTEGER"),
        **dict.fromkeys(FLINK_STRING_OPTIONS, "STRING"),
    }


def test_update_of_a_multi_label_dataset_with_sampled_splits_and_columns(
    launcher, base_url, compare_with_local_run, tmp_path
):
    def write_table(file_names):
        findings = ("itchy", "red", "itchy|red")
        rows = [f"{name},{findings[len(name) % 3]},{len(name)}.5" for name in file_names]
        launcher.get_host_path("/tmp/table.csv").write_text("\n".join(["image,findings,age", *rows]))

    names = [f"{'x' * (index % 3)}{index}.jpg" for index in range(30)]
    near_duplicates = {f"copy{index}.png": make_image(names[index], (48, 64), "PNG") for index in range(10)}
    source = upload_tree(write_tree(tmp_path / "src", *names, near_duplicates), f"{base_url}/src")
    write_table([*names, *near_duplicates])
    arguments = ["convert", source, "--labels=table.csv", "--multi-label", "--label-column=findings", "--columns=age"]
    arguments += ["--size=20", "--shards=3", "--validation=0.25", "--folds=3", "--allow-removals"]
    for output in ("/tmp/local", f"{base_url}/out"):
        launcher.run_checked(*TFSHARD, *arguments, f"--output={output}")

    upload_tree(write_tree(tmp_path / "more", "new.jpg", {names[1]: make_image("another")}), source)
    files.delete_file(f"{source}/{names[0]}")
    write_table([*names[1:], *near_duplicates, "new.jpg"])
    result = compare_with_local_run(*arguments)
    assert re.search(r"\d+ records in \d+ groups", result.stdout)  # the note on near-duplicates


def test_cifar_archive_on_the_launcher_with_two_workers_per_machine(flink, launcher, compare_with_local_run, tmp_path):
    write_cifar(tmp_path / "cifar", [("data_batch_1.bin", 900), ("test_batch.bin", 100)])
    archive_path = shutil.make_archive(tmp_path / "cifar", "gztar", tmp_path, "cifar")
    shutil.copy(archive_path, launcher.get_host_path("/tmp"))
    initial_worker_count = flink.count_started_workers(TASK_MANAGERS[0])
    result = compare_with_local_run(
        "convert", "cifar10", "--from=cifar.tar.gz", "--shards=4", beam_flags=["--sdk_worker_parallelism=2"]
    )
    assert flink.count_started_workers(TASK_MANAGERS[0]) - initial_worker_count >= 2
    assert "Converted cifar10: 1,000 records" in result.stdout


@pytest.mark.parametrize("kind", SPATIAL_TARGET_KINDS)
def test_detection_and_segmentation_with_a_sampled_split(launcher, compare_with_local_run, tmp_path, kind):
    archive_path = shutil.make_archive(tmp_path / "src", "zip", write_annotated_source(tmp_path / "src", kind))
    shutil.copy(archive_path, launcher.get_host_path("/tmp"))
    compare_with_local_run("convert", "src.zip", "--size=20", "--fit=crop", "--shards=2", "--validation=0.25")


def test_export(base_url, compare_with_local_run, tmp_path):
    convert_quietly(write_annotated_source(tmp_path / "src", "boxes"), shards=3, output=f"{base_url}/dataset")
    assert "Exported src" in compare_with_local_run("export", f"{base_url}/dataset").stdout


def test_tfrecord_source(base_url, compare_with_local_run, tmp_path):
    dataset = convert_quietly(write_pets(tmp_path / "src"), shards=3, output=tmp_path / "dataset")["output"]
    export(dataset, tmp_path / "records", quiet=True)
    (tmp_path / "records/export.json").unlink()
    source = upload_tree(tmp_path / "records", f"{base_url}/records")
    result = compare_with_local_run("convert", source, "--size=16", "--shards=2")
    assert "Converted records: 12 records" in result.stdout


def test_embedded_flink_on_the_launcher(flink, launcher):
    command = [*TFSHARD, "convert", "sample"]
    launcher.run_checked(*command, "--output=local")
    launcher.run_checked(*command, "--output=out", "--runner=flink", f"--flink_job_server_jar={flink.job_server_jar}")
    assert_matches_local_output(read_files(launcher.get_host_path("/tmp/out")), launcher.get_host_path("/tmp/local"))


def test_regression_dataset_and_staged_wheel_on_a_shared_disk(flink, launcher):
    names = [f"{index}.jpg" for index in range(20)]
    table = "\n".join(["image,width", *(f"{name},{index}.25" for index, name in enumerate(names))])
    write_tree(flink.shared_directory / "src", *names, {"table.csv": table})
    source = f"{SHARED_DISK}/src"
    command = [*TFSHARD, "convert", source, "--labels", f"{source}/table.csv", "--target=width", "--shards=8"]
    beam_flags = [*flink.flags, f"--artifacts_dir={SHARED_DISK}/artifacts"]
    with flink.mount_shared_disk():
        launcher.run_checked(*command, f"--output={SHARED_DISK}/local")
        launcher.run_checked(*command, f"--output={SHARED_DISK}/out", *beam_flags)
    assert_matches_local_output(read_files(flink.shared_directory / "out"), flink.shared_directory / "local")
    assert b"tfshard_worker" in flink.machines[TASK_MANAGERS[1]].get_host_path("/tmp/fetched").read_bytes()


def test_source_that_exists_only_on_the_launcher_is_named_in_the_error(flink, launcher, base_url):
    write_pets(launcher.get_host_path("/tmp/src"))
    result = launcher.run_command(*TFSHARD, "convert", "src", f"--output={base_url}", *flink.flags)
    assert result.returncode == 1
    stderr_lines = result.stderr.splitlines()
    assert len(stderr_lines) == 2, result.stderr
    assert stderr_lines[1].startswith("tfshard: The workers cannot read /tmp/src.")
    assert not read_objects(base_url)


def test_import_error_in_one_worker_pool_fails_without_a_retry(flink, launcher, base_url):
    broken_machine = flink.machines[TASK_MANAGERS[1]]
    broken_machine.get_host_path("/tmp/installed/beam_jobs/__init__.py").write_text("import not_installed")
    result = launcher.run_command(*TFSHARD, "convert", "sample", f"--output={base_url}", *flink.flags)
    flink.install_wheel(broken_machine.name)
    assert result.returncode == 1, result.stderr
    assert "again" not in result.stderr
    assert "worker_package" in result.stderr
    assert "tfshard: A worker lacks code that the job needs: No module named 'not_installed'" in result.stderr


# The command, interrupted when its stdin closes. Like Ctrl-C on Windows, this does not wake a thread that waits for a
# lock.
INTERRUPTIBLE_COMMAND_SCRIPT = """
import _thread, sys, threading
from beam_jobs.cli.main import main

def interrupt_at_end_of_input():
    sys.stdin.read()
    _thread.interrupt_main()

threading.Thread(target=interrupt_at_end_of_input, daemon=True).start()
main()
"""


class BlockedJob(NamedTuple):
    launcher_process: subprocess.Popen
    log_path: Path
    unblock: Callable[[], None]


@pytest.fixture
def blocked_job(flink, launcher, photos, base_url, tmp_path):
    """A job that has finished some shards, and is blocked in the upload of others on both TaskManagers."""

    def has_begun_third_shard(machine_name):
        return flink.count_shard_uploads(machine_name, base_url) > 2

    def should_block(machine_name, path):
        return STAGED_SHARD_PATTERN.search(path) and has_begun_third_shard(machine_name)

    log_path = tmp_path / "log"
    command = [sys.executable, "-c", INTERRUPTIBLE_COMMAND_SCRIPT, *photos.convert_arguments, f"--output={base_url}"]
    with flink.block_requests(should_block) as unblock:
        process = launcher.start_process([*command, *flink.flags], log_path, stdin=subprocess.PIPE)
        wait_until(lambda: "Converting 101" in log_path.read_text(), 300)
        wait_until(lambda: all(map(has_begun_third_shard, TASK_MANAGERS)))
        wait_until(lambda: any(files.walk_files(f"{base_url}/{CHECKPOINT_DIRECTORY}")))
        assert not files.stat_path(f"{base_url}/manifest.json")
        yield BlockedJob(process, log_path, unblock)


def test_job_commits_its_output_after_ctrl_c_in_the_launcher(flink, photos, blocked_job, base_url):
    blocked_job.launcher_process.stdin.close()
    assert blocked_job.launcher_process.wait(60) == 130
    log = blocked_job.log_path.read_text()
    assert re.search("continues.*Cancel it with curl -X PATCH http", log)
    flink.stop_machine("launcher")
    blocked_job.unblock()
    wait_for_job(flink, log, 120)
    assert read_objects(base_url) == photos.expected_files


@pytest.mark.parametrize("kill_target", ["worker", "machine"])
def test_output_is_identical_after_a_kill(flink, photos, blocked_job, base_url, kill_target):
    machine = flink.machines[TASK_MANAGERS[0]]
    if kill_target == "worker":
        machine.run_checked("sh", "-c", f"kill -KILL {' '.join(machine.find_pids('SdkHarness'))}")
    else:
        flink.stop_machine(machine.name)
    blocked_job.unblock()
    assert blocked_job.launcher_process.wait(600) == 0, blocked_job.log_path.read_text()
    assert "Submitting it again" in blocked_job.log_path.read_text()
    assert read_objects(base_url) == photos.expected_files
    if kill_target == "machine":
        flink.start_task_manager(machine.name)
        flink.wait_for_all_slots()
