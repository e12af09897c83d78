"""What a TFRecord source declares about the classes under a key: in its metadata, in other keys, or in a list."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from beam_jobs.annotations.context import AnnotationFile
from beam_jobs.class_names import ClassList, is_integer, is_label_map, normalize_name
from beam_jobs.raw_column import LabelCheck, LabelPolicy, LabelSpec, PlaceholderRule
from beam_jobs.sources.tfrecords.keys import ObjectKeys
from beam_jobs.sources.tfrecords.record_table import ByteRange, Cell, RecordTable, format_value
from schemas import export_format
from schemas.errors import AmbiguousInputError, Interpretation, TfshardError, format_list
from schemas.features.base import NO_CLASS, Feature
from schemas.storage import files

CLASS_LIST_NAME = re.compile(r".*\.pbtxt|(labels|classes|label_?map|class_?names)\.txt", re.IGNORECASE)
_BINARY_DATA = re.compile("[\0-\x08\udc80-\udcff]")
_LABEL_MAP_HEAD_BYTES = 1 << 16


@dataclass(frozen=True, kw_only=True)
class ClassDeclarations:
    """Everything outside the records that may name their classes."""

    names_by_key: Mapping[str, Sequence[str]]  # from the metadata of the records' dataset
    tfshard_target: Feature | None  # the target, if the records are tfshard's own and it is the one being read
    explicit_list: ClassList | None  # from `--classes`
    explicit_file: AnnotationFile | None  # the file of `--classes`, which for masks may hold more than names
    list_paths: Mapping[str, str]  # where to read each class list beside the records, by its path in the source
    text_encoding: str | None

    def choose_class_list(self) -> ClassList | None:
        """Returns the list of `--classes`, or else the one that lies beside the records."""
        if self.explicit_list:
            return self.explicit_list
        lists_by_content = {}
        for source_path, read_path in self.list_paths.items():
            if source_path.endswith(".pbtxt") and not _is_label_map_file(read_path):
                continue  # graphs and configurations have the same suffix
            class_list = ClassList.from_file(read_path, self.text_encoding)
            lists_by_content[tuple(class_list.names)] = replace(class_list, path=source_path)
        if len(lists_by_content) > 1:
            raise AmbiguousInputError(
                "The source holds class lists that differ.",
                [Interpretation("", ["--classes", class_list.path]) for class_list in lists_by_content.values()],
                "several_class_lists",
            )
        return next(iter(lists_by_content.values()), None)

    def find_object_label_key(self, table: RecordTable, object_keys: ObjectKeys) -> str:
        """Returns the key of the objects' labels: one that has values, or else one that the metadata declares."""
        declared_keys = (key for key in object_keys.label_keys if key in self.names_by_key)
        return [*table.find_present_keys(object_keys.label_keys), *declared_keys, object_keys.label_keys[0]][0]

    def describe_labels(
        self, table: RecordTable, key: str, cells: Sequence[Cell], name_keys: Iterable[str], has_background: bool
    ) -> LabelSpec:
        """Returns the `LabelSpec` of `cells`, which are the labels under `key`.

        `name_keys` may hold a name for each integer label. With `has_background`, the label 0 may mean no object.
        """
        distinct_cells = set(cells)
        labels = {format_value(value) for cell in distinct_cells for value in cell}
        value_types = {type(value) for cell in distinct_cells for value in cell}
        are_integers = all(map(is_integer, labels))
        is_unreadable = not are_integers and (float in value_types or any(map(_BINARY_DATA.search, labels)))
        if ByteRange in value_types or is_unreadable:
            raise table.create_key_error(
                f"{key} holds neither class indices nor names",
                f"For regression, pass --target {key}. For segmentation, pass --keys mask={key}",
                "invalid_label_key",
            )
        if bytes in value_types or not are_integers:
            return LabelSpec(class_list=self.choose_class_list(), checks=LabelCheck.SPLITS | LabelCheck.SIMILAR_NAMES)

        if key in self.names_by_key:
            declared_by = key
            declared_names = self._get_metadata_names(key, labels, has_background)
        else:
            declared_by, declared_names = _read_names_from_records(table, key, cells, name_keys)
        return LabelSpec(
            policy=LabelPolicy.SKIP_BACKGROUND if has_background else LabelPolicy.KEEP_VALUES,
            declared_names=declared_names,
            declared_by=declared_by,
            class_list=self.choose_class_list(),
            placeholder_rule=PlaceholderRule.ALWAYS if key in self.names_by_key else PlaceholderRule.UNLESS_SIGNS,
            checks=LabelCheck.NONE if declared_by or has_background else LabelCheck.SPLITS,
            is_from_tfshard=self.tfshard_target is not None,
        )

    def _get_metadata_names(self, key: str, labels: Iterable[str], has_background: bool) -> dict[int, str]:
        first_label = export_format.FIRST_BOX_LABEL if self.tfshard_target and has_background else 0
        names = dict(enumerate(self.names_by_key[key], first_label))
        unnamed_labels = sorted(set(map(int, labels)) - names.keys() - {NO_CLASS})
        if names and unnamed_labels:
            raise TfshardError(
                f"{key} holds {format_list(unnamed_labels)}, which its dataset does not name. "
                "Check that the dataset's files are complete.",
                "unnamed_label",
            )
        return names


def _is_label_map_file(path: str) -> bool:
    return is_label_map(files.read_bytes(path, 0, _LABEL_MAP_HEAD_BYTES).decode("utf-8-sig", "replace"))


def _read_names_from_records(
    table: RecordTable, label_key: str, label_cells: Sequence[Cell], name_keys: Iterable[str]
) -> tuple[str, dict[int, str]]:
    """Returns the first of `name_keys` that names the integer labels, and each label's name. Both may be empty."""
    for name_key in table.find_present_keys(name_keys):
        if name_key == label_key or table.get_value_types(name_key) != {bytes}:
            continue
        if "/" not in name_key and not table.are_one_to_one(label_key, name_key):
            continue  # a key without a prefix, such as `class`, may be about something else
        names_by_label: dict[int, set[str]] = defaultdict(set)
        for labels, names in set(zip(label_cells, table.columns[name_key], strict=True)):
            if len(labels) == len(names):
                for label, name in zip(labels, names, strict=True):
                    if name and label >= 0:
                        names_by_label[int(label)].add(normalize_name(format_value(name)))
        conflicts = [
            f"{label} is {format_list(sorted(names))}"
            for label, names in sorted(names_by_label.items())
            if len(names) > 1
        ]
        if conflicts:
            raise TfshardError(
                f"{label_key} and {name_key} disagree, as if each file had its own label map: "
                f"{'; '.join(conflicts[:3])}. To use the names, pass --keys label={name_key}",
                "conflicting_class_names",
            )
        if names_by_label:
            return name_key, {label: names.pop() for label, names in names_by_label.items()}
    return "", {}
