"""Locates a dataset by name or path, and opens its manifest."""

import difflib
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from schemas import naming
from schemas.errors import DatasetError, UsageError, format_list
from schemas.manifest import Manifest, Shard
from schemas.shard_io import REPAIR_ADVICE
from schemas.storage import files

type DatasetLocation = str | os.PathLike[str]  # "NAME", "NAME:VERSION", a path or a URL

_BARE_NAME = re.compile(r"[^/\\~.][^/\\]*")  # has no separator, and starts with neither `~` nor `.`


class DatasetNotFoundError(DatasetError):
    """No manifest exists at the location."""


@dataclass(frozen=True)
class Info:
    """A summary of a dataset, from its manifest."""

    name: str
    path: str
    classes: list[str]  # by class index
    coarse_classes: list[str]
    splits: dict[str, int]  # the record count of each split
    class_counts: dict[str, list[int]]  # for each split, by class index
    class_weights: dict[int, float]  # inverse class frequencies in `train`, for `fit(class_weight=...)`
    shape: tuple[int | None, ...]  # height, width, channels; None where it varies between records
    largest_shape: tuple[int, ...]
    dtype: str
    value_range: tuple[float, ...]
    settings: dict[str, Any]


@dataclass(frozen=True)
class Dataset:
    """An opened dataset. `manifest_bytes` are the file's content at that time, which reveals a later replacement."""

    directory: str
    manifest: Manifest
    manifest_bytes: bytes = field(repr=False)

    @classmethod
    def open(cls, location: DatasetLocation) -> Dataset:
        directory, manifest_bytes = _find_manifest(location)
        manifest = Manifest.from_bytes(manifest_bytes, files.join_path(directory, naming.MANIFEST_FILE))
        return cls(directory, manifest, manifest_bytes)

    @property
    def manifest_path(self) -> str:
        return files.join_path(self.directory, naming.MANIFEST_FILE)

    @property
    def replaced_message(self) -> str:
        return f"{self.directory} was replaced or removed after it was opened. Open it again."

    def list_shards(self, split: str) -> list[Shard]:
        """Returns the non-empty shards of `split` in stored order.

        Raises `DatasetError` if the file of one of its shards is missing or has the wrong size.
        """
        splits = self.manifest.splits
        if split not in splits:
            message = f"{self.manifest.name} has no split {split!r}. Its splits are {format_list(splits)}."
            if split in naming.SPLITS and split != "train":
                message += f" To sample it, convert again with --{split} 0.2 --overwrite."
            raise UsageError(message, "unknown_split")

        shards = [shard for shard in self.manifest.shards if shard.split == split]
        file_sizes = {entry.name: entry.size for entry in files.scan_directory(self.directory) if entry.kind == "file"}
        for shard in shards:
            self._check_shard_size(shard, file_sizes.get(shard.name))
        return [shard for shard in shards if shard.count]

    def check_unchanged(self) -> None:
        """Raises `DatasetError` if the dataset was replaced or removed after it was opened."""
        if files.read_if_exists(self.manifest_path) != self.manifest_bytes:
            raise DatasetError(self.replaced_message, "dataset_replaced")

    def _check_shard_size(self, shard: Shard, file_size: int | None) -> None:
        if file_size == shard.size:
            return
        self.check_unchanged()  # gives the more precise error if a replacement is the cause
        path = files.join_path(self.directory, shard.name)
        if file_size is None:
            raise DatasetError(f"{path} is missing. {REPAIR_ADVICE}", "missing_shard")
        raise DatasetError(f"{path} has {file_size} bytes, not {shard.size}. {REPAIR_ADVICE}", "wrong_shard_size")


def info(dataset: DatasetLocation) -> Info:
    """Returns the classes, splits, image shape and settings of a dataset. Reads only its manifest."""
    opened_dataset = Dataset.open(dataset)
    manifest = opened_dataset.manifest
    target = manifest.schema.target
    class_counts = target.get_class_counts()
    return Info(
        name=manifest.name,
        path=opened_dataset.directory,
        classes=list(target.classes),
        coarse_classes=manifest.coarse_classes,
        splits=manifest.splits,
        class_counts=class_counts,
        class_weights=_compute_class_weights(class_counts.get("train", [])),
        shape=tuple(manifest.shape),
        largest_shape=tuple(manifest.largest_shape),
        dtype=manifest.dtype,
        value_range=tuple(manifest.value_range),
        settings=manifest.settings,
    )


def _compute_class_weights(counts: Sequence[int]) -> dict[int, float]:
    """Returns weights that balance the classes and average 1 over the records. An empty class has weight 1."""
    total_count = sum(counts)
    nonempty_class_count = sum(count > 0 for count in counts)
    return {label: total_count / (nonempty_class_count * count) if count else 1.0 for label, count in enumerate(counts)}


def list_dataset_directories() -> list[str]:
    """Returns the sorted directories of the finished datasets in the data root."""
    data_root = naming.get_data_root()
    candidates = []
    for name in _list_subdirectories(data_root):
        parent = files.join_path(data_root, name)
        candidates += [files.join_path(parent, version) for version in ["", *_list_versions(parent)]]
    return [directory for directory in candidates if files.stat_path(files.join_path(directory, naming.MANIFEST_FILE))]


class _VersionedName(NamedTuple):
    name: str
    version: str  # empty if none was given

    @property
    def directory(self) -> str:
        """The directory in the data root that the name refers to."""
        return files.join_path(naming.get_data_root(), naming.normalize_dataset_name(self.name), self.version)


def _parse_name(location: DatasetLocation) -> _VersionedName | None:
    """Parses `NAME` or `NAME:VERSION`. Returns None if `location` can only be a path."""
    if not isinstance(location, str) or not _BARE_NAME.fullmatch(location):
        return None
    name, _, version = location.rpartition(":")
    if name and naming.is_version(version):
        return _VersionedName(name, version)
    return _VersionedName(location, "")


def _find_manifest(location: DatasetLocation) -> tuple[str, bytes]:
    """Returns the dataset's directory and the content of its manifest.

    A bare name is looked up in the data root first, so that it means the same in every working directory.
    """
    versioned_name = _parse_name(location)
    candidates = [versioned_name.directory] if versioned_name else []
    candidates.append(files.get_absolute_path(location))
    for candidate in candidates:
        for directory in filter(None, [candidate, _find_version_directory(candidate)]):
            manifest_bytes = files.read_if_exists(files.join_path(directory, naming.MANIFEST_FILE))
            if manifest_bytes is not None:
                return directory, manifest_bytes
            if files.stat_path(files.join_path(directory, naming.STAGING_DIRECTORY)):
                message = f"{directory} is not finished. Wait for `tfshard convert`, or run it again."
                raise DatasetError(message, "unfinished_dataset")

    if versioned_name:
        remedy = _format_remedy(versioned_name)
    else:
        remedy = f"Create it with: tfshard convert SOURCE --output {shlex.quote(candidates[0])}"
    raise DatasetNotFoundError(f"There is no dataset at {candidates[0]}. {remedy}", "dataset_not_found")


def _format_remedy(versioned_name: _VersionedName) -> str:
    """Returns advice for a name that matches no dataset."""
    name, version = versioned_name
    if version:
        if existing_versions := _list_versions(versioned_name.directory.removesuffix(version)):
            return f"The versions of {name} are {format_list(existing_versions)}."
    if name in naming.CATALOG:
        return f"Create it with: make convert DATASET={name}   (or: tfshard convert {name})"

    quoted_name = shlex.quote(name)
    remedy = (
        f"Create it with: make convert DATASET={quoted_name} SOURCE=PATH   "
        f"(or: tfshard convert PATH --name {quoted_name})"
    )
    if similar_name := _find_similar_name(name):
        return f"Did you mean {similar_name!r}? {remedy}"
    return remedy


def _find_similar_name(name: str) -> str | None:
    """Returns the name of an existing or catalog dataset of which `name` may be a misspelling."""
    data_root = naming.get_data_root()
    known_names = set(naming.CATALOG)
    for directory in list_dataset_directories():
        known_names.add(directory.removeprefix(data_root).lstrip("/").partition("/")[0])
    matches = difflib.get_close_matches(naming.normalize_dataset_name(name), known_names, n=1, cutoff=0.7)
    return matches[0] if matches else None


def _find_version_directory(parent: str) -> str | None:
    """Returns the version subdirectory of `parent`, if any. Raises `DatasetError` if there are several."""
    versions = _list_versions(parent)
    if len(versions) > 1:
        raise DatasetError(
            f"{parent} has the versions {format_list(versions)}. "
            f"Specify one of them, as in NAME:{versions[-1]} or {parent}/{versions[-1]}",
            "ambiguous_version",
        )
    return files.join_path(parent, versions[0]) if versions else None


def _list_versions(parent: str) -> list[str]:
    return [name for name in _list_subdirectories(parent) if naming.is_version(name)]


def _list_subdirectories(directory: str) -> list[str]:
    try:
        return sorted(
            entry.name for entry in files.scan_directory(directory, with_sizes=False) if entry.kind == "directory"
        )
    except FileNotFoundError, NotADirectoryError:
        return []
