"""Draws rectangles, and checks that the stored boxes and masks lie on them after any EXIF orientation and resizing."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from schemas.features.boxes import Box, BoxesFeature, PackedBoxes
from schemas.features.mask import MaskFeature, MaskFile, MaskReference
from schemas.images.masks import MaskEncoding
from schemas.images.options import FITS, ImageOptions
from schemas.images.preprocess import decode_stored_image, preprocess_image
from tests.beam_jobs.annotation_helpers import encode_and_decode, encode_image

BACKGROUND_LEVEL = 60  # brighter than the padding, so that the two can be told apart
SHAPE_COUNT = 3  # each shape fills one color channel, so shapes may overlap


@pytest.fixture(scope="module")
def mask_path(tmp_path_factory):
    return tmp_path_factory.mktemp("shapes") / "mask.png"


def make_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def orient_with_pillow(pixels, orientation):
    """Applies an EXIF orientation independently of the code under test, which does not use Pillow for that."""
    image = Image.fromarray(pixels)
    image.info["exif"] = make_exif(orientation).tobytes()
    return np.asarray(ImageOps.exif_transpose(image))


def find_bounding_box(is_inside):
    """Returns (xmin, ymin, xmax, ymax) around the true pixels, or None if there are none."""
    rows = np.flatnonzero(is_inside.any(axis=1))
    columns = np.flatnonzero(is_inside.any(axis=0))
    return (columns[0], rows[0], columns[-1] + 1, rows[-1] + 1) if len(rows) else None


def decode_pixels(image):
    return decode_stored_image(image.data, image.shape, None)


def store_mask(mask_path, mask_content, image):
    """Returns the 2-D mask that is stored for a mask file and a preprocessed image."""
    file_size = mask_path.write_bytes(mask_content)
    reference = MaskReference((MaskFile("mask", str(mask_path), file_size, ""),), MaskEncoding())
    record, _ = encode_and_decode(MaskFeature(), reference, image)
    return MaskFeature().decode_value(record)[..., 0]


@st.composite
def generate_scenes(draw):
    """Returns a preprocessed image, and a boolean channel for each shape as the annotation tool displayed it."""
    height = draw(st.integers(40, 90))
    width = draw(st.integers(40, 90))
    shapes = np.zeros((height, width, SHAPE_COUNT), bool)
    for channel in range(SHAPE_COUNT):
        top = draw(st.integers(0, height - 12))
        left = draw(st.integers(0, width - 12))
        bottom = top + draw(st.integers(12, 30))
        right = left + draw(st.integers(12, 30))
        shapes[top:bottom, left:right, channel] = True
    orientation = draw(st.integers(1, 8))
    fit = draw(st.sampled_from([None, *FITS]))
    size = (draw(st.integers(30, 120)), draw(st.integers(30, 120))) if fit else None
    if fit == "shorter":
        size = (size[0], size[0])
    pixels = np.where(shapes, 255, BACKGROUND_LEVEL).astype(np.uint8)
    image = preprocess_image(encode_image(pixels, exif=make_exif(orientation)), ImageOptions(size, fit or "stretch"))
    # Only swapped sides can show that a tool ignored the orientation.
    tool_ignored_exif = orientation > 4 and height != width and draw(st.booleans())
    if not tool_ignored_exif:
        shapes = orient_with_pillow(pixels, orientation) == 255
    return image, shapes


@settings(max_examples=300)
@given(generate_scenes(), st.booleans())
def test_stored_boxes_enclose_their_shapes(scene, is_relative):
    image, shapes = scene
    feature = BoxesFeature(classes=tuple("rgb"))
    height, width = shapes.shape[:2]
    corners = np.array([find_bounding_box(shapes[..., channel]) for channel in range(SHAPE_COUNT)], float)
    if is_relative:
        corners /= (width, height, width, height)
    boxes = map(Box, corners, range(SHAPE_COUNT), strict=True)
    record, changes = encode_and_decode(feature, PackedBoxes.from_boxes(boxes, (height, width), is_relative), image)

    target = feature.decode_value(record)
    stored_boxes = dict(zip(target["labels"].tolist(), target["boxes"], strict=True))
    assert changes.count("boxes outside the crop dropped") == SHAPE_COUNT - len(stored_boxes)
    is_shape = decode_pixels(image) > (255 + BACKGROUND_LEVEL) / 2
    for channel in range(SHAPE_COUNT):
        if visible_box := find_bounding_box(is_shape[..., channel]):
            assert np.abs(stored_boxes[channel] - visible_box).max() <= 1
        elif channel in stored_boxes:  # the crop left too little of the shape to be visible
            assert min(stored_boxes[channel][2:] - stored_boxes[channel][:2]) < 1.5


@settings(max_examples=300)
@given(scene=generate_scenes())
def test_stored_masks_cover_their_shapes(mask_path, scene):
    image, shapes = scene
    channel_weights = 10 << np.arange(SHAPE_COUNT)  # so each combination of shapes has a class of its own
    source_mask = (shapes @ channel_weights).astype(np.uint8)
    mask = store_mask(mask_path, encode_image(source_mask), image)
    pixels = decode_pixels(image)
    assert np.array_equal(mask == 255, pixels[..., 0] == 0)
    assert set(mask.ravel()) <= {*source_mask.ravel(), 255}

    # Resizing blends the pixels along an edge, so only those that are mostly inside or outside each shape count.
    coverage = (pixels - float(BACKGROUND_LEVEL)) / (255 - BACKGROUND_LEVEL)
    is_unambiguous = (np.abs(coverage - 0.5) > 0.3).all(axis=2) & (mask != 255)
    expected_mask = (coverage > 0.5) @ channel_weights
    assert is_unambiguous.any()
    assert np.array_equal(mask[is_unambiguous], expected_mask[is_unambiguous])


@pytest.mark.parametrize("orientation", range(2, 9))
def test_mask_follows_its_own_exif_orientation(mask_path, orientation):
    source_mask = np.arange(24, dtype=np.uint8).reshape(4, 6)
    content = encode_image(source_mask, exif=make_exif(orientation))
    mask = store_mask(mask_path, content, preprocess_image(content, ImageOptions()))
    assert np.array_equal(mask, orient_with_pillow(source_mask, orientation))
