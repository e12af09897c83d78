"""Reads and writes `manifest.json`, which holds all that a reader needs, and `rejected.jsonl`.

A dataset exists as soon as its manifest does. The attribute names of the classes here are the keys in those files, so
renaming one changes the format. A manifest of format 1 is upgraded as it is parsed; no other module knows that format.
"""

import copy
import dataclasses
import json
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

import msgspec

from schemas import naming
from schemas.errors import DatasetError, RejectionCode
from schemas.features.base import FOLD, Feature
from schemas.features.classification import COARSE_LABEL
from schemas.features.registry import FEATURE_TYPES
from schemas.features.schema import Schema
from schemas.hashing import compute_checksum
from schemas.images import intensity
from schemas.images.changes import SCALED_TO_8_BITS
from schemas.images.options import ImageOptions
from schemas.storage import files

FORMAT_VERSION = 2
# A name of this form cannot refer to a file outside the dataset's directory.
_VALID_FILENAME = re.compile(rf"(({naming.INDEX_DIRECTORY}|{naming.LEDGER_DIRECTORY})/)?\w[\w.-]*")


class NewerFormatError(DatasetError):
    """A newer release of tfshard wrote the dataset."""


class DamagedManifestError(DatasetError):
    """The manifest differs from the one that was committed. `problem` is the message without the path."""

    def __init__(self, path: str, cause: str) -> None:
        self.path = path
        self.problem = f"is damaged or was changed ({cause}). Convert again, with --overwrite."
        super().__init__(f"{path} {self.problem}", "damaged_manifest")


@dataclass(frozen=True)
class Shard:
    """One TFRecord file of a dataset. Without records, `smallest`, `largest` and `value_range` are empty."""

    name: str  # the file name
    split: str
    count: int  # the number of records
    size: int  # the file size in bytes
    checksum: str  # of the whole file
    index_checksum: str  # of the shard's index file
    block_checksums: str  # a checksum and a sum for each block, in the layout that `schemas.shard_io` describes
    fingerprint: str  # a hash of every input that determines the shard's bytes
    smallest: list[int]  # the minimum height, width and channel count of its images
    largest: list[int]  # the maximum height, width and channel count of its images
    value_range: list[int | float]  # the minimum and maximum pixel value
    encodings: dict[str, int]  # the number of images in each encoding
    changes: dict[str, int]  # the number of images that had each change applied, by the change's description
    ledger_checksum: str = ""  # of the shard's ledger file; empty if it has none

    def get_file_checksums(self) -> dict[str, str]:
        """Returns the checksums of the shard, its index and its ledger, by path relative to the dataset."""
        checksums = {self.name: self.checksum, naming.get_index_filename(self.name): self.index_checksum}
        if self.ledger_checksum:
            checksums[naming.get_ledger_filename(self.name)] = self.ledger_checksum
        return checksums


@dataclass(frozen=True)
class IgnoredFiles:
    """The files of the source that were skipped for one reason."""

    count: int
    examples: list[str]  # the paths of the first few


@dataclass(frozen=True)
class SourceIdentity:
    """Identifies the source of a dataset, so that a later run can tell whether it converts the same one."""

    name: str  # for display
    id: str  # a hash of the source's path, which keeps the path itself private


class Rejection(NamedTuple):
    """An image that was not converted: one line of `rejected.jsonl`."""

    id: str  # the id that its record would have had
    reason: str  # the message for the user
    code: RejectionCode


class IgnoredFilesSummary(TypedDict):
    """`IgnoredFiles` as JSON."""

    count: int
    examples: list[str]


class DatasetSummary(TypedDict):
    """What the commands report about a dataset. Keys without a comment equal the `Manifest` attribute of that name."""

    name: str
    coarse_classes: list[str]
    shape: list[int | None]
    largest_shape: list[int]
    dtype: str
    value_range: list[int | float]
    splits: dict[str, int]
    settings: dict[str, Any]
    rejected: int
    notes: list[str]
    target: str  # a description of the target feature
    columns: dict[str, str]  # a description of each other feature, by name
    layout: str  # how the targets and the splits were derived from the source
    classes: list[str]  # the target's class names, by class index
    class_counts: dict[str, list[int]]  # for each split, the count of each class index
    source: str  # the source's name
    shards: dict[str, int]  # the number of shards in each split
    bytes: int  # the total size of the shards
    encodings: dict[str, int]  # `Shard.encodings` summed over the shards, most frequent first
    changes: dict[str, int]  # `Shard.changes` summed over the shards, most frequent first
    ignored: dict[str, IgnoredFilesSummary]


@dataclass(frozen=True)
class Manifest:
    """The content of `manifest.json`.

    A new field needs a default, which older datasets then get. Unknown keys are skipped when the file is parsed.
    """

    name: str  # the dataset's name
    source: SourceIdentity
    settings: dict[str, Any]  # the options of the conversion that determine the output
    listing: str  # a hash of the sample ids that the scan of the source found
    features: list[Feature]  # the target, then the other columns; `schema` gives access by name
    dtype: str  # of the decoded images
    raw: bool  # whether images are stored as raw pixels instead of encoded files
    value_range: list[int | float]  # the minimum and maximum pixel value
    largest_shape: list[int]  # the maximum height, width and channel count
    shape: list[int | None]  # height, width and channel count; None for a dimension that varies between records
    rejected: int  # the number of rejected images
    ignored: dict[str, IgnoredFiles]  # the skipped files of the source, by reason
    notes: list[str]  # warnings and remarks for the user
    files: dict[str, str]  # the checksum of each file that does not belong to a shard, by relative path
    shards: list[Shard]
    from_files: bool = False  # whether the source has image files, whose bit depth then sets the white level
    reading: list[str] = dataclasses.field(default_factory=list)  # the layout: where targets and splits came from

    @property
    def splits(self) -> dict[str, int]:
        """The record count of each non-empty split, in the order of `naming.SPLITS`."""
        counts = {split: sum(shard.count for shard in self.shards if shard.split == split) for split in naming.SPLITS}
        return {split: count for split, count in counts.items() if count}

    @property
    def schema(self) -> Schema:
        return Schema.from_stored_features(self.features)

    @property
    def target(self) -> Feature:
        return self.schema.target

    @property
    def fold(self) -> Feature | None:
        """The feature that holds each record's fold, if the dataset has a k-fold split."""
        return self.schema.find_feature(FOLD)

    @property
    def coarse_classes(self) -> list[str]:
        """The class names of the coarse label, as in CIFAR-100. Empty if the dataset has none."""
        coarse_label = self.schema.find_feature(COARSE_LABEL)
        return list(coarse_label.classes) if coarse_label else []

    @property
    def image_options(self) -> ImageOptions:
        """The options that preprocess a new image in the same way as the dataset's images."""
        option_names = self.settings.keys() & ImageOptions.__annotations__
        options = ImageOptions(**{name: self.settings[name] for name in option_names})
        if self.from_files and self.dtype == "uint16":
            return copy.replace(options, depth=16)
        # The count of scaled images is the only record of an explicit `--depth`.
        was_scaled = any(SCALED_TO_8_BITS in shard.changes for shard in self.shards)
        return copy.replace(options, is_depth_explicit=was_scaled)

    @property
    def intensity_range(self) -> tuple[float, float] | None:
        """The black and white levels, or None if the values are not pixel intensities."""
        min_value, max_value = self.value_range
        return intensity.get_intensity_range(self.dtype, min_value, max_value, from_files=self.from_files)

    @property
    def raw_dtype(self) -> str | None:
        """The dtype of the stored pixels, or None if the images are encoded."""
        return self.dtype if self.raw else None

    def to_summary(self) -> DatasetSummary:
        return DatasetSummary(
            name=self.name,
            coarse_classes=self.coarse_classes,
            shape=self.shape,
            largest_shape=self.largest_shape,
            dtype=self.dtype,
            value_range=self.value_range,
            splits=self.splits,
            settings=self.settings,
            rejected=self.rejected,
            notes=self.notes,
            target=self.target.describe_feature(),
            columns={feature.name: feature.describe_feature() for feature in self.schema.columns},
            layout="; ".join(self.reading),
            classes=list(self.target.classes),
            class_counts=self.target.get_class_counts(),
            source=self.source.name,
            shards=dict(Counter(shard.split for shard in self.shards)),
            bytes=sum(shard.size for shard in self.shards),
            encodings=_sum_counts(shard.encodings for shard in self.shards),
            changes=_sum_counts(shard.changes for shard in self.shards),
            ignored=msgspec.to_builtins(self.ignored),
        )

    def list_filenames(self) -> list[str]:
        """Returns the relative path of every file of the dataset except the manifest."""
        shard_filenames = [filename for shard in self.shards for filename in shard.get_file_checksums()]
        return [*shard_filenames, *self.files]

    def to_bytes(self) -> bytes:
        content = {"format": "tfshard", "format_version": FORMAT_VERSION, **msgspec.to_builtins(self, str_keys=True)}
        content["checksum"] = _compute_content_checksum(content)
        return json.dumps(content, indent=1).encode() + b"\n"

    @classmethod
    def from_bytes(cls, data: bytes, path: str) -> Manifest:
        """Parses and validates a manifest. Raises `DamagedManifestError` or `NewerFormatError`, which name `path`."""
        try:
            content = _verify_and_upgrade(json.loads(data), path)
            manifest = parse_manifest_content(content, cls, path)
            if not manifest.splits or not manifest.features:
                raise ValueError("it lists no records or no features")
            if not all(map(_VALID_FILENAME.fullmatch, manifest.list_filenames())):
                raise ValueError("it lists a file outside its directory")
            _ = manifest.image_options  # raises if the stored options are invalid
        except (ValueError, msgspec.ValidationError) as error:
            raise DamagedManifestError(path, str(error)) from None
        except KeyError, TypeError, AttributeError, RecursionError:
            raise DamagedManifestError(path, "it is not a tfshard manifest") from None
        return manifest


def _sum_counts(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    """Returns the total for each key, in descending order."""
    return dict(sum(map(Counter, counts), Counter()).most_common())


def _compute_content_checksum(content: dict[str, Any]) -> str:
    """Hashes the parsed values, so that a change of whitespace or line endings does not count as damage."""
    return compute_checksum(json.dumps(content, sort_keys=True).encode())


def _parse_feature(content: dict[str, Any], path: str) -> Feature:
    """Converts the JSON of a feature to the class of its `kind`. `path` is the manifest's, for error messages."""
    kind = content["kind"]
    if kind not in FEATURE_TYPES:
        message = f"{path} has a feature of the unknown kind {kind!r}. Upgrade tfshard."
        raise NewerFormatError(message, "unknown_feature_kind")
    return msgspec.convert(content, FEATURE_TYPES[kind], str_keys=True)


def parse_manifest_content[ManifestType](
    content: dict[str, Any], manifest_type: type[ManifestType], path: str
) -> ManifestType:
    """Converts JSON to a dataclass with a list of `features`, whose subclasses msgspec cannot choose by itself."""
    features = [_parse_feature(feature_content, path) for feature_content in content["features"]]
    manifest: Any = msgspec.convert({**content, "features": []}, manifest_type)
    return copy.replace(manifest, features=features)


def _verify_and_upgrade(content: dict[str, Any], path: str) -> dict[str, Any]:
    """Returns the JSON of a manifest in the current format. Raises `ValueError` if it was modified."""
    version = content["format_version"]
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format version {version}, and this tfshard reads up to {FORMAT_VERSION}. Upgrade tfshard.",
            "newer_format",
        )
    if version < FORMAT_VERSION:
        _verify_format_1(content)
        return _upgrade_format_1(content)
    stored_checksum = content.pop("checksum")
    if stored_checksum != _compute_content_checksum(content):
        raise ValueError("its content fails its checksum")
    return content


def _verify_format_1(content: dict[str, Any]) -> None:
    """Raises `ValueError` if redundant fields disagree. That replaces the checksum, which format 1 lacks."""
    shards = [shard for shard in content["shards"] if shard["count"]]
    pixel_values = [value for shard in shards for value in shard["value_range"]]
    if content["value_range"] != [min(pixel_values), max(pixel_values)]:
        raise ValueError("its value range does not match its shards")

    min_shape = [min(sizes) for sizes in zip(*(shard["smallest"] for shard in shards), strict=True)]
    max_shape = [max(sizes) for sizes in zip(*(shard["largest"] for shard in shards), strict=True)]
    shape = [high if high == low else None for low, high in zip(min_shape, max_shape, strict=True)]
    if content["shape"] != shape or content["largest_shape"] != max_shape:
        raise ValueError("its shapes do not match its shards")

    for split, class_counts in content["class_counts"].items():
        record_count = sum(shard["count"] for shard in shards if shard["split"] == split)
        if sum(class_counts) not in (0, record_count):  # 0 for an unlabelled split
            raise ValueError(f"its class counts for {split} do not match its shards")

    for feature_name, classes in (("label", content["classes"]), ("coarse_label", content["coarse_classes"])):
        filename = f"{feature_name}.labels.txt"
        class_list = "".join(f"{name}\n" for name in classes or ())
        if classes and compute_checksum(class_list.encode()) != content["files"][filename]:
            raise ValueError(f"its classes do not match the checksum of {filename}")


def _upgrade_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Adds `features`. Format 1 has only single labels, whose classes and counts are top-level keys."""
    stats = {}
    for split, class_counts in content["class_counts"].items():
        nonzero_counts = {str(class_index): count for class_index, count in enumerate(class_counts) if count}
        stats[split] = {"known": sum(class_counts), "counts": nonzero_counts}
    features = [{"kind": "label", "name": "label", "classes": content["classes"], "stats": stats}]
    if content["coarse_classes"]:
        features.append({"kind": "label", "name": "coarse_label", "classes": content["coarse_classes"]})
    return {**content, "features": features}


def serialize_rejections(rejections: Iterable[Rejection]) -> bytes:
    """Returns the content of `rejected.jsonl`."""
    return "".join(json.dumps(rejection._asdict()) + "\n" for rejection in rejections).encode()


def read_rejections(directory: str) -> dict[str, Rejection]:
    """Returns the rejections of the dataset in `directory` by id, skipping lines that cannot be parsed."""
    data = files.read_if_exists(files.join_path(directory, naming.REJECTIONS_FILE)) or b""
    rejections = {}
    for line in data.splitlines():
        with suppress(ValueError, KeyError, TypeError):
            entry = json.loads(line)
            sample_id = str(entry["id"])
            # Earlier releases stored no code, and later ones may store new ones.
            code = RejectionCode(entry["code"]) if entry.get("code") in RejectionCode else RejectionCode.UNKNOWN
            rejections[sample_id] = Rejection(sample_id, str(entry["reason"]), code)
    return rejections
