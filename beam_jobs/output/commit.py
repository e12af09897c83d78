"""The commit protocol: moves a dataset or an export from staging into the output directory.

A reader accepts a directory only if it has a manifest. The manifest is absent from the first change to the last, so a
reader sees the old version, the new version or an error, and never a mixture. Before the commit, every new shard is
complete and synced in staging, and has a checkpoint.

1. If the output already has the new metadata files and no shard is staged, skip to step 9. If this run does not hold
   the lease either, an earlier attempt of this task has finished: return.
2. For an update, back up the previous dataset's ledgers in `history/`. They hold every record's split and fold.
3. Check that tfshard wrote every file in the output.
4. Write the metadata files, including the new manifest, to staging.
5. Write `journal.json`, which lists the old and the new file names, by an atomic rename, and sync it.
6. Move the old manifest to `previous-manifest.json` (or `previous-export.json`) in staging, and sync.
7. Move the new files into the output, delete the obsolete ones, and sync the directories.
8. Move the new manifest into the output, and sync. This is the commit point.
9. Delete the staging directory, which releases the lease.

Recovery is by rolling forward: run the same command again. The journal proves that the files in the output are
tfshard's, the manifest's backup and `history/` restore the splits, and the checkpoints find each finished shard,
whether it was moved or not. The lease is checked before each move of steps 7 and 8, so a superseded run stops.
"""

import json
import posixpath
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from beam_jobs.output.directory import (
    JOURNAL_FILE,
    SHARDS_DIRECTORY,
    OutputDirectory,
    OutputKind,
    list_replaceable_files,
)
from beam_jobs.output.shard_checkpoints import Checkpoint
from schemas.storage import files


def commit_output(
    output: OutputDirectory,
    kind: OutputKind,
    checkpoints: Sequence[Checkpoint[Any]],
    metadata_files: Mapping[str, bytes],
    before_change: Callable[[], None] = lambda: None,
) -> None:
    """Makes `output` hold exactly the shards of `checkpoints` and `metadata_files`. It is idempotent.

    Args:
        output: The output directory, whose lease this run holds.
        kind: Whether this is a dataset or an export.
        checkpoints: One for each shard, staged or already in the output.
        metadata_files: The content of every other file by name, including the manifest.
        before_change: Called before the output is modified, and not at all if it is up to date.
    """
    staged_paths = {
        filename: output.get_staging_path(SHARDS_DIRECTORY, staged_name)
        for checkpoint in checkpoints
        for filename, staged_name in checkpoint.staged.items()
    }
    existing_contents = files.map_paths(files.read_if_exists, [output.get_path(name) for name in metadata_files])
    has_new_metadata = list(existing_contents) == list(metadata_files.values())
    if has_new_metadata and not output.holds_lease():
        return
    output.check_lease()

    if staged_paths or not has_new_metadata:
        before_change()
        old_filenames = list_replaceable_files(output, kind)
        shard_filenames = [name for checkpoint in checkpoints for name in checkpoint.shard.get_file_checksums()]
        new_filenames = {*metadata_files, *shard_filenames}
        staged_paths |= _stage_files(output, metadata_files)
        _write_journal(output, old_filenames | new_filenames)
        _replace_files(output, kind, staged_paths, old_filenames, new_filenames)
    files.delete_tree(output.get_staging_path())


def _stage_files(output: OutputDirectory, contents: Mapping[str, bytes]) -> dict[str, str]:
    """Writes each file durably to staging, and returns the staged paths by file name."""
    staged_paths = {name: output.get_staging_path(SHARDS_DIRECTORY, f"{output.run_id}.{name}") for name in contents}
    content_by_path = {staged_paths[name]: content for name, content in contents.items()}
    list(files.map_paths(lambda path: files.write_bytes(path, content_by_path[path]), list(content_by_path)))
    return staged_paths


def _write_journal(output: OutputDirectory, filenames: set[str]) -> None:
    staged_paths = _stage_files(output, {JOURNAL_FILE: json.dumps(sorted(filenames)).encode()})
    files.move_file(staged_paths[JOURNAL_FILE], output.get_staging_path(JOURNAL_FILE))
    files.sync_directory(output.get_staging_path())


def _replace_files(
    output: OutputDirectory,
    kind: OutputKind,
    staged_paths: Mapping[str, str],
    old_filenames: set[str],
    new_filenames: set[str],
) -> None:
    """Steps 6 to 8 of the protocol. `staged_paths` has the path of each file to move, by its final name."""
    manifest_path = output.get_path(kind.manifest_filename)
    if files.stat_path(manifest_path):
        files.move_file(manifest_path, output.get_staging_path(kind.manifest_backup_filename))
        files.sync_directory(output.directory)

    destinations = {
        path: output.get_path(name) for name, path in staged_paths.items() if name != kind.manifest_filename
    }
    list(files.map_paths(lambda path: _move_into_output(path, destinations[path], output), list(destinations)))
    list(files.map_paths(files.delete_file, [output.get_path(name) for name in old_filenames - new_filenames]))
    # The reverse order puts the output directory itself, whose relative path is empty, after its subdirectories.
    for subdirectory in sorted(set(map(posixpath.dirname, new_filenames)), reverse=True):
        files.sync_directory(output.get_path(subdirectory))

    _move_into_output(staged_paths[kind.manifest_filename], manifest_path, output)
    files.sync_directory(output.directory)


def _move_into_output(staged_path: str, destination: str, output: OutputDirectory) -> None:
    output.check_lease()
    try:
        files.move_file(staged_path, destination)
    except FileNotFoundError:
        was_moved_by_earlier_attempt = output.holds_lease() and files.stat_path(destination)
        if not was_moved_by_earlier_attempt:
            raise
