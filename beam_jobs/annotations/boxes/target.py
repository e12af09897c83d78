"""Turns the boxes that a parser found into the scan's target column.

Formats with many images in one file (COCO, tables) subclass `BoxTargetParser`, and are joined to the images as label
tables are. Formats with one sidecar file for each image (VOC, YOLO) fill a `SidecarBoxCollector`.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from beam_jobs.annotations import sidecars
from beam_jobs.annotations.context import AnnotationContext, mark_consumed
from beam_jobs.annotations.tables.join import TargetParser
from beam_jobs.builders.targets import add_target
from beam_jobs.diagnostics import Diagnostics
from beam_jobs.raw_column import BoxAnnotations, ColumnKind, LabelCheck, LabelPolicy, LabelSpec, RawColumn
from beam_jobs.source_scan import Exclusion, SourceScan, apply_exclusions
from schemas.errors import RejectionCode
from schemas.images.geometry import Size

_SIDE_LIMIT_PIXELS = 2**31


def parse_image_size(height: float | None, width: float | None) -> Size | None:
    """Returns the image size that an annotation states. Tools that do not know it write 0 or nothing, giving None."""
    if height and width and 0 < height < _SIDE_LIMIT_PIXELS and 0 < width < _SIDE_LIMIT_PIXELS:
        return round(height), round(width)
    return None


class BoxTargetParser(TargetParser[BoxAnnotations]):
    """Base class for the formats that `join_annotations` joins to the images."""

    annotations_description = "the annotations"

    def __init__(self, context: AnnotationContext) -> None:
        super().__init__(context)
        self.notes: list[str] = []
        self.unsupported_counts = Counter[str]()  # objects with each kind of geometry that is not stored

    def get_class_names(self) -> Sequence[str]:
        """Returns the classes that the parsed files declare, in order, or nothing if the format declares none."""
        return ()

    def merge_rows(self, first: BoxAnnotations, second: BoxAnnotations) -> BoxAnnotations | Exclusion:
        if first == second:
            return first
        return Exclusion("is in the annotations twice, with different boxes", RejectionCode.CONFLICTING_ANNOTATIONS)

    def add_target_column(self, scan: SourceScan, outcomes: Sequence[BoxAnnotations | Exclusion | None]) -> SourceScan:
        notes = (*self.notes, *_describe_unsupported_geometry(self.unsupported_counts))
        return _add_box_target(
            scan.with_diagnostics(Diagnostics(notes=notes)),
            [outcome or BoxAnnotations([]) for outcome in outcomes],
            self.context.create_unannotated_exclusion(self.annotations_description),
            self.get_class_names(),
        )


class SidecarBoxCollector:
    """Collects the boxes of each image of `scan` from sidecar files. `file_kind` names those files in messages."""

    def __init__(self, scan: SourceScan, context: AnnotationContext, file_kind: str) -> None:
        self._scan = scan
        self._file_kind = file_kind
        self._matched_paths: list[str] = []
        self.matcher = sidecars.SidecarMatcher(
            sidecars.get_image_paths(context, scan), excluded_paths=scan.auxiliary_files.excluded
        )
        self.outcomes: dict[int, BoxAnnotations | Exclusion] = {}  # by sample index
        self.unmatched_paths: list[str] = []
        self.unsupported_counts = Counter[str]()  # objects with each kind of geometry that is not stored

    def add_sidecar(self, sample_index: int, path: str, outcome: BoxAnnotations | Exclusion) -> None:
        """Records the content of the sidecar at `path`. An image with several sidecars that differ is rejected."""
        self._matched_paths.append(path)
        if self.outcomes.setdefault(sample_index, outcome) != outcome:
            reason = f"has several {self._file_kind} that differ, such as {path}"
            self.outcomes[sample_index] = Exclusion(reason, RejectionCode.CONFLICTING_ANNOTATIONS)

    def build_scan(self, layout: str, if_absent: Exclusion, class_names: Sequence[str] = ()) -> SourceScan:
        """Returns the scan with the boxes as its target. `layout` is the phrase for `Diagnostics.layout`."""
        notes = sidecars.describe_unmatched_files(self.unmatched_paths, self._file_kind)
        notes += _describe_unsupported_geometry(self.unsupported_counts)
        scan = mark_consumed(self._scan, self._matched_paths)
        scan = scan.with_diagnostics(Diagnostics(layout=(layout,), notes=notes))
        outcomes = [self.outcomes.get(index) for index in range(len(scan.samples))]
        return _add_box_target(scan, outcomes, if_absent, class_names)


def _describe_unsupported_geometry(object_counts: Mapping[str, int]) -> tuple[str, ...]:
    """Returns a note if any object has geometry that is not stored. A key is a plural noun, such as `keypoints`."""
    phrases = [f"the {geometry} of {count:,} objects" for geometry, count in object_counts.items() if count]
    return (f"Not stored: {', '.join(phrases)}. Only axis-aligned boxes are stored.",) if phrases else ()


def _add_box_target(
    scan: SourceScan,
    outcomes: Sequence[BoxAnnotations | Exclusion | None],
    if_absent: Exclusion,
    class_names: Sequence[str],
) -> SourceScan:
    """Adds each sample's boxes as the target. `class_names` is empty unless the annotations declare their classes."""
    scan, annotations = apply_exclusions(scan, outcomes)
    label_spec = LabelSpec(
        policy=LabelPolicy.DECLARED_ORDER, declared_names=dict(enumerate(class_names)), checks=LabelCheck.SIMILAR_NAMES
    )
    column = RawColumn.from_objects(ColumnKind.OBJECTS, annotations, BoxAnnotations([]), label_spec)
    return add_target(scan, column, if_absent)
