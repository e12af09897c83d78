"""Applies a `Geometry` to pixels: resizing, EXIF orientation and padding.

Resizing is antialiased and bilinear, as Pillow defines it, with a SIMD implementation for 8-bit images.
"""

import functools
import threading

import numpy as np
from PIL import Image

from schemas.images import limits
from schemas.images.geometry import (
    COLUMN_FLIPPING_ORIENTATIONS,
    ROW_FLIPPING_ORIENTATIONS,
    UPRIGHT,
    Geometry,
    Size,
    swaps_axes,
)

try:
    import cykooz_resizer as simd
except ImportError:  # it has no wheel for Linux on Arm
    simd = None

type Region = tuple[float, float, float, float]  # left, top, width, height

_MAX_UNBANDED_BYTES = 64 << 20
_MAX_UNCHECKED_BYTES = 4 << 20
_thread_state = threading.local()


def resize_region(pixels: np.ndarray, region: Region, size: Size) -> np.ndarray:
    """Returns `region` of HWC `pixels`, resized to `size` in the same dtype."""
    if pixels.nbytes <= _MAX_UNBANDED_BYTES:
        return _resize_unbanded(pixels, region, size)
    # Both libraries copy their input, so a huge image is resized along one axis at a time, in bands.
    left, top, region_width, region_height = region
    height, width, channels = pixels.shape
    target_height, target_width = size
    narrowed = np.empty((height, target_width, channels), pixels.dtype)
    for rows in limits.split_into_bands(height, width):
        row_count = rows.stop - rows.start
        narrowed[rows] = _resize_unbanded(pixels[rows], (left, 0, region_width, row_count), (row_count, target_width))
    resized = np.empty((*size, channels), pixels.dtype)
    for columns in limits.split_into_bands(target_width, height):
        column_count = columns.stop - columns.start
        band_region = 0, top, column_count, region_height
        resized[:, columns] = _resize_unbanded(narrowed[:, columns], band_region, (target_height, column_count))
    return resized


def _resize_unbanded(pixels: np.ndarray, region: Region, size: Size) -> np.ndarray:
    if simd and pixels.dtype == np.uint8 and pixels.shape[2] in (1, 3):
        return _resize_with_simd(pixels, region, size)
    return _resize_with_pillow(pixels, region, size)


def _resize_with_simd(pixels: np.ndarray, region: Region, size: Size) -> np.ndarray:
    height, width, channels = pixels.shape
    # The library aborts the process when it cannot allocate its copies and its intermediate pass.
    required_bytes = 3 * (pixels.nbytes + size[0] * size[1] * channels)
    if required_bytes > _MAX_UNCHECKED_BYTES:
        limits.check_memory(required_bytes)
    if not hasattr(_thread_state, "resizer"):
        _thread_state.resizer = simd.Resizer()
    pixel_type = simd.PixelType.U8 if channels == 1 else simd.PixelType.U8x3
    target = simd.ImageData(size[1], size[0], pixel_type)
    _thread_state.resizer.resize(
        simd.ImageData(width, height, pixel_type, pixels.tobytes()), target, _create_simd_options(region)
    )
    return np.frombuffer(target.get_buffer(), np.uint8).reshape(*size, channels)


@functools.lru_cache(256)
def _create_simd_options(region: Region) -> simd.ResizeOptions:
    return simd.ResizeOptions(simd.ResizeAlg.convolution(simd.FilterType.bilinear), False, simd.CropBox(*region))


def _resize_with_pillow(pixels: np.ndarray, region: Region, size: Size) -> np.ndarray:
    left, top, width, height = region
    box = left, top, left + width, top + height

    def resize_array(array: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(array).resize(size[::-1], Image.Resampling.BILINEAR, box))

    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        return resize_array(pixels)
    resized = np.dstack([resize_array(plane.astype(np.float32)) for plane in pixels.transpose(2, 0, 1)])
    return to_dtype(resized, pixels.dtype)


def to_dtype(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Casts `values` to `dtype`, rounding them if that is an integer type."""
    return (values if dtype.kind == "f" else np.rint(values)).astype(dtype)


def pad_to_output_size(pixels: np.ndarray, geometry: Geometry, fill_value: float) -> np.ndarray:
    """Centers HWC `pixels`, which have the size `geometry.scaled`, on a canvas of `geometry.output_size`."""
    if geometry.output_size == geometry.scaled:
        return pixels
    height, width = geometry.scaled
    top, left = geometry.padding_offset
    canvas = np.full((*geometry.output_size, pixels.shape[2]), fill_value, pixels.dtype)
    canvas[top : top + height, left : left + width] = pixels
    return canvas


def apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Rotates and flips HWC `pixels` so that they are upright."""
    if orientation == UPRIGHT:
        return pixels
    if swaps_axes(orientation):
        pixels = pixels.swapaxes(0, 1)
    row_step = -1 if orientation in ROW_FLIPPING_ORIENTATIONS else 1
    column_step = -1 if orientation in COLUMN_FLIPPING_ORIENTATIONS else 1
    # Copying each pixel as one item is several times faster than copying its bytes one by one.
    packed_pixels = pixels[::row_step, ::column_step].view(f"V{pixels.shape[2] * pixels.itemsize}")
    return np.ascontiguousarray(packed_pixels).view(pixels.dtype)
