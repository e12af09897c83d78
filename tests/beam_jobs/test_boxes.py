"""Parsing of COCO, VOC, YOLO and tables of boxes."""

import json
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest

from schemas.errors import RejectionCode, UsageError
from schemas.storage import files
from tests.beam_jobs.annotation_helpers import (
    convert_in_memory,
    get_interpretation_options,
    make_coco_json,
    make_mask,
    make_voc_xml,
)
from tests.beam_jobs.scan_helpers import get_scan_error, get_suggested_options, scan_labels, scan_samples
from tests.helpers import convert_quietly, get_real_data_path, read_records, write_tree

# The same two boxes in each format.
CAT = ("cat", 8, 6, 16, 18)
DOG = ("dog", 0, 0, 32, 12)
COCO_CAT = (1, 8, 6, 8, 12)
COCO_DOG = (7, 0, 0, 32, 12)
YOLO_CAT = "0 0.375 0.5 0.25 0.5\n"
YOLO_DOG = "1 0.5 0.25 1 0.5\n"
TABLE_HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"

# In each, train/a has a cat and a dog, train/b has no objects, and valid/a has a dog.
ANNOTATIONS_BY_FORMAT = {
    "coco-in-split-directories": {
        "train/_annotations.coco.json": make_coco_json({"a.jpg": [COCO_CAT, COCO_DOG], "b.jpg": []}),
        "valid/_annotations.coco.json": make_coco_json({"a.jpg": [COCO_DOG]}),
    },
    "coco-named-by-split": {
        "annotations/train.json": "\ufeff" + make_coco_json({"a.jpg": [COCO_CAT, COCO_DOG], "b.jpg": []}),
        "annotations/val.json": make_coco_json({"a.jpg": [(3, *COCO_DOG[1:])]}, [(3, "dog")]),
    },
    "voc-beside-images": {
        "train/a.xml": make_voc_xml(CAT, DOG),
        "train/b.xml": make_voc_xml(),
        "valid/a.xml": make_voc_xml(DOG).encode("utf-16"),
    },
    "voc-in-separate-directory": {
        "xmls/train/a.xml": make_voc_xml(CAT, DOG),
        "xmls/train/b.xml": make_voc_xml(size=(0, 0)),
        "xmls/val/a.xml": make_voc_xml(DOG),
    },
    "darknet": {"train/a.txt": YOLO_CAT + YOLO_DOG, "valid/a.txt": YOLO_DOG, "train/_darknet.labels": "cat\ndog"},
    "table": {
        "train/_annotations.csv": TABLE_HEADER
        + "a.jpg,32,24,cat,8,6,16,18\nb.jpg,32,24,,,,,\na.jpg,32,24,dog,0,0,32,12",
        "valid/_annotations.csv": TABLE_HEADER + "a.jpg,32,24,dog,0,0,32,12",
    },
    "table-without-header": {
        "train/_annotations.csv": "a.jpg,8,6,16,18,cat\na.jpg,0,0,32,12,dog\nb.jpg,,,,,",
        "valid/_annotations.csv": "a.jpg,0,0,32,12,dog",
    },
    "table-of-fractions": {
        "boxes.csv": "ImageID;LabelName;XMin;XMax;YMin;YMax\ntrain/a;cat;0,25;0,5;0,25;0,75\ntrain/a;dog;0;1;0;0,5\n"
        "train/b;;;;;\nvalid/a;dog;0;1;0;0,5"
    },
}

# Each is the path for `--boxes`, and files that give a.jpg a cat and a dog.
EXTERNAL_ANNOTATIONS = [
    pytest.param("all.json", {"all.json": make_coco_json({"a.jpg": [COCO_CAT, COCO_DOG]})}, id="coco"),
    pytest.param("xml", {"xml/a.xml": make_voc_xml(CAT, DOG)}, id="voc"),
    pytest.param("xml", {"xml/renamed.xml": make_voc_xml(CAT, DOG, file_name="C:\\photos\\a.jpg")}, id="renamed-voc"),
    pytest.param("rows", {"rows/a.txt": YOLO_CAT + YOLO_DOG, "rows/classes.txt": "cat\ndog"}, id="yolo"),
    pytest.param("boxes.txt", {"boxes.txt": "file x1 y1 x2 y2 label\na 8 6 16 18 cat\na 0 0 32 12 dog"}, id="table"),
]


@pytest.fixture
def source(tmp_path):
    return tmp_path / "src"


@pytest.mark.parametrize("format_name", ANNOTATIONS_BY_FORMAT)
def test_every_format_is_detected_and_gives_the_same_boxes(source, format_name):
    write_tree(source, "train/a.jpg", "train/b.jpg", "valid/a.jpg", "test/a.jpg", ANNOTATIONS_BY_FORMAT[format_name])
    stored = convert_in_memory(source)
    assert stored.boxes == {"train/a.jpg": [CAT, DOG], "train/b.jpg": [], "valid/a.jpg": [DOG], "test/a.jpg": []}
    assert stored.classes == ["cat", "dog"]
    assert not stored.rejection_codes
    assert not stored.changes
    assert stored.splits["valid/a.jpg"] == "validation"
    assert stored.splits["test/a.jpg"] == "test"


@pytest.mark.parametrize("format_name", ANNOTATIONS_BY_FORMAT)
def test_consumed_annotation_files_are_not_reported_as_ignored(source, format_name):
    write_tree(source, "train/a.jpg", "train/b.jpg", "valid/a.jpg", {"notes.md": "text"})
    write_tree(source, ANNOTATIONS_BY_FORMAT[format_name])
    assert convert_in_memory(source).ignored_counts == {"not an image": 1}


@pytest.mark.parametrize("path, annotations", EXTERNAL_ANNOTATIONS)
def test_annotations_outside_the_source_follow_the_class_list(source, tmp_path, path, annotations):
    write_tree(tmp_path, annotations, "src/a.jpg", {"order": "dog\nemu\ncat"})
    assert convert_in_memory(source, boxes=tmp_path / path).boxes == {"a.jpg": [CAT, DOG]}
    reordered = convert_in_memory(source, boxes=tmp_path / path, classes=tmp_path / "order")
    assert reordered.classes == ["dog", "emu", "cat"]
    assert reordered.boxes == {"a.jpg": [CAT, DOG]}


@pytest.mark.parametrize("path, annotations", EXTERNAL_ANNOTATIONS)
def test_boxes_are_matched_to_tfrecords_by_id(source, tmp_path, path, annotations):
    write_tree(tmp_path, annotations, "src/a.jpg")
    dataset = convert_quietly(source, label_pattern="(a)", output=tmp_path / "classified")["output"]
    report = convert_quietly(dataset, boxes=tmp_path / path, output=tmp_path / "boxed")
    ((_, record),) = read_records(report)
    assert record.id == "a.jpg"
    assert record.label["boxes"].tolist() == [list(CAT[1:]), list(DOG[1:])]


def test_coco_2017_layout(source):
    crowd_fields = {"segmentation": [[1, 2, 3, 4, 5, 6]], "iscrowd": 1}
    captions = {"images": [{"id": 0, "file_name": "1.jpg"}], "annotations": [{"image_id": 0, "caption": "A cat"}]}
    annotations = {
        "annotations/instances_train2017.json": make_coco_json({"1.jpg": [COCO_DOG], "gone.jpg": []}, **crowd_fields),
        "annotations/instances_val2017.json": make_coco_json({"2.jpg": [COCO_CAT]}, segmentation=[]),
        "annotations/captions_train2017.json": json.dumps(captions),
        "annotations/person_keypoints_train2017.json": make_coco_json({"1.jpg": [COCO_CAT]}, keypoints=[1, 2, 2]),
        "annotations/image_info_test2017.json": json.dumps({"images": [{"id": 0, "file_name": "3.jpg"}]}),
        "annotations/panoptic_val2017/2.png": make_mask(1),
    }
    stored = convert_in_memory(write_tree(source, "train2017/1.jpg", "val2017/2.jpg", "test2017/3.jpg", annotations))
    assert stored.boxes == {"train2017/1.jpg": [DOG], "val2017/2.jpg": [CAT], "test2017/3.jpg": []}
    assert list(stored.splits.values()) == ["train", "validation", "test"]
    assert stored.records["train2017/1.jpg"].get_integers("objects/is_crowd") == [1]
    assert "instance masks of 1 objects" in stored.notes
    assert "person_keypoints_train2017.json" in stored.notes
    assert "gone.jpg" in stored.notes

    validation_source = write_tree(source.parent / "val", "val2017/2.jpg", annotations)
    assert convert_in_memory(validation_source).boxes == {"val2017/2.jpg": [CAT]}

    people = convert_in_memory(source, boxes="annotations/person_keypoints_train2017.json", exclude="val2017")
    assert people.boxes["train2017/1.jpg"] == [CAT]
    assert "keypoints of 1 objects" in people.notes


def test_detected_coco_file_is_read_about_once(source, monkeypatch):
    content = make_coco_json({"a.jpg": [COCO_CAT] * 100}, segmentation=[[12.25] * 40_000])
    write_tree(source, "a.jpg", {"boxes.json": content})
    read_sizes = []
    read_bytes = files.read_bytes

    def read_and_count(*arguments):
        data = read_bytes(*arguments)
        read_sizes.append(len(data))
        return data

    monkeypatch.setattr(files, "read_bytes", read_and_count)
    assert convert_in_memory(source).boxes == {"a.jpg": [CAT] * 100}
    assert len(content) < sum(read_sizes) < 1.3 * len(content)


def test_coco_file_is_detected_by_keys_in_its_middle(source):
    document = json.loads(make_coco_json({"a.jpg": [COCO_CAT]}))
    padding = "x" * 3_000_000
    write_tree(source, "a.jpg", {"boxes.json": json.dumps({"licenses": [padding], **document, "info": padding})})
    assert convert_in_memory(source).boxes == {"a.jpg": [CAT]}


def test_coco_file_passed_as_labels_suggests_the_boxes_option(source):
    write_tree(source, "a.jpg", {"boxes.json": make_coco_json({"a.jpg": [COCO_CAT]})})
    options = get_suggested_options(get_scan_error(source, labels="boxes.json"))[-1]
    assert convert_in_memory(source, **options).boxes == {"a.jpg": [CAT]}


def test_image_in_two_coco_files_is_rejected_only_if_its_boxes_differ(source):
    annotations = {
        "all.json": make_coco_json({"a.jpg": [COCO_CAT], "b.jpg": []}),
        "more.json": make_coco_json({"a.jpg": [COCO_CAT], "b.jpg": [COCO_DOG]}),
    }
    stored = convert_in_memory(write_tree(source, "a.jpg", "b.jpg", annotations), max_rejected=1)
    assert stored.boxes == {"a.jpg": [CAT]}
    assert stored.rejection_codes == {"b.jpg": RejectionCode.CONFLICTING_ANNOTATIONS}


def test_voc_devkit_suggests_options_for_boxes_and_for_masks(source):
    extra_xml = "<difficult>1</difficult><part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>"
    image_sets = {
        "Main/train": "a\nb",
        "Main/val": "c",
        "Main/trainval": "a\nb\nc",
        "Main/cat_train": "a 1\nd -1",
        "Main/test": "withheld",
        "Segmentation/train": "b",
        "Segmentation/val": "a",
    }
    write_tree(
        source / "VOC2012",
        *(f"JPEGImages/{stem}.jpg" for stem in "abcd"),
        {f"Annotations/{stem}.xml": make_voc_xml(CAT, extra_object_xml=extra_xml) for stem in "abcd"},
        {f"Segmentation{kind}/{stem}.png": make_mask(0, 3, 255) for kind in ("Class", "Object") for stem in "ab"},
        {f"ImageSets/{name}.txt": text for name, text in image_sets.items()},
    )
    id_a, id_b, id_c = (f"VOC2012/JPEGImages/{stem}.jpg" for stem in "abc")
    box_options, mask_options = get_interpretation_options(source, "ambiguous_annotation_format")

    with_boxes = convert_in_memory(source, **box_options)
    assert with_boxes.splits == {id_a: "train", id_b: "train", id_c: "validation"}
    assert with_boxes.boxes[id_a] == [CAT]
    assert with_boxes.records[id_a].get_integers("objects/difficult") == [1]
    assert "the parts of" in with_boxes.notes

    with_masks = convert_in_memory(source, **mask_options)
    assert with_masks.splits == {id_a: "validation", id_b: "train"}
    assert with_masks.stripe_values[id_a] == [0, 3, 255]
    assert with_masks.ignored_counts["instance mask, which is not stored"] == 2


def test_oxford_pets_has_boxes_for_some_images_and_masks_for_all(source):
    trimaps = {f"annotations/trimaps/pug_{number}.png": make_mask(1, 2, 3) for number in (1, 10)}
    boxes = {"annotations/xmls/pug_1.xml": make_voc_xml(DOG)}
    write_tree(source, "images/pug_1.jpg", "images/pug_10.jpg", trimaps, boxes)
    box_options, mask_options = get_interpretation_options(source, "ambiguous_annotation_format")
    assert convert_in_memory(source, **box_options).boxes == {"images/pug_1.jpg": [DOG]}
    assert list(convert_in_memory(source, **mask_options).stripe_values.values()) == [[1, 2, 3]] * 2


def test_invalid_boxes_are_clipped_or_dropped_or_reject_their_record(source):
    xml_by_stem = {
        "clipped": make_voc_xml(("cat", -3, 6, 35, 18)),
        "empty": make_voc_xml(("cat", 5, 5, 5, 9), ("cat", 9, 9, 5, 5), ("cat", 32, 0, 34, 5), CAT),
        "outside": make_voc_xml(("cat", 40, 0, 45, 5)),
        "huge": make_voc_xml(("cat", 0, 0, 100, 5)),
        "resized": make_voc_xml(CAT, size=(48, 64)),
        "swapped": make_voc_xml(CAT, size=(32, 24)),
        "truncated": make_voc_xml(CAT)[:-9],
        "textual": make_voc_xml(("cat", "left", 0, 5, 5)),
    }
    write_tree(source, "unannotated.jpg", *(f"{stem}.jpg" for stem in xml_by_stem))
    write_tree(source, {f"{stem}.xml": xml for stem, xml in xml_by_stem.items()})
    stored = convert_in_memory(source, max_rejected=1)
    assert stored.boxes == {"clipped.jpg": [("cat", 0, 6, 32, 18)], "empty.jpg": [CAT]}
    assert stored.changes == ["boxes clipped to the image", *["boxes without area dropped"] * 3]
    assert stored.rejection_codes == {
        "outside.jpg": RejectionCode.BOX_OUTSIDE_IMAGE,
        "huge.jpg": RejectionCode.BOX_OUTSIDE_IMAGE,
        "resized.jpg": RejectionCode.SIZE_MISMATCH,
        "swapped.jpg": RejectionCode.SIZE_MISMATCH,
        "truncated.jpg": RejectionCode.INVALID_ANNOTATION,
        "textual.jpg": RejectionCode.INVALID_ANNOTATION,
        "unannotated.jpg": RejectionCode.NOT_ANNOTATED,
    }
    assert "for 64 x 48" in stored.rejection_reasons["resized.jpg"]
    assert "for 24 x 32" in stored.rejection_reasons["swapped.jpg"]
    assert "truncated.xml" in stored.rejection_reasons["truncated.jpg"]
    assert "xmin is 'left'" in stored.rejection_reasons["textual.jpg"]


def test_xml_entities_are_not_expanded(source, tmp_path):
    write_tree(tmp_path, {"private": "words"})
    doctype = f'<!DOCTYPE annotation [<!ENTITY e SYSTEM "{(tmp_path / "private").as_uri()}">]>'
    annotations = {"a.xml": doctype + make_voc_xml(("&e;", 1, 1, 5, 5)), "b.xml": make_voc_xml(CAT)}
    stored = convert_in_memory(write_tree(source, "a.jpg", "b.jpg", annotations), max_rejected=1)
    assert stored.rejection_codes == {"a.jpg": RejectionCode.INVALID_ANNOTATION}
    assert "entities" in stored.rejection_reasons["a.jpg"]
    assert stored.classes == ["cat"]


def test_yaml_tags_are_not_executed(source, tmp_path):
    config = f"names: [cat]\ndownload: !!python/object/apply:os.mkdir [{tmp_path / 'created'}]"
    write_tree(source, "a.jpg", {"a.txt": YOLO_CAT, "data.yaml": config})
    assert convert_in_memory(source).boxes == {"a.jpg": [CAT]}
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    "train_directory, validation_directory, split_config",
    [
        pytest.param(
            "images/train",
            "images/val",
            "path: ../datasets/pets\ntrain: images/train\nval: images/val\ntest:\n",
            id="ultralytics",
        ),
        pytest.param(
            "train/images",
            "valid/images",
            "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 2\n",
            id="roboflow",
        ),
        pytest.param(
            "images/day",
            "images/night",
            "train: [/content/pets/images/day/]\nval: C:\\pets\\images\\night\n",
            id="absolute-paths",
        ),
        pytest.param("images", "images", "train: first.txt\nval: ./second.txt\n", id="image-lists"),
    ],
)
@pytest.mark.parametrize("names_config", ["names: [cat, dog]", "names:\n  1: dog\n  0: cat"], ids=["list", "map"])
def test_yolo_layouts(source, train_directory, validation_directory, split_config, names_config):
    id_a = f"{train_directory}/a.jpg"
    id_b = f"{train_directory}/b.jpg"
    id_c = f"{validation_directory}/c.jpg"
    dog_polygon = "1 0 0 1 0.1 0.5 0.5\r\n\r\n"
    annotations = {
        f"{train_directory}/a.txt".replace("images", "labels"): YOLO_CAT,
        f"{validation_directory}/c.txt".replace("images", "labels"): dog_polygon,
        "data.yaml": split_config + names_config,
        "first.txt": "./images/a.jpg\n/old/images/b.jpg",
        "second.txt": "images/c.jpg",
    }
    stored = convert_in_memory(write_tree(source, id_a, id_b, id_c, annotations))
    assert stored.boxes == {id_a: [CAT], id_b: [], id_c: [DOG]}
    assert "polygons or rotated boxes of 1 objects" in stored.notes
    assert stored.splits == {id_a: "train", id_b: "train", id_c: "validation"}


def test_yolo_with_keypoints_literal_names_and_one_directory_for_two_splits(source):
    annotations = {
        "labels/a.txt": YOLO_CAT.strip() + " .1 .1 .9 .9",
        "pose.yaml": "train: images\nval: images\nkpt_shape: [2, 2]\nnames: [no, 007]",
    }
    stored = convert_in_memory(write_tree(source, "images/a.jpg", annotations))
    assert stored.boxes == {"images/a.jpg": [("no", *CAT[1:])]}
    assert stored.classes == ["no", "007"]
    assert "keypoints of 1" in stored.notes
    assert "both train and validation" in stored.notes


def test_yolo_split_without_label_files_is_unannotated_and_not_background(source):
    write_tree(source, "images/train/a.jpg", "images/val/a.jpg", {"labels/train/a.txt": YOLO_DOG})
    (options,) = get_suggested_options(get_scan_error(source))
    assert convert_in_memory(source, **options).boxes == {"images/train/a.jpg": [("1", *DOG[1:])]}


def test_label_file_of_an_excluded_image_is_not_matched_to_another_with_its_stem(source):
    labels = {"x/labels/a.txt": YOLO_CAT, "y/labels/b.txt": YOLO_CAT}
    write_tree(source, "x/images/a.jpg", "y/images/a.jpg", "y/images/b.jpg", labels)
    assert convert_in_memory(source, exclude="x/images").boxes["y/images/a.jpg"] == []


@pytest.mark.parametrize(
    "row, expected_code, expected_text",
    [
        pytest.param("2 .5 .5 .1 .1", RejectionCode.INVALID_ANNOTATION, "class is 2", id="unknown-class"),
        pytest.param("0 .5 .5", RejectionCode.INVALID_ANNOTATION, "line 2", id="too-few-values"),
        pytest.param("0 16 12 8 8", RejectionCode.BOX_OUTSIDE_IMAGE, "32 x 24", id="pixel-coordinates"),
        pytest.param("0 nan 0 1 1", RejectionCode.BOX_OUTSIDE_IMAGE, "nan", id="nan"),
    ],
)
def test_invalid_yolo_row_rejects_its_record(source, row, expected_code, expected_text):
    write_tree(source, "a.jpg", "b.jpg", {"a.txt": YOLO_CAT + row, "b.txt": YOLO_DOG, "data.yaml": "names: [cat, dog]"})
    stored = convert_in_memory(source, max_rejected=1)
    assert stored.rejection_codes == {"a.jpg": expected_code}
    assert expected_text in stored.rejection_reasons["a.jpg"]
    assert stored.boxes == {"b.jpg": [DOG]}


@pytest.mark.parametrize(
    "suffix, template, expected_code",
    [
        pytest.param("yaml", "names: [{}]", "conflicting_yolo_configs", id="configs"),
        pytest.param("names", "{}", "conflicting_class_lists", id="class-lists"),
    ],
)
def test_conflicting_yolo_class_names_are_ambiguous(source, suffix, template, expected_code):
    class_files = {f"{name}.{suffix}": template.format(name) for name in ("cat", "lynx")}
    write_tree(source, "a.jpg", {"a.txt": YOLO_CAT}, class_files)
    choices = get_interpretation_options(source, expected_code)
    assert [convert_in_memory(source, **options).classes for options in choices] == [["cat"], ["lynx"]]


def test_table_with_splits_extra_columns_and_box_sizes(source):
    table = (
        "file,kind,by,site,split,xmin,ymin,xmax,ymax,width,height,iscrowd\n"
        "a.jpg,cat,Al,3,train,8,6,16,18,8,12,0\n"
        "a.jpg,dog,Bo,3,train,0,0,32,12,32,12,1\n"
        "b.jpg,cat,Al,4,val,8,6,16,18,8,12,0"
    )
    write_tree(source, "a.jpg", "b.jpg", {"boxes.csv": table})
    options = get_suggested_options(get_scan_error(source, columns="site"))[0]
    stored = convert_in_memory(source, columns="site", **options)
    assert stored.boxes == {"a.jpg": [CAT, DOG], "b.jpg": [CAT]}
    assert stored.splits["b.jpg"] == "validation"
    assert stored.records["a.jpg"].get_integers("objects/is_crowd") == [0, 1]
    assert scan_samples(source, columns="site", **options).samples.values["site"].tolist() == [3, 4]


@pytest.mark.parametrize(
    "file_name, content, expected_code, expected_text",
    [
        pytest.param("b.json", make_coco_json({"a.jpg": []})[:-5], "invalid_coco_file", "b.json", id="truncated-json"),
        pytest.param("b.json", "[1, 2]", "invalid_coco_file", "b.json", id="json-array"),
        pytest.param("b.json", make_coco_json({"z.jpg": []}), "no_matching_images", "b.json", id="other-images"),
        pytest.param(
            "b.json",
            make_coco_json({"a.jpg": [(5, 1, 1, 2, 2)]}),
            "unknown_coco_category",
            "b.json, annotation 1: its category_id 5",
            id="unknown-category",
        ),
        pytest.param(
            "b.json",
            make_coco_json({"a.jpg": [(1, 1, 1, 2, 2, 45)]}),
            "invalid_coco_bbox",
            "b.json, annotation 1",
            id="rotated-box",
        ),
        pytest.param(
            "b.json",
            make_coco_json({"a.jpg": []}, [(1, "cat"), (1, "dog")]),
            "duplicate_coco_id",
            "b.json has several categories with the id 1",
            id="duplicate-category-id",
        ),
        pytest.param("b.xml", make_voc_xml(CAT), "no_matching_images", "b.xml", id="xml-of-another-image"),
        pytest.param("b.yaml", "names: [cat", "invalid_yolo_config", "b.yaml", id="truncated-yaml"),
        pytest.param(
            "b.yaml",
            "names: [cat]\nnc: 2",
            "yolo_class_count_mismatch",
            "b.yaml has 1 names, but says nc: 2",
            id="wrong-class-count",
        ),
        pytest.param("b.yaml", "names: [cat]", "no_matching_images", "src", id="no-label-files"),
        pytest.param("b.csv", "file,label,x,y,w,h\na.jpg,cat,1,1,2,2", "missing_corner_columns", "b.csv", id="xywh"),
        pytest.param(
            "b.csv", TABLE_HEADER + "a.jpg,32,24,cat,1,1,,2", "incomplete_box", "b.csv, line 2", id="empty-corner"
        ),
    ],
)
def test_invalid_annotation_file_raises_an_error_that_names_it(
    source, file_name, content, expected_code, expected_text
):
    error = get_scan_error(write_tree(source, "a.jpg", {file_name: content}), boxes=file_name)
    assert error.code == expected_code
    assert expected_text in str(error)


def test_non_numeric_corner_raises_an_error_that_names_its_line(source):
    write_tree(source, "a.jpg", {"b.csv": TABLE_HEADER + "a.jpg,32,24,cat,1,1,wide,2"})
    error = get_scan_error(source, boxes="b.csv")
    assert error.code == "invalid_number"
    assert "b.csv, line 2: 'wide'" in str(error)


def test_two_formats_are_ambiguous(source):
    annotations = {"all.json": make_coco_json({"a.jpg": [COCO_CAT]}), "Annotations/a.xml": make_voc_xml(DOG)}
    write_tree(source, "images/a.jpg", annotations)
    assert isinstance(get_scan_error(source), UsageError)
    choices = get_interpretation_options(source, "multiple_box_formats")
    assert [convert_in_memory(source, **options).boxes["images/a.jpg"] for options in choices] == [[CAT], [DOG]]


def test_boxes_in_class_directories_are_ambiguous(source):
    write_tree(source, "day/a.jpg", "night/b.jpg", {"day/a.xml": make_voc_xml(CAT), "night/b.xml": make_voc_xml(DOG)})
    choices = get_interpretation_options(source, "boxes_or_class_directories")
    assert [scan_labels(source, **options).classes for options in choices] == [["cat", "dog"], ["day", "night"]]


def test_unrelated_files_beside_class_directories_are_not_boxes(source):
    unrelated_files = {
        "cat/a.txt": "1 cat on a mat",
        "cat/a.json": "{}",
        "info.xml": "<info/>",
        "x.yaml": "names: [a]",
        "x.csv": "a,b",
    }
    write_tree(source, "cat/a.jpg", "dog/b.jpg", unrelated_files)
    target = scan_samples(source).schema.target
    assert target.name == "label"
    assert target.classes == ("cat", "dog")


def test_real_voc_export():
    root = get_real_data_path("annotated/blood_voc")
    stored = convert_in_memory(root)
    assert sum(map(len, stored.boxes.values())) == 4886
    assert stored.changes == ["boxes without area dropped"] * 2
    assert Counter(stored.splits.values()) == {"train": 205, "validation": 87, "test": 72}
    first_box = ElementTree.parse(root / "Annotations/BloodImage_00000.xml").find("object/bndbox")
    expected_corners = [int(element.text) for element in first_box]
    assert stored.boxes["JPEGImages/BloodImage_00000.jpg"][0] == ("WBC", *expected_corners)


def test_real_coco_export():
    root = get_real_data_path("annotated/chess_coco")
    stored = convert_in_memory(root)
    document = json.loads((root / "train/_annotations.coco.json").read_text())
    for image in document["images"]:
        annotations = [annotation for annotation in document["annotations"] if annotation["image_id"] == image["id"]]
        target = stored.targets["train/" + image["file_name"]]
        assert target["labels"].tolist() == [annotation["category_id"] for annotation in annotations]
        corners = target["boxes"]
        xywh_boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
        expected_boxes = np.reshape([annotation["bbox"] for annotation in annotations], (-1, 4))
        assert np.allclose(xywh_boxes, expected_boxes, atol=0.01)


def test_real_yolo_export():
    root = get_real_data_path("annotated/apricots_yolo")
    stored = convert_in_memory(root)
    assert len(stored.targets) == 14
    assert stored.classes[3] == "kuru kayisi"
    for sample_id, target in stored.targets.items():
        rows = np.loadtxt(root / sample_id.replace("images", "labels").replace(".jpg", ".txt"), ndmin=2)
        assert target["labels"].tolist() == rows[:, 0].tolist()
        centers = (target["boxes"][:, :2] + target["boxes"][:, 2:]) / 2
        assert np.allclose(centers, rows[:, 1:3] * 640, atol=1)
