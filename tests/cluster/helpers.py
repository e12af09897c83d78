"""Object store helpers for the cluster tests, and all that those tests assume about the staging directory."""

import re

from schemas.storage import files

CHECKPOINT_DIRECTORY = ".tfshard-staging/receipts"  # relative to the output directory
STAGED_SHARD_PATTERN = re.compile(r"\.tfrecord-\d+-of-\d+\.[0-9a-f]+$")  # matches neither its index nor its ledger


def upload_tree(local_path, url):
    """Copies a local file or directory to `url`, and returns `url`."""
    files.copy_tree(str(local_path), url)
    return url


def read_objects(url):
    """Returns the content of each object below `url`, as `tests.helpers.read_files` does for a local directory."""
    return {entry.name: files.read_bytes(f"{url}/{entry.name}") for entry in files.walk_files(url)}
