"""Checkpoints of finished shards, which let a later run or a retried task reuse a shard instead of writing it again.

A checkpoint is a JSON file in staging. Its name is the shard's fingerprint, a hash of everything that determines the
shard's bytes. It is not synced, because it is trusted only after the shard's files have passed their checksums.
"""

import copy
import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec

from beam_jobs.output.directory import (
    CHECKPOINTS_DIRECTORY,
    IMAGE_CACHE_DIRECTORY,
    SHARDS_DIRECTORY,
    UNFINISHED_SUFFIX,
    OutputDirectory,
)
from beam_jobs.sample_table import SampleTable
from schemas import naming
from schemas.features.base import Stats
from schemas.hashing import compute_checksum
from schemas.manifest import Rejection, Shard, read_rejections
from schemas.shard_io import is_intact
from schemas.storage import files


class ShardMetadata(Protocol):
    """The manifest entry of a shard, in a dataset or in an export."""

    @property
    def fingerprint(self) -> str: ...

    def get_file_checksums(self) -> dict[str, str]: ...


@dataclass(frozen=True)
class Checkpoint[ShardT: ShardMetadata]:
    """The result of writing one shard. The field names are the keys of the JSON file."""

    shard: ShardT
    rejected: Sequence[Rejection]
    staged: dict[str, str]  # the name in staging of each file that is not yet in the output, by its final name
    stats: dict[str, Stats] = field(default_factory=dict)  # by feature name

    def save_to_staging(self, output: OutputDirectory) -> None:
        path = output.get_staging_path(CHECKPOINTS_DIRECTORY, self.shard.fingerprint)
        files.write_bytes(path, json.dumps(msgspec.to_builtins(self)).encode(), durable=False)


ShardCheckpoint = Checkpoint[Shard]  # not a `type` statement, because callers construct it


def find_staged_checkpoint(
    fingerprint: str, output: OutputDirectory, checkpoint_type: type = ShardCheckpoint
) -> Checkpoint[Any] | None:
    """Returns the checkpoint that an earlier run or task saved, if the shard's files are intact."""
    checkpoint = _read_checkpoint(fingerprint, output, checkpoint_type)
    return verify_checkpoint_files(checkpoint, output) if checkpoint else None


def find_committed_checkpoint(
    fingerprint: str, samples: SampleTable, output: OutputDirectory
) -> ShardCheckpoint | None:
    """Returns a checkpoint, without statistics, for the previous dataset's shard with `fingerprint`.

    Returns None unless the shard is intact, and each of `samples` is either in it or has a known rejection.
    """
    committed = _read_committed_shards(output)
    shard = committed.shards_by_fingerprint.get(fingerprint)
    if not shard:
        return None
    ids = samples.get_stored_ids() if shard.count < len(samples) else []
    rejections = [committed.rejections_by_id[id] for id in ids if id in committed.rejections_by_id]
    if shard.count + len(rejections) != len(samples):
        return None
    return verify_checkpoint_files(ShardCheckpoint(shard, rejections, staged={}), output)


def verify_checkpoint_files[ShardT: ShardMetadata](
    checkpoint: Checkpoint[ShardT], output: OutputDirectory
) -> Checkpoint[ShardT] | None:
    """Verifies each of the shard's files in staging or, since a commit may have moved it, in the output.

    Returns `checkpoint` with `staged` reduced to the files still in staging, or None if one is missing or damaged.
    """
    staged = {}
    for filename, checksum in checkpoint.shard.get_file_checksums().items():
        staged_name = checkpoint.staged.get(filename)
        if staged_name and is_intact(output.get_staging_path(SHARDS_DIRECTORY, staged_name), checksum):
            staged[filename] = staged_name
        elif not is_intact(output.get_path(filename), checksum):
            return None
    return copy.replace(checkpoint, staged=staged)


def delete_unfinished_files(output: OutputDirectory) -> None:
    """Deletes the partial cache files, and the staged files without a checkpoint, that an interrupted run left."""
    checkpointed_names: set[str] = set()
    for entry in files.walk_files(output.get_staging_path(CHECKPOINTS_DIRECTORY)):
        if checkpoint := _read_checkpoint(entry.name, output, Checkpoint[Any]):
            checkpointed_names.update(checkpoint.staged.values())
    for entry in list(files.walk_files(output.get_staging_path(IMAGE_CACHE_DIRECTORY))):
        if entry.name.endswith(UNFINISHED_SUFFIX):
            files.delete_file(output.get_staging_path(IMAGE_CACHE_DIRECTORY, entry.name))
    for entry in list(files.walk_files(output.get_staging_path(SHARDS_DIRECTORY))):
        if entry.name not in checkpointed_names:
            files.delete_file(output.get_staging_path(SHARDS_DIRECTORY, entry.name))


def _read_checkpoint(fingerprint: str, output: OutputDirectory, checkpoint_type: type) -> Checkpoint[Any] | None:
    data = files.read_if_exists(output.get_staging_path(CHECKPOINTS_DIRECTORY, fingerprint))
    try:
        return msgspec.convert(json.loads(data or b""), checkpoint_type, str_keys=True)
    except ValueError, msgspec.ValidationError:  # absent, or truncated by a kill
        return None


@dataclass(frozen=True)
class _CommittedShards:
    shards_by_fingerprint: dict[str, Shard]
    rejections_by_id: dict[str, Rejection]  # empty if `rejected.jsonl` fails its checksum


@functools.lru_cache(1)  # `output` includes the run id, so each run reads the manifest once in each process
def _read_committed_shards(output: OutputDirectory) -> _CommittedShards:
    manifest = output.read_previous_manifest(ignore_damaged=True)
    if not manifest:
        return _CommittedShards({}, {})
    rejections_checksum = compute_checksum(files.read_if_exists(output.get_path(naming.REJECTIONS_FILE)) or b"")
    has_valid_rejections = rejections_checksum == manifest.files.get(naming.REJECTIONS_FILE)
    return _CommittedShards(
        {shard.fingerprint: shard for shard in manifest.shards},
        read_rejections(output.directory) if has_valid_rejections else {},
    )
