"""Infers which class each pixel value stands for. It is decided once for all the masks of a dataset, never per file."""

import itertools
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import NamedTuple

from beam_jobs.annotations.masks.class_table import MaskClassTable
from schemas import concurrency
from schemas.errors import BadImage, TfshardError, format_list
from schemas.features.mask import MaskFile
from schemas.images.masks import IGNORE_INDEX, WHITE, MaskEncoding

_MASKS_PER_TASK = 16
_COLOR_MASK_LIMIT = 16  # fewer color masks among gray ones are rejected one by one; this many are an error
_MIN_VISIBLE_LEVEL_GAP = 32  # between gray levels that were chosen to look different
_MIN_SOFT_EDGE_LEVELS = 3  # one or two levels along the edges may be a class for the border
_BINARY_LEVELS = frozenset({0, WHITE})


class InferredEncoding(NamedTuple):
    classes: tuple[str, ...]  # empty if the classes are named by the indices that occur
    encoding: MaskEncoding
    description: str  # for `Diagnostics.layout`


class _MaskSummary(NamedTuple):
    file: MaskFile
    levels: frozenset[int]  # the gray levels or palette indices that occur; empty for a color mask
    has_soft_edges: bool = False  # it is black and white, with gray where the two meet
    has_palette: bool = False


def infer_mask_encoding(
    masks: Sequence[MaskFile], table: MaskClassTable | None, workers: int | None
) -> InferredEncoding:
    """Returns the encoding that `table` declares, or else the one that the pixels of `masks` prove.

    The first few masks usually prove that pixels are class indices. Only reading all of them proves that they are
    binary. Raises `TfshardError` if the encoding needs a class table.
    """
    names = table.names if table else ()
    if table and table.encoding:
        description = "classes by color" if table.encoding.colors else "classes by pixel value"
        return InferredEncoding(names, table.encoding, description)
    index_encoding = InferredEncoding(
        names, MaskEncoding(range(len(names) or IGNORE_INDEX)), "pixels are class indices, 255 is ignored"
    )
    if len(names) > 2:
        return index_encoding

    levels = set[int]()
    has_soft_edges = False
    color_mask_names = []
    with closing(_summarize_masks(masks, workers)) as summaries:
        for summary in summaries:
            has_soft_edges |= summary.has_soft_edges
            levels |= _BINARY_LEVELS if summary.has_soft_edges else summary.levels
            if _are_class_indices(levels) or (summary.has_palette and summary.levels - _BINARY_LEVELS):
                return index_encoding
            if not summary.levels:
                color_mask_names.append(summary.file.name)
            if len(color_mask_names) == _COLOR_MASK_LIMIT:
                break
    if len(color_mask_names) == _COLOR_MASK_LIMIT or (color_mask_names and levels <= {0}):
        raise TfshardError(
            f"The masks, such as {color_mask_names[0]}, have colors. To give each color its class, pass "
            "--classes FILE, with lines such as 'road,128,64,128'.",
            "missing_color_table",
        )
    if WHITE not in levels:
        return index_encoding
    if levels - _BINARY_LEVELS:
        raise TfshardError(
            f"The masks are ambiguous: of their values {format_list(sorted(levels), 9)}, {WHITE} may be a class or "
            f"mean \"ignore\". Pass --classes FILE, with a line such as '{max(levels - {WHITE})} road' for each class.",
            "ambiguous_mask_values",
        )
    classes = ("background", *names)[-2:] if names else ("0", "1")  # a single name is that of the foreground
    binary_encoding = MaskEncoding((0, WHITE), has_soft_edges=has_soft_edges)
    return InferredEncoding(classes, binary_encoding, "black is class 0 and white is class 1")


def _are_class_indices(levels: set[int]) -> bool:
    """Returns whether two of the levels, or one and black, are too close to have been chosen for display."""
    neighbors = itertools.pairwise(sorted({0, *levels} - {WHITE}))
    return any(higher - lower < _MIN_VISIBLE_LEVEL_GAP for lower, higher in neighbors)


def _summarize_masks(masks: Sequence[MaskFile], workers: int | None) -> Generator[_MaskSummary]:
    """Yields a summary of each mask that can be decoded, in order. Threads read ahead until the generator is closed."""

    def summarize_batch(batch: Sequence[MaskFile]) -> list[_MaskSummary]:
        return list(filter(None, map(_summarize_mask, batch)))

    batches = itertools.batched(masks, _MASKS_PER_TASK, strict=False)
    max_pending_batches = 1 + (workers or concurrency.count_usable_cores())
    executor = concurrency.get_thread_pool(workers)
    for summaries in concurrency.map_ordered(executor, summarize_batch, batches, max_pending_batches):
        yield from summaries


def _summarize_mask(file: MaskFile) -> _MaskSummary | None:
    try:
        mask_image = file.read_mask()
    except BadImage:
        return None  # its record is rejected when it is written
    if mask_image.has_colors:
        return _MaskSummary(file, frozenset())
    if mask_image.is_lossy:
        return _MaskSummary(file, _BINARY_LEVELS)  # the only content that a lossy mask may have
    levels = frozenset(mask_image.histogram)
    # The gray of a soft edge lies anywhere between black and white, while class indices lie near black.
    gray_levels = levels - _BINARY_LEVELS
    has_soft_edges = (
        len(gray_levels) >= _MIN_SOFT_EDGE_LEVELS and max(gray_levels) > WHITE // 2 and mask_image.is_black_and_white()
    )
    return _MaskSummary(file, levels, has_soft_edges, bool(mask_image.palette))
