"""Groups exact duplicates and near-duplicates among images, in roughly linear time.

Candidate pairs come from locality-sensitive hashing of the low-frequency DCT coefficients of the images' thumbnails.
Each candidate pair is then compared pixel by pixel. The groups are the connected components of the matching pairs.

A partition into components is represented as `roots`: for each image, the lowest index in its component.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from schemas.images import thumbnail

# The comparison of two thumbnails. Contrast is a thumbnail's standard deviation, in gray levels.
_MIN_CONTRAST = 6  # a flatter thumbnail says too little about its image
_MAX_RMS_DIFFERENCE = 0.05  # as a fraction of the contrast
_MAX_PIXEL_DIFFERENCE = 0.2  # as a fraction of the contrast; it detects a small object that has moved
_ROUNDING_TOLERANCE = 0.6  # gray levels, added to both limits
_MAX_GROUP_SIZE = 12  # a larger group holds distinct but similar images, such as the frames of a fixed camera

# The search for candidates. DCT coefficients are in gray levels.
_FREQUENCY_COUNT = 4  # along each axis
_DCT_FREQUENCIES = [
    (vertical, horizontal)
    for vertical in range(_FREQUENCY_COUNT)
    for horizontal in range(_FREQUENCY_COUNT)
    if 0 < vertical + horizontal < _FREQUENCY_COUNT
]
_PASS_COUNT = 6
_GRID_DIMENSIONS = 5  # the number of coefficients that select a grid cell
_CELL_WIDTH = 8.0
_CELLS_PER_DIMENSION = 128
_MAX_COEFFICIENT_DIFFERENCE = 4.0  # between near-duplicates
_NEIGHBOR_COUNT = 6  # the number of successors in sort order with which each thumbnail is paired
_SORT_KEYS_PER_GRAY_LEVEL = 1024
_SORT_KEYS_PER_CELL = 2**20

_CHUNK_ROWS = 16_384  # limits the size of temporary float arrays


class Edges(NamedTuple):
    """The edges of an undirected graph, as parallel arrays of node indices."""

    first: np.ndarray
    second: np.ndarray

    @classmethod
    def from_equal_values(cls, values: np.ndarray) -> Edges:
        """Returns edges that connect all indices with the same value. The value 0 means unknown and connects none."""
        indices = np.flatnonzero(values)
        indices = indices[np.argsort(values[indices])]
        equals_previous = values[indices[1:]] == values[indices[:-1]]
        return cls(indices[1:][equals_previous], indices[:-1][equals_previous])

    @classmethod
    def from_components(cls, roots: np.ndarray) -> Edges:
        """Returns edges that connect each node to its root, as given by `find_components`."""
        non_roots = np.flatnonzero(roots != np.arange(len(roots)))
        return cls(non_roots, roots[non_roots])


def _concatenate_edges(*edge_sets: Edges) -> Edges:
    first = np.concatenate([edges.first for edges in edge_sets])
    second = np.concatenate([edges.second for edges in edge_sets])
    return Edges(first, second)


def find_components(node_count: int, *edge_sets: Edges) -> np.ndarray:
    """Returns the lowest index in each node's connected component. This is a vectorized union-find."""
    roots = np.arange(node_count)
    first, second = _concatenate_edges(*edge_sets)
    while True:
        is_unmerged = roots[first] != roots[second]
        if not is_unmerged.any():
            return roots
        first = roots[first[is_unmerged]]
        second = roots[second[is_unmerged]]
        np.minimum.at(roots, np.maximum(first, second), np.minimum(first, second))
        roots = _compress_paths(roots)


def _compress_paths(parents: np.ndarray) -> np.ndarray:
    """Returns the root of each node of a forest."""
    while True:
        grandparents = parents[parents]
        if np.array_equal(grandparents, parents):
            return parents
        parents = grandparents


def find_leaking_samples(roots: np.ndarray, partitions: np.ndarray) -> np.ndarray:
    """Returns a mask of the samples whose component spans several partitions, such as splits or folds."""
    is_leaking_root = np.zeros(len(roots), bool)
    is_leaking_root[roots[partitions != partitions[roots]]] = True
    return is_leaking_root[roots]


def find_duplicate_groups(image_hashes: np.ndarray, thumbnails: np.ndarray) -> np.ndarray:
    """Returns the lowest index among each image's duplicates. The groups do not depend on the order of the images.

    Images with the same non-zero hash are always duplicates. `thumbnails` has one row for each image; if it has no
    columns, near-duplicates are not searched for.
    """
    image_count = len(image_hashes)
    exact_duplicates = Edges.from_equal_values(image_hashes)
    if not thumbnails.size:
        return find_components(image_count, exact_duplicates)
    _, distinct_indices = np.unique(image_hashes, return_index=True)
    roots = _group_near_duplicates(thumbnails, distinct_indices)
    is_in_oversized_group = np.bincount(roots)[roots] > _MAX_GROUP_SIZE
    roots = np.where(is_in_oversized_group, np.arange(image_count), roots)
    return find_components(image_count, exact_duplicates, Edges.from_components(roots))


def _group_near_duplicates(thumbnails: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Returns the root of every thumbnail, comparing only those at `indices`."""
    contrasts = np.concatenate([chunk.std(axis=1, dtype=np.float32) for chunk in _split_into_chunks(thumbnails)])
    indices = indices[contrasts[indices] >= _MIN_CONTRAST]
    roots = np.arange(len(thumbnails))
    for first, second in _generate_candidates(thumbnails, indices):
        is_unmerged = roots[first] != roots[second]
        chunks = zip(_split_into_chunks(first[is_unmerged]), _split_into_chunks(second[is_unmerged]), strict=True)
        matches = [_filter_similar_pairs(thumbnails, contrasts, Edges(*chunk)) for chunk in chunks]
        if any(len(edges.first) for edges in matches):
            roots = find_components(len(roots), Edges.from_components(roots), *matches)
    return roots


def _split_into_chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + _CHUNK_ROWS] for start in range(0, len(rows), _CHUNK_ROWS))


def _filter_similar_pairs(thumbnails: np.ndarray, contrasts: np.ndarray, pairs: Edges) -> Edges:
    """Returns the pairs whose thumbnails differ little, both on average and at every pixel."""
    differences = np.abs(thumbnails[pairs.first].astype(np.float32) - thumbnails[pairs.second])
    contrast = np.minimum(contrasts[pairs.first], contrasts[pairs.second])
    is_similar = np.sqrt((differences**2).mean(axis=1)) <= _ROUNDING_TOLERANCE + _MAX_RMS_DIFFERENCE * contrast
    is_similar &= differences.max(axis=1) <= _ROUNDING_TOLERANCE + _MAX_PIXEL_DIFFERENCE * contrast
    return Edges(pairs.first[is_similar], pairs.second[is_similar])


def _compute_dct_coefficients(thumbnails: np.ndarray) -> np.ndarray:
    """Returns one row for each thumbnail, with a coefficient for each of `_DCT_FREQUENCIES`.

    The basis is rounded to integers, so that float32 holds every sum exactly and all machines get the same result.
    """
    pixel_centers = np.arange(thumbnail.SIDE) + 0.5
    cosines = np.cos(np.pi * np.arange(_FREQUENCY_COUNT)[:, None] * pixel_centers / thumbnail.SIDE)
    basis = [np.outer(cosines[vertical], cosines[horizontal]).ravel() for vertical, horizontal in _DCT_FREQUENCIES]
    integer_basis = np.rint(128 * np.array(basis)).T.astype(np.float32)
    sums = np.concatenate([chunk.astype(np.float32) @ integer_basis for chunk in _split_into_chunks(thumbnails)])
    return sums / np.float32(64 * thumbnail.LENGTH)


def _generate_candidates(thumbnails: np.ndarray, indices: np.ndarray) -> Iterator[Edges]:
    """Yields, for each pass, pairs of `indices` that are neighbors in sort order and close in every coefficient."""
    coefficients = _compute_dct_coefficients(thumbnails)[indices]
    max_key_difference = _MAX_COEFFICIENT_DIFFERENCE * _SORT_KEYS_PER_GRAY_LEVEL
    for pass_index in range(_PASS_COUNT):
        sort_keys = _compute_sort_keys(coefficients, pass_index)
        order = np.argsort(sort_keys, kind="stable")
        sort_keys = sort_keys[order]
        sorted_columns = coefficients[order].T.copy()
        candidates = []
        for distance in range(1, _NEIGHBOR_COUNT + 1):
            is_close = sort_keys[distance:] - sort_keys[:-distance] < max_key_difference
            for column in sorted_columns:
                is_close &= np.abs(column[distance:] - column[:-distance]) < _MAX_COEFFICIENT_DIFFERENCE
            candidates.append(Edges(indices[order[:-distance][is_close]], indices[order[distance:][is_close]]))
        yield _concatenate_edges(*candidates)


def _compute_sort_keys(coefficients: np.ndarray, pass_index: int) -> np.ndarray:
    """Returns keys that sort by grid cell, and within a cell by one further coefficient.

    Each pass uses other coefficients and shifts the grid, so that a pair which a cell boundary separates in one pass
    can share a cell in another.
    """
    *grid_columns, sort_column = (np.arange(_GRID_DIMENSIONS + 1) + 2 * pass_index) % len(_DCT_FREQUENCIES)
    grid_shift = pass_index / _PASS_COUNT
    cell_ids = np.zeros(len(coefficients), np.int64)
    for column in grid_columns:
        cell_coordinates = np.floor(coefficients[:, column] / _CELL_WIDTH + grid_shift).astype(np.int64)
        cell_ids = cell_ids * _CELLS_PER_DIMENSION + cell_coordinates
    keys_within_cell = (coefficients[:, sort_column] * _SORT_KEYS_PER_GRAY_LEVEL).astype(np.int64)
    return cell_ids * _SORT_KEYS_PER_CELL + keys_within_cell
