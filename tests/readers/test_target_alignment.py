"""After every resize, crop and flip, the masks and boxes match the rectangles in the image."""

from pathlib import Path

import numpy as np
import pytest

import readers
from tests.readers.shapes import BACKGROUND_LEVEL, convert_shapes_dataset

# Each fit without and with a flip, and then random crops.
CASES = [
    *((fit, augment) for augment in ([], ["flip"]) for fit in ("stretch", "crop", "pad", "shorter")),
    ("stretch", ["crop", "flip"]),
    ("crop", ["crop", "flip"]),
]


def make_load_options(seed, fit, augment):
    """Samples a size, and alternates `cache` so that each fit is tested with both values."""
    rng = np.random.default_rng(seed)
    size = int(rng.integers(40, 60)) if fit == "shorter" else tuple(rng.integers(30, 120, 2).tolist())
    options = {"size": size, "fit": fit, "augment": augment, "seed": seed, "cache": (seed + seed // 4) % 2 == 0}
    return pytest.param(options, id="-".join([f"fit_{fit}", *augment]))


LOAD_OPTIONS = [make_load_options(seed, fit, augment) for seed, (fit, augment) in enumerate(CASES)]


def assert_mask_matches_image(image, mask):
    """Pixels that resizing blended have no definite class. They are skipped, and must be a minority."""
    image = image.astype(int)
    mask = mask[..., 0]
    assert np.array_equal(mask == 255, image.max(axis=2) == 0)
    assert set(np.unique(mask)) <= {0, 1, 2, 3, 255}

    is_saturated = image > 250
    is_background = np.abs(image - BACKGROUND_LEVEL) < 5
    is_unblended = (is_saturated | is_background).all(axis=2)
    expected_mask = is_saturated @ [1, 2, 3]
    assert np.array_equal(mask[is_unblended], expected_mask[is_unblended])
    assert is_unblended[mask != 255].mean() > 0.5


def assert_boxes_match_image(image, target):
    """Each edge must be within a pixel. A rectangle that a crop left about that thin may be too faint to detect."""
    boxes_by_label = dict(zip(target["labels"].tolist(), target["boxes"], strict=True))
    for label in range(3):
        y, x = np.nonzero(image[..., label] > (255 + BACKGROUND_LEVEL) / 2)
        if len(x):
            assert np.abs(boxes_by_label[label] - [x.min(), y.min(), x.max() + 1, y.max() + 1]).max() <= 1.01
        elif label in boxes_by_label:
            box = boxes_by_label[label]
            assert 0 < (box[2:] - box[:2]).min() < 2


@pytest.mark.parametrize("options", LOAD_OPTIONS)
def test_loaded_masks_match_images(masks, options):
    for images, mask_batch in readers.load(masks, batch_size=7, scale=None, **options).as_numpy_iterator():
        for image, mask in zip(images, mask_batch, strict=True):
            assert_mask_matches_image(image, mask)


@pytest.mark.parametrize("options", LOAD_OPTIONS)
def test_loaded_boxes_match_images(boxes, options):
    loaded_box_count = 0
    for images, targets in readers.load(boxes, batch_size=7, scale=None, **options).as_numpy_iterator():
        for image, corners, labels in zip(images, targets["boxes"], targets["labels"], strict=True):
            is_object = labels >= 0
            assert_boxes_match_image(image, {"boxes": corners[is_object], "labels": labels[is_object]})
            loaded_box_count += is_object.sum()

    stored_box_count = sum(readers.info(boxes).class_counts["train"])
    if options["fit"] == "crop" or "crop" in options["augment"]:
        assert 0 < loaded_box_count < stored_box_count
    else:
        assert loaded_box_count == stored_box_count


@pytest.mark.parametrize(
    "kind, assert_target_matches",
    [
        pytest.param("masks", assert_mask_matches_image, id="masks"),
        pytest.param("boxes", assert_boxes_match_image, id="boxes"),
    ],
)
def test_targets_match_random_crops_of_cached_images(tmp_path, kind, assert_target_matches):
    directory = convert_shapes_dataset(tmp_path, kind, size=(60, 80))
    dataset = readers.load(directory, augment=["crop", "flip"], scale=None, batch_size=None)
    for image, target in dataset.as_numpy_iterator():
        assert_target_matches(image, target)


@pytest.mark.parametrize("options", LOAD_OPTIONS[:4])
def test_numpy_reader_transforms_targets_like_load(masks, boxes, options):
    resize_options = {"size": options["size"], "fit": options["fit"]}
    dataset = readers.load(masks, shuffle=False, batch_size=None, **resize_options)
    for record, (_, loaded_mask) in zip(readers.records(masks, **resize_options), dataset, strict=True):
        assert_mask_matches_image(record.image, record.label)
        assert record.label.dtype == "int32"
        assert np.array_equal(record.label, loaded_mask)

    box_records = readers.records(boxes, **resize_options)
    for record in box_records:
        assert_boxes_match_image(record.image, record.label)
    source_path = Path(boxes).with_name("src") / box_records[-1].id
    assert np.array_equal(readers.preprocess(boxes, source_path, scale=None, **resize_options), box_records[-1].image)
