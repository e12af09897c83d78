"""`load` and `records` for multi-label, regression, segmentation and detection targets, and for table columns."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import readers
from tests.readers.helpers import collect_ids, get_load_error, parametrize_cache, read_records_by_id
from tests.readers.shapes import convert_shapes_dataset


def load_first_batch(directory, split="train", shuffle=False, **options):
    return next(readers.load(directory, split, shuffle=shuffle, **options).as_numpy_iterator())


def parse_image_numbers(record_ids):
    """Returns n for each id `train/n.jpg`."""
    return np.array([int(record_id.removeprefix(b"train/").removesuffix(b".jpg")) for record_id in record_ids])


@parametrize_cache
def test_multi_label_targets_are_multi_hot(tags, cache):
    dataset = readers.load(tags, extras="id", cache=cache)
    [(_, multi_hot, extras)] = dataset.as_numpy_iterator()
    assert dataset.element_spec[1] == tf.TensorSpec([None, 3], tf.float32)
    assert np.array_equal(multi_hot, parse_image_numbers(extras["id"])[:, None] % [2, 3, 5] == 0)


@parametrize_cache
def test_regression_targets_and_columns_stay_with_their_records(numbers, cache):
    inputs, targets, extras = load_first_batch(
        numbers, inputs=["age", "site"], extras=["id", "age"], shuffle=True, cache=cache
    )
    image_numbers = parse_image_numbers(extras["id"])
    assert targets.dtype == "float32"
    assert np.array_equal(targets, np.stack([image_numbers / 2, -image_numbers], axis=1))
    assert inputs.keys() == {"image", "age", "site"}
    assert inputs["image"].shape == (12, 24, 32, 3)
    assert inputs["age"].tolist() == extras["age"].tolist() == (20 + image_numbers).tolist()
    assert inputs["site"].tolist() == [b"s%d" % number for number in image_numbers]


def test_unlabelled_split_yields_only_inputs(tags):
    inputs = load_first_batch(tags, "test", inputs="age", label_mode=None)
    assert inputs.keys() == {"image", "age"}
    assert inputs["age"].tolist() == [99]


def test_masks_are_padded_with_the_ignore_index(masks):
    images, mask_batch = load_first_batch(masks)
    assert mask_batch.dtype == "int32"
    assert mask_batch.shape == (*images.shape[:3], 1)
    for mask, record in zip(mask_batch, readers.records(masks), strict=True):
        height, width, _ = record.image.shape
        expected_mask = np.full_like(mask, 255)
        expected_mask[:height, :width] = record.label
        assert np.array_equal(mask, expected_mask)


@parametrize_cache
def test_masks_of_raw_images_are_decoded(tmp_path, cache):
    directory = convert_shapes_dataset(tmp_path, "masks", count=4, size=(36, 40), encoding="raw")
    _, mask_batch = load_first_batch(directory, cache=cache)
    assert np.array_equal(mask_batch, [record.label for record in readers.records(directory)])


@pytest.mark.parametrize(
    "box_format",
    [None, "yxyx", "xywh", "center_xywh", "center_yxhw", "rel_xyxy", "rel_yxyx", "rel_xywh", "rel_center_xywh"],
)
def test_boxes_are_padded_and_match_keras_formats(boxes, box_format):
    images, targets = load_first_batch(boxes, box_format=box_format)
    assert {key: (array.shape, array.dtype) for key, array in targets.items()} == {
        "boxes": ((24, 3, 4), "float32"),
        "labels": ((24, 3), "int32"),
    }
    is_padding = targets["labels"] < 0
    assert is_padding.any()
    assert (targets["boxes"][is_padding] == -1).all()
    assert (targets["labels"][is_padding] == -1).all()

    stored_targets = [record.label for record in readers.records(boxes)]
    loaded_labels = [labels[labels >= 0].tolist() for labels in targets["labels"]]
    assert loaded_labels == [target["labels"].tolist() for target in stored_targets]
    stored_boxes = np.concatenate([target["boxes"] for target in stored_targets])
    _, height, width, _ = images.shape
    expected_boxes = keras.utils.bounding_boxes.convert_format(
        stored_boxes, "xyxy", box_format or "xyxy", height, width
    )
    assert np.allclose(targets["boxes"][~is_padding], expected_boxes, atol=1e-4)


@pytest.mark.parametrize("fixture_name", ["masks", "boxes", "tags"])
def test_ragged_batches_and_single_records_have_no_padding(request, fixture_name):
    directory = request.getfixturevalue(fixture_name)
    [(_, ragged_targets)] = readers.load(directory, shuffle=False, ragged=True)
    single_targets = [target for _, target in readers.load(directory, shuffle=False, batch_size=None)]
    for index, (record, single_target) in enumerate(zip(readers.records(directory), single_targets, strict=True)):
        flat_targets = map(tf.nest.flatten, (record.label, single_target, ragged_targets))
        for expected, single, ragged in zip(*flat_targets, strict=True):
            assert single.dtype == expected.dtype
            assert single.shape == expected.shape
            assert np.allclose(single, expected)
            assert np.array_equal(ragged[index].numpy(), single)


@pytest.mark.parametrize(
    "fixture_name, cache",
    [
        pytest.param("masks", True, id="cached_masks"),
        pytest.param("boxes", True, id="cached_boxes"),
        pytest.param("boxes", False, id="streamed_boxes"),
    ],
)
def test_start_epoch_and_checkpoint_reproduce_spatial_targets(request, tmp_path, fixture_name, cache):
    def create_iterator(start_epoch=0):
        options = {"batch_size": 8, "size": 16, "augment": "flip", "repeat": True, "cache": cache}
        return iter(readers.load(request.getfixturevalue(fixture_name), start_epoch=start_epoch, **options))

    def read_three_batches(iterator):
        """Three batches are as long as one epoch."""
        return [tensor.numpy() for _ in range(3) for tensor in tf.nest.flatten(next(iterator))]

    iterator = create_iterator()
    read_three_batches(iterator)
    np.testing.assert_equal(read_three_batches(iterator), read_three_batches(create_iterator(start_epoch=1)))

    next(iterator)
    restored_iterator = create_iterator()
    checkpoint_path = tf.train.Checkpoint(iterator=iterator).save(tmp_path / "input")
    tf.train.Checkpoint(iterator=restored_iterator).restore(checkpoint_path)
    np.testing.assert_equal(read_three_batches(restored_iterator), read_three_batches(iterator))


def test_seeded_transform_flips_image_and_mask_together(masks):
    def flip_both(image, mask, seed):
        return tuple(tf.image.stateless_random_flip_left_right(pixels, seed) for pixels in (image, mask))

    dataset = readers.load(masks, batch_size=None, scale=None, transform=flip_both, extras="id")
    untransformed_order = collect_ids(readers.load(masks, extras="id"))
    stored_records = read_records_by_id(masks)
    flip_outcomes = set()
    for record_id, (image, mask, _) in zip(untransformed_order, dataset, strict=True):
        record = stored_records[record_id]
        is_flipped = not np.array_equal(image, record.image)
        assert np.array_equal(mask, record.label[:, ::-1] if is_flipped else record.label)
        flip_outcomes.add(is_flipped)
    assert flip_outcomes == {False, True}


def test_transform_receives_the_box_format_and_may_drop_boxes(boxes):
    def keep_wide_boxes(image, target):
        return image, {key: rows[target["boxes"][:, 2] > 10.5] for key, rows in target.items()}

    _, all_targets = load_first_batch(boxes, box_format="xywh")
    widths = all_targets["boxes"][..., 2]
    expected_widths = widths[widths > 10.5].tolist()
    assert expected_widths

    _, targets = load_first_batch(boxes, box_format="xywh", transform=keep_wide_boxes)
    assert targets["boxes"][targets["labels"] >= 0][:, 2].tolist() == expected_widths


def test_transform_takes_only_the_image_without_labels(boxes):
    assert load_first_batch(boxes, label_mode=None, transform=lambda image: image[:5, :5]).shape == (24, 5, 5, 3)


def test_transform_may_use_numpy_function(masks):
    def flip_vertically(image, mask):
        return tf.numpy_function(
            lambda *arrays: [array[::-1] for array in arrays], [image, mask], [tf.float32, tf.int32]
        )

    expected_batches = [batch[:, ::-1] for batch in load_first_batch(masks, size=20)]
    np.testing.assert_equal(list(load_first_batch(masks, size=20, transform=flip_vertically)), expected_batches)


@pytest.mark.parametrize(
    "fixture_name, label_mode",
    [("tags", "one_hot"), ("numbers", "one_hot"), ("masks", "one_hot"), ("boxes", "one_hot"), ("masks", "binary")],
)
def test_label_mode_needs_a_single_label(request, fixture_name, label_mode):
    error = get_load_error(request.getfixturevalue(fixture_name), label_mode=label_mode)
    assert error.code == "label_mode_needs_single_label"


@pytest.mark.parametrize(
    "fixture_name, options, expected_code, expected_text",
    [
        pytest.param("masks", {"box_format": "xyxy"}, "box_format_needs_boxes", "box_format", id="no_boxes"),
        pytest.param("boxes", {"box_format": "coco"}, "invalid_choice", "center_xywh", id="unknown_box_format"),
        pytest.param("tags", {"inputs": ["weight"]}, "invalid_choice", "age", id="unknown_column"),
        pytest.param(
            "masks",
            {"transform": tf.image.random_flip_left_right},
            "transform_needs_target",
            "(image, target)",
            id="second_parameter_is_seed",
        ),
        pytest.param(
            "masks", {"transform": lambda image: image}, "transform_needs_target", "(image, target)", id="one_parameter"
        ),
        pytest.param(
            "boxes",
            {"transform": lambda image, target: image},
            "invalid_transform_result",
            "boxes and labels",
            id="target_not_returned",
        ),
    ],
)
def test_option_that_does_not_fit_the_target_is_rejected(request, fixture_name, options, expected_code, expected_text):
    error = get_load_error(request.getfixturevalue(fixture_name), **options)
    assert error.code == expected_code
    assert expected_text in str(error)


def test_keras_preprocessing_layers_accept_box_batches(boxes):
    loaded_images, loaded_targets = load_first_batch(boxes, size=(40, 60))
    batch = {"images": loaded_images, "bounding_boxes": loaded_targets}
    for layer in [
        keras.layers.MaxNumBoundingBoxes(5, bounding_box_format="xyxy"),
        keras.layers.Resizing(80, 180, bounding_box_format="xyxy"),
        keras.layers.RandomFlip("horizontal", bounding_box_format="xyxy", seed=0),
    ]:
        batch = layer(batch)

    images = np.asarray(batch["images"])
    corners = np.asarray(batch["bounding_boxes"]["boxes"])
    labels = np.asarray(batch["bounding_boxes"]["labels"])
    assert corners.shape == (24, 5, 4)
    assert (labels >= 0).sum() == (loaded_targets["labels"] >= 0).sum()
    for image_index, box_index in np.argwhere(labels >= 0):
        y, x = np.nonzero(images[image_index, ..., int(labels[image_index, box_index])] > 0.62)
        assert np.abs(corners[image_index, box_index] - [x.min(), y.min(), x.max() + 1, y.max() + 1]).max() < 2
