"""Resizing, orientation, metadata removal, encodings and limits, compared with independent decoders."""

import re
import shutil
import struct
import subprocess

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageOps, PngImagePlugin

from schemas.errors import RejectionCode
from schemas.images import resize
from schemas.images.options import ImageOptions
from schemas.images.preprocess import decode_stored_image, preprocess_file
from tests.helpers import (
    compute_psnr,
    convert_quietly,
    get_real_data_path,
    list_shard_files,
    make_image,
    read_files,
    read_records,
    read_rejection_codes,
    run_python,
    write_tree,
)
from tests.schemas.image_helpers import (
    build_png,
    decode_with_pillow,
    encode_image,
    get_rejection,
    get_stored_pixels,
    make_exif,
)

BILINEAR = Image.Resampling.BILINEAR


def letterbox_image(image):
    canvas = Image.new("RGB", (20, 20))
    canvas.paste(image.resize((20, 10), BILINEAR), (0, 5))
    return canvas


@pytest.mark.parametrize(
    "fit, size, transform_image",
    [
        pytest.param("stretch", "20x30", lambda image: image.resize((30, 20), BILINEAR), id="stretch"),
        pytest.param("crop", 20, lambda image: ImageOps.fit(image, (20, 20), BILINEAR), id="crop"),
        pytest.param("pad", 20, letterbox_image, id="pad"),
        pytest.param("shorter", 20, lambda image: image.resize((40, 20), BILINEAR), id="shorter"),
        pytest.param("shorter", 99, lambda image: image, id="shorter_never_enlarges"),
    ],
)
def test_fit_matches_pillow(fit, size, transform_image):
    data = make_image(size=(60, 120), format="PNG")
    assert compute_psnr(get_stored_pixels(data, size=size, fit=fit), transform_image(decode_with_pillow(data))) > 45


def compute_centroid(pixels):
    return [np.average(indices + 0.5, weights=pixels) for indices in np.indices(pixels.shape)]


@pytest.mark.parametrize("fit", ["stretch", "crop", "pad", "shorter"])
@pytest.mark.parametrize("orientation", [1, 6, 7], ids="orientation_{}".format)
def test_transform_point_follows_the_pixels(fit, orientation):
    pixels = np.zeros((200, 320), np.uint8)
    pixels[60:80, 130:150] = 255
    data = encode_image(pixels, "PNG", exif=make_exif(orientation))
    upright = np.asarray(ImageOps.exif_transpose(decode_with_pillow(data)))
    image = preprocess_file(data, ImageOptions(64, fit, "gray"))
    stored_centroid = compute_centroid(decode_stored_image(image.data, image.shape, None)[..., 0])
    assert image.geometry.transform_point(*compute_centroid(upright)) == pytest.approx(stored_centroid, abs=0.1)


@pytest.mark.parametrize("simd", [resize.simd, None], ids=["simd", "pillow"])
@pytest.mark.parametrize(
    "pattern, size",
    [
        pytest.param("flower_photos/*/1*.jpg", 192, id="flowers_192"),
        pytest.param("flower_photos/*/7*.jpg", 48, id="flowers_48"),
        pytest.param("camera/*", 192, id="camera_192"),
        pytest.param("camera/*", 256, id="camera_256"),
    ],
)
def test_resized_photos_match_pillow(pattern, size, simd, monkeypatch):
    monkeypatch.setattr(resize, "simd", simd)
    paths = sorted(get_real_data_path().glob(pattern))[:150]
    assert len(paths) >= 8
    for path in paths:
        data = path.read_bytes()
        photo = ImageOps.exif_transpose(decode_with_pillow(data)).convert("RGB")
        stretched = get_stored_pixels(data, size=size, encoding="raw")
        assert compute_psnr(stretched, photo.resize((size, size), BILINEAR)) > 45, path
        cropped = get_stored_pixels(data, size=size, fit="crop", encoding="raw")
        assert compute_psnr(cropped, ImageOps.fit(photo, (size, size), BILINEAR)) > 45, path


@pytest.mark.parametrize("orientation", range(1, 9), ids="orientation_{}".format)
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_orientation_is_applied(orientation, format):
    data = make_image(format=format, exif=make_exif(orientation))
    upright = ImageOps.exif_transpose(decode_with_pillow(data))
    assert np.array_equal(get_stored_pixels(data, encoding="raw"), upright)
    cropped = get_stored_pixels(data, size="10x14", fit="crop", encoding="raw")
    assert compute_psnr(cropped, ImageOps.fit(upright, (14, 10), BILINEAR)) > 45


def test_no_metadata_reaches_a_record(tmp_path):
    secret = b"SECRET 52.52N 13.40E"
    exif = Image.Exif()
    exif.get_ifd(0x8825)[27] = secret
    png_info = PngImagePlugin.PngInfo()
    png_info.add_text("Comment", secret.decode())
    jpeg = make_image(exif=exif, xmp=secret, comment=secret, icc_profile=secret)
    progressive = make_image(progressive=True)
    last_scan_offset = progressive.rindex(b"\xff\xda")
    comment = b"\xff\xfe" + (len(secret) + 2).to_bytes(2) + secret
    end_marker = b"\xff\xd9"
    files = {
        "a/header.jpg": jpeg,
        "a/trailer.jpg": make_image() + secret + jpeg,
        "a/late.jpg": progressive[:last_scan_offset]
        + comment
        + progressive[last_scan_offset:-2]
        + comment
        + end_marker,
        "a/long.jpg": make_image(size=(600, 600), quality=99)[:-2] + comment + end_marker + secret,
        "a/restarts.jpg": make_image(size=(600, 600), quality=99, restart_marker_rows=1) + secret + jpeg,
        "a/text.png": make_image(format="PNG", pnginfo=png_info, exif=exif) + secret,
    }
    report = convert_quietly(write_tree(tmp_path / "src", files))
    assert not any(b"SECRET" in data for data in read_files(report["output"]).values())
    for _, record in read_records(report):
        assert np.array_equal(record.image, decode_with_pillow(files[record.id]))


@pytest.mark.parametrize("byte_count", [1, 2, 5, 9, 40], ids="{}_bytes".format)
@pytest.mark.parametrize("marker", [b"\xff\xdb", b"\xff\xd9"], ids=["before_table", "before_end"])
def test_extraneous_jpeg_bytes_do_not_reach_tensorflow(byte_count, marker, capfd):
    data = make_image()
    image = preprocess_file(data.replace(marker, b"\x07" * byte_count + marker, 1), ImageOptions())
    assert compute_psnr(tf.io.decode_jpeg(image.data, dct_method="INTEGER_ACCURATE"), get_stored_pixels(data)) > 38
    assert "extraneous" not in capfd.readouterr().err


@pytest.mark.parametrize(
    "format, encoding", [("JPEG", "jpeg"), ("WEBP", "jpeg"), ("PNG", "png"), ("BMP", "png"), ("GIF", "png")]
)
def test_default_encoding_is_lossy_only_for_a_lossy_source(format, encoding):
    assert preprocess_file(make_image(format=format), ImageOptions(8)).encoding == encoding


def test_lossless_webp_is_stored_as_png():
    assert preprocess_file(make_image(format="WEBP", lossless=True), ImageOptions()).encoding == "png"


def test_encoded_jpeg_has_no_chroma_subsampling():
    stored_image = decode_with_pillow(preprocess_file(make_image(), ImageOptions(8)).data)
    assert {layer[1:3] for layer in stored_image.layer} == {(1, 1)}


def test_large_lossless_image_is_exact():
    data = make_image(size=(1300, 1700), format="BMP")
    assert np.array_equal(get_stored_pixels(data), decode_with_pillow(data))


def test_psd_is_decoded():
    planes = np.random.default_rng(0).integers(0, 256, (3, 4, 5), np.uint8)
    data = struct.pack(">4sH6xHIIHH14x", b"8BPS", 1, 3, 4, 5, 8, 3) + planes.tobytes()
    assert np.array_equal(get_stored_pixels(data), planes.transpose(1, 2, 0))


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", id="eps"),
        pytest.param(make_image(format="PCX"), id="pcx"),
        pytest.param(make_image(format="TGA"), id="tga"),
    ],
)
def test_format_outside_the_allowlist_is_not_opened(data):
    assert get_rejection(data).code == RejectionCode.NOT_AN_IMAGE


def test_oversized_images_are_rejected_within_2_gb_of_memory(tmp_path):
    bombs = {
        "a/bomb.png": build_png(40_000, 40_000, bytes(999)),
        "a/bomb.jpg": make_image().replace(struct.pack(">BHH", 8, 24, 32), struct.pack(">BHH", 8, 60_000, 60_000)),
    }
    source = write_tree(tmp_path / "src", "a/valid.jpg", "a/huge.jpg", bombs)
    with open(source / "a/huge.jpg", "ab") as file:
        file.truncate(3 << 30)
    script = "import resource; resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30)); import beam_jobs.__main__"
    run_python(script, "convert", source, "--max-rejected", 1, "--workers", 2, "--output", tmp_path / "out")
    codes = read_rejection_codes({"output": tmp_path / "out"})
    assert codes.keys() == {*bombs, "a/huge.jpg"}
    assert {codes[image_id] for image_id in bombs} == {RejectionCode.TOO_LARGE}
    assert "1 GiB" in (tmp_path / "out/rejected.jsonl").read_text()  # the limit on the size of a file


def test_heic_without_its_extra_names_the_extra(tmp_path):
    script = """
import sys; sys.modules["pillow_heif"] = None
import beam_jobs
try: beam_jobs.convert(sys.argv[1])
except beam_jobs.TfshardError as error: print(error)
"""
    source = write_tree(tmp_path / "src", {"a/1.heic": b"\0\0\0\x18ftypheic" + bytes(99)})
    assert '".[heic]"' in run_python(script, source)


def get_allowed_rejection_codes(path):
    """Returns the codes with which a file of the real `formats` directory may be rejected; none if it is valid."""
    if re.fullmatch(r"1[26]bit\.(MM\.)?(cropped|deflate)\.tif", path.name):
        return {RejectionCode.TOO_DARK_FOR_8_BITS}
    if path.suffix.startswith(".tif"):
        with Image.open(path) as image:
            is_unsigned = image.tag_v2.get(339, (1,))[0] == 1
        return set() if is_unsigned else {RejectionCode.UNSUPPORTED_FORMAT}
    if path.parent.name == "pngsuite" and path.name.startswith("x"):  # PngSuite's corrupt files
        return {RejectionCode.DAMAGED_FILE, RejectionCode.NOT_AN_IMAGE}
    codes = {"testorig12.jpg": {RejectionCode.UNSUPPORTED_FORMAT}, "ultrahdr.jpg": {RejectionCode.TRUNCATED_FILE}}
    return codes.get(path.name, set())


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="default"),
        pytest.param({"size": 20}, id="resized"),
        pytest.param({"color": "gray"}, id="gray"),
        pytest.param({"encoding": "jpeg"}, id="jpeg"),
        pytest.param({"encoding": "png", "size": 20}, id="resized_png"),
    ],
)
def test_tensorflow_decodes_every_stored_image(options, capfd):
    source = get_real_data_path("formats")
    report = convert_quietly(source, max_rejected=1, **options)
    codes = read_rejection_codes(report)
    allowed_codes = {
        path.relative_to(source).as_posix(): get_allowed_rejection_codes(path) for path in source.rglob("*.*")
    }
    assert codes.keys() == {image_id for image_id, allowed in allowed_codes.items() if allowed}
    assert {image_id: code for image_id, code in codes.items() if code not in allowed_codes[image_id]} == {}
    capfd.readouterr()
    examples = tf.data.TFRecordDataset([*map(str, list_shard_files(report["output"]))]).as_numpy_iterator()
    for example, (_, record) in zip(examples, read_records(report), strict=True):
        data = tf.train.Example.FromString(example).features.feature["image"].bytes_list.value[0]
        assert np.array_equal(tf.io.decode_jpeg(data, dct_method="INTEGER_ACCURATE"), record.image), record.id
    assert capfd.readouterr().err == ""


def decode_with_external_programs(path, temporary_directory):
    """Returns the first frame, upright and over white. ImageMagick 6 decodes all but AVIF and HEIC correctly."""
    png_path = temporary_directory / "decoded.png"
    if path.suffix.lower() in (".heic", ".heif"):
        subprocess.run(["heif-convert", path, png_path], check=True, capture_output=True)
        return np.asarray(Image.open(png_path).convert("RGB"), int)
    arguments = ["-coalesce"] if path.suffix == ".gif" else []
    if path.parent.name == "avif":
        # avifdec reports the rotation and the mirroring, but does not apply them.
        description = subprocess.check_output(["avifdec", path, png_path], text=True)
        path = png_path
        if rotation := re.search(r"irot \(Rotation\) *: (\d)", description):
            arguments += ["-rotate", str(-90 * int(rotation[1]))]
        if "top-to-bottom" in description:
            arguments.append("-flip")
        if "left-to-right" in description:
            arguments.append("-flop")
    arguments += ["-auto-orient", "-set", "gamma", "0.454545"]
    if path.suffix != ".bmp" and Image.open(path).mode in ("CMYK", "LAB"):
        arguments += ["-colorspace", "sRGB"]
    else:
        arguments += ["-set", "colorspace", "sRGB"]
    arguments += ["-background", "white", "-alpha", "remove", "-depth", "8"]
    process = subprocess.run(["convert", f"{path}[0]", *arguments, "ppm:-"], check=True, capture_output=True)
    return np.asarray(decode_with_pillow(process.stdout), int)


@pytest.mark.skipif(
    not all(map(shutil.which, ["avifdec", "heif-convert", "identify"])), reason="needs ImageMagick, libavif and libheif"
)
def test_every_format_matches_an_independent_decoder(tmp_path):
    source = get_real_data_path("formats")
    records = [record for _, record in read_records(convert_quietly(source, max_rejected=1, encoding="raw"))]
    assert len(records) > 200
    for record in records:
        expected = decode_with_external_programs(source / record.id, tmp_path)
        max_mean_difference = 3 if "lab" in record.id.lower() else 1
        assert record.image.shape == expected.shape, record.id
        assert np.abs(record.image - expected).mean() <= max_mean_difference, record.id
