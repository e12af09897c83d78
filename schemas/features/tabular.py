"""Features without classes: regression targets, and table columns that are stored beside the target."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from schemas import example
from schemas.example import EncodedField, StoredRecord
from schemas.features.base import (
    NO_CLASS,
    Dtype,
    Feature,
    FieldSpec,
    Stats,
    Values,
    make_tfds_feature,
    make_tfds_scalar,
)

_STRATUM_COUNT = 10
_DTYPE_DESCRIPTIONS = {"int64": "integers", "float32": "floats", "string": "text"}


@dataclass(frozen=True)
class RegressionFeature(Feature):
    """Regression. A value has one float for each of `names`, all of which are NaN in a split without targets."""

    kind: str = field(default="numbers", kw_only=True)
    name: str = "target"
    names: tuple[str, ...] = ()

    @property
    def field_specs(self) -> Sequence[FieldSpec]:
        return [FieldSpec(self.name, "float32", (len(self.names),), value_names=self.names)]

    def encode_value(self, value: Sequence[float]) -> tuple[EncodedField, ...]:
        return (example.encode_floats(self.name, value),)

    def decode_value(self, record: StoredRecord) -> np.ndarray:
        return np.array(record.get_floats(self.name), np.float32)

    def compute_stats(self, values: Values) -> Stats:
        matrix = self._to_matrix(values)
        complete_rows = matrix[~np.isnan(matrix).any(axis=1)]
        if not len(complete_rows):
            return Stats()
        return Stats(
            known=len(complete_rows),
            lowest=complete_rows.min(axis=0).tolist(),
            highest=complete_rows.max(axis=0).tolist(),
        )

    def get_strata(self, values: Values) -> np.ndarray:
        """The strata are bins of equal width over the range of the first target."""
        first_targets = self._to_matrix(values)[:, 0]
        stats = self.get_total_stats()
        inner_edges = np.empty(0)
        if stats.known:
            inner_edges = np.linspace(stats.lowest[0], stats.highest[0], _STRATUM_COUNT + 1)[1:-1]
        bin_indices = np.searchsorted(inner_edges, first_targets)
        return np.where(np.isnan(first_targets), NO_CLASS, bin_indices).astype(np.int32)

    def format_value(self, value: Sequence[float]) -> str:
        texts = [f"{name} {number:g}" for name, number in zip(self.names, value, strict=True) if not np.isnan(number)]
        return ", ".join(texts) or "none"

    def describe_feature(self) -> str:
        stats = self.get_total_stats()
        ranges = zip(self.names, stats.lowest, stats.highest, strict=False)
        return "regression: " + ", ".join(f"{name} from {low:g} to {high:g}" for name, low, high in ranges)

    def to_tfds_feature(self) -> dict[str, Any]:
        tensor = {"shape": {"dimensions": [str(len(self.names))]}, "dtype": "float32", "encoding": "none"}
        return make_tfds_feature("tensor_feature.Tensor", tensor=tensor)

    def _to_matrix(self, values: Values) -> np.ndarray:
        """Returns one row for each record and one column for each target."""
        return np.asarray(values, np.float32).reshape(-1, len(self.names))


@dataclass(frozen=True)
class ScalarFeature(Feature):
    """A column of integers, floats or text. A missing float is NaN, and missing text is the empty string."""

    kind: str = field(default="column", kw_only=True)
    dtype: Dtype = "string"

    @property
    def field_specs(self) -> Sequence[FieldSpec]:
        return [FieldSpec(self.name, self.dtype)]

    def encode_value(self, value: Any) -> tuple[EncodedField, ...]:
        match self.dtype:
            case "string":
                return (example.encode_bytes(self.name, value.encode()),)
            case "int64":
                return (example.encode_integers(self.name, [value]),)
            case "float32":
                return (example.encode_floats(self.name, [value]),)

    def decode_value(self, record: StoredRecord) -> int | float | str:
        match self.dtype:
            case "string":
                return record.get_bytes(self.name).decode()
            case "int64":
                return record.get_integers(self.name)[0]
            case "float32":
                return record.get_floats(self.name)[0]

    def compute_stats(self, values: Values) -> Stats:
        if self.dtype == "string":
            return Stats(known=sum(map(bool, values)))
        return Stats(known=int(np.isfinite(np.asarray(values, self.dtype)).sum()))

    def get_strata(self, values: Values) -> np.ndarray:
        return np.full(len(values), NO_CLASS, np.int32)

    def format_value(self, value: Any) -> str:
        return f"{value:g}" if self.dtype == "float32" else str(value)

    def describe_feature(self) -> str:
        return _DTYPE_DESCRIPTIONS[self.dtype]

    def to_tfds_feature(self) -> dict[str, Any]:
        if self.dtype == "string":
            return make_tfds_feature("text_feature.Text", text={})
        return make_tfds_scalar(self.dtype)
