"""TFRecord sources in an object store, and on workers that are not the launcher."""

import shutil

import pytest

from beam_jobs.annotations.context import AnnotationFiles
from beam_jobs.settings import Settings
from beam_jobs.sources.detection import detect_source
from schemas.errors import TfshardError
from schemas.storage import files
from tests.beam_jobs.annotation_helpers import write_annotated_source
from tests.beam_jobs.tfrecord_helpers import make_kaggle_rows, write_tfrecord
from tests.helpers import convert_quietly, read_files
from tests.stores import use_emulator

SHARDS = "*.tfrecord*"


@pytest.fixture(scope="module")
def store():
    with use_emulator("s3") as proxy:
        yield proxy


@pytest.fixture
def source_directory(tmp_path):
    write_tfrecord(tmp_path / "source/train/0.tfrec", make_kaggle_rows("a", 100))
    write_tfrecord(tmp_path / "source/val.tfrec", make_kaggle_rows("v", 100), "GZIP")
    return tmp_path / "source"


def scan_records(source):
    return source.scan_samples(AnnotationFiles({}, None)).samples


@pytest.mark.parametrize("pattern", [pytest.param("", id="directory"), pytest.param("/**/*.tfrec", id="pattern")])
def test_a_store_gets_requests_for_files_and_not_for_records(store, source_directory, tmp_path, pattern):
    url = f"{store.root}/source"
    files.copy_tree(str(source_directory), url)
    initial_request_count = len(store.requests)
    convert_quietly(url + pattern, output=tmp_path / "remote")
    assert len(store.requests) - initial_request_count < 40
    convert_quietly(source_directory, output=tmp_path / "local")
    assert read_files(tmp_path / "remote", SHARDS) == read_files(tmp_path / "local", SHARDS)


def test_a_dataset_with_masks_is_derived_from_a_store(store, tmp_path):
    parent_directory = convert_quietly(write_annotated_source(tmp_path / "source", "masks", 3))["output"]
    url = f"{store.root}/masks/source"
    files.copy_tree(parent_directory, url)
    convert_quietly(url, output=tmp_path / "derived")
    assert read_files(tmp_path / "derived", SHARDS) == read_files(parent_directory, SHARDS)


@pytest.mark.parametrize("kind", ["store", "zip"])
def test_a_relocated_source_does_not_need_the_launchers_scratch_directory(store, source_directory, tmp_path, kind):
    if kind == "store":
        source_path = f"{store.root}/relocated"
        files.copy_tree(str(source_directory), source_path)
    else:
        source_path = shutil.make_archive(source_directory, "zip", source_directory)
    shared_urls = []

    def share_path(path):
        if files.is_remote(path):
            return path
        shared_urls.append(f"{store.root}/{kind}-{len(shared_urls)}")
        files.copy_tree(path, shared_urls[-1])
        return shared_urls[-1]

    settings = Settings(source_path)
    source = detect_source(settings, str(tmp_path / "scratch"), quiet=True).relocate_paths(share_path)
    shutil.rmtree(tmp_path / "scratch")
    images = list(source.read_images(scan_records(source)[[3, 107]]))
    assert images == [make_kaggle_rows("a")[3]["image"], make_kaggle_rows("v", 8)[7]["image"]]


def test_a_file_that_changes_after_the_scan_is_detected(tmp_path):
    def write_gray_images(first_level):
        rows = [{"image": bytes([first_level + label] * 4), "label": label} for label in range(2)]
        return write_tfrecord(tmp_path / "a.tfrec", rows)

    settings = Settings(write_gray_images(0), keys="shape=2x2")
    source = detect_source(settings, str(tmp_path / "scratch"), quiet=True)
    samples = scan_records(source)
    write_gray_images(1)
    with pytest.raises(TfshardError) as caught:
        list(source.read_images(samples))
    assert caught.value.code == "source_changed"
