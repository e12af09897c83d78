"""The reports of `verify` and `inspect`. Their keys are those of `--json`, so they must not be renamed."""

from typing import NotRequired, TypedDict, final

from schemas.manifest import DatasetSummary


class Fault(TypedDict):
    """One failed integrity check."""

    file: str
    problem: str  # completes a sentence whose subject is the record or, without one, the file
    record: int | None  # the record's index in the file
    offset: int | None  # the record's position in the file, in bytes


def create_fault(file: str, problem: str, record: int | None = None, offset: int | None = None) -> Fault:
    return Fault(file=file, problem=problem, record=record, offset=offset)


@final
class VerifyReport(TypedDict):
    """The result of verifying a tfshard dataset. The counts are absent if its manifest is damaged."""

    ok: bool
    path: str
    deep: bool
    records: NotRequired[int]
    shards: NotRequired[int]
    splits: NotRequired[dict[str, int]]
    damage: list[Fault]


class FeatureSummary(TypedDict):
    """The values of one `tf.train.Example` key in the records that were parsed."""

    types: list[str]
    length: list[int]  # the minimum and maximum number of values in a record
    bytes: list[int] | None  # the minimum and maximum length of a byte string; None if there is none
    content: list[str]  # the image formats among the first byte string of each record
    records: int  # the number of records that have the key


@final
class TFRecordFilesReport(TypedDict):
    """The result of verifying or inspecting TFRecord files that have no tfshard manifest."""

    ok: bool
    records: int
    shards: int  # the number of files
    bytes: int
    files: dict[str, int]  # the record count of each path
    damage: list[Fault]
    records_examined: int  # the number of records that were parsed for `features`
    not_examples: int  # how many of those are not a `tf.train.Example` with at least one feature
    features: dict[str, FeatureSummary]


class ChannelStatistics(TypedDict):
    """The mean and standard deviation of each channel, in stored units, over `records` records of `split`."""

    split: str
    records: int
    mean: list[float]
    std: list[float]


HistogramBin = TypedDict("HistogramBin", {"from": int | float, "to": int | float, "records": int})


class ImageSizeCount(TypedDict):
    height: int
    width: int
    records: int


class ImageSizeStatistics(TypedDict):
    height: list[HistogramBin]
    width: list[HistogramBin]
    most_common: list[ImageSizeCount]


class DuplicateRecord(TypedDict):
    id: str
    split: str
    label: int  # the record's stratum, which is its class index in classification; -1 without a target


class DuplicateSummary(TypedDict):
    """The groups of near-duplicates of one kind."""

    groups: int  # the total number of groups
    examples: list[list[DuplicateRecord]]  # a few members of each of the first groups


class SurveyFindings(TypedDict, total=False):
    """The statistics that require reading records. A report has either all of these keys or none."""

    records_read: int
    sampled: bool  # whether `records_read` is less than the dataset's record count
    channels: ChannelStatistics
    sizes: ImageSizeStatistics
    numbers: dict[str, list[HistogramBin]]  # a histogram of each regression target, without missing values
    duplicates: dict[str, DuplicateSummary]  # by kind: `across_splits`, `two_labels` and `within_class`


@final
class InspectReport(DatasetSummary, SurveyFindings):
    """The result of inspecting a tfshard dataset."""

    path: str
    rejected_examples: dict[str, str]  # the reason for each of the first rejected ids
    html: NotRequired[str]  # the path of the page, if one was written
