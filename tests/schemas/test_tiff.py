"""TIFF files that hold neither gray nor RGB pixels are rejected, with a reason that says what they hold."""

import numpy as np
import pytest

from schemas.errors import BadImage, RejectionCode
from schemas.images.masks import decode_mask
from schemas.images.options import ImageOptions
from schemas.images.preprocess import preprocess_file
from tests.schemas.image_helpers import build_tiff, get_rejection, get_stored_pixels, make_photo_pixels

PIXELS = make_photo_pixels(size=(12, 16))


@pytest.mark.parametrize("tags", [{50706: [1]}, {254: [1]}, {262: [32803]}], ids=["dng", "nef", "sensor_data"])
def test_camera_raw_is_not_stored_as_its_preview(tags):
    rejection = get_rejection(build_tiff(PIXELS, tags))
    assert rejection.code == RejectionCode.UNSUPPORTED_FORMAT
    assert "camera raw" in str(rejection)


def test_document_page_is_not_mistaken_for_a_preview():
    assert np.array_equal(get_stored_pixels(build_tiff(PIXELS, {254: [2]})), PIXELS)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
@pytest.mark.parametrize(
    "band_count, photometric", [(13, 1), (4, 1), (2, 1), (5, 2)], ids=["gray_13", "gray_4", "gray_2", "rgb_5"]
)
def test_multispectral_rejection_names_the_band_count(dtype, band_count, photometric):
    rejection = get_rejection(build_tiff(np.ones((4, 4, band_count), dtype), {262: [photometric]}))
    assert rejection.code == RejectionCode.UNSUPPORTED_FORMAT
    assert f"{band_count} bands" in str(rejection)


@pytest.mark.parametrize("depth", [8, 16], ids="{}_bit".format)
def test_one_extra_band_is_dropped_and_reported(depth):
    data = build_tiff(np.dstack([PIXELS, PIXELS[..., 0]]).astype(f"uint{depth}"), {338: [0]})
    assert np.array_equal(get_stored_pixels(data, depth=depth), PIXELS)
    assert preprocess_file(data, ImageOptions(depth=depth)).changes == ["extra band dropped"]


@pytest.mark.parametrize("dtype, sample_format", [("f4", 3), ("i2", 2), ("u4", 1)], ids=["float32", "int16", "uint32"])
def test_samples_without_a_fixed_range_are_rejected(dtype, sample_format):
    rejection = get_rejection(build_tiff(PIXELS.astype(dtype), {339: [sample_format] * 3}))
    assert rejection.code == RejectionCode.UNSUPPORTED_FORMAT
    assert ".npz" in str(rejection)


def test_remedy_for_a_mask_is_png_and_not_an_array():
    with pytest.raises(BadImage, match="PNG") as caught:
        decode_mask(build_tiff(PIXELS.astype("f4"), {339: [3] * 3}))
    assert caught.value.code == RejectionCode.UNSUPPORTED_FORMAT
    assert ".npz" not in str(caught.value)
