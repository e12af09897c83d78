"""What a source or an annotation parser knows about its samples before class indices exist.

A parser yields `RawColumn`s, and `builders.feature_builder` turns them into features, in the same way for every source.
"""

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from beam_jobs.class_names import ClassList
from schemas.features.base import FOLD, to_object_array
from schemas.features.boxes import Corners
from schemas.images.geometry import Size

type Labels = tuple[str, ...]  # one sample's labels as the source spells them; an integer is its decimal text


class ColumnKind(enum.Enum):
    """What `RawColumn.values` holds for each sample."""

    CLASS = enum.auto()  # an index into `categories`, whose items have one label, or none if it is absent
    CLASS_LIST = enum.auto()  # an index into `categories`, whose items have any number of labels
    NUMBERS = enum.auto()  # a float32 row with one regression target for each of `value_names`; NaN if absent
    SCALAR = enum.auto()  # an int64, a float32 or a str, which is stored as it is
    OBJECTS = enum.auto()  # `BoxAnnotations`
    MASK = enum.auto()  # a `MaskReference`, whose encoding gives indices into the declared names
    FOLD = enum.auto()  # an int8 index into the declared names, or `NO_FOLD`


_DEFAULT_NAMES = {
    ColumnKind.CLASS: "label",
    ColumnKind.CLASS_LIST: "labels",
    ColumnKind.NUMBERS: "target",
    ColumnKind.OBJECTS: "objects",
    ColumnKind.MASK: "mask",
    ColumnKind.FOLD: FOLD,
}


class LabelPolicy(enum.Enum):
    """How labels get their class indices where no class list decides. `builders.label_map` has the exact rules."""

    # Directories, tables and text. Names are sorted, so 1, 2, 3 become 0, 1, 2. Dense integers from 0 are kept.
    SORT_NAMES = enum.auto()
    # COCO and YOLO. The classes are the declared names, in their order, whether they occur or not.
    DECLARED_ORDER = enum.auto()
    # Arrays. Labels are indices from 0 into the declared names or a class list, so 1, 2, 3 are kept.
    CLASS_INDICES = enum.auto()
    # TFRecords. Integer labels are kept, and a class list only names them, as a label map does.
    KEEP_VALUES = enum.auto()
    # Boxes in TFRecords. As KEEP_VALUES, but an unused class 0 is the background, so each label is stored as one less.
    SKIP_BACKGROUND = enum.auto()


class PlaceholderRule(enum.Enum):
    """When the label -1 is a placeholder for "no label", and not a class."""

    NEVER = enum.auto()
    ALWAYS = enum.auto()
    BESIDE_ZERO = enum.auto()  # if it is the lowest integer, and 0 occurs, no other does, or there is a class list
    UNLESS_SIGNS = enum.auto()  # unless the labels outside test are exactly -1 and 1
    ONLY_FOR_TEST = enum.auto()  # if it is all that test has; anywhere else it is an error


class LabelCheck(enum.Flag):
    """Checks for labels that were probably misread. A class list settles both, so they apply only without one."""

    NONE = 0
    SPLITS = enum.auto()  # validation and test share labels with train
    SIMILAR_NAMES = enum.auto()  # no two labels differ only in letter case or spacing


@dataclass(frozen=True, kw_only=True)
class LabelSpec:
    """What a source declares about the classes of a column, and which rules apply to its labels."""

    policy: LabelPolicy = LabelPolicy.SORT_NAMES
    declared_names: Mapping[int, str] = field(default_factory=dict)  # by integer label, or by position
    declared_by: str = ""  # the file or key that has `declared_names`, for messages
    indicator_count: int = 0  # for one-hot or multi-hot rows, their length: that many classes exist
    class_list: ClassList | None = None  # one that the source holds; `--classes` takes precedence
    placeholder_rule: PlaceholderRule = PlaceholderRule.NEVER
    checks: LabelCheck = LabelCheck.NONE
    labelling_advice: str = ""  # if set, a dataset of one class gets a note that ends "To label them, ADVICE."
    is_from_tfshard: bool = False  # the labels are a tfshard dataset's class indices, so they need no notes


class NamedBox(NamedTuple):
    corners: Corners  # xmin, ymin, xmax, ymax
    label: str
    is_crowd: bool = False
    difficult: bool = False


class BoxAnnotations(NamedTuple):
    """The boxes of one image."""

    boxes: list[NamedBox]
    size: Size | None = None  # of the image that was annotated, if the annotation states it
    relative: bool = False  # the corners are fractions of that size, not pixels
    ignores_exif: bool = False  # the corners refer to the file's pixels, before its EXIF orientation is applied


@dataclass(frozen=True, eq=False)
class RawColumn:
    """One value for each sample of a `SourceScan`, in the order of its samples."""

    kind: ColumnKind
    values: np.ndarray
    is_present: np.ndarray  # False for a sample without a value, whose item in `values` is the kind's empty one
    name: str = ""  # of the feature, if it is not the kind's default, such as `label`
    origin: str = ""  # the file, array or key that the values come from, for messages
    categories: Sequence[Labels] = ()  # the distinct values of a CLASS or CLASS_LIST column
    value_names: tuple[str, ...] = ()  # of a NUMBERS column
    label_spec: LabelSpec = field(default_factory=LabelSpec)

    @classmethod
    def from_categories(
        cls,
        kind: ColumnKind,
        categories: Sequence[Labels],
        category_indices: np.ndarray,
        label_spec: LabelSpec,
        *,
        name: str = "",
        origin: str = "",
    ) -> RawColumn:
        """Creates a CLASS or CLASS_LIST column. An empty list of classes is a value, but an empty class is absent."""
        is_value = np.array([bool(labels) or kind is ColumnKind.CLASS_LIST for labels in categories], bool)
        return cls(kind, category_indices, is_value[category_indices], name, origin, categories, (), label_spec)

    @classmethod
    def from_labels(
        cls, kind: ColumnKind, sample_labels: Sequence[Labels], label_spec: LabelSpec, *, origin: str = ""
    ) -> RawColumn:
        """Creates a CLASS or CLASS_LIST column from the labels of each sample."""
        indices = {labels: index for index, labels in enumerate(dict.fromkeys(sample_labels))}
        category_indices = np.fromiter(map(indices.__getitem__, sample_labels), np.intp, len(sample_labels))
        return cls.from_categories(kind, list(indices), category_indices, label_spec, origin=origin)

    @classmethod
    def from_numbers(cls, rows: np.ndarray, value_names: Iterable[str]) -> RawColumn:
        """Creates a NUMBERS column from a matrix. A row with any value that is not finite in float32 is absent."""
        with np.errstate(over="ignore"):
            values = rows.astype(np.float32)
        is_present = np.isfinite(values).all(axis=1)
        values[~is_present] = np.nan
        return cls(ColumnKind.NUMBERS, values, is_present, value_names=tuple(value_names))

    @classmethod
    def from_objects[Value](
        cls, kind: ColumnKind, values: Sequence[Value | None], empty_value: Value, label_spec: LabelSpec
    ) -> RawColumn:
        """Creates an OBJECTS or MASK column. A sample whose value is None is absent, and gets `empty_value`."""
        is_present = np.array([value is not None for value in values], bool)
        filled_values = to_object_array([empty_value if value is None else value for value in values])
        return cls(kind, filled_values, is_present, label_spec=label_spec)

    @classmethod
    def from_scalars(cls, name: str, values: np.ndarray) -> RawColumn:
        """Creates a SCALAR column from int64, float32 or str objects. NaN and the empty string are absent."""
        is_present = values != "" if values.dtype == object else ~np.isnan(values)
        return cls(ColumnKind.SCALAR, values, is_present, name)

    @property
    def feature_name(self) -> str:
        return self.name or _DEFAULT_NAMES[self.kind]

    def select_rows(self, selection: np.ndarray) -> RawColumn:
        """Returns the rows that an index array or a boolean mask selects."""
        return replace(self, values=self.values[selection], is_present=self.is_present[selection])
