"""What records keep beside their target: the keys of `--columns`, and a tfshard dataset's columns, folds and groups."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from beam_jobs.builders.groups import create_fold_column
from beam_jobs.class_names import normalize_name
from beam_jobs.diagnostics import Diagnostics
from beam_jobs.raw_column import ColumnKind, LabelPolicy, LabelSpec, RawColumn
from beam_jobs.sample_table import TRAIN
from beam_jobs.source_scan import SourceScan
from beam_jobs.sources.tfrecords.metadata import ExpectedShard
from beam_jobs.sources.tfrecords.record_table import Cell, RecordTable, format_value
from schemas import example, naming
from schemas.errors import DatasetError
from schemas.features.base import FOLD, Dtype, Feature, to_object_array
from schemas.ledger import NO_FOLD, Ledger
from schemas.storage import files

_MAX_EXACT_FLOAT32_INTEGER = 2**24


def add_key_column(scan: SourceScan, table: RecordTable, key: str) -> SourceScan:
    """Keeps the values under `key`, a key of `--columns`."""
    cells = table.columns[key]
    if any(len(cell) > 1 for cell in cells):
        raise table.create_key_error(
            f"--columns: {key} has several values in a record", "A column holds one value.", "invalid_column_key"
        )
    name = normalize_name(key).replace("/", "_")  # TensorFlow Datasets would read a `/` as nesting
    if name in (*example.RESERVED_KEYS, FOLD, *scan.feature_names):
        name = f"source_{name}"
    if name != key:
        scan = scan.with_diagnostics(Diagnostics(notes=(f"The key {key} is kept as the column {name}.",)))
    dtype = _choose_dtype(cells, table.get_value_types(key))
    return scan.with_column(RawColumn.from_scalars(name, _to_array(cells, dtype)))


def _choose_dtype(cells: Sequence[Cell], value_types: set[type]) -> Dtype:
    """Integers with gaps need NaN, so they become float32, or text if float32 would round them."""
    if bytes in value_types:
        return "string"
    if value_types != {int}:
        return "float32"
    if all(cells):
        return "int64"
    return "string" if any(abs(cell[0]) > _MAX_EXACT_FLOAT32_INTEGER for cell in cells if cell) else "float32"


def _to_array(cells: Sequence[Cell], dtype: Dtype) -> np.ndarray:
    if dtype == "string":
        return to_object_array([naming.escape_non_utf8(format_value(cell[0])) if cell else "" for cell in cells])
    return np.array([cell[0] if cell else math.nan for cell in cells], dtype)


def add_tfshard_column(scan: SourceScan, table: RecordTable, feature: Feature) -> SourceScan:
    """Carries over a feature, other than the target, of the tfshard dataset that is the source."""
    values = _to_array(table.columns[feature.name], feature.field_specs[0].dtype)
    if feature.name == FOLD:
        return _add_folds(scan, values, len(feature.classes))
    label_spec = LabelSpec(
        policy=LabelPolicy.CLASS_INDICES, declared_names=dict(enumerate(feature.classes)), is_from_tfshard=True
    )
    if not feature.classes:
        return scan.with_column(replace(RawColumn.from_scalars(feature.name, values), label_spec=label_spec))
    categories = [(str(index),) for index in range(len(feature.classes))]
    return scan.with_column(
        RawColumn.from_categories(ColumnKind.CLASS, categories, values, label_spec, name=feature.name)
    )


def _add_folds(scan: SourceScan, stored_folds: np.ndarray, fold_count: int) -> SourceScan:
    is_train = scan.samples.rows["split"] == TRAIN
    if (stored_folds[is_train] == NO_FOLD).any():
        note = "The folds are not kept, because train has records without one."
        return scan.with_diagnostics(Diagnostics(notes=(note,)))
    folds = np.where(is_train, stored_folds, NO_FOLD).astype(np.int8)
    scan = replace(scan, samples=scan.samples.with_columns(fold=folds))
    return scan.with_column(create_fold_column(folds, fold_count))


def add_tfshard_groups(scan: SourceScan, directory: str, shards: Mapping[str, ExpectedShard]) -> SourceScan:
    """Carries over the groups of the tfshard dataset in `directory`. Only its ledgers have them."""
    group_hashes: dict[str, int] = {}  # by id
    for shard_name, shard in shards.items():
        if shard.ledger_checksum:
            ledger = _read_ledger(files.join_path(directory, naming.get_ledger_filename(shard_name)), shard)
            if ledger.entries["group_hash"].any():
                group_hashes.update(zip(ledger.ids, ledger.entries["group_hash"].tolist(), strict=True))
    sample_groups = np.array([group_hashes.get(id, 0) for id in scan.samples.ids.tolist()], np.uint64)
    return replace(scan, samples=scan.samples.with_columns(group_hash=sample_groups))


def _read_ledger(path: str, shard: ExpectedShard) -> Ledger:
    if ledger := Ledger.from_bytes(files.read_if_exists(path), shard.ledger_checksum):
        return ledger
    raise DatasetError(
        f"{path} is missing or damaged, and it records which images form a group. "
        "Run the command that created that dataset again, or pass --group none.",
        "damaged_ledger",
    )
