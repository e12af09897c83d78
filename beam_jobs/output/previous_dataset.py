"""Loads the hashes, splits and folds of the dataset that a run updates, even after damage or an interrupted commit.

Each shard's ledger comes from the first source that has it: the backup in staging, the committed ledger file, or the
shard's own records. A record is lost only if both its ledger and its part of the shard are unreadable.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

from beam_jobs.output.directory import LEDGER_BACKUP_DIRECTORY, OutputDirectory
from beam_jobs.sample_table import ValueIndex, hash_strings, hash_values
from schemas import example, naming, tfrecord
from schemas.errors import DatasetError
from schemas.ledger import ENTRY_DTYPE, NO_FOLD, Ledger
from schemas.manifest import Manifest, Shard
from schemas.shard_io import ShardReader, is_intact
from schemas.storage import files

NO_MATCH = -1  # in place of an index into `PreviousDataset.entries`


class CacheFile(NamedTuple):
    """A file from which encoded images can be copied: a shard of the previous dataset, or a cache file in staging."""

    path: str
    ledger_path: str

    def read_ledger(self) -> Ledger | None:
        """Returns None if the ledger is missing or damaged."""
        return Ledger.from_bytes(files.read_if_exists(self.ledger_path))


@dataclass(frozen=True, eq=False)
class _LedgerFile:
    ledger: Ledger
    path: str  # does not exist if the ledger was rebuilt and not saved


@dataclass(frozen=True, eq=False)
class PreviousDataset:
    """The ledger entries of all shards, concatenated. To save memory, ids and thumbnails are read again on demand."""

    manifest: Manifest
    output: OutputDirectory
    entries: np.ndarray
    shard_offsets: np.ndarray  # the index of each shard's first entry, followed by `len(entries)`
    cache_files: list[CacheFile]  # one for each shard
    config_hashes: list[str]  # one for each shard
    lost_counts: Counter[str]  # the number of records without an entry, for each split that has any
    tombstones: Ledger | None  # the images that earlier updates removed

    @classmethod
    def from_manifest(cls, manifest: Manifest, output: OutputDirectory, save_rebuilt_ledgers: bool) -> PreviousDataset:
        """With `save_rebuilt_ledgers`, a ledger that had to be rebuilt from its shard is saved in staging."""
        cache_files = []
        shard_entries = []
        config_hashes = []
        lost_counts = Counter[str]()
        for shard in manifest.shards:
            ledger_file = _load_shard_ledger(shard, manifest, output, save_rebuilt_ledgers)
            ledger = ledger_file.ledger
            cache_files.append(CacheFile(output.get_path(shard.name), ledger_file.path))
            shard_entries.append(ledger.entries)
            config_hashes.append(ledger.config_hash)
            lost_counts[shard.split] += shard.count - int(np.count_nonzero(ledger.entries["image_hash"]))
        tombstone_file = _find_ledger_file(
            naming.TOMBSTONES_FILE, manifest.files.get(naming.TOMBSTONES_FILE, ""), output
        )
        return cls(
            manifest=manifest,
            output=output,
            entries=np.concatenate(shard_entries),
            shard_offsets=np.cumsum([0, *map(len, shard_entries)]),
            cache_files=cache_files,
            config_hashes=config_hashes,
            lost_counts=+lost_counts,  # drops the zeros
            tombstones=tombstone_file.ledger if tombstone_file else None,
        )

    def has_config_hash(self, config_hash: str) -> np.ndarray:
        """Returns whether each entry has a stored image that was encoded with the options of `config_hash`."""
        shard_matches = [shard_hash == config_hash for shard_hash in self.config_hashes]
        return np.repeat(shard_matches, np.diff(self.shard_offsets)) & (self.entries["image_hash"] != 0)

    def find_unchanged_entries(self, rows: np.ndarray, config_hash: str) -> np.ndarray:
        """Returns the index of the entry with each row's id, size and version and with `config_hash`, or `NO_MATCH`."""
        matches = ValueIndex(self.entries["id_hash"]).find_indices(rows["id_hash"])
        if not len(self.entries):
            return matches
        is_unchanged = (matches != NO_MATCH) & self.has_config_hash(config_hash)[matches]
        for column in ("size", "version_hash"):
            is_unchanged &= self.entries[column][matches] == rows[column]
        return np.where(is_unchanged, matches, NO_MATCH)

    def read_ledgers(self, entry_indices: np.ndarray) -> Iterator[tuple[Ledger, np.ndarray]]:
        """Yields each ledger that holds some of `entry_indices`, with their indices within that ledger."""
        shard_indices = np.searchsorted(self.shard_offsets, entry_indices, side="right") - 1
        for shard_index in np.unique(shard_indices).tolist():
            shard = self.manifest.shards[shard_index]
            ledger_file = _load_shard_ledger(shard, self.manifest, self.output, save_if_rebuilt=False)
            yield ledger_file.ledger, entry_indices[shard_indices == shard_index] - self.shard_offsets[shard_index]

    def read_sorted_ids(self, entry_indices: np.ndarray) -> list[str]:
        return sorted(
            ledger.ids[index] for ledger, indices in self.read_ledgers(entry_indices) for index in indices.tolist()
        )


def back_up_ledgers(manifest: Manifest, output: OutputDirectory) -> None:
    """Copies the committed ledgers to staging, named by checksum, where they survive an interrupted commit."""
    checksums = {naming.get_ledger_filename(shard.name): shard.ledger_checksum for shard in manifest.shards}
    checksums[naming.TOMBSTONES_FILE] = manifest.files.get(naming.TOMBSTONES_FILE, "")
    filename_by_path = {output.get_path(filename): filename for filename in checksums}
    backup_directory = output.get_staging_path(LEDGER_BACKUP_DIRECTORY)

    def copy_ledger(committed_path: str) -> None:
        filename = filename_by_path[committed_path]
        ledger_file = _find_ledger_file(filename, checksums[filename], output)
        if ledger_file and ledger_file.path == committed_path:
            files.write_bytes(files.join_path(backup_directory, checksums[filename]), ledger_file.ledger.to_bytes())

    list(files.map_paths(copy_ledger, list(filename_by_path)))
    if files.stat_path(backup_directory):
        files.sync_directory(backup_directory)


def _find_ledger_file(filename: str, checksum: str, output: OutputDirectory) -> _LedgerFile | None:
    """Returns the backup or the committed ledger that has `checksum`, which is empty if none was ever written."""
    if not checksum:
        return None
    for path in (output.get_staging_path(LEDGER_BACKUP_DIRECTORY, checksum), output.get_path(filename)):
        if ledger := Ledger.from_bytes(files.read_if_exists(path), checksum):
            return _LedgerFile(ledger, path)
    return None


def _load_shard_ledger(shard: Shard, manifest: Manifest, output: OutputDirectory, save_if_rebuilt: bool) -> _LedgerFile:
    if ledger_file := _find_ledger_file(naming.get_ledger_filename(shard.name), shard.ledger_checksum, output):
        return ledger_file
    rebuilt_path = output.get_staging_path(LEDGER_BACKUP_DIRECTORY, f"{shard.name}.{shard.checksum}")
    ledger = Ledger.from_bytes(files.read_if_exists(rebuilt_path))
    if not ledger:
        ledger = _rebuild_ledger(shard, manifest, output.directory)
        if save_if_rebuilt and len(ledger.entries) == shard.count:
            files.write_bytes(rebuilt_path, ledger.to_bytes())
    return _LedgerFile(ledger, rebuilt_path)


def _rebuild_ledger(shard: Shard, manifest: Manifest, directory: str) -> Ledger:
    """Builds a ledger from a shard's records. It knows nothing of the source files, so no image is copied by it."""
    seed = manifest.settings["seed"]
    target = manifest.target
    fold_feature = manifest.fold
    # Only a scalar decodes to the very value that the scan hashed. Other targets get the unknown hash, 0.
    has_scalar_target = [spec.shape for spec in target.field_specs] == [()] and not target.depends_on_image

    ids = []
    image_hashes = []
    folds = []
    target_values = []
    for record in map(example.decode_record, _read_intact_payloads(shard, directory)):
        ids.append(record.id)
        image_hashes.append(xxhash.xxh3_64_intdigest(record.image, seed))
        folds.append(fold_feature.decode_value(record) if fold_feature else NO_FOLD)
        if has_scalar_target:
            target_values.append(target.decode_value(record))

    entries = np.zeros(len(ids), ENTRY_DTYPE)
    entries["id_hash"] = hash_strings(ids, seed)
    entries["image_hash"] = np.array(image_hashes, np.uint64)
    entries["split"] = naming.SPLITS.index(shard.split)
    entries["fold"] = folds
    if target_values:
        entries["target_hash"] = hash_values(target, np.array(target_values))
    return Ledger.from_entries("", entries, b"", ids)


def _read_intact_payloads(shard: Shard, directory: str) -> Iterator[bytes]:
    """Yields the serialized records of every block of `shard` that passes its checksum."""
    try:
        reader = ShardReader(directory, shard)
    except DatasetError:  # Without its index, the shard can be verified only as a whole.
        path = files.join_path(directory, shard.name)
        if is_intact(path, shard.checksum):
            with files.open_read(path) as file:
                yield from tfrecord.read_payloads(file.read)
        return
    for block_index in range(len(reader.block_boundaries) - 1):
        with suppress(DatasetError):
            yield from reader.read_block(block_index)
