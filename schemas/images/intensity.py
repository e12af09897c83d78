"""Intensity ranges: which stored values are black and white, and how to rescale them for a model."""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np

from schemas.errors import UsageError

LUMA = np.array([0.299, 0.587, 0.114])  # the weights of red, green and blue in gray
SCALES = {"unit": (0, 1), "signed": (-1, 1)}
_TOLERANCE = 1e-3


def get_intensity_range(dtype: str, low: float, high: float, *, from_files: bool = False) -> tuple[float, float] | None:
    """Returns black and white for data in [low, high], or None if the data is standardized or in physical units.

    For arrays, the value range is the only evidence. For image files, white follows from the bit depth, however dark
    they are.
    """
    is_float = dtype.startswith("float")
    if dtype == "uint8":
        return 0, 255
    if dtype == "uint16" and from_files:
        return 0, 65535
    if low >= -_TOLERANCE and high <= 1 + _TOLERANCE:
        return 0, 1
    if is_float and low >= -1 - _TOLERANCE and high <= 1 + _TOLERANCE:
        return -1, 1
    # Floats that stay below 32 are more likely normalized values than very dark images.
    if low >= 0 and high <= 255 + _TOLERANCE and (high >= 32 or not is_float):
        return 0, 255
    return (0, 65535) if dtype == "uint16" else None


def get_scale_and_offset(
    scale: str | Sequence[float], dtype: str, low: float, high: float, *, from_files: bool = False
) -> tuple[float, float]:
    """Returns the factor and the offset that map stored values in [low, high] to `scale`.

    `scale` is a key of `SCALES`, or a window of stored values that is mapped to [0, 1]. The caller must clip the values
    outside a window.
    """
    if not (isinstance(scale, str) and scale in SCALES):
        window_min, window_max = _parse_window(scale)
        return 1 / (window_max - window_min), -window_min / (window_max - window_min)
    intensity_range = get_intensity_range(dtype, low, high, from_files=from_files)
    if intensity_range is None:
        raise UsageError(
            f"scale={scale!r} cannot be applied: this dataset holds {dtype} from {low:g} to {high:g}, "
            "which is not a range of pixel values. Pass scale=None to get the values as they are stored, "
            "or scale=(low, high) to map that window to [0, 1].",
            "unknown_intensity_range",
        )
    stored_black, stored_white = intensity_range
    target_black, target_white = SCALES[scale]
    factor = (target_white - target_black) / (stored_white - stored_black)
    return factor, target_black - stored_black * factor


def _parse_window(scale: object) -> tuple[float, float]:
    match scale:
        case (Real() as low, Real() as high) if 0 < float(high) - float(low) < math.inf:
            return float(low), float(high)
    raise UsageError(
        f"scale must be {', '.join(SCALES)}, None, or a window (low, high) with low below high, got {scale!r}.",
        "invalid_scale",
    )
