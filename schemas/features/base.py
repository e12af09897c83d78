"""The `Feature` interface, through which the pipeline and the readers handle every kind of stored value."""

import dataclasses
import enum
import functools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np

from schemas import naming
from schemas.example import EncodedField, StoredRecord
from schemas.images.geometry import Geometry

NO_CLASS = -1  # the class index of a record without a label
FOLD = "fold"  # the name of the feature that holds the cross-validation fold

type Dtype = Literal["int64", "float32", "string"]
type Values = Sequence[Any] | np.ndarray  # one value for each record


class Codec(enum.Enum):
    """How a reader decodes the stored values of a field."""

    NONE = enum.auto()
    MULTI_HOT = enum.auto()  # a list of class indices, decoded to a float32 vector of length `class_count`
    PNG = enum.auto()  # an 8-bit grayscale PNG, decoded to (height, width, 1)


class GeometryKind(enum.Enum):
    """How a field changes when its image is cropped, resized, padded or flipped."""

    NONE = enum.auto()
    BOXES = enum.auto()  # rows of (ymin, xmin, ymax, xmax) in [0, 1]; a box outside the output image is dropped
    RASTER = enum.auto()  # one value for each pixel, resampled by nearest neighbour


@dataclass(frozen=True)
class FieldSpec:
    """Describes one key of the Example, so that a reader can parse, transform and batch it.

    Attributes:
        key: The key in the Example.
        dtype: The stored type.
        shape: The stored shape in one record. None is a dimension that varies between records.
        padding: The value that pads the field in a batch, and pads a raster whose image is letterboxed.
        codec: How the stored values are decoded.
        geometry_kind: How the decoded values change with the geometry of the image.
        instance_group: Fields with the same group name have one row for each object. When a box is dropped, its row
            is dropped from all of them. A field of boxes must have a group.
        class_count: The number of classes, if the field holds class indices.
        value_names: The name of each element, if the field holds regression targets.
        output_key: The field's key in the dict that readers return for a feature with several fields. Such a
            feature's other fields are stored, but not returned.
        output_dtype: The type to which `load` casts the decoded values, if any.
    """

    key: str
    dtype: Dtype
    shape: tuple[int | None, ...] = ()
    _: KW_ONLY
    padding: int = 0
    codec: Codec = Codec.NONE
    geometry_kind: GeometryKind = GeometryKind.NONE
    instance_group: str | None = None
    class_count: int | None = None
    value_names: tuple[str, ...] = ()
    output_key: str | None = None
    output_dtype: str | None = None


@dataclass(frozen=True)
class Stats:
    """Statistics of one feature over a set of records. The attribute names are keys in the manifest."""

    known: int = 0  # the number of records that have a value
    counts: dict[int, int] = field(default_factory=dict)  # by class index, in ascending order
    lowest: list[float] = field(default_factory=list)  # the minimum of each regression target
    highest: list[float] = field(default_factory=list)  # the maximum of each regression target

    @classmethod
    def from_class_lists(cls, class_lists: Iterable[Sequence[int]]) -> Stats:
        """Counts one list of class indices for each record. A record with an empty list has no value."""
        nonempty_lists = [labels for labels in class_lists if labels]
        counts = Counter([label for labels in nonempty_lists for label in labels])
        return cls(len(nonempty_lists), dict(sorted(counts.items())))

    def merge(self, other: Stats) -> Stats:
        """Returns the statistics of both sets of records together."""
        counts = self.counts | {label: self.counts.get(label, 0) + count for label, count in other.counts.items()}
        if len(counts) != len(self.counts):
            counts = dict(sorted(counts.items()))
        return Stats(
            known=self.known + other.known,
            counts=counts,
            lowest=_merge_extremes(min, self.lowest, other.lowest),
            highest=_merge_extremes(max, self.highest, other.highest),
        )


def _merge_extremes(select: Callable[[float, float], float], first: list[float], second: list[float]) -> list[float]:
    """Applies `select` elementwise. A list is empty if none of its records had a value."""
    if first and second:
        return list(map(select, first, second, strict=False))
    return first or second


class GeometryResult(NamedTuple):
    """The result of `Feature.apply_geometry`."""

    value: Any
    changes: Sequence[str] = ()  # keys of `changes` in the report, which counts each occurrence


@dataclass(frozen=True)
class Feature(ABC):
    """A named value in each record, with its encoding, its statistics and its TensorFlow Datasets (TFDS) metadata.

    The dataclass fields are the feature's JSON keys in the manifest.

    A value has up to three forms: as parsed from the source, as returned by `apply_geometry`, and as returned by
    `decode_value`. `compute_stats`, `get_strata` and `format_value` accept all of them.
    """

    # Whether values must go through `apply_geometry` before they are encoded. Only a target's may.
    depends_on_image: ClassVar[bool] = False

    kind: str = field(default="", kw_only=True)  # the key in `FEATURE_TYPES`; each subclass sets its default
    name: str
    classes: tuple[str, ...] = ()  # class names, by class index
    stats: dict[str, Stats] = field(default_factory=dict, kw_only=True)  # by split

    @property
    @abstractmethod
    def field_specs(self) -> Sequence[FieldSpec]:
        """The Example keys under which the feature is stored."""

    def apply_geometry(self, value: Any, geometry: Geometry) -> GeometryResult:
        """Transforms a parsed value to match an image that was stored with `geometry`.

        Raises `BadImage` if the value does not fit the image.
        """
        return GeometryResult(value)

    @abstractmethod
    def encode_value(self, value: Any) -> tuple[EncodedField, ...]:
        """Encodes one record's value, after `apply_geometry`, as one entry for each of `field_specs`."""

    @abstractmethod
    def decode_value(self, record: StoredRecord) -> Any:
        """Returns one record's value in the form that `readers.records` returns."""

    @abstractmethod
    def compute_stats(self, values: Values) -> Stats: ...

    @abstractmethod
    def get_strata(self, values: Values) -> np.ndarray:
        """Returns each record's stratum for stratified sampling, or `NO_CLASS` if it has none.

        If the feature has classes, a stratum is a class index.
        """

    @abstractmethod
    def format_value(self, value: Any) -> str:
        """Formats one record's value as a short caption."""

    @abstractmethod
    def describe_feature(self) -> str:
        """Returns a phrase for reports. That of a target starts with the name of the learning task."""

    @abstractmethod
    def to_tfds_feature(self) -> dict[str, Any]:
        """Returns the feature's entry in `features.json`."""

    def get_tfds_files(self) -> dict[str, str]:
        """Returns the text of each additional file that TFDS reads for this feature, by filename."""
        if not self.classes:
            return {}
        return {self.name + naming.TFDS_CLASSES_SUFFIX: "\n".join(self.classes)}

    def serialize_values(self, values: np.ndarray) -> bytes:
        """Returns bytes that differ whenever the stored form of the parsed `values` would.

        Ledgers store a hash of them, so they are part of the format: if they changed, an update would count every
        record as relabelled. This default covers numeric arrays, and object arrays of Python strings or of tuples of
        Python integers. NumPy scalars in an object array would give other bytes.
        """
        if values.dtype == object:
            return ascii(values.tolist()).encode()
        return values.tobytes()

    def with_stats(self, stats: Mapping[str, Stats]) -> Self:
        return dataclasses.replace(self, stats=dict(stats))

    def get_total_stats(self) -> Stats:
        """Returns the statistics of all splits together."""
        return functools.reduce(Stats.merge, self.stats.values(), Stats())

    def get_class_counts(self) -> dict[str, list[int]]:
        """Returns each split's counts, by class index."""
        labels = range(len(self.classes))
        return {split: [stats.counts.get(label, 0) for label in labels] for split, stats in self.stats.items()}

    def find_rarest_classes(self, class_lists: Iterable[Sequence[int]]) -> np.ndarray:
        """Returns the class of each list that is least frequent in the dataset, or `NO_CLASS` for an empty list."""
        counts = self.get_total_stats().counts
        rarest_classes = (
            min(labels, key=lambda label: counts.get(label, 0), default=NO_CLASS) for labels in class_lists
        )
        return np.fromiter(rarest_classes, np.int32)


def to_object_array(values: Sequence[Any]) -> np.ndarray:
    """Returns a 1-D object array. `np.array` would add a dimension if the values were sequences of equal length."""
    return np.fromiter(values, object, len(values))


def make_tfds_feature(python_class: str, **content: Any) -> dict[str, Any]:
    """Returns the JSON of a TFDS feature. `python_class` is relative to `tensorflow_datasets.core.features`."""
    return {"pythonClassName": f"tensorflow_datasets.core.features.{python_class}", **content}


def make_tfds_scalar(dtype: str) -> dict[str, Any]:
    return make_tfds_feature("scalar.Scalar", tensor={"shape": {}, "dtype": dtype, "encoding": "none"})


def make_tfds_class_label(class_count: int) -> dict[str, Any]:
    return make_tfds_feature("class_label_feature.ClassLabel", classLabel={"numClasses": str(class_count)})


def make_tfds_sequence(element: dict[str, Any]) -> dict[str, Any]:
    return make_tfds_feature("sequence_feature.Sequence", sequence={"feature": element, "length": "-1"})
