"""Gives each record a unique id, from the one that it holds where possible."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from beam_jobs.diagnostics import Diagnostics
from beam_jobs.sources.tfrecords import keys
from beam_jobs.sources.tfrecords.record_table import ByteRange, RecordTable, format_value
from schemas.errors import AmbiguousInputError, Interpretation, format_list

_MIN_RECORDS_IN_COPY = 3  # with fewer records, repeated ids do not show that a file is a copy


class RecordIds(NamedTuple):
    stated_ids: list[str]  # as the records hold them, or `file#row` for a record that holds none
    unique_ids: list[str]  # the same, with `@file#row` appended to repeats
    key: str | None = None
    diagnostics: Diagnostics = Diagnostics()


def assign_record_ids(table: RecordTable, declared_key: str | None) -> RecordIds:
    """Takes the ids from `declared_key`, or else from the first usual key that has useful ones."""
    locations = table.samples.ids.tolist()
    if declared_key == keys.NO_KEY:
        return RecordIds(locations, locations)
    for key in table.find_present_keys([declared_key] if declared_key else keys.ID_KEYS):
        values = [
            format_value(cell[0]) if len(cell) == 1 and type(cell[0]) is not ByteRange else ""
            for cell in table.columns[key]
        ]
        is_constant = len(values) > 1 and len(set(values)) == 1  # some writers put one filler in every record
        if declared_key or (any(values) and not is_constant):
            return _make_ids_unique(key, values, table)
    return RecordIds(locations, locations)


def _make_ids_unique(key: str, values: Sequence[str], table: RecordTable) -> RecordIds:
    locations = table.samples.ids.tolist()
    stated_ids = [value or location for value, location in zip(values, locations, strict=True)]
    notes = []
    if unnamed_ids := [location for value, location in zip(values, locations, strict=True) if not value]:
        notes.append(
            f"{len(unnamed_ids):,} records have no {key}, so their id is their file and row: "
            f"{format_list(unnamed_ids, 3)}"
        )
    unique_ids = list(stated_ids)
    if len(set(stated_ids)) < len(stated_ids):
        _check_no_copied_files(key, stated_ids, table)
        used_ids = set()
        renamed_ids = []
        # Test goes first and keeps its ids, because predictions are submitted under them.
        for index in np.argsort(-table.samples.rows["split"].astype(int), kind="stable").tolist():
            if stated_ids[index] in used_ids:
                unique_ids[index] = f"{stated_ids[index]}@{locations[index]}"
                renamed_ids.append(unique_ids[index])
            used_ids.add(stated_ids[index])
        notes.append(
            f"{len(renamed_ids):,} records repeat the {key} of another, so their file and row are appended to it: "
            f"{format_list(renamed_ids, 3)}"
        )
    return RecordIds(stated_ids, unique_ids, key, Diagnostics(layout=(f"ids from {key}",), notes=tuple(notes)))


def _check_no_copied_files(key: str, stated_ids: Sequence[str], table: RecordTable) -> None:
    """A file whose ids are all in earlier files of its split is a copy, or else each file numbers its own records."""
    ids_by_file: dict[tuple[str, str], set[str]] = defaultdict(set)
    for id, location, split in zip(stated_ids, table.samples.ids.tolist(), table.get_splits(), strict=True):
        ids_by_file[split, location.rpartition("#")[0]].add(id)
    earlier_ids: dict[str, set[str]] = defaultdict(set)  # by split
    copied_files = []
    for (split, filename), file_ids in ids_by_file.items():
        if len(file_ids) >= _MIN_RECORDS_IN_COPY and file_ids <= earlier_ids[split]:
            copied_files.append(filename)
        earlier_ids[split] |= file_ids
    if copied_files:
        raise AmbiguousInputError(
            f"Every {key} in {format_list(copied_files, 3)} is also in another file of that split.",
            [
                Interpretation.from_option("copies of files", "--exclude", [f"./{name}" for name in copied_files]),
                Interpretation("distinct records", ["--keys", f"id={keys.NO_KEY}"]),
            ],
            "repeated_record_ids",
        )
