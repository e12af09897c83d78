"""`verify`: checks every file of a dataset against its manifest, and locates the damaged records."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from readers.dataset import Dataset, DatasetLocation
from readers.inspection.reports import Fault, TFRecordFilesReport, VerifyReport, create_fault
from readers.inspection.tfrecord_files import open_dataset_or_files, summarize_record_files
from schemas import concurrency, example, naming, tfrecord
from schemas.errors import DatasetError
from schemas.features.base import Stats
from schemas.images import limits, preprocess
from schemas.manifest import DamagedManifestError, Manifest, Shard
from schemas.shard_io import ShardReader, is_intact
from schemas.storage import files

_MAX_CORRUPT_RECORDS_PER_SHARD = 100
_PREFETCHED_BLOCKS_PER_CORE = 4


def verify(dataset: DatasetLocation, deep: bool = False) -> dict[str, Any]:
    """Checks a dataset, or other tools' TFRecord files, and returns what `tfshard verify --json` prints.

    `ok` is whether every check passed, and `damage` lists each fault with its file, record and offset. With `deep`,
    every record of a dataset is also decoded, and the class counts are recomputed.
    """
    return dict(build_verify_report(dataset, deep))


def build_verify_report(dataset: DatasetLocation, deep: bool) -> VerifyReport | TFRecordFilesReport:
    """Implements `verify`, with a typed result."""
    try:
        dataset_or_paths = open_dataset_or_files(dataset)
    except DamagedManifestError as error:
        fault = create_fault(naming.MANIFEST_FILE, error.problem)
        return VerifyReport(ok=False, path=os.path.dirname(error.path), deep=deep, damage=[fault])
    if isinstance(dataset_or_paths, Dataset):
        return _verify_dataset(dataset_or_paths, deep)
    return summarize_record_files(dataset_or_paths)


def _verify_dataset(dataset: Dataset, deep: bool) -> VerifyReport:
    manifest = dataset.manifest
    faults: list[Fault] = []
    for filename, checksum in manifest.files.items():
        faults += _check_file(dataset.directory, filename, checksum)
    thread_pool = concurrency.get_thread_pool(purpose="shards")
    check_shard = functools.partial(_check_shard, dataset.directory)
    for shard_faults in concurrency.map_ordered(thread_pool, check_shard, manifest.shards):
        faults += shard_faults
    if deep and not faults:
        faults += _decode_dataset(dataset.directory, manifest)
    if faults:
        dataset.check_unchanged()  # a conversion that replaced the dataset during the checks is not damage
    return VerifyReport(
        ok=not faults,
        path=dataset.directory,
        deep=deep,
        records=sum(manifest.splits.values()),
        shards=len(manifest.shards),
        splits=manifest.splits,
        damage=faults,
    )


def _check_file(directory: str, filename: str, expected_checksum: str) -> list[Fault]:
    path = files.join_path(directory, filename)
    if is_intact(path, expected_checksum):
        return []
    return [create_fault(filename, "was changed" if files.stat_path(path) else "is missing")]


def _check_index(directory: str, shard: Shard) -> list[Fault]:
    filename = naming.get_index_filename(shard.name)
    if faults := _check_file(directory, filename, shard.index_checksum):
        return faults
    entry_count = files.read_bytes(files.join_path(directory, filename)).count(b"\n")
    if entry_count != shard.count:
        return [create_fault(filename, f"lists {entry_count} records, but the manifest gives {shard.count}")]
    return []


def _check_shard(directory: str, shard: Shard) -> list[Fault]:
    """Checks a shard with its index and its ledger. Records are parsed only if the whole file fails its checksum."""
    index_faults = _check_index(directory, shard)
    faults = list(index_faults)
    if shard.ledger_checksum:
        faults += _check_file(directory, naming.get_ledger_filename(shard.name), shard.ledger_checksum)
    path = files.join_path(directory, shard.name)
    file_info = files.stat_path(path)
    if not file_info:
        faults.append(create_fault(shard.name, "is missing"))
    elif file_info.size != shard.size or not is_intact(path, shard.checksum):
        reader = None if index_faults else ShardReader(directory, shard)
        faults += _locate_faults(path, shard, reader)
    return faults


def _locate_faults(path: str, shard: Shard, reader: ShardReader | None) -> Iterator[Fault]:
    """Yields at least one fault for a shard that fails its checksum.

    `reader` is None if the index is damaged. Otherwise its offsets let the scan resume after a corrupt record.
    """
    record_index = 0
    offset = 0
    corrupt_count = 0
    with files.open_read(path) as file:
        while True:
            file.seek(offset)
            try:
                for payload in tfrecord.read_payloads(file.read, record_index, offset):
                    record_index += 1
                    offset += tfrecord.HEADER_BYTES + len(payload) + tfrecord.FOOTER_BYTES
                break
            except tfrecord.CorruptRecordError as error:
                yield create_fault(shard.name, error.problem, record_index, offset)
                corrupt_count += 1
                record_index += 1
                is_at_end = error.code == "truncated" or record_index >= shard.count
                if reader is None or is_at_end or corrupt_count == _MAX_CORRUPT_RECORDS_PER_SHARD:
                    return
                offset = int(reader.offsets[record_index])

    if record_index < shard.count:
        yield create_fault(shard.name, "is missing: the file ends there", record_index, min(offset, shard.size))
    elif record_index > shard.count:
        yield create_fault(shard.name, "exceeds the manifest's record count", shard.count, min(offset, shard.size))
    elif not corrupt_count:
        yield _find_replaced_block(shard, reader)


def _find_replaced_block(shard: Shard, reader: ShardReader | None) -> Fault:
    """Returns the fault of a shard that has the expected number of valid records, but not the published ones."""
    if reader is not None:
        for block_index, record_index in enumerate(reader.block_boundaries[:-1]):
            try:
                reader.read_block(block_index)
            except DatasetError:
                offset = int(reader.offsets[record_index])
                return create_fault(shard.name, "starts a block that was replaced", record_index, offset)
    return create_fault(shard.name, "does not have the checksum in the manifest")


class _DecodedBlock(NamedTuple):
    split: str
    target_stats: Stats
    faults: list[Fault]


def _decode_dataset(directory: str, manifest: Manifest) -> Iterator[Fault]:
    """Yields a fault for each record that does not decode, and each split whose target statistics are wrong."""
    readers = (ShardReader(directory, shard) for shard in manifest.shards)
    blocks = ((reader, block_index) for reader in readers for block_index in range(len(reader.block_boundaries) - 1))
    decoded_blocks = concurrency.map_ordered(
        concurrency.get_thread_pool(),
        lambda block: _decode_block(*block, manifest),
        blocks,
        _PREFETCHED_BLOCKS_PER_CORE * concurrency.count_usable_cores(),
    )
    actual_stats: dict[str, Stats] = defaultdict(Stats)
    for block in decoded_blocks:
        actual_stats[block.split] = actual_stats[block.split].merge(block.target_stats)
        yield from block.faults
    for split, expected_stats in manifest.target.stats.items():
        if actual_stats[split] != expected_stats:
            yield create_fault(naming.MANIFEST_FILE, f"has target statistics for {split} that differ from its records")


def _decode_block(reader: ShardReader, block_index: int, manifest: Manifest) -> _DecodedBlock:
    schema = manifest.schema
    target_values = []
    faults = []
    for record_index, payload in enumerate(reader.read_block(block_index), reader.block_boundaries[block_index]):
        try:
            record = example.decode_record(payload)
            values = {feature.name: feature.decode_value(record) for feature in manifest.features}
            target_values.append(values[schema.target.name])
            pixels = preprocess.decode_stored_image(record.image, record.shape, manifest.raw_dtype)
            if pixels.shape != record.shape or pixels.dtype != manifest.dtype:
                raise ValueError(f"expected {manifest.dtype} {record.shape}, got {pixels.dtype} {pixels.shape}")
        except MemoryError:
            raise
        except Exception as error:  # each decoder has its own exception types
            # A decoder may report a lack of memory as a corrupt image. This raises `MemoryError` in that case.
            max_height, max_width, _ = manifest.largest_shape
            limits.check_memory_to_decode(max_height * max_width)
            offset = int(reader.offsets[record_index])
            faults.append(create_fault(reader.shard.name, f"does not decode ({error})", record_index, offset))
    return _DecodedBlock(reader.shard.split, schema.target.compute_stats(target_values), faults)
