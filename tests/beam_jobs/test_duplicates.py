"""Duplicates and near-duplicates are grouped into one split. Distinct images that look similar are not grouped."""

import gzip
import io

import numpy as np
import pytest
from PIL import Image

import readers
from schemas import duplicates
from schemas.images import thumbnail
from schemas.images.options import ImageOptions
from schemas.images.preprocess import preprocess_image
from tests.helpers import convert_quietly, get_real_data_path, make_image, read_labels, write_tree


def open_generated_image(seed, size):
    return Image.open(io.BytesIO(make_image(seed, size)))


def encode_image(image, image_format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def scale_image(image, factor):
    return image.resize((round(image.width * factor), round(image.height * factor)))


def make_near_duplicates(image):
    """Returns the encoded variants of `image`, by description."""
    return {
        "JPEG at quality 75": encode_image(image),
        "JPEG at quality 30": encode_image(image, quality=30),
        "half the size": encode_image(scale_image(image, 0.5)),
        "a quarter of the size": encode_image(scale_image(image, 0.25)),
        "stretched to 224 x 224": encode_image(image.resize((224, 224))),
        "PNG": encode_image(image, "PNG", compress_level=1),
        "WebP": encode_image(image, "WEBP", method=0),
    }


def count_near_duplicates(images):
    """Returns how many of `images`, which are encoded files or arrays, are in a group with another."""
    thumbnails = [preprocess_image(image, ImageOptions(), with_thumbnail=True).thumbnail for image in images]
    thumbnail_rows = np.array([np.frombuffer(data, np.uint8) for data in thumbnails])
    distinct_hashes = np.arange(1, len(thumbnail_rows) + 1)
    roots = duplicates.find_duplicate_groups(distinct_hashes, thumbnail_rows)
    return np.count_nonzero(np.bincount(roots)[roots] > 1)


@pytest.mark.parametrize("size", [pytest.param(None, id="original size"), pytest.param(64, id="resized")])
def test_near_duplicates_share_a_split_and_inspect_reports_them(tmp_path, size):
    group_count = 8
    unique_count = 14
    variants = {
        f"a/{seed}-{description}.jpg": data
        for seed in range(group_count)
        for description, data in make_near_duplicates(open_generated_image(seed, (240, 320))).items()
    }
    source = write_tree(tmp_path / "src", variants, *(f"a/alone{index}-.jpg" for index in range(unique_count)))

    report = convert_quietly(source, validation=0.3, size=size)
    assert report["splits"] == {"train": 49, "validation": 21}
    assert any("56 records in 8 groups" in note for note in report["notes"])
    group_splits = {(record_id.partition("-")[0], split) for record_id, (split, _) in read_labels(report).items()}
    assert len(group_splits) == group_count + unique_count

    unsplit_report = convert_quietly(source, size=size, name="unsplit")
    for directory in (report["output"], unsplit_report["output"]):
        findings = readers.inspect(directory)["duplicates"]
        group_counts = {kind: finding["groups"] for kind, finding in findings.items()}
        assert group_counts == {"across_splits": 0, "two_labels": 0, "within_class": group_count}


def test_fixed_camera_frames_and_blank_images_are_not_grouped():
    rng = np.random.default_rng(0)
    scene = np.asarray(open_generated_image(0, (96, 96)))
    noisy_frames = [np.clip(scene + rng.normal(0, 2, scene.shape), 0, 255).astype(np.uint8) for _ in range(100)]
    blank_images = [rng.integers(100, 104, (96, 96, 3), np.uint8) for _ in range(5)]
    band_indices = np.arange(96)[:, None] // 12
    moving_band_frames = [np.where(band_indices == index, 0, scene[::-1]).astype(np.uint8) for index in range(8)]
    assert count_near_duplicates([*noisy_frames, *blank_images, *moving_band_frames]) == 0


def test_large_group_of_identical_images_keeps_the_split_fractions(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (200, 8, 8), np.uint8)
    images[:90] = 0
    np.savez(tmp_path / "a.npz", x=images, y=np.zeros(200, int))
    assert convert_quietly(tmp_path / "a.npz", validation=0.25)["splits"] == {"train": 150, "validation": 50}


def test_search_finds_all_near_duplicates_in_any_order():
    original_count = 20_000
    duplicate_count = 500
    rng = np.random.default_rng(0)
    coarse_images = rng.integers(10, 245, (original_count, 3, 3))
    originals = np.kron(coarse_images, np.ones((4, 4), int)).reshape(-1, thumbnail.LENGTH)
    noisy_copies = originals[:duplicate_count] + rng.integers(-1, 2, (duplicate_count, thumbnail.LENGTH))
    thumbnails = np.vstack([originals, noisy_copies]).astype(np.uint8)
    hashes = np.arange(1, len(thumbnails) + 1)

    roots = duplicates.find_duplicate_groups(hashes, thumbnails)
    assert roots.tolist() == [*range(original_count), *range(duplicate_count)]

    order = rng.permutation(len(thumbnails))
    shuffled_roots = duplicates.find_duplicate_groups(hashes[order], thumbnails[order])
    expected_groups = roots[order]
    assert np.array_equal(expected_groups[shuffled_roots], expected_groups)


def test_few_mnist_digits_are_grouped():
    idx_data = gzip.decompress(get_real_data_path("arrays/mnist/t10k-images-idx3-ubyte.gz").read_bytes())
    digits = np.frombuffer(idx_data, np.uint8, offset=16).reshape(-1, 28, 28, 1)
    assert count_near_duplicates(digits) < 10


def test_few_flower_photos_are_grouped():
    photos = [path.read_bytes() for path in get_real_data_path("flower_photos").glob("*/*.jpg")]
    assert count_near_duplicates(photos) < 0.01 * len(photos)
