"""The names of datasets, of splits and of the files in a dataset's directory, and the escaping of users' names."""

import os
import re

from schemas.storage import files

SPLITS = ("train", "validation", "test")
CATALOG = ("flowers", "cifar10", "cifar100", "mnist", "fashion_mnist", "sample")  # sources that are given by name
RELEASE = "0.4.0"  # the version of tfshard
DEFAULT_DATASET_VERSION = "1.0.0"  # the default version of a dataset, which TensorFlow Datasets requires

# Paths relative to a dataset's directory
MANIFEST_FILE = "manifest.json"
REJECTIONS_FILE = "rejected.jsonl"
TFDS_INFO_FILE = "dataset_info.json"
TFDS_FEATURES_FILE = "features.json"
TFDS_CLASSES_SUFFIX = ".labels.txt"  # a suffix, which follows a feature's name
INDEX_DIRECTORY = "index"
LEDGER_DIRECTORY = "ledgers"
TOMBSTONES_FILE = f"{LEDGER_DIRECTORY}/former.ledger"  # the images that were removed from a dataset with sampled splits
STAGING_DIRECTORY = ".tfshard-staging"

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def get_data_root() -> str:
    """Returns the directory that holds the datasets that were converted without `--output`."""
    return files.get_absolute_path(os.environ.get("TFSHARD_DATA_DIR") or "~/tfshard_data")


def get_default_directory(dataset_name: str) -> str:
    return files.join_path(get_data_root(), dataset_name, DEFAULT_DATASET_VERSION)


def normalize_dataset_name(text: str) -> str:
    """Converts `text` to a name that TensorFlow Datasets accepts: `My Pets-2` becomes `my_pets_2`."""
    name = "_".join(re.findall(r"[a-z0-9]+", text.lower()))
    if not name:
        return f"data_{os.fsencode(text).hex()[:16]}"
    return name if name[0].isalpha() else f"data_{name}"


def is_version(name: str) -> bool:
    """Returns whether a directory's name is a dataset version, such as `1.0.0`."""
    return re.fullmatch(r"\d+\.\d+\.\d+", name) is not None


def get_shard_filename(dataset_name: str, split: str, shard_index: int, shard_count: int) -> str:
    return f"{dataset_name}-{split}.tfrecord-{shard_index:05d}-of-{shard_count:05d}"


def get_index_filename(shard_filename: str) -> str:
    return f"{INDEX_DIRECTORY}/{shard_filename}.idx"


def get_ledger_filename(shard_filename: str) -> str:
    """Returns a path without `.tfrecord`, so that a glob for shards, such as `*.tfrecord*`, does not match it."""
    return f"{LEDGER_DIRECTORY}/{shard_filename.replace('.tfrecord', '')}.ledger"


def escape_non_utf8(filename: str) -> str:
    """Makes a file name encodable as UTF-8: each byte that is not valid UTF-8 becomes `\\xNN`."""
    return filename.encode(errors="surrogateescape").decode(errors="backslashreplace")


def escape_control_characters(text: str) -> str:
    """Makes a user's text safe for a terminal or for a file with one entry on each line."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], escape_non_utf8(text))
