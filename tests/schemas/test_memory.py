"""Decoding stays within its memory bound, and a lack of memory is never blamed on a file."""

import json
import os
import sys

import numpy as np
import pytest
import simplejpeg

from schemas.images import limits
from tests.helpers import make_image, run_python, write_tree
from tests.schemas.image_helpers import (
    build_png,
    decode_with_pillow,
    encode_image,
    get_stored_pixels,
    make_photo_pixels,
)

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and limits the address space")

RISING_MEMORY_LIMIT_SCRIPT = """
import json, pathlib, resource, sys
from schemas.images.preprocess import ImageOptions, preprocess_image

insufficient_megabytes = {}
for path in pathlib.Path(sys.argv[1]).iterdir():
    data = path.read_bytes()
    preprocess_image(pathlib.Path(sys.argv[2], path.name).read_bytes(), ImageOptions(8))  # loads the decoder
    used_bytes = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    for megabytes in range(2, 400, 3):
        resource.setrlimit(resource.RLIMIT_AS, (used_bytes + (megabytes << 20), -1))
        try:
            preprocess_image(data, ImageOptions(200))
            break
        except MemoryError:
            insufficient_megabytes[path.name] = megabytes
        finally:
            resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
print(json.dumps(insufficient_megabytes))
"""
PEAK_MEMORY_SCRIPT = """
import pathlib, re, sys
from schemas.images.preprocess import ImageOptions, preprocess_image

def get_peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

initial_peak_bytes = get_peak_bytes()
preprocess_image(pathlib.Path(sys.argv[1]).read_bytes(), ImageOptions(64))
print(get_peak_bytes() - initial_peak_bytes)
"""


@linux_only
def test_lack_of_memory_rejects_no_image(tmp_path):
    """The limit rises in small steps, so that memory runs out at each stage of each decoder."""
    options_by_format = {
        "JPEG": {"progressive": True},
        "PNG": {},
        "WEBP": {"method": 0},
        "TIFF": {"compression": "jpeg"},
        "AVIF": {"speed": 10},
        "JPEG2000": {},
        "HEIF": {},
    }
    large_pixels = np.asarray(decode_with_pillow(make_image(size=(1500, 1500))))
    for directory, pixels in (("large", large_pixels), ("small", make_photo_pixels())):
        files = {name: encode_image(pixels, name, **options) for name, options in options_by_format.items()}
        write_tree(tmp_path / directory, files)
    # These make malloc return freed memory to the system.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_ARENA_MAX": "1"}
    output = run_python(RISING_MEMORY_LIMIT_SCRIPT, tmp_path / "large", tmp_path / "small", env=environment)
    insufficient_megabytes = json.loads(output)
    assert insufficient_megabytes.keys() == options_by_format.keys()
    assert max(insufficient_megabytes.values()) < 300


def test_transient_lack_of_memory_rejects_no_image(monkeypatch):
    pending_errors = [ValueError("Insufficient memory (case 4)")] * 2
    decode_jpeg = simplejpeg.decode_jpeg

    def decode_after_errors(*arguments, **options):
        if pending_errors:
            raise pending_errors.pop()
        return decode_jpeg(*arguments, **options)

    expected = get_stored_pixels(make_image(), encoding="raw")
    monkeypatch.setattr(simplejpeg, "decode_jpeg", decode_after_errors)
    assert np.array_equal(get_stored_pixels(make_image(), encoding="raw"), expected)
    assert not pending_errors


@linux_only
def test_peak_memory_per_pixel_is_as_documented(tmp_path):
    side = 6500
    write_tree(tmp_path, {"alpha.png": build_png(side, side, (b"\0" + b"\x40\x80" * side) * side, color_type=4)})
    assert int(run_python(PEAK_MEMORY_SCRIPT, tmp_path / "alpha.png")) / side**2 < 2.3e9 / limits.MAX_PIXELS


@pytest.mark.parametrize("format", ["PNG", "TIFF", "GIF"])
def test_banded_conversion_matches_unbanded(format, monkeypatch):
    pixels = np.dstack([make_photo_pixels(), np.full((96, 128), 255, np.uint8)])
    pixels[60:, :, 3] = np.arange(128)
    data = encode_image(pixels, format)
    expected = get_stored_pixels(data)
    monkeypatch.setattr(limits, "_BAND_PIXELS", 1000)
    assert np.array_equal(get_stored_pixels(data), expected)
