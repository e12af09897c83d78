"""Fuzzes our parsers: damaged input gives a result or a `TfshardError`, and never another exception."""

import gzip
import io
import json
import pickle
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given
from hypothesis import strategies as st

import readers
from schemas.errors import BadImage, TfshardError
from schemas.images.options import ImageOptions
from schemas.images.preprocess import preprocess_file
from tests.beam_jobs.scan_helpers import scan_labels
from tests.helpers import convert_quietly, make_image, write_pets, write_tree
from tests.schemas.image_helpers import make_exif


@st.composite
def mutate_bytes(draw, data):
    """A strategy that overwrites, inserts, deletes or truncates bytes of `data`, one to three times."""
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 3))):
        offset = draw(st.integers(0, max(0, len(data) - 1)) | st.integers(0, 200))
        new_bytes = draw(st.binary(max_size=4) | st.sampled_from([b"\xff", b"\0", b'"', b",", b"\n", b"\xff\xd9"]))
        replaced_count = draw(st.sampled_from([len(new_bytes), len(new_bytes), 0, 9, 10**6]))
        data[offset : offset + replaced_count] = new_bytes
    return bytes(data)


def call_or_none(function, *arguments, allowed_error=TfshardError, **options):
    """Returns the function's result, or None if it raises `allowed_error`."""
    try:
        return function(*arguments, **options)
    except allowed_error:
        return None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "valid_file",
    [
        pytest.param(make_image(), id="jpeg"),
        pytest.param(make_image(progressive=True), id="progressive"),
        pytest.param(make_image(exif=make_exif(6)), id="exif"),
        *(pytest.param(make_image(format=format), id=format.lower()) for format in ("PNG", "BMP", "WEBP", "GIF")),
    ],
)
@given(data=st.data())
def test_damaged_image_is_rejected_or_decodes_in_tensorflow(valid_file, data, capfd):
    image_options = ImageOptions(data.draw(st.sampled_from([None, 5])))
    assert preprocess_file(valid_file, image_options)
    damaged_file = data.draw(mutate_bytes(valid_file))
    if image := call_or_none(preprocess_file, damaged_file, image_options, allowed_error=BadImage):
        assert tf.io.decode_image(image.data).shape == image.shape
        assert "jpeg" not in capfd.readouterr().err.lower()


def serialize_arrays(save_function, **arrays):
    file = io.BytesIO()
    save_function(file, **arrays)
    return file.getvalue()


IMAGES = np.zeros((2, 3, 3), np.uint8)
LABELS = np.arange(2)
IDX_FILE = struct.pack(">HBBIII", 0, 8, 3, 2, 3, 3) + bytes(18)
ARRAY_FILES = {
    "a.npz": serialize_arrays(np.savez, x=IMAGES, y=LABELS),
    "b.npz": serialize_arrays(np.savez_compressed, x=IMAGES, y=LABELS),
    "x.npy": serialize_arrays(np.save, arr=IMAGES),
    "images-idx3-ubyte": IDX_FILE,
    "images-idx3-ubyte.gz": gzip.compress(IDX_FILE, mtime=0),
    "data_batch_1": pickle.dumps({"labels": [0], "data": np.zeros((1, 3072), np.uint8)}, 2),
}


def count_samples(path, content):
    """Scans `content` as the file `path`. Returns the number of accepted and rejected samples, or None on an error."""
    path.write_bytes(content)
    scan = call_or_none(scan_labels, path, max_rejected=1)
    return len(scan.labels) + len(scan.rejection_reasons) if scan else None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ARRAY_FILES)
@given(data=st.data())
def test_damaged_array_file_gains_no_samples(tmp_path, name, data):
    valid_count = count_samples(tmp_path / name, ARRAY_FILES[name])
    assert valid_count
    assert count_samples(tmp_path / name, data.draw(mutate_bytes(ARRAY_FILES[name]))) in (None, *range(valid_count + 1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["zip", "tar", "gztar"])
@given(data=st.data())
def test_damaged_archive_loses_no_samples_silently(tmp_path, format, data):
    valid_path = tmp_path / "valid"
    if not valid_path.exists():  # `tmp_path` is shared by all examples
        Path(shutil.make_archive(tmp_path / "pets", format, write_pets(tmp_path / "pets", 1))).rename(valid_path)
    valid_archive = valid_path.read_bytes()
    valid_count = count_samples(tmp_path / format, valid_archive)
    assert valid_count
    assert count_samples(tmp_path / format, data.draw(mutate_bytes(valid_archive))) in (None, valid_count)


@given(table=mutate_bytes(b"title\nfile,label,split\n0.jpg,a,train\n1.jpg,b,train\n2.jpg,a,val\n"))
@example(table=b"0.jpg,a")
def test_damaged_table_accounts_for_every_image(tmp_path, table):
    write_tree(tmp_path, {"table": table, "src/0.jpg": "", "src/1.jpg": "", "src/2.jpg": ""})
    scan = call_or_none(scan_labels, tmp_path / "src", labels=tmp_path / "table", max_rejected=1)
    if table == b"0.jpg,a":
        assert scan
    if scan:
        assert sorted([*scan.labels, *scan.rejection_reasons]) == ["0.jpg", "1.jpg", "2.jpg"]


@given(data=st.data())
def test_changed_manifest_fails_verification(tmp_path, data):
    manifest_path = tmp_path / "out/manifest.json"
    valid_path = tmp_path / "valid"
    if not valid_path.exists():  # `tmp_path` is shared by all examples
        convert_quietly(write_pets(tmp_path / "src", 2), output=tmp_path / "out")
        shutil.copy(manifest_path, valid_path)
    valid_manifest = valid_path.read_bytes()
    damaged_manifest = data.draw(mutate_bytes(valid_manifest))
    manifest_path.write_bytes(damaged_manifest)
    report = call_or_none(readers.verify, tmp_path / "out")
    if report and report["ok"]:
        assert json.loads(damaged_manifest) == json.loads(valid_manifest)
