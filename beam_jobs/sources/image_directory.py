"""The source for a directory that contains image files at any depth."""

import dataclasses
import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from beam_jobs.annotations.context import AnnotationFiles
from beam_jobs.diagnostics import Diagnostics
from beam_jobs.executor import map_in_workers
from beam_jobs.sample_table import ROW_DTYPE, SampleTable, hash_strings
from beam_jobs.settings import Settings
from beam_jobs.source_scan import AuxiliaryFiles, PixelFormat, SourceScan
from beam_jobs.sources.base import ImageData, Source, SourceCandidate
from beam_jobs.sources.directory_tree import EXCLUDED, DirectoryEntries, DirectoryTree
from schemas.errors import BadImage, RejectionCode, UsageError
from schemas.images import limits
from schemas.storage import files
from schemas.storage.files import FileInfo

FILE_OPEN_COST_BYTES = 16 << 10  # opening a file takes about as long as reading this many bytes
_STAT_BATCH_SIZE = 4096
_BROKEN_LINK_SIZE = -1  # marks a broken link in the `size` column
_FILE_METADATA_DTYPE = np.dtype([("size", ROW_DTYPE["size"]), ("version_hash", ROW_DTYPE["version_hash"])])


def detect_image_directory(candidate: SourceCandidate) -> Source | None:
    """Returns an `ImageDirectorySource` for any directory, and None for a file."""
    if candidate.head is not None:
        return None
    if candidate.settings.keys:
        raise UsageError(
            f"--keys applies to arrays and TFRecord files, but {candidate.path} contains neither.",
            "inapplicable_option",
        )
    return ImageDirectorySource(candidate.path, candidate.settings, candidate.content_version)


@dataclass(frozen=True)
class ImageDirectorySource(Source):
    """Each image file is one sample, whose id is its path relative to `root`."""

    root: str
    settings: Settings
    content_version: str | None  # replaces the versions of extracted files, whose modification times are meaningless

    def scan_samples(self, annotation_files: AnnotationFiles) -> SourceScan:
        tree = DirectoryTree(self.root, self.settings.exclude, self.settings.output)
        images: list[FileInfo] = []
        other_paths = []
        directories_without_images = set()
        ignored_paths: dict[str, list[str]] = defaultdict(list)
        for directory in map(self._select_images, tree.walk_directories(with_sizes=False)):
            images += directory.images
            other_paths += [entry.name for entry in directory.other_files]
            if not directory.images:
                directories_without_images.add(directory.path)
            for reason, paths in directory.ignored_paths.items():
                ignored_paths[reason] += paths
        images.sort(key=operator.attrgetter("name"))
        return SourceScan(
            samples=self._build_sample_table(images),
            pixel_format=self._get_pixel_format(),
            diagnostics=Diagnostics.from_ignored_paths(ignored_paths) + Diagnostics(notes=tree.get_notes()),
            auxiliary_files=AuxiliaryFiles(
                files=other_paths,
                excluded=ignored_paths[EXCLUDED],
                directories=sorted(directories_without_images - tree.get_output_ancestors()),
            ),
        )

    def read_images(self, samples: SampleTable) -> Iterable[ImageData]:
        paths = [f"{self.root}/{sample_id}" for sample_id in samples.ids.tolist()]
        sizes = dict(zip(paths, samples.rows["size"].tolist(), strict=True))

        def read_image(path: str) -> ImageData:
            size = sizes[path]
            if size == _BROKEN_LINK_SIZE:
                return BadImage("is a link to a file that does not exist", RejectionCode.BROKEN_LINK)
            if size > limits.MAX_FILE_BYTES:
                reason = f"has {size:,} bytes, above the limit of {limits.MAX_FILE_BYTES >> 30} GiB"
                return BadImage(reason, RejectionCode.TOO_LARGE)
            return files.read_scanned_file(path, size)

        files.prefetch_files(paths)
        return files.map_paths(read_image, paths)

    def relocate_paths(self, relocate_path: Callable[[str], str]) -> Source:
        return dataclasses.replace(self, root=relocate_path(self.root))

    def _select_images(self, directory: DirectoryEntries) -> DirectoryEntries:
        """Lets a subclass choose other files as the `images` of a directory."""
        return directory

    def _get_pixel_format(self) -> PixelFormat:
        return PixelFormat(is_encoded=True, opening_cost=FILE_OPEN_COST_BYTES)

    def _build_sample_table(self, images: list[FileInfo]) -> SampleTable:
        ids = [entry.name for entry in images]
        if files.is_remote(self.root) or not ids:
            metadata = _tabulate_metadata(images)  # an object store's listing includes sizes and versions
        else:
            # Each local file needs a system call, so the worker processes share them.
            batches = list(itertools.batched(ids, _STAT_BATCH_SIZE, strict=False))
            stat_batch = functools.partial(_stat_files, self.root)
            metadata = np.concatenate(map_in_workers(stat_batch, batches, len(ids) * FILE_OPEN_COST_BYTES))
        version_hashes = hash_strings([self.content_version]) if self.content_version else metadata["version_hash"]
        return SampleTable.from_ids(ids, size=metadata["size"], version_hash=version_hashes)


def _stat_files(root: str, relative_paths: Sequence[str]) -> np.ndarray:
    return _tabulate_metadata([files.stat_scanned_file(f"{root}/{path}") for path in relative_paths])


def _tabulate_metadata(entries: list[FileInfo]) -> np.ndarray:
    """Returns a structured array with the `size` and the `version_hash` of each file."""
    metadata = np.empty(len(entries), _FILE_METADATA_DTYPE)
    metadata["size"] = [entry.size if entry.kind == "file" else _BROKEN_LINK_SIZE for entry in entries]
    metadata["version_hash"] = hash_strings(entry.version for entry in entries)
    return metadata
