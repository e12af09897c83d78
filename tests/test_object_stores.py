"""Converting from, writing to and reading from S3 and Google Cloud Storage, against emulators on loopback."""

import gzip
import json
import os
import pickle
import shutil
import tempfile
import threading
import uuid
from dataclasses import dataclass, field

import boto3
import google.auth
import numpy as np
import pytest
from google.auth.exceptions import DefaultCredentialsError
from google.oauth2.credentials import Credentials

import beam_jobs
import readers
from beam_jobs import executor
from beam_jobs.annotations.context import AnnotationFiles
from schemas.storage import client, files, gcs, object_store, s3
from tests.beam_jobs.annotation_helpers import SPATIAL_TARGET_KINDS, write_annotated_source
from tests.helpers import (
    convert_quietly,
    flip_bit,
    get_convert_error,
    get_ignored_counts,
    list_shard_files,
    make_image,
    read_files,
    read_labels,
    run_python,
    run_tfshard,
    write_cifar,
    write_pets,
    write_tree,
)
from tests.stores import LOST_RESPONSE, SECRET, TRUNCATED_BODY, use_emulator

SOURCE_IMAGE_COUNT = 14


@pytest.fixture(scope="module", params=["s3", "gs"])
def proxy(request):
    with use_emulator(request.param) as emulator_proxy:
        yield emulator_proxy


@pytest.fixture
def base_url(proxy):
    """The URL of an empty directory, in a store without injected faults."""
    proxy.reset_faults()
    return f"{proxy.root}/{uuid.uuid4().hex}"


@pytest.fixture
def output_url(base_url):
    return f"{base_url}/out"


@pytest.fixture
def local_source(tmp_path):
    """Class directories that include names with special characters, and a file that is not an image."""
    return write_tree(write_pets(tmp_path / "src"), "cat/a [1]*#?.jpg", "cat/猫", {"notes.txt": "text"})


@pytest.fixture
def source_url(base_url, local_source):
    """The URL of a copy of `local_source`."""
    return upload_tree(local_source, f"{base_url}/src")


@pytest.fixture
def fresh_clients():
    client.clear_sessions()
    yield
    client.clear_sessions()


@pytest.fixture
def temporary_directory(tmp_path, monkeypatch):
    """An empty directory in which `tempfile` creates its files."""
    directory = tmp_path / "temporary"
    directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


def upload_tree(local_path, url):
    files.copy_tree(str(local_path), url)
    return url


def read_remote_files(url, substring=""):
    """Returns the content of each object below `url` whose relative path contains `substring`."""
    names = [entry.name for entry in files.walk_files(url) if substring in entry.name]
    return {name: files.read_bytes(f"{url}/{name}") for name in names}


def record_requests(proxy, action):
    """Calls `action`, and returns the method and the path of each request that it sent."""
    initial_count = len(proxy.requests)
    action()
    return proxy.requests[initial_count:]


# Sources and outputs


def test_remote_dataset_is_converted_read_repaired_and_overwritten(local_source, source_url, output_url, tmp_path):
    options = {"size": 8, "validation": 0.25, "shards": 2}
    local_output = tmp_path / "local"
    convert_quietly(local_source, output=local_output, **options)
    report = convert_quietly(source_url, output=output_url, **options)
    assert read_remote_files(output_url).keys() == read_files(local_output).keys()
    assert read_remote_files(output_url, ".tfrecord") == read_files(local_output, "*.tfrecord*")
    assert convert_quietly(source_url, output=output_url, **options)["status"] == "up to date"

    local_records = readers.records(local_output)
    assert np.array_equal(readers.records(output_url)[7].image, local_records[7].image)
    images, _ = next(iter(readers.load(output_url, shuffle=False, scale=None, cache=False)))
    assert np.array_equal(images, [record.image for record in local_records])
    assert readers.verify(output_url, deep=True)["ok"]
    assert readers.inspect(output_url)["splits"] == report["splits"]

    files.write_bytes(f"{output_url}/src-train.tfrecord-00001-of-00002", b"damage")
    assert run_tfshard("verify", output_url).returncode == 1
    assert convert_quietly(source_url, output=output_url, **options)["kept_shards"] == 3
    assert readers.verify(output_url)["ok"]

    convert_quietly(source_url, output=output_url, shards=1, overwrite=True)
    assert len(read_remote_files(output_url, ".tfrecord")) == 2
    assert not read_remote_files(output_url, "staging")


@pytest.mark.parametrize("kind", SPATIAL_TARGET_KINDS)
def test_remote_annotations_give_the_same_shards_as_local_ones(base_url, output_url, tmp_path, kind):
    source = write_annotated_source(tmp_path / "src", kind, 3)
    convert_quietly(source, output=tmp_path / "local")
    convert_quietly(upload_tree(source, f"{base_url}/src"), output=output_url)
    assert read_remote_files(output_url, ".tfrecord") == read_files(tmp_path / "local", "*.tfrecord*")


@pytest.mark.parametrize("is_archive", [pytest.param(False, id="directory"), pytest.param(True, id="zip")])
def test_remote_arrays_give_the_same_shards_as_local_ones(base_url, tmp_path, is_archive):
    source = tmp_path / "cifar"
    write_cifar(source)
    upload_tree(shutil.make_archive(source, "zip", source) if is_archive else source, f"{base_url}/cifar")
    convert_quietly(source, output=tmp_path / "local")
    convert_quietly(f"{base_url}/cifar", output=tmp_path / "remote")
    assert read_files(tmp_path / "remote", "*.tfrecord*") == read_files(tmp_path / "local", "*.tfrecord*")


def test_worker_processes_read_and_write_a_store(local_source, source_url, output_url, tmp_path, monkeypatch):
    options = {"name": "set", "size": 16, "validation": 0.2}
    convert_quietly(local_source, output=tmp_path / "local", **options)
    monkeypatch.setattr(executor, "MIN_PROCESS_POOL_COST", 0)
    monkeypatch.setattr(files, "read_scanned_file", None)  # reading an image in this process fails
    convert_quietly(source_url, output=output_url, workers=2, **options)
    assert read_remote_files(output_url, "tfrecord-") == read_files(tmp_path / "local", "*tfrecord-*")


def test_run_stops_when_another_run_takes_over_its_output(proxy, source_url, output_url):
    def overwrite_owner_file(method, path):
        if "1.jpg" in path:
            files.write_bytes(f"{output_url}/.tfshard-staging/owner", b"another run")

    proxy.fault = overwrite_owner_file
    assert get_convert_error(source_url, output=output_url).code == "lease_lost"
    assert list(read_remote_files(output_url)) == [".tfshard-staging/owner"]


@pytest.mark.parametrize("proxy", ["gs"], indirect=True)
@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(None, id="no fault"),
        pytest.param(LOST_RESPONSE, id="one response lost"),
        pytest.param(501, id="move not implemented"),
    ],
)
def test_cloud_storage_commit_moves_objects(proxy, base_url, tmp_path, fault):
    is_move_unsupported = fault == 501
    pending_faults = iter([fault])

    def get_move_fault(method, path):
        if "moveTo" not in path:
            return None
        return fault if is_move_unsupported else next(pending_faults, None)

    proxy.fault = get_move_fault
    source = write_pets(tmp_path / "src")
    output_url = f"{base_url}/o #?%41"
    requests = record_requests(proxy, lambda: convert_quietly(source, output=output_url))
    assert any("moveTo" in path for _, path in requests)
    assert any("copyTo" in path for _, path in requests) == is_move_unsupported
    assert readers.verify(output_url)["ok"]
    assert not read_remote_files(output_url, "staging")


# Listing


def test_walk_files_reads_every_page(proxy, local_source, source_url):
    proxy.page_size = 1
    assert sorted(entry.name for entry in files.walk_files(source_url)) == sorted(read_files(local_source))


def test_consecutive_slashes_in_keys_count_as_one(base_url, tmp_path, monkeypatch):
    keys = ["src/cat/1.jpg", "src/cat//2.jpg", "src//cat/3.jpg", "src//dog///1.jpg", "src///dog/2.jpg"]
    for key in keys:
        files.write_bytes(f"{base_url}/{key}", make_image(key))
        write_tree(tmp_path, {key: make_image(key)})
    # The Cloud Storage emulator stores this alias and the first key in one file, so there their content must be equal.
    alias_seed = keys[0] if base_url.startswith("gs") else 0
    files.write_bytes(f"{base_url}/src/cat//1.jpg", make_image(alias_seed))

    report = convert_quietly(f"{base_url}/src", output=tmp_path / "remote")
    convert_quietly(tmp_path / "src", output=tmp_path / "local")
    assert read_files(tmp_path / "remote", "*.tfrecord*") == read_files(tmp_path / "local", "*.tfrecord*")
    assert report["splits"] == {"train": 5}
    assert get_ignored_counts(report) == {"second key that differs only by //": 1}

    for key in keys:
        monkeypatch.setattr(object_store, "_extra_prefixes", {})  # as in a worker, which has listed nothing
        assert files.read_bytes(f"{base_url}/{os.path.normpath(key)}") == make_image(key)


# Failures


@pytest.mark.parametrize("fault", [pytest.param(503, id="HTTP 503"), TRUNCATED_BODY])
def test_transient_failure_is_retried(proxy, source_url, fault):
    failed_paths = set()

    def fail_first_attempt(method, path):
        if "1.jpg" not in path or path in failed_paths:
            return None
        failed_paths.add(path)
        return fault

    proxy.fault = fail_first_attempt
    report = convert_quietly(source_url)
    assert len(failed_paths) == 2
    assert report["splits"] == {"train": SOURCE_IMAGE_COUNT}
    assert report["rejected"] == 0


def test_permanent_failure_fails_the_job_without_printing_secrets(proxy, source_url, output_url):
    proxy.fault = lambda method, path: 403 if "1.jpg" in path else None
    process = run_tfshard("convert", source_url, "--max-rejected=1", "--output", output_url, "--json")
    assert process.returncode == 1
    message = json.loads(process.stdout)["error"]
    assert "1.jpg" in message
    assert "HTTP 403" in message
    assert SECRET not in process.stdout + process.stderr
    assert not read_remote_files(output_url, "manifest")


def test_slow_upload_does_not_time_out_while_bytes_are_sent(proxy, base_url, fresh_clients, monkeypatch):
    """One chunk of a Cloud Storage upload takes twice the timeout."""
    for module in (s3, gcs):
        monkeypatch.setattr(module, "STALL_TIMEOUT_SECONDS", 1.5)
    monkeypatch.setattr(gcs, "_TRANSFER_RETRY", None)
    proxy.upload_bytes_per_second = 5 << 20
    data = os.urandom(17 << 20)
    requests = record_requests(proxy, lambda: files.write_bytes(f"{base_url}/shard", data))
    assert files.read_bytes(f"{base_url}/shard") == data
    expected_chunk_count = 2 if base_url.startswith("gs") else 3
    assert sum(method == "PUT" for method, _ in requests) == expected_chunk_count


# Credentials


@dataclass
class FakeCredentialSearch:
    """Controls the result of the cloud libraries' credential search, which blocks until `finished` is set."""

    has_credentials: bool = True
    finished: threading.Event = field(default_factory=threading.Event)


@pytest.fixture
def credential_search(proxy, fresh_clients, monkeypatch):
    """Replaces the libraries' credential search, so that no metadata server is contacted."""
    search = FakeCredentialSearch()
    get_aws_credentials = boto3.Session.get_credentials

    def find_google_credentials(scopes):
        search.finished.wait()
        if not search.has_credentials:
            raise DefaultCredentialsError
        return Credentials("token"), None

    def find_aws_credentials(session):
        search.finished.wait()
        # The real search ends at the key in the environment.
        return get_aws_credentials(session) if search.has_credentials else None

    if endpoint_url := proxy.environment.get("STORAGE_EMULATOR_HOST"):
        # This variable selects the same endpoint without disabling authentication.
        monkeypatch.setenv("API_ENDPOINT_OVERRIDE", endpoint_url)
        monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setattr(google.auth, "default", find_google_credentials)
    monkeypatch.setattr(boto3.Session, "get_credentials", find_aws_credentials)
    monkeypatch.setattr(client, "CREDENTIALS_WAIT_SECONDS", 0.1)
    search.finished.set()
    yield search
    search.finished.set()


def test_credentials_in_a_url_are_rejected_without_being_quoted(proxy):
    error = get_convert_error(proxy.root.replace("//", f"//key:{SECRET}@") + "/src")
    assert error.code == "credentials_in_url"
    assert SECRET not in str(error)


@pytest.mark.parametrize(
    "hides_missing_keys", [pytest.param(False, id="404 if missing"), pytest.param(True, id="403 if missing")]
)
def test_credentials_limited_to_the_source_and_output_suffice(
    proxy, base_url, source_url, output_url, credential_search, hides_missing_keys
):
    allowed_prefixes = tuple(f"{client.parse_url(url).key}/" for url in (source_url, output_url))

    def is_allowed(is_signed, is_write, key):
        is_cloud_storage_upload = is_write and not key  # its key is in the request's body
        return is_signed and (key.startswith(allowed_prefixes) or is_cloud_storage_upload)

    proxy.is_allowed = is_allowed
    proxy.hides_missing_keys = hides_missing_keys
    assert convert_quietly(source_url, output=output_url)["splits"] == {"train": SOURCE_IMAGE_COUNT}
    assert readers.verify(output_url)["ok"]
    assert len(readers.records(output_url)) == SOURCE_IMAGE_COUNT
    assert "HTTP 40" in str(get_convert_error(f"{base_url}/other"))


@pytest.mark.parametrize(
    ("has_credentials", "is_search_pending"),
    [
        pytest.param(False, False, id="no credentials"),
        pytest.param(False, True, id="search pending"),
        pytest.param(True, False, id="credentials for other buckets"),
    ],
)
def test_public_bucket_is_read_anonymously(proxy, source_url, credential_search, has_credentials, is_search_pending):
    proxy.is_allowed = lambda is_signed, is_write, key: not is_signed and not is_write
    credential_search.has_credentials = has_credentials
    if is_search_pending:
        credential_search.finished.clear()
    assert len(read_labels(convert_quietly(source_url))) == SOURCE_IMAGE_COUNT
    assert files.is_public(source_url)
    assert len(record_requests(proxy, lambda: files.read_bytes(f"{source_url}/cat/1.jpg"))) == 1


def test_array_file_is_converted_without_permission_to_list(proxy, base_url, credential_search, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros((4, 8, 8), np.uint8), y=[0, 1, 1, 0])
    files.copy_file(str(tmp_path / "a.npz"), f"{base_url}/a.npz")
    proxy.is_allowed = lambda is_signed, is_write, key: key.endswith("a.npz")
    assert convert_quietly(f"{base_url}/a.npz")["class_counts"] == {"train": [2, 2]}


def test_private_bucket_fails_without_credentials_then_waits_for_a_new_search(proxy, source_url, credential_search):
    proxy.is_allowed = lambda is_signed, is_write, key: is_signed
    credential_search.has_credentials = False
    # All I/O errors share one code, so only the text distinguishes this one from a denied request.
    assert "needs credentials" in str(get_convert_error(source_url))

    credential_search.has_credentials = True
    credential_search.finished.clear()
    threading.Timer(0.5, credential_search.finished.set).start()
    assert convert_quietly(source_url)["splits"] == {"train": SOURCE_IMAGE_COUNT}
    assert not files.is_public(source_url)


@pytest.mark.parametrize("proxy", ["s3"], indirect=True)
def test_aws_profile_supplies_the_key_and_the_endpoint(proxy, source_url, fresh_clients, tmp_path, monkeypatch):
    config_path = tmp_path / "aws_config"
    config_path.write_text(
        "[profile lab]\n"
        "aws_access_key_id = lab\n"
        "aws_secret_access_key = s\n"
        f"endpoint_url = {proxy.environment['AWS_ENDPOINT_URL']}\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config_path))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    for variable in ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(variable)
    proxy.is_allowed = lambda is_signed, is_write, key: is_signed
    assert files.read_bytes(f"{source_url}/notes.txt") == b"text"


# Use of the network and the disk


def test_connections_are_reused_and_local_paths_send_no_request(proxy, local_source, source_url):
    convert_quietly(source_url, name="first")
    initial_connection_count = proxy.connection_count
    assert not record_requests(proxy, lambda: convert_quietly(local_source, name="local"))
    requests = record_requests(proxy, lambda: convert_quietly(source_url, name="second"))
    assert proxy.connection_count - initial_connection_count < len(requests) / 2


def test_verify_streams_remote_files_without_a_local_copy(base_url, tmp_path, temporary_directory, monkeypatch):
    monkeypatch.setattr(object_store, "_STREAM_BUFFER_BYTES", 1000)
    local_output = tmp_path / "out"
    convert_quietly(write_pets(tmp_path / "src"), output=local_output, shards=1)
    shard_path = list_shard_files(local_output)[0]
    flip_bit(shard_path, 3000)
    upload_tree(local_output, f"{base_url}/dataset")
    files.write_bytes(f"{base_url}/foreign/a.tfrecord", gzip.compress(shard_path.read_bytes()))

    (expected_damage,) = readers.verify(local_output)["damage"]
    assert readers.verify(f"{base_url}/dataset")["damage"] == [expected_damage]
    assert readers.verify(f"{base_url}/foreign")["damage"][0]["offset"] == expected_damage["offset"]
    assert not os.listdir(temporary_directory)


# Reads a pickled source in batches, as a worker process does, and prints the sum of all pixels.
SUM_PIXELS_SCRIPT = """
import pickle, sys
with open(sys.argv[1], "rb") as file:
    source, samples = pickle.load(file)
batches = [samples[start : start + 100] for start in range(0, len(samples), 100)]
print(sum(int(image.sum()) for batch in batches for image in source.read_images(batch)))
"""


def test_array_file_is_downloaded_once_for_all_readers(proxy, base_url, output_url, tmp_path, temporary_directory):
    expected_samples = write_cifar(tmp_path / "cifar", [("data_batch_1.bin", 1500)])
    expected_pixel_sum = sum(int(image.sum()) for image, _ in expected_samples.values())
    source_url = upload_tree(tmp_path / "cifar", f"{base_url}/cifar")

    def count_array_requests(action):
        return sum("data_batch" in path for _, path in record_requests(proxy, action))

    def check_pixel_sum_in_worker():
        assert int(run_python(SUM_PIXELS_SCRIPT, tmp_path / "task.pickle")) == expected_pixel_sum

    prepare_request_count = count_array_requests(lambda: beam_jobs.prepare(source_url, output=tmp_path / "prepared"))
    assert count_array_requests(lambda: convert_quietly(source_url, shards=8)) == prepare_request_count
    assert not os.listdir(temporary_directory)

    # With a local output, workers share the launcher's copy. With a remote one, they may run on other machines.
    for output, max_request_count in ((tmp_path / "out", 0), (output_url, 2)):
        source = beam_jobs.prepare(source_url, output=output).source
        (tmp_path / "task.pickle").write_bytes(
            pickle.dumps((source, source.scan_samples(AnnotationFiles({}, None)).samples))
        )
        assert count_array_requests(check_pixel_sum_in_worker) <= max_request_count
    assert not read_remote_files(output_url, "shared")
