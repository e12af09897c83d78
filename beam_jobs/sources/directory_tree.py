"""Walks a directory tree, following links, and classifies its files as images, other files or ignored files."""

import fnmatch
import operator
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from beam_jobs import name_patterns
from schemas import record_files
from schemas.errors import format_list
from schemas.images.codecs import signatures
from schemas.storage import files
from schemas.storage.files import FileInfo

# Reasons to ignore a file. They are keys of `ignored` in the report.
EXCLUDED = "excluded"
_SYSTEM_FILE = "hidden or system file"
_REASONS_BY_FILE_KIND = {"directory": "link that loops", "other": "not a regular file"}

_MAX_INCIDENTAL_IMAGES = 20  # a source of another kind may contain this many images, such as figures in its README
_SYSTEM_FILE_PATTERN = re.compile(
    r"\..*|__MACOSX|__pycache__|@eaDir|\$RECYCLE\.BIN|System Volume Information|lost\+found"
    r"|(eh)?thumbs\.db|desktop\.ini|Icon\r|.*:(Zone\.Identifier|encryptable)",
    re.IGNORECASE | re.DOTALL,
)


@dataclass(frozen=True)
class DirectoryEntries:
    """The files directly inside one directory. Their names are paths relative to the root of the tree."""

    path: str
    images: list[FileInfo] = field(default_factory=list)
    other_files: list[FileInfo] = field(default_factory=list)
    ignored_paths: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by reason


class TopLevelScan(NamedTuple):
    """A partial scan that is enough to detect the kind of source. It ends once the tree is clearly one of images."""

    other_files: list[str]
    image_count: int  # the number of image files seen


class _PendingDirectory(NamedTuple):
    """A directory that the walk has yet to scan."""

    path: str
    real_paths: tuple[str, ...]  # of each directory that the walk left through a link, then of this directory


def is_system_file(name: str) -> bool:
    """Returns whether `name` is hidden, or is one that operating systems and tools create, such as `Thumbs.db`."""
    return _SYSTEM_FILE_PATTERN.fullmatch(name) is not None


def compile_glob(glob: str, root: str) -> Callable[[str], object]:
    """Returns a function that tests whether a path relative to `root` matches `glob`, as a pattern or literally.

    A glob matches a whole path or its trailing components, so `*.gif` and `masks` match at any depth. A glob that
    starts with `./` matches only from the root.
    """
    relative_glob = glob.removeprefix(root + "/").removeprefix("./").removeprefix("**/").strip("/")
    pattern = rf"(?:{fnmatch.translate(relative_glob)}|{re.escape(relative_glob)}\Z)"
    if glob.startswith("./"):
        # `*` also matches `/`, so a lookahead fixes the depth.
        depth = relative_glob.count("/")
        return re.compile(rf"(?=[^/]*(?:/[^/]*){{{depth}}}\Z){pattern}").match
    return re.compile(rf"(?s:.*/)?{pattern}").match


class DirectoryTree:
    """A local or remote directory tree. Paths are relative to `root` and use `/`; the root's path is empty."""

    def __init__(self, root: str, exclude_globs: Sequence[str], output_directory: str) -> None:
        self.root = root
        # The walk skips the output directory, unless the tree is an extracted copy of a source, which lies inside it.
        self._skipped_output = (
            None if files.is_within(root, output_directory) else files.get_real_path(output_directory)
        )
        self._exclude_matchers = {glob: compile_glob(glob, root) for glob in exclude_globs}
        self._unmatched_globs = list(exclude_globs)

    def scan_top_levels(self) -> TopLevelScan:
        other_files: list[str] = []
        image_count = 0
        for directory in self.walk_directories(list_ignored=False, with_sizes=False):
            other_files += [entry.name for entry in directory.other_files]
            image_count += len(directory.images)
            if image_count > _MAX_INCIDENTAL_IMAGES:
                break
        return TopLevelScan(other_files, image_count)

    def walk_directories(self, list_ignored: bool = True, with_sizes: bool = True) -> Iterator[DirectoryEntries]:
        """Yields each directory before its subdirectories, in order of name.

        Without `list_ignored`, excluded files and system files are not reported, which saves walking the directories
        among them. Without `with_sizes`, local files have no size or version, which saves a system call for each.
        """
        stack = [_PendingDirectory("", (files.get_real_path(self.root),))]
        while stack:
            directory, subdirectories = self._scan_directory(stack.pop(), list_ignored, with_sizes)
            stack += reversed(subdirectories)
            yield directory

    def get_exclusion_reason(self, path: str) -> str | None:
        """Returns `EXCLUDED` if an `--exclude` glob matches `path`, and records that the glob was used."""
        for glob, matcher in self._exclude_matchers.items():
            if matcher(path):
                self._unmatched_globs = [other_glob for other_glob in self._unmatched_globs if other_glob != glob]
                return EXCLUDED
        return None

    def get_notes(self) -> tuple[str, ...]:
        """Returns a warning about the `--exclude` globs that have matched nothing so far."""
        if not self._unmatched_globs:
            return ()
        return (f"--exclude matched nothing: {format_list(self._unmatched_globs)}",)

    def get_output_ancestors(self) -> set[str]:
        """Returns the directories of the tree that contain the output directory. They need not contain images."""
        real_root = files.get_real_path(self.root)
        if not (self._skipped_output and files.is_within(self._skipped_output, real_root)):
            return set()
        components = self._skipped_output[len(real_root) + 1 :].replace(os.sep, "/").split("/")
        return {"/".join(components[:depth]) for depth in range(len(components))}

    def _scan_directory(
        self, pending: _PendingDirectory, list_ignored: bool, with_sizes: bool
    ) -> tuple[DirectoryEntries, list[_PendingDirectory]]:
        """Returns the classified files of one directory, and its subdirectories."""
        directory = DirectoryEntries(pending.path)
        subdirectories = []
        unclassified_files = []
        prefix = f"{pending.path}/" if pending.path else ""
        entries = files.scan_directory(files.join_path(self.root, pending.path), with_sizes, prefix)
        for entry in sorted(entries, key=operator.attrgetter("name")):
            name = entry.name[len(prefix) :]
            subdirectory = _resolve_subdirectory(pending, name, entry) if entry.kind == "directory" else None
            if subdirectory and subdirectory.real_paths[-1] == self._skipped_output:
                continue
            reason = _SYSTEM_FILE if _SYSTEM_FILE_PATTERN.fullmatch(name) else self.get_exclusion_reason(entry.name)
            if reason:
                if list_ignored:
                    directory.ignored_paths[reason] += self._list_ignored_files(entry)
            elif entry.kind in ("file", "broken link") and name_patterns.is_image_name(name):
                directory.images.append(entry)
            elif entry.kind == "file":
                if name.endswith(".npy") or record_files.has_tfrecord_name(name):
                    directory.other_files.append(entry)
                else:
                    unclassified_files.append(entry)
            elif subdirectory:
                subdirectories.append(subdirectory)
            else:
                directory.ignored_paths[_REASONS_BY_FILE_KIND.get(entry.kind, entry.kind)].append(entry.name)

        # A file whose name does not indicate its type is classified by its first bytes.
        paths = [files.join_path(self.root, entry.name) for entry in unclassified_files]
        for entry, is_image in zip(unclassified_files, files.map_paths(_has_image_signature, paths), strict=True):
            if is_image:
                directory.images.append(entry)
            else:
                directory.other_files.append(entry)
        return directory, subdirectories

    def _list_ignored_files(self, entry: FileInfo) -> list[str]:
        """Returns the paths of the files below an ignored directory, or the path of an ignored file or link."""
        if entry.kind != "directory" or entry.is_link:
            return [entry.name]
        try:
            descendants = files.walk_files(files.join_path(self.root, entry.name))
            return sorted(f"{entry.name}/{descendant.name}" for descendant in descendants)
        except PermissionError:
            return [entry.name + "/"]  # `--exclude` is the remedy for an unreadable directory, so it must not fail


def _resolve_subdirectory(parent: _PendingDirectory, name: str, entry: FileInfo) -> _PendingDirectory | None:
    """Returns the subdirectory `name` of `parent`, or None if it is a link that would make the walk loop."""
    *link_origins, real_parent = parent.real_paths
    path = files.join_path(real_parent, name)
    if not entry.is_link:
        return _PendingDirectory(entry.name, (*link_origins, path))
    target = files.get_real_path(path)
    if any(files.is_within(real_path, target) for real_path in parent.real_paths):
        return None
    return _PendingDirectory(entry.name, (*parent.real_paths, target))


def _has_image_signature(path: str) -> bool:
    return bool(signatures.detect_image_format(files.read_bytes(path, 0, signatures.HEAD_BYTES)))
