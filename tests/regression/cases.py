"""The sources and options whose results are compared with release 0.3.0."""

import gzip
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

from tests.regression import sources
from tests.regression.formats import Files, encode_label_map, encode_tar, encode_zip
from tests.regression.sources import create_directories, create_label_table, create_npz, create_tfrecords


@dataclass(frozen=True)
class Case:
    """One conversion or export. Paths are relative to the case's own working directory."""

    name: str
    create_files: Callable[[], Files]  # the content of the directory `source`
    options: dict[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    source: str = "source"
    class_list: str | None = None  # the content of a file outside the source, which is passed as --classes
    upstream_options: dict[str, Any] | None = None  # converts `source` to the dataset `upstream` beforehand
    exports_upstream: bool = False  # exports `upstream` to `exported` beforehand
    command: str = "convert"
    uses_command_line: bool = False
    fails: bool = False


TABLE = {"labels": "labels.csv"}
PATIENT_OPTIONS = TABLE | {"validation": 0.25, "folds": 3, "group": "patient_id", "columns": "age,diameter,site"}
TAG_OPTIONS = TABLE | {"multi_label": True, "label_column": "tags", "validation": 0.3}
SCORE_OPTIONS = {"labels": ["train.csv", "test.csv"], "target": ["score", "grade"], "columns": "age", "validation": 0.2}
LENIENT = {"max_rejected": 0.5}
PLAIN_LIST = "dog\ncat\nant\n"
ONE_HOT_ROWS = [[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 1, 0, 0]]
MULTI_HOT_ROWS = [[1, 1, 0], [0, 0, 0], [0, 1, 0], [1, 0, 1]]

_create_pets = partial(create_directories, sources.ANIMALS, 4)

# The same labels go through a table, an array and TFRecords, whose rules for label indices differ.
# Each entry has the labels of train, the labels of test, and a class list.
LABEL_SETS = {
    "from-0-with-gap": ([0, 1, 3, 4, 1], [3, 0], None),
    "from-1": ([1, 2, 3, 2], [3, 1], None),
    "sparse": ([0, 2, 12, 2], [], None),
    "beyond-100000": ([0, 5, 999999, 5], [], None),
    "minus-1-in-train": ([0, 1, -1, 2, 1], [], None),
    "minus-1-in-all-of-test": ([0, 1, 2, 1], [-1, -1], None),
    "minus-1-in-part-of-test": ([0, 1, 2, 1], [-1, 1, 0], None),
    "minus-1-and-1": ([-1, 1, 1, -1], [1, -1], None),
    "names": (["cat", "Dog", "ant", "cat"], ["ant"], None),
    "numeric-strings": (["10", "2", "1", "2"], [], None),
    "list-by-name": (["cat", "dog", "cat"], ["dog"], PLAIN_LIST),
    "list-by-line-from-0": ([0, 1, 2, 1], [2], PLAIN_LIST),
    "list-by-line-from-1": ([1, 2, 3, 2], [3], PLAIN_LIST),
    "list-by-line-ambiguous": ([1, 2, 1], [], PLAIN_LIST),
    "list-numbered-from-1": ([1, 2, 1], [], "1 dog\n2 cat\n3 ant\n"),
    "label-map-with-background": ([1, 2, 1], [], encode_label_map({0: "background", 1: "dog", 2: "cat"})),
}
_FAILING_LABEL_CASES = {
    "labels-array-minus-1-in-train",
    "labels-array-minus-1-in-part-of-test",
    "labels-array-minus-1-and-1",
    "labels-table-list-by-line-ambiguous",
    "labels-tfrecords-list-by-line-ambiguous",
}


def _create_label_cases() -> list[Case]:
    kinds = [("table", create_label_table, TABLE), ("array", create_npz, {}), ("tfrecords", create_tfrecords, {})]
    cases = []
    for label_set, (train, test, class_list) in LABEL_SETS.items():
        for kind, create_files, options in kinds:
            name = f"labels-{kind}-{label_set}"
            fails = name in _FAILING_LABEL_CASES
            cases.append(
                Case(name, partial(create_files, train, test), options | LENIENT, class_list=class_list, fails=fails)
            )
    return cases


_DIRECTORY_CASES = [
    Case("directories-mixed-formats", sources.create_mixed_formats, uses_command_line=True),
    Case(
        "directories-sampled-splits",
        partial(create_directories, sources.ANIMALS, 10),
        {"validation": 0.2, "test": 0.1, "seed": 7, "shards": 3},
    ),
    Case("directories-duplicates", sources.create_duplicates, {"validation": 0.3, "folds": 2}),
    Case("directories-damaged-images", sources.create_damaged_images, LENIENT | {"validation": 0.25}),
    Case(
        "directories-group-pattern",
        partial(create_directories, sources.ANIMALS, 8),
        {"group_pattern": r"/(\d+)\.png", "validation": 0.25, "folds": 3},
    ),
    Case(
        "directories-splits-unlabelled-test",
        lambda: (
            create_directories(["Training/cat", "Training/dog", "val/cat", "val/dog", "test"])
            | {"val/cat/leaked.png": create_directories(["Training/cat"])["Training/cat/0.png"]}
        ),
    ),
    Case("directories-numeric-with-gap", partial(create_directories, ["0", "001", "3", "-1"])),
    Case("directories-numeric-from-1", partial(create_directories, [1, 2, 10])),
    Case(
        "directories-coded-class-list",
        partial(create_directories, ["n02", "n01"]),
        class_list="n02 goldfish\nn03 shark\nn01 tench\n",
    ),
    Case(
        "directories-lines-counted-per-split",
        partial(create_directories, ["train/0", "train/1", "train/2", "test/1", "test/3"], 1),
        class_list=PLAIN_LIST,
    ),
    Case("directories-exclude", _create_pets, {"exclude": ["ant", "3.png"], "name": "Small Pets"}),
    Case(
        "directories-split-list",
        lambda: _create_pets() | {"held_out.txt": "cat/1.png\ndog/2.png\n"},
        {"split": "validation=source/held_out.txt"},
    ),
    Case("flat-directory", partial(sources.create_images, ["b.png", "a.png", "c.png"])),
    Case(
        "label-pattern-and-split",
        partial(
            sources.create_images,
            ["train/dog.0.png", "train/cat.0.png", "train/cat.1.png", "test1/10.png", "test1/2.png"],
        ),
        {"label_pattern": r"^([a-z]+)\.", "split": "test=test1"},
    ),
    Case("zip", lambda: {"pets.zip": encode_zip(sources.add_prefix("pets", _create_pets()))}, source="source/pets.zip"),
    Case(
        "tar",
        lambda: {"pets.tgz": gzip.compress(encode_tar(_create_pets()), mtime=0)},
        {"validation": 0.25},
        source="source/pets.tgz",
    ),
    Case(
        "nested-tar",
        lambda: {
            "pets.tar": encode_tar(
                {
                    f"{name}.tar": encode_tar(sources.create_images([f"{name}0.png", f"{name}1.png"]))
                    for name in sources.ANIMALS
                }
            )
        },
        source="source/pets.tar",
    ),
    Case("catalog-sample", dict, source="sample"),
]

_PIXEL_CASES = [
    Case("size-stretch-jpeg", sources.create_varied_sizes, {"size": "12x20", "encoding": "jpeg", "quality": 90}),
    Case("size-crop-gray", sources.create_varied_sizes, {"size": 12, "fit": "crop", "color": "gray"}),
    Case("size-pad-raw", sources.create_varied_sizes, {"size": 24, "fit": "pad", "encoding": "raw"}),
    Case("size-shorter-png", sources.create_varied_sizes, {"size": 10, "fit": "shorter", "encoding": "png"}),
    Case("depth-16-detected", sources.create_16_bit_images, {"color": "gray"}),
    Case("depth-8", sources.create_16_bit_images, {"depth": 8}),
    Case("depth-16-raw", sources.create_varied_sizes, {"depth": 16, "encoding": "raw"}),
]

_TABLE_CASES = [
    Case("table-groups-folds-columns", sources.create_patient_table, PATIENT_OPTIONS),
    Case("table-unlisted-images", sources.create_partial_table, TABLE | LENIENT),
    Case("table-only-listed", sources.create_partial_table, TABLE | LENIENT | {"only_listed": True}),
    Case("table-one-hot", partial(sources.create_table, "dog,cat,ant,bee", ONE_HOT_ROWS), TABLE),
    Case(
        "table-multi-hot", partial(sources.create_table, "dog,cat,ant", MULTI_HOT_ROWS), TABLE | {"multi_label": True}
    ),
    Case(
        "table-names-and-numbers",
        partial(sources.create_table, "label,class_name", [[0, "dog"], [1, "cat"], [2, "ant"], [1, "cat"]]),
        TABLE,
    ),
    Case("table-multi-label", sources.create_tag_table, TAG_OPTIONS),
    Case("table-regression", sources.create_competition, SCORE_OPTIONS),
]

_ARRAY_CASES = [
    Case(
        "npz-duplicates", sources.create_npz_with_duplicates, {"validation": 0.3, "folds": 2}, source="source/data.npz"
    ),
    Case("npz-one-hot", partial(create_npz, [*ONE_HOT_ROWS, [0, 0, 0, 0], [1, 1, 0, 0]]), LENIENT),
    Case(
        "npz-multi-hot",
        partial(create_npz, MULTI_HOT_ROWS, unlabelled_test_count=2),
        {"multi_label": True},
        class_list=PLAIN_LIST,
    ),
    Case("npz-unlabelled-test", partial(create_npz, [0, 1, 1], unlabelled_test_count=2), {"encoding": "png"}),
    Case(
        "npz-regression",
        partial(create_npz, [0.5, -1.0, float("nan"), 2.25], unlabelled_test_count=2),
        LENIENT | {"target": "y"},
    ),
    Case("npy-pair-float", sources.create_float_npy_pair, LENIENT),
    Case("npy-per-image", sources.create_npy_images),
    Case("idx", sources.create_idx_files),
    Case("cifar10-binary", sources.create_cifar10_binary, class_list=PLAIN_LIST),
    Case("cifar100-binary", sources.create_cifar100_binary),
    Case("cifar10-pickle", sources.create_cifar10_pickles),
    Case("cifar100-pickle", sources.create_cifar100_pickles),
]

_BOX_AND_MASK_CASES = [
    Case("boxes-coco", sources.create_coco, LENIENT | {"validation": 0.3}),
    Case("boxes-coco-folds", sources.create_coco, LENIENT | {"validation": 0.2, "folds": 2}),
    Case("boxes-voc-padded", sources.create_voc, {"size": 32, "fit": "pad"}),
    Case("boxes-yolo", sources.create_yolo, class_list=PLAIN_LIST),
    Case(
        "boxes-table-cropped",
        sources.create_box_table,
        {"boxes": "boxes.csv", "columns": "camera", "size": "16x4", "fit": "crop"},
    ),
    Case("masks-index", sources.create_masks_with_defects, LENIENT | {"validation": 0.25}),
    Case(
        "masks-palette-padded",
        partial(sources.create_masks, [0, 1, 2], palette=bytes([0, 0, 0, 128, 0, 0, 0, 128, 0])),
        {"size": 12, "fit": "pad"},
        class_list="background\ncat\ndog\n",
    ),
    Case("masks-binary", sources.create_binary_masks),
    Case("masks-color", sources.create_color_masks, {"masks": "masks"}),
    Case("masks-listed-values", partial(sources.create_masks, [7, 26, 255]), class_list="26 car\n7 road\n255 void\n"),
]

_TFRECORD_CASES = [
    Case(
        "tfrecords-kaggle",
        sources.create_kaggle_tfrecords,
        {"columns": "age,weight", "group": "patient_id", "validation": 0.25, "folds": 2},
    ),
    Case("tfrecords-imagenet", sources.create_imagenet_tfrecords),
    Case("tfrecords-one-hot", partial(create_tfrecords, ONE_HOT_ROWS)),
    Case("tfrecords-multi-hot", partial(create_tfrecords, MULTI_HOT_ROWS, [None, None])),
    Case("tfrecords-label-lists", partial(create_tfrecords, [[1, 4], [2], [], [4, 2, 1]])),
    Case("tfrecords-regression", partial(create_tfrecords, [0.5, 1.25, -3.0], [None])),
    Case(
        "tfrecords-labels-file",
        lambda: create_tfrecords([0, 2, 1]) | {"labels.txt": "0:tulip\n1:daisy\n2:rose\n3:fern\n"},
    ),
    Case(
        "tfrecords-with-table",
        lambda: create_tfrecords([0, 0, 0]) | {"labels.csv": "id,diagnosis\na2,nevus\na0,melanoma\na1,nevus\n"},
        TABLE,
    ),
    Case("tfrecords-raw-pixels", sources.create_raw_tfrecords, {"keys": "image=img,label=grade,shape=8x8x3"}),
    Case("tfrecords-boxes", partial(sources.create_detection_tfrecords, {1: "cat", 2: "dog", 3: "ant", 5: "bee"})),
    Case(
        "tfrecords-boxes-background",
        partial(sources.create_detection_tfrecords, {0: "background", 1: "cat", 2: "dog", 3: "ant"}),
    ),
    Case("tfrecords-boxes-from-0", partial(sources.create_detection_tfrecords, {}, first_label=0)),
    Case("tfrecords-boxes-class-list", partial(sources.create_detection_tfrecords, {}), class_list=PLAIN_LIST),
    Case("tfrecords-masks", sources.create_mask_tfrecords, {"validation": 0.3}),
    Case("tfds-directory", sources.create_tfds_directory, {"columns": "coarse_label"}),
    Case(
        "dataset-resized",
        sources.create_patient_table,
        {"size": 8},
        source="upstream",
        upstream_options=PATIENT_OPTIONS,
    ),
    Case("dataset-from-export", sources.create_yolo, source="exported", upstream_options={}, exports_upstream=True),
]

_PREVIEW_CASES = [
    Case("preview-table", sources.create_patient_table, PATIENT_OPTIONS | {"preview": True}, uses_command_line=True),
    Case("preview-boxes", sources.create_coco, LENIENT | {"preview": True}),
]

_create_export_case = partial(Case, source="upstream", command="export")
_EXPORT_CASES = [
    _create_export_case("export-folds", sources.create_patient_table, upstream_options=PATIENT_OPTIONS),
    _create_export_case("export-multi-label", sources.create_tag_table, upstream_options=TAG_OPTIONS),
    _create_export_case("export-regression", sources.create_competition, upstream_options=SCORE_OPTIONS),
    _create_export_case("export-boxes", sources.create_voc, upstream_options={}),
    _create_export_case("export-masks", sources.create_binary_masks, upstream_options={}),
    _create_export_case("export-raw-pixels", sources.create_cifar100_binary, upstream_options={}),
]

_create_failing_case = partial(Case, fails=True)
_FAILING_CASES = [
    _create_failing_case("error-invalid-fraction", _create_pets, {"validation": 1.5}, uses_command_line=True),
    _create_failing_case(
        "error-ambiguous-layout", partial(create_directories, ["cat", "dog", "test"]), uses_command_line=True
    ),
    _create_failing_case("error-pattern-without-group", _create_pets, {"label_pattern": "cat"}),
    _create_failing_case("error-too-many-rejected", sources.create_damaged_images),
    _create_failing_case("error-class-not-listed", _create_pets, class_list="cat\ndog\n"),
    _create_failing_case("error-labels-differ-in-case", partial(create_label_table, ["cat", "Cat", "dog"]), TABLE),
    _create_failing_case("error-group-required", sources.create_patient_table, TABLE | {"validation": 0.25}),
    _create_failing_case("error-multi-hot-array", partial(create_npz, MULTI_HOT_ROWS)),
    _create_failing_case(
        "error-boxes-and-masks", lambda: sources.create_box_table() | sources.create_masks([0, 1], image_count=8)
    ),
    _create_failing_case("error-unknown-keys", sources.create_raw_tfrecords),
    _create_failing_case(
        "error-missing-shard", lambda: {"train-00000-of-00002": create_tfrecords([0, 1])["train00.tfrec"]}
    ),
    _create_failing_case("error-incomplete-label-map", partial(sources.create_detection_tfrecords, {1: "cat"})),
]

CASES = {
    case.name: case
    for case in [
        *_create_label_cases(),
        *_DIRECTORY_CASES,
        *_PIXEL_CASES,
        *_TABLE_CASES,
        *_ARRAY_CASES,
        *_BOX_AND_MASK_CASES,
        *_TFRECORD_CASES,
        *_PREVIEW_CASES,
        *_EXPORT_CASES,
        *_FAILING_CASES,
    ]
}
