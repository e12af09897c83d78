"""Catalog datasets: caches, and downloads from a loopback server."""

import dataclasses
import hashlib
import http.server
import io
import itertools
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

import readers
from beam_jobs.sources.catalog import download, entries
from tests.beam_jobs.scan_helpers import get_scan_error, scan_labels
from tests.helpers import convert_quietly, find_free_port, flip_bit, get_convert_error, write_pets, write_tree


class RangeRequestHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        start_offset = 0
        if server.supports_ranges:
            start_offset = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").removesuffix("-"))
        server.requested_offsets.append(start_offset)
        fault = 416 if start_offset >= len(server.content) else next(server.faults, None)
        if isinstance(fault, int):
            self.send_error(fault)
            return
        body = server.content[start_offset:]
        self.send_response(206 if start_offset else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:1000] if fault else body)
        if fault == "stall":
            server.test_finished.wait()

    def log_message(self, *arguments):
        pass


class FaultyFileServer(http.server.ThreadingHTTPServer):
    """Serves `content` at every path."""

    def __init__(self, content):
        super().__init__(("127.0.0.1", 0), RangeRequestHandler)
        self.content = content
        self.supports_ranges = True
        # One for each request: an HTTP status, or "disconnect" or "stall", which take effect after 1,000 bytes.
        self.faults = iter(())
        self.requested_offsets = []
        self.test_finished = threading.Event()


def pin_content(url, content):
    return download.PinnedFile(url, len(content), hashlib.sha256(content).hexdigest())


def replace_flowers_entry(monkeypatch, port, content):
    """Makes the catalog expect `content` at a loopback `port`, and returns its URL."""
    url = f"http://127.0.0.1:{port}/flower_photos.tgz"
    monkeypatch.setitem(entries.ENTRIES, "flowers", entries.CatalogEntry([[pin_content(url, content)]], 12, 2))
    return url


@pytest.fixture
def flowers_archive(tmp_path):
    """The bytes of an archive with 12 images in 2 classes."""
    write_pets(tmp_path / "source/flower_photos")
    return Path(shutil.make_archive(tmp_path / "archive", "gztar", tmp_path / "source")).read_bytes()


@pytest.fixture
def server(flowers_archive, monkeypatch):
    """A server from which the catalog downloads `flowers`, with short timeouts."""
    server = FaultyFileServer(flowers_archive)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    replace_flowers_entry(monkeypatch, server.server_port, flowers_archive)
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(download, "MAX_OUTAGE_SECONDS", 0.5)
    monkeypatch.setattr(download, "INITIAL_BACKOFF_SECONDS", 0.01)
    yield server
    server.test_finished.set()
    server.shutdown()
    server.server_close()


def test_dataset_is_downloaded_once(server):
    assert convert_quietly("flowers")["splits"] == {"train": 10, "validation": 2}
    assert convert_quietly("flowers")["status"] == "up to date"
    assert server.requested_offsets == [0]
    assert readers.info("flowers").shape == (192, 192, 3)
    assert readers.records("flowers")[0].id.count("/") == 1


def test_copy_with_other_counts_gets_a_warning(server, tmp_path):
    assert not scan_labels("flowers", from_path=write_pets(tmp_path / "complete")).notes
    assert "NOT the catalog's flowers" in scan_labels("flowers", from_path=write_pets(tmp_path / "partial", 3)).notes


@pytest.mark.parametrize(
    "supports_ranges, expected_offsets",
    [pytest.param(True, [0, 0, 1000, 1000, 2000], id="ranges"), pytest.param(False, [0] * 5, id="no-ranges")],
)
def test_transient_errors_are_retried_from_the_current_offset(server, monkeypatch, supports_ranges, expected_offsets):
    server.faults = iter([503, "disconnect", 429, "stall"])
    server.supports_ranges = supports_ranges
    monkeypatch.setattr(download, "MAX_OUTAGE_SECONDS", 30)
    assert len(scan_labels("flowers").labels) == 12
    assert server.requested_offsets == expected_offsets
    assert os.listdir(download.get_download_directory()) == ["flower_photos.tgz"]


@pytest.mark.parametrize("partial_state", ["valid", "corrupt", "too-long"])
def test_next_run_resumes_a_failed_download(server, flowers_archive, partial_state):
    server.faults = itertools.chain(["disconnect"], itertools.repeat(503))
    assert get_scan_error("flowers").code == "download_failed"

    (partial_path,) = Path(download.get_download_directory()).iterdir()
    partial_content, expected_offsets = {
        "valid": (partial_path.read_bytes(), [1000]),
        "corrupt": (bytes(1000), [1000, 0]),
        "too-long": (flowers_archive * 2, [2 * len(flowers_archive), 0]),
    }[partial_state]
    partial_path.write_bytes(partial_content)
    server.faults = iter(())
    server.requested_offsets.clear()
    assert len(scan_labels("flowers").labels) == 12
    assert server.requested_offsets == expected_offsets


def test_download_with_a_wrong_hash_is_discarded(server, flowers_archive):
    server.content = flowers_archive[::-1]
    error = get_scan_error("flowers")
    assert error.code == "download_failed"
    assert "SHA-256" in str(error)
    assert not os.listdir(download.get_download_directory())


def test_throttled_host_is_tried_last(server, monkeypatch):
    ((fast_file,),) = entries.ENTRIES["flowers"].distributions
    throttled_file = dataclasses.replace(fast_file, url=fast_file.url.replace("flower_photos", "slow/other"))
    monkeypatch.setattr(entries, "_TORONTO_URL", throttled_file.url)
    monkeypatch.setitem(entries.ENTRIES, "flowers", entries.CatalogEntry([[throttled_file], [fast_file]], 12, 2))
    server.faults = iter([404])
    assert len(scan_labels("flowers").labels) == 12
    assert len(server.requested_offsets) == 2
    assert os.listdir(download.get_download_directory()) == ["other.tgz"]


@pytest.mark.parametrize("name", entries.ENTRIES)
def test_entry_uses_https_and_has_a_fast_host(name):
    urls = [pinned_file.url for distribution in entries.ENTRIES[name].distributions for pinned_file in distribution]
    assert all(url.startswith("https://") for url in urls)
    assert any("googleapis" in url for url in urls)


@pytest.mark.parametrize(
    "cache_path",
    [
        pytest.param("tfshard_data_dir/downloads/flower_photos.tgz", id="tfshard"),
        pytest.param("keras_home/datasets/flower_photos.tar.gz", id="keras"),
        pytest.param("tfds_data_dir/downloads/tf_flowers/down.tens.org_flowTFSs.tgz", id="tfds"),
    ],
)
def test_valid_cached_file_is_used_offline(flowers_archive, tmp_path, monkeypatch, cache_path):
    unreachable_url = replace_flowers_entry(monkeypatch, find_free_port(), flowers_archive)
    write_tree(tmp_path, {cache_path: flowers_archive})
    assert convert_quietly("flowers")["status"] == "converted"

    flip_bit(tmp_path / cache_path, 100)
    error = get_convert_error("flowers")
    assert error.code == "download_failed"
    assert unreachable_url in str(error)
    assert download.get_download_directory() in str(error)
    assert "DATASET=flowers SOURCE=" in str(error)


def test_renamed_array_files_in_a_cache_keep_their_splits(tmp_path, monkeypatch):
    base_url = f"http://127.0.0.1:{find_free_port()}"
    distribution = []
    for index, name in enumerate(["x_train.npy", "y_train.npy", "x_test.npy", "y_test.npy"]):
        shape = (3, 4, 4) if name.startswith("x") else (3,)
        buffer = io.BytesIO()
        np.save(buffer, np.full(shape, index, np.uint8))
        write_tree(tmp_path, {f"tfds_data_dir/downloads/{index}": buffer.getvalue()})
        distribution.append(pin_content(f"{base_url}/{name}", buffer.getvalue()))
    entry = entries.CatalogEntry([distribution], 6, 10, entries.get_class_names("fashion_mnist"))
    monkeypatch.setitem(entries.ENTRIES, "fashion_mnist", entry)
    report = convert_quietly("fashion_mnist")
    assert report["classes"][readers.records("fashion_mnist", "test")[0].label] == "Dress"
