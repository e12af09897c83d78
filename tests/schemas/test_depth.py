"""16-bit files and intensity ranges. ImageMagick writes the files, and TensorFlow decodes what is stored."""

import json

import numpy as np
import pytest
import tensorflow as tf

from schemas.errors import RejectionCode, UsageError
from schemas.images import limits, resize
from schemas.images.intensity import get_scale_and_offset
from schemas.images.options import ImageOptions
from schemas.images.preprocess import get_bit_depth, preprocess_array, preprocess_file
from tests.helpers import get_real_data_path, make_image
from tests.schemas.image_helpers import (
    build_tiff,
    encode_image,
    get_rejection,
    get_stored_pixels,
    make_photo_pixels,
    pipe_through,
)

IMAGEMAGICK_OUTPUTS = [
    pytest.param("png:-", id="png"),
    pytest.param("-interlace PNG png:-", id="interlaced_png"),
    pytest.param("tiff:-", id="tiff"),
    pytest.param("-compress lzw -define tiff:endian=msb tiff:-", id="big_endian_lzw_tiff"),
    pytest.param("-compress zip -define tiff:tile-geometry=16x16 tiff:-", id="tiled_tiff"),
    pytest.param("-interlace plane tiff:-", id="planar_tiff"),
]


def make_samples(channels, max_value=65535, size=(20, 36)):
    return np.random.default_rng(channels).integers(3, max_value, (*size, channels), np.uint16)


def encode_with_imagemagick(pixels, arguments="png:-"):
    height, width, channels = pixels.shape
    tuple_type = ["GRAYSCALE", "GRAYSCALE_ALPHA", "RGB", "RGB_ALPHA"][channels - 1]
    header = f"P7\nWIDTH {width}\nHEIGHT {height}\nDEPTH {channels}\nMAXVAL 65535\nTUPLTYPE {tuple_type}\nENDHDR\n"
    return pipe_through(header.encode() + pixels.astype(">u2").tobytes(), "convert", "pam:-", *arguments.split())


def get_16_bit_pixels(data, **options):
    """Returns what TensorFlow decodes from the stored image, after checking that our decoder and metadata agree."""
    image = preprocess_file(data, ImageOptions(depth=16, **options))
    pixels = tf.io.decode_png(image.data, dtype=tf.uint16).numpy()
    assert image.shape == pixels.shape
    assert image.value_range == (pixels.min(), pixels.max())
    for encoding in ("png", "raw"):
        stored_pixels = get_stored_pixels(data, depth=16, encoding=encoding, **options)
        assert stored_pixels.dtype == np.uint16
        assert np.array_equal(stored_pixels, pixels)
    return pixels


@pytest.mark.parametrize("arguments", [*IMAGEMAGICK_OUTPUTS, pytest.param("pnm:-", id="pnm")])
def test_16_bit_values_are_preserved(arguments):
    gray = make_samples(1, 4096)
    rgb = make_samples(3)
    gray_file = encode_with_imagemagick(gray, arguments)
    rgb_file = encode_with_imagemagick(rgb, arguments)
    assert get_bit_depth(gray_file) == 16
    assert get_bit_depth(rgb_file) == 16
    assert np.array_equal(get_16_bit_pixels(gray_file, color="gray"), gray)
    assert np.array_equal(get_16_bit_pixels(gray_file), gray.repeat(3, 2))
    assert np.array_equal(get_16_bit_pixels(rgb_file), rgb)
    assert np.abs(get_16_bit_pixels(rgb_file, color="gray")[..., 0] - rgb @ [0.299, 0.587, 0.114]).max() < 0.501
    assert np.abs(get_stored_pixels(rgb_file) - rgb / 257).max() <= 1


@pytest.mark.parametrize("arguments", IMAGEMAGICK_OUTPUTS)
@pytest.mark.parametrize("channels", [2, 4], ids=["gray_alpha", "rgba"])
def test_alpha_is_composited_over_white(arguments, channels):
    pixels = make_samples(channels)
    data = encode_with_imagemagick(pixels, arguments)
    alpha = pixels[..., -1:] / 65535
    expected = pixels[..., :-1] * alpha + 65535 * (1 - alpha)
    assert np.abs(get_16_bit_pixels(data) - expected).max() < 0.501
    assert np.abs(get_stored_pixels(data) - expected / 257).max() < 2


@pytest.mark.parametrize("channels, color", [(1, "gray"), (3, "rgb")], ids=["gray", "rgb"])
@pytest.mark.parametrize(
    "max_unbanded_bytes, tolerance", [(resize._MAX_UNBANDED_BYTES, 0.51), (0, 1.01)], ids=["unbanded", "banded"]
)
def test_16_bit_image_is_oriented_resized_and_padded(channels, color, max_unbanded_bytes, tolerance, monkeypatch):
    monkeypatch.setattr(resize, "_MAX_UNBANDED_BYTES", max_unbanded_bytes)
    monkeypatch.setattr(limits, "_BAND_PIXELS", 100)
    pixels = make_samples(channels, 4096)
    upright = np.rot90(pixels, -1)
    expected = np.pad(tf.image.resize(upright, (18, 10), antialias=True).numpy(), [(0, 0), (4, 4), (0, 0)])
    for data in (build_tiff(pixels, {274: [6]}), encode_with_imagemagick(upright)):
        assert np.array_equal(get_16_bit_pixels(data, color=color), upright)
        assert np.abs(get_16_bit_pixels(data, color=color, size=18, fit="pad") - expected).max() < tolerance


def test_declared_black_and_white_levels_are_applied():
    pixels = make_samples(1, 4096)
    white_is_zero_tiff = build_tiff(pixels, {262: [0]})
    assert np.array_equal(get_16_bit_pixels(white_is_zero_tiff, color="gray"), 65535 - pixels)
    twelve_bit_ppm = b"P6 36 20 4095\n" + pixels.repeat(3, 2).astype(">u2").tobytes()
    assert np.abs(get_16_bit_pixels(twelve_bit_ppm) - pixels * (65535 / 4095)).max() <= 0.5


def test_real_files_match_imagemagick():
    directory = get_real_data_path("formats")
    paths = [*directory.glob("pngsuite/[bt]*16.png"), *directory.glob("pillow/tiff/*1[26]bit*.tif*")]
    paths = [path for path in paths if path.name != "16bit.s.tif"]
    assert len(paths) > 15
    arguments = "-set colorspace sRGB -background white -alpha remove -depth 16 -endian LSB rgb:-"
    for path in paths:
        data = path.read_bytes()
        expected = np.frombuffer(pipe_through(data, "convert", "-", *arguments.split()), "<u2").astype(int)
        assert np.abs(get_16_bit_pixels(data).ravel() - expected).max() <= 1, path


def test_8_bit_file_is_widened():
    data = make_image()
    assert np.array_equal(get_16_bit_pixels(data), get_stored_pixels(data).astype(int) * 257)
    assert preprocess_file(data, ImageOptions(depth=16)).changes == ["widened to 16 bits"]


@pytest.mark.parametrize("encode_pixels", [encode_with_imagemagick, build_tiff], ids=["png", "tiff"])
def test_dark_file_is_scaled_to_8_bits_only_on_request(encode_pixels):
    pixels = make_samples(1, 4096)
    data = encode_pixels(pixels)
    assert get_rejection(data).code == RejectionCode.TOO_DARK_FOR_8_BITS
    assert "--depth 16" in str(get_rejection(data))
    assert "--depth 8" in str(get_rejection(data, size=4))
    assert np.array_equal(get_stored_pixels(data, color="gray", is_depth_explicit=True), np.rint(pixels / 257))


def test_bit_depth_of_any_other_data_is_8():
    files = {
        "empty": b"",
        "text": b"text",
        "truncated 16-bit PNG": encode_with_imagemagick(make_samples(1))[:40],
        "damaged TIFF": b"II*\0\xff",
        "JPEG": make_image(),
        "8-bit PNG": encode_image(make_photo_pixels(), "PNG"),
        "13-band TIFF": build_tiff(make_samples(13)),
    }
    assert {name: get_bit_depth(data) for name, data in files.items()} == dict.fromkeys(files, 8)


@pytest.mark.parametrize(
    "options, code",
    [
        pytest.param({"depth": 16, "encoding": "jpeg"}, "conflicting_options", id="16_bit_jpeg"),
        pytest.param({"depth": 12}, "invalid_choice", id="12_bits"),
    ],
)
def test_invalid_depth_is_a_usage_error(options, code):
    with pytest.raises(UsageError, match="depth") as caught:
        ImageOptions(**options)
    assert caught.value.code == code


def test_numpy_integer_options_serialize_as_json():
    image_options = ImageOptions(np.int64(8), quality=np.uint8(90), depth=np.int32(16))
    assert json.dumps([image_options.size, image_options.quality, image_options.depth]) == "[[8, 8], 90, 16]"


def test_white_level_comes_from_the_depth_of_files_and_the_range_of_arrays():
    assert get_scale_and_offset("unit", "uint16", 0, 200, from_files=True) == (1 / 65535, 0)
    assert get_scale_and_offset("unit", "uint16", 0, 200) == (1 / 255, 0)


def test_window_maps_to_the_unit_range():
    factor, offset = get_scale_and_offset((np.int64(1000), 3000.0), "int16", -5000, 5000)
    assert [value * factor + offset for value in (1000, 3000)] == pytest.approx([0, 1])


@pytest.mark.parametrize(
    "scale", [(5, 5), (9, 1), (0, float("inf")), (0, float("nan")), (1, 2, 3), ("a", "b"), "ab", 255], ids=str
)
def test_invalid_scale_is_a_usage_error(scale):
    with pytest.raises(UsageError) as caught:
        get_scale_and_offset(scale, "uint16", 0, 200)
    assert caught.value.code == "invalid_scale"


@pytest.mark.parametrize("encoding, black_level", [("raw", -1), ("png", 0)], ids=["raw", "png"])
def test_signed_array_is_padded_with_its_black_level(encoding, black_level):
    image = preprocess_array(np.ones((4, 8, 3), np.float32), ImageOptions(8, "pad", encoding=encoding), (-1, 1))
    pixels = np.ndarray(image.shape, "f4", image.data) if encoding == "raw" else tf.io.decode_png(image.data).numpy()
    assert (pixels[:2] == black_level).all()
    assert (pixels[6:] == black_level).all()
    assert (pixels[2:6] > 0.99).all()
