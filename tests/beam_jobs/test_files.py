"""Whole conversions of directories with the odd files, links and failures that users have."""

import errno
import os
import stat

import pytest

from schemas.errors import RejectionCode
from tests.helpers import (
    convert_quietly,
    get_convert_error,
    get_ignored_counts,
    make_image,
    read_files,
    read_labels,
    read_rejection_codes,
    write_pets,
    write_tree,
)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "src"


def list_names(directory):
    return [path.name for path in directory.iterdir()]


def test_every_file_is_a_record_rejected_or_ignored(source):
    misnamed_images = {f"dog/{name}.jpg": make_image(name, format=name) for name in ("BMP", "GIF", "PNG", "WEBP")}
    unusual_names = ["cat/a b [1]*.JPG", "cat/猫.jpeg", "cat/b.jpg?w=1200", "cat/c.php", "cat/none"]
    non_utf8_name = os.fsdecode(b"cat/\xe9.jpg")
    system_files = [".DS_Store", "cat/Thumbs.db", "__MACOSX/cat/._x.jpg", "cat/._x.jpg", ".ipynb_checkpoints/x.jpg"]
    invalid_images = {
        "dog/page.jpg": "<!DOCTYPE html><html>",
        "dog/empty.jpg": "",
        "dog/cut.jpg": make_image(size=(99, 99))[:-300],
    }
    text_files = {"LICENSE.txt": "text", "docs/notes.txt": "text"}
    write_tree(source, misnamed_images, *unusual_names, non_utf8_name, "stray.jpg")
    write_tree(source, *system_files, invalid_images, text_files)

    report = convert_quietly(source, max_rejected=0.5)

    assert report["classes"] == ["cat", "dog"]
    assert set(read_labels(report)) == {*misnamed_images, *unusual_names, "cat/\\xe9.jpg"}
    assert read_rejection_codes(report) == {
        "dog/page.jpg": RejectionCode.NOT_AN_IMAGE,
        "dog/empty.jpg": RejectionCode.EMPTY_FILE,
        "dog/cut.jpg": RejectionCode.TRUNCATED_FILE,
    }
    assert "web page" in report["rejected_examples"]["dog/page.jpg"]
    ignored_counts = get_ignored_counts(report)
    assert ignored_counts == {"hidden or system file": 5, "not an image": 2, "image outside the class folders": 1}
    assert report["splits"]["train"] + report["rejected"] + sum(ignored_counts.values()) == len(read_files(source))


def test_links_are_followed_without_looping(source, tmp_path):
    write_tree(tmp_path, "src/cat/1.jpg", "elsewhere/dogs/1.jpg", "elsewhere/2.jpg")
    (source / "dog").symlink_to(tmp_path / "elsewhere/dogs")
    (source / "cat/2.jpg").symlink_to(tmp_path / "elsewhere/2.jpg")
    (source / "cat/gone.jpg").symlink_to(tmp_path / "nothing")
    (source / "cat/up").symlink_to(source)
    (tmp_path / "elsewhere/dogs/self").symlink_to(".")
    os.mkfifo(source / "cat/pipe.jpg")

    report = convert_quietly(source, max_rejected=0.5)

    assert set(read_labels(report)) == {"cat/1.jpg", "cat/2.jpg", "dog/1.jpg"}
    assert list(read_rejection_codes(report)) == ["cat/gone.jpg"]
    assert get_ignored_counts(report) == {"link that loops": 2, "not a regular file": 1}


def test_preview_shows_classes_and_splits_and_writes_nothing(source, tmp_path):
    write_pets(source)
    initial_files = read_files(tmp_path)

    report = convert_quietly(source, preview=True, validation=0.5)

    assert report["class_counts"] == {"train": [3, 3], "validation": [3, 3]}
    assert all(example["id"].startswith(example["class"]) for example in report["examples"])
    assert read_files(tmp_path) == initial_files
    assert list_names(tmp_path) == ["src"]


def test_missing_source_is_an_error_and_leaves_nothing(source, tmp_path):
    assert f"{source} does not exist" in str(get_convert_error(source))
    assert list_names(tmp_path) == []


def test_source_without_images_is_an_error_and_leaves_nothing(source, tmp_path):
    assert get_convert_error(write_tree(source, {"a/readme.txt": "text"})).code == "no_images"
    assert list_names(tmp_path) == ["src"]


@pytest.mark.parametrize(
    "function_name, denied_path, remaining_count",
    [pytest.param("scandir", "dog", 6, id="directory"), pytest.param("open", "dog/1.jpg", 11, id="file")],
)
def test_permission_error_stops_the_run_unless_the_path_is_excluded(
    source, monkeypatch, function_name, denied_path, remaining_count
):
    """Root can read anything, so the system's answer is simulated."""
    write_pets(source)
    original_function = getattr(os, function_name)

    def deny_access(path, *arguments, **options):
        if str(path) == str(source / denied_path):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return original_function(path, *arguments, **options)

    monkeypatch.setattr(os, function_name, deny_access)

    error = get_convert_error(source, max_rejected=1)

    assert error.code == "io_error"
    assert f"{source / denied_path}: Permission denied" in str(error)
    assert convert_quietly(source, exclude=denied_path)["splits"]["train"] == remaining_count


def test_image_400_directories_deep_is_found(source):
    directory = write_pets(source) / "cat"
    for _ in range(400):
        directory /= "a"
        directory.mkdir()
    write_tree(directory, "1.jpg")

    assert convert_quietly(source)["class_counts"] == {"train": [7, 6]}


@pytest.mark.parametrize(
    "failure, expected_code",
    [
        pytest.param(MemoryError(), "out_of_memory", id="memory"),
        pytest.param(RuntimeError("can't start new thread"), "thread_limit", id="threads"),
    ],
)
def test_exhausted_resource_stops_the_run_and_rejects_no_image(source, monkeypatch, failure, expected_code):
    def raise_failure(*arguments):
        raise failure

    with monkeypatch.context() as patch:
        patch.setattr("beam_jobs.tasks.image_loader.preprocess_image", raise_failure)
        assert get_convert_error(write_pets(source), max_rejected=1).code == expected_code
    assert convert_quietly(source)["splits"] == {"train": 12}


def fail_directory_syncs(monkeypatch, error_number):
    """Simulates a network share whose `fsync` fails for directories."""
    original_fsync = os.fsync

    def sync_only_files(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(error_number, os.strerror(error_number))
        original_fsync(descriptor)

    monkeypatch.setattr(os, "fsync", sync_only_files)


@pytest.mark.parametrize("error_name", ["EINVAL", "ENOTSUP"])
def test_output_that_cannot_sync_directories_is_published(source, monkeypatch, error_name):
    fail_directory_syncs(monkeypatch, getattr(errno, error_name))

    assert len(read_labels(convert_quietly(write_pets(source)))) == 12


def test_disk_error_in_a_directory_sync_names_the_output(source, tmp_path, monkeypatch):
    fail_directory_syncs(monkeypatch, errno.EIO)

    error = get_convert_error(write_pets(source), output=tmp_path / "out")

    assert error.code == "io_error"
    assert str(tmp_path / "out") in str(error)
