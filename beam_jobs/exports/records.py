"""Which of a dataset's records go into each exported file, and how each record is rewritten for Model Garden."""

import copy
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from beam_jobs.exports.model_garden import create_model_garden_task
from schemas import example, export_format
from schemas.errors import TfshardError
from schemas.example import EncodedField, Shape, StoredRecord
from schemas.features.base import Feature, FieldSpec
from schemas.features.schema import Schema
from schemas.images import preprocess
from schemas.images.codecs import png
from schemas.manifest import Manifest, Shard

_COST_PER_RECORD_BYTES = 4 << 10
_PNG_DTYPE_BY_INTENSITY_RANGE: dict[tuple[float, float] | None, str] = {(0, 255): "uint8", (0, 65535): "uint16"}


@dataclass(frozen=True)
class ExportPart:
    """One exported file, which holds a contiguous range of one shard's records."""

    filename: str
    shard: Shard
    record_indices: range  # indices within the shard
    first_source_id: int  # the `image/source_id` of the first record; they count from 1 through the whole dataset


def plan_export_parts(manifest: Manifest) -> Iterator[ExportPart]:
    """Yields one file for each non-empty shard, in the dataset's order.

    A trainer can select records only by file, so a train shard is also divided wherever a fold ends.
    """
    next_source_id = 1
    for split in manifest.splits:
        shards = [shard for shard in manifest.shards if shard.split == split]
        for prefix, split_indices in _get_record_ranges_by_prefix(manifest, split).items():
            shard_ranges = list(_find_shard_ranges(shards, split_indices))
            for file_index, (shard, record_indices) in enumerate(shard_ranges):
                filename = export_format.get_shard_filename(prefix, file_index, len(shard_ranges))
                yield ExportPart(filename, shard, record_indices, next_source_id)
                next_source_id += len(record_indices)


def _get_record_ranges_by_prefix(manifest: Manifest, split: str) -> dict[str, range]:
    """Returns the file name prefix of each fold, or of the whole split, with the indices of its records in `split`."""
    if not manifest.fold or split != "train":
        return {export_format.get_file_prefix(split): range(manifest.splits[split])}
    fold_offsets = itertools.accumulate(manifest.fold.get_class_counts()[split], initial=0)  # train is sorted by fold
    return {
        export_format.get_file_prefix(split, fold): range(start, stop)
        for fold, (start, stop) in enumerate(itertools.pairwise(fold_offsets))
    }


def _find_shard_ranges(shards: Sequence[Shard], split_indices: range) -> Iterator[tuple[Shard, range]]:
    """Yields each shard that holds some of `split_indices`, with the indices of those records within the shard."""
    shard_offset = 0
    for shard in shards:
        start = max(split_indices.start - shard_offset, 0)
        stop = min(split_indices.stop - shard_offset, shard.count)
        if start < stop:
            yield shard, range(start, stop)
        shard_offset += shard.count


@dataclass(frozen=True)
class RewriteSpec:
    """Everything besides a record that determines its exported form."""

    schema: Schema  # without statistics, which change with every update of the dataset
    raw_dtype: str | None  # of the stored pixels; None for JPEG and PNG images, which are copied
    exported_dtype: str  # of the exported images

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> RewriteSpec:
        """Raises `TfshardError` if the dataset has raw pixels that a PNG cannot hold."""
        schema = copy.replace(manifest.schema, features=tuple(feature.with_stats({}) for feature in manifest.features))
        exported_dtype = _choose_png_dtype(manifest) if manifest.raw else manifest.dtype
        return cls(schema, manifest.raw_dtype, exported_dtype)

    @property
    def features(self) -> Sequence[Feature]:
        return self.schema.features

    def estimate_cost(self, shard: Shard, record_count: int) -> int:
        """Returns the cost of exporting `record_count` records of `shard`, in bytes of JPEG that convert as slowly."""
        byte_count = shard.size * record_count // shard.count
        image_cost = byte_count * 4 if self.raw_dtype else byte_count // 4  # encoding a PNG, or only copying
        return record_count * _COST_PER_RECORD_BYTES + image_cost


def _choose_png_dtype(manifest: Manifest) -> str:
    """Returns the dtype of a PNG that preserves the raw pixels' values and their white level."""
    channel_count = manifest.shape[2]
    if channel_count not in (1, 3):
        raise TfshardError(
            f"{manifest.name} has images of {channel_count or 'varying numbers of'} channels, and Model Garden reads "
            "gray or RGB. Convert it again with --color rgb if they are RGBA, or from arrays of 1 or 3 channels.",
            "unsupported_channel_count",
        )
    min_value, max_value = manifest.value_range
    png_dtype = _PNG_DTYPE_BY_INTENSITY_RANGE.get(manifest.intensity_range)
    if png_dtype and np.dtype(manifest.dtype).kind in "iu" and min_value >= 0:
        return png_dtype
    if manifest.intensity_range:
        remedy = "Convert it again with --encoding png, which scales them to 8 bits."
    else:
        remedy = "Scale the arrays to uint8 and convert them again."
    raise TfshardError(
        f"{manifest.name} holds raw {manifest.dtype} pixels from {min_value:g} to {max_value:g}. Model Garden reads "
        f"only JPEG and PNG, which cannot hold those values. {remedy}",
        "unsupported_pixel_values",
    )


class RecordRewriter:
    """Rewrites serialized records. Features for which Model Garden has no key keep their stored keys."""

    def __init__(self, spec: RewriteSpec) -> None:
        self._spec = spec
        self._task = create_model_garden_task(spec.schema.target)
        copied_features = spec.schema.columns if self._task else spec.schema.features
        self._copied_field_specs = [field_spec for feature in copied_features for field_spec in feature.field_specs]

    def rewrite_record(self, payload: bytes, source_id: int) -> bytes:
        """Returns the exported `tf.train.Example` for the stored one in `payload`."""
        record = example.decode_record(payload)
        image = record.image
        if self._spec.raw_dtype:
            pixels = preprocess.decode_stored_image(image, record.shape, self._spec.raw_dtype)
            image = png.encode_png(pixels.astype(self._spec.exported_dtype, copy=False))
        fields = [
            example.encode_bytes(export_format.IMAGE_KEY, image),
            example.encode_bytes(export_format.ID_KEY, record.id.encode()),
            example.encode_bytes(export_format.SOURCE_ID_KEY, b"%d" % source_id),
        ]
        if self._task:
            fields += self._task.encode_target(record)
        fields += [_copy_field(field_spec, record) for field_spec in self._copied_field_specs]
        image_metadata = _encode_image_metadata(record.shape, image.startswith(png.SIGNATURE))
        return example.join_fields([image_metadata, *(field.encoded for field in fields)])


@functools.lru_cache(4096)
def _encode_image_metadata(shape: Shape, is_png: bool) -> bytes:
    """Returns the concatenated fields for an image's height, width, channels and format."""
    shape_keys = ("image/height", "image/width", "image/channels")
    fields = [example.encode_integers(key, [length]) for key, length in zip(shape_keys, shape, strict=True)]
    fields.append(example.encode_bytes("image/format", b"png" if is_png else b"jpeg"))
    return b"".join(field.encoded for field in fields)


def _copy_field(field_spec: FieldSpec, record: StoredRecord) -> EncodedField:
    key = field_spec.key
    match field_spec.dtype:
        case "string":
            return example.encode_bytes(key, record.get_bytes(key))
        case "int64":
            return example.encode_integers(key, record.get_integers(key))
        case _:
            return example.encode_floats(key, record.get_floats(key))
