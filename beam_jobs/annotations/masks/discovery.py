"""Tells from their paths which image files are masks. `paths` always holds both the images and the masks."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from beam_jobs import name_patterns
from beam_jobs.annotations import sidecars
from beam_jobs.annotations.directory_layout import get_basename, get_parent
from beam_jobs.annotations.sidecars import get_directory_key, get_stem, is_within
from schemas.errors import AmbiguousInputError, Interpretation, format_list

_MASK_SUFFIX = re.compile(r"[-_ .](?:mask|seg|segmentation|gt|label)(?:[-_ ]?\d+)?\.\w+$", re.IGNORECASE | re.MULTILINE)
_IMAGE_DIRECTORY_NAME = re.compile(r"(jpeg ?)?(images?|imgs?|photos?|pictures?)", re.IGNORECASE)
_INSTANCE_DIRECTORY = re.compile(r"(^|/)(SegmentationObject|panoptic_\w+)(/|$)", re.IGNORECASE)  # of VOC and COCO
_CITYSCAPES_INSTANCE_SUFFIXES = ("_instanceIds.png", "_instanceTrainIds.png")
_CITYSCAPES_CLASS_SUFFIXES = ("_labelIds.png", "_labelTrainIds.png")
_CITYSCAPES_COLOR_SUFFIX = "_color.png"


def find_instance_masks(paths: Sequence[str]) -> list[str]:
    """Returns the masks whose pixels stand for objects and not for classes, as VOC, COCO and Cityscapes name them."""
    directories = set(filter(_INSTANCE_DIRECTORY.search, set(map(get_parent, paths))))
    return [
        path
        for path in paths
        if path.endswith(_CITYSCAPES_INSTANCE_SUFFIXES) or (directories and get_parent(path) in directories)
    ]


def find_color_previews(paths: Sequence[str]) -> list[str]:
    """Returns the color renderings that Cityscapes has beside its class masks."""
    prefixes = {path.rpartition("_")[0] for path in paths if path.endswith(_CITYSCAPES_CLASS_SUFFIXES)}
    if not prefixes:
        return []
    return [path for path in paths if path.removesuffix(_CITYSCAPES_COLOR_SUFFIX) in prefixes]


def find_masks_by_directory(paths: Sequence[str], class_names: Collection[str] = ()) -> dict[str, list[str]]:
    """Returns the files of each mask directory, such as `masks` beside `images`, in which some file matches an image.

    A directory whose name is among `class_names`, those of `--classes`, is no mask directory.
    """
    mask_roots = {directory: _find_mask_root(directory, class_names) for directory in set(map(get_parent, paths))}
    if not any(mask_roots.values()):
        return {}
    paths_by_root = defaultdict(list)
    for path in paths:
        paths_by_root[mask_roots[get_parent(path)]].append(path)
    matcher = sidecars.SidecarMatcher(paths_by_root.pop("", []), allows_suffixes=True)

    def has_image(path: str) -> bool:
        return get_directory_key(get_parent(path)) in matcher.directory_keys and bool(matcher.find_candidates(path))

    return {root: mask_paths for root, mask_paths in paths_by_root.items() if any(map(has_image, mask_paths))}


def _find_mask_root(directory: str, class_names: Collection[str]) -> str:
    """Returns `directory` or its nearest parent whose name only says "masks" and perhaps a split, or else ""."""
    while directory:
        name = get_basename(directory)
        name_key = get_directory_key(name)
        has_mask_word = any(map(sidecars.MASK_WORD.fullmatch, sidecars.split_path_words(name)))
        if has_mask_word and name not in class_names and name_key in ("", sidecars.find_directory_split(name)):
            return directory
        if not name_key:
            break  # its name gives it another role, as `images` does
        directory = get_parent(directory)
    return ""


def _strip_mask_suffixes(paths: Sequence[str]) -> dict[str, str]:
    """Maps each path with a mask suffix to the part before it: `a/7_mask.png` to `a/7`."""
    if not _MASK_SUFFIX.search("\n".join(paths)):  # one search is much faster, and most sources have no such path
        return {}
    return {path: path[: match.start()] for path in paths if (match := _MASK_SUFFIX.search(path))}


def find_masks_by_suffix(paths: Sequence[str]) -> list[str]:
    """Returns all paths with a mask suffix, if one lies beside its image, as `7_mask.png` beside `7.jpg`."""
    prefixes_by_path = _strip_mask_suffixes(paths)
    if not prefixes_by_path:
        return []
    has_pair = not {os.path.splitext(path)[0] for path in paths}.isdisjoint(prefixes_by_path.values())
    return list(prefixes_by_path) if has_pair else []


def _find_masks_by_extension(paths: Sequence[str]) -> list[str]:
    """Returns all PNG files, if one lies beside an image of another format, as `7.png` beside `7.jpg`."""
    png_paths = dict.fromkeys(path for path in paths if path.lower().endswith(".png"))
    if not png_paths:
        return []
    other_prefixes = {path.rpartition(".")[0] for path in paths if path not in png_paths}
    has_pair = any(path.rpartition(".")[0] in other_prefixes for path in png_paths)
    return list(png_paths) if has_pair else []


def find_masks_within(directory: str, paths: Sequence[str]) -> list[str]:
    """Returns the masks in a directory that `--masks` names. That directory may hold their images too."""
    inner_paths = [path for path in paths if is_within(path, directory)]
    mask_paths = set(_strip_mask_suffixes(inner_paths)).union(*find_masks_by_directory(inner_paths).values())
    return sorted(mask_paths) or _find_masks_by_extension(inner_paths) or inner_paths


def check_no_unread_masks(
    paths: Sequence[str], directories: Collection[str], source_name: str, class_names: Collection[str]
) -> None:
    """Raises `AmbiguousInputError` if files that may be masks are about to become classification records.

    This takes less evidence than storing them as masks does. `directories` are all that have an image below them, and
    `class_names` are those of `--classes`.
    """
    companion_directory = _find_companion_directory(paths, directories, class_names)
    if companion_directory is not None:
        globs = [get_basename(companion_directory)]
    else:
        globs = _find_suffix_globs(paths, class_names)
    if not globs and not class_names:
        globs = _find_extension_globs(paths)
    if globs:
        raise AmbiguousInputError(
            f"{source_name} is ambiguous: {format_list(globs)} may be masks of the other images, or images themselves.",
            [
                Interpretation("masks", ["--masks", companion_directory or source_name]),
                Interpretation.from_option("the other images alone", "--exclude", globs),
                Interpretation("classes, listed in a file", ["--classes", "FILE"]),
            ],
            "masks_or_images",
        )


def _find_companion_directory(
    paths: Sequence[str], directories: Collection[str], class_names: Collection[str]
) -> str | None:
    """Returns a directory such as `masks_v2` or `thumbnails` beside `images`, or whose stems all occur outside it."""
    for directory in directories:
        annotation_word = name_patterns.find_annotation_word(directory)
        if not annotation_word or get_basename(directory) in class_names:
            continue
        parent = get_parent(directory)
        sibling_names = [
            get_basename(other) for other in directories if get_parent(other) == parent and other != directory
        ]
        if not sibling_names or any(annotation_word in name.lower() for name in sibling_names):
            continue  # `mask` beside `no_mask` is a class
        inner_stems = {get_stem(path) for path in paths if is_within(path, directory)}
        outer_stems = {get_stem(path) for path in paths if not is_within(path, directory)}
        if any(map(_IMAGE_DIRECTORY_NAME.fullmatch, sibling_names)) or inner_stems <= outer_stems:
            return directory
    return None


def _find_suffix_globs(paths: Sequence[str], class_names: Collection[str]) -> list[str]:
    """Returns globs such as `*_mask.png` for the files with a mask suffix whose image is in any directory."""
    prefixes_by_path = _strip_mask_suffixes(paths)
    if not prefixes_by_path:
        return []
    stems = set(map(get_stem, paths))
    mask_paths = find_masks_by_suffix(paths) or [
        path
        for path, prefix in prefixes_by_path.items()
        if get_basename(prefix) in stems and get_basename(get_parent(path)) not in class_names
    ]
    suffixes = {path.removeprefix(prefixes_by_path[path]) for path in mask_paths}
    return sorted({"*" + re.sub(r"\d+", "*", suffix) for suffix in suffixes})


def _find_extension_globs(paths: Sequence[str]) -> list[str]:
    """Returns globs such as `*.png` if there are several images, and each has a PNG file of the same stem beside it."""
    mask_paths = _find_masks_by_extension(paths)
    if len(mask_paths) < 2 or 2 * len(mask_paths) != len(paths):
        return []
    if len({path.rpartition(".")[0] for path in paths}) != len(mask_paths):
        return []
    return sorted({"*" + os.path.splitext(path)[1] for path in mask_paths})
