"""A new kind of target, annotation format and source need only their definitions and entries in the registries."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

import readers
from beam_jobs.annotations import detection
from beam_jobs.builders.feature_builder import BUILDERS, BuiltColumn
from beam_jobs.builders.targets import add_target
from beam_jobs.raw_column import RawColumn
from beam_jobs.sample_table import SampleTable
from beam_jobs.source_scan import PixelFormat, SourceScan
from beam_jobs.sources import detection as sources
from beam_jobs.sources.base import Source
from schemas import example
from schemas.features import registry
from schemas.features.base import Feature, FieldSpec, Stats, make_tfds_scalar
from tests.helpers import convert_quietly, write_tree


@dataclasses.dataclass(frozen=True)
class AngleFeature(Feature):
    kind: str = dataclasses.field(default="angle", kw_only=True)
    name: str = "angle"
    field_specs = (FieldSpec("angle", "float32"),)

    def encode_value(self, value):
        return (example.encode_floats(self.name, [value]),)

    def decode_value(self, record):
        return record.get_floats(self.name)[0]

    def compute_stats(self, values):
        return Stats(len(values))

    def get_strata(self, values):
        return np.zeros(len(values), np.int32)

    def format_value(self, value):
        return f"{value:g} degrees"

    def describe_feature(self):
        return "an angle"

    def to_tfds_feature(self):
        return make_tfds_scalar("float32")


class GrayLevelSource(Source):
    """Nine images, each of the gray level that is its id."""

    root = ""

    def scan_samples(self, annotation_files):
        return SourceScan(
            SampleTable.from_ids([str(level) for level in range(9)], size=4), PixelFormat(is_encoded=False)
        )

    def read_images(self, samples):
        return [np.full((2, 2, 1), int(id), np.uint8) for id in samples.ids]

    def relocate_paths(self, relocate_path):
        return self


def add_angle_target(context):
    angles = 10 * context.scan.samples.ids.astype(np.float32)
    return add_target(context.scan, RawColumn("angle", angles, np.ones(len(angles), bool)))


@pytest.fixture
def registered_extensions(monkeypatch):
    angles = SimpleNamespace(is_requested=lambda context: True, annotate=add_angle_target)
    monkeypatch.setitem(registry.FEATURE_TYPES, AngleFeature.kind, AngleFeature)
    monkeypatch.setitem(BUILDERS, "angle", lambda column, context: BuiltColumn(AngleFeature(), column.values))
    monkeypatch.setattr(detection, "FORMATS", [*detection.FORMATS, angles])
    monkeypatch.setattr(
        sources, "SOURCE_DETECTORS", [lambda candidate: GrayLevelSource() if candidate.head == b"grays" else None]
    )


def test_the_steps_and_the_readers_need_no_edit(registered_extensions, tmp_path):
    report = convert_quietly(write_tree(tmp_path, {"ramp": "grays"}) / "ramp")
    assert report["target"] == "an angle"
    assert readers.verify("ramp", deep=True)["ok"]
    images, angles = next(iter(readers.load("ramp", scale=None)))
    assert sorted(angles) == list(range(0, 90, 10))
    assert np.array_equal(10 * images[:, 0, 0, 0], angles)
    assert readers.inspect("ramp", html=tmp_path / "page.html")["html"]
    assert readers.show("ramp").width
