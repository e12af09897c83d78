"""Memory settings for the processes that tfshard owns: the command and its workers, never a caller's process."""

import gc
import sys

# Parameters of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def reduce_gc_frequency() -> None:
    gc.set_threshold(200_000, 50, 100)


def configure_malloc() -> None:
    """Makes glibc reuse one image's buffers for the next, instead of returning them and getting zeroed pages."""
    import ctypes

    if sys.platform != "linux":
        return
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        mallopt(_M_MMAP_THRESHOLD, 12 << 20)  # below Pillow's block size, so that a huge image's memory is returned
