"""The Scan step: lists a source's images, parses their annotations, and builds the features."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from beam_jobs import name_patterns
from beam_jobs.annotations.context import AnnotationContext, AnnotationFiles
from beam_jobs.annotations.detection import parse_annotations
from beam_jobs.builders.feature_builder import build_features
from beam_jobs.builders.groups import add_groups_and_folds
from beam_jobs.diagnostics import Diagnostics
from beam_jobs.planning.splitter import check_splits_can_be_sampled
from beam_jobs.sample_table import hash_strings
from beam_jobs.settings import Settings
from beam_jobs.source_scan import AnnotatedSamples, PixelFormat, SourceScan
from beam_jobs.sources.base import Source
from beam_jobs.sources.catalog.entries import get_catalog_notes
from beam_jobs.tasks.rejection_limits import check_rejected_fraction
from schemas import record_files
from schemas.errors import TfshardError, UsageError, format_list
from schemas.features.schema import Schema
from schemas.images.preprocess import get_bit_depth

_DEPTH_SAMPLE_SIZE = 33  # files whose headers decide the default bit depth; odd, so that there is no tie
_8_BIT_SUFFIXES = (".jpg", ".jpeg", ".gif", ".bmp", ".webp")


def scan_source(
    source: Source, annotation_files: AnnotationFiles, settings: Settings, previous_schema: Schema | None = None
) -> AnnotatedSamples:
    """Returns every image of `source` that has a usable target. No image is decoded yet.

    `previous_schema` is that of the dataset that is being updated, whose classes keep their indices.
    """
    scan = source.scan_samples(annotation_files)
    if len(scan.samples) and not scan.target:
        scan = parse_annotations(AnnotationContext(scan, source.root, annotation_files, settings))
    scan = scan.with_diagnostics(_describe_unused_files(scan.auxiliary_files.files))
    check_rejected_fraction(scan.diagnostics.rejected, len(scan.samples), settings.max_rejected)
    if not len(scan.samples):
        raise _create_no_images_error(scan.diagnostics, settings)
    check_splits_can_be_sampled(scan.samples.rows["split"], settings)
    scan = replace(scan, pixel_format=_apply_bit_depth(scan, source, settings))
    scan = add_groups_and_folds(scan, settings)
    annotated = build_features(scan, annotation_files.class_list, previous_schema)
    if settings.is_catalog_source:
        notes = get_catalog_notes(settings.source, annotated, bool(settings.from_path))
        return replace(annotated, diagnostics=annotated.diagnostics + Diagnostics(notes=notes))
    return annotated


def _describe_unused_files(paths: Sequence[str]) -> Diagnostics:
    """Reports as ignored the files that are neither images nor annotations that were read."""
    paths_by_reason = defaultdict(list)
    for path in paths:
        if name_patterns.get_archive_stem(path):
            paths_by_reason["archive, not unpacked"].append(path)
        elif record_files.has_tfrecord_name(path):
            paths_by_reason["TFRecord file beside the images"].append(path)
        else:
            paths_by_reason["not an image"].append(path)
    return Diagnostics.from_ignored_paths(paths_by_reason)


def _create_no_images_error(diagnostics: Diagnostics, settings: Settings) -> TfshardError:
    findings = [
        f"{ignored.count:,} ignored ({reason}: {format_list(ignored.examples, 3)})"
        for reason, ignored in diagnostics.ignored.items()
    ]
    if diagnostics.rejected:
        example = diagnostics.rejected[0]
        findings.append(f"{len(diagnostics.rejected):,} rejected ({example.id} {example.reason})")
    return TfshardError(
        f"No images found in {settings.source_path or settings.source}: {'; '.join(findings) or 'it is empty'}. Give a "
        "directory with one subdirectory of images for each class, an archive of one, array files or TFRecord files.",
        "no_images",
    )


def _apply_bit_depth(scan: SourceScan, source: Source, settings: Settings) -> PixelFormat:
    """Returns the scan's pixel format with the dtype, uint8 or uint16, in which its image files will be stored."""
    if not scan.pixel_format.is_encoded:
        if settings.depth:
            raise UsageError(
                "--depth is for image files. Arrays keep their dtype, unless --encoding is jpeg or png.",
                "depth_for_arrays",
            )
        return scan.pixel_format
    bit_depth = settings.depth or (8 if settings.encoding == "jpeg" else _estimate_bit_depth(scan, source))
    return replace(scan.pixel_format, dtype=f"uint{bit_depth}")


def _estimate_bit_depth(scan: SourceScan, source: Source) -> int:
    """Returns 16 if most files of a deterministic sample have more than 8 bits, and otherwise 8."""
    if scan.pixel_format.dtype == "uint16":  # the source declares it
        return 16
    samples = scan.samples
    if 2 * sum(id.lower().endswith(_8_BIT_SUFFIXES) for id in samples.ids.tolist()) >= len(samples):
        return 8
    probed_samples = samples[np.argsort(hash_strings(samples.get_stored_ids()))[:_DEPTH_SAMPLE_SIZE]]
    images = source.read_images(probed_samples)
    deep_count = sum(isinstance(data, bytes) and get_bit_depth(data) == 16 for data in images)
    return 16 if 2 * deep_count > len(probed_samples) else 8
