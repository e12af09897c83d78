"""Zip and tar archives as sources."""

import gzip
import io
import os
import shutil
import tarfile
import warnings
import zipfile
from typing import NamedTuple

import pytest

from schemas.errors import RejectionCode
from tests.beam_jobs.scan_helpers import get_scan_error, scan_labels
from tests.helpers import (
    convert_quietly,
    get_convert_error,
    get_ignored_counts,
    make_image,
    read_files,
    read_labels,
    read_records,
    read_rejection_codes,
    write_cifar,
    write_pets,
    write_tree,
)

ARCHIVE_FORMATS = ["zip", "tar", "gztar"]
PARENT_PREFIX = "../" * 4  # from the extraction directory to the parent of the output directory


class Link(NamedTuple):
    target: str
    member_type: bytes = tarfile.SYMTYPE


def write_tar(path, members):
    """Writes a tar with `cat/1.jpg` and then `members`, which maps each name to bytes or a `Link`."""
    with tarfile.open(path, "w") as archive:
        for name, content in [("cat/1.jpg", make_image()), *members.items()]:
            member = tarfile.TarInfo(name)
            if isinstance(content, Link):
                member.type = content.member_type
                member.linkname = content.target
                archive.addfile(member)
            else:
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return path


def write_20_image_tar(path):
    """Returns the offset of each member's header."""
    write_tar(path, {f"dog/{index}.jpg": make_image(index) for index in range(19)})
    with tarfile.open(path) as archive:
        return [member.offset for member in archive]


def encode_zip(*members):
    """Returns a zip file of `(name, content)` pairs, in which names may repeat."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive, warnings.catch_warnings(action="ignore"):
        for name, content in members:
            archive.writestr(name, content)
    return buffer.getvalue()


def write_zip(directory, data):
    return write_tree(directory, {"a.zip": data}) / "a.zip"


@pytest.mark.parametrize("archive_format", ARCHIVE_FORMATS)
@pytest.mark.parametrize("write_source", [write_pets, write_cifar])
def test_archive_gives_the_same_shards_as_its_directory(tmp_path, archive_format, write_source):
    write_source(tmp_path / "data")
    archive_path = shutil.make_archive(tmp_path / "data", archive_format, tmp_path, "data")
    archive_output = tmp_path / "from_archive"
    directory_output = tmp_path / "from_directory"
    report = convert_quietly(archive_path, output=archive_output)
    convert_quietly(tmp_path / "data", output=directory_output)
    assert report["name"] == "data"
    assert read_files(archive_output, "*.tfrecord*") == read_files(directory_output, "*.tfrecord*")
    assert not (archive_output / ".tfshard-staging").exists()
    assert convert_quietly(archive_path, output=archive_output)["status"] == "up to date"


@pytest.mark.parametrize(
    "case", ["parent-path", "absolute-symlink", "hard-link", "symlink-through-symlink", "member-below-symlink"]
)
def test_tar_member_cannot_escape_the_output_directory(tmp_path, case):
    write_tree(tmp_path, "secret/1.jpg")
    members = {
        "parent-path": {PARENT_PREFIX + "escaped": b"x"},
        "absolute-symlink": {"dog": Link(str(tmp_path / "secret"))},
        "hard-link": {"dog/1.jpg": Link(PARENT_PREFIX + "secret/1.jpg", tarfile.LNKTYPE)},
        "symlink-through-symlink": {"a": Link("."), "dog": Link("a/../x")},
        "member-below-symlink": {"a": Link(str(tmp_path)), "a/escaped": Link("x")},
    }[case]
    error = get_convert_error(write_tar(tmp_path / "bad.tar", members), output=tmp_path / "out")
    assert error.code == ("member_name_collision" if case == "member-below-symlink" else "member_outside_archive")
    assert sorted(os.listdir(tmp_path)) == ["bad.tar", "secret"]


def test_zip_member_cannot_escape_the_output_directory(tmp_path):
    path = write_zip(tmp_path, encode_zip((PARENT_PREFIX + "escaped", "x")))
    assert get_convert_error(path, output=tmp_path / "out").code == "member_outside_archive"
    assert os.listdir(tmp_path) == ["a.zip"]


def test_links_inside_an_archive_are_resolved_without_symlink_support(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "symlink")
    targets = {"emu": "dog/", "dog/1.jpg": "../cat/./1.jpg", "fox/1.jpg": "../emu/1.jpg", "fox/gone.jpg": "none"}
    circular_targets = {"cat/up": "..", "cat/a": "b", "cat/b": "a", "dog/self": "../emu"}
    members = {name: Link(target) for name, target in (targets | circular_targets).items()}
    members["dog/2.jpg"] = Link("cat/1.jpg", tarfile.LNKTYPE)

    report = convert_quietly(write_tar(tmp_path / "a.tar", members), max_rejected=0.5)
    assert sorted(read_labels(report)) == ["cat/1.jpg", "dog/1.jpg", "dog/2.jpg", "emu/1.jpg", "emu/2.jpg", "fox/1.jpg"]
    assert len({record.image.tobytes() for _, record in read_records(report)}) == 1
    assert read_rejection_codes(report) == {"fox/gone.jpg": RejectionCode.EMPTY_FILE}
    assert get_ignored_counts(report) == {"not an image": 5}


@pytest.mark.parametrize("archive_format", ARCHIVE_FORMATS)
def test_truncated_archive_is_refused(tmp_path, archive_format):
    path = shutil.make_archive(tmp_path / "pets", archive_format, write_pets(tmp_path / "source"))
    if archive_format == "tar":
        with tarfile.open(path) as archive:
            truncated_size = archive.getmembers()[-1].offset  # between two members
    else:
        truncated_size = os.path.getsize(path) - 6
    os.truncate(path, truncated_size)
    assert get_convert_error(path).code == "damaged_archive"


@pytest.mark.parametrize("damage", ["zeroed-header", "zeroed-member", "zeroed-tail", "concatenated"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_tar_with_hidden_members_is_refused(tmp_path, damage, compress):
    path = tmp_path / "a.tar"
    offsets = write_20_image_tar(path)
    data = bytearray(path.read_bytes())
    path.write_bytes(compress(data))
    assert len(scan_labels(path).labels) == 20

    if damage == "concatenated":
        data += write_tar(tmp_path / "b.tar", {"emu/1.jpg": b""}).read_bytes()
    else:
        start = offsets[9]
        end = {"zeroed-header": start + 512, "zeroed-member": offsets[10], "zeroed-tail": len(data)}[damage]
        data[start:end] = bytes(end - start)
    path.write_bytes(compress(data))
    assert get_scan_error(path).code == "damaged_archive"


@pytest.mark.parametrize("blocking_factor", [1, 33, 64, 126, 200, 2048])
def test_tar_padding_is_distinguished_from_missing_members(tmp_path, blocking_factor):
    path = tmp_path / "a.tar"
    offsets = write_20_image_tar(path)
    data = path.read_bytes().rstrip(b"\0")
    data += bytes(-len(data) % 512 + 1024)  # completes the last block, and adds the end-of-archive marker
    path.write_bytes(data + bytes(-len(data) % (blocking_factor * 512)))
    assert len(scan_labels(path).labels) == 20

    path.write_bytes(data[: offsets[9] + 600].ljust(len(data), b"\0"))  # an interrupted, preallocated download
    assert get_scan_error(path).code == "damaged_archive"


def test_zip_with_incomplete_central_directory_is_refused(tmp_path):
    data = encode_zip(("a/1.jpg", "1"), ("b/2.jpg", "2"))
    last_entry_offset = data.rindex(b"PK\1\2")
    end_record = bytearray(data[data.rindex(b"PK\5\6") :])
    end_record[12:16] = (last_entry_offset - data.index(b"PK\1\2")).to_bytes(4, "little")  # the directory's size
    error = get_scan_error(write_zip(tmp_path, data[:last_entry_offset] + end_record))
    assert error.code == "damaged_archive"
    assert "1 of 2" in str(error)


def test_concatenated_zips_are_refused(tmp_path):
    data = encode_zip(("a/1.jpg", "1"), ("b/2.jpg", "2")) + encode_zip(("c/3.jpg", "3"))
    assert get_scan_error(write_zip(tmp_path, data)).code == "damaged_archive"


@pytest.mark.parametrize("first_name", ["a/1.jpg", "a"], ids=["two-files", "file-and-directory"])
def test_zip_with_colliding_names_is_refused(tmp_path, first_name):
    path = write_zip(tmp_path, encode_zip((first_name, "1"), ("a/1.jpg", "2")))
    assert get_scan_error(path).code == "member_name_collision"


def test_repeated_member_with_identical_content_is_accepted(tmp_path):
    path = write_zip(tmp_path, encode_zip(("a/1.jpg", "1"), ("a/1.jpg", "1")))
    assert len(scan_labels(path).labels) == 1


@pytest.mark.parametrize("member_name", ["cat/1.JPG", "Cat/2.jpg"])
def test_names_that_collide_on_a_case_insensitive_file_system_are_refused(tmp_path, monkeypatch, member_name):
    path = write_tar(tmp_path / "a.tar", {member_name: b"other"})
    assert len(scan_labels(path).labels) == 2

    def make_case_insensitive(function):
        def call_with_lowercase_path(path, *arguments):
            prefix, directory_name, member_path = os.fspath(path).partition("unpacked")
            return function(prefix + directory_name + member_path.lower(), *arguments)

        return call_with_lowercase_path

    monkeypatch.setattr(os, "mkdir", make_case_insensitive(os.mkdir))
    monkeypatch.setattr(os.path, "lexists", make_case_insensitive(os.path.lexists))
    assert get_scan_error(path).code == "member_name_collision"


@pytest.mark.parametrize("archive_format", ["zip", "tar"])
def test_member_names_in_a_code_page_require_text_encoding(tmp_path, archive_format):
    path = tmp_path / f"a.{archive_format}"
    if archive_format == "zip":
        path.write_bytes(encode_zip(("XXXX/1.jpg", ""), ("cat/1.jpg", "")).replace(b"XXXX", "表面".encode("cp932")))
    else:
        with tarfile.open(path, "w", encoding="cp932", format=tarfile.GNU_FORMAT) as archive:
            for name in ("表面/1.jpg", "cat/1.jpg"):
                archive.addfile(tarfile.TarInfo(name))
    error = get_scan_error(path)
    assert error.code == "unknown_text_encoding"
    assert error.interpretations[0].arguments == ["--text-encoding", "cp932"]
    assert scan_labels(path, text_encoding="cp932").classes == ["cat", "表面"]


def test_nested_tars_are_extracted_as_class_directories(tmp_path):
    for name in ("n01", "n02"):
        class_directory = write_tree(tmp_path / name, f"{name}_1.JPEG", f"{name}_2.JPEG")
        shutil.make_archive(tmp_path / "outer" / name, "tar", class_directory)
    report = convert_quietly(shutil.make_archive(tmp_path / "train", "tar", tmp_path / "outer"))
    assert report["classes"] == ["n01", "n02"]
    assert report["class_counts"] == {"train": [2, 2]}
    assert not report["ignored"]


def test_expansion_above_the_limit_is_refused_before_extraction(tmp_path):
    member = tarfile.TarInfo("cat/1.jpg")
    member.size = 3 << 30
    (tmp_path / "bomb.tar").write_bytes(member.tobuf() + bytes(2048))
    assert get_convert_error(tmp_path / "bomb.tar").code == "expansion_limit_exceeded"
