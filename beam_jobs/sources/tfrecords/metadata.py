"""Reads the files that describe a set of shards: tfshard's manifest, an export's, or TensorFlow Datasets' JSON."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from beam_jobs.class_names import decode_text
from schemas import export_format, naming, tfds_metadata
from schemas.errors import TfshardError
from schemas.export_format import ExportManifest
from schemas.features.schema import Schema
from schemas.manifest import Manifest
from schemas.storage import files

_TFSHARD_MARKER = b'"tfshard"'  # other tools write a manifest.json too
_TFDS_DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_TFDS_BOX_FORMAT = "REL_YXYX"

type JsonObject = dict[str, Any]


@dataclass(frozen=True)
class ExpectedShard:
    """What a dataset's metadata says about one of its shards."""

    split: str  # as that dataset names it
    record_count: int
    checksum: str | None = None
    ledger_checksum: str = ""  # empty if it has no ledger


@dataclass(frozen=True)
class DeclaredImageFormat:
    """What a dataset's metadata says about all its images. None stands for unknown or varying."""

    is_raw: bool = False
    dtype: str | None = None
    shape: tuple[int | None, ...] = (None, None, None)  # height, width, channels
    value_range: tuple[float, float] | None = None
    from_files: bool = False  # they were image files before that dataset stored them


@dataclass(frozen=True)
class SourceMetadata:
    """What is known about the records before they are read. The default is for files without any metadata."""

    description: str = "TFRecords"  # for the summary's layout
    shards: Mapping[str, ExpectedShard] = field(default_factory=dict)  # by file name, in the dataset's order
    dataset_files: Collection[str] = ()  # that belong to the dataset, and so do not count as ignored
    image_key: str | None = None
    target_key: str | None = None
    id_key: str | None = None
    image_format: DeclaredImageFormat = DeclaredImageFormat()
    class_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by the key of their indices
    schema: Schema | None = None  # only for a dataset or an export of tfshard
    is_export: bool = False


def read_metadata(directory: str, filenames: Collection[str]) -> SourceMetadata:
    """Returns the metadata in `directory`, whose files other than shards are `filenames`."""

    def read_if_present(filename: str) -> bytes:
        return files.read_bytes(files.join_path(directory, filename)) if filename in filenames else b""

    manifest_bytes = read_if_present(naming.MANIFEST_FILE)
    if _TFSHARD_MARKER in manifest_bytes:
        return _describe_dataset(Manifest.from_bytes(manifest_bytes, files.join_path(directory, naming.MANIFEST_FILE)))
    if export_format.MANIFEST_FILE in filenames and (export := ExportManifest.from_directory(directory)):
        return _describe_export(export)

    info_bytes = read_if_present(naming.TFDS_INFO_FILE)
    if tfds_metadata.DESCRIPTION.encode() in info_bytes or files.stat_path(
        files.join_path(directory, naming.STAGING_DIRECTORY)
    ):
        raise TfshardError(
            f"{directory} is unfinished or has lost its manifest. Run the command that created it again.",
            "unfinished_source",
        )
    try:
        info = json.loads(info_bytes)
        features = json.loads(read_if_present(naming.TFDS_FEATURES_FILE) or "{}")
        return _describe_tfds_dataset(info, features, directory, filenames)
    except ValueError, KeyError, TypeError, AttributeError:
        if b"shardLengths" in info_bytes:  # Hugging Face's datasets have a file of that name too
            raise TfshardError(
                f"The JSON files of TensorFlow Datasets in {directory} are damaged. Download them again.",
                "damaged_tfds_metadata",
            ) from None
        return SourceMetadata()


def _describe_dataset(manifest: Manifest) -> SourceMetadata:
    min_value, max_value = manifest.value_range
    return SourceMetadata(
        description=f"derived from the dataset {manifest.name}",
        shards={
            shard.name: ExpectedShard(shard.split, shard.count, shard.checksum, shard.ledger_checksum)
            for shard in manifest.shards
        },
        dataset_files={naming.MANIFEST_FILE, *manifest.list_filenames()},
        image_key="image",
        id_key="id",
        image_format=DeclaredImageFormat(
            manifest.raw, manifest.dtype, tuple(manifest.shape), (min_value, max_value), manifest.from_files
        ),
        schema=manifest.schema,
    )


def _describe_export(export: ExportManifest) -> SourceMetadata:
    return SourceMetadata(
        description=f"an export of the dataset {export.name}",
        shards={shard.name: ExpectedShard(shard.split, shard.count, shard.checksum) for shard in export.shards},
        dataset_files={export_format.MANIFEST_FILE, *export.list_filenames()},
        image_key=export_format.IMAGE_KEY,
        id_key=export_format.ID_KEY,
        image_format=DeclaredImageFormat(dtype=export.dtype, shape=tuple(export.shape)),
        schema=Schema.from_stored_features(export.features),
        is_export=True,
    )


def _describe_tfds_dataset(
    info: JsonObject, features: JsonObject, directory: str, filenames: Collection[str]
) -> SourceMetadata:
    shards = dict(_list_tfds_shards(info))
    image_key, target_key = _get_supervised_keys(info)
    leaves = dict(_flatten_tfds_features(features))
    for key, leaf in leaves.items():
        if leaf.get("boundingBox", {}).get("bboxFormat", _TFDS_BOX_FORMAT) != _TFDS_BOX_FORMAT:
            raise TfshardError(
                f"The boxes under {key} in {directory} are not {_TFDS_BOX_FORMAT}, the only format that tfshard reads.",
                "unsupported_box_format",
            )

    class_names = {
        key: tuple(map(str, range(int(leaf["classLabel"].get("numClasses", 0)))))
        for key, leaf in leaves.items()
        if "classLabel" in leaf
    }
    class_filenames = [filename for filename in filenames if filename.endswith(naming.TFDS_CLASSES_SUFFIX)]
    keys_by_stem = {key.replace("/", "-"): key for key in leaves}
    for filename in class_filenames:
        path = files.join_path(directory, filename)
        lines = decode_text(path, files.read_bytes(path), "utf-8").splitlines()
        stem = filename.removesuffix(naming.TFDS_CLASSES_SUFFIX)
        class_names[keys_by_stem.get(stem, stem.replace("-", "/"))] = tuple(filter(None, map(str.strip, lines)))

    return SourceMetadata(
        description=f"TensorFlow Datasets' {info['name']}",
        shards=shards,
        dataset_files={naming.TFDS_INFO_FILE, naming.TFDS_FEATURES_FILE, *class_filenames},
        image_key=image_key,
        target_key=target_key,
        image_format=_parse_tfds_image_format(leaves.get(image_key or "image", {})),
        class_names=class_names,
    )


def _list_tfds_shards(info: JsonObject) -> Iterator[tuple[str, ExpectedShard]]:
    """Yields the file name and the description of each shard."""
    for split in info["splits"]:
        template = split.get("filepathTemplate", _TFDS_DEFAULT_TEMPLATE)
        shard_count = len(split["shardLengths"])
        for shard_index, record_count in enumerate(split["shardLengths"]):
            variables = {
                "DATASET": info["name"],
                "SPLIT": split["name"],
                "FILEFORMAT": "tfrecord",
                "SHARD_INDEX": f"{shard_index:05d}",
                "NUM_SHARDS": f"{shard_count:05d}",
                "SHARD_X_OF_Y": f"{shard_index:05d}-of-{shard_count:05d}",
            }
            yield _expand_template(template, variables), ExpectedShard(split["name"], int(record_count))


def _expand_template(template: str, variables: Mapping[str, str]) -> str:
    """Replaces each `{NAME}`. `str.format` would also evaluate widths and attributes from the source's file."""
    return re.sub(r"\{(\w+)\}", lambda match: variables[match[1]], template)


def _get_supervised_keys(info: JsonObject) -> tuple[str | None, str | None]:
    """Returns the keys of the input and of the target, from either form in which TensorFlow Datasets stores them."""
    supervised_keys = info.get("supervisedKeys", {})
    if items := supervised_keys.get("tuple", {}).get("items", []):
        return items[0].get("featureKey"), items[1].get("featureKey") if len(items) > 1 else None
    return supervised_keys.get("input"), supervised_keys.get("output")


def _flatten_tfds_features(feature: JsonObject, key: str = "") -> Iterator[tuple[str, JsonObject]]:
    """Yields the Example key and the description of each feature that has no nested ones."""
    if "sequence" in feature:
        yield from _flatten_tfds_features(feature["sequence"]["feature"], key)
    elif "featuresDict" in feature:
        for name, nested_feature in feature["featuresDict"]["features"].items():
            yield from _flatten_tfds_features(nested_feature, f"{key}/{name}" if key else name)
    else:
        yield key, feature


def _parse_tfds_image_format(feature: JsonObject) -> DeclaredImageFormat:
    tensor_spec = feature.get("tensor") or feature.get("image") or {}
    dimensions = [int(size) for size in tensor_spec.get("shape", {}).get("dimensions", [])]
    if len(dimensions) not in (2, 3):
        return DeclaredImageFormat()
    dtype = tensor_spec.get("dtype")
    if "image" in feature and dtype not in (None, "uint8", "uint16"):
        raise TfshardError(
            f"TensorFlow Datasets packs the bytes of {dtype} images into PNG files, which tfshard cannot read.",
            "unsupported_tfds_image",
        )
    if len(dimensions) == 2:
        dimensions.append(1)
    return DeclaredImageFormat("tensor" in feature, dtype, tuple(size if size > 0 else None for size in dimensions))
