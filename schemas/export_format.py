"""The format of an export: a dataset's records under the Example keys of TensorFlow Model Garden.

An export is complete as soon as its `export.json` exists. The attribute names of the classes here are that file's keys.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from schemas import naming
from schemas.errors import DatasetError
from schemas.features.base import Feature
from schemas.features.schema import Schema
from schemas.manifest import SourceIdentity, parse_manifest_content
from schemas.storage import files

MANIFEST_FILE = "export.json"
LABEL_MAP_FILE = "label_map.pbtxt"
LABEL_TABLE_FILE = "label_map.csv"
_SHARD_PATTERN = rf"({'|'.join(naming.SPLITS)})(-fold\d+)?-\d+-of-\d+\.tfrecord"
# Matches the name of every file that an export can have, except its manifest.
FILENAME_PATTERN = re.compile(f"{_SHARD_PATTERN}|{re.escape(LABEL_MAP_FILE)}|{re.escape(LABEL_TABLE_FILE)}")

_FORMAT_NAME = "tfshard export"
_FORMAT_HEADER = {"format": _FORMAT_NAME, "format_version": 1}

IMAGE_KEY = "image/encoded"
ID_KEY = "image/filename"
SOURCE_ID_KEY = "image/source_id"
LABEL_KEY = "image/class/label"
LABEL_TEXT_KEY = "image/class/text"
MASK_KEY = "image/segmentation/class/encoded"
BOX_COORDINATE_KEYS = tuple(f"image/object/bbox/{coordinate}" for coordinate in ("ymin", "xmin", "ymax", "xmax"))
BOX_LABEL_KEY = "image/object/class/label"
BOX_TEXT_KEY = "image/object/class/text"
FIRST_BOX_LABEL = 1  # 0 is the background


def get_file_prefix(split: str, fold: int | None = None) -> str:
    """Returns the start of the shard names of a split, or of one fold of the train split."""
    return split if fold is None else f"{split}-fold{fold}"


def get_shard_filename(prefix: str, shard_index: int, shard_count: int) -> str:
    return f"{prefix}-{shard_index:05d}-of-{shard_count:05d}.tfrecord"


@dataclass(frozen=True)
class ExportedShard:
    """One TFRecord file of an export."""

    name: str  # the file name
    split: str
    count: int  # the number of records
    size: int  # the file size in bytes
    checksum: str  # of the whole file
    fingerprint: str  # a hash of every input that determines the shard's bytes

    def get_file_checksums(self) -> dict[str, str]:
        """Returns the checksum by file name, like `Shard.get_file_checksums`."""
        return {self.name: self.checksum}


@dataclass(frozen=True)
class ExportManifest:
    """The content of `export.json`."""

    name: str  # the dataset's name
    source: SourceIdentity  # the dataset that was exported
    features: list[Feature]  # as in the dataset's manifest; `schema` gives access by name
    dtype: str  # of the exported images
    shape: list[int | None]  # height, width and channel count; None for a dimension that varies between records
    shards: list[ExportedShard]  # in the order of the dataset's records
    files: list[str]  # the names of the files that are not shards

    @property
    def schema(self) -> Schema:
        return Schema.from_stored_features(self.features)

    def list_filenames(self) -> list[str]:
        """Returns the name of every file of the export except the manifest."""
        return [*(shard.name for shard in self.shards), *self.files]

    def to_bytes(self) -> bytes:
        content = _FORMAT_HEADER | msgspec.to_builtins(self, str_keys=True)
        return json.dumps(content, indent=1).encode() + b"\n"

    @classmethod
    def from_directory(cls, directory: str, name: str = MANIFEST_FILE) -> ExportManifest | None:
        """Reads the file `name` in `directory`. Returns None if it is missing or another program wrote it."""
        path = files.join_path(directory, name)
        data = files.read_if_exists(path)
        if not data or _FORMAT_NAME.encode() not in data:
            return None
        with suppress(ValueError, KeyError, TypeError, msgspec.ValidationError):
            content = json.loads(data)
            manifest = parse_manifest_content(content, cls, path)
            is_supported_format = _FORMAT_HEADER.items() <= content.items()
            if is_supported_format and all(map(FILENAME_PATTERN.fullmatch, manifest.list_filenames())):
                return manifest
        raise DatasetError(
            f"{path} is damaged, or a newer tfshard wrote it. Export the dataset to another directory.",
            "damaged_export_manifest",
        )
