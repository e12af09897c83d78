"""A file with missing pixel data is rejected, and a file with only harmless faults is kept."""

import re

import numpy as np
import pytest

from schemas.errors import BadImage, RejectionCode
from schemas.images.options import ImageOptions
from schemas.images.preprocess import preprocess_file
from tests.helpers import get_real_data_path
from tests.schemas.image_helpers import (
    build_png,
    build_tiff,
    decode_with_pillow,
    encode_image,
    get_rejection,
    get_stored_pixels,
    make_photo_pixels,
    pipe_through,
)

END_OF_IMAGE = b"\xff\xd9"
START_OF_SCAN = b"\xff\xda"
JPEG_OPTIONS = [
    pytest.param({}, id="baseline"),
    pytest.param({"optimize": True}, id="optimized"),
    pytest.param({"progressive": True}, id="progressive"),
    pytest.param({"restart_marker_rows": 1}, id="restart_markers"),
]


def zero_range(data, start, end):
    return data[:start] + bytes(end - start) + data[end:]


def insert_extraneous_bytes(data):
    """Inserts bytes before the last but one restart marker or Huffman table."""
    offset = [match.start() for match in re.finditer(rb"\xff[\xd0-\xd7\xc4]", data)][-2]
    return data[:offset] + b"\x07" * 20 + data[offset:]


def is_rejected(data, **options):
    try:
        get_stored_pixels(data, **options)
    except BadImage:
        return True
    return False


@pytest.mark.parametrize("jpeg_options", JPEG_OPTIONS)
def test_jpeg_with_missing_data_is_rejected(jpeg_options):
    for seed in range(25):
        data = encode_image(make_photo_pixels(seed), "JPEG", quality=90, **jpeg_options)
        middle = len(data) // 2
        scan_end = len(data) - len(END_OF_IMAGE)
        damaged_files = {
            "second half zeroed": zero_range(data, middle, len(data)),
            "zeroed up to the end marker": zero_range(data, middle, scan_end),
            "last bytes zeroed": zero_range(data, scan_end - 100, scan_end),
            "truncated, with an end marker": data[:-100] + END_OF_IMAGE,
            "truncated after a harmless fault": insert_extraneous_bytes(data)[:-40] + END_OF_IMAGE,
        }
        if not jpeg_options.get("progressive"):
            damaged_files["a sector zeroed"] = zero_range(data, middle, middle + 512)
        for size in (None, 16):
            accepted_names = [name for name, file in damaged_files.items() if not is_rejected(file, size=size)]
            assert accepted_names == [], seed


@pytest.mark.parametrize("jpeg_options", JPEG_OPTIONS)
def test_harmless_jpeg_faults_change_no_pixel(jpeg_options):
    for seed in range(10):
        data = encode_image(make_photo_pixels(seed), "JPEG", **jpeg_options)
        without_end_marker = data.removesuffix(END_OF_IMAGE)
        random_bytes = np.random.default_rng(seed).integers(0, 255, 1 + 20 * seed, np.uint8).tobytes()
        faulty_files = [
            without_end_marker + random_bytes + END_OF_IMAGE,
            without_end_marker + bytes(3000) + END_OF_IMAGE,
            insert_extraneous_bytes(data),
            data + bytes(99),
        ]
        if not jpeg_options.get("progressive"):
            faulty_files.append(without_end_marker)
        for file in faulty_files:
            assert np.array_equal(get_stored_pixels(file, encoding="raw"), decode_with_pillow(data))


@pytest.mark.parametrize("format, options", [("JPEG", {"optimize": True}), ("WEBP", {})], ids=["jpeg", "webp"])
def test_flat_areas_encoded_as_zeros_are_accepted(format, options):
    pixels = np.full((1024, 1024, 3), 255, np.uint8)
    pixels[:96, :128] = make_photo_pixels()
    data = encode_image(pixels, format, **options)
    assert bytes(64) in data[-100:]
    assert preprocess_file(data, ImageOptions()).changes == []
    assert np.array_equal(get_stored_pixels(data, encoding="raw"), decode_with_pillow(data))


def test_real_photos_pass_through_unless_half_zeroed():
    paths = sorted(get_real_data_path("flower_photos").glob("*/2*.jpg"))[:100]
    assert len(paths) == 100
    for path in paths:
        data = path.read_bytes()
        stored_data = preprocess_file(data, ImageOptions()).data
        assert stored_data[-2000:] in data, path
        assert is_rejected(zero_range(stored_data, len(stored_data) // 2, len(stored_data) - len(END_OF_IMAGE))), path


def test_jpeg_that_ends_before_a_chroma_scan_is_rejected(tmp_path):
    (tmp_path / "scans").write_text("0;\n1;\n2;\n")
    data = pipe_through(encode_image(make_photo_pixels(), "PPM"), "cjpeg", "-scans", tmp_path / "scans")
    assert np.array_equal(get_stored_pixels(data), decode_with_pillow(pipe_through(data, "djpeg")))
    without_last_scan = data[: data.rindex(START_OF_SCAN)] + END_OF_IMAGE
    assert get_rejection(without_last_scan).code == RejectionCode.TRUNCATED_FILE
    with_empty_scan = data[: data.index(START_OF_SCAN)] + START_OF_SCAN + b"\0\0"
    assert get_rejection(with_empty_scan).code == RejectionCode.TRUNCATED_FILE


@pytest.mark.parametrize("format", ["WEBP", "AVIF", "GIF", "PNG", "JPEG2000"])
def test_zeroed_tail_is_rejected_but_appended_zeros_are_not(format):
    data = encode_image(make_photo_pixels(), format, quality=90)
    assert is_rejected(zero_range(data, len(data) // 2, len(data)))
    assert np.array_equal(get_stored_pixels(data + bytes(500)), get_stored_pixels(data))


@pytest.mark.parametrize(
    "bit_depth, color_type, sample_count",
    [
        pytest.param(8, 2, 3, id="rgb"),
        pytest.param(8, 0, 1, id="gray"),
        pytest.param(1, 0, 1, id="1_bit"),
        pytest.param(16, 0, 1, id="16_bit_gray"),
        pytest.param(16, 2, 3, id="16_bit_rgb"),
        pytest.param(8, 6, 4, id="rgba"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"size": 4}, {"depth": 16}], ids=["default", "resized", "depth_16"])
def test_png_with_missing_rows_is_rejected(bit_depth, color_type, sample_count, options):
    white_row = b"\0" + b"\xff" * bit_depth * sample_count
    black_row = bytes(len(white_row))
    assert not is_rejected(build_png(8, 20, white_row * 5 + black_row * 15, bit_depth, color_type), **options)
    for row_count in (5, 19):
        rejection = get_rejection(build_png(8, 20, white_row * row_count, bit_depth, color_type), **options)
        assert rejection.code in (RejectionCode.MISSING_PIXELS, RejectionCode.DAMAGED_FILE)


def test_interlaced_png_without_its_last_pass_is_rejected():
    pass_sizes = [(1, 1), (1, 1), (1, 2), (2, 2), (2, 4), (4, 4), (4, 8)]  # rows and columns, for 8 x 8 pixels
    passes = [(b"\0" + b"\x80" * column_count) * row_count for row_count, column_count in pass_sizes]
    complete_file = build_png(8, 8, b"".join(passes), color_type=0, is_interlaced=True)
    incomplete_file = build_png(8, 8, b"".join(passes[:-1]), color_type=0, is_interlaced=True)
    assert (get_stored_pixels(complete_file) == 0x80).all()
    assert get_rejection(incomplete_file).code == RejectionCode.MISSING_PIXELS


def test_tiff_with_missing_strips_is_rejected():
    data = build_tiff(make_photo_pixels(size=(5, 8)), {257: [20]})
    assert get_rejection(data).code == RejectionCode.MISSING_PIXELS
