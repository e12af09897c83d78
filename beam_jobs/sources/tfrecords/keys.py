"""The Example keys that other tools commonly write, and those that `--keys` names."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass

from beam_jobs.settings import Settings
from schemas import export_format
from schemas.errors import TfshardError, UsageError, check_choice, format_list

NO_KEY = "none"  # as in `--keys label=none`

# Each tuple is in order of preference.
IMAGE_KEYS = (export_format.IMAGE_KEY, "image", "image_raw")
ID_KEYS = (
    "id",
    "image_name",
    export_format.ID_KEY,
    export_format.SOURCE_ID_KEY,
    "file_name",
    "filename",
    "image_id",
    "image/id",
)
LABEL_KEYS = (export_format.LABEL_KEY, "label", "class", "target", "labels", export_format.LABEL_TEXT_KEY)
CLASS_NAME_KEYS = (
    export_format.LABEL_TEXT_KEY,
    "image/class/synset",
    "label",
    "class",
    "class_name",
    "label_name",
    "label_text",
)
DETECTION_API_BOX_KEY = "image/object/bbox"
BOX_KEYS = (DETECTION_API_BOX_KEY, "objects/bbox")
MASK_KEYS = (export_format.MASK_KEY, "segmentation_mask", "mask")
INSTANCE_MASK_KEY = "image/object/mask"
HEIGHT_KEYS = ("height", "image/height")
WIDTH_KEYS = ("width", "image/width")
CHANNEL_KEYS = ("channels", "depth", "image/channels")

_POSITIONAL_ROLES = ("image", "label", "id")
_DTYPES = ("uint8", "uint16", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
_SHAPE = re.compile(r"([1-9]\d{0,5})x([1-9]\d{0,5})(?:x([1-9]\d{0,3}))?")
_MAX_KEYS_SHOWN = 40

type KeyDescriptions = Mapping[str, str]  # what was seen under each key, such as "JPEG image" or "3 int64"


@dataclass(frozen=True)
class ExplicitKeys:
    """What the options say about the keys. Each field is a role of `--keys ROLE=KEY`."""

    image: str | None = None
    label: str | None = None
    id: str | None = None
    boxes: str | None = None
    mask: str | None = None
    shape: str | None = None  # of raw pixels, as HxW or HxWxC
    dtype: str | None = None  # of raw pixels

    @classmethod
    def from_settings(cls, settings: Settings) -> ExplicitKeys:
        """Keys without a role, as in `--keys IMAGE,LABEL`, go by position, as they do for arrays."""
        assignments: list[tuple[str, str | None]] = []
        if not settings.annotation_paths:  # otherwise these two options name columns of the table
            assignments += [("label", settings.label_column), ("id", settings.file_column)]
        for option_value in settings.keys:
            for position, item in enumerate(option_value.value.split(",")):
                role, _, key = item.rpartition("=")
                positional_role = _POSITIONAL_ROLES[position] if position < len(_POSITIONAL_ROLES) else item
                assignments.append((role.strip() or positional_role, key.strip()))

        keys_by_role: dict[str, str] = {}
        for role, assigned_key in assignments:
            check_choice("A role in --keys", role, [field.name for field in dataclasses.fields(cls)])
            if assigned_key and keys_by_role.setdefault(role, assigned_key) != assigned_key:
                raise UsageError(
                    f"--keys gives both {keys_by_role[role]} and {assigned_key} as the {role}. "
                    "All files must use the same key.",
                    "conflicting_keys",
                )
        check_choice("dtype in --keys", keys_by_role.get("dtype", "uint8"), _DTYPES)
        if "mask" in keys_by_role and "boxes" in keys_by_role:
            raise UsageError(
                "--keys gives boxes and a mask, but a record has one target. Pass one of them.", "conflicting_keys"
            )
        return cls(**keys_by_role)

    def parse_shape(self) -> tuple[int, int, int | None] | None:
        """Returns the height, width and channels of `shape`, or None if it is not set."""
        if not self.shape:
            return None
        match = _SHAPE.fullmatch(self.shape.lower())
        if not match:
            raise UsageError(f"shape in --keys must be HxWxC, such as 32x32x3, got {self.shape!r}.", "invalid_shape")
        return int(match[1]), int(match[2]), int(match[3]) if match[3] else None


@dataclass(frozen=True)
class ObjectKeys:
    """The keys that may describe a record's objects, derived from the key of their boxes."""

    box_key: str  # holds ymin, xmin, ymax and xmax of each box, or is the prefix of one key for each of those

    def _get_sibling_keys(self, *names: str) -> tuple[str, ...]:
        prefix = self.box_key[: self.box_key.rfind("/") + 1]
        return tuple(prefix + name for name in names)

    @property
    def coordinate_keys(self) -> tuple[str, ...]:
        return tuple(f"{self.box_key}/{coordinate}" for coordinate in ("ymin", "xmin", "ymax", "xmax"))

    @property
    def class_keys(self) -> tuple[str, ...]:
        """The keys of a class that each object has for itself."""
        return self._get_sibling_keys("class/label", "label", "class/text")

    @property
    def label_keys(self) -> tuple[str, ...]:
        """`class_keys`, and ImageNet's key, which only repeats the image's label for each box."""
        return *self.class_keys, *self._get_sibling_keys("bbox/label")

    @property
    def class_name_keys(self) -> tuple[str, ...]:
        return self._get_sibling_keys("class/text", "bbox/label_text")

    @property
    def crowd_keys(self) -> tuple[str, ...]:
        return self._get_sibling_keys("is_crowd")

    @property
    def difficult_keys(self) -> tuple[str, ...]:
        return self._get_sibling_keys("difficult", "is_difficult", "bbox/difficult")

    @property
    def all_keys(self) -> tuple[str, ...]:
        flag_keys = (*self.crowd_keys, *self.difficult_keys)
        return self.box_key, *self.coordinate_keys, *self.label_keys, *self.class_name_keys, *flag_keys


def format_keys(descriptions: KeyDescriptions) -> str:
    """Returns a sentence that lists the records' keys, so that the user can choose among them."""
    items = (f"{key} ({description})" for key, description in sorted(descriptions.items()))
    return f"The keys are: {format_list(items, _MAX_KEYS_SHOWN) or 'none'}."


def create_key_error(problem: str, descriptions: KeyDescriptions, remedy: str, code: str) -> TfshardError:
    """Returns an error that lists the records' keys between `problem` and `remedy`."""
    return TfshardError(f"{problem}. {format_keys(descriptions)} {remedy}", code)
