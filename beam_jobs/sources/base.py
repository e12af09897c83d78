"""The interface of a source of images, and what a detector is given to recognize its kind of source."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from beam_jobs.annotations.context import AnnotationFiles
from beam_jobs.sample_table import SampleTable
from beam_jobs.settings import Settings
from beam_jobs.source_scan import SourceScan
from beam_jobs.sources.directory_tree import DirectoryTree, TopLevelScan
from schemas.errors import BadImage

type ImageData = bytes | np.ndarray | BadImage  # an image file, HWC pixels, or the reason why there is neither

HEAD_BYTES = 1024


class Source(ABC):
    """Lists images and reads them, in any order.

    A source is pickled into the job and into every task, so it holds paths and settings, never a list of its images.
    """

    root: str  # the directory that the ids and the auxiliary files are relative to

    @abstractmethod
    def scan_samples(self, annotation_files: AnnotationFiles) -> SourceScan:
        """Lists every image without decoding it.

        A source that holds its own targets adds them as raw columns. If the scan has no target, the annotation
        parsers find one afterwards.
        """

    @abstractmethod
    def read_images(self, samples: SampleTable) -> Iterable[ImageData]:
        """Returns one item for each of `samples`. A failing disk or object store raises `OSError`."""

    @abstractmethod
    def relocate_paths(self, relocate_path: Callable[[str], str]) -> Source:
        """Returns the source for a cluster's workers, with `relocate_path` applied to each path that they read."""


@dataclass(frozen=True)
class SourceCandidate:
    """A file, a directory or a pattern whose kind of source is being detected."""

    path: str
    head: bytes | None  # a file's first `HEAD_BYTES` bytes; None for a directory or a pattern
    settings: Settings
    scratch_directory: str  # a local directory for what must be unpacked
    content_version: str | None = None  # of an archive or a download, whose unpacked files' times mean nothing
    is_pattern: bool = False  # nothing has that path, but it may match files

    @functools.cached_property
    def tree(self) -> DirectoryTree:
        return DirectoryTree(self.path, self.settings.exclude, self.settings.output)

    @functools.cached_property
    def top_levels(self) -> TopLevelScan:
        return self.tree.scan_top_levels()
