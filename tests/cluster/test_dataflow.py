"""Dataflow without the real service: against an emulated bucket and a mock of the jobs API."""

import functools
import http.server
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from unittest import mock

import numpy as np
import pytest

from beam_jobs import environment, export
from beam_jobs.output.directory import OutputDirectory
from beam_jobs.pipeline import error_transport
from schemas.storage import files
from tests.cluster.helpers import read_objects, upload_tree
from tests.cluster.staged_pipeline import run_staged_pipeline
from tests.helpers import (
    ROOT,
    TFSHARD,
    convert_quietly,
    make_image,
    read_files,
    run_process,
    run_tfshard,
    write_pets,
    write_tree,
)
from tests.stores import use_emulator


class MockDataflow(http.server.ThreadingHTTPServer):
    """A jobs API that accepts any job, and the URLs and flags of a job that is submitted to it.

    The job stays in the running state, unless `error_message` is set.
    """

    def __init__(self, base_url):
        super().__init__(("127.0.0.1", 0), DataflowHandler)
        self.error_message = None
        self.request_size = 0  # in bytes, of the last submission
        self.base_url = base_url
        self.source_url = f"{base_url}/src"
        self.output_url = f"{base_url}/out"
        self.temp_url = f"{base_url}/tmp"
        self.beam_flags = [
            "--runner=dataflow",
            "--project=a-project",
            "--region=us-central1",
            "--no_auth",
            f"--dataflow_endpoint=http://localhost:{self.server_port}",
            f"--temp_location={self.temp_url}",
        ]
        self.flags = [*self.beam_flags, f"--output={self.output_url}"]

    def find_staged_file(self, suffix):
        """Returns the URL of the only staged file whose name ends with `suffix`."""
        (name,) = [entry.name for entry in files.walk_files(self.temp_url) if entry.name.endswith(suffix)]
        return f"{self.temp_url}/{name}"


class DataflowHandler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.request_size = len(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_json({"id": "job-42", "currentState": "JOB_STATE_RUNNING"})

    def do_GET(self):
        error_message = self.server.error_message
        if "/messages" in self.path:
            message = {
                "messageText": error_message,
                "messageImportance": "JOB_MESSAGE_ERROR",
                "time": "2027-01-01T00:00:00Z",
            }
            self.send_json({"jobMessages": [message] if error_message else []})
        else:
            state = "JOB_STATE_FAILED" if error_message else "JOB_STATE_RUNNING"
            self.send_json({"id": "job-42", "currentState": state})

    def send_json(self, content):
        body = json.dumps(content).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def store():
    with use_emulator("gs") as proxy:
        yield proxy


@pytest.fixture
def dataflow(store):
    server = MockDataflow(f"{store.root}/{uuid.uuid4().hex}")
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    yield server
    server.shutdown()


def upload_empty_images(source_url, count=1):
    """Creates a source for a job that is submitted but never run."""
    urls = [f"{source_url}/a/{index}.jpg" for index in range(count)]
    list(files.map_paths(lambda url: files.write_bytes(url, b""), urls))


@pytest.mark.parametrize(
    "invalid_flag, expected_text",
    [
        pytest.param("--temp_location=/tmp/x", "gs://BUCKET", id="local temp location"),
        pytest.param("--temp_location=gs://bucket", "gs://BUCKET", id="bucket root as temp location"),
        pytest.param("--output=local", "--output gs://", id="local output"),
        pytest.param("--num_workers=many", "num_workers", id="non-integer worker count"),
    ],
)
def test_options_are_validated_before_anything_is_staged(store, dataflow, invalid_flag, expected_text):
    result = run_tfshard("convert", "sample", *dataflow.flags, invalid_flag)
    assert result.returncode == 2
    assert expected_text in result.stderr
    assert not list(files.walk_files(dataflow.base_url))
    bucket_creation_requests = [path for _, path in store.requests if path.split("?")[0].endswith("/v1/b")]
    assert not bucket_creation_requests


def test_local_input_directories_are_refused(dataflow, tmp_path):
    directory = write_pets(tmp_path / "src")
    assert f"cannot read {directory}" in run_tfshard("convert", directory, *dataflow.flags).stderr
    result = run_tfshard("convert", dataflow.source_url, "--masks", directory, *dataflow.flags)
    assert f"cannot read {directory}" in result.stderr


def test_missing_required_options_are_listed():
    assert "--project, --region, --temp_location" in run_tfshard("convert", "sample", "--runner=dataflow").stderr


def test_dry_run_checks_the_source_and_writes_no_output(dataflow):
    missing_source = f"{dataflow.base_url}/src.npy"
    result = run_tfshard("convert", missing_source, *dataflow.flags, "--dry_run=true")
    assert "does not exist" in result.stderr

    upload_empty_images(dataflow.source_url)
    result = run_tfshard("convert", dataflow.source_url, *dataflow.flags, "--dry_run=true")
    assert result.returncode == 0
    assert "not run" in result.stdout
    assert "readers" not in result.stdout
    assert not list(files.walk_files(dataflow.output_url))


def test_job_size_is_independent_of_the_file_count_and_ctrl_c_says_how_to_cancel(dataflow):
    job_sizes = []
    for file_count in (1, 300):
        upload_empty_images(dataflow.source_url, file_count)
        command = [*TFSHARD, "convert", dataflow.source_url, *dataflow.flags]
        launcher = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        assert "job-42 https://console.cloud.google.com/dataflow/jobs/us-central1/job-42" in launcher.stderr.readline()
        launcher.send_signal(signal.SIGINT)
        _, stderr = launcher.communicate()
        assert "job-42 continues" in stderr
        assert "gcloud dataflow jobs cancel job-42" in stderr
        assert launcher.returncode == 130
        staged_files = files.walk_files(dataflow.temp_url)
        graph_size = max(entry.size for entry in staged_files if entry.name.endswith("pipeline.pb"))
        job_sizes.append(dataflow.request_size + graph_size)
    assert abs(job_sizes[1] - job_sizes[0]) < 300
    assert job_sizes[0] < 200_000


def test_worker_error_is_reported_without_its_traceback(dataflow):
    with pytest.raises(RuntimeError) as caught, error_transport.encode_user_errors():
        raise OSError(28, "No space left on device", "shard")
    dataflow.error_message = (
        f"Traceback (most recent call last):\n  File ...\nRuntimeError: {caught.value} [while running 'Write']"
    )
    upload_empty_images(dataflow.source_url)
    result = run_tfshard("convert", dataflow.source_url, *dataflow.flags)
    assert result.returncode == 1
    assert result.stderr.splitlines()[1].startswith("tfshard: shard: No space left")


def test_launcher_can_detach_after_submitting(dataflow):
    upload_empty_images(dataflow.source_url)
    result = run_tfshard("convert", dataflow.source_url, *dataflow.flags, "--no_wait_until_finish", "--json")
    assert "Started job job-42" in result.stderr
    assert json.loads(result.stdout)["status"] == "submitted"


@pytest.fixture
def save_template(dataflow, tmp_path):
    """A function that saves a job as a template, and returns a function that runs the template."""

    def save_job(source, run_job=convert_quietly, **options):
        flags = [
            *dataflow.beam_flags,
            f"--template_location={tmp_path}/job.json",
            "--experiments=disable_logging_submission_environment",
        ]
        report = run_job(source, output=dataflow.output_url, beam_options=flags, **options)
        assert report["status"] == "dry run"
        assert not read_objects(dataflow.output_url)
        return functools.partial(run_staged_pipeline, files.read_bytes(dataflow.find_staged_file("pipeline.pb")))

    return save_job


@pytest.fixture
def compare_with_local_run(dataflow, tmp_path):
    """A function that runs a template and the same job locally, compares the outputs and returns the local report."""

    def compare_outputs(run_template, source, run_job=convert_quietly, **options):
        run_template()
        report = run_job(source, output=tmp_path / "local", **options)
        assert read_objects(dataflow.output_url) == read_files(tmp_path / "local")
        return report

    return compare_outputs


def test_template_rescans_its_source_and_keeps_the_launchers_table(
    dataflow, save_template, compare_with_local_run, tmp_path
):
    source = upload_tree(write_tree(tmp_path / "src", "1.jpg", "2.jpg", "3.jpg"), dataflow.source_url)
    write_tree(tmp_path, {"labels.csv": "file,label\n1.jpg,cat\n2.jpg,dog\n3.jpg,dog\n"})
    options = {"labels": tmp_path / "labels.csv", "size": 8}
    run_template = save_template(source, **options)
    for _ in range(2):
        compare_with_local_run(run_template, source, **options)
    first_output = read_objects(dataflow.output_url)

    files.write_bytes(f"{source}/2.jpg", make_image("another"))
    compare_with_local_run(run_template, source, **options)
    assert read_objects(dataflow.output_url) != first_output


@pytest.mark.parametrize("file_name", ["arrays.npz", "photos.zip"])
def test_template_reopens_its_source_and_class_list_at_each_run(
    dataflow, save_template, compare_with_local_run, tmp_path, file_name
):
    source = f"{dataflow.base_url}/{file_name}"
    class_list_url = f"{dataflow.base_url}/classes.txt"

    def upload_source(class_names):
        if file_name == "arrays.npz":
            labels = np.repeat(np.arange(len(class_names)), 3)
            images = np.arange(len(labels) * 16, dtype="u1").reshape(-1, 4, 4)
            np.savez_compressed(tmp_path / file_name, images=images, labels=labels)
        else:
            image_paths = [f"{name}/{index}.jpg" for name in class_names for index in range(3)]
            shutil.make_archive(tmp_path / "photos", "zip", write_tree(tmp_path / "src", *image_paths))
        files.write_bytes(class_list_url, "\n".join(class_names).encode())
        upload_tree(tmp_path / file_name, source)

    upload_source(["dog", "cat"])
    run_template = save_template(source, classes=class_list_url)
    compare_with_local_run(run_template, source, classes=class_list_url)

    upload_source(["dog", "cat", "ant"])
    report = compare_with_local_run(run_template, source, classes=class_list_url)
    assert report["classes"] == ["dog", "cat", "ant"]
    assert report["splits"] == {"train": 9}


def test_template_runs_after_its_local_source_file_is_deleted(dataflow, save_template, tmp_path):
    dataset = convert_quietly(write_pets(tmp_path / "src"), shards=1, output=tmp_path / "dataset")["output"]
    export(dataset, tmp_path / "records", quiet=True)
    (source,) = (tmp_path / "records").glob("*.tfrecord*")
    run_template = save_template(source)
    convert_quietly(source, output=tmp_path / "local")
    shutil.rmtree(source.parent)
    for _ in range(2):
        run_template()
        assert read_objects(dataflow.output_url) == read_files(tmp_path / "local")


def test_export_template_rereads_its_dataset(dataflow, save_template, compare_with_local_run, tmp_path):
    dataset = convert_quietly(write_pets(tmp_path / "src", 2), output=f"{dataflow.base_url}/dataset")["output"]
    run_template = save_template(dataset, export)
    compare_with_local_run(run_template, dataset, export)

    convert_quietly(write_tree(tmp_path / "src", "ant/1.jpg"), output=dataset)
    assert compare_with_local_run(run_template, dataset, export)["splits"] == {"train": 5}


def test_later_run_of_a_template_takes_over_the_lease(
    dataflow, save_template, compare_with_local_run, tmp_path, monkeypatch
):
    source = upload_tree(write_pets(tmp_path / "src", 2), dataflow.source_url)
    run_template = save_template(source)
    leased_outputs = []
    acquire_lease = OutputDirectory.acquire_lease

    def acquire_lease_and_start_second_run(output):
        acquire_lease(output)
        leased_outputs.append(output)
        if len(leased_outputs) == 1:
            # The second run is stopped once it has the lease, which leaves the output as if it were still running.
            with monkeypatch.context() as patch, pytest.raises(Exception, match="second run stopped"):
                patch.setattr(OutputDirectory, "check_lease", mock.Mock(side_effect=RuntimeError("second run stopped")))
                with ThreadPoolExecutor() as executor:
                    executor.submit(run_template).result()

    monkeypatch.setattr(OutputDirectory, "acquire_lease", acquire_lease_and_start_second_run)
    with pytest.raises(Exception, match="another run has taken"):
        run_template()
    assert [output.holds_lease() for output in leased_outputs] == [False, True]
    compare_with_local_run(run_template, source)


def test_template_does_not_overwrite_a_dataset_with_other_options(dataflow, save_template, tmp_path):
    source = upload_tree(write_pets(tmp_path / "src", 2), dataflow.source_url)
    run_template = save_template(source, size=8)
    convert_quietly(source, size=9, output=dataflow.output_url)
    existing_output = read_objects(dataflow.output_url)
    with pytest.raises(Exception, match=r"size.*9x9.*8x8"):
        run_template()
    assert read_objects(dataflow.output_url) == existing_output


def test_worker_with_other_versions_names_both_versions(save_template, monkeypatch):
    run_template = save_template("sample")
    monkeypatch.setattr(environment, "get_installed_versions", lambda *packages: {"numpy": "1.0"})
    with pytest.raises(Exception, match=rf"numpy 1\.0.*{version('numpy')}") as caught:
        run_template()
    assert error_transport.decode_user_error(str(caught.value)).code == "worker_version_mismatch"


@pytest.mark.cluster
def test_staged_files_suffice_for_a_worker_in_a_clean_environment(dataflow, save_template, tmp_path):
    def download_staged_file(suffix):
        url = dataflow.find_staged_file(suffix)
        path = tmp_path / os.path.basename(url)
        path.write_bytes(files.read_bytes(url))
        return path

    save_template("sample", size=16, validation=0.25)
    graph_path = download_staged_file("pipeline.pb")
    wheel_path = download_staged_file(".whl")
    with zipfile.ZipFile(wheel_path) as wheel:
        (metadata_name,) = [name for name in wheel.namelist() if name.endswith("/METADATA")]
        metadata = wheel.read(metadata_name).decode()
    assert f"pillow=={version('pillow')}" in metadata
    assert f"google-cloud-storage>={version('google-cloud-storage')}" in metadata

    worker_python = tmp_path / "worker/bin/python"
    beam_requirement = f"apache-beam=={version('apache-beam')}"
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "worker"], check=True)
    subprocess.run([worker_python, "-m", "pip", "install", "-q", beam_requirement, wheel_path], check=True)
    assert run_process(worker_python, "-I", "-c", "import tensorflow").returncode != 0
    convert_quietly("sample", size=16, validation=0.25, output=tmp_path / "local")
    for _ in range(2):
        result = run_process(worker_python, "-I", ROOT / "tests/cluster/staged_pipeline.py", graph_path, cwd="/")
        assert result.returncode == 0, result.stderr
        assert read_objects(dataflow.output_url) == read_files(tmp_path / "local")
