"""The rules on what a run may replace in its output directory.

Without `--overwrite`, a dataset is replaced only by an update: one from the same source and options, in which every
record keeps its split, its fold and its class index. Removing records also needs `--allow-removals`. An export is
replaced only by an export of the same dataset. Files that tfshard did not write are never replaced.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from beam_jobs.output.directory import (
    DATASET_OUTPUT,
    EXPORT_OUTPUT,
    OutputDirectory,
    create_run_id,
    list_replaceable_files,
    read_previous_export,
)
from beam_jobs.output.previous_dataset import NO_MATCH, PreviousDataset
from beam_jobs.sample_table import TRAIN, hash_strings
from beam_jobs.settings import Settings, get_default_manifest_settings
from schemas import naming
from schemas.errors import TfshardError, UsageError, format_list
from schemas.features.base import Feature
from schemas.hashing import compute_checksum
from schemas.manifest import Manifest, SourceIdentity
from schemas.storage import files

_ALLOW_REMOVALS_REMEDY = "Pass --allow-removals to drop those and keep the split and fold of every other record. "


@dataclass(frozen=True)
class OverwritePolicy:
    """The checks of a conversion. Each `check_` method runs as soon as its arguments are known."""

    output: OutputDirectory
    settings: Settings
    source_identity: SourceIdentity

    @classmethod
    def from_settings(cls, settings: Settings) -> OverwritePolicy:
        """Creates the policy of a new run. Raises `UsageError` if an input is inside the output directory."""
        for input_path in (settings.source_path, settings.classes, *settings.annotation_paths):
            if input_path:
                _check_input_is_outside(input_path, settings.output, "dataset")
        location = files.get_real_path(settings.source_path) if settings.source_path else settings.source
        name = settings.source if settings.is_catalog_source else location.replace("\\", "/").rpartition("/")[2]
        return cls(OutputDirectory(settings.output, create_run_id()), settings, _identify_source(name, location))

    def check_existing_output(self) -> None:
        """Checks the files in the output, and the source and options of its dataset, before the source is scanned."""
        existing_files = list_replaceable_files(self.output, DATASET_OUTPUT)
        if self.settings.overwrite:
            return
        if manifest := self._read_protected_manifest():
            if self.settings.source_path and not files.stat_path(self.settings.source_path):
                return  # The scan reports the missing source, which is the more useful error.
            if differences := self._describe_option_changes(manifest):
                code = "options_changed" if manifest.source == self.source_identity else "source_changed"
                self._raise_conflict(differences, code)
        elif existing_files and not self.output.has_interrupted_commit():
            raise TfshardError(
                f"{self.output.directory} holds a dataset whose manifest is missing. Pass --overwrite to replace it.",
                "missing_manifest",
            )

    def get_previous_manifest(self) -> Manifest | None:
        """Returns the manifest of the dataset that this run updates, or None if it starts from nothing.

        A preview treats a dataset that is damaged, or has another source or other options, as absent.
        """
        if self.settings.overwrite:
            return None
        manifest = self.output.read_previous_manifest(ignore_damaged=self.settings.preview)
        if manifest and self.settings.preview and self._describe_option_changes(manifest):
            return None
        return manifest

    def load_previous_dataset(self) -> PreviousDataset | None:
        manifest = self.get_previous_manifest()
        if not manifest:
            return None
        return PreviousDataset.from_manifest(manifest, self.output, save_rebuilt_ledgers=not self.settings.preview)

    def check_schema(self, features: Sequence[Feature], dtype: str) -> None:
        """Checks that an update keeps every feature, every class index and the pixels' `dtype`."""
        manifest = self._read_protected_manifest()
        if not manifest:
            return
        differences = list(_describe_feature_changes(manifest.features, features))
        if manifest.dtype != dtype:
            differences.append(_describe_dtype_change(manifest.dtype, dtype))
        if differences:
            self._raise_conflict(differences, "schema_changed")

    def check_update(
        self, previous: PreviousDataset, rows: np.ndarray, matches: np.ndarray, sampled_splits: Collection[int]
    ) -> None:
        """Checks that an update loses no split, and neither moves nor removes a record.

        Args:
            previous: The dataset in the output.
            rows: The `id_hash` of each scanned sample, and its `split` in the source.
            matches: The index in `previous.entries` of each sample's record, or `NO_MATCH`.
            sampled_splits: The indices of the splits that are sampled from train.
        """
        if not self._read_protected_manifest():
            return
        new_splits = {naming.SPLITS[split] for split in [*np.unique(rows["split"]), *sampled_splits]}
        if removed_splits := previous.manifest.splits.keys() - new_splits:
            self._raise_conflict([f"it would lose the split {format_list(sorted(removed_splits))}"], "split_removed")

        is_matched = matches != NO_MATCH
        matched_entries = matches[is_matched]
        self._check_no_record_moves(previous, matched_entries, rows["split"][is_matched], sampled_splits)
        if previous.lost_counts and self.settings.has_sampled_splits:
            self._check_lost_splits_are_recoverable(previous, rows)
        if not self.settings.allow_removals:
            self._check_no_record_is_removed(previous, matched_entries, len(rows))

    def check_rejected(self, rejected_ids: Sequence[str], previous_id_hashes: np.ndarray) -> None:
        """Checks that no previous record has become unreadable, which is known only once the shards are written."""
        if not rejected_ids or self.settings.allow_removals:
            return
        was_stored = np.isin(hash_strings(rejected_ids, self.settings.seed), previous_id_hashes)
        if lost_ids := sorted(rejected_ids[index] for index in np.flatnonzero(was_stored).tolist()):
            difference = f"it would lose {len(lost_ids):,} records as unreadable: {format_list(lost_ids)}"
            self._raise_conflict([difference], "records_unreadable", _ALLOW_REMOVALS_REMEDY)

    def _check_no_record_moves(
        self,
        previous: PreviousDataset,
        matched_entries: np.ndarray,
        source_splits: np.ndarray,
        sampled_splits: Collection[int],
    ) -> None:
        stored_splits = previous.entries["split"][matched_entries]
        previous_source_splits = np.where(np.isin(stored_splits, list(sampled_splits)), TRAIN, stored_splits)
        was_stored = previous.entries["image_hash"][matched_entries] != 0
        moved_entries = matched_entries[was_stored & (source_splits != previous_source_splits)]
        if len(moved_entries):
            moved_ids = previous.read_sorted_ids(moved_entries)
            difference = f"it would move {len(moved_ids):,} records to another split: {format_list(moved_ids)}"
            self._raise_conflict([difference], "records_moved")

    def _check_lost_splits_are_recoverable(self, previous: PreviousDataset, rows: np.ndarray) -> None:
        """Lost records can be identified by elimination only if the ids are unchanged and one partition lost them."""
        has_same_ids = previous.manifest.listing == hash_sample_ids(rows["id_hash"])
        if not has_same_ids or len(previous.lost_counts) > 1 or self.settings.folds:
            difference = (
                f"the {previous.lost_counts.total():,} records of its damaged shards can no longer be identified, "
                "so their splits or folds may change"
            )
            self._raise_conflict([difference], "splits_unrecoverable")

    def _check_no_record_is_removed(
        self, previous: PreviousDataset, matched_entries: np.ndarray, sample_count: int
    ) -> None:
        is_removed = previous.entries["image_hash"] != 0
        is_removed[matched_entries] = False
        removed_ids = previous.read_sorted_ids(np.flatnonzero(is_removed))
        # Lost records have no entry, so only the total count shows that they were removed.
        removed_count = max(len(removed_ids), sum(previous.manifest.splits.values()) - sample_count)
        if removed_count:
            difference = f"it would lose {removed_count:,} records"
            if removed_ids:
                difference += f": {format_list(removed_ids)}"
            self._raise_conflict([difference], "records_removed", _ALLOW_REMOVALS_REMEDY)

    def _read_protected_manifest(self) -> Manifest | None:
        """Returns the manifest that the checks compare with, or None if there is none or the checks do not apply."""
        if self.settings.overwrite or self.settings.preview:
            return None
        return self.output.read_previous_manifest()

    def _describe_option_changes(self, manifest: Manifest) -> list[str]:
        """Returns one line for the source and for each recorded option that differs from `manifest`."""
        settings = self.settings
        differences = []
        if manifest.source != self.source_identity:
            new_source = settings.source_path or settings.source
            differences.append(f"source: was another path, named {manifest.source.name}; now {new_source}")
        old_values = {"name": manifest.name, **get_default_manifest_settings(), **manifest.settings}
        new_values = {"name": settings.name, **settings.to_manifest_settings()}
        differences += [
            f"{key.replace('_', '-')}: was {_format_option_value(old_values[key])}, now {_format_option_value(value)}"
            for key, value in new_values.items()
            if old_values[key] != value
        ]
        return differences

    def _raise_conflict(self, differences: Sequence[str], code: str, specific_remedy: str = "") -> NoReturn:
        lines = "".join(f"\n  {difference}" for difference in differences)
        raise TfshardError(
            f"{self.output.directory} already holds a dataset, and this one differs:{lines}\n{specific_remedy}"
            "Pass --overwrite (with make, OVERWRITE=1) to replace it, or another --name or --output to keep both.",
            code,
        )


@dataclass(frozen=True)
class ExportOverwritePolicy:
    """The checks of an export. It follows every change of its dataset; another dataset needs `overwrite`."""

    output: OutputDirectory
    source_identity: SourceIdentity  # of the dataset
    overwrite: bool

    @classmethod
    def from_directories(
        cls, dataset_name: str, dataset_directory: str, output_directory: str, overwrite: bool
    ) -> ExportOverwritePolicy:
        """Creates the policy of a new run. Raises `UsageError` if either directory contains the other."""
        real_dataset_directory = files.get_real_path(dataset_directory)
        if files.is_within(files.get_real_path(output_directory), real_dataset_directory):
            raise UsageError(
                f"The directory {dataset_directory} is reserved for the dataset. Pass an --output outside it.",
                "output_inside_dataset",
            )
        _check_input_is_outside(dataset_directory, output_directory, "export")
        output = OutputDirectory(output_directory, create_run_id())
        return cls(output, _identify_source(dataset_name, real_dataset_directory), overwrite)

    def check_existing_output(self) -> None:
        """Checks that the output is empty or holds an export that this run may replace."""
        list_replaceable_files(self.output, EXPORT_OUTPUT)
        manifest = read_previous_export(self.output)
        if manifest and manifest.source.id != self.source_identity.id and not self.overwrite:
            raise TfshardError(
                f"{self.output.directory} already holds an export, of the dataset {manifest.name} in another "
                "directory. Pass --overwrite to replace it, or another --output to keep both.",
                "source_changed",
            )


def hash_sample_ids(id_hashes: np.ndarray) -> str:
    """Returns an order-independent hash of a set of ids. Manifests store it as `listing`."""
    return f"{len(id_hashes)}-{int(id_hashes.sum()):016x}"


def _identify_source(name: str, location: str) -> SourceIdentity:
    """Manifests store the result, so the hashed bytes must not change. `ascii` escapes names that are not UTF-8."""
    return SourceIdentity(ascii(name)[1:-1], compute_checksum(ascii(location).encode()))


def _check_input_is_outside(input_path: str, output_directory: str, output_noun: str) -> None:
    if files.is_within(files.get_real_path(input_path), files.get_real_path(output_directory)):
        raise UsageError(
            f"{input_path} is inside the output directory, which is reserved for the {output_noun}. "
            "Pass another --output.",
            "input_inside_output",
        )


def _format_option_value(value: Any) -> str:
    match value:
        case None | list([]):
            return "not set"
        case list([int(), *_]):  # a size
            return "x".join(map(str, value))
    return str(value)


def _describe_feature_changes(old_features: Sequence[Feature], new_features: Sequence[Feature]) -> Iterator[str]:
    """Yields one line for each feature that is missing or whose class indices differ. Appended classes are allowed."""
    new_features_by_name = {feature.name: feature for feature in new_features}
    for old_feature in old_features:
        new_feature = new_features_by_name.get(old_feature.name)
        if not new_feature:
            yield f"it would have no {old_feature.name}"
            continue
        if not new_feature.classes:
            continue  # It has none, or they are just the values in its records, which are not yet known.
        new_indices = {name: index for index, name in enumerate(new_feature.classes)}
        changes = [
            f"{name} was {old_index}, now {new_indices.get(name, 'removed')}"
            for old_index, name in enumerate(old_feature.classes)
            if new_indices.get(name) != old_index
        ]
        if changes:
            yield f"class indices: {format_list(changes)}"


def _describe_dtype_change(old_dtype: str, new_dtype: str) -> str:
    difference = f"pixels: were {old_dtype}, now {new_dtype}"
    if (old_dtype, new_dtype) == ("uint8", "uint16"):
        difference += "; --depth 8 keeps image files as they were"
    return difference
