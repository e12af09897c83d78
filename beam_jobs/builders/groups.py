"""Groups of samples that must share a split and a fold, such as the photos of one patient, and the fold column."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from beam_jobs.diagnostics import Diagnostics
from beam_jobs.raw_column import ColumnKind, LabelSpec, RawColumn
from beam_jobs.sample_table import TRAIN, hash_strings
from beam_jobs.settings import NO_GROUPS, Settings
from beam_jobs.source_scan import SourceScan
from schemas import naming
from schemas.errors import AmbiguousInputError, Interpretation, TfshardError, UsageError, format_list
from schemas.ledger import NO_FOLD

_SUBJECT = "patient|lesion|subject|video|participant|person|study|case"
# Matches the lowercase words of a column's header or a record's key that probably identifies a group.
GROUP_HEADER_PATTERN = re.compile(rf"(.+ )?({_SUBJECT}) ?(id|uid|no|nr|num|number)|({_SUBJECT})( ?name)?|pid")
_ROBOFLOW_VARIANT = re.compile(r"([^/]+)\.rf\.[0-9A-Za-z]{8,}\.\w+$")  # augmented copies share the part before `.rf.`


def with_groups(scan: SourceScan, group_names: Iterable[str | None], origin: str) -> SourceScan:
    """Puts each sample into the group of that name, or into none for None. `origin` is the option that gave them."""
    names = [naming.escape_non_utf8(name or "") for name in group_names]
    if names and not any(names):
        example_ids = format_list(scan.samples.get_stored_ids(), 3)
        raise TfshardError(f"{origin} gives no image a group. Their ids are like {example_ids}.", "no_groups")
    scan = _set_missing_groups(scan, names)
    # Only train is divided, and a competition's test images often come without groups.
    is_ungrouped = (np.array(names, object) == "") & (scan.samples.rows["split"] == TRAIN)
    if ids := scan.samples[is_ungrouped].get_stored_ids():
        note = f"{origin} gives {len(ids):,} images no group, so each is a group of its own: {format_list(ids, 3)}"
        return scan.with_diagnostics(Diagnostics(notes=(note,)))
    return scan


def _set_missing_groups(scan: SourceScan, group_names: Sequence[str]) -> SourceScan:
    """Sets the group of each sample that has none yet. An empty name is no group, and has the hash 0."""
    has_name = np.array([bool(name) for name in group_names], bool)
    new_hashes = np.where(has_name, hash_strings(group_names), 0)
    old_hashes = scan.samples.rows["group_hash"]
    return replace(scan, samples=scan.samples.with_columns(group_hash=np.where(old_hashes, old_hashes, new_hashes)))


def check_no_group_leakage(scan: SourceScan, candidates: Mapping[str, Mapping[str, str]], origin: str) -> None:
    """Raises `AmbiguousInputError` if sampling splits could divide a group that no option declares.

    `candidates` has the values, by sample id, of each column in `origin` that matches `GROUP_HEADER_PATTERN`.
    """
    if not candidates:
        return
    train_ids = scan.samples.ids[scan.samples.rows["split"] == TRAIN].tolist()
    shared_counts = {}
    for column_name, values in candidates.items():
        group_sizes = Counter(values[id] for id in train_ids if id in values)
        if 1 < len(group_sizes) < group_sizes.total():
            shared_counts[column_name] = sum(size for size in group_sizes.values() if size > 1)
    if not shared_counts:
        return
    findings = " and ".join(
        f"{count:,} images share their {name} with another" for name, count in shared_counts.items()
    )
    raise AmbiguousInputError(
        f"In {origin}, {findings}. A sampled split or fold would separate them, which may cause data leakage.",
        [
            *(Interpretation(f"groups by {name}", ["--group", name]) for name in shared_counts),
            Interpretation("independent images", ["--group", NO_GROUPS]),
        ],
        "possible_group_leakage",
    )


def add_groups_and_folds(scan: SourceScan, settings: Settings) -> SourceScan:
    """Adds the groups that the ids give, by `--group-pattern` or by Roboflow's names, and the column of `--folds`."""
    if settings.group not in (None, NO_GROUPS) and not scan.samples.rows["group_hash"].any():
        raise UsageError(
            "--group names a table's column. Pass --labels TABLE, or --group-pattern REGEX for groups in the ids.",
            "option_needs_table",
        )
    if settings.group_pattern:
        matches = map(re.compile(settings.group_pattern).search, scan.samples.get_stored_ids())
        scan = with_groups(scan, (match and match[1] for match in matches), "--group-pattern")
    if settings.group != NO_GROUPS and scan.pixel_format.is_encoded:
        ids = scan.samples.get_stored_ids()
        if any(".rf." in id for id in ids):
            scan = _set_missing_groups(
                scan, [match[1] if match else "" for match in map(_ROBOFLOW_VARIANT.search, ids)]
            )
    if settings.folds:
        unassigned_folds = np.full(len(scan.samples), NO_FOLD, np.int8)  # the Plan step assigns them
        return scan.with_column(create_fold_column(unassigned_folds, settings.folds))
    return scan


def create_fold_column(folds: np.ndarray, fold_count: int) -> RawColumn:
    label_spec = LabelSpec(declared_names={fold: str(fold) for fold in range(fold_count)})
    return RawColumn(ColumnKind.FOLD, folds, folds != NO_FOLD, label_spec=label_spec)
