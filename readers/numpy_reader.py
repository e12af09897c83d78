"""Reads records as NumPy arrays, and preprocesses new images for inference, without TensorFlow."""

import bisect
import copy
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, overload

import numpy as np

from readers.dataset import Dataset, DatasetLocation
from readers.decoding import PixelScaling, RecordDecoder, Scale, get_stored_intensity_range
from readers.split_spec import select_records
from schemas import example
from schemas.errors import BadImage, UsageError
from schemas.images.options import ImageOptions
from schemas.images.preprocess import EncodedImage, preprocess_array, preprocess_file
from schemas.images.resize import to_dtype
from schemas.manifest import Manifest
from schemas.shard_io import ShardReader
from schemas.storage import files

_COLOR_BY_CHANNEL_COUNT: dict[int | None, str] = {1: "gray", 3: "rgb"}


class Record(NamedTuple):
    image: np.ndarray  # HWC, in the stored dtype
    label: Any  # the target, as `load` returns it for one record: an int, an array, or a dict of arrays
    id: str


class Records(Sequence[Record]):
    """A split in stored order. It holds no open file or lock, so it can be pickled, forked and shared by threads."""

    def __init__(self, dataset: Dataset, split: str, decoder: RecordDecoder, fold: int | None = None) -> None:
        self._dataset = dataset
        self._split = split
        self._decoder = decoder
        self._fold = fold
        self._target = dataset.manifest.schema.target
        self._slices = select_records(dataset, split, fold)
        # The index of each slice's first record, followed by the record count.
        self._slice_starts = list(itertools.accumulate((len(indices) for _, indices in self._slices), initial=0))
        self._readers_by_slice: dict[int, ShardReader] = {}

    def __repr__(self) -> str:
        fold_argument = "" if self._fold is None else f", fold={self._fold}"
        return f"readers.records({self._dataset.directory!r}, {self._split!r}{fold_argument})"

    def __len__(self) -> int:
        return self._slice_starts[-1]

    @overload
    def __getitem__(self, index: int) -> Record: ...

    @overload
    def __getitem__(self, index: slice) -> list[Record]: ...

    def __getitem__(self, index: int | slice) -> Record | list[Record]:
        if isinstance(index, slice):
            return [self[record_index] for record_index in range(len(self))[index]]
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"index {index} is out of range for {len(self):,} records")
        record_index = operator.index(index) % len(self)
        slice_index = bisect.bisect_right(self._slice_starts, record_index) - 1
        index_in_shard = self._slices[slice_index].indices[record_index - self._slice_starts[slice_index]]
        return self._decode_record(self._get_reader(slice_index).read_record(index_in_shard))

    def __iter__(self) -> Iterator[Record]:
        for slice_index, shard_slice in enumerate(self._slices):
            yield from map(self._decode_record, self._get_reader(slice_index).read_payloads(shard_slice.indices))

    def _get_reader(self, slice_index: int) -> ShardReader:
        """Creates each reader on first use, because that reads the shard's index file."""
        if slice_index not in self._readers_by_slice:
            shard = self._slices[slice_index].shard
            self._readers_by_slice[slice_index] = ShardReader(self._dataset.directory, shard)
        return self._readers_by_slice[slice_index]

    def _decode_record(self, payload: bytes) -> Record:
        stored_record = example.decode_record(payload)
        image = np.require(self._decoder.decode_image(stored_record), requirements=["C_CONTIGUOUS", "WRITEABLE"])
        return Record(image, self._decoder.decode_target(self._target, stored_record), stored_record.id)


def records(
    dataset: DatasetLocation, split: str = "train", *, fold: int | None = None, size: Any = None, fit: str = "stretch"
) -> Records:
    """Returns a split as a sequence of records, for PyTorch, Grain or plain Python. The options are those of `load`."""
    opened_dataset = Dataset.open(dataset)
    return Records(opened_dataset, split, RecordDecoder.from_manifest(opened_dataset.manifest, size, fit), fold)


def ids(dataset: DatasetLocation, split: str = "train", *, fold: int | None = None) -> list[str]:
    """Returns a split's ids in stored order, which is the order of `records`, and of `load` without shuffling."""
    opened_dataset = Dataset.open(dataset)
    return [
        example.decode_record(payload).id
        for shard, indices in select_records(opened_dataset, split, fold)
        for payload in ShardReader(opened_dataset.directory, shard).read_payloads(indices)
    ]


def preprocess(
    dataset: DatasetLocation,
    file: DatasetLocation | bytes | np.ndarray,
    *,
    size: Any = None,
    fit: str = "stretch",
    scale: Scale = "unit",
) -> np.ndarray:
    """Returns a new image as `load` would, with the same `size`, `fit` and `scale`, had it been in the source.

    `file` is a path, the bytes of an image file, or HWC pixels like a row of the source's array.
    """
    manifest = Dataset.open(dataset).manifest
    scaling = PixelScaling.from_manifest(manifest, scale)
    if isinstance(file, np.ndarray):
        encoded_image = _encode_array(np.atleast_3d(file), manifest)
    elif isinstance(file, bytes):
        encoded_image = _encode_file(file, "The image", manifest)
    else:
        encoded_image = _encode_file(files.read_bytes(files.get_absolute_path(file)), str(file), manifest)
    record = example.StoredRecord(encoded_image.data, encoded_image.shape, id="")
    pixels = RecordDecoder.from_manifest(manifest, size, fit).decode_image(record)
    return scaling.scale_pixels(pixels) if scaling else np.array(pixels)


def _get_effective_image_options(manifest: Manifest) -> ImageOptions:
    """Returns options that give a new image the stored form.

    The recorded options do not suffice: a source of arrays, or of equally sized files, determines a size and a
    channel count that no option set.
    """
    options = manifest.image_options
    height, width, channels = manifest.shape
    uniform_size = (height, width) if height and width else None
    return copy.replace(
        options,
        size=options.size or uniform_size,
        color=_COLOR_BY_CHANNEL_COUNT.get(channels),
        encoding="raw" if manifest.raw else options.encoding,
    )


def _encode_array(array: np.ndarray, manifest: Manifest) -> EncodedImage:
    """Encodes HWC pixels as the dataset stores its images."""
    options = _get_effective_image_options(manifest)
    has_usable_channels = bool(options.color) or array.shape[2] == manifest.shape[2]
    if array.ndim != 3 or array.dtype != manifest.dtype or not has_usable_channels:
        raise UsageError(
            f"{manifest.name} needs one HWC image of {manifest.dtype}, got an array of {array.dtype} {array.shape}.",
            "incompatible_array",
        )
    if options.encoding == "auto":
        options = copy.replace(options, encoding="png")
    return preprocess_array(array, options, get_stored_intensity_range(manifest))


def _encode_file(data: bytes, display_name: str, manifest: Manifest) -> EncodedImage:
    """Encodes the content of an image file as the dataset stores its images."""
    options = _get_effective_image_options(manifest)
    intensity_range = get_stored_intensity_range(manifest)
    if not options.color or not intensity_range:
        raise UsageError(
            f"{manifest.name} does not store grayscale or RGB intensities, so an image file cannot be converted to "
            "match it. Pass an array.",
            "array_required",
        )
    try:
        image = preprocess_file(data, options)
    except BadImage as error:
        raise BadImage(f"{display_name} {error}", error.code) from None
    if manifest.dtype == f"uint{options.depth}":
        return image

    # The dataset stores raw arrays of another dtype, so the 8-bit pixels are mapped to their range.
    black, white = intensity_range
    values = np.frombuffer(image.data, np.uint8) * ((white - black) / 255) + black
    return image._replace(data=to_dtype(values, np.dtype(manifest.dtype)).tobytes())
