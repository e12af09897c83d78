"""Detects whether a file or a directory is a source of arrays, and in which format."""

import dataclasses
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from beam_jobs.diagnostics import Diagnostics
from beam_jobs.settings import Settings
from beam_jobs.sources.arrays import cifar, idx, npz
from beam_jobs.sources.arrays.model import ArrayContext, ArrayDataset
from beam_jobs.sources.arrays.source import IMAGE_BESIDE_ARRAYS, ArraySource, NpyDirectorySource, get_hwc_axes
from beam_jobs.sources.base import HEAD_BYTES, Source, SourceCandidate
from beam_jobs.sources.directory_tree import is_system_file
from schemas.errors import AmbiguousInputError, Interpretation, TfshardError, UsageError, format_list
from schemas.storage import files

_MAX_SAMPLED_HEADERS = 20
_MAX_SUGGESTED_EXCLUDES = 20


@dataclass(frozen=True)
class ArrayFormat:
    matches_file: Callable[[str, bytes], bool]  # takes a file's name and its first bytes
    parse_files: Callable[[list[str], ArrayContext], ArrayDataset]  # takes the names of the matching files
    uses_sibling_files: bool = True  # whether a single file may have its labels or class names in other files


# A file has the first format that matches it.
ARRAY_FORMATS = [
    ArrayFormat(npz.is_numpy_file, npz.parse_numpy_files, uses_sibling_files=False),
    ArrayFormat(idx.is_idx_file, idx.parse_idx_files),
    ArrayFormat(cifar.is_binary_batch, cifar.parse_binary_batches),
    ArrayFormat(cifar.is_pickled_batch, cifar.parse_pickled_batches),
]


def detect_array_format(name: str, head: bytes) -> ArrayFormat | None:
    """Returns the format of the file with this name and these first bytes, or None if it is no array file."""
    return next((array_format for array_format in ARRAY_FORMATS if array_format.matches_file(name, head)), None)


def detect_npy_directory(candidate: SourceCandidate) -> Source | None:
    """Returns a source for a directory that has more `.npy` files than image files, with one image in each."""
    if candidate.head is not None or candidate.settings.keys:
        return None
    top_levels = candidate.top_levels
    paths = [files.join_path(candidate.path, name) for name in top_levels.other_files if name.endswith(".npy")]
    if len(paths) < 2 or len(paths) <= top_levels.image_count:
        return None
    sampled_paths = paths[:: len(paths) // _MAX_SAMPLED_HEADERS + 1]
    headers = [header for path in sampled_paths if (header := npz.parse_npy_header(_read_head(path)))]
    if not headers or not all(header.is_numeric and get_hwc_axes(header.shape) for header in headers):
        return None
    return NpyDirectorySource.from_header(candidate, headers[0], paths[0])


def detect_arrays(candidate: SourceCandidate) -> Source | None:
    """Returns a source for a file or a directory of files in which each row of an array is an image."""
    if candidate.head is None:
        return _detect_array_directory(candidate)
    directory, name = os.path.split(candidate.path)
    array_format = detect_array_format(name, candidate.head)
    if array_format is None:
        return None
    # The directory is listed only if necessary, because that may not be permitted.
    siblings = files.scan_directory(directory, with_sizes=False) if array_format.uses_sibling_files else []
    sibling_names = sorted(entry.name for entry in siblings if entry.kind == "file" and not is_system_file(entry.name))
    arrays = _parse_files(array_format, [name], ArrayContext(directory, sibling_names, candidate))
    return ArraySource.from_arrays(arrays, directory, candidate.settings)


def _detect_array_directory(candidate: SourceCandidate) -> Source | None:
    settings = candidate.settings
    names = candidate.top_levels.other_files
    has_image_files = candidate.top_levels.image_count > 0
    if has_image_files and _has_image_file_options(settings):
        return None
    heads = files.map_paths(_read_head, [files.join_path(candidate.path, name) for name in names])
    formats_by_name = {
        name: array_format
        for name, head in zip(names, heads, strict=True)
        if (array_format := detect_array_format(name, head))
    }
    if not formats_by_name:
        return None

    array_names = list(formats_by_name)
    context = ArrayContext(candidate.path, names, candidate)
    try:
        arrays = _parse_files(_get_common_format(formats_by_name, candidate.path), array_names, context)
    except TfshardError:
        if has_image_files and not settings.keys:
            return None  # the arrays are something else, such as the weights of a model
        raise

    diagnostics = Diagnostics()
    image_paths: list[str] = []
    for directory in candidate.tree.walk_directories():
        image_paths += [entry.name for entry in directory.images]
        unused_names = [entry.name for entry in directory.other_files if entry.name not in context.used_names]
        diagnostics += Diagnostics.from_ignored_paths({**directory.ignored_paths, "not an array": unused_names})
    # Up to one image for each array file is assumed to be a preview.
    if len(image_paths) > len(array_names) and not settings.keys:
        raise _make_images_or_arrays_error(candidate.path, image_paths, array_names)
    diagnostics += Diagnostics.from_ignored_paths({IMAGE_BESIDE_ARRAYS: image_paths})
    return ArraySource.from_arrays(arrays.with_diagnostics(diagnostics), candidate.path, settings)


def _read_head(path: str) -> bytes:
    return files.read_bytes(path, 0, HEAD_BYTES)


def _has_image_file_options(settings: Settings) -> bool:
    """Returns whether an option is set that labels or splits image files, and so cannot apply to arrays."""
    return bool(settings.annotation_paths or settings.label_pattern or settings.split or settings.columns)


def _parse_files(array_format: ArrayFormat, names: list[str], context: ArrayContext) -> ArrayDataset:
    settings = context.candidate.settings
    if _has_image_file_options(settings):
        raise UsageError(
            f"The annotation options and --split apply to image files, but {names[0]} contains arrays.",
            "inapplicable_option",
        )
    for option_value in settings.keys:
        if not option_value.split:
            raise UsageError(
                f"For arrays, --keys must start with train=, validation= or test=, got {option_value.value!r}.",
                "invalid_keys",
            )
    arrays = array_format.parse_files(names, context)
    return dataclasses.replace(arrays, remote_urls=context.remote_urls)


def _get_common_format(formats_by_name: dict[str, ArrayFormat], directory: str) -> ArrayFormat:
    """Returns the format of all the files. Raises `AmbiguousInputError` if they have different formats."""
    example_names = {array_format: name for name, array_format in formats_by_name.items()}
    if len(example_names) == 1:
        return next(iter(example_names))
    interpretations = [
        _suggest_excludes(
            f"the format of {example_name}",
            (name for name, array_format in formats_by_name.items() if array_format is not kept_format),
        )
        for kept_format, example_name in example_names.items()
    ]
    raise AmbiguousInputError(
        f"{directory} contains arrays in several formats: {format_list(example_names.values())}.",
        interpretations,
        "mixed_array_formats",
    )


def _make_images_or_arrays_error(directory: str, image_paths: list[str], array_names: list[str]) -> AmbiguousInputError:
    image_globs = sorted({"*" + os.path.splitext(path)[1] if "." in path else path for path in image_paths})
    return AmbiguousInputError(
        f"{directory} contains both {len(image_paths):,} image files and the arrays in {format_list(array_names)}.",
        [_suggest_excludes("the image files", array_names), _suggest_excludes("the arrays", image_globs)],
        "images_or_arrays",
    )


def _suggest_excludes(description: str, globs: Iterable[str]) -> Interpretation:
    return Interpretation.from_option(description, "--exclude", list(globs)[:_MAX_SUGGESTED_EXCLUDES])
