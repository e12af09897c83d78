"""Features that store class indices for a whole image: one label, multiple labels, and the cross-validation fold."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from schemas import example
from schemas.example import EncodedField, StoredRecord
from schemas.features.base import (
    FOLD,
    NO_CLASS,
    Codec,
    Feature,
    FieldSpec,
    Stats,
    Values,
    make_tfds_class_label,
    make_tfds_sequence,
)

COARSE_LABEL = "coarse_label"  # the name of the feature for CIFAR-100's superclasses

type _LabelSet = tuple[int, ...] | np.ndarray  # ascending class indices, or the decoded multi-hot vector


@dataclass(frozen=True)
class LabelFeature(Feature):
    """Single-label classification. A value is a class index, or `NO_CLASS` in an unlabelled split."""

    kind: str = field(default="label", kw_only=True)
    name: str = "label"

    @property
    def field_specs(self) -> Sequence[FieldSpec]:
        return [FieldSpec(self.name, "int64", padding=NO_CLASS, class_count=len(self.classes))]

    def encode_value(self, value: int) -> tuple[EncodedField, ...]:
        return _encode_label(self.name, value)

    def decode_value(self, record: StoredRecord) -> int:
        return record.get_integers(self.name)[0]

    def compute_stats(self, values: Values) -> Stats:
        labels = self.get_strata(values)
        unique_labels, counts = np.unique(labels[labels != NO_CLASS], return_counts=True)
        return Stats(int(counts.sum()), dict(zip(unique_labels.tolist(), counts.tolist(), strict=True)))

    def get_strata(self, values: Values) -> np.ndarray:
        return np.asarray(values, np.int32)

    def format_value(self, value: int) -> str:
        return "none" if value == NO_CLASS else self.classes[value]

    def describe_feature(self) -> str:
        return "classification"

    def to_tfds_feature(self) -> dict[str, Any]:
        return make_tfds_class_label(len(self.classes))


@functools.lru_cache(8192)
def _encode_label(key: str, label: int) -> tuple[EncodedField, ...]:
    return (example.encode_integers(key, [label]),)


@dataclass(frozen=True)
class FoldFeature(LabelFeature):
    """The cross-validation fold of a train record, or `NO_CLASS` in another split. `classes` has one name per fold.

    The train split is stored in order of fold, so each fold is a contiguous range of records.
    """

    kind: str = field(default="fold", kw_only=True)
    name: str = FOLD

    def describe_feature(self) -> str:
        description = f"{len(self.classes)} folds of train"
        if fold_sizes := self.get_class_counts().get("train"):
            description += f", {min(fold_sizes):,} to {max(fold_sizes):,} records each"
        return description


@dataclass(frozen=True)
class MultiLabelFeature(Feature):
    """Multi-label classification. A value is stored as a list of class indices and decoded to a multi-hot vector."""

    kind: str = field(default="labels", kw_only=True)
    name: str = "labels"

    @property
    def field_specs(self) -> Sequence[FieldSpec]:
        return [FieldSpec(self.name, "int64", (None,), codec=Codec.MULTI_HOT, class_count=len(self.classes))]

    def encode_value(self, value: tuple[int, ...]) -> tuple[EncodedField, ...]:
        return (example.encode_integers(self.name, value),)

    def decode_value(self, record: StoredRecord) -> np.ndarray:
        multi_hot = np.zeros(len(self.classes), np.float32)
        multi_hot[list(record.get_integers(self.name))] = 1
        return multi_hot

    def compute_stats(self, values: Values) -> Stats:
        return Stats.from_class_lists(map(_get_class_indices, values))

    def get_strata(self, values: Values) -> np.ndarray:
        """A record's stratum is the one of its classes that is least frequent in the dataset."""
        return self.find_rarest_classes(map(_get_class_indices, values))

    def format_value(self, value: _LabelSet) -> str:
        return ", ".join(self.classes[label] for label in _get_class_indices(value)) or "none"

    def describe_feature(self) -> str:
        return "multi-label classification; class counts are images"

    def to_tfds_feature(self) -> dict[str, Any]:
        return make_tfds_sequence(make_tfds_class_label(len(self.classes)))


def _get_class_indices(value: _LabelSet) -> Sequence[int]:
    return value if isinstance(value, tuple) else np.flatnonzero(value).tolist()
