"""What all tasks share: their interface, their inputs in staging, and the staged files that they write."""

import hashlib
import os
import pickle
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from beam_jobs.output.directory import SCRATCH_DIRECTORY, SHARDS_DIRECTORY, OutputDirectory
from beam_jobs.sample_table import SampleTable
from schemas.errors import TfshardError
from schemas.storage import files

_ID_SEPARATOR = "\0"


class Task[Result](Protocol):
    """A small, picklable description of work. A runner may repeat a task, or run two copies of it at once."""

    def run_task(self) -> Result: ...


class StepOutput[Value](NamedTuple):
    """The result of a step that runs once, and the tasks that must be done before the next such step."""

    value: Value
    tasks: Sequence[Task[Any]] = ()


def create_unique_suffix() -> str:
    """Returns a suffix that keeps the files of two copies of one task apart."""
    return os.urandom(6).hex()


@dataclass(frozen=True)
class StagedValue[Value]:
    """A reference to a pickled value in staging.

    Beam copies an element's bytes a dozen times, even within one process, so large values travel as references.
    """

    output: OutputDirectory
    path: str
    offset: int
    length: int
    sha256: bytes  # checked before unpickling, so that write access to the output does not allow running code

    def read_value(self) -> Value:
        try:
            content = files.read_bytes(self.path, self.offset, self.length)
        except FileNotFoundError:
            content = b""
        if hashlib.sha256(content).digest() != self.sha256:
            raise create_staging_error(self.output, self.path)
        return pickle.loads(content)


def stage_values(output: OutputDirectory, values: Iterable[Any]) -> list[StagedValue[Any]]:
    """Writes `values` into one new file, which is deleted when the run ends, and returns a reference to each."""
    path = output.get_staging_path(SCRATCH_DIRECTORY, output.run_id, f"task-inputs-{create_unique_suffix()}")
    references: list[StagedValue[Any]] = []
    with files.create_file(path, durable=False) as file:
        for value in values:
            content = _serialize_value(value)
            references.append(StagedValue(output, path, file.tell(), len(content), hashlib.sha256(content).digest()))
            file.write(content)
    return references


def _serialize_value(value: Any) -> bytes:
    if isinstance(value, SampleTable):
        joined_ids = _ID_SEPARATOR.join(value.ids.tolist())
        if joined_ids.count(_ID_SEPARATOR) == len(value) - 1:  # else an id contains the separator
            value = _JoinedSampleTable(joined_ids, value.rows, value.values)
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


@dataclass(frozen=True, eq=False)
class _JoinedSampleTable:
    """Unpickles as a `SampleTable`. Its ids are pickled five times as fast in one string as in an array."""

    joined_ids: str
    rows: np.ndarray
    values: Mapping[str, np.ndarray]

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_sample_table, (self.joined_ids, self.rows, self.values)


def _restore_sample_table(joined_ids: str, rows: np.ndarray, values: Mapping[str, np.ndarray]) -> SampleTable:
    return SampleTable(np.array(joined_ids.split(_ID_SEPARATOR), object), rows, values)


def create_staging_error(output: OutputDirectory, path: str) -> TfshardError:
    """Returns the error for a staged file that is missing or damaged. Raises the lease's error if that explains it."""
    output.check_lease()
    return TfshardError(f"{path} was changed or removed during the run. Run the command again.", "staged_file_changed")


@dataclass(frozen=True)
class StagedFiles:
    """The files of one shard before the commit moves them into the output."""

    output: OutputDirectory
    staged_names: dict[str, str]  # by final file name

    def get_path(self, filename: str) -> str:
        return self.output.get_staging_path(SHARDS_DIRECTORY, self.staged_names[filename])


@contextmanager
def stage_shard_files(output: OutputDirectory, *filenames: str) -> Iterator[StagedFiles]:
    """Yields unique staging paths for `filenames`. Deletes those files if the block fails or the run lost its lease."""
    suffix = create_unique_suffix()
    staged_files = StagedFiles(output, {name: f"{posixpath.basename(name)}.{suffix}" for name in filenames})
    try:
        yield staged_files
        output.check_lease()
    except BaseException:
        list(files.map_paths(files.delete_file, [staged_files.get_path(name) for name in filenames]))
        raise
