"""Limits on the size of an image, and on the memory that concurrent decoding may use."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np

from schemas.errors import BadImage, RejectionCode

MAX_PIXELS = 250_000_000
MAX_FILE_BYTES = 1 << 30
MAX_STORED_VALUES = 2**29 - 1  # TensorFlow's JPEG and PNG decoders refuse more
MAX_STORED_SIDE = 65_500  # libjpeg's limit
DEFAULT_BATCH_SIZE = 32
MAX_PADDED_BATCH_BYTES = 10**9
_BAND_PIXELS = 1 << 21
_BYTES_PER_PIXEL = 12  # to decode and convert, which takes up to three 4-byte copies
_DECODER_OVERHEAD_BYTES = 64 << 20  # for tables and thread stacks, whatever the image


class MemoryLimiter:
    """A memory budget that threads share. A reservation above the whole budget waits until it can run alone."""

    _MIN_TRACKED_BYTES = 4 << 20  # smaller reservations cannot add up to much, so they skip the lock
    _UNTRACKED = nullcontext()

    def __init__(self, total_bytes: int) -> None:
        self._total_bytes = total_bytes
        self._available_bytes = total_bytes
        self._condition = threading.Condition()

    def reserve_bytes(self, size: int) -> AbstractContextManager[None]:
        """Returns a context manager that waits until `size` bytes are available, and holds them until it exits."""
        if size < self._MIN_TRACKED_BYTES:
            return self._UNTRACKED
        return self._hold_bytes(min(size, self._total_bytes))

    @contextmanager
    def _hold_bytes(self, size: int) -> Iterator[None]:
        with self._condition:
            self._condition.wait_for(lambda: self._available_bytes >= size)
            self._available_bytes -= size
        try:
            yield
        finally:
            with self._condition:
                self._available_bytes += size
                self._condition.notify_all()


_reserve_bytes: Callable[[int], AbstractContextManager[None]] = MemoryLimiter(1 << 30).reserve_bytes


def set_memory_limiter(reserve_bytes: Callable[[int], AbstractContextManager[None]]) -> None:
    """Replaces this process's budget, for a worker that shares the machine's memory with other workers."""
    global _reserve_bytes
    _reserve_bytes = reserve_bytes


def reserve_memory(pixel_count: int) -> AbstractContextManager[None]:
    """Returns a context manager that holds the memory to decode and convert `pixel_count` pixels."""
    return _reserve_bytes(_BYTES_PER_PIXEL * pixel_count)


def check_memory(size: int) -> None:
    """Raises `MemoryError` unless the process can allocate `size` more bytes. The pages are never touched."""
    np.empty(size, np.uint8)


def check_memory_to_decode(pixel_count: int) -> None:
    check_memory(_BYTES_PER_PIXEL * pixel_count + _DECODER_OVERHEAD_BYTES)


def split_into_bands(height: int, width: int) -> list[slice]:
    """Splits an image's rows into bands that are small enough for their copies to need negligible memory."""
    band_height = max(1, _BAND_PIXELS // width)
    return [slice(top, min(height, top + band_height)) for top in range(0, height, band_height)]


def check_source_size(height: int, width: int) -> None:
    """Raises `BadImage` if a source image is empty or exceeds `MAX_PIXELS`."""
    if not height or not width:
        raise BadImage("has a height or width of 0", RejectionCode.INVALID_SHAPE)
    if height * width > MAX_PIXELS:
        message = f"has {width} x {height} pixels, above the limit of {MAX_PIXELS // 10**6} megapixels"
        raise BadImage(message, RejectionCode.TOO_LARGE)


def check_stored_size(height: int, width: int, channels: int) -> None:
    """Raises `BadImage` if TensorFlow could not decode a stored image of this shape."""
    if height * width * channels > MAX_STORED_VALUES or max(height, width) > MAX_STORED_SIDE:
        message = f"is too large for TensorFlow to decode at {width} x {height}; pass --size"
        raise BadImage(message, RejectionCode.TOO_LARGE)


def is_too_large_to_pad(largest_shape: Sequence[int], batch_size: int = DEFAULT_BATCH_SIZE, itemsize: int = 4) -> bool:
    """Returns whether `load` refuses to pad images of varied sizes into batches. The defaults are those of `load`."""
    return batch_size * math.prod(largest_shape) * itemsize > MAX_PADDED_BATCH_BYTES
