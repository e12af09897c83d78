"""The options of `load` and their validation, which needs no TensorFlow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from readers.decoding import PixelScaling
from readers.split_spec import ShardSlice, count_records, take_range
from readers.targets import BoxFormat, has_geometry, is_single_label
from schemas.errors import UsageError, check_choice, check_integer
from schemas.features.base import GeometryKind
from schemas.images.geometry import Size
from schemas.manifest import Manifest

LABEL_MODES = ("int", "one_hot", "binary", None)
AUGMENTATIONS = ("crop", "flip")
BUILTIN_COLUMNS = ("id", "height", "width")  # `inputs` and `extras` accept these and the schema's columns


@dataclass(frozen=True)
class LoadOptions:
    """The arguments of `load`, which documents them, with defaults resolved."""

    batch_size: int | None
    shuffle: bool
    seed: int
    start_epoch: int
    size: Size | None
    fit: str
    augment: Sequence[str]
    scaling: PixelScaling | None
    ragged: bool
    drop_remainder: bool
    epoch_count: int | None  # None repeats indefinitely
    label_mode: str | None
    box_format: BoxFormat | None  # None unless it was given explicitly
    inputs: Sequence[str]
    extras: Sequence[str]
    transform: Callable[..., Any] | None
    cache: bool | None
    shard: tuple[int, int] | None
    equal_steps: bool

    def check_values(self, manifest: Manifest, splits: set[str]) -> None:
        """Raises `UsageError` if an option is invalid, or does not apply to the stored `splits` that will be read."""
        if self.batch_size is not None:
            check_integer("batch_size", self.batch_size, 1, 2**63 - 1)
        if self.epoch_count is not None:
            check_integer("repeat", self.epoch_count, 1, 2**31)
        check_integer("seed", self.seed, -(2**63), 2**63 - 1)
        check_integer("start_epoch", self.start_epoch, 0, 2**31)
        self._check_columns(manifest)
        self._check_shard()
        self._check_augment(manifest)
        check_choice("label_mode", self.label_mode, LABEL_MODES)
        self._check_splits_are_labelled(manifest, splits)
        self._check_target_options(manifest)

    def count_steps(self, record_count: int) -> int:
        """Returns the number of elements in an epoch of `record_count` records."""
        full_batch_count, remainder = divmod(record_count, int(self.batch_size or 1))
        return full_batch_count + 1 if remainder and not self.drop_remainder else full_batch_count

    def select_worker_records(self, slices: Sequence[ShardSlice]) -> list[ShardSlice]:
        """Returns the contiguous part of `slices` that `shard` selects. Parts differ in length by at most 1."""
        record_count = count_records(slices)
        worker_index, worker_count = map(int, self.shard or (0, 1))
        start = worker_index * record_count // worker_count
        stop = (worker_index + 1) * record_count // worker_count
        # A longer part drops its extra record only if that record would add a step.
        if self.equal_steps and self.count_steps(stop - start) > self.count_steps(record_count // worker_count):
            stop -= 1
        return take_range(slices, range(start, stop))

    def _check_columns(self, manifest: Manifest) -> None:
        column_names = [*BUILTIN_COLUMNS, *(feature.name for feature in manifest.schema.columns)]
        for name in self.inputs:
            check_choice("Each of inputs", name, column_names)
        for name in self.extras:
            check_choice("Each of extras", name, column_names)

    def _check_shard(self) -> None:
        if self.shard is None:
            return
        if not isinstance(self.shard, Sequence) or len(self.shard) != 2:
            raise UsageError(f"shard must be (index, count), got {self.shard!r}.", "invalid_shard")
        worker_index, worker_count = self.shard
        check_integer("The count in shard", worker_count, 1, 2**31)
        check_integer("The index in shard", worker_index, 0, worker_count - 1)

    def _check_augment(self, manifest: Manifest) -> None:
        for augmentation in self.augment:
            check_choice("Each of augment", augmentation, AUGMENTATIONS)
        if "crop" in self.augment and not self.size and None in manifest.shape:
            message = f"Image sizes vary in {manifest.name}, so augment='crop' needs size=, as in size=224."
            raise UsageError(message, "crop_needs_size")

    def _check_splits_are_labelled(self, manifest: Manifest, splits: set[str]) -> None:
        stats = manifest.schema.target.stats
        unlabelled_splits = sorted(split for split in splits if not stats[split].known)
        if not self.label_mode or not unlabelled_splits:
            return
        if self.label_mode == "int" and len(unlabelled_splits) == len(splits):
            return  # the default mode returns the placeholder targets, so that prediction needs no option
        problem = "has no labels to return" if len(splits) == 1 else "would mix labelled and unlabelled records"
        raise UsageError(
            f"label_mode={self.label_mode!r} {problem}: {unlabelled_splits[0]} is unlabelled in {manifest.name}. "
            "Pass label_mode=None to get only images.",
            "unlabelled_split",
        )

    def _check_target_options(self, manifest: Manifest) -> None:
        target = manifest.schema.target
        explanation = f"{manifest.name} has another target ({target.describe_feature()}). Omit the option."
        if self.box_format and not has_geometry(target, GeometryKind.BOXES):
            raise UsageError(f"box_format needs boxes, but {explanation}", "box_format_needs_boxes")
        if self.label_mode in ("one_hot", "binary") and not is_single_label(target):
            message = f"label_mode={self.label_mode!r} needs one class for each record, but {explanation}"
            raise UsageError(message, "label_mode_needs_single_label")
        if self.label_mode == "binary" and len(target.classes) != 2:
            message = f"label_mode='binary' needs 2 classes, but {manifest.name} has {len(target.classes) or 'none'}."
            raise UsageError(message, "binary_needs_two_classes")
