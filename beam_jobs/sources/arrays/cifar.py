"""Parses CIFAR-10 and CIFAR-100 batches, in the binary version and the Python (pickle) version.

In both, an image is 32 x 32 pixels stored as a red, a green and a blue plane. A binary record has the label byte before
the image, and in CIFAR-100 a coarse label byte before that.
"""

import os
import re

import numpy as np

from beam_jobs import name_patterns
from beam_jobs.class_names import read_class_names
from beam_jobs.diagnostics import Diagnostics
from beam_jobs.sources.arrays.model import ArrayContext, ArrayDataset, ArrayPart, ArrayView, decode_text
from beam_jobs.sources.arrays.safe_pickle import read_pickled_arrays
from schemas.errors import AmbiguousInputError, Interpretation, TfshardError, format_list

_IMAGE_BYTES = 3 * 32 * 32
_CLASS_FILE_PATTERN = re.compile(r".*(meta|label|class|names).*\.txt", re.IGNORECASE)
_PICKLE_START_PATTERN = re.compile(rb"\x80[\x02-\x05](\x95.{8})?[}c\x8c]|\(dp\d", re.DOTALL)
_PICKLED_METADATA_NAMES = frozenset({"meta", "batches.meta"})


def is_binary_batch(name: str, head: bytes) -> bool:
    """The binary version has no signature, so only the suffix identifies it."""
    return name.lower().endswith(".bin")


def parse_binary_batches(names: list[str], context: ArrayContext) -> ArrayDataset:
    class_files = [name for name in context.file_names if _CLASS_FILE_PATTERN.fullmatch(os.path.basename(name))]
    coarse_files = [name for name in class_files if "coarse" in name.lower()]
    coarse_file = coarse_files[0] if coarse_files else None
    fine_file = _select_class_file([name for name in class_files if name not in coarse_files])

    file_infos = {name: context.stat_file(name) for name in names}
    file_sizes = [file_info.size for file_info in file_infos.values()]
    label_bytes = _infer_label_bytes(file_sizes, fine_file or coarse_file or names[0])
    has_coarse_labels = label_bytes == 2
    record_bytes = label_bytes + _IMAGE_BYTES

    parts = []
    for name, file_info in file_infos.items():
        record_count, extra_bytes = divmod(file_info.size, record_bytes)
        if extra_bytes or not record_count:
            raise TfshardError(
                f"{context.use_file(name)} has {file_info.size} bytes, which is not a positive multiple of the record "
                f"size, {record_bytes} bytes. It is truncated or not in the CIFAR layout: download it again, or skip "
                "it with --exclude.",
                "invalid_cifar_batch",
            )
        path = context.fetch_file(name)
        images = _make_image_view(path, label_bytes, record_count, record_bytes)
        labels = ArrayView(path, label_bytes - 1, "|u1", (record_count,), (record_bytes,))
        coarse_labels = ArrayView(path, 0, "|u1", (record_count,), (record_bytes,)) if has_coarse_labels else None
        parts.append(ArrayPart(name, _infer_split(name), file_info.version, images, labels, coarse_labels))

    layout = "CIFAR-100 binary batches" if has_coarse_labels else "CIFAR-10 binary batches"
    class_names = _read_class_file(fine_file, context)
    coarse_class_names = _read_class_file(coarse_file, context) if has_coarse_labels else []
    return ArrayDataset(parts, Diagnostics(layout=(layout,)), class_names, coarse_class_names)


def _select_class_file(names: list[str]) -> str | None:
    """Returns the file that lists the (fine) class names. CIFAR's own file names take precedence."""
    candidates = [name for name in names if re.search(r"batches\.meta|fine_label", name)] or names
    if len(candidates) > 1:
        raise AmbiguousInputError(
            f"Several files may contain the class names: {format_list(candidates)}.",
            [
                Interpretation.from_option(name, "--exclude", [other for other in candidates if other != name])
                for name in candidates
            ],
            "ambiguous_class_file",
        )
    return candidates[0] if candidates else None


def _read_class_file(name: str | None, context: ArrayContext) -> list[str]:
    if name is None:
        return []
    return read_class_names(context.use_file(name), context.candidate.settings.text_encoding)


def _infer_label_bytes(file_sizes: list[int], file_name: str) -> int:
    """Returns 1 for CIFAR-10 or 2 for CIFAR-100: whichever fits more `file_sizes`, or on a tie `file_name`."""
    cifar10_count = sum(size % (1 + _IMAGE_BYTES) == 0 for size in file_sizes)
    cifar100_count = sum(size % (2 + _IMAGE_BYTES) == 0 for size in file_sizes)
    if cifar10_count != cifar100_count:
        return 2 if cifar100_count > cifar10_count else 1
    return 2 if re.search(r"fine|coarse|(^|/)(train|test)\.bin", file_name) else 1


def is_pickled_batch(name: str, head: bytes) -> bool:
    return _PICKLE_START_PATTERN.match(head) is not None


def parse_pickled_batches(names: list[str], context: ArrayContext) -> ArrayDataset:
    parts = []
    class_names: list[str] = []
    coarse_class_names: list[str] = []
    for name in sorted({*names, *_PICKLED_METADATA_NAMES.intersection(context.file_names)}):
        path = context.use_file(name)
        with open(context.fetch_file(name), "rb") as file:
            arrays = read_pickled_arrays(file, path)
        name_array = arrays.get("fine_label_names", arrays.get("label_names"))
        if name_array is not None:
            file_class_names = [decode_text(value) for value in name_array.tolist()]
            if class_names and class_names != file_class_names:
                raise TfshardError(
                    f"The class names in {path} differ from those in the preceding files. "
                    "Convert each dataset separately.",
                    "conflicting_class_names",
                )
            class_names = file_class_names
            coarse_class_names = [decode_text(value) for value in arrays.get("coarse_label_names", ())]
        if name_array is None or "data" in arrays:
            parts.append(_build_pickled_part(name, arrays, context))
    return ArrayDataset(parts, Diagnostics(layout=("CIFAR's Python batches",)), class_names, coarse_class_names)


def _build_pickled_part(name: str, arrays: dict[str, np.ndarray], context: ArrayContext) -> ArrayPart:
    """Validates the arrays of one pickled batch, and writes them to scratch files that workers can read."""
    pixels = arrays.get("data", np.empty(0))
    labels = arrays.get("fine_labels", arrays.get("labels"))
    coarse_labels = arrays.get("coarse_labels")
    has_valid_pixels = pixels.dtype == np.uint8 and pixels.shape[1:] == (_IMAGE_BYTES,)
    has_valid_coarse_labels = coarse_labels is None or _is_byte_vector(coarse_labels)
    row_counts = {len(array) for array in (pixels, labels, coarse_labels) if array is not None}
    if labels is None or not has_valid_pixels or not has_valid_coarse_labels or len(row_counts) > 1:
        content = format_list(f"{key} {array.dtype} {array.shape}" for key, array in arrays.items()) or "no arrays"
        raise TfshardError(
            f"{context.use_file(name)} is not a CIFAR batch, which has `data` (uint8, N x {_IMAGE_BYTES}) and N "
            f"`labels`. It contains {content}. Save other arrays as .npz, or skip the file with --exclude.",
            "invalid_cifar_batch",
        )
    images = _make_image_view(context.save_array(pixels).path, 0, len(pixels), _IMAGE_BYTES)
    label_view = context.save_array(labels)
    coarse_view = None if coarse_labels is None else context.save_array(coarse_labels)
    return ArrayPart(name, _infer_split(name), context.stat_file(name).version, images, label_view, coarse_view)


def _is_byte_vector(array: np.ndarray) -> bool:
    """Returns whether `array` is one-dimensional and contains only integers from 0 to 255."""
    return array.ndim == 1 and array.dtype.kind in "iu" and bool(((array >> 8) == 0).all())


def _make_image_view(path: str, offset: int, image_count: int, record_bytes: int) -> ArrayView:
    """Returns an NHWC view of planar images that start every `record_bytes` bytes."""
    return ArrayView(path, offset, "|u1", (image_count, 32, 32, 3), (record_bytes, 32, 1, 32 * 32))


def _infer_split(name: str) -> str:
    """Returns the split that the file's base name mentions, or else its whole path, or else train."""
    basename_split = name_patterns.find_mentioned_split(os.path.basename(name))
    return basename_split or name_patterns.find_mentioned_split(name) or "train"
