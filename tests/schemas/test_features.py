"""The parts of the features that belong to the stored format, and the consistency of their `FieldSpec`s."""

import msgspec
import numpy as np
import pytest

from schemas.features.base import GeometryKind, Stats, to_object_array
from schemas.features.boxes import Box, BoxesFeature, PackedBoxes
from schemas.features.classification import FoldFeature, LabelFeature, MultiLabelFeature
from schemas.features.mask import MaskFeature, MaskFile, MaskReference
from schemas.features.registry import FEATURE_TYPES
from schemas.features.tabular import RegressionFeature, ScalarFeature
from schemas.images.masks import MaskEncoding

MASK_FILES = (MaskFile("masks/\xe9.png", "/varies/between/runs.png", 70, "v1"),)

# Ledgers store hashes of these bytes. If one changes, an update counts every record of that kind as relabelled.
SERIALIZED_VALUES = [
    pytest.param(LabelFeature(), np.array([1, -1], np.int32), b"\x01\0\0\0\xff\xff\xff\xff", id="label"),
    pytest.param(FoldFeature(), np.array([2], np.int32), b"\x02\0\0\0", id="fold"),
    pytest.param(MultiLabelFeature(), to_object_array([(0, 2), (1,), ()]), b"[(0, 2), (1,), ()]", id="multi_label"),
    pytest.param(
        RegressionFeature(names=("x", "y")), np.array([[1, -2]], np.float32), b"\0\0\x80\x3f\0\0\0\xc0", id="regression"
    ),
    pytest.param(ScalarFeature("age", dtype="int64"), np.array([3], np.int64), b"\x03" + bytes(7), id="integer_column"),
    pytest.param(ScalarFeature("mass", dtype="float32"), np.array([1], np.float32), b"\0\0\x80\x3f", id="float_column"),
    pytest.param(ScalarFeature("site"), to_object_array(["caf\xe9", ""]), rb"['caf\xe9', '']", id="text_column"),
    pytest.param(
        BoxesFeature(),
        to_object_array([PackedBoxes.from_boxes([Box((0, 0, 2, 2), 1, is_crowd=True)], size=(4, 6))]),
        b"[Objects(packed=b'"
        + 16 * rb"\x00"
        + 2 * rb"\x00\x00\x00\x00\x00\x00\x00@"
        + rb"\x01\x00\x00\x00\x01\x00', size=(4, 6), relative=False, on_file_pixels=False)]",
        id="boxes",
    ),
    pytest.param(
        BoxesFeature(),
        to_object_array([PackedBoxes(relative=True), PackedBoxes(ignores_exif=True)]),
        b"[Objects(packed=b'', size=None, relative=True, on_file_pixels=False), "
        b"Objects(packed=b'', size=None, relative=False, on_file_pixels=True)]",
        id="box_flags",
    ),
    pytest.param(
        MaskFeature(),
        to_object_array([MaskReference(MASK_FILES, MaskEncoding()), MaskReference((), MaskEncoding())]),
        rb"([[('masks/\xe9.png', 70, 'v1')], []], [Coding(levels=range(0, 255), colors=(), soft_edges=False)])",
        id="mask",
    ),
    pytest.param(
        MaskFeature(),
        to_object_array([MaskReference((), MaskEncoding((0, 255), ((1, 2, 3),), has_soft_edges=True))]),
        b"([[]], [Coding(levels=(0, 255), colors=((1, 2, 3),), soft_edges=True)])",
        id="mask_encoding",
    ),
    pytest.param(MaskFeature(), to_object_array([]), b"([], [])", id="no_masks"),
]


@pytest.mark.parametrize("feature, values, expected_bytes", SERIALIZED_VALUES)
def test_serialized_values_are_stable(feature, values, expected_bytes):
    assert feature.serialize_values(values) == expected_bytes


def test_every_kind_has_pinned_bytes():
    assert {case.values[0].kind for case in SERIALIZED_VALUES} == FEATURE_TYPES.keys()


@pytest.mark.parametrize(
    "kind, extra_keys",
    [
        ("label", []),
        ("labels", []),
        ("numbers", ["names"]),
        ("boxes", []),
        ("mask", []),
        ("column", ["dtype"]),
        ("fold", []),
    ],
)
def test_manifest_keys_are_stable(kind, extra_keys):
    content = msgspec.to_builtins(FEATURE_TYPES[kind]("name", stats={"train": Stats()}))
    assert list(content) == ["kind", "name", "classes", "stats", *extra_keys]
    assert list(content["stats"]["train"]) == ["known", "counts", "lowest", "highest"]


@pytest.mark.parametrize(
    "feature, task_name",
    [
        (LabelFeature(), "classification"),
        (MultiLabelFeature(), "multi-label classification"),
        (RegressionFeature(), "regression"),
        (BoxesFeature(), "object detection"),
        (MaskFeature(), "semantic segmentation"),
    ],
    ids=["label", "multi_label", "regression", "boxes", "mask"],
)
def test_description_starts_with_the_task_name(feature, task_name):
    assert feature.describe_feature().startswith(task_name)


def test_all_box_fields_share_an_instance_group():
    fields = BoxesFeature().field_specs
    assert {field.instance_group for field in fields} == {"objects"}
    assert [field.key for field in fields if field.geometry_kind is GeometryKind.BOXES] == ["objects/bbox"]
