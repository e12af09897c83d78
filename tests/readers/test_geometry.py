"""The effect of `size`, `fit` and `augment` on images."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import readers
from tests.helpers import convert_quietly, get_real_data_path, make_image, write_tree
from tests.readers.helpers import collect_images_by_id, get_load_error, parametrize_cache, read_records_by_id


def save_to_bytes(image, image_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def assert_load_resizes_like_convert(directory, source, **resize_options):
    """`directory` is a dataset of `source` at its original sizes."""
    expected_records = read_records_by_id(convert_quietly(source, encoding="raw", **resize_options)["output"])
    images = collect_images_by_id(readers.load(directory, scale=None, batch_size=1, extras="id", **resize_options))
    assert images.keys() == expected_records.keys()
    for record_id, image in images.items():
        expected_image = expected_records[record_id].image.astype(int)
        assert image.shape == expected_image.shape
        assert np.abs(image - expected_image).max() <= 2


@pytest.mark.parametrize(
    "fit, size",
    [
        ("stretch", 24),
        ("crop", 24),
        ("pad", 24),
        ("shorter", 24),
        pytest.param("crop", (150, 70), id="crop-150x70"),
        ("shorter", 100),
    ],
)
def test_resize_matches_convert(varied, fit, size):
    assert_load_resizes_like_convert(varied, Path(varied).with_name("src"), size=size, fit=fit)


def test_resize_matches_convert_when_jpegs_are_decoded_at_reduced_scale(tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8))
    sizes = [(301, 403), (700, 601), (1203, 1801)]
    files = {f"a/{height}.jpg": save_to_bytes(noise.resize((width, height)), "JPEG") for height, width in sizes}
    source = write_tree(tmp_path / "src", files)
    assert_load_resizes_like_convert(convert_quietly(source, name="original")["output"], source, size=32, fit="crop")


def test_resize_matches_convert_on_real_photos(tmp_path):
    photos = sorted(get_real_data_path("flower_photos").glob("*/*.jpg"))[::40]
    source = write_tree(tmp_path / "src", {f"a/{photo.name}": photo.read_bytes() for photo in photos})
    assert_load_resizes_like_convert(convert_quietly(source, name="original")["output"], source, size=224)


def test_letterbox_of_signed_arrays_is_minus_one(tmp_path):
    white_image = np.ones((2, 4), "f4")
    np.savez(tmp_path / "data.npz", x=np.stack([white_image, -white_image]), y=[0, 1])
    directory = convert_quietly(tmp_path / "data.npz")["output"]
    options = {"size": 4, "fit": "pad"}

    loaded_image = collect_images_by_id(readers.load(directory, scale=None, extras="id", **options))["data.npz#0"]
    record_image = next(record.image for record in readers.records(directory, **options) if record.label == 0)
    preprocessed_image = readers.preprocess(directory, white_image, scale=None, **options)

    for image in (loaded_image, record_image, preprocessed_image):
        assert np.allclose(image[:, 0, 0], [-1, 1, 1, -1])


@parametrize_cache
def test_flip_mirrors_an_independent_half_in_each_epoch(uniform, cache):
    dataset = readers.load(uniform, augment="flip", scale=None, extras="id", cache=cache)
    stored_records = read_records_by_id(uniform)

    def collect_flipped_ids():
        flipped_ids = set()
        for record_id, image in collect_images_by_id(dataset).items():
            stored_image = stored_records[record_id].image
            if not np.array_equal(image, stored_image):
                assert np.array_equal(image, stored_image[:, ::-1])
                flipped_ids.add(record_id)
        return flipped_ids

    first_epoch_ids = collect_flipped_ids()
    second_epoch_ids = collect_flipped_ids()
    assert 30 < len(first_epoch_ids) < 70
    assert 30 < len(second_epoch_ids) < 70
    assert 30 < len(first_epoch_ids ^ second_epoch_ids) < 70


def make_coordinate_image(height, width, image_format):
    """Red encodes y and green encodes x. Blue is a checkerboard, which becomes uniform only by averaging."""
    y, x = np.mgrid[:height, :width]
    pixels = np.dstack([(y + 0.5) / height * 255, (x + 0.5) / width * 255, (x + y) % 2 * 100 + 80])
    return save_to_bytes(Image.fromarray(pixels.round().astype("u1")), image_format, quality=100, subsampling=0)


@pytest.mark.parametrize(
    "height, width, image_formats, cache",
    [
        pytest.param(900, 1200, ["JPEG"], False, id="large_jpeg"),
        pytest.param(240, 320, ["JPEG", "PNG"], False, id="mixed_encodings"),
        pytest.param(240, 320, ["PNG"], True, id="cached_png"),
    ],
)
def test_random_crop_samples_inception_windows_and_antialiases(tmp_path, height, width, image_formats, cache):
    files = {f"a/{image_format}": make_coordinate_image(height, width, image_format) for image_format in image_formats}
    directory = convert_quietly(write_tree(tmp_path / "src", files))["output"]
    dataset = readers.load(directory, size=16, augment=["crop"], repeat=100 // len(image_formats), cache=cache)
    images = np.concatenate([batch for batch, _ in dataset])
    assert images.shape == (100, 16, 16, 3)
    assert np.abs(images[..., 2] * 255 - 130).max() < 8

    top_left_points = images[:, 0, 0, :2]
    bottom_right_points = images[:, -1, -1, :2]
    window_sizes = (bottom_right_points - top_left_points) * 16 / 15  # the points are pixel centres
    areas = window_sizes.prod(axis=1)
    assert 0.07 < areas.min() < 0.15
    assert 0.75 < areas.max() < 1.02
    aspect_ratios = window_sizes[:, 1] * width / (window_sizes[:, 0] * height)
    assert 0.72 < aspect_ratios.min() < 0.82
    assert 1.22 < aspect_ratios.max() < 1.39
    centres = (top_left_points + bottom_right_points) / 2
    assert (centres.min(axis=0) < 0.33).all()
    assert (centres.max(axis=0) > 0.67).all()


def test_random_crop_handles_extreme_shapes_and_stays_in_range(tmp_path):
    files = {f"a/{height}.jpg": make_image(size=(height, width)) for height, width in [(1, 1), (2, 300), (300, 1)]}
    files["a/white.jpg"] = save_to_bytes(Image.new("RGB", (331, 257), "white"), "JPEG")
    directory = convert_quietly(write_tree(tmp_path / "src", files))["output"]

    images = np.concatenate([batch for batch, _ in readers.load(directory, size=(7, 9), augment="crop", repeat=20)])
    assert images.shape == (80, 7, 9, 3)
    assert images.min() >= 0
    assert images.max() == 1
    unscaled_images, _ = next(iter(readers.load(directory, size=7, augment="crop", scale=None)))
    assert unscaled_images.dtype == "uint8"


def test_random_crop_of_varying_sizes_needs_size(varied):
    error = get_load_error(varied, augment="crop")
    assert error.code == "crop_needs_size"
    assert "size=" in str(error)
