"""Sources of raw pixels: arrays with one image in each row, and directories with one image in each `.npy` file."""

import dataclasses
import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from beam_jobs.annotations.context import AnnotationFiles
from beam_jobs.sample_table import SampleTable, hash_strings
from beam_jobs.settings import Settings
from beam_jobs.source_scan import PixelFormat, SourceScan
from beam_jobs.sources.arrays import targets
from beam_jobs.sources.arrays.model import ArrayDataset, ArrayPart
from beam_jobs.sources.arrays.npz import NpyHeader, parse_npy_header
from beam_jobs.sources.base import ImageData, Source, SourceCandidate
from beam_jobs.sources.catalog import entries
from beam_jobs.sources.directory_tree import DirectoryEntries
from beam_jobs.sources.image_directory import FILE_OPEN_COST_BYTES, ImageDirectorySource
from schemas import naming
from schemas.errors import BadImage, RejectionCode, TfshardError, UsageError
from schemas.example import Shape
from schemas.images import intensity, limits
from schemas.images.options import ImageOptions

IMAGE_BESIDE_ARRAYS = "image beside the arrays"  # a key of `ignored` in the report
_MAX_USUAL_CHANNELS = 4


@dataclass(frozen=True)
class ArraySource(Source):
    """Each row of an image array is one sample. Its `file_index` is that of the part, and its `offset` the row."""

    arrays: ArrayDataset
    root: str
    settings: Settings
    pixel_format: PixelFormat

    @classmethod
    def from_arrays(cls, arrays: ArrayDataset, root: str, settings: Settings) -> ArraySource:
        """Drops empty parts, and checks that the others are consistent and can be stored as `settings` requests."""
        parts = [part for part in arrays.parts if part.images.shape[0]]
        _check_consistent_parts(parts)
        if len(set(arrays.class_names)) < len(arrays.class_names):
            raise TfshardError(
                f"The class names in {root} contain a duplicate. Give each class a unique name.", "duplicate_class_name"
            )
        dtype = np.dtype(parts[0].images.dtype).name if parts else "uint8"
        for part in parts:
            _, height, width, channels = part.images.shape
            check_storable(part.name, (height, width, channels), dtype, settings.image_options)
        display_name = parts[0].name if parts else root
        pixel_format = get_array_pixel_format(
            display_name, dtype, settings.image_options, lambda: _compute_value_range(parts)
        )
        class_names = arrays.class_names or entries.get_class_names(settings.source)
        return cls(dataclasses.replace(arrays, parts=parts, class_names=class_names), root, settings, pixel_format)

    def scan_samples(self, annotation_files: AnnotationFiles) -> SourceScan:
        tables = [_build_sample_table(part, part_index) for part_index, part in enumerate(self.arrays.parts)]
        samples = SampleTable.concatenate_tables(tables) if tables else SampleTable.from_ids([])
        scan = SourceScan(samples=samples, pixel_format=self.pixel_format, diagnostics=self.arrays.diagnostics)
        if not tables:
            return scan
        return targets.add_array_target(scan, self.arrays, self.settings)

    def read_images(self, samples: SampleTable) -> Iterable[ImageData]:
        images_by_index: dict[int, np.ndarray] = {}
        for part_index in set(samples.rows["file_index"].tolist()):
            sample_indices = np.flatnonzero(samples.rows["file_index"] == part_index)
            images = self.arrays.parts[part_index].images.read_rows(samples.rows["offset"][sample_indices])
            images_by_index.update(zip(sample_indices.tolist(), _make_contiguous(images), strict=True))
        yield from (images_by_index[index] for index in range(len(samples)))

    def relocate_paths(self, relocate_path: Callable[[str], str]) -> ArraySource:
        def get_worker_path(path: str) -> str:
            return self.arrays.remote_urls.get(path) or relocate_path(path)

        parts = [part.relocate_paths(get_worker_path) for part in self.arrays.parts]
        return dataclasses.replace(self, arrays=dataclasses.replace(self.arrays, parts=parts))


def _check_consistent_parts(parts: Sequence[ArrayPart]) -> None:
    """Raises `TfshardError` unless all parts have the same image dtype, channel count and type of label."""
    names_by_pixel_type = {
        f"{np.dtype(part.images.dtype).name} with {part.images.shape[3]} channels": part.name for part in parts
    }
    if len(names_by_pixel_type) > 1:
        differences = ", ".join(f"{pixel_type} in {name}" for pixel_type, name in names_by_pixel_type.items())
        raise TfshardError(
            f"The image arrays differ: {differences}. Save them with the same dtype and channel count.",
            "inconsistent_image_arrays",
        )
    if len({part.labels.is_text for part in parts if part.labels}) > 1:
        raise TfshardError(
            "Some label arrays contain names and others contain numbers. Save them all in the same form.",
            "inconsistent_label_arrays",
        )


def _build_sample_table(part: ArrayPart, part_index: int) -> SampleTable:
    row_count = part.images.shape[0]
    return SampleTable.from_ids(
        [f"{part.name}#{row}" for row in range(row_count)],
        split=naming.SPLITS.index(part.split),
        size=part.images.row_bytes,
        version_hash=hash_strings([part.version]),
        file_index=part_index,
        offset=np.arange(row_count),
    )


def _compute_value_range(parts: Sequence[ArrayPart]) -> tuple[float, float]:
    arrays = [part.images.map_array() for part in parts]
    return min(float(np.nanmin(array)) for array in arrays), max(float(np.nanmax(array)) for array in arrays)


def _make_contiguous(images: np.ndarray) -> np.ndarray:
    """Returns NHWC `images` as a little-endian, C-contiguous array."""
    dtype = images.dtype.newbyteorder("<")
    if images.flags.c_contiguous:
        return images.astype(dtype, copy=False)
    interleaved = np.empty(images.shape, dtype)
    for channel in range(images.shape[3]):  # several times faster than a single strided copy
        interleaved[..., channel] = images[..., channel]
    return interleaved


@dataclass(frozen=True)
class NpyDirectorySource(ImageDirectorySource):
    """A directory with one `.npy` file for each image. It is labelled like a directory of image files."""

    dtype: str
    channel_count: int

    @classmethod
    def from_header(cls, candidate: SourceCandidate, header: NpyHeader, path: str) -> NpyDirectorySource:
        """Returns a source whose files must all have the dtype and channel count in `header`, that of `path`."""
        axes = get_hwc_axes(header.shape)
        assert axes
        height, width = (header.shape[axis] for axis in axes[:2])
        channel_count = header.shape[axes[2]] if len(axes) == 3 else 1
        dtype = header.dtype.name
        image_options = candidate.settings.image_options
        check_storable(path, (height, width, channel_count), dtype, image_options)
        if _needs_intensity_range(dtype, image_options):
            raise UsageError(
                f"{path} contains {dtype} values, whose intensity range is unknown. Omit --encoding and --fit.",
                "unknown_intensity_range",
            )
        return cls(candidate.path, candidate.settings, candidate.content_version, dtype, channel_count)

    def read_images(self, samples: SampleTable) -> Iterable[ImageData]:
        return (self._decode_npy(data) if isinstance(data, bytes) else data for data in super().read_images(samples))

    def _select_images(self, directory: DirectoryEntries) -> DirectoryEntries:
        image_paths = [entry.name for entry in directory.images]
        return DirectoryEntries(
            directory.path,
            images=[entry for entry in directory.other_files if entry.name.endswith(".npy")],
            other_files=sorted(entry for entry in directory.other_files if not entry.name.endswith(".npy")),
            ignored_paths={**directory.ignored_paths, IMAGE_BESIDE_ARRAYS: image_paths},
        )

    def _get_pixel_format(self) -> PixelFormat:
        return PixelFormat(is_encoded=False, dtype=self.dtype, opening_cost=FILE_OPEN_COST_BYTES)

    def _decode_npy(self, data: bytes) -> ImageData:
        header = parse_npy_header(data)
        if not header or not header.is_numeric or header.end_offset > len(data):
            return BadImage("is a damaged or truncated .npy file", RejectionCode.DAMAGED_FILE)
        axes = get_hwc_axes(header.shape)
        if not axes:
            reason = f"contains an array of shape {header.shape}, which is not a single image"
            return BadImage(reason, RejectionCode.INVALID_SHAPE)
        pixels = np.atleast_3d(np.load(io.BytesIO(data)).transpose(axes))
        if (pixels.dtype.name, pixels.shape[2]) != (self.dtype, self.channel_count):
            reason = (
                f"contains {pixels.dtype.name} with {pixels.shape[2]} channels, "
                f"but the first file contains {self.dtype} with {self.channel_count}"
            )
            return BadImage(reason, RejectionCode.INVALID_SHAPE)
        return np.ascontiguousarray(pixels, pixels.dtype.newbyteorder("<"))


def get_hwc_axes(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Returns the axis order that makes one image HW or HWC, or None if `shape` suggests several images or labels."""
    if len(shape) == 2:
        return (0, 1) if min(shape) > 1 else None
    if len(shape) != 3 or 0 in shape:
        return None
    first_size, middle_size, last_size = shape
    if last_size <= _MAX_USUAL_CHANNELS or last_size < first_size == middle_size:
        return 0, 1, 2
    return (1, 2, 0) if first_size <= _MAX_USUAL_CHANNELS else None


def check_storable(name: str, shape: Shape, dtype: str, image_options: ImageOptions) -> None:
    """Raises `TfshardError` if raw images of this HWC `shape` are too large or do not suit `image_options`."""
    height, width, channel_count = shape
    try:
        limits.check_source_size(height, width)
    except BadImage as error:
        raise TfshardError(f"Each image in {name} {error}.", "invalid_image_size") from None
    if channel_count in (1, 3):
        return
    is_rgba = channel_count == 4 and dtype == "uint8"
    if is_rgba and image_options.color:
        return
    if _requests_encoding(image_options) or image_options.color:
        remedy = "pass --color rgb" if is_rgba else "omit --color and --encoding"
        raise TfshardError(
            f"{name} has {channel_count} channels, so it is neither grayscale nor RGB; {remedy}.",
            "unsupported_channel_count",
        )


def get_array_pixel_format(
    name: str, dtype: str, image_options: ImageOptions, compute_value_range: Callable[[], tuple[float, float]]
) -> PixelFormat:
    """Returns the pixel format of raw images of `dtype`.

    `extremes` returns the minimum and maximum pixel value. It reads every image, so it is called only if necessary.
    """
    if not _needs_intensity_range(dtype, image_options):
        return PixelFormat(is_encoded=False, dtype=dtype)
    min_value, max_value = compute_value_range()
    intensity_range = intensity.get_intensity_range(dtype, min_value, max_value)
    if not _requests_encoding(image_options):
        return PixelFormat(is_encoded=False, dtype=dtype, intensity_range=intensity_range)
    if intensity_range is None:
        raise TfshardError(
            f"{name} contains {dtype} values from {min_value:g} to {max_value:g}, which is not a known intensity "
            "range, so it cannot be stored as JPEG or PNG. Omit --encoding to store it exactly.",
            "unknown_intensity_range",
        )
    return PixelFormat(is_encoded=False, dtype="uint8", intensity_range=intensity_range)


def _requests_encoding(image_options: ImageOptions) -> bool:
    return image_options.encoding in ("jpeg", "png")


def _needs_intensity_range(dtype: str, image_options: ImageOptions) -> bool:
    """Returns whether encoding or letterboxing needs black and white levels that `dtype` does not imply."""
    return dtype != "uint8" and (_requests_encoding(image_options) or image_options.fit == "pad")
