"""The caller's settings of Pillow and pillow-heif are never changed, and never change a result."""

import struct
import warnings
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pytest
from PIL import GifImagePlugin, Image, ImageFile

from schemas.errors import BadImage, RejectionCode, TfshardError
from schemas.images import limits
from schemas.images.codecs import pillow_settings
from schemas.images.masks import decode_mask
from schemas.images.options import ImageOptions
from schemas.images.preprocess import get_bit_depth, preprocess_file
from tests.helpers import run_python, write_tree
from tests.schemas.image_helpers import (
    build_png,
    build_tiff,
    encode_image,
    get_rejection,
    get_stored_pixels,
    make_photo_pixels,
)

PIXELS = make_photo_pixels()
FORMATS = ["JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "AVIF", "PPM", "JPEG2000", "HEIF"]
FILES = {format: encode_image(PIXELS, format) for format in FORMATS} | {
    "PSD": struct.pack(">4sH6xHIIHH14x", b"8BPS", 1, 3, 96, 128, 8, 3) + PIXELS.transpose(2, 0, 1).tobytes(),
    "lossless_JPEG": bytes(imagecodecs.jpeg8_encode(PIXELS, lossless=True)),
    "16_bit_PPM": b"P6 128 96 65535\n" + (PIXELS * np.uint16(257)).astype(">u2").tobytes(),
    "plain_PPM": b"P3 128 96 255\n" + b" ".join(b"%d" % value for value in PIXELS.flat),
    "LZW_TIFF": encode_image(PIXELS, "TIFF", compression="tiff_lzw"),
    "animated_WEBP": encode_image(PIXELS, "WEBP", save_all=True, append_images=[Image.fromarray(PIXELS[::-1])]),
}

UNCHANGED_SETTINGS_SCRIPT = """
import pathlib, sys, warnings
import numpy, pillow_heif
from PIL import Image, ImageFile

def get_settings():
    modules = Image, ImageFile, pillow_heif.options
    return repr([warnings.filters, [item for module in modules for item in vars(module).items() if item[0].isupper()]])

def check_settings(frame, event, argument):
    if event == "call" and frame.f_globals["__name__"].startswith("PIL.") and frame.f_code.co_name == "load":
        assert get_settings() == initial_settings

Image.init()
Image.MAX_IMAGE_PIXELS = 10
ImageFile.LOAD_TRUNCATED_IMAGES = True
initial_settings = get_settings()
from schemas.images.preprocess import ImageOptions, preprocess_image
sys.setprofile(check_settings)
print(len([preprocess_image(path.read_bytes(), ImageOptions(8)) for path in pathlib.Path(sys.argv[1]).iterdir()]))
assert get_settings() == initial_settings
"""


def set_hostile_settings(monkeypatch, max_image_pixels=10):
    """Sets Pillow's pixel limit, allows truncated images, and replaces every registered plugin with a failing one."""

    def fail_to_open(*arguments):
        pytest.fail("a registered plugin was used")

    Image.init()
    monkeypatch.setattr(Image, "OPEN", dict.fromkeys(Image.OPEN, (fail_to_open, None)))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", max_image_pixels)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)


def forbid_subprocess(monkeypatch):
    monkeypatch.setattr(pillow_settings, "_call_in_subprocess", lambda *_: pytest.fail("a subprocess was started"))


def get_outcome(data):
    """Returns the preprocessed image, or the code and the reason of its rejection."""
    try:
        return preprocess_file(data, ImageOptions(encoding="raw"))
    except BadImage as error:
        return error.code, str(error)


def test_no_setting_is_changed_even_while_decoding(tmp_path):
    assert int(run_python(UNCHANGED_SETTINGS_SCRIPT, write_tree(tmp_path / "src", FILES))) == len(FILES)


def test_rare_decoders_are_not_imported_at_startup():
    script = """
import sys, schemas.images.preprocess, schemas.images.masks
print([name for name in sys.modules if name.startswith("pillow_heif") or name.endswith("ImagePlugin")])
"""
    assert run_python(script) == "[]\n"


@pytest.mark.parametrize("name", FILES)
def test_valid_file_gives_the_same_result_on_a_thread(name, monkeypatch):
    expected_image = get_outcome(FILES[name])
    expected_mask = decode_mask(FILES[name])
    set_hostile_settings(monkeypatch)
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(get_outcome, FILES[name]).result() == expected_image
        assert np.array_equal(executor.submit(decode_mask, FILES[name]).result().pixels, expected_mask.pixels)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF data")
@pytest.mark.parametrize("max_image_pixels", [10, None], ids=["low_limit", "no_limit"])
@pytest.mark.parametrize("name", FILES)
def test_truncated_file_is_still_rejected(name, max_image_pixels, monkeypatch):
    data = FILES[name][: len(FILES[name]) * 3 // 4]
    expected = get_rejection(data)
    set_hostile_settings(monkeypatch, max_image_pixels)
    assert expected.code in (RejectionCode.TRUNCATED_FILE, RejectionCode.DAMAGED_FILE)
    assert get_outcome(data) == (expected.code, str(expected))


@pytest.mark.parametrize("name", ["GIF", "BMP", "TIFF"])
def test_truncated_mask_is_still_rejected(name, monkeypatch):
    set_hostile_settings(monkeypatch, max_image_pixels=None)
    with pytest.raises(BadImage):
        decode_mask(FILES[name][: len(FILES[name]) * 3 // 4])


def test_decoder_error_in_a_complete_file_is_not_hidden(monkeypatch):
    valid_row = b"\0" + b"\x80" * 8
    invalid_filter_row = b"\x09" + b"\x80" * 8
    data = build_png(8, 3, valid_row + invalid_filter_row + valid_row, color_type=0)
    set_hostile_settings(monkeypatch)
    assert get_rejection(data).code == RejectionCode.DAMAGED_FILE


@pytest.mark.parametrize("name", FILES)
def test_default_settings_need_no_subprocess(name, monkeypatch):
    forbid_subprocess(monkeypatch)
    assert get_stored_pixels(FILES[name]).shape == PIXELS.shape


@pytest.mark.parametrize("name", ["JPEG", "PNG", "GIF", "BMP", "PPM", "PSD", "HEIF"])
def test_common_formats_need_no_subprocess_even_in_bands(name, monkeypatch):
    expected = get_outcome(FILES[name])
    set_hostile_settings(monkeypatch)
    forbid_subprocess(monkeypatch)
    monkeypatch.setattr(limits, "_BAND_PIXELS", 1000)
    assert get_outcome(FILES[name]) == expected


@pytest.mark.parametrize("max_image_pixels", [10, Image.MAX_IMAGE_PIXELS], ids=["low_limit", "default_limit"])
@pytest.mark.parametrize("format, options", [("PNG", {}), ("TIFF", {"compression": "group4"})], ids=["png", "tiff"])
def test_250_megapixel_image_is_read(format, options, max_image_pixels, monkeypatch):
    data = encode_image(np.ones((12_500, 20_000), bool), format, **options)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", max_image_pixels)
    assert (get_stored_pixels(data, size=8, color="gray") == 255).all()


def test_decompression_bomb_is_rejected_without_a_pillow_limit(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    data = build_tiff(PIXELS, {256: [60_000], 257: [60_000], 278: [60_000]})
    assert get_rejection(data).code == RejectionCode.TOO_LARGE


def test_bit_depth_ignores_the_pixel_limit(monkeypatch):
    set_hostile_settings(monkeypatch)
    assert get_bit_depth(build_tiff(np.ones((8, 8, 1), np.uint16))) == 16


@pytest.mark.parametrize(
    "data, setting, value",
    [
        pytest.param(
            FILES["GIF"], "PIL.GifImagePlugin.LOADING_STRATEGY", GifImagePlugin.LoadingStrategy.RGB_ALWAYS, id="gif"
        ),
        pytest.param(
            encode_image(np.dstack([PIXELS, PIXELS[..., 0]]), "BMP"), "PIL.BmpImagePlugin.USE_RAW_ALPHA", True, id="bmp"
        ),
        pytest.param(FILES["TIFF"], "PIL.TiffImagePlugin.READ_LIBTIFF", True, id="tiff"),
        pytest.param(FILES["AVIF"], "PIL.AvifImagePlugin.DECODE_CODEC_CHOICE", "unknown", id="avif"),
        pytest.param(FILES["HEIF"], "pillow_heif.options.PREFERRED_DECODER", {"HEIF": "unknown"}, id="heif_decoder"),
        pytest.param(FILES["HEIF"], "pillow_heif.options.DISABLE_SECURITY_LIMITS", True, id="heif_limits"),
    ],
)
def test_plugin_setting_changes_no_result(data, setting, value, monkeypatch):
    expected = get_outcome(data)
    monkeypatch.setattr(setting, value)
    assert get_outcome(data) == expected


@pytest.mark.filterwarnings("ignore:Metadata Warning")
def test_warning_turned_into_an_error_rejects_no_image():
    data = build_tiff(PIXELS, {274: [1, 1]})  # Pillow warns of the second value
    with warnings.catch_warnings(action="error"):
        assert np.array_equal(get_stored_pixels(data), PIXELS)


def test_failed_subprocess_is_an_error_that_names_the_setting(monkeypatch):
    set_hostile_settings(monkeypatch)
    monkeypatch.setattr(pillow_settings, "_SUBPROCESS_SCRIPT", "raise SystemExit(1)")
    with pytest.raises(TfshardError, match="MAX_IMAGE_PIXELS") as caught:
        get_stored_pixels(FILES["TIFF"])
    assert caught.value.code == "pillow_setting_conflict"
