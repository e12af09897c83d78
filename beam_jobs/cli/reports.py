"""Formats each command's report as lines of text, and defines the reports that only the command line has."""

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NotRequired, TypedDict, final

from schemas import naming
from schemas.errors import format_list
from schemas.storage import files

if TYPE_CHECKING:  # `readers` imports NumPy, which `--help` must not wait for
    from beam_jobs.reports import (
        ConvertReport,
        ExportReport,
        FinishedConvertReport,
        FinishedExportReport,
        PreviewReport,
    )
    from readers.inspection.reports import FeatureSummary, InspectReport, TFRecordFilesReport, VerifyReport

type _StoredDatasetReport = FinishedConvertReport | InspectReport
type _DatasetReport = _StoredDatasetReport | PreviewReport

_MAX_LISTED_CLASSES = 20
_MAX_LISTED_IGNORED_FILES = 3
_COUNT_COLUMN_WIDTH = 12


class InterpretationReport(TypedDict):
    description: str
    arguments: list[str]  # the unquoted command-line arguments that select the interpretation


class FailureReport(TypedDict):
    """What any command prints with `--json` if it does not finish."""

    status: str  # "failed" or "interrupted"
    error: str
    code: str  # see `TfshardError.code`
    interpretations: NotRequired[list[InterpretationReport]]  # only for an `AmbiguousInputError`


@final
class ListedDataset(TypedDict):
    """The directory of a dataset, and a subset of its `DatasetSummary`."""

    path: str
    name: str
    splits: dict[str, int]
    target: str
    shape: list[int | None]
    dtype: str
    bytes: int


@final
class UnreadableDataset(TypedDict):
    path: str
    error: str


class ListReport(TypedDict):
    root: str
    datasets: list[ListedDataset | UnreadableDataset]


def format_convert_report(report: ConvertReport) -> Iterator[str]:
    if report["status"] == "preview":
        yield from _format_preview(report)
    elif report["status"] == "converted" or report["status"] == "up to date":
        yield from _format_finished_conversion(report)
    elif report["status"] == "dry run":
        yield f"The job was prepared but not run. Nothing was converted for {report['output']}."
    else:
        yield f"The job was submitted. It publishes the dataset in {report['output']} when it is done."


def _format_preview(report: PreviewReport) -> Iterator[str]:
    image_count = sum(report["splits"].values())
    yield f"Preview of {report['name']}: {image_count:,} images. Nothing was written, and no image was checked."
    if update := report["update"]:
        advice = " Removing needs --allow-removals." if update.get("removed") else ""
        yield f"Update: {_format_changes(update) or 'no record would change'}.{advice}"
    yield f"Layout: {report['layout']}"
    yield from _format_targets(report)
    yield "Examples:"
    for example in report["examples"]:
        yield f"  {example['id']} -> {example['split']}, {example['target']}"
    yield from _format_excluded_files(report, rejections_path=None)
    yield from _format_notes(report["notes"])


def _format_finished_conversion(report: FinishedConvertReport) -> Iterator[str]:
    record_count = sum(report["splits"].values())
    if report["status"] == "up to date":
        yield f"{report['name']} is up to date: {record_count:,} records."
    else:
        yield f"Converted {report['name']}: {record_count:,} records."
        yield from _format_kept_shards(report["kept_shards"])
    if changes := _format_changes(report["update"] or {}):
        yield f"Update: {changes}."
    yield f"Layout: {report['layout']}"
    yield from _format_stored_dataset(report, report["output"])
    yield from _format_loading_advice(report)
    yield from _format_notes(report["notes"])


def _format_loading_advice(report: FinishedConvertReport) -> Iterator[str]:
    """Yields a line of Python that loads the dataset, with the arguments without which it would fail."""
    import numpy as np

    from schemas.images import intensity
    from schemas.images.limits import is_too_large_to_pad

    name = report["name"]
    function_name = "load"
    arguments = []
    if report["output"] != naming.get_default_directory(name):
        arguments.append(repr(report["output"]))
    elif name in naming.CATALOG:
        function_name = name
    else:
        arguments.append(repr(name))
    if "train" not in report["splits"]:
        first_split = next(iter(report["splits"]))
        arguments.append(repr(first_split))

    minimum, maximum = report["value_range"]
    is_scalable = intensity.get_intensity_range(report["dtype"], minimum, maximum) is not None
    batch_dtype = "float32" if is_scalable else report["dtype"]
    has_varied_sizes = None in report["shape"]
    if has_varied_sizes and is_too_large_to_pad(report["largest_shape"], itemsize=np.dtype(batch_dtype).itemsize):
        arguments.append("size=224")
    if not is_scalable:
        arguments.append("scale=None")

    batch_range = "[0, 1]" if is_scalable else f"[{minimum:g}, {maximum:g}]"
    call = f"readers.{function_name}({', '.join(arguments)})"
    yield f"Read it: import readers; {call}  # batches of {batch_dtype} in {batch_range}"
    if has_varied_sizes:
        yield "Image sizes vary, so each batch is padded to its largest image unless you pass a size, as in size=224."
    if report["dtype"] == "uint16" and 255 < maximum < 65535 / 2:
        yield f"The values use only part of the 16-bit range. scale=({minimum:g}, {maximum:g}) maps that to [0, 1]."


def format_export_report(report: ExportReport) -> Iterator[str]:
    """Yields valid YAML: the trainer's configuration, after comments that hold the rest of the report."""
    if report["status"] == "exported" or report["status"] == "up to date":
        comments = list(_format_finished_export(report))
    elif report["status"] == "dry run":
        comments = [f"The job was prepared but not run. Nothing was exported to {report['output']}."]
    else:
        comments = [f"The job was submitted. It publishes the export in {report['output']} when it is done."]
    comments += _format_notes(report["notes"])
    if report["config"]:
        trainer_flags = f"--experiment={report['experiment']} --config_file=FILE.yaml"
        comments.append(f"Save this as FILE.yaml, and train with {trainer_flags}")
    for comment in comments:
        yield f"# {comment}"
    yield from (report["config"] or "").splitlines()


def _format_finished_export(report: FinishedExportReport) -> Iterator[str]:
    counts = f"{sum(report['splits'].values()):,} records ({_format_counts(report['splits'])})"
    if report["status"] == "up to date":
        yield f"The export of {report['name']} is up to date: {counts}."
    else:
        yield f"Exported {report['name']}: {counts}."
        yield from _format_kept_shards(report["kept_shards"])
    yield f"Export: {report['output']} ({_format_size(report['bytes'])} in {sum(report['shards'].values())} shards)"
    if report["label_maps"]:
        filenames = " and ".join(map(os.path.basename, report["label_maps"]))
        yield f"Classes: {len(report['classes']):,}, in {filenames}"


def format_inspect_report(report: InspectReport | TFRecordFilesReport) -> Iterator[str]:
    if "features" in report:
        yield from _format_record_files(report)
        return
    yield f"{report['name']}: {sum(report['splits'].values()):,} records, from {report['source']}"
    yield from _format_stored_dataset(report, report["path"])
    settings = [f"{name} {value}" for name, value in report["settings"].items() if value not in (None, [])]
    yield f"Settings: {', '.join(settings)}"
    yield from _format_notes(report["notes"])
    if "html" in report:
        yield f"Wrote {report['html']}"


def format_verify_report(report: VerifyReport | TFRecordFilesReport) -> Iterator[str]:
    for fault in report["damage"]:
        position = "" if fault["record"] is None else f"record {fault['record']} at offset {fault['offset']} "
        yield f"DAMAGED {fault['file']}: {position}{fault['problem']}"
    if "features" in report:
        yield from _format_record_files(report)
    if report["ok"]:
        deep_result = " Every image decodes." if report.get("deep") else ""
        yield f"OK: {report['records']:,} records in {report['shards']:,} files pass every check.{deep_result}"
    elif "splits" in report:  # it is a tfshard dataset, and its manifest is intact
        yield "Run the same `tfshard convert` command again to repair the dataset."


def format_list_report(report: ListReport) -> Iterator[str]:
    if not report["datasets"]:
        yield f"{report['root']} holds no dataset. Create one with: tfshard convert sample"
    for dataset in report["datasets"]:
        if "error" in dataset:
            yield dataset["error"]
        else:
            storage = f"{_format_size(dataset['bytes'])} in {dataset['path']}"
            yield f"{dataset['name']}: {_format_counts(dataset['splits'])}; {dataset['target']}; {storage}"


def _format_record_files(report: TFRecordFilesReport) -> Iterator[str]:
    yield f"{report['records']:,} records in {report['shards']:,} TFRecord files ({_format_size(report['bytes'])})"
    yield f"Features of {report['records_examined']:,} records:"
    for key, feature in report["features"].items():
        yield f"  {key}: {_format_feature(feature, report['records_examined'])}"
    if report["not_examples"]:
        yield f"  {report['not_examples']:,} records are not a tf.train.Example"


def _format_feature(feature: FeatureSummary, parsed_record_count: int) -> str:
    text = f"{' or '.join(feature['types'])}, length {_format_range(*feature['length'])}"
    if feature["bytes"]:
        text += f", {_format_range(*feature['bytes'])} bytes each"
    if feature["content"]:
        text += f" ({', '.join(feature['content'])})"
    if feature["records"] < parsed_record_count:
        text += f", in only {feature['records']:,}"
    return text


def _format_stored_dataset(report: _StoredDatasetReport, directory: str) -> Iterator[str]:
    yield from _format_targets(report)
    shape = " x ".join(map(str, report["largest_shape"]))
    if None in report["shape"]:
        shape = f"varied sizes up to {shape}"
    values = report["dtype"]
    if report["dtype"] != "uint8":
        minimum, maximum = report["value_range"]
        values += f" from {minimum:g} to {maximum:g}"
    yield f"Stored: {shape}, {values}; {_format_counts(report['encodings'])}"
    if report["changes"]:
        yield f"Changed: {_format_counts(report['changes'])}"
    yield from _format_excluded_files(report, files.join_path(directory, naming.REJECTIONS_FILE))
    yield f"Dataset: {directory} ({_format_size(report['bytes'])} in {sum(report['shards'].values())} shards)"


def _format_targets(report: _DatasetReport) -> Iterator[str]:
    """Yields the target, the additional columns, and a table with the count of each class in each split."""
    yield f"Target: {report['target']}"
    if report["columns"]:
        yield "Columns: " + ", ".join(f"{name} ({description})" for name, description in report["columns"].items())

    splits = report["splits"]
    class_counts = report["class_counts"]
    rows = [["", *splits]]
    for class_index, class_name in enumerate(report["classes"][:_MAX_LISTED_CLASSES]):
        cells = [f"{class_counts[split][class_index]:,}" for split in splits]
        rows.append([f"{class_index:>2} {class_name}", *cells])
    unlisted_class_count = len(report["classes"]) - _MAX_LISTED_CLASSES
    if unlisted_class_count > 0:
        cells = [f"{sum(class_counts[split][_MAX_LISTED_CLASSES:]):,}" for split in splits]
        rows.append([f"   {unlisted_class_count:,} more classes", *cells])
    rows.append(["   all images", *(f"{count:,}" for count in splits.values())])

    title_width = max(len(row[0]) for row in rows)
    for title, *cells in rows:
        yield "  " + title.ljust(title_width) + "".join(cell.rjust(_COUNT_COLUMN_WIDTH) for cell in cells)


def _format_excluded_files(report: _DatasetReport, rejections_path: str | None) -> Iterator[str]:
    """Yields the counts of the ignored and the rejected files, with examples."""
    for reason, ignored_files in report["ignored"].items():
        examples = ignored_files["examples"][:_MAX_LISTED_IGNORED_FILES]
        ellipsis = ", ..." if ignored_files["count"] > len(examples) else ""
        yield f"Ignored: {ignored_files['count']:,} ({reason}): {format_list(examples)}{ellipsis}"
    if report["rejected"]:
        reference = f", listed in {rejections_path}" if rejections_path else ""
        yield f"Rejected: {report['rejected']:,}{reference}"
        for sample_id, reason in report["rejected_examples"].items():
            yield f"  {sample_id} {reason}"


def _format_kept_shards(shard_count: int | None) -> list[str]:
    return [f"Kept {shard_count} shards that were already finished."] if shard_count else []


def _format_notes(notes: list[str]) -> list[str]:
    return [f"Note: {note}" for note in notes]


def _format_counts(counts: Mapping[str, int]) -> str:
    """Returns text such as `1,200 train, 300 test`."""
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def _format_changes(update: Mapping[str, int]) -> str:
    """Formats the nonzero counts of an update. The result is empty if no record changes."""
    return _format_counts({change: count for change, count in update.items() if count})


def _format_range(minimum: int, maximum: int) -> str:
    return str(minimum) if minimum == maximum else f"{minimum} to {maximum}"


def _format_size(byte_count: int) -> str:
    if byte_count >= 1e9:
        return f"{byte_count / 1e9:.1f} GB"
    if byte_count >= 1e5:
        return f"{byte_count / 1e6:.1f} MB"
    return f"{byte_count:,} bytes"
