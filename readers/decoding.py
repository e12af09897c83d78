"""Decodes, resizes and scales stored records with NumPy. The tf.data reader takes its shapes and scales from here."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from readers import targets
from schemas.example import StoredRecord
from schemas.features.base import Feature
from schemas.images import intensity, preprocess
from schemas.images.options import ImageOptions
from schemas.manifest import Manifest

type Scale = str | tuple[float, float] | None  # "unit", "signed", a window (low, high), or None for stored values

# With fit="shorter", the manifest does not determine the longer side, so it is estimated with this aspect ratio.
_ASSUMED_MAX_ASPECT_RATIO = 4


def get_stored_intensity_range(manifest: Manifest) -> tuple[float, float] | None:
    """Returns the stored values of black and white, or None if the values are not pixel intensities."""
    return intensity.get_intensity_range(manifest.dtype, *manifest.value_range, from_files=_has_16_bit_depth(manifest))


def get_black_level(manifest: Manifest) -> float:
    """Returns the stored value that pads images."""
    intensity_range = get_stored_intensity_range(manifest)
    return intensity_range[0] if intensity_range else 0


def _has_16_bit_depth(manifest: Manifest) -> bool:
    return manifest.image_options.depth == 16


@dataclass(frozen=True)
class PixelScaling:
    """A linear map from stored values to float32."""

    factor: float
    offset: float
    black_level: float  # after scaling
    clips_to_unit_range: bool

    @classmethod
    def from_manifest(cls, manifest: Manifest, scale: Scale) -> PixelScaling | None:
        """Returns the map for the `scale` option of `load`, or None for `scale=None`."""
        if scale is None:
            return None
        factor, offset = intensity.get_scale_and_offset(
            scale, manifest.dtype, *manifest.value_range, from_files=_has_16_bit_depth(manifest)
        )
        if isinstance(scale, str):
            black_level, _ = intensity.SCALES[scale]
            return cls(factor, offset, black_level, clips_to_unit_range=False)
        return cls(factor, offset, black_level=0, clips_to_unit_range=True)

    def scale_pixels(self, pixels: np.ndarray) -> np.ndarray:
        scaled_pixels = pixels.astype(np.float32) * np.float32(self.factor) + np.float32(self.offset)
        return scaled_pixels.clip(0, 1) if self.clips_to_unit_range else scaled_pixels


@dataclass(frozen=True)
class RecordDecoder:
    """Decodes the image and the target of a stored record, at the stored size or at a requested one."""

    dtype: str
    is_raw: bool  # whether images are stored as uncompressed pixels
    intensity_range: tuple[float, float] | None
    resize_options: ImageOptions | None  # None if images keep their stored size
    output_shape: tuple[int | None, ...]  # None where it varies between records
    max_output_shape: tuple[int, ...]

    @classmethod
    def from_manifest(cls, manifest: Manifest, size: Any = None, fit: str = "stretch") -> RecordDecoder:
        """Returns the decoder for the `size` and `fit` options of `load`."""
        max_height, max_width, channels = manifest.largest_shape
        intensity_range = get_stored_intensity_range(manifest)
        options = ImageOptions(
            size=size,
            fit=fit,
            color="gray" if channels == 1 else None,
            encoding="raw",
            depth=16 if manifest.dtype == "uint16" else 8,
        )
        shape = tuple(manifest.shape)
        max_shape = tuple(manifest.largest_shape)
        if not options.size or options.size == shape[:2]:
            return cls(manifest.dtype, manifest.raw, intensity_range, None, shape, max_shape)

        if fit == "shorter" and None in shape:
            max_side = _ASSUMED_MAX_ASPECT_RATIO * options.size[0]
            shape = (None, None, channels)
            max_shape = (min(max_height, max_side), min(max_width, max_side), channels)
        else:
            shape = max_shape = (*options.compute_geometry(max_height, max_width).output_size, channels)
        return cls(manifest.dtype, manifest.raw, intensity_range, options, shape, max_shape)

    def decode_target(self, feature: Feature, record: StoredRecord) -> Any:
        """Returns the record's value of `feature`, aligned with the decoded image."""
        value = feature.decode_value(record)
        if not self.resize_options:
            return value
        return targets.transform_value(feature, value, self.resize_options.compute_geometry(*record.shape[:2]))

    def decode_image(self, record: StoredRecord) -> np.ndarray:
        """Returns the record's image as HWC pixels of the stored dtype. The array may be read-only."""
        if not self.resize_options:
            return preprocess.decode_stored_image(record.image, record.shape, self.dtype if self.is_raw else None)
        # Using the converter's code gives the same pixels as `convert`, and decodes a large JPEG at a reduced scale.
        image: bytes | np.ndarray = record.image
        if self.is_raw:
            image = preprocess.decode_stored_image(record.image, record.shape, self.dtype)
        resized_image = preprocess.preprocess_image(image, self.resize_options, self.intensity_range)
        return preprocess.decode_stored_image(resized_image.data, resized_image.shape, self.dtype)
