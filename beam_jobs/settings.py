"""The options of `convert` and `export`, with their defaults, help texts and cross-checks.

The command-line flags, the Python signatures and the manifest's `settings` are all derived from these declarations.
This module imports neither NumPy nor Beam, so that `--help` and usage errors are immediate.
"""

import copy
import functools
import os
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

from beam_jobs import option
from beam_jobs.option import HelpSection, Option, SplitValue, StrPath
from schemas import naming
from schemas.errors import UsageError
from schemas.images.geometry import Size
from schemas.images.options import COLORS, DEPTHS, ENCODINGS, FITS, ImageOptions, parse_size
from schemas.storage import files

NO_GROUPS = "none"  # the value of `--group` which declares that the samples are independent
_CONTAINER_SUFFIXES = re.compile(r"(\.(zip|tar|tgz|gz|bz2|xz|npz|npy|bin|tfrecords?|tfrec|records?))+$", re.IGNORECASE)
_FLOWERS_SIZE = 192
_FLOWERS_VALIDATION_FRACTION = 0.2


def _parse_source(flag: str, value: StrPath) -> str:
    """Returns a catalog name unchanged, and anything else as an absolute path or a URL."""
    if isinstance(value, str) and value in naming.CATALOG:
        return value
    return option.parse_path(flag, value)


def _derive_dataset_name(settings: Settings) -> str:
    """Returns a name from the last component of the source path that is neither a glob nor a version (`pets/1.0.0`)."""
    if settings.is_catalog_source:
        return settings.source
    directory, component = os.path.split(settings.source)
    while directory and ("*" in component or naming.is_version(component)):
        directory, component = os.path.split(directory)
    name = naming.normalize_dataset_name(_CONTAINER_SUFFIXES.sub("", component))
    default_directory = files.get_real_path(naming.get_default_directory(name))
    if not files.is_within(files.get_real_path(settings.source), default_directory):
        return name
    # The source is the dataset of that name, so a suffix keeps the output from replacing it.
    if not settings.size:
        return f"{name}_copy"
    height, width = settings.size
    return f"{name}_{height}" if height == width else f"{name}_{height}x{width}"


_WORKERS_OPTION: Option[int, int | None] = Option(
    HelpSection.EXECUTION,
    option.create_integer_parser(1, 1024),
    "N",
    "number of local workers (default: all usable cores)",
)


@dataclass(frozen=True)
class Settings:
    """The validated options of a conversion. docs/convert.md documents each field; `from_path` is `--from`.

    An option has a `serializer` if it determines the dataset's content. The manifest stores those options in
    declaration order.
    """

    source: Option[StrPath, str] = Option(
        HelpSection.INPUT,
        _parse_source,
        "SOURCE",
        "path, gs:// or s3:// URL of an image directory, arrays, TFRecord files or an archive; or a catalog dataset: "
        + ", ".join(naming.CATALOG),
        default="",
        flag="SOURCE",
    )
    _: KW_ONLY
    from_path: Option[StrPath, str | None] = Option(
        HelpSection.INPUT,
        option.parse_path,
        "PATH",
        "read a catalog dataset from this local archive or directory instead of downloading it",
        flag="--from",
    )

    size: Option[int | str | tuple[int, int], Size | None] = Option(
        HelpSection.IMAGES,
        lambda _, value: parse_size(value),
        "N|HxW|keep",
        f"stored image size in pixels (default: keep; {_FLOWERS_SIZE} for flowers)",
        default=lambda settings: _FLOWERS_SIZE if settings.source == "flowers" else None,
        serializer=list,
    )
    fit: Option[str, str] = Option(
        HelpSection.IMAGES,
        option.create_choice_parser(FITS),
        "|".join(FITS),
        "resize mode: ignore the aspect ratio, center-crop, letterbox, or shrink the shorter side to N",
        default="stretch",
        serializer=str,
    )
    color: Option[str, str | None] = Option(
        HelpSection.IMAGES,
        option.create_choice_parser(COLORS),
        "|".join(COLORS),
        "stored color mode (default: rgb; arrays and tfshard datasets keep their channels)",
        serializer=str,
    )
    encoding: Option[str, str] = Option(
        HelpSection.IMAGES,
        option.create_choice_parser(ENCODINGS),
        "|".join(ENCODINGS),
        "stored image encoding",
        default="auto",
        serializer=str,
    )
    quality: Option[int, int] = Option(
        HelpSection.IMAGES,
        option.create_integer_parser(1, 100),
        "Q",
        "quality of re-encoded JPEG images, from 1 to 100",
        default=95,
        serializer=int,
    )
    # This has no serializer, because the manifest's `dtype` records the resulting depth.
    depth: Option[int, int | None] = Option(
        HelpSection.IMAGES,
        option.create_choice_parser(DEPTHS),
        "8|16",
        "stored bit depth of image files (default: 16 if most source images have more than 8 bits, else 8)",
    )

    name: Option[str, str] = Option(
        HelpSection.OUTPUT,
        lambda _, value: naming.normalize_dataset_name(str(value)),
        "NAME",
        "dataset name (default: derived from the source)",
        default=_derive_dataset_name,
    )
    output: Option[StrPath, str] = Option(
        HelpSection.OUTPUT,
        option.parse_path,
        "DIR",
        "dataset directory or URL (default: $TFSHARD_DATA_DIR/NAME/1.0.0)",
        default=lambda settings: naming.get_default_directory(settings.name),
    )

    validation: Option[float, float] = Option(
        HelpSection.SPLITS,
        option.parse_fraction,
        "F",
        "fraction of train to hold out for validation, as a stratified split that keeps near-duplicates together "
        f"(default: 0; {_FLOWERS_VALIDATION_FRACTION} for flowers)",
        default=lambda settings: _FLOWERS_VALIDATION_FRACTION if settings.source == "flowers" else 0,
        serializer=float,
    )
    test: Option[float, float] = Option(
        HelpSection.SPLITS,
        option.parse_fraction,
        "F",
        "fraction of train to hold out for test, in the same way",
        default=0,
        serializer=float,
    )
    split: Option[str | Sequence[str], tuple[SplitValue, ...]] = Option(
        HelpSection.SPLITS,
        option.parse_split_value,
        "SPLIT=PATH",
        "assign a directory, a list of files or TFRecord files to train, validation or test",
        is_repeated=True,
        serializer=SplitValue.to_portable_string,
    )
    folds: Option[int, int | None] = Option(
        HelpSection.SPLITS,
        option.create_integer_parser(2, 100),
        "K",
        "partition train for stratified k-fold cross-validation",
        serializer=int,
    )
    group: Option[str | int, str | None] = Option(
        HelpSection.SPLITS,
        option.parse_column,
        "COLUMN",
        "keep samples with the same value in this table column, such as a patient id, in one split and one fold, "
        f"to prevent data leakage; '{NO_GROUPS}' if there are no groups",
        serializer=lambda column: None if column == NO_GROUPS else column,
    )
    group_pattern: Option[str, str | None] = Option(
        HelpSection.SPLITS,
        option.parse_regex,
        "REGEX",
        "group samples by the text that this pattern captures from their id",
        serializer=str,
    )
    seed: Option[int, int] = Option(
        HelpSection.SPLITS,
        option.create_integer_parser(0, 2**63 - 1),
        "N",
        "random seed of the sampled splits and the record order",
        default=0,
        serializer=int,
    )
    shards: Option[int, int | None] = Option(
        HelpSection.OUTPUT,
        option.create_integer_parser(1, 99_999),
        "N",
        "number of shards per split (default: about 128 MB per shard)",
        serializer=int,
    )

    labels: Option[StrPath | Sequence[StrPath], tuple[str, ...]] = Option(
        HelpSection.TARGETS,
        option.parse_path,
        "FILE",
        "tables of file names and targets, for classification or regression",
        is_repeated=True,
        is_variadic=True,
        serializer=os.path.basename,
    )
    boxes: Option[StrPath | Sequence[StrPath], tuple[str, ...]] = Option(
        HelpSection.TARGETS,
        option.parse_path,
        "PATH",
        "object detection: a COCO JSON file, a directory of VOC XML files, a YOLO data.yaml or a table of boxes",
        is_repeated=True,
        serializer=os.path.basename,
    )
    masks: Option[StrPath | Sequence[StrPath], tuple[SplitValue, ...]] = Option(
        HelpSection.TARGETS,
        option.parse_split_path,
        "[SPLIT=]PATH",
        "semantic segmentation: a directory of masks that are named like their images",
        is_repeated=True,
        serializer=SplitValue.to_portable_string,
    )
    file_column: Option[str | int, str | None] = Option(
        HelpSection.TABLES, option.parse_column, "COLUMN", "column of image file names", serializer=str
    )
    label_column: Option[str | int, str | None] = Option(
        HelpSection.TABLES, option.parse_column, "COLUMN", "column of class labels", serializer=str
    )
    split_column: Option[str | int, str | None] = Option(
        HelpSection.TABLES, option.parse_column, "COLUMN", "column of split names, or 'none'", serializer=str
    )
    multi_label: Option[bool, bool] = option.create_boolean_option(
        HelpSection.TARGETS, "multi-label classification: an image has any number of labels", is_stored=True
    )
    target: Option[str | int | Sequence[str | int], tuple[str, ...]] = Option(
        HelpSection.TARGETS,
        option.parse_column,
        "COLUMN",
        "regression: a numeric column to predict",
        is_repeated=True,
        is_ordered=True,
        serializer=str,
    )
    columns: Option[str | Sequence[str], tuple[str, ...]] = Option(
        HelpSection.TABLES,
        option.parse_column,
        "A,B",
        "additional table columns or TFRecord keys to store in each record",
        is_repeated=True,
        is_comma_separated=True,
        serializer=str,
    )
    label_pattern: Option[str, str | None] = Option(
        HelpSection.TARGETS,
        option.parse_regex,
        "REGEX",
        "classification: the label is the text that this pattern captures from the file name",
        serializer=str,
    )
    keys: Option[str | Sequence[str], tuple[SplitValue, ...]] = Option(
        HelpSection.INPUT,
        option.parse_split_keys,
        "SPLIT=IMAGES,LABELS",
        "names of a split's image and label arrays; for TFRecord files, feature keys as in image=KEY,label=KEY",
        is_repeated=True,
        serializer=str,
    )
    classes: Option[StrPath, str | None] = Option(
        HelpSection.TARGETS,
        option.parse_path,
        "FILE",
        "class names in index order, one per line (default: sorted by name)",
    )
    text_encoding: Option[str, str | None] = Option(
        HelpSection.INPUT,
        option.parse_text_encoding,
        "NAME",
        "encoding of tables, class lists and archive member names that are not Unicode, such as cp1252",
    )

    exclude: Option[StrPath | Sequence[StrPath], tuple[str, ...]] = Option(
        HelpSection.FILTERING,
        option.parse_text,
        "GLOB",
        "ignore the paths that match this glob",
        is_repeated=True,
        serializer=str,
    )
    only_listed: Option[bool, bool] = option.create_boolean_option(
        HelpSection.FILTERING, "ignore the images that no table or annotation file lists, instead of rejecting them"
    )
    allow_missing_shards: Option[bool, bool] = option.create_boolean_option(
        HelpSection.FILTERING, "convert a series of TFRecord files even if some of its shards are missing"
    )
    max_rejected: Option[float, float] = Option(
        HelpSection.FILTERING,
        option.parse_fraction,
        "F",
        "fail if a larger fraction of the images is rejected",
        default=0.05,
    )

    workers: Option[int, int | None] = _WORKERS_OPTION
    preview: Option[bool, bool] = option.create_boolean_option(
        HelpSection.EXECUTION, "show the detected layout, classes, counts and example targets, and write nothing"
    )
    allow_removals: Option[bool, bool] = option.create_boolean_option(
        HelpSection.OUTPUT, "allow an update to remove records; the others keep their split and fold"
    )
    overwrite: Option[bool, bool] = option.create_boolean_option(
        HelpSection.OUTPUT, "replace an existing dataset, even if its options differ or it would lose records"
    )

    def __post_init__(self) -> None:
        if self.validation + self.test >= 1:
            raise UsageError(
                "--validation and --test must sum to less than 1 to leave samples for train, "
                f"got {self.validation} and {self.test}.",
                "split_fractions_too_large",
            )
        if self.from_path and (not self.is_catalog_source or self.source == "sample"):
            raise UsageError(
                f"--from requires a downloadable catalog dataset as SOURCE, got {self.source!r}. "
                "Pass the path of your own data as SOURCE.",
                "from_requires_catalog",
            )
        # Building `image_options` also validates the combination of the image options.
        if self.image_options.fit != "stretch" and not self.size:
            raise UsageError(f"--fit {self.fit} requires --size.", "fit_requires_size")
        for name in ("multi_label", "label_column", "classes", "label_pattern"):
            self._check_mutually_exclusive("target", name, "a target is either regression or classification")
        self._check_mutually_exclusive("group", "group_pattern", "both define the groups")
        self._check_mutually_exclusive("labels", "label_pattern", "both define the labels")

    def _check_mutually_exclusive(self, first_name: str, second_name: str, reason: str) -> None:
        if getattr(self, first_name) and getattr(self, second_name):
            flags = {option.name: option.flag for option in CONVERT_OPTIONS}
            raise UsageError(
                f"{flags[first_name]} cannot be combined with {flags[second_name]}: {reason}. Pass only one of them.",
                "conflicting_options",
            )

    @functools.cached_property
    def image_options(self) -> ImageOptions:
        return ImageOptions(
            size=self.size,
            fit=self.fit,
            color=self.color,
            encoding=self.encoding,
            quality=self.quality,
            depth=self.depth or 8,
            is_depth_explicit=self.depth is not None,
        )

    @property
    def is_catalog_source(self) -> bool:
        """Whether `source` is the name of a catalog dataset."""
        return self.source in naming.CATALOG

    @property
    def source_path(self) -> str | None:
        """The path or URL of the source data. None for a catalog dataset that is downloaded or generated."""
        return self.from_path if self.is_catalog_source else self.source

    @property
    def annotation_paths(self) -> tuple[str, ...]:
        """The paths of `--labels`, `--boxes` and `--masks`, resolved against the working directory."""
        mask_paths = [split_value.value for split_value in self.masks]
        return (*self.labels, *self.boxes, *mask_paths)

    @property
    def needs_table(self) -> bool:
        """Whether an option is set that refers to the columns of a table."""
        return bool(self.label_column or self.multi_label or self.target or self.columns)

    @property
    def has_sampled_splits(self) -> bool:
        """Whether splits or folds are sampled from train."""
        return bool(self.validation or self.test or self.folds)

    def with_parsed_values(self, **values: Any) -> Self:
        """Returns a copy in which `values` replace those fields, with no parsing or validation.

        A source uses this to remove the option values that it has consumed.
        """
        settings = copy.copy(self)
        vars(settings).update(values)
        return settings

    def to_manifest_settings(self) -> dict[str, Any]:
        """Returns the options that determine the dataset's content, as JSON data without machine-specific paths."""
        stored_options = [option for option in CONVERT_OPTIONS if option.serializer]
        return {option.name: option.serialize_value(getattr(self, option.name)) for option in stored_options}


@dataclass(frozen=True)
class ExportSettings:
    """The validated options of an export. docs/export.md documents each field."""

    dataset: StrPath
    _: KW_ONLY
    output: Option[StrPath, str] = Option(
        HelpSection.OUTPUT, option.parse_path, "DIR", "directory or URL for the export alone (required)"
    )
    workers: Option[int, int | None] = _WORKERS_OPTION
    overwrite: Option[bool, bool] = option.create_boolean_option(
        HelpSection.OUTPUT, "replace an existing export of a different dataset"
    )

    def __post_init__(self) -> None:
        option.parse_text("DATASET", self.dataset)
        if not self.output:
            raise UsageError("An export requires its own directory. Pass --output DIR.", "missing_output")


def _list_options(settings_type: type) -> list[Option[Any, Any]]:
    """Returns the options of a settings class in declaration order."""
    return [attribute for attribute in vars(settings_type).values() if isinstance(attribute, Option)]


CONVERT_OPTIONS = _list_options(Settings)
EXPORT_OPTIONS = _list_options(ExportSettings)


def get_default_manifest_settings() -> dict[str, Any]:
    """Returns the stored value of each option's default. It applies to a manifest that predates the option."""
    return Settings("sample").to_manifest_settings()
