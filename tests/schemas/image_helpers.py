"""Builds image files, directly or with external programs, and runs them through preprocessing."""

import io
import shutil
import struct
import subprocess
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from schemas.errors import BadImage
from schemas.images.options import ImageOptions
from schemas.images.preprocess import decode_stored_image, preprocess_file


def get_stored_pixels(data, **options):
    """Preprocesses an image file with these `ImageOptions`, and decodes the result."""
    image_options = ImageOptions(**options)
    image = preprocess_file(data, image_options)
    raw_dtype = f"uint{image_options.depth}" if image.encoding == "raw" else None
    return decode_stored_image(image.data, image.shape, raw_dtype)


def get_rejection(data, **options):
    """Returns the `BadImage` that preprocessing must raise."""
    with pytest.raises(BadImage) as caught:
        get_stored_pixels(data, **options)
    return caught.value


def pipe_through(data, *command):
    """Returns the output of `command` for the input `data`. Skips the test if the program is not installed."""
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}, from ImageMagick or libjpeg-turbo")
    return subprocess.run([*map(str, command)], input=data, capture_output=True, check=True).stdout


def decode_with_pillow(data):
    return Image.open(io.BytesIO(data))


def encode_image(pixels, format, **options):
    image = Image.fromarray(pixels)
    file = io.BytesIO()
    if format == "HEIF":
        pillow_heif.from_pillow(image).save(file, enc_params={"preset": "ultrafast"})
    else:
        image.save(file, format, **options)
    return file.getvalue()


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def make_photo_pixels(seed=0, size=(96, 128)):
    """Returns smooth colors with noise, which an encoder treats much like a photo."""
    rng = np.random.default_rng(seed)
    smooth_image = Image.fromarray(rng.integers(20, 236, (4, 4, 3), np.uint8)).resize(size[::-1])
    return np.clip(smooth_image + rng.normal(0, 6, (*size, 1)), 0, 255).astype(np.uint8)


def build_png(width, height, row_data, bit_depth=8, color_type=2, is_interlaced=False):
    """Returns a PNG whose decompressed stream is `row_data`, whether or not that fits the header."""

    def build_chunk(chunk_type, body):
        return struct.pack(">I4s", len(body), chunk_type) + body + zlib.crc32(chunk_type + body).to_bytes(4)

    header = struct.pack(">IIBBBBB", width, height, bit_depth, color_type, 0, 0, is_interlaced)
    chunks = build_chunk(b"IHDR", header), build_chunk(b"IDAT", zlib.compress(row_data, 1)), build_chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def build_tiff(pixels, tags=()):
    """Returns a TIFF of HWC `pixels` in one uncompressed strip. `tags` adds or replaces tags, as lists of integers."""
    height, width, band_count = pixels.shape
    default_tags = {
        256: [width],
        257: [height],
        258: [8 * pixels.itemsize] * band_count,
        259: [1],
        262: [2 if band_count > 2 else 1],
        273: [8],
        277: [band_count],
        278: [height],
        279: [pixels.nbytes],
    }
    body = pixels.tobytes()
    entries = []
    for tag, values in sorted((default_tags | dict(tags)).items()):
        field = struct.pack(f"<{len(values)}H", *values)
        if len(field) > 4:  # the entry holds only the offset
            offset = 8 + len(body)
            body += field
            field = struct.pack("<I", offset)
        entries.append(struct.pack("<HHI4s", tag, 3, len(values), field))
    directory = struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4)
    return struct.pack("<4sI", b"II*\0", 8 + len(body)) + body + directory
