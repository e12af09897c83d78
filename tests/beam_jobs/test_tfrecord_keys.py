"""What the keys of other tools' records become: images, targets, class names and columns."""

import io

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_datasets as tfds
from PIL import Image

import readers
from tests.beam_jobs.tfrecord_helpers import (
    convert_with_interpretation,
    encode_png,
    make_detection_row,
    make_kaggle_rows,
    read_targets,
    write_tfrecord,
)
from tests.helpers import (
    convert_quietly,
    get_convert_error,
    get_real_data_path,
    make_image,
    read_labels,
    read_records,
    read_rejection_codes,
    write_tree,
)

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
CAT = (1, "cat", 0.0, 0.0, 0.5, 0.5)
DOG = (3, "dog", 0.5, 0.25, 1.0, 1.0)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


def make_slim_row(name, label, **class_values):
    """Uses the keys of TF-Slim and of ImageNet's usual records."""
    row = {"image/encoded": make_image(name), "image/filename": name, "image/class/label": label}
    return row | {f"image/class/{key}": value for key, value in class_values.items()}


def read_examples(paths):
    return [tf.train.Example.FromString(payload.numpy()).features.feature for payload in tf.data.TFRecordDataset(paths)]


def read_column(report, key):
    """Returns the stored value of `key` by id, as TensorFlow parses it."""
    return {
        example["id"].bytes_list.value[0].decode(): getattr(example[key], example[key].WhichOneof("kind")).value[0]
        for example in read_examples(tf.io.gfile.glob(f"{report['output']}/*.tfrecord-*"))
    }


def get_suggested_arguments(error):
    return [list(interpretation.arguments) for interpretation in error.interpretations]


# Class names


def test_imagenet_keeps_its_labels_and_distinguishes_classes_of_one_name(source):
    box = {f"image/object/bbox/{coordinate}": [0.5] for coordinate in ("xmin", "ymin", "xmax", "ymax")}
    box["image/object/bbox/label"] = [1]
    rows = [
        make_slim_row(f"{label}.JPEG", label, text=name, synset=f"n0{label}") | box
        for label, name in enumerate(["tench", "crane", "crane"], 1)
    ]
    write_tfrecord(source / "train-00000-of-00001", rows)
    write_tfrecord(source / "validation-00000-of-00001", [make_slim_row("v", 1, text="tench")])
    report = convert_quietly(source)
    assert report["classes"] == ["0", "tench", "crane (2)", "crane (3)"]
    assert read_targets(report) == {
        "1.JPEG": ("train", 1),
        "2.JPEG": ("train", 2),
        "3.JPEG": ("train", 3),
        "v": ("validation", 1),
    }


def test_slims_labels_file_names_the_classes(source):
    write_tfrecord(source / "flowers_train_00000-of-00001.tfrecord", [make_slim_row("a", 0), make_slim_row("b", 2)])
    report = convert_quietly(write_tree(source, {"labels.txt": "0:daisy\n2:wild rose\n1:tulip\n"}))
    assert report["classes"] == ["daisy", "tulip", "wild rose"]
    assert read_targets(report)["b"] == ("train", 2)
    assert report["ignored"] == {}
    error = get_convert_error(write_tree(source, {"labels.txt": "1:daisy\n2:rose\n"}), overwrite=True)
    assert error.code == "label_not_in_class_list"
    assert "labels 0" in str(error)


def test_a_class_list_shifts_labels_only_where_that_is_certain(source, tmp_path):
    write_tfrecord(source / "a.tfrec", [make_slim_row("a", 1), make_slim_row("b", 2)])
    write_tree(tmp_path, {"two.txt": "cat\ndog\n", "three.txt": "cat\ndog\nemu\n"})
    report = convert_quietly(source, classes=tmp_path / "two.txt")
    assert read_labels(report)["a"] == ("train", "cat")
    assert "one less" in str(report["notes"])
    assert get_convert_error(source, classes=tmp_path / "three.txt", overwrite=True).code == "unknown_first_line_number"


def test_files_with_different_label_maps_are_refused(source):
    write_tfrecord(source / "train.tfrec", [make_slim_row("a", 0, text="cat"), make_slim_row("b", 1, text="dog")])
    write_tfrecord(source / "val.tfrec", [make_slim_row("c", 0, text="dog")])
    error = get_convert_error(source)
    assert error.code == "conflicting_class_names"
    assert "--keys label=image/class/text" in str(error)
    assert read_labels(convert_quietly(source, keys="label=image/class/text"))["c"] == ("validation", "dog")


def test_splits_whose_labels_are_shifted_by_one_are_refused(source):
    write_tfrecord(source / "train.tfrec", [make_slim_row("a", 1), make_slim_row("b", 2)])
    write_tfrecord(source / "val.tfrec", [make_slim_row("c", 0), make_slim_row("d", 1)])
    assert get_convert_error(source).code == "shifted_split_labels"


def test_an_update_that_changes_the_meaning_of_labels_is_refused(source):
    path = source / "a.tfrec"
    convert_quietly(write_tfrecord(path, [make_slim_row("a", 0, text="cat"), make_slim_row("b", 1, text="dog")]))
    write_tfrecord(path, [make_slim_row("a", 1, text="cat"), make_slim_row("b", 0, text="dog")])
    assert "cat was 0, now 1" in str(get_convert_error(path))


def test_a_label_map_of_other_records_is_not_used(source):
    write_tree(source, {"coco.pbtxt": "item { id: 1 name: 'person' }", "graph.pbtxt": "node {}"})
    assert convert_quietly(write_tfrecord(source / "a.record", [make_detection_row("a", CAT)]))["classes"] == ["cat"]


def test_text_that_varies_within_a_label_is_no_class_name(source):
    path = write_tfrecord(source / "a.tfrec", [row | {"label": row["id"]} for row in make_kaggle_rows("a")])
    assert convert_quietly(path, keys="label=class")["classes"] == ["0", "1"]


def test_a_class_list_reorders_the_names_that_records_hold(source):
    rows = [make_slim_row("a", 0, text="1 star"), make_slim_row("b", 1, text="2 stars")]
    path = write_tfrecord(source / "a.tfrec", rows)
    report = convert_quietly(path, classes=write_tree(source, {"order.txt": "2 stars\n1 star\n"}) / "order.txt")
    assert read_targets(report)["a"] == ("train", 1)
    assert read_labels(report)["a"] == ("train", "1 star")
    assert "0 is now 1" in str(report["notes"])


def test_label_maps_that_differ_are_ambiguous(source):
    write_tree(source, {"a.pbtxt": "item { id: 1 name: 'cat' }", "maps/b.pbtxt": "item { id: 1 name: 'dog' }"})
    write_tfrecord(source / "a.tfrec", [{"image": make_image(), "id": "a", "label": 1}])
    assert get_suggested_arguments(get_convert_error(source)) == [
        ["--classes", "a.pbtxt"],
        ["--classes", "maps/b.pbtxt"],
    ]
    assert read_labels(convert_quietly(source, classes="maps/b.pbtxt")) == {"a": ("train", "dog")}


# The target's key


def test_keys_with_equal_labels_or_with_their_names_are_one_target(source):
    rows = make_kaggle_rows("a", label_key="target")
    repeated_path = write_tfrecord(source / "repeated.tfrec", [row | {"label": row["target"]} for row in rows])
    assert convert_quietly(repeated_path)["classes"] == ["0", "1"]
    named_path = write_tfrecord(
        source / "named.tfrec", [row | {"label": ["rose", "iris"][row["target"]]} for row in rows]
    )
    assert convert_quietly(named_path)["classes"] == ["rose", "iris"]


def test_keys_with_different_labels_are_ambiguous(source):
    rows = make_kaggle_rows("a", label_key="target")
    path = write_tfrecord(source / "a.tfrec", [row | {"label": 1 - row["target"]} for row in rows])
    error = get_convert_error(path)
    assert [read_targets(convert_with_interpretation(path, error, index))["a0"][1] for index in (0, 1)] == [1, 0]


@pytest.mark.parametrize(
    "keys",
    [
        pytest.param("image=img,label=y", id="roles"),
        pytest.param("img,y", id="positions"),
        pytest.param("train=img,y", id="split_and_positions"),
        pytest.param(["image=img", "label=y"], id="repeated_option"),
    ],
)
def test_the_keys_option_names_unusual_keys(source, keys):
    path = write_tfrecord(source / "a.tfrec", [{"img": make_image(label), "y": label} for label in range(2)])
    assert read_targets(convert_quietly(path, keys=keys)) == {"a.tfrec#0": ("train", 0), "a.tfrec#1": ("train", 1)}


def test_unusual_keys_are_listed_and_suggested(source):
    path = write_tfrecord(source / "a.tfrec", [{"img": make_image(label), "y": label} for label in range(2)])
    error = get_convert_error(path)
    assert "img (JPEG image), y (int64)" in str(error)
    assert get_suggested_arguments(error) == [["--keys", "image=img"]]
    label_error = get_convert_error(path, keys="image=img")
    assert get_suggested_arguments(label_error) == [["--keys", "label=y"], ["--keys", "label=none"]]
    assert "no key imgs" in str(get_convert_error(path, keys="imgs,y"))


def test_only_test_records_may_lack_labels(source):
    single_class = convert_quietly(write_tfrecord(source / "a.tfrec", make_kaggle_rows("a", label_key=None)))
    assert "ONE CLASS" in str(single_class["notes"])
    test_path = write_tfrecord(source / "test.tfrec", make_kaggle_rows("t", 1, label_key=None, age=3))
    assert read_targets(convert_quietly(test_path)) == {"t0": ("test", -1)}
    write_tfrecord(source / "both/train.tfrec", make_kaggle_rows("a"))
    write_tfrecord(source / "both/val.tfrec", make_kaggle_rows("v", label_key=None))
    error = get_convert_error(source / "both")
    assert error.code == "unlabelled_split"
    assert "validation images, such as v0" in str(error)


def test_a_test_split_of_minus_one_is_unlabelled_even_if_that_is_a_class(source):
    write_tfrecord(source / "train.tfrec", [make_slim_row("a", -1), make_slim_row("b", 1)])
    write_tfrecord(source / "test.tfrec", [make_slim_row("t", -1)])
    assert read_labels(convert_quietly(source)) == {"a": ("train", "-1"), "b": ("train", "1"), "t": ("test", None)}


@pytest.mark.parametrize(
    "values, options, expected_targets",
    [
        pytest.param([[0, 0, 1], [1, 0, 0]], {}, [2, 0], id="one_hot"),
        pytest.param([[0.0, 1.0, 1.0], [0.0, 0.0, 0.0]], {}, [[0, 1, 1], [0, 0, 0]], id="multi_hot"),
        pytest.param([[2, 0], []], {}, [[1, 0, 1], [0, 0, 0]], id="list_of_indices"),
        pytest.param([1, 0], {"multi_label": True}, [[0, 1], [1, 0]], id="multi_label_option"),
        pytest.param(["dog", "cat"], {}, [1, 0], id="names"),
        pytest.param([1, -1], {}, [1, 0], id="signs"),
        pytest.param([1.0, 0.0], {}, [1, 0], id="binary_floats"),
        pytest.param([0.5, 7.0], {}, [[0.5], [7]], id="fractions"),
        pytest.param([31, 47], {"target": "target"}, [[31], [47]], id="target_option"),
    ],
)
def test_each_form_of_target_is_parsed(source, values, options, expected_targets):
    rows = [{"image": make_image(index), "id": index, "target": value} for index, value in enumerate(values)]
    targets = read_targets(convert_quietly(write_tfrecord(source / "a.tfrec", rows), **options))
    assert [targets[id][1] for id in ("0", "1")] == expected_targets


def test_integer_valued_floats_are_ambiguous(source):
    path = write_tfrecord(
        source / "a.tfrec", [{"image": make_image(index), "target": 20.0 + index} for index in range(2)]
    )
    assert get_suggested_arguments(get_convert_error(path)) == [["--target", "target"], ["--keys", "label=target"]]


def test_keys_become_columns_and_groups(source):
    rows = [
        row | {"patient_id": index // 2, "meta/sex": "fm"[index % 2], "height": 9}
        for index, row in enumerate(make_kaggle_rows("a", 12))
    ]
    path = write_tfrecord(source / "a.tfrec", [rows[0] | {"age": 0.5}, *rows[1:]])
    leakage_error = get_convert_error(path, validation=0.5)
    assert get_suggested_arguments(leakage_error) == [["--group", "patient_id"], ["--group", "none"]]
    assert "the key weight" in str(get_convert_error(path, columns="weight"))

    report = convert_quietly(path, validation=0.5, group="patient_id", columns="patient_id,meta/sex,age,height")
    assert [read_column(report, key)["a3"] for key in ("patient_id", "meta_sex", "source_height")] == [1, b"m", 9]
    ages = read_column(report, "age")
    assert ages["a0"] == 0.5
    assert np.isnan(ages["a1"])
    splits = {id: split for id, (split, _) in read_labels(report).items()}
    assert all(splits[f"a{index}"] == splits[f"a{index + 1}"] for index in range(0, 12, 2))


# Raw pixels


@pytest.mark.parametrize(
    "row, keys, expected_image",
    [
        pytest.param({"image_raw": PIXELS.tobytes(), "height": 4, "width": 6, "depth": 3}, None, PIXELS, id="stated"),
        pytest.param({"image": PIXELS.tobytes()}, "shape=4x6x3", PIXELS, id="bytes"),
        pytest.param({"image": PIXELS.ravel().tolist()}, "shape=4x6x3", PIXELS, id="int64_list"),
        pytest.param({"image": (PIXELS / 256).ravel().tolist()}, "shape=4x6", (PIXELS / 256).astype("f4"), id="floats"),
        pytest.param(
            {"image": PIXELS.astype("<u2").tobytes()}, "shape=4x6x3,dtype=uint16", PIXELS.astype("u2"), id="uint16"
        ),
        pytest.param(
            {"image": tf.io.serialize_tensor(PIXELS.astype("f2")).numpy()}, None, PIXELS.astype("f2"), id="tensor"
        ),
    ],
)
def test_raw_pixels_are_read_exactly(source, row, keys, expected_image):
    path = write_tfrecord(source / "a.tfrec", [row | {"label": 0}])
    if keys:
        assert get_convert_error(path).code == "unknown_pixel_shape"
    ((_, record),) = read_records(convert_quietly(path, keys=keys))
    np.testing.assert_array_equal(record.image, expected_image, strict=True)


def test_four_bytes_for_each_pixel_need_a_dtype(source):
    error = get_convert_error(
        write_tfrecord(source / "a.tfrec", [{"image": bytes(96), "height": 4, "width": 6, "label": 0}])
    )
    assert error.code == "unknown_pixel_shape"
    assert "dtype=" in str(error)


# Boxes and masks

LABEL_MAP = """# pets
item { id: 3 name: 'dog' keypoints { id: 0 label: 'nose' } }
item {
 name: '/m/1'
 id: 1
 display_name: "cat"
}
item: { id: 4, name: "\\303\\251mu" }"""


def test_boxes_follow_the_label_map_and_the_letterbox(source, tmp_path):
    rows = [make_detection_row("a", CAT, DOG) | {"image/object/is_crowd": [0, 1]}, make_detection_row("b")]
    write_tfrecord(source / "train.record", rows)
    report = convert_quietly(write_tree(source, {"label_map.pbtxt": LABEL_MAP}), size=20, fit="pad")
    assert report["classes"] == ["cat", "2", "dog", "ému"]
    assert "one less" in str(report["notes"])
    assert read_targets(report) == {
        "a": ("train", {"boxes": [[0, 5, 10, 10], [5, 10, 20, 15]], "labels": [0, 2]}),
        "b": ("train", {"boxes": [], "labels": []}),
    }

    write_tree(tmp_path, {"swapped.pbtxt": "item { id: 1 name: 'dog' } item { id: 3 name: 'cat' }"})
    options = {"classes": tmp_path / "swapped.pbtxt", "overwrite": True}
    error = get_convert_error(source, **options)
    assert error.code == "conflicting_class_names"
    assert "--keys label=image/object/class/text" in str(error)
    by_name = convert_quietly(source, keys="label=image/object/class/text", **options)
    assert read_targets(by_name)["a"][1]["labels"] == [1, 0]


def test_boxes_refer_to_the_pixels_that_tensorflow_decodes(source):
    exif = Image.Exif()
    exif[0x0112] = 3  # rotated by 180 degrees
    rows = [
        make_detection_row("rotated", CAT) | {"image/encoded": make_image(0, (20, 40), exif=exif)},
        make_detection_row("stale_width", CAT) | {"image/width": 400},
        make_detection_row("no_xmin", CAT) | {"image/object/bbox/xmin": []},
    ]
    report = convert_quietly(write_tfrecord(source / "a.record", rows), max_rejected=0.5)
    targets = read_targets(report)
    assert targets["rotated"][1]["boxes"] == [[20, 10, 40, 20]]
    assert targets["stale_width"][1]["boxes"] == [[0, 0, 20, 10]]
    assert read_rejection_codes(report) == {"no_xmin": "invalid_annotation"}


def test_real_detection_records_keep_their_boxes():
    path = get_real_data_path("annotated/raccoons.record")
    report = convert_quietly(path)
    assert report["classes"] == ["raccoon"]
    assert report["splits"] == {"train": 40}
    example = read_examples(str(path))[0]
    width = Image.open(io.BytesIO(example["image/encoded"].bytes_list.value[0])).width
    records = {record.id: record for _, record in read_records(report)}
    boxes = records[example["image/filename"].bytes_list.value[0].decode()].label["boxes"]
    np.testing.assert_allclose(boxes[:, 0] / width, example["image/object/bbox/xmin"].float_list.value, atol=1e-6)


def make_segmentation_row():
    mask = np.repeat([[0] * 10 + [2] * 20 + [255] * 10], 20, axis=0)
    row = {"image/encoded": make_image(0, (20, 40)), "image/filename": "a"}
    return row | {"image/segmentation/class/encoded": encode_png(mask)}


def test_a_label_map_names_the_classes_of_masks(source):
    write_tfrecord(source / "train.tfrecord", [make_segmentation_row()])
    write_tfrecord(source / "test.tfrecord", [{"image/encoded": make_image(), "image/filename": "t"}])
    write_tree(source, {"map.pbtxt": "item { id: 1 name: 'car' } item { id: 2 name: 'road' }"})
    report = convert_quietly(source, size=(1, 4))
    assert report["classes"] == ["background", "car", "road"]
    assert read_targets(report) == {"a": ("train", [[[0], [2], [2], [255]]]), "t": ("test", [[[255]] * 4])}


def test_a_class_list_names_the_classes_of_masks(source):
    write_tfrecord(source / "a.tfrec", [{"image": make_image(0, (2, 2)), "mask": encode_png([[0, 1], [2, 2]])}])
    report = convert_quietly(write_tree(source, {"labels.txt": "sky\nroad\ncar\n"}))
    assert report["classes"] == ["sky", "road", "car"]
    assert report["class_counts"] == {"train": [1, 1, 2]}


def test_records_with_boxes_and_a_mask_are_ambiguous(source):
    path = write_tfrecord(source / "a.tfrecord", [make_segmentation_row() | make_detection_row("a", CAT)])
    error = get_convert_error(path)
    assert read_targets(convert_with_interpretation(path, error, 0))["a"][1]["labels"] == [0]
    assert np.shape(read_targets(convert_with_interpretation(path, error, 1))["a"][1]) == (20, 40, 1)


def test_instance_masks_are_painted_into_a_class_mask(source):
    left_quarter = np.repeat([[1] * 10 + [0] * 30], 20, axis=0)
    instance_masks = {"image/object/mask": [encode_png(left_quarter), encode_png(np.ones((20, 40)))]}
    path = write_tfrecord(
        source / "a.record", [make_detection_row("a", CAT, DOG) | instance_masks, make_detection_row("b")]
    )
    assert "--keys mask=image/object/mask" in str(convert_quietly(path)["notes"])
    report = convert_quietly(path, keys="mask=image/object/mask", size=(1, 4), overwrite=True)
    assert report["classes"] == ["background", "cat", "2", "dog"]
    assert read_targets(report) == {"a": ("train", [[[1], [3], [3], [3]]]), "b": ("train", [[[0]] * 4])}


def write_tfds_dataset(directory, rows_by_split):
    """Lets TensorFlow Datasets encode the records and write their metadata."""
    object_features = {"bbox": tfds.features.BBoxFeature(), "label": tfds.features.ClassLabel(names=["a", "b"])}
    features = tfds.features.FeaturesDict(
        {
            "image": tfds.features.Image(shape=(4, 6, 1)),
            "label": tfds.features.ClassLabel(names=["tulip", "daisy", "rose"]),
            "segmentation_mask": tfds.features.Image(shape=(None, None, 1)),
            "objects": tfds.features.Sequence(object_features),
            "file_name": tfds.features.Text(),
        }
    )
    directory.mkdir(parents=True)
    split_infos = []
    for split, rows in rows_by_split.items():
        with tf.io.TFRecordWriter(str(directory / f"pets-{split}.tfrecord-00000-of-00001")) as writer:
            for row in rows:
                writer.write(features.serialize_example(row))
        split_infos.append(tfds.core.SplitInfo(name=split, shard_lengths=[len(rows)], num_bytes=0))
    tfds.folder_dataset.write_metadata(
        data_dir=directory,
        features=features,
        split_infos=split_infos,
        supervised_keys=("image", "label"),
        check_data=False,
    )


def make_tfds_row(name, label):
    return {
        "image": PIXELS[..., :1],
        "label": label,
        "segmentation_mask": np.full((4, 6, 1), 2, np.uint8),
        "objects": [{"bbox": tfds.features.BBox(0.0, 0.5, 0.5, 1.0), "label": 1}],
        "file_name": name,
    }


def test_a_tfds_directory_gives_each_of_its_targets(source):
    directory = source / "pets"
    rows_by_split = {
        "train": [make_tfds_row("a", 1), make_tfds_row("b", 0)],
        "test": [make_tfds_row("t", -1)],
        "extra": [make_tfds_row("e", 1)],
    }
    write_tfds_dataset(directory / "2.1.0", rows_by_split)
    report = convert_with_interpretation(directory, get_convert_error(directory), 1)
    assert report["classes"] == ["tulip", "daisy", "rose"]
    assert report["shape"] == [4, 6, 1]
    assert read_targets(report) == {"a": ("train", 1), "b": ("train", 0), "t": ("test", -1), "e": ("validation", 1)}

    options = {"exclude": "*-extra.*", "overwrite": True}
    report = convert_quietly(directory / "2.1.0", keys="boxes=objects/bbox", **options)
    assert report["name"] == "pets"
    assert report["classes"] == ["a", "b"]
    assert read_targets(report)["a"][1] == {"boxes": [[3, 0, 6, 2]], "labels": [1]}

    report = convert_quietly(directory, keys="mask=segmentation_mask", **options)
    assert (readers.records(report["output"])[0].label == 2).all()

    next(directory.glob("*/*-train.*")).write_bytes(b"")
    error = get_convert_error(directory, **options)
    assert error.code == "unexpected_shard"
    assert "0 records, not 2" in str(error)
