"""Converting into an existing dataset: it is up to date, repaired, extended or protected."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import readers
from beam_jobs.output.directory import OutputDirectory
from schemas.shard_io import ShardWriter
from tests.helpers import (
    TFSHARD,
    convert_quietly,
    flip_bit,
    get_convert_error,
    list_shard_files,
    make_image,
    read_files,
    run_process,
    write_pets,
    write_tree,
)
from tests.regression import release

STAGING = ".tfshard-staging"


@pytest.fixture
def source(tmp_path):
    return write_pets(tmp_path / "source", 8)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def existing_options(source, output):
    """Converts `source` to `output`, and returns the options that repeat the conversion."""
    options = {"source": source, "output": output, "shards": 4, "name": "pets"}
    convert_quietly(**options)
    return options


def assert_equals_fresh_conversion(options):
    """Asserts that the output of `options` is byte for byte what they give in an empty directory."""
    output = options["output"]
    fresh_output = output.parent / "fresh"
    shutil.rmtree(fresh_output, ignore_errors=True)
    convert_quietly(**options | {"output": fresh_output})
    assert read_files(output) == read_files(fresh_output)
    assert not (output / STAGING).exists()


def read_committed_files(output):
    return {name: data for name, data in read_files(output).items() if not name.startswith(STAGING)}


def get_modification_times(directory):
    return [path.stat().st_mtime_ns for path in sorted(directory.iterdir())]


def corrupt_file(path):
    path.write_bytes(path.read_bytes()[::-1] + b"x")


def test_unchanged_source_is_up_to_date_and_modifies_no_file(existing_options, output):
    modification_times = get_modification_times(output)
    assert convert_quietly(**existing_options)["status"] == "up to date"
    assert get_modification_times(output) == modification_times


@pytest.mark.parametrize(
    "pattern, kept_shard_count",
    [
        pytest.param("*-00001-of-*", 3, id="shard"),
        pytest.param("index/*-00002-*", 3, id="index"),
        pytest.param("ledgers/*-00003-*", 3, id="ledger"),
        pytest.param("features.json", 4, id="tfds-metadata"),
        pytest.param("rejected.jsonl", 4, id="rejections"),
    ],
)
@pytest.mark.parametrize("damage_file", [os.remove, corrupt_file])
def test_damaged_file_is_repaired_and_other_shards_are_kept(
    existing_options, output, pattern, kept_shard_count, damage_file
):
    damage_file(next(output.glob(pattern)))
    assert not readers.verify(output)["ok"]

    report = convert_quietly(**existing_options)

    assert report["status"] == "converted"
    assert report["kept_shards"] == kept_shard_count
    assert_equals_fresh_conversion(existing_options)


@pytest.mark.parametrize(
    "damage_file, code",
    [
        pytest.param(os.remove, "missing_manifest", id="missing"),
        pytest.param(lambda path: flip_bit(path, 0), "damaged_manifest", id="damaged"),
    ],
)
def test_lost_manifest_requires_overwrite(existing_options, output, damage_file, code):
    damage_file(output / "manifest.json")
    error = get_convert_error(**existing_options)
    assert error.code == code
    assert "--overwrite" in str(error)

    convert_quietly(**existing_options, overwrite=True)
    assert_equals_fresh_conversion(existing_options)


def test_added_and_modified_files_give_the_result_of_a_fresh_conversion(existing_options, source):
    write_tree(source, "cat/new.jpg", "emu/1.jpg")
    assert convert_quietly(**existing_options)["splits"] == {"train": 18}
    assert_equals_fresh_conversion(existing_options)

    # Changes a quantization value, and keeps the file's size and modification time.
    path = source / "cat/0.jpg"
    old_status = path.stat()
    content = bytearray(path.read_bytes())
    content[25] += 1
    path.write_bytes(content)
    os.utime(path, ns=(old_status.st_atime_ns, old_status.st_mtime_ns))
    assert convert_quietly(**existing_options)["kept_shards"] == 3
    assert_equals_fresh_conversion(existing_options)


@pytest.mark.parametrize(
    "edit_source, changed_options, code, difference",
    [
        pytest.param(None, {"size": 8}, "options_changed", "size: was not set, now 8x8", id="size"),
        pytest.param(None, {"shards": 2}, "options_changed", "shards: was 4, now 2", id="shard-count"),
        pytest.param(
            lambda source: write_tree(source.parent, {"classes.txt": "dog\ncat"}),
            {"classes": "classes.txt"},
            "schema_changed",
            "cat was 0, now 1",
            id="class-order",
        ),
        pytest.param(
            lambda source: os.remove(source / "cat/0.jpg"),
            {},
            "records_removed",
            "1 records: cat/0.jpg",
            id="removed-image",
        ),
        pytest.param(
            lambda source: write_tree(source, {"dog/3.jpg": ""}),
            {"max_rejected": 0.5},
            "records_unreadable",
            "dog/3.jpg",
            id="unreadable-image",
        ),
    ],
)
def test_incompatible_change_requires_overwrite(
    existing_options, source, output, monkeypatch, edit_source, changed_options, code, difference
):
    monkeypatch.chdir(source.parent)
    old_files = read_files(output)
    options = existing_options | changed_options
    if edit_source:
        edit_source(source)

    error = get_convert_error(**options)
    assert error.code == code
    assert difference in str(error)
    assert "--overwrite" in str(error)
    assert read_committed_files(output) == old_files

    convert_quietly(**options, overwrite=True)
    assert_equals_fresh_conversion(options)


def test_another_source_requires_overwrite(existing_options, tmp_path):
    other_source = write_pets(tmp_path / "other", 8)
    assert get_convert_error(**existing_options | {"source": other_source}).code == "source_changed"


@pytest.mark.parametrize(
    "filename", ["notes.txt", "index/mine.idx", "ledgers/mine.ledger", "pets-train.tfrecord-00000-of-00009"]
)
def test_foreign_files_are_never_modified(existing_options, output, filename):
    old_files = read_files(write_tree(output, {filename: "mine"}))
    error = get_convert_error(**existing_options, overwrite=True)
    assert error.code == "foreign_files"
    assert filename in str(error)
    assert read_files(output) == old_files


def test_manifest_of_another_tool_is_a_foreign_file(source, output):
    write_tree(output, {"manifest.json": "{}", "dataset_info.json": "{}"})
    assert get_convert_error(source, output=output, overwrite=True).code == "foreign_files"


def test_output_inside_the_source_is_not_scanned(source):
    source_files = read_files(source)
    assert convert_quietly(source, output=source / "records/v1")["classes"] == ["cat", "dog"]

    report = convert_quietly(source, output=source / "records/v1")

    assert report["status"] == "up to date"
    assert not report["ignored"]
    assert not report["notes"]
    assert {name: data for name, data in read_files(source).items() if not name.startswith("records/")} == source_files


def test_source_inside_the_output_is_an_error(source):
    assert get_convert_error(source, output=source).code == "input_inside_output"


def test_full_disk_keeps_the_old_dataset_and_the_finished_shards(existing_options, output, monkeypatch):
    old_files = read_files(output)
    append_records = ShardWriter.append_records
    writers = set()

    def fail_in_fourth_shard(writer, *arguments):
        writers.add(writer)
        if len(writers) > 3:
            raise OSError(errno.ENOSPC, "No space left on device")
        append_records(writer, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(ShardWriter, "append_records", fail_in_fourth_shard)
        assert "No space left" in str(get_convert_error(**existing_options, size=8, overwrite=True))
    assert readers.verify(output)["ok"]
    assert read_files(output).items() >= old_files.items()

    assert convert_quietly(**existing_options, size=8, overwrite=True)["kept_shards"] >= 2
    assert_equals_fresh_conversion(existing_options | {"size": 8})


def test_staging_cleanup_keeps_only_what_the_next_run_resumes_from(output):
    resumable_paths = {"receipts/a", "shards/a", "packs/a", "history/a", "journal.json", "previous-manifest.json"}
    temporary_paths = {"sources/run/a", "progress/run/a", "any-directory/run/a", "any-file"}
    write_tree(output / STAGING, dict.fromkeys(resumable_paths | temporary_paths, "content"))
    output_directory = OutputDirectory(str(output), "run")
    output_directory.acquire_lease()

    output_directory.clean_staging()

    assert read_files(output / STAGING).keys() == resumable_paths | {"owner"}


def test_every_file_is_synced_before_the_manifest_is_committed(source, output, monkeypatch):
    real_fsync = os.fsync
    real_replace = os.replace
    synced_inodes = set()
    unsynced_paths_by_commit = []

    def record_fsync(descriptor):
        real_fsync(descriptor)
        synced_inodes.add(os.fstat(descriptor).st_ino)

    def check_and_replace(staged_path, destination):
        if destination == str(output / "manifest.json"):
            paths = [staged_path, output, output / "index", output / "ledgers"]
            paths += [output / name for name in read_committed_files(output)]
            unsynced_paths_by_commit.append([path for path in paths if os.stat(path).st_ino not in synced_inodes])
        real_replace(staged_path, destination)

    monkeypatch.setattr(os, "fsync", record_fsync)
    monkeypatch.setattr(os, "replace", check_and_replace)
    convert_quietly(source, output=output, shards=2)

    assert unsynced_paths_by_commit == [[]]
    assert len(list_shard_files(output)) == 2


def test_concurrent_runs_leave_one_valid_dataset(tmp_path, output):
    images = {f"{index % 2}/{index}.jpg": make_image(index % 9, (300, 300)) for index in range(400)}
    command = [*TFSHARD, "convert", write_tree(tmp_path / "many", images), "--output", output, "--overwrite"]
    processes = [
        subprocess.Popen([*command, "--size", size], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        for size in ("32", "48")
    ]
    messages = [process.communicate()[1] for process in processes]

    assert any(process.returncode == 0 for process in processes)
    for process, message in zip(processes, messages, strict=True):
        if process.returncode:
            assert f"Another run is writing {output}" in message
    assert readers.verify(output, deep=True)["ok"]


# Runs the command line, and kills it just before it renames a file to the path in its first argument.
KILL_BEFORE_RENAME_SCRIPT = """
import os, runpy, signal, sys
fatal_destination = sys.argv.pop(1)
def kill_before_rename(event, arguments):
    if event == "os.rename" and arguments[1] == fatal_destination:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(kill_before_rename)
import beam_jobs
assert beam_jobs.__file__.startswith(os.getcwd()), "This is not the extracted release."
runpy.run_module("beam_jobs", run_name="__main__")
"""
RELEASE_OPTIONS = {"name": "pets", "validation": 0.3, "folds": 2, "shards": 2}


class ReleaseUpdate(NamedTuple):
    code_directory: Path
    source: Path
    old_dataset: Path  # converted before the source was edited
    updated_dataset: Path  # after an uninterrupted update


def run_release(code_directory, source, output, fatal_destination=""):
    """Converts `source` with release 0.3.0, and returns the exit status."""
    flags = [f"--{name}={value}" for name, value in RELEASE_OPTIONS.items()]
    arguments = ["convert", source, "--output", output, "--allow-removals", *flags]
    environment = os.environ | {"PYTHONPATH": str(code_directory)}
    command = [sys.executable, "-c", KILL_BEFORE_RENAME_SCRIPT, fatal_destination, *arguments]
    return run_process(*command, cwd=code_directory, env=environment).returncode


def read_partitions(dataset):
    """Returns each id's split, or its fold if it is in train."""
    partitions = dict.fromkeys(readers.ids(dataset, "validation"), "validation")
    for fold in range(RELEASE_OPTIONS["folds"]):
        partitions |= dict.fromkeys(readers.ids(dataset, "validation", fold=fold), fold)
    return partitions


@pytest.fixture(scope="module")
def release_update(tmp_path_factory):
    """A dataset of release 0.3.0 whose source has since gained, lost and relabelled images."""
    if not release.has_release_commit():
        pytest.skip(f"git or commit {release.RELEASE_COMMIT} (release 0.3.0) is not available")
    root = tmp_path_factory.mktemp("release_update").resolve()
    update = ReleaseUpdate(root / "release", write_pets(root / "source", 30), root / "old", root / "updated")
    release._extract_release(update.code_directory)
    assert run_release(update.code_directory, update.source, update.old_dataset) == 0

    write_tree(update.source, *(f"{name}/new{index}.jpg" for name in ("cat", "dog") for index in range(30)))
    os.remove(update.source / "cat/0.jpg")
    os.rename(update.source / "cat/1.jpg", update.source / "dog/was_a_cat.jpg")
    shutil.copytree(update.old_dataset, update.updated_dataset)
    assert run_release(update.code_directory, update.source, update.updated_dataset) == 0
    return update


@pytest.mark.parametrize(
    "next_filename",
    [
        pytest.param("pets-train.tfrecord-00000-of-00002", id="no-file-moved"),
        pytest.param("pets-validation.tfrecord-00000-of-00002", id="train-moved"),
        pytest.param("manifest.json", id="all-but-manifest-moved"),
    ],
)
def test_interrupted_commit_of_release_0_3_is_finished_with_every_split_kept(
    release_update, tmp_path, output, next_filename
):
    source = release_update.source
    shutil.copytree(release_update.old_dataset, output)
    assert run_release(release_update.code_directory, source, output, output / next_filename) == -signal.SIGKILL
    assert not (output / "manifest.json").exists()
    assert {"journal.json", "previous-manifest.json", "history"} <= set(os.listdir(output / STAGING))

    report = convert_quietly(source, output=output, allow_removals=True, **RELEASE_OPTIONS)

    kept_partitions = read_partitions(release_update.old_dataset)
    del kept_partitions["cat/0.jpg"]
    kept_partitions["dog/was_a_cat.jpg"] = kept_partitions.pop("cat/1.jpg")
    assert read_partitions(output).items() >= kept_partitions.items()
    assert read_partitions(output) == read_partitions(release_update.updated_dataset)
    assert report["update"] == {"added": 60, "replaced": 0, "relabelled": 1, "renamed": 0, "removed": 1}
    assert readers.verify(output, deep=True)["ok"]
    assert not (output / STAGING).exists()

    # The control: without the previous dataset, some of those records get another partition.
    convert_quietly(source, output=tmp_path / "fresh", **RELEASE_OPTIONS)
    assert kept_partitions.items() - read_partitions(tmp_path / "fresh").items()
