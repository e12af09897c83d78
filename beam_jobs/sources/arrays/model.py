"""The input and output of every array parser: `ArrayContext` gives it files, and it returns views of their arrays."""

import dataclasses
import itertools
import math
import mmap
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from beam_jobs.diagnostics import Diagnostics
from beam_jobs.sources.base import SourceCandidate
from schemas import concurrency
from schemas.errors import TfshardError
from schemas.storage import files

_READ_BYTES = 1 << 20


def decode_text(value: object) -> str:
    """Converts an array element or a pickled key to a string. Bytes that are not UTF-8 become surrogates."""
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


@dataclass(frozen=True)
class ArrayView:
    """The location and layout of an uncompressed array in a file, from which any worker can read rows."""

    path: str
    offset: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    # The path before `relocate_path`. It is new in each run, so it versions a worker's local copy of a remote file.
    launcher_path: str = ""

    @classmethod
    def from_contiguous(
        cls, path: str, offset: int, dtype: np.dtype, shape: Sequence[int], fortran_order: bool = False
    ) -> ArrayView:
        """Returns the view of an array that is stored without gaps at `offset`."""
        axes = range(len(shape))
        strides = (dtype.itemsize * math.prod(shape[:axis] if fortran_order else shape[axis + 1 :]) for axis in axes)
        return cls(path, offset, dtype.str, tuple(shape), tuple(strides))

    @property
    def is_text(self) -> bool:
        return np.dtype(self.dtype).kind in "US"

    @property
    def row_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.shape[1:])

    def relocate_path(self, relocate_path: Callable[[str], str]) -> ArrayView:
        return dataclasses.replace(self, path=relocate_path(self.path), launcher_path=self.path)

    def transpose_axes(self, *axes: int) -> ArrayView:
        shape = tuple(self.shape[axis] for axis in axes)
        strides = tuple(self.strides[axis] for axis in axes)
        return dataclasses.replace(self, shape=shape, strides=strides)

    def map_array(self) -> np.ndarray:
        """Returns the array as a read-only memory map, so that it need not fit in memory."""
        with open(self._get_local_path(), "rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.ndarray(self.shape, self.dtype, mapping, self.offset, self.strides)

    def read_all_rows(self) -> np.ndarray:
        """Returns all rows.

        Rows with gaps between them, such as CIFAR's labels, are collected by reading the file in chunks on all cores,
        which is faster than a memory map.
        """
        row_count = self.shape[0]
        row_stride = self.strides[0]
        if row_stride <= self.row_bytes or not row_count:
            return self.map_array()
        rows_per_chunk = max(1, _READ_BYTES // row_stride)

        def read_chunk(first_row: int) -> np.ndarray:
            chunk_rows = min(rows_per_chunk, row_count - first_row)
            chunk_bytes = (chunk_rows - 1) * row_stride + self.row_bytes
            data = files.read_bytes(self._get_local_path(), self.offset + first_row * row_stride, chunk_bytes)
            return np.ndarray((chunk_rows, *self.shape[1:]), self.dtype, data, 0, self.strides).copy()

        pool = concurrency.get_thread_pool(purpose="array-chunks")
        return np.concatenate(list(pool.map(read_chunk, range(0, row_count, rows_per_chunk))))

    def read_rows(self, row_indices: np.ndarray) -> np.ndarray:
        """Returns the rows at `row_indices`.

        Contiguous rows are read rather than mapped, because mapped pages count toward the memory use of the process.
        """
        row_bytes = self.row_bytes
        if self.strides[0] < row_bytes:
            return self.map_array()[row_indices]
        data = np.empty((len(row_indices), row_bytes), np.uint8)
        with open(self._get_local_path(), "rb", buffering=0) as file:
            for row_index, row_buffer in zip(row_indices.tolist(), data, strict=True):
                file.seek(self.offset + row_index * self.strides[0])
                if file.readinto(row_buffer.data) != row_bytes:
                    raise TfshardError(
                        f"{self.path} was truncated during the run. Run the command again.", "source_changed"
                    )
        return np.ndarray((len(row_indices), *self.shape[1:]), self.dtype, data, 0, (row_bytes, *self.strides[1:]))

    def _get_local_path(self) -> str:
        """Returns `path`, or on a cluster's worker, where `path` is remote, the path of a downloaded copy."""
        return files.get_local_copy(self.path, self.launcher_path)


@dataclass(frozen=True)
class ArrayPart:
    """One array of images, with its split and its labels."""

    name: str  # the id of row N is `name#N`
    split: str
    version: str  # changes whenever the images may have changed
    images: ArrayView  # NHWC
    labels: ArrayView | None
    coarse_labels: ArrayView | None = None  # CIFAR-100's coarse labels
    labels_key: str = "labels"  # the name of the label array for `--target`

    def relocate_paths(self, relocate_path: Callable[[str], str]) -> ArrayPart:
        return dataclasses.replace(
            self,
            images=self.images.relocate_path(relocate_path),
            labels=self.labels.relocate_path(relocate_path) if self.labels else None,
            coarse_labels=self.coarse_labels.relocate_path(relocate_path) if self.coarse_labels else None,
        )


@dataclass(frozen=True)
class ArrayDataset:
    """The result of parsing the array files of a source."""

    parts: Sequence[ArrayPart]
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    class_names: Sequence[str] = ()  # the name of each class index, if the files contain names
    coarse_class_names: Sequence[str] = ()
    remote_urls: Mapping[str, str] = field(default_factory=dict)  # of downloaded files, by local path

    def with_diagnostics(self, diagnostics: Diagnostics) -> ArrayDataset:
        return dataclasses.replace(self, diagnostics=self.diagnostics + diagnostics)


@dataclass
class ArrayContext:
    """Gives a parser access to the files of a source and to scratch files, and records which files it uses."""

    root: str
    file_names: list[str]  # all files that the parser may use, as paths relative to `root`
    candidate: SourceCandidate
    used_names: set[str] = field(default_factory=set)
    remote_urls: dict[str, str] = field(default_factory=dict)  # of downloaded files, by local path
    _scratch_indices: Iterator[int] = field(default_factory=itertools.count)

    def use_file(self, name: str) -> str:
        """Marks the file as used, so that it is not reported as ignored, and returns its path or URL."""
        self.used_names.add(name)
        return files.join_path(self.root, name)

    def fetch_file(self, name: str) -> str:
        """Returns a local path of the file. A remote file is downloaded once for all processes of this machine."""
        path = self.use_file(name)
        if not files.is_remote(path):
            return path
        local_path = self.allocate_scratch_path()
        files.copy_file(path, local_path)
        self.remote_urls[local_path] = path
        return local_path

    def stat_file(self, name: str) -> files.FileInfo:
        """Returns the file's metadata. An extracted file has the version of its archive."""
        path = self.use_file(name)
        file_info = files.stat_path(path)
        if file_info is None:
            raise TfshardError(f"{path} no longer exists. Restore it, then run the command again.", "source_changed")
        return file_info._replace(version=self.candidate.content_version or file_info.version)

    def allocate_scratch_path(self) -> str:
        """Returns an unused path in the scratch directory."""
        os.makedirs(self.candidate.scratch_directory, exist_ok=True)
        return files.join_path(self.candidate.scratch_directory, f"array-{next(self._scratch_indices)}")

    def save_array(self, array: np.ndarray) -> ArrayView:
        """Writes an in-memory array to a scratch file, and returns its view."""
        path = self.allocate_scratch_path()
        files.write_bytes(path, array.tobytes() or b"\0", durable=False)  # an empty file cannot be mapped
        return ArrayView.from_contiguous(path, 0, array.dtype, array.shape)
