"""The output directory: the layout of its staging directory, which run may write to it, and which files are tfshard's.

A run writes only below the staging directory until it commits (see `commit`). Two mechanisms keep concurrent runs
apart: a file lock on one machine, and a lease file where locks do not reach. A file that tfshard did not write is
never replaced or deleted.
"""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from schemas import export_format, naming, tfds_metadata
from schemas.errors import DatasetError, TfshardError, format_list
from schemas.export_format import ExportManifest
from schemas.manifest import Manifest, NewerFormatError
from schemas.storage import files

# Names in the staging directory. Their values are fixed, so that a run can resume one of an earlier release.
SHARDS_DIRECTORY = "shards"  # files that wait for the commit, under unique names
CHECKPOINTS_DIRECTORY = "receipts"  # one checkpoint for each finished shard
IMAGE_CACHE_DIRECTORY = "packs"  # images that were preprocessed before planning
LEDGER_BACKUP_DIRECTORY = "history"  # the previous dataset's ledgers
PROGRESS_DIRECTORY = "progress"
SCRATCH_DIRECTORY = "sources"  # temporary files, such as unpacked archives and copies of local files for remote workers
UNFINISHED_SUFFIX = ".part"  # of a cache file that is still being written
JOURNAL_FILE = "journal.json"  # lists every file that an interrupted commit may have left in the output
_LEASE_FILE = "owner"  # holds the id of the run that may write
_MANIFEST_BACKUP_FILE = "previous-manifest.json"  # the previous manifest, during a commit
_EXPORT_MANIFEST_BACKUP_FILE = "previous-export.json"
# What a later run resumes from. Everything else in staging is temporary.
_RESUMABLE_STATE = {
    SHARDS_DIRECTORY,
    CHECKPOINTS_DIRECTORY,
    IMAGE_CACHE_DIRECTORY,
    LEDGER_BACKUP_DIRECTORY,
    JOURNAL_FILE,
    _LEASE_FILE,
    _MANIFEST_BACKUP_FILE,
    _EXPORT_MANIFEST_BACKUP_FILE,
}

_SYSTEM_FILE_PATTERN = re.compile(r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini|lost\+found|\.nfs\w+")
_DATASET_FILE_PATTERN = re.compile(
    "|".join(
        [
            rf"({naming.INDEX_DIRECTORY}/)?\w+-({'|'.join(naming.SPLITS)})\.tfrecord-\d+-of-\d+(\.idx)?",
            rf"{naming.LEDGER_DIRECTORY}/[\w-]+\.ledger",
            rf"[\w-]+{re.escape(naming.TFDS_CLASSES_SUFFIX)}",
            *map(re.escape, [naming.REJECTIONS_FILE, naming.TFDS_INFO_FILE, naming.TFDS_FEATURES_FILE]),
        ]
    )
)


def create_run_id() -> str:
    return os.urandom(6).hex()


@dataclass(frozen=True)
class OutputDirectory:
    """The output directory as one run sees it. `directory` is a local path or an object store's URL."""

    directory: str
    run_id: str

    def get_path(self, filename: str) -> str:
        return files.join_path(self.directory, filename)

    def get_staging_path(self, *path_components: str) -> str:
        return files.join_path(self.directory, naming.STAGING_DIRECTORY, *path_components)

    def read_previous_manifest(self, ignore_damaged: bool = False) -> Manifest | None:
        """Returns the manifest of the dataset that this run would replace, even after an interrupted commit.

        With `ignore_damaged`, a damaged manifest counts as absent. One of a newer format always raises.
        """
        for path in (self.get_path(naming.MANIFEST_FILE), self.get_staging_path(_MANIFEST_BACKUP_FILE)):
            data = files.read_if_exists(path)
            if data is None:
                continue
            try:
                return Manifest.from_bytes(data, path)
            except DatasetError as error:
                if isinstance(error, NewerFormatError) or not ignore_damaged:
                    raise
        return None

    def has_interrupted_commit(self) -> bool:
        return files.stat_path(self.get_staging_path(JOURNAL_FILE)) is not None

    @contextmanager
    def lock_directory(self) -> Iterator[None]:
        """Excludes other runs on this machine with `flock`, which the system releases however the process ends."""
        if files.is_remote(self.directory) or sys.platform == "win32":
            yield
            return
        import fcntl

        created_directories = []
        ancestor = self.directory
        while not os.path.exists(ancestor):
            created_directories.append(ancestor)
            ancestor = os.path.dirname(ancestor)
        os.makedirs(self.directory, exist_ok=True)

        descriptor = os.open(self.directory, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            message = f"Another run is writing {self.directory}. Wait for it, or stop it."
            raise TfshardError(message, "output_locked") from None
        except OSError:
            pass  # A network file system may have no locks. The lease still keeps runs apart.
        try:
            yield
        finally:
            with suppress(OSError):
                for created_directory in created_directories:
                    os.rmdir(created_directory)  # succeeds only if the run left nothing in it
            os.close(descriptor)

    def acquire_lease(self) -> None:
        """Takes the lease from any other run, which then stops at its next `check_lease`: the last writer wins."""
        files.write_bytes(self.get_staging_path(_LEASE_FILE), self.run_id.encode(), durable=False)

    def holds_lease(self) -> bool:
        return files.read_if_exists(self.get_staging_path(_LEASE_FILE)) == self.run_id.encode()

    def check_lease(self) -> None:
        if not self.holds_lease():
            raise TfshardError(
                f"This run does not hold the lease on {self.directory}. Either another run has taken it over, or the "
                "workers cannot see the directory: on a cluster, it must be in an object store or on a shared disk.",
                "lease_lost",
            )

    def clean_staging(self) -> None:
        """After a failed run, deletes everything in staging except what lets the next run resume."""
        if not self.holds_lease():
            return
        has_finished_work = any(
            any(files.walk_files(self.get_staging_path(name)))
            for name in (CHECKPOINTS_DIRECTORY, IMAGE_CACHE_DIRECTORY)
        )
        if not has_finished_work and not self.has_interrupted_commit():
            files.delete_tree(self.get_staging_path())
            return
        for entry in list(files.scan_directory(self.get_staging_path())):
            if entry.name not in _RESUMABLE_STATE:
                delete_entry = files.delete_tree if entry.kind == "directory" else files.delete_file
                delete_entry(self.get_staging_path(entry.name))


def read_previous_export(output: OutputDirectory) -> ExportManifest | None:
    """Returns the manifest of the export that this run would replace, even after an interrupted commit."""
    if manifest := ExportManifest.from_directory(output.directory):
        return manifest
    return ExportManifest.from_directory(output.get_staging_path(), _EXPORT_MANIFEST_BACKUP_FILE)


@dataclass(frozen=True)
class OutputKind:
    """How to recognize the files of a dataset or of an export. An output directory holds one or the other."""

    description: str  # for messages, with its article
    manifest_filename: str  # lists the other files, and is committed last
    manifest_backup_filename: str  # in staging
    filename_pattern: re.Pattern[str]  # matches every name that the other files can have
    list_committed_files: Callable[[OutputDirectory], list[str]]

    def list_known_files(self, output: OutputDirectory) -> set[str]:
        """Returns the names that the manifest or the journal of an interrupted commit claims for this kind."""
        journal = json.loads(files.read_if_exists(output.get_staging_path(JOURNAL_FILE)) or b"[]")
        return {*filter(self.filename_pattern.fullmatch, journal), *self.list_committed_files(output)}


def _list_dataset_files(output: OutputDirectory) -> list[str]:
    if manifest := output.read_previous_manifest(ignore_damaged=True):
        return [*manifest.list_filenames(), naming.MANIFEST_FILE]
    # Without a valid manifest, file names are trusted only if a signature shows that tfshard wrote the directory.
    signatures = {
        naming.MANIFEST_FILE: b'"format": "tfshard"',
        naming.TFDS_INFO_FILE: tfds_metadata.DESCRIPTION.encode(),
    }
    for filename, signature in signatures.items():
        if signature in (files.read_if_exists(output.get_path(filename)) or b""):
            return [*filter(_DATASET_FILE_PATTERN.fullmatch, _list_existing_files(output)), naming.MANIFEST_FILE]
    return []


def _list_export_files(output: OutputDirectory) -> list[str]:
    manifest = ExportManifest.from_directory(output.directory)
    return [*manifest.list_filenames(), export_format.MANIFEST_FILE] if manifest else []


DATASET_OUTPUT = OutputKind(
    description="a dataset",
    manifest_filename=naming.MANIFEST_FILE,
    manifest_backup_filename=_MANIFEST_BACKUP_FILE,
    filename_pattern=_DATASET_FILE_PATTERN,
    list_committed_files=_list_dataset_files,
)
EXPORT_OUTPUT = OutputKind(
    description="an export",
    manifest_filename=export_format.MANIFEST_FILE,
    manifest_backup_filename=_EXPORT_MANIFEST_BACKUP_FILE,
    filename_pattern=export_format.FILENAME_PATTERN,
    list_committed_files=_list_export_files,
)


def list_replaceable_files(output: OutputDirectory, kind: OutputKind) -> set[str]:
    """Returns the names of the files in `output`. Raises `TfshardError` unless tfshard wrote them all as `kind`."""
    existing_files = _list_existing_files(output)
    foreign_files = existing_files - kind.list_known_files(output)
    if not foreign_files:
        return existing_files
    other_kind = EXPORT_OUTPUT if kind == DATASET_OUTPUT else DATASET_OUTPUT
    if foreign_files & other_kind.list_known_files(output):
        raise TfshardError(
            f"{output.directory} holds {other_kind.description}, which {kind.description} never replaces. "
            "Pass another --output.",
            "output_kind_mismatch",
        )
    raise TfshardError(
        f"{output.directory} holds files that tfshard did not write: {format_list(sorted(foreign_files))}. "
        "Move them elsewhere, or pass another --output.",
        "foreign_files",
    )


def _list_existing_files(output: OutputDirectory) -> set[str]:
    """Returns the relative paths in `output`, without staging and system files. A foreign directory is one path."""
    names = []
    with suppress(FileNotFoundError):
        for entry in files.scan_directory(output.directory):
            is_directory = entry.kind == "directory" and not entry.is_link
            if is_directory and entry.name in (naming.INDEX_DIRECTORY, naming.LEDGER_DIRECTORY):
                names += [f"{entry.name}/{child.name}" for child in files.scan_directory(output.get_path(entry.name))]
            elif not (is_directory and entry.name == naming.STAGING_DIRECTORY):
                names.append(entry.name)
    return {name for name in names if not _SYSTEM_FILE_PATTERN.fullmatch(os.path.basename(name))}
