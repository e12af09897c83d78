"""Tiny gray thumbnails for finding near-duplicates. Re-encoding, resizing or a change of format barely alters them."""

from collections.abc import Sequence

import numpy as np

from schemas.images.intensity import LUMA
from schemas.images.resize import resize_region

SIDE = 12  # in pixels
LENGTH = SIDE * SIDE  # in bytes
BLANK = bytes(LENGTH)  # the thumbnail of a blank image, which is a duplicate of no other
MIN_SOURCE_SIDE = 4 * SIDE  # of a shrunk decode that can replace the full image


def compute_thumbnail(pixels: np.ndarray, extent: Sequence[float] | None = None) -> bytes:
    """Returns the thumbnail of HWC `pixels`.

    `extent` is the fractional height and width of a shrunk decode, whose last row and column may be partly filled.
    """
    height, width = extent or pixels.shape[:2]
    resized = resize_region(pixels, (0, 0, width, height), (SIDE, SIDE))
    if resized.dtype == np.uint8 and resized.shape[2] == 1:
        return resized.tobytes()
    gray = resized @ LUMA if resized.shape[2] == 3 else resized.mean(axis=2)
    if pixels.dtype != np.uint8:  # such data seldom fills its range, or has no fixed one
        low = float(gray.min())
        high = float(gray.max())
        gray = (gray - low) * (255 / (high - low or 1))
    return (gray + 0.5).astype(np.uint8).tobytes()
