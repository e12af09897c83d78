"""The reports that `convert` and `export` return, and that the commands print with `--json`.

Each is a plain dict at run time. `status` tells which of the types of a union a report has.
"""

from typing import Any, Literal, TypedDict

REJECTED_EXAMPLE_COUNT = 5  # the length of `rejected_examples`

# The launcher did not wait for the job: it only translated it or saved it as a template, or it detached.
type PendingStatus = Literal["dry run", "submitted"]


class IgnoredFilesReport(TypedDict):
    count: int
    examples: list[str]


class DatasetOverview(TypedDict):
    """The keys that a preview and a finished conversion share."""

    name: str
    output: str
    layout: str  # what decided the targets and the splits
    target: str  # a description of the target feature
    columns: dict[str, str]  # a description of each other feature, by its name
    classes: list[str]
    splits: dict[str, int]  # record counts
    class_counts: dict[str, list[int]]  # by split, then by class index
    rejected: int
    rejected_examples: dict[str, str]  # the reasons for the first few rejected ids
    ignored: dict[str, IgnoredFilesReport]  # by reason
    update: dict[str, int] | None  # record counts by kind of change; None for a new dataset
    notes: list[str]


class FinishedConvertReport(DatasetOverview):
    status: Literal["converted", "up to date"]
    source: str
    settings: dict[str, Any]
    coarse_classes: list[str]
    shape: list[int | None]  # height, width, channels; None where the images differ
    largest_shape: list[int]
    dtype: str
    value_range: list[float]
    shards: dict[str, int]  # shard counts by split
    bytes: int
    encodings: dict[str, int]  # image counts by encoding
    changes: dict[str, int]  # image counts by the change that preprocessing made
    kept_shards: int | None  # reused from an earlier run; None on a cluster


class PendingConvertReport(TypedDict):
    name: str
    output: str
    status: PendingStatus


PreviewExample = TypedDict(
    "PreviewExample", {"id": str, "split": str, "label": int, "class": str | None, "target": str}
)


class PreviewReport(DatasetOverview):
    status: Literal["preview"]
    examples: list[PreviewExample]  # the first records of each split


type ConvertReport = FinishedConvertReport | PendingConvertReport | PreviewReport


class ExportOverview(TypedDict):
    """The keys of an export's report that are known before the job runs."""

    name: str
    dataset: str
    output: str
    target: str
    classes: list[str]
    splits: dict[str, int]
    experiment: str | None  # None, like `config`, if Model Garden has no task for the target
    config: str | None  # the trainer's configuration, as YAML
    notes: list[str]


class FinishedExportReport(ExportOverview):
    status: Literal["exported", "up to date"]
    shards: dict[str, int]
    bytes: int
    kept_shards: int | None
    label_maps: list[str]  # paths


class PendingExportReport(ExportOverview):
    status: PendingStatus


type ExportReport = FinishedExportReport | PendingExportReport
