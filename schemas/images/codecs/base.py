"""The interface that every image format implements, its errors, and the conversion of 16-bit samples."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image

from schemas.errors import BadImage, RejectionCode, TfshardError
from schemas.images import changes, limits, thumbnail
from schemas.images.codecs.pillow_settings import PIXEL_LIMIT_SETTING, PillowSettingError
from schemas.images.geometry import UPRIGHT
from schemas.images.intensity import LUMA

MAX_UINT16 = 65535
# Replaces suspect bytes, to test whether the pixels depend on them. It contains no zero and no JPEG marker.
NOISE_BYTES = bytes(range(0xA5, 0, -5))


class DecoderError(BadImage):
    """A decoder failed. Most report a damaged file and a lack of memory alike; `preprocess_file` tells them apart."""


class UnsupportedSamplesError(BadImage):
    """The samples are neither gray nor RGB in a fixed range. `problem` is the message without its remedy."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"{problem}; save such images as a .npz array", RejectionCode.UNSUPPORTED_FORMAT)
        self.problem = problem


@contextmanager
def translate_decoder_errors(format_name: str) -> Iterator[None]:
    """Converts a library's exceptions to `DecoderError`. The file is in memory, so none of them is an I/O error."""
    try:
        yield
    except TfshardError, PillowSettingError, MemoryError, ImportError:
        raise
    except Image.DecompressionBombError:
        raise PillowSettingError(PIXEL_LIMIT_SETTING, int(2 * (Image.MAX_IMAGE_PIXELS or 0))) from None
    except Warning:  # Pillow warns of harmless faults, and a filter has turned the warning into an exception
        raise PillowSettingError("warnings.filters") from None
    except Exception as error:
        raise DecoderError(f"is a damaged or truncated {format_name} ({error})", RejectionCode.DAMAGED_FILE) from None


class ImageFile(ABC):
    """An image file whose header has been parsed. It can be decoded once. Any method may raise `BadImage`."""

    height: int  # as stored in the file, before `orientation` is applied
    width: int
    orientation: int = UPRIGHT  # the EXIF orientation that the decoded pixels still need
    is_lossy: bool = False
    can_shrink: bool = False  # whether `decode_8_bit` accepts a `shrink_factor` of 2, 4 or 8
    is_high_depth: bool = False  # whether samples have more than 8 bits, which `decode_16_bit` keeps
    changes: list[str]  # what decoding has done to the image, as values of the module `changes`

    def get_passthrough_data(self, channels: int, depth: int, with_thumbnail: bool) -> bytes | None:
        """Returns the validated file without its metadata, or None if it must be decoded and encoded again.

        A file passes through if it has `channels` channels of `depth` bits, in a variant that TensorFlow decodes.
        `with_thumbnail` says that `compute_thumbnail` will follow, so that one decode can serve both.
        """
        return None

    def compute_thumbnail(self, channels: int) -> bytes:
        """Returns the thumbnail of a file that `get_passthrough_data` has accepted."""
        return thumbnail.compute_thumbnail(self.decode_8_bit(channels))

    @abstractmethod
    def decode_8_bit(self, channels: int, shrink_factor: int = 1) -> np.ndarray:
        """Returns uint8 HWC pixels with 1 or 3 channels."""

    def decode_16_bit(self, channels: int) -> np.ndarray:
        """Returns uint16 HWC pixels with 1 or 3 channels. Requires `is_high_depth`."""
        raise NotImplementedError

    def record_change(self, change: str) -> None:
        if change not in self.changes:
            self.changes.append(change)

    def record_color_conversion(self, source_space: str, channels: int) -> None:
        target_space = changes.GRAY if channels == 1 else changes.RGB
        if source_space != target_space:
            self.record_change(changes.describe_color_conversion(source_space, target_space))

    def _convert_16_bit_samples(self, samples: np.ndarray, channels: int, is_premultiplied: bool = False) -> np.ndarray:
        """Converts uint16 HWC samples (gray or RGB, with optional alpha) to `channels` channels over white.

        `samples` is overwritten where that saves a copy.
        """
        height, width, sample_count = samples.shape
        color_count = 1 if sample_count < 3 else 3
        self.record_color_conversion(changes.GRAY if color_count == 1 else changes.RGB, channels)
        if sample_count == channels:
            return samples
        # With fewer channels, each output band ends before the next input band starts.
        reuses_buffer = channels < sample_count and samples.flags.c_contiguous
        pixels = np.ndarray((height, width, channels), np.uint16, samples.data if reuses_buffer else None)
        for rows in limits.split_into_bands(height, width):
            band = samples[rows, :, :color_count]
            alpha = samples[rows, :, color_count:]
            if (alpha != MAX_UINT16).any():
                self.record_change(changes.ALPHA_COMPOSITED)
                if not is_premultiplied:
                    band = band * (alpha / MAX_UINT16)
                band = np.minimum(band + (MAX_UINT16 - alpha.astype(float)), MAX_UINT16)
            if color_count > channels:
                band = band @ LUMA[:, None]
            pixels[rows] = np.rint(band) if band.dtype.kind == "f" else band
        return pixels
