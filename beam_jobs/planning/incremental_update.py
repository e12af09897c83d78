"""Matches the scanned samples to the previous dataset's records, so that an update keeps their splits and folds.

`rows` has one row of hashes for each scanned sample. `matches` has, for each row, the index of its entry in the
previous dataset's ledgers, or `NO_MATCH`. An `image_hash` of 0 marks an image that was rejected.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from beam_jobs.output.previous_dataset import NO_MATCH, PreviousDataset
from beam_jobs.planning.splitter import get_pooled_splits
from beam_jobs.sample_table import TRAIN, combine_hashes
from beam_jobs.settings import Settings
from schemas import naming
from schemas.images import thumbnail
from schemas.ledger import Ledger

# The join keys, from the most to the least specific. Equal content outranks an equal id, because files get renamed.
_MATCH_KEYS = (
    ("id_hash", "source_hash"),
    ("id_hash", "image_hash"),
    ("source_hash",),
    ("image_hash",),
    ("id_hash",),
)


def match_records(previous_entries: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Returns the index in `previous_entries` of each row's record, or `NO_MATCH`.

    The matching is one-to-one: each key of `_MATCH_KEYS` joins the rows and entries that are still unmatched. The
    entry of a rejected image takes part only in the first join, so it pins the split of the very same file alone.
    """
    matches = np.full(len(rows), NO_MATCH)
    is_available = np.ones(len(previous_entries), bool)
    for columns in _MATCH_KEYS:
        row_indices = np.flatnonzero(matches == NO_MATCH)
        entry_indices = np.flatnonzero(is_available)
        row_positions, entry_positions = _join_equal_keys(
            _compute_join_keys(rows, row_indices, columns),
            _compute_join_keys(previous_entries, entry_indices, columns),
        )
        matched_entries = entry_indices[entry_positions]
        matches[row_indices[row_positions]] = matched_entries
        is_available[matched_entries] = False
        is_available &= previous_entries["image_hash"] != 0
    return matches


def _compute_join_keys(table: np.ndarray, indices: np.ndarray, columns: Sequence[str]) -> np.ndarray:
    """Returns one hash of one or two `columns` for each selected row. It is 0 if the last column is unknown."""
    first_hashes = table[columns[0]][indices]
    if len(columns) == 1:
        return first_hashes
    second_hashes = table[columns[1]][indices]
    return np.where(second_hashes, combine_hashes(first_hashes, second_hashes), 0).astype(np.uint64)


def _join_equal_keys(left_keys: np.ndarray, right_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A one-to-one sort-merge join. Returns the left and the right indices of the pairs with equal non-zero keys.

    The nth occurrence of a key on the left is paired with its nth occurrence on the right.
    """
    left_order = np.argsort(left_keys, kind="stable")
    right_order = np.argsort(right_keys, kind="stable")
    left_keys = left_keys[left_order]
    right_keys = right_keys[right_order]
    occurrence_indices = np.arange(len(left_keys)) - np.searchsorted(left_keys, left_keys)
    right_positions = np.searchsorted(right_keys, left_keys) + occurrence_indices
    is_paired = (left_keys != 0) & (right_positions < np.searchsorted(right_keys, left_keys, side="right"))
    return left_order[is_paired], right_order[right_positions[is_paired]]


@dataclass(frozen=True, eq=False)
class UpdateSummary:
    """What an update changes."""

    changes: dict[str, int]  # the number of records added, replaced, relabelled, renamed and removed
    previous_id_hashes: np.ndarray  # the current `id_hash` of each sample that was a record of the previous dataset

    @classmethod
    def from_matches(cls, rows: np.ndarray, matches: np.ndarray, previous: PreviousDataset) -> UpdateSummary:
        entries = previous.entries
        is_stored = rows["image_hash"] != 0
        # NO_MATCH selects the appended element.
        was_stored = np.append(entries["image_hash"] != 0, False)[matches]
        previous_target_hashes = np.append(entries["target_hash"], np.uint64(0))[matches]
        is_retained = was_stored & is_stored
        # An image that was rejected for its target decodes well, so it has an `image_hash` here. It will be rejected
        # again while the target is the same, so it is not an addition.
        has_same_target = (matches != NO_MATCH) & (previous_target_hashes == rows["target_hash"])

        def find_changes(column: str) -> np.ndarray:
            """Returns, for each retained record, whether `column` was known and now differs."""
            previous_hashes = entries[column][matches[is_retained]]
            return (rows[column][is_retained] != previous_hashes) & (previous_hashes != 0)

        counts = {
            "added": np.count_nonzero(is_stored & ~was_stored & ~has_same_target) - previous.lost_counts.total(),
            "replaced": np.count_nonzero(find_changes("image_hash")),
            "relabelled": np.count_nonzero(find_changes("target_hash")),
            "renamed": np.count_nonzero(find_changes("id_hash") & ~find_changes("target_hash")),
            "removed": np.count_nonzero(entries["image_hash"]) - np.count_nonzero(is_retained),
        }
        return cls({change: max(0, int(count)) for change, count in counts.items()}, rows["id_hash"][was_stored])


def restore_splits(rows: np.ndarray, matches: np.ndarray, previous: PreviousDataset, settings: Settings) -> np.ndarray:
    """Copies the split and fold of each matched record into `rows`, and returns which rows are thereby pinned."""
    is_pinned = matches != NO_MATCH
    for column in ("split", "fold"):
        rows[column][is_pinned] = previous.entries[column][matches[is_pinned]]

    # If records of one split are lost, the overwrite policy has checked that the source has the same ids as before.
    # So the unmatched samples are exactly the lost records.
    if len(previous.lost_counts) == 1 and not settings.folds:
        (lost_split_name,) = previous.lost_counts
        lost_split = naming.SPLITS.index(lost_split_name)
        if lost_split in get_pooled_splits(settings):
            was_lost = ~is_pinned & (rows["split"] == TRAIN)
            rows["split"][was_lost] = lost_split
            is_pinned |= was_lost
    return is_pinned


def collect_tombstones(rows: np.ndarray, previous: PreviousDataset, settings: Settings) -> Ledger | None:
    """Returns a ledger of the images that this or an earlier update removed or replaced, or None without any.

    An image that returns gets the split and fold of its tombstone. Only the pooled splits need tombstones.
    """

    def find_removed_entries(entries: np.ndarray) -> np.ndarray:
        was_pooled = np.isin(entries["split"], get_pooled_splits(settings)) & (entries["image_hash"] != 0)
        return np.flatnonzero(was_pooled & ~np.isin(entries["image_hash"], rows["image_hash"]))

    selections = list(previous.read_ledgers(find_removed_entries(previous.entries)))
    if previous.tombstones:
        selections.insert(0, (previous.tombstones, find_removed_entries(previous.tombstones.entries)))

    entries = []
    thumbnails = []
    ids: list[str] = []
    for ledger, indices in selections:
        entries.append(ledger.entries[indices])
        thumbnails.append(ledger.thumbnails[indices].tobytes() or thumbnail.BLANK * len(indices))
        ids += [ledger.ids[index] for index in indices.tolist()]
    if not ids:
        return None
    return Ledger.from_entries("", np.concatenate(entries), b"".join(thumbnails), ids)
