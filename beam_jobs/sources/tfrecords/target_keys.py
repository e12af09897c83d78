"""Chooses the key of the records' target, and the kind of target that it holds."""

import enum
from collections.abc import Collection
from typing import NamedTuple

from beam_jobs.settings import Settings
from beam_jobs.sources.tfrecords import keys
from beam_jobs.sources.tfrecords.keys import ExplicitKeys, ObjectKeys
from beam_jobs.sources.tfrecords.record_table import ByteRange, RecordTable
from schemas import export_format
from schemas.errors import AmbiguousInputError, Interpretation
from schemas.features.base import Feature

_IMAGE_PROPERTY_KEYS = (
    *keys.HEIGHT_KEYS,
    *keys.WIDTH_KEYS,
    *keys.CHANNEL_KEYS,
    *keys.ID_KEYS,
    "image/format",
    "format",
)
_MAX_SUGGESTED_KEYS = 5


class TargetRole(enum.StrEnum):
    """Except for REGRESSION, each value is a role of `--keys ROLE=KEY`."""

    LABEL = "label"
    REGRESSION = "regression"
    BOXES = "boxes"
    MASK = "mask"


class TargetKey(NamedTuple):
    role: TargetRole
    key: str

    def to_interpretation(self) -> Interpretation:
        if self.role is TargetRole.REGRESSION:
            return Interpretation("regression", ["--target", self.key])
        return Interpretation("", ["--keys", f"{self.role}={self.key}"])


def get_explicit_target_key(explicit_keys: ExplicitKeys, settings: Settings) -> TargetKey | None:
    """Returns the target that the options name. A key of the objects' labels stands for their boxes."""
    if explicit_keys.boxes:
        return TargetKey(TargetRole.BOXES, explicit_keys.boxes)
    if explicit_keys.mask:
        return TargetKey(TargetRole.MASK, explicit_keys.mask)
    if settings.target:
        return TargetKey(TargetRole.REGRESSION, settings.target[0])
    if not explicit_keys.label:
        return None
    for box_key in keys.BOX_KEYS:
        if explicit_keys.label in ObjectKeys(box_key).label_keys:
            return TargetKey(TargetRole.BOXES, box_key)
    return TargetKey(TargetRole.LABEL, explicit_keys.label)


def locate_tfshard_target(target: Feature, is_export: bool) -> tuple[TargetKey, str]:
    """Returns where a tfshard dataset or its export stores `target`, and the key of its class indices."""
    stored_key = target.field_specs[0].key
    match target.kind:
        case "boxes" if is_export:
            return TargetKey(TargetRole.BOXES, keys.DETECTION_API_BOX_KEY), export_format.BOX_LABEL_KEY
        case "boxes":
            return TargetKey(TargetRole.BOXES, stored_key), target.field_specs[1].key
        case "mask":
            key = export_format.MASK_KEY if is_export else stored_key
            return TargetKey(TargetRole.MASK, key), key
        case "numbers":
            return TargetKey(TargetRole.REGRESSION, stored_key), stored_key
    key = export_format.LABEL_KEY if is_export else stored_key
    return TargetKey(TargetRole.LABEL, key), key


def infer_target_key(
    table: RecordTable, declared_key: str | None, reserved_keys: Collection[str], source_name: str
) -> TargetKey:
    """Returns the one target that `declared_key`, or else the usual keys, can hold. Raises `AmbiguousInputError`.

    `reserved_keys` have another use, such as the image or the id. Records with no other key have no labels.
    """
    if declared_key and table.find_present_keys([declared_key]):
        candidates = _list_possible_roles(table, declared_key)
    else:
        candidates = _find_usual_targets(table, reserved_keys)
    if len(candidates) == 1:
        return candidates[0]
    key_list = keys.format_keys(table.key_descriptions)
    if candidates:
        raise AmbiguousInputError(
            f"The records of {source_name} have {len(candidates)} possible targets, but a record has one. {key_list}",
            [candidate.to_interpretation() for candidate in candidates],
            "several_target_keys",
        )
    unknown_keys = sorted(table.key_descriptions.keys() - {*reserved_keys, *_IMAGE_PROPERTY_KEYS})
    if unknown_keys and set(table.get_splits()) != {"test"}:
        raise AmbiguousInputError(
            f"The records of {source_name} have no known key for labels. {key_list} Other targets need "
            "--keys mask=KEY, --keys boxes=KEY, --target KEY or --labels TABLE.",
            [
                *(TargetKey(TargetRole.LABEL, key).to_interpretation() for key in unknown_keys[:_MAX_SUGGESTED_KEYS]),
                Interpretation("no labels", ["--keys", f"label={keys.NO_KEY}"]),
            ],
            "no_target_key",
        )
    return TargetKey(TargetRole.LABEL, keys.NO_KEY)


def _find_usual_targets(table: RecordTable, reserved_keys: Collection[str]) -> list[TargetKey]:
    label_keys = [key for key in table.find_present_keys(keys.LABEL_KEYS) if key not in reserved_keys]
    integer_key = next((key for key in label_keys if table.get_value_types(key) == {int}), None)
    candidates = []
    for index, key in enumerate(label_keys):
        repeats_earlier_key = any(table.columns[key] == table.columns[earlier] for earlier in label_keys[:index])
        if not repeats_earlier_key and not (integer_key and _names_the_labels(table, key, integer_key)):
            candidates += _list_possible_roles(table, key)
    for object_keys in map(ObjectKeys, keys.BOX_KEYS):
        has_boxes = table.find_present_keys([object_keys.box_key, *object_keys.coordinate_keys])
        # ImageNet's boxes only locate the image's one label, so that label is preferred to them.
        if has_boxes and (table.find_present_keys(object_keys.class_keys) or not candidates):
            candidates.append(TargetKey(TargetRole.BOXES, object_keys.box_key))
    mask_keys = [key for key in table.find_present_keys(keys.MASK_KEYS) if table.get_value_types(key) == {ByteRange}]
    return candidates + [TargetKey(TargetRole.MASK, key) for key in mask_keys]


def _names_the_labels(table: RecordTable, key: str, integer_key: str) -> bool:
    """Returns whether `key` holds the class name for each integer label under `integer_key`."""
    if key not in keys.CLASS_NAME_KEYS or table.get_value_types(key) != {bytes}:
        return False
    return key == export_format.LABEL_TEXT_KEY or table.are_one_to_one(integer_key, key)


def _list_possible_roles(table: RecordTable, key: str) -> list[TargetKey]:
    """Floats may be regression targets or, if all are integers, labels. -1, 0 and 1 are always labels."""
    value_types = table.get_value_types(key)
    if value_types == {ByteRange}:
        return [TargetKey(TargetRole.MASK, key)]
    if float not in value_types:
        return [TargetKey(TargetRole.LABEL, key)]
    values = {value for cell in table.columns[key] for value in cell if value == value}  # without NaN
    if values <= {-1, 0, 1}:
        return [TargetKey(TargetRole.LABEL, key)]
    if all(float(value).is_integer() for value in values):
        return [TargetKey(TargetRole.REGRESSION, key), TargetKey(TargetRole.LABEL, key)]
    return [TargetKey(TargetRole.REGRESSION, key)]
