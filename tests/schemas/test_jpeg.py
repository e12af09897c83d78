"""Every JPEG coding process and chroma subsampling, compared with libjpeg's own programs."""

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from schemas.errors import RejectionCode
from schemas.images.changes import JPEG_REPAIRED
from schemas.images.options import ImageOptions
from schemas.images.preprocess import preprocess_file
from tests.helpers import compute_psnr
from tests.schemas.image_helpers import (
    decode_with_pillow,
    encode_image,
    get_rejection,
    get_stored_pixels,
    make_photo_pixels,
    pipe_through,
)

PIXELS = make_photo_pixels(size=(523, 530))  # large enough to be decoded at a quarter of its size
CODING_ARGUMENTS = ["-baseline", "-progressive", "-arithmetic", "-arithmetic -progressive", "-optimize -restart 1"]
SAMPLING_FACTORS = ["1x1", "2x1", "1x2", "2x2", "4x1", "1x4", "4x2", "3x1", "2x2,2x1,1x1", "1x1,2x2,2x2"]
COMPONENT_ARGUMENTS = [
    *(f"-sample {factors}" for factors in SAMPLING_FACTORS),
    "-grayscale",
    "-grayscale -sample 2x2",
    "-rgb",
]


def decode_with_djpeg(data):
    return decode_with_pillow(pipe_through(data, "djpeg"))


def check_sizes_and_colors(data, expected_image, min_full_size_psnr):
    for color, mode in (("rgb", "RGB"), ("gray", "L")):
        image = expected_image.convert(mode)
        pixels = get_stored_pixels(data, color=color, encoding="raw")
        assert compute_psnr(pixels, np.atleast_3d(image)) > min_full_size_psnr
        for size in (16, 60):
            expected = np.atleast_3d(image.resize((size, size), Image.Resampling.BILINEAR))
            assert compute_psnr(get_stored_pixels(data, size=size, color=color, encoding="raw"), expected) > 42


@pytest.mark.parametrize("coding", CODING_ARGUMENTS)
def test_each_coding_process_with_each_subsampling(coding):
    ppm_file = encode_image(PIXELS, "PPM")
    for components in COMPONENT_ARGUMENTS:
        data = pipe_through(ppm_file, "cjpeg", "-quality", 40, *coding.split(), *components.split())
        expected_image = decode_with_djpeg(data)
        check_sizes_and_colors(data, expected_image, 50)
        assert compute_psnr(get_stored_pixels(data), expected_image.convert("RGB")) > 40, components
        assert JPEG_REPAIRED not in preprocess_file(data, ImageOptions(8)).changes


@pytest.mark.parametrize("sampling", ["1x1", "2x2", "2x2,1x1,1x1,1x1", "2x1,1x1,1x1,2x1"])
def test_cmyk_matches_djpeg(sampling):
    ppm_file = encode_image(PIXELS, "PPM")
    data = pipe_through(ppm_file, "convert", "-", "-colorspace", "CMYK", "-sampling-factor", sampling, "jpg:-")
    check_sizes_and_colors(data, decode_with_djpeg(data), 48)


@pytest.mark.parametrize("predictor", [1, 4, 7], ids="predictor_{}".format)
@pytest.mark.parametrize("pixels", [PIXELS, PIXELS[..., 0].copy()], ids=["rgb", "gray"])
def test_lossless_jpeg_is_exact_and_is_not_shrunk_while_decoding(pixels, predictor):
    data = bytes(imagecodecs.jpeg8_encode(pixels, lossless=True, predictor=predictor))
    check_sizes_and_colors(data, Image.fromarray(pixels), 99)
    assert np.array_equal(get_stored_pixels(data), Image.fromarray(pixels).convert("RGB"))
    assert get_rejection(data[: len(data) // 2] + data[-2:]).code == RejectionCode.MISSING_PIXELS


@pytest.mark.parametrize("sampling", ["3x1", "4x2"])
def test_uncommon_subsampling_hides_no_damage(sampling):
    data = pipe_through(encode_image(make_photo_pixels(), "PPM"), "cjpeg", "-sample", sampling)
    end_marker = data[-2:]
    assert get_rejection(data[:-200] + end_marker).code == RejectionCode.MISSING_PIXELS
    assert get_rejection(data[:-202] + bytes(200) + end_marker).code == RejectionCode.MISSING_PIXELS
    assert get_rejection(data[:-200]).code == RejectionCode.TRUNCATED_FILE
