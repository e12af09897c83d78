"""Decides which named arrays contain images, which contain their labels, and which split each pair belongs to."""

import dataclasses
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from beam_jobs import name_patterns
from beam_jobs.diagnostics import Diagnostics
from beam_jobs.option import SplitValue
from beam_jobs.sources.arrays.model import ArrayContext, ArrayDataset, ArrayPart, ArrayView, decode_text
from schemas.errors import AmbiguousInputError, Interpretation, TfshardError, format_list
from schemas.naming import SPLITS

_IMAGE_WORDS = {"x", "image", "images", "img", "imgs", "data", "pixels", "features", "inputs"}
_LABEL_WORDS = {"y", "label", "labels", "lbl", "lbls", "target", "targets", "class", "classes"}
_FORMAT_WORDS = {"npz", "npy", "gz", "ubyte", "idx1", "idx2", "idx3", "idx4"}
_GENERIC_WORDS = {*_IMAGE_WORDS, *_LABEL_WORDS, *_FORMAT_WORDS, "idx"}
_CLASS_LIST_KEY_PATTERN = re.compile(r"(list_)?((class|label|target)_?names|classes)", re.IGNORECASE)
_MIN_ROW_INDEX_LENGTH = 4  # fewer consecutive integers may be labels by coincidence
_MAX_INTERPRETATIONS = 6


@dataclass(frozen=True, eq=False)
class NamedArray:
    """An array whose role is not known yet. Its string form, `file:key`, identifies it for `--keys`."""

    file_name: str
    key: str  # empty if the file contains a single array
    view: ArrayView | None  # None if the elements are neither numbers nor text

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape if self.view else ()

    @property
    def is_text(self) -> bool:
        return self.view is not None and self.view.is_text

    @property
    def is_class_list(self) -> bool:
        return self.is_text and len(self.shape) == 1 and _CLASS_LIST_KEY_PATTERN.fullmatch(self.key) is not None

    @cached_property
    def words(self) -> set[str]:
        """The words that may indicate the role: those of the key, or of the file name if the key is NumPy's default."""
        has_default_key = re.fullmatch(r"(arr_\d+)?", self.key)
        name = os.path.basename(self.file_name) if has_default_key else self.key
        return set(name_patterns.remove_split_words(name)) - _FORMAT_WORDS

    @cached_property
    def split(self) -> str | None:
        """The split that the key mentions, or else the file name, or else the directory."""
        names = (self.key, os.path.basename(self.file_name), os.path.dirname(self.file_name))
        return next(filter(None, map(name_patterns.find_mentioned_split, names)), None)

    @property
    def dataset_name(self) -> str:
        """The words of the file's path other than a split, a role, a format and a batch number."""
        words = (word.strip("0123456789") for word in name_patterns.remove_split_words(self.file_name))
        return " ".join(word for word in words if word and word not in _GENERIC_WORDS)

    def __str__(self) -> str:
        return f"{self.file_name}:{self.key}" if self.key else self.file_name


class _Pair(NamedTuple):
    split: str
    images: NamedArray
    labels: NamedArray | None

    def format_keys(self) -> str:
        """Returns the value of `--keys` that specifies this pair."""
        return f"{self.split}={self.images},{self.labels}" if self.labels else f"{self.split}={self.images}"

    def __str__(self) -> str:
        description = f"{self.images} is {self.split}"
        return f"{description} with the labels {self.labels}" if self.labels else description


def pair_arrays(arrays: list[NamedArray], context: ArrayContext, format_name: str) -> ArrayDataset:
    """Pairs images with labels as `--keys` specifies, or else by the names and shapes of `arrays`."""
    settings = context.candidate.settings
    pairs = _parse_explicit_pairs(settings.keys, arrays) if settings.keys else _infer_pairs(arrays, settings.target)

    has_text_labels = any(pair.labels and pair.labels.is_text for pair in pairs)
    class_lists = [] if has_text_labels else [array for array in arrays if array.is_class_list]
    class_names = _read_class_names(class_lists)

    used_arrays = {*class_lists, *(pair.images for pair in pairs), *(pair.labels for pair in pairs)}
    unused_arrays = [array for array in arrays if array not in used_arrays]
    diagnostics = Diagnostics(
        layout=(f"{format_name}: {format_list(pairs, 6)}",),
        notes=(f"These arrays were not used: {format_list(unused_arrays)}",) if unused_arrays else (),
    )
    parts = [_build_part(pair, _get_id_prefix(pair, pairs), arrays, context) for pair in pairs]
    return ArrayDataset(parts, diagnostics, class_names)


def _read_class_names(class_lists: list[NamedArray]) -> list[str]:
    """Returns the class names, on which all of `class_lists` must agree."""
    class_names: list[str] = []
    for array in class_lists:
        assert array.view
        names = [decode_text(value) for value in array.view.map_array().tolist()]
        if class_names and names != class_names:
            raise TfshardError(
                f"The class names in {array} differ from those in the preceding files. Save the same names in each.",
                "conflicting_class_names",
            )
        class_names = names
    return class_names


def _find_repeated[Item](items: Iterable[Item]) -> Item | None:
    """Returns the first item that occurs more than once."""
    return next((item for item, count in Counter(items).items() if count > 1), None)


def _parse_explicit_pairs(keys: Sequence[SplitValue], arrays: list[NamedArray]) -> list[_Pair]:
    """Resolves each `--keys SPLIT=IMAGES[,LABELS]`. An array may be named by its key, its file or both."""

    def find_array(name: str, option_value: SplitValue) -> NamedArray:
        matches = [array for array in arrays if name.strip() in (str(array), array.key, array.file_name)]
        if len(matches) != 1:
            problem = f"--keys {option_value}: {len(matches) or 'no'} arrays are named {name!r}"
            raise _make_pairing_error(problem, arrays, "invalid_keys")
        return matches[0]

    pairs = []
    for option_value in keys:
        images_name, _, labels_name = option_value.value.partition(",")
        images = find_array(images_name, option_value)
        labels = find_array(labels_name, option_value) if labels_name else None
        pairs.append(_Pair(option_value.split, images, labels))
    if repeated_images := _find_repeated(pair.images for pair in pairs):
        raise _make_pairing_error(f"--keys names {repeated_images} more than once", arrays, "invalid_keys")
    return pairs


def _infer_pairs(arrays: list[NamedArray], target_names: Sequence[str]) -> list[_Pair]:
    image_arrays = _find_image_arrays(arrays)
    _check_single_dataset(image_arrays)
    pairs = []
    for images in image_arrays:
        if target_names:
            labels = _find_target_array(images, arrays, target_names)
        else:
            labels = _infer_label_array(images, image_arrays, arrays)
        pairs.append(_Pair(images.split or "train", images, labels))
    if shared_labels := _find_repeated(pair.labels for pair in pairs if pair.labels):
        candidates = [pair for pair in pairs if pair.labels is shared_labels]
        problem = f"Several arrays may be the images for {shared_labels}"
        raise _make_ambiguity_error(problem, candidates, image_arrays, arrays, "ambiguous_image_array")
    return pairs


def _find_image_arrays(arrays: list[NamedArray]) -> list[NamedArray]:
    """Returns the arrays that have the shape of images. Within a split, those named like images take precedence."""
    shaped_arrays = [array for array in arrays if len(array.shape) in (3, 4) and not array.is_text]
    named_splits = {array.split for array in shaped_arrays if array.words & _IMAGE_WORDS}
    image_arrays = [array for array in shaped_arrays if array.words & _IMAGE_WORDS or array.split not in named_splits]
    if not image_arrays:
        problem = "No array has the shape of images: N x H x W, N x H x W x C or N x C x H x W"
        raise _make_pairing_error(problem, arrays, "no_image_array")

    for (file_name, split), group in _group_by_file_and_split(image_arrays).items():
        if len(group) > 1:
            candidates = [pair for images in group for pair in _list_possible_pairs(split, images, arrays)]
            problem = f"Several arrays in {file_name} may be the images"
            raise _make_ambiguity_error(problem, candidates, image_arrays, arrays, "ambiguous_image_array")

    # An array whose name mentions no split is train by default, unless another array is explicitly train.
    if {"train", None} <= {array.split for array in image_arrays}:
        images = next(array for array in image_arrays if not array.split)
        candidates = [_list_possible_pairs(split, images, arrays)[0] for split in SPLITS]
        problem = f"The name of {images} does not indicate its split"
        raise _make_ambiguity_error(problem, candidates, image_arrays, arrays, "ambiguous_array_split")
    return image_arrays


def _group_by_file_and_split(arrays: Iterable[NamedArray]) -> dict[tuple[str, str], list[NamedArray]]:
    groups = defaultdict(list)
    for array in arrays:
        groups[array.file_name, array.split or "train"].append(array)
    return groups


def _check_single_dataset(image_arrays: list[NamedArray]) -> None:
    """Raises `AmbiguousInputError` unless the image arrays of each split are batches of one dataset.

    Batches have the same image shape, and file names that differ only in numbers. A file that contains several splits
    is a dataset by itself.
    """
    arrays_per_file = Counter(array.file_name for array in image_arrays)
    for split in dict.fromkeys(array.split for array in image_arrays):
        first_arrays: dict[tuple[str, tuple[int, ...]], NamedArray] = {}  # of each dataset
        for array in image_arrays:
            if array.split == split:
                dataset_name = array.file_name if arrays_per_file[array.file_name] > 1 else array.dataset_name
                first_arrays.setdefault((dataset_name, array.shape[1:]), array)
        if len(first_arrays) > 1:
            raise _make_multiple_datasets_error(list(first_arrays.values()))


def _list_siblings(images: NamedArray, arrays: list[NamedArray]) -> list[NamedArray]:
    """Returns the other arrays of the same split as `images`: those in the same file, or if there are none, all."""
    siblings = [array for array in arrays if array is not images and array.split == images.split]
    return [array for array in siblings if array.file_name == images.file_name] or siblings


def _has_label_shape(array: NamedArray, images: NamedArray) -> bool:
    return len(array.shape) in (1, 2) and array.shape[0] == images.shape[0]


def _is_row_index(array: NamedArray) -> bool:
    """Returns whether `array` counts up in steps of 1, as row numbers do."""
    if not array.view or array.is_text or array.shape[1:] not in ((), (1,)) or array.shape[0] < _MIN_ROW_INDEX_LENGTH:
        return False
    return bool((np.diff(array.view.map_array().ravel().astype(float)) == 1).all())


def _find_target_array(images: NamedArray, arrays: list[NamedArray], target_names: Sequence[str]) -> NamedArray | None:
    """Returns the array that `--target` names for `images`. Only test images may lack one."""
    target_name = target_names[0]
    target_words = set(name_patterns.remove_split_words(target_name)) - _FORMAT_WORDS
    matches = [
        array
        for array in _list_siblings(images, arrays)
        if target_name in (array.key, str(array)) or array.words == target_words
    ]
    if len(target_names) > 1 or len(matches) > 1 or (not matches and images.split != "test"):
        problem = f"--target must name exactly one numeric array for {images}"
        raise _make_pairing_error(problem, arrays, "invalid_target_array")
    return matches[0] if matches else None


def _infer_label_array(
    images: NamedArray, image_arrays: list[NamedArray], arrays: list[NamedArray]
) -> NamedArray | None:
    """Returns the labels of `images`, or None if it is unlabelled."""
    siblings = _list_siblings(images, arrays)
    shaped_arrays = [array for array in siblings if _has_label_shape(array, images)]
    named_arrays = [array for array in siblings if array.words & _LABEL_WORDS and not array.is_class_list]
    matches = (
        [array for array in named_arrays if array in shaped_arrays]
        or named_arrays  # even with the wrong length, so that `_build_part` reports it
        or [array for array in shaped_arrays if not _is_row_index(array)]
    )
    if len(matches) > 1:
        qualifiers = images.words - _IMAGE_WORDS  # `small_images` goes with `small_labels`
        matches = [array for array in matches if array.words - _LABEL_WORDS == qualifiers] or matches
    if len(matches) == 1:
        return matches[0]
    may_have_labels = any(array.view is None or len(array.shape) in (1, 2) for array in siblings)
    if matches or (may_have_labels and images.split != "test"):
        candidates = _list_possible_pairs(images.split or "train", images, arrays)
        problem = f"It is unclear which array contains the labels of {images}"
        raise _make_ambiguity_error(problem, candidates, image_arrays, arrays, "ambiguous_label_array")
    return None


def _get_id_prefix(pair: _Pair, pairs: list[_Pair]) -> str:
    """Returns the file name for a file's only image array or its only train array, and otherwise `file:key`."""
    pairs_in_file = [other for other in pairs if other.images.file_name == pair.images.file_name]
    train_pairs = [other for other in pairs_in_file if other.split == "train"]
    return pair.images.file_name if [pair] in (pairs_in_file, train_pairs) else str(pair.images)


def _build_part(pair: _Pair, id_prefix: str, arrays: list[NamedArray], context: ArrayContext) -> ArrayPart:
    """Validates the shapes of a pair, and converts it to a part with NHWC images."""
    split, images, labels = pair
    if images.view is None or images.is_text or len(images.shape) not in (3, 4) or 0 in images.shape[1:]:
        raise _make_pairing_error(f"{images} does not have the shape of images", arrays, "invalid_image_shape")
    if labels and (not _has_label_shape(labels, images) or 0 in labels.shape[1:]):
        problem = f"{labels} does not contain one label for each of the {images.shape[0]} images in {images}"
        raise _make_pairing_error(problem, arrays, "invalid_label_shape")
    if labels and labels.is_text and labels.shape[1:] not in ((), (1,)):
        raise _make_pairing_error(f"{labels} contains several names for each image", arrays, "invalid_label_shape")
    version = f"{context.stat_file(images.file_name).version} {images.key}"
    image_view = _convert_to_nhwc(images.view, str(images))
    if labels is None:
        return ArrayPart(id_prefix, split, version, image_view, labels=None)
    return ArrayPart(id_prefix, split, version, image_view, labels.view, labels_key=labels.key or labels.file_name)


def _convert_to_nhwc(view: ArrayView, array_name: str) -> ArrayView:
    """Returns an NHWC view of NHW, NHWC or NCHW images.

    The channel axis is the one of size 1 or 3, or else one of size at most 4, or else the one that leaves the images
    square, or else the last if it is the smallest.
    """
    if len(view.shape) == 3:
        item_size = np.dtype(view.dtype).itemsize
        return dataclasses.replace(view, shape=(*view.shape, 1), strides=(*view.strides, item_size))
    _, first_size, middle_size, last_size = view.shape
    if last_size in (1, 3) or (last_size <= 4 and first_size not in (1, 3)):
        return view
    if first_size > 4 and first_size == middle_size:
        return view
    if first_size <= 4 or middle_size == last_size:
        return view.transpose_axes(0, 2, 3, 1)
    if last_size < min(first_size, middle_size):
        return view
    raise TfshardError(
        f"{array_name} has the shape {view.shape}, whose channel axis is unclear. Save it as N x H x W x C.",
        "unknown_channel_axis",
    )


def _format_pairing_problem(problem: str, arrays: list[NamedArray]) -> str:
    """Appends the dtypes and shapes of `arrays`, and the syntax of `--keys`, to `problem`."""
    descriptions = (
        f"{array} {np.dtype(array.view.dtype).name} {array.shape}" if array.view else f"{array} (objects)"
        for array in arrays
    )
    return (
        f"{problem}. The arrays are {format_list(descriptions, 20) or 'missing'}. Specify their roles with "
        "--keys SPLIT=IMAGES,LABELS, once for each split, as in --keys train=x,y."
    )


def _make_pairing_error(problem: str, arrays: list[NamedArray], code: str) -> TfshardError:
    return TfshardError(_format_pairing_problem(problem, arrays), code)


def _list_possible_pairs(split: str, images: NamedArray, arrays: list[NamedArray]) -> list[_Pair]:
    """Pairs `images` with each array that has the shape of its labels, likeliest first.

    The last pair has no labels if that is plausible: for a test split, or if no array but a row index has that shape.
    """
    label_arrays = [
        array for array in _list_siblings(images, arrays) if _has_label_shape(array, images) and not array.is_class_list
    ]
    label_arrays.sort(key=lambda array: not array.words & _LABEL_WORDS)
    pairs = [_Pair(split, images, labels) for labels in label_arrays]
    if split == "test" or all(map(_is_row_index, label_arrays)):
        pairs.append(_Pair(split, images, None))
    return pairs


def _make_ambiguity_error(
    problem: str, candidates: list[_Pair], image_arrays: list[NamedArray], arrays: list[NamedArray], code: str
) -> AmbiguousInputError:
    """Returns an error that offers the `--keys` options for each of `candidates`.

    `--keys` turns off inference for the whole source, so each interpretation also pairs the remaining `image_arrays`.
    """
    contested_arrays = {candidate.images for candidate in candidates}
    other_groups = _group_by_file_and_split(array for array in image_arrays if array not in contested_arrays)
    interpretations = []
    for candidate in candidates[:_MAX_INTERPRETATIONS]:
        pairs = [candidate]
        for (_, split), group in other_groups.items():
            used_labels = {pair.labels for pair in pairs if pair.labels}
            possible_pairs = [
                pair
                for images in group
                for pair in _list_possible_pairs(split, images, arrays)
                if pair.labels not in used_labels
            ]
            pairs.append(_select_similar_pair(possible_pairs or [_Pair(split, group[0], None)], candidate))
        interpretations.append(Interpretation.from_option("", "--keys", [pair.format_keys() for pair in pairs]))
    return AmbiguousInputError(_format_pairing_problem(problem, arrays), interpretations, code)


def _select_similar_pair(pairs: list[_Pair], reference: _Pair) -> _Pair:
    """Returns the first pair that is named most like `reference`, so that all splits use corresponding arrays."""

    def compare_names(pair: _Pair) -> tuple[bool, bool]:
        has_same_labels = bool(pair.labels and reference.labels and pair.labels.words == reference.labels.words)
        return pair.images.words == reference.images.words, has_same_labels

    return max(pairs, key=compare_names)


def _make_multiple_datasets_error(first_arrays: list[NamedArray]) -> AmbiguousInputError:
    """Returns an error that offers to convert one dataset alone. `first_arrays` has one array of each dataset."""
    interpretations = []
    for kept_array in first_arrays[:_MAX_INTERPRETATIONS]:
        globs = [_make_exclude_glob(array, kept_array) for array in first_arrays if array is not kept_array]
        description = f"only the dataset of {kept_array.file_name}"
        interpretations.append(Interpretation.from_option(description, "--exclude", dict.fromkeys(globs)))
    return AmbiguousInputError(
        f"The arrays form {len(first_arrays)} datasets, whose labels may have different meanings: "
        f"{format_list(array.file_name for array in first_arrays)}. "
        "If they are one dataset, specify each pair with --keys SPLIT=IMAGES,LABELS.",
        interpretations,
        "multiple_array_datasets",
    )


def _make_exclude_glob(array: NamedArray, kept_array: NamedArray) -> str:
    """Returns a glob for the dataset of `array`: a word that `kept_array` lacks, or else the file's path."""
    dataset_words = array.dataset_name.split()
    for word in re.findall(r"[^\W\d_]+", array.file_name):
        if word.lower() in dataset_words and word not in kept_array.file_name:
            return f"*{word}*"
    # Without `./`, a glob also matches files of the same name in subdirectories.
    return f"./{array.file_name}" if kept_array.file_name.endswith(f"/{array.file_name}") else array.file_name
