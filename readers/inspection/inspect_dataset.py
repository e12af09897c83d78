"""`inspect`: builds the report of a dataset's content, and renders it as an HTML page.

The page is one file with no script and no external resource. page.html is its template, and page.css its style sheet.
"""

import base64
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from readers import visualization
from readers.dataset import Dataset, DatasetLocation
from readers.decoding import RecordDecoder, get_stored_intensity_range
from readers.inspection.reports import ChannelStatistics, HistogramBin, InspectReport, TFRecordFilesReport
from readers.inspection.survey import DatasetSurvey, RecordLocation
from readers.inspection.tfrecord_files import open_dataset_or_files, summarize_record_files
from readers.targets import is_single_label
from schemas import concurrency, naming
from schemas.errors import UsageError
from schemas.example import StoredRecord
from schemas.features.base import NO_CLASS, Feature
from schemas.images.codecs import jpeg
from schemas.manifest import read_rejections
from schemas.storage import files

_MAX_REJECTIONS_IN_SUMMARY = 5
_MAX_REJECTIONS_IN_FULL_REPORT = 200

# Thumbnail sizes are the shorter side in pixels.
_THUMBNAIL_SIZE = 112
_SMALL_THUMBNAIL_SIZE = 72
_MAX_THUMBNAIL_ASPECT_RATIO = 4
_MAX_TINY_IMAGE_SIZE = 48
_MAX_GALLERY_CLASSES = 1000

# The gallery of any target other than a single class
_ANNOTATED_IMAGE_COUNT = 24
_ANNOTATED_IMAGE_SIZE = 320

# With more classes than `_MAX_CLASS_BARS`, a chart shows the distribution, and only the extreme classes get a bar.
_MAX_CLASS_BARS = 40
_DISTRIBUTION_BAR_COUNT = 100
_EXTREME_CLASS_COUNT = 5

_CHANNEL_NAMES = {1: ["gray"], 3: ["red", "green", "blue"]}


def inspect(dataset: DatasetLocation, html: DatasetLocation | None = None, survey: bool = True) -> dict[str, Any]:
    """Describes a dataset, or other tools' TFRecord files, and returns what `tfshard inspect --json` prints.

    `html` is the path of a page to write. `survey` adds image statistics and near-duplicates from a sample of the
    records. With neither, no record of a dataset is read.
    """
    return dict(build_inspect_report(dataset, html, survey))


def build_inspect_report(
    dataset: DatasetLocation, html: DatasetLocation | None, survey: bool
) -> InspectReport | TFRecordFilesReport:
    """Implements `inspect`, with a typed result."""
    dataset_or_paths = open_dataset_or_files(dataset)
    if isinstance(dataset_or_paths, Dataset):
        page_path = files.get_absolute_path(html) if html else None
        return _inspect_dataset(dataset_or_paths, page_path, reads_records=survey or bool(html))
    if html:
        raise UsageError(
            f"--html requires a dataset with a tfshard manifest, got {dataset}. Omit --html to list the features.",
            "html_requires_dataset",
        )
    return summarize_record_files(dataset_or_paths)


def _inspect_dataset(dataset: Dataset, page_path: str | None, reads_records: bool) -> InspectReport:
    if page_path and files.is_within(files.get_real_path(page_path), files.get_real_path(dataset.directory)):
        raise UsageError(f"--html must be outside the dataset's directory, got {page_path}.", "html_inside_dataset")

    max_rejections = _MAX_REJECTIONS_IN_FULL_REPORT if reads_records else _MAX_REJECTIONS_IN_SUMMARY
    rejections = itertools.islice(read_rejections(dataset.directory).values(), max_rejections)
    report: InspectReport = {
        "path": dataset.directory,
        **dataset.manifest.to_summary(),
        "rejected_examples": {rejection.id: rejection.reason for rejection in rejections},
    }
    if not reads_records:
        return report

    survey = DatasetSurvey(dataset)
    report = {**report, **survey.compute_findings()}
    if page_path:
        files.write_bytes(page_path, _render_page(report, survey).encode(), durable=False)
        report["html"] = page_path
    return report


class _Figure(NamedTuple):
    """One record as the page shows it."""

    id: str
    split: str
    caption: str  # describes the target
    jpeg_base64: str


class _Bar(NamedTuple):
    name: str
    record_count: int
    color: tuple[int, int, int] | None = None  # the color in which a class is drawn on the images, if it is


class _ClassBalance(NamedTuple):
    class_bars: list[_Bar]
    distribution: list[_Bar]  # quantiles from the largest class to the smallest; empty if every class has a bar


class _ChannelRow(NamedTuple):
    name: str
    mean: float
    std: float


def _render_page(report: InspectReport, survey: DatasetSurvey) -> str:
    import jinja2  # imported here to keep `import readers` fast

    # Ids, class names and notes come from users' files. Autoescaping keeps them from injecting HTML.
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("readers.inspection", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "thousands": "{:,}".format,
        "printable": lambda value: naming.escape_control_characters(str(value)),
        "to_bars": _convert_bins_to_bars,
    }

    manifest = survey.manifest
    target = survey.target
    has_single_label = is_single_label(target)
    examples_per_class = _choose_examples_per_class(len(target.classes))
    return environment.get_template("page.html").render(
        report=report,
        is_single_label=has_single_label,
        is_target_drawn=target.depends_on_image,
        examples_per_class=examples_per_class,
        class_gallery=_render_class_gallery(survey, examples_per_class) if has_single_label else {},
        annotated_gallery=[] if has_single_label else _render_annotated_gallery(survey),
        duplicate_galleries={
            kind: _render_thumbnail_groups(survey, groups.examples, _THUMBNAIL_SIZE)
            for kind, groups in survey.duplicate_groups.items()
        },
        class_balance={split: _build_class_balance(target, counts) for split, counts in report["class_counts"].items()},
        max_class_count=max(target.get_total_stats().counts.values(), default=0),
        channel_rows=_build_channel_rows(report["channels"]),
        display_range=visualization.DisplayRange.from_manifest(manifest),
        intensity_range=get_stored_intensity_range(manifest),
        rejections_filename=naming.REJECTIONS_FILE,
    )


def _choose_examples_per_class(class_count: int) -> int:
    """page.css has a grid layout for each possible result."""
    if class_count <= 30:
        return 8
    return 4 if class_count <= 120 else 1


def _render_class_gallery(survey: DatasetSurvey, examples_per_class: int) -> dict[int, list[_Figure]]:
    """Returns the thumbnails of each class index."""
    examples = dict(itertools.islice(survey.select_examples(examples_per_class).items(), _MAX_GALLERY_CLASSES))
    size = _THUMBNAIL_SIZE if examples_per_class > 1 else _SMALL_THUMBNAIL_SIZE
    return dict(zip(examples, _render_thumbnail_groups(survey, list(examples.values()), size), strict=True))


def _render_thumbnail_groups(
    survey: DatasetSurvey, groups: Sequence[Sequence[RecordLocation]], size: int
) -> list[list[_Figure]]:
    """Renders the records of all groups in parallel, without drawing their targets."""
    decoder = RecordDecoder.from_manifest(survey.manifest, size, "shorter")
    display_levels = visualization.DisplayRange.from_manifest(survey.manifest)

    def render_thumbnail(location: RecordLocation) -> _Figure:
        record = survey.read_record(location)
        image = decoder.decode_image(record)
        # Only the shorter side is bounded so far, so the longer side of a panorama is subsampled.
        row_step, column_step = (math.ceil(side / (_MAX_THUMBNAIL_ASPECT_RATIO * size)) for side in image.shape[:2])
        pixels = display_levels.to_uint8(image[::row_step, ::column_step])
        is_enlarged = min(pixels.shape[:2]) <= _MAX_TINY_IMAGE_SIZE  # by the browser, which exposes JPEG artifacts
        return _create_figure(survey, location, record, pixels, jpeg_quality=92 if is_enlarged else 72)

    locations = itertools.chain.from_iterable(groups)
    figures = concurrency.map_ordered(concurrency.get_thread_pool(), render_thumbnail, locations)
    return [list(itertools.islice(figures, len(group))) for group in groups]


def _select_diverse_records(survey: DatasetSurvey) -> list[RecordLocation]:
    """Takes records from the strata in round-robin order, so that rare classes and extreme values are included.

    The result is sorted by stratum, with the records that have no target last.
    """
    examples = survey.select_examples(_ANNOTATED_IMAGE_COUNT)
    round_robin = itertools.chain.from_iterable(itertools.zip_longest(*examples.values()))
    selected_locations = set(itertools.islice(filter(None, round_robin), _ANNOTATED_IMAGE_COUNT))
    strata = sorted(examples, key=lambda stratum: stratum < 0)
    return [location for stratum in strata for location in examples[stratum] if location in selected_locations]


def _render_annotated_gallery(survey: DatasetSurvey) -> list[_Figure]:
    """Renders records with their boxes or masks drawn. It is sequential, because threads cannot share a font."""
    manifest = survey.manifest
    decoder = RecordDecoder.from_manifest(manifest, _ANNOTATED_IMAGE_SIZE, "shorter")
    figures = []
    for location in _select_diverse_records(survey):
        record = survey.read_record(location)
        resized_target = decoder.decode_target(survey.target, record)
        image = visualization.draw_record(decoder.decode_image(record), resized_target, manifest, _ANNOTATED_IMAGE_SIZE)
        figures.append(_create_figure(survey, location, record, np.asarray(image), jpeg_quality=85))
    return figures


def _create_figure(
    survey: DatasetSurvey, location: RecordLocation, record: StoredRecord, pixels: np.ndarray, jpeg_quality: int
) -> _Figure:
    value = survey.target.decode_value(record)
    is_unlabelled = is_single_label(survey.target) and value == NO_CLASS
    return _Figure(
        id=record.id,
        split=survey.get_split(location),
        caption="no label" if is_unlabelled else survey.target.format_value(value),
        jpeg_base64=base64.b64encode(jpeg.encode_jpeg(pixels, jpeg_quality)).decode(),
    )


def _build_class_balance(target: Feature, class_counts: list[int]) -> _ClassBalance:
    if not any(class_counts):
        return _ClassBalance(class_bars=[], distribution=[])
    bars = [
        _Bar(target.classes[class_index], count, visualization.get_class_color(target, class_index))
        for class_index, count in enumerate(class_counts)
    ]
    if len(bars) <= _MAX_CLASS_BARS:
        return _ClassBalance(class_bars=bars, distribution=[])
    bars.sort(key=lambda bar: bar.record_count, reverse=True)
    ranks = [index * (len(bars) - 1) // (_DISTRIBUTION_BAR_COUNT - 1) for index in range(_DISTRIBUTION_BAR_COUNT)]
    return _ClassBalance(
        class_bars=bars[:_EXTREME_CLASS_COUNT] + bars[-_EXTREME_CLASS_COUNT:],
        distribution=[bars[rank] for rank in ranks],
    )


def _convert_bins_to_bars(histogram: list[HistogramBin]) -> list[_Bar]:
    return [_Bar(f"{entry['from']:g} to {entry['to']:g}", entry["records"]) for entry in histogram]


def _build_channel_rows(statistics: ChannelStatistics) -> list[_ChannelRow]:
    channel_count = len(statistics["mean"])
    names = _CHANNEL_NAMES.get(channel_count) or map(str, range(channel_count))
    return list(map(_ChannelRow, names, statistics["mean"], statistics["std"], strict=True))
