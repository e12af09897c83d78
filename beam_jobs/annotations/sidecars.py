"""Finds annotation files, and matches sidecar files to their images.

A sidecar annotates one image and is named like it: a mask, a VOC XML file or a YOLO label file. Sidecars do not say
which split they are in, so this module also finds the split lists that Pascal VOC keeps beside them in `ImageSets`.
"""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from beam_jobs import name_patterns
from beam_jobs.annotations.context import AnnotationContext, AnnotationFile
from beam_jobs.annotations.directory_layout import get_basename, get_parent
from beam_jobs.annotations.source_splits import DeclaredSplit
from beam_jobs.annotations.tables.matching import FileIndex
from beam_jobs.source_scan import SourceScan
from schemas.errors import AmbiguousInputError, Interpretation, TfshardError, format_list
from schemas.storage import files

# A role word says what kind of file a path holds, such as `images` or `gt`, and not which sample it belongs to.
MASK_WORD = re.compile(r"(mask|label|trimap|segmentation|annotation|annot|ann|groundtruth|truth|gt)s?")
_ROLE_WORD = re.compile(
    rf"{MASK_WORD.pattern}|(jpeg|png)?(image|img|photo|picture|frame)s?|xmls?|class|ground|dir|hq|original|raw|rgb"
)
_SPLIT_PREFIX = re.compile(rf"\b(train|val|valid|test)(?=(?:{_ROLE_WORD.pattern})\b)")  # as in SegNet's `trainannot`
_CITYSCAPES_ROLE_WORDS = {
    re.compile(r"leftImg(8|16)bit"): "image",
    re.compile(r"gt(Fine|Coarse)(_label(Train)?Ids|_color)?"): "mask",
}
_STEM_SUFFIX_START = re.compile(r"[-_ .](?=[^\W\d_])")  # a separator before a letter, so `7_1` is not 7 with a suffix
_NUMBER_START = re.compile(r"(?<=\D)(?=\d)")
_HIDDEN_PATH = re.compile(r"(^|/)\.")


def get_stem(path: str) -> str:
    """Returns the file name without its directory and its last extension."""
    basename = get_basename(path)
    return basename.rpartition(".")[0] or basename


def is_within(path: str, directory: str) -> bool:
    """Returns whether `path` is below `directory` at any depth. The empty `directory` is the source's root."""
    return not directory or path.startswith(directory + "/")


def split_path_words(path: str) -> list[str]:
    """Splits `path` into lowercase words, with each role word separate and in its standard form."""
    for pattern, role_word in _CITYSCAPES_ROLE_WORDS.items():
        path = pattern.sub(role_word, path)
    return _SPLIT_PREFIX.sub(r"\1 ", " ".join(name_patterns.split_words(path))).split()


def _remove_role_words(words: Iterable[str]) -> list[str]:
    return [word for word in words if not _ROLE_WORD.fullmatch(word)]


@functools.lru_cache(4096)
def get_directory_key(directory: str) -> str:
    """Returns a key that is equal for a directory of images and the directory of their sidecars.

    It consists of the path's split names and other words, without role words. `images/val` and `valid_masks` both
    have the key `validation`.
    """
    words = _remove_role_words(split_path_words(directory))
    splits = sorted(set(filter(None, map(name_patterns.parse_split_name, words))))
    other_words = [word for word in words if not name_patterns.parse_split_name(word)]
    return " ".join([*splits, *other_words])


@functools.lru_cache(4096)
def find_directory_split(directory: str) -> str | None:
    """Returns the split in the name of the innermost path component that mentions one."""
    for component in reversed(directory.split("/")):
        if split := name_patterns.find_mentioned_split(" ".join(split_path_words(component))):
            return split
    return None


def _get_stem_key(stem: str) -> str:
    """Returns `stem` without its role words, which is equal for `image_7` and `mask7`. It is never empty."""
    words = _NUMBER_START.sub(" ", " ".join(split_path_words(stem))).split()
    return " ".join(_remove_role_words(words)) or "none"


def _get_index_prefix(directory: str) -> str:
    """Returns the directory key as one path component for a `FileIndex`, which would skip an empty component."""
    return f"in {get_directory_key(directory)}/"


class SidecarMatcher:
    """Finds the image of a sidecar by its stem, and among images with the same stem by its directory key."""

    def __init__(
        self, image_paths: Sequence[str], allows_suffixes: bool = False, excluded_paths: Sequence[str] = ()
    ) -> None:
        """With `allows_suffixes`, a sidecar's stem may have more words than its image's, as `7_mask` has.

        `excluded_paths` are images that are no samples. Their sidecars are not matched to images in other directories.
        """
        self._image_paths = image_paths
        self._allows_suffixes = allows_suffixes
        directories = set(map(get_parent, [*image_paths, *excluded_paths]))
        self.directory_keys = set(map(get_directory_key, directories))
        self._name_index = FileIndex([_get_index_prefix(get_parent(path)) + get_basename(path) for path in image_paths])

    def find_image(self, sidecar_path: str) -> int | None:
        """Returns an index into `image_paths`, or None. Raises `TfshardError` if several images match."""
        indices = self.find_candidates(sidecar_path)
        if len(indices) > 1:
            raise TfshardError(
                f"{sidecar_path} matches several images: {format_list(self._image_paths[index] for index in indices)}. "
                "Put it in the same subdirectories as its image, or leave the other images out with --exclude.",
                "ambiguous_sidecar",
            )
        return indices[0] if indices else None

    def find_candidates(self, sidecar_path: str) -> Sequence[int]:
        """Returns the indices into `image_paths` of all the images that match equally well."""
        directory = get_parent(sidecar_path)
        stem = get_stem(sidecar_path)
        if indices := self._find_by_stem(stem, _get_index_prefix(directory)):
            return [index for index in indices if get_parent(self._image_paths[index]) == directory] or indices
        directory_key = get_directory_key(directory)
        if directory_key and directory_key in self.directory_keys:
            return ()  # its image is missing, and one with the same stem in another directory must not get the sidecar
        indices = self._find_by_stem(stem)
        if split := find_directory_split(directory):
            return [
                index
                for index in indices
                if find_directory_split(get_parent(self._image_paths[index])) in (split, None)
            ]
        return indices

    def _find_by_stem(self, stem: str, prefix: str = "") -> Sequence[int]:
        """Tries the whole stem, then the stem without ever longer suffixes, then the stem without role words."""
        indices = self._name_index.find_files(prefix + stem).file_indices
        if indices or not self._allows_suffixes:
            return indices
        for separator in reversed(list(_STEM_SUFFIX_START.finditer(stem))):
            if indices := self._name_index.find_files(prefix + stem[: separator.start()]).file_indices:
                return indices
        return self._stem_key_index.find_files(prefix + _get_stem_key(stem)).file_indices

    @functools.cached_property
    def _stem_key_index(self) -> FileIndex:
        return FileIndex(
            [_get_index_prefix(get_parent(path)) + _get_stem_key(get_stem(path)) for path in self._image_paths]
        )


def get_image_paths(context: AnnotationContext, scan: SourceScan | None = None) -> list[str]:
    """Returns the path that sidecars are matched against for each sample of `scan`, by default the context's."""
    return context.get_match_paths((scan or context.scan).samples.ids.tolist())


def describe_unmatched_files(paths: Sequence[str], file_kind: str) -> tuple[str, ...]:
    """Returns a note about the sidecars that match no image, if there are any. `file_kind` is a plural noun."""
    if not paths:
        return ()
    return (f"{len(paths):,} {file_kind} have no image, or an excluded one: {format_list(paths)}",)


def find_by_suffix(suffixes: str | tuple[str, ...], context: AnnotationContext) -> list[str]:
    """Returns the paths of the source's non-image files that end in one of the lowercase `suffixes`."""
    return [path for path in context.scan.auxiliary_files.files if path.lower().endswith(suffixes)]


def walk_external_directory(directory: AnnotationFile) -> list[files.FileInfo]:
    """Lists a directory outside the source recursively, without hidden files. Names are relative to `directory`."""
    return sorted(entry for entry in files.walk_files(directory.read_path) if not _HIDDEN_PATH.search(entry.name))


def list_annotation_files(
    directory: AnnotationFile, suffixes: tuple[str, ...], context: AnnotationContext
) -> dict[str, AnnotationFile]:
    """Returns the files below `directory` that end in one of `suffixes`, by the paths that `SidecarMatcher` takes.

    Those paths are relative to the source, or to `directory` if that is outside the source.
    """
    if directory.source_path is not None:
        paths = [path for path in find_by_suffix(suffixes, context) if is_within(path, directory.source_path)]
        return {path: context.get_source_file(path) for path in paths}
    paths = [entry.name for entry in walk_external_directory(directory) if entry.name.lower().endswith(suffixes)]
    return {
        path: AnnotationFile(
            files.join_path(directory.display_path, path), files.join_path(directory.read_path, path), None
        )
        for path in paths
    }


def select_sidecars(
    files_by_path: Mapping[str, AnnotationFile], context: AnnotationContext
) -> dict[str, AnnotationFile]:
    """Returns the files that have the stem of an image. It reads none, because there may be a million."""
    if not files_by_path:
        return {}
    image_stems = set(map(get_stem, get_image_paths(context)))
    return {path: file for path, file in files_by_path.items() if get_stem(path) in image_stems}


def list_multi_image_files(
    directory: AnnotationFile, suffixes: tuple[str, ...], context: AnnotationContext
) -> list[AnnotationFile]:
    """Returns the files of `list_annotation_files` that are no sidecars, and so may annotate many images."""
    files_by_path = list_annotation_files(directory, suffixes, context)
    paths = files_by_path.keys() - select_sidecars(files_by_path, context).keys()
    return [files_by_path[path] for path in sorted(paths)]


def read_sidecars(
    locations: Sequence[AnnotationFile], suffixes: tuple[str, ...], context: AnnotationContext
) -> Iterator[tuple[str, bytes]]:
    """Yields the path and content of each file with one of `suffixes`. Each location is a file or a directory."""
    paths_by_read_path: dict[str, str] = {}  # so a file that is in several locations is read once
    for location in locations:
        if location.display_path.lower().endswith(suffixes):
            files_by_path = {location.name: location}
        else:
            files_by_path = list_annotation_files(location, suffixes, context)
        paths_by_read_path |= {file.read_path: path for path, file in files_by_path.items()}
    contents = files.map_paths(files.read_bytes, list(paths_by_read_path))
    return zip(paths_by_read_path.values(), contents, strict=True)


def check_class_lists_agree(distinct_lists: Collection[AnnotationFile], context: AnnotationContext) -> None:
    """Takes one file for each distinct class list in the source. Raises `AmbiguousInputError` if there are several."""
    if len(distinct_lists) > 1:
        raise AmbiguousInputError(
            f"{context.source_name} has class lists that differ.",
            [Interpretation("", ["--classes", file.option_value]) for file in distinct_lists],
            "conflicting_class_lists",
        )


def find_image_sets(task_directory: str, context: AnnotationContext) -> list[DeclaredSplit]:
    """Returns VOC's split lists, such as `train.txt`, in `ImageSets` or in its subdirectory `task_directory`."""
    directory_pattern = re.compile(rf"(^|/)ImageSets(/{task_directory})?$", re.IGNORECASE)
    lists_by_directory: dict[str, dict[str, str]] = defaultdict(dict)
    for path in find_by_suffix(".txt", context):
        if directory_pattern.search(get_parent(path)):
            lists_by_directory[get_parent(path)][get_stem(path).lower()] = path
    declared_splits = []
    for paths_by_stem in lists_by_directory.values():
        # A list whose name has several words, such as `cat_train`, is for one class.
        splits_by_path = {
            path: name_patterns.parse_split_name(stem) for stem, path in paths_by_stem.items() if stem.isalpha()
        }
        if "trainval" in paths_by_stem and "train" not in splits_by_path.values():
            splits_by_path[paths_by_stem["trainval"]] = "train"
        declared_splits += [
            DeclaredSplit(split, context.get_source_file(path)) for path, split in splits_by_path.items() if split
        ]
    return declared_splits


def is_partially_annotated(task_directory: str, sidecar_count: int, context: AnnotationContext) -> bool:
    """Returns whether the sidecars or the `ImageSets` lists cover only some images, as in the VOC devkit.

    Such a source needs `--only-listed`.
    """
    if sidecar_count < len(context.scan.samples):
        return True
    split_lists = [file for _, file in find_image_sets(task_directory, context) if isinstance(file, AnnotationFile)]
    if not split_lists:
        return False
    listed_stems = {stem for file in split_lists for stem in os.fsdecode(files.read_bytes(file.read_path)).split()}
    return not listed_stems.issuperset(map(get_stem, get_image_paths(context)))
