"""Parses NumPy's `.npz` and `.npy` files. Uncompressed arrays are read in place, and the others are extracted once."""

import io
import math
import os
import shutil
import struct
import tokenize
import zipfile
from concurrent.futures import ThreadPoolExecutor
from typing import IO, NamedTuple

import numpy as np

from beam_jobs.sources import archive
from beam_jobs.sources.arrays.model import ArrayContext, ArrayDataset, ArrayView
from beam_jobs.sources.arrays.pairing import NamedArray, pair_arrays
from beam_jobs.sources.arrays.safe_pickle import read_pickled_arrays
from schemas import concurrency
from schemas.errors import TfshardError
from schemas.storage import files

_NPY_SIGNATURE = b"\x93NUMPY"
# The header of a .npy file is a Python literal, so damage also raises the errors of Python's parser.
_CORRUPTION_ERRORS = (*archive.CORRUPTION_ERRORS, SyntaxError, TypeError, tokenize.TokenError, struct.error)
# The fixed part of a zip member's local header ends with the lengths of the name and the extra field that follow it.
_ZIP_HEADER_BYTES = 30
_ZIP_LENGTHS_OFFSET = 26


class NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype
    data_offset: int

    @classmethod
    def from_file(cls, file: IO[bytes]) -> NpyHeader:
        """Reads the header at the position of `file`."""
        if np.lib.format.read_magic(file) == (1, 0):
            shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, fortran_order, dtype = np.lib.format.read_array_header_2_0(file)
        if min(shape, default=0) < 0:
            raise ValueError(f"it has the shape {shape}")
        return cls(shape, fortran_order, dtype, file.tell())

    @property
    def end_offset(self) -> int:
        return self.data_offset + math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_numeric(self) -> bool:
        return self.dtype.kind in "biu" or self.dtype.name in ("float16", "float32", "float64")


class _ByteRange(NamedTuple):
    """The location of uncompressed `.npy` content in a local file."""

    path: str
    offset: int
    size: int


def parse_npy_header(data: bytes) -> NpyHeader | None:
    """Returns the header at the start of `data`, or None if `data` does not start with a valid one."""
    try:
        return NpyHeader.from_file(io.BytesIO(data))
    except _CORRUPTION_ERRORS:
        return None


def is_numpy_file(name: str, head: bytes) -> bool:
    """Accepts `.npy` content, the `.npz` suffix, and a zip file whose first member is a top-level `.npy` file."""
    if head.startswith(_NPY_SIGNATURE) or name.lower().endswith(".npz"):
        return True
    if not head.startswith(b"PK\3\4"):
        return False
    name_length = int.from_bytes(head[_ZIP_LENGTHS_OFFSET : _ZIP_LENGTHS_OFFSET + 2], "little")
    member_name = head[_ZIP_HEADER_BYTES : _ZIP_HEADER_BYTES + name_length]
    return member_name.endswith(b".npy") and b"/" not in member_name


def parse_numpy_files(names: list[str], context: ArrayContext) -> ArrayDataset:
    arrays = []
    for name in names:
        try:
            arrays += _parse_numpy_file(name, context)
        except _CORRUPTION_ERRORS as error:
            raise TfshardError(
                f"{context.use_file(name)} is damaged or truncated ({error}). Download or save it again.",
                "damaged_array_file",
            ) from None
    return pair_arrays(arrays, context, "NumPy arrays")


def _parse_numpy_file(name: str, context: ArrayContext) -> list[NamedArray]:
    local_path = context.fetch_file(name)
    file_size = os.path.getsize(local_path)
    if files.read_bytes(local_path, 0, len(_NPY_SIGNATURE)) == _NPY_SIGNATURE:
        return [NamedArray(name, "", _parse_array(_ByteRange(local_path, 0, file_size), context))]

    with zipfile.ZipFile(local_path) as zip_file:
        members = [member for member in zip_file.infolist() if member.filename.endswith(".npy")]
        archive.check_expansion(context.use_file(name), file_size, sum(member.file_size for member in members))
        # With a pool of its own, no extraction is still running when an error propagates.
        with ThreadPoolExecutor(concurrency.count_usable_cores()) as pool:
            futures = [
                pool.submit(_extract_member, zip_file, member, local_path, context.allocate_scratch_path())
                for member in members
            ]
            byte_ranges = [concurrency.wait_for_result(future) for future in futures]
    return [
        NamedArray(name, member.filename.removesuffix(".npy"), _parse_array(byte_range, context))
        for member, byte_range in zip(members, byte_ranges, strict=True)
    ]


def _extract_member(zip_file: zipfile.ZipFile, member: zipfile.ZipInfo, zip_path: str, scratch_path: str) -> _ByteRange:
    """Decompresses `member` to `scratch_path`, or locates it in `zip_path` if it is uncompressed.

    The member is read to its end in both cases, which verifies its CRC.
    """
    is_compressed = member.compress_type != zipfile.ZIP_STORED
    output_path = scratch_path if is_compressed else os.devnull
    with archive.open_zip_member(zip_file, member) as content, open(output_path, "wb") as output_file:
        shutil.copyfileobj(content, output_file, archive.COPY_BUFFER_BYTES)
        if content.tell() != member.file_size:
            raise ValueError(f"{member.filename} is shorter than its declared size")
    if is_compressed:
        return _ByteRange(scratch_path, 0, member.file_size)
    length_fields = files.read_bytes(zip_path, member.header_offset + _ZIP_LENGTHS_OFFSET, 4)
    name_length, extra_length = struct.unpack("<HH", length_fields)
    data_offset = member.header_offset + _ZIP_HEADER_BYTES + name_length + extra_length
    return _ByteRange(zip_path, data_offset, member.file_size)


def _parse_array(byte_range: _ByteRange, context: ArrayContext) -> ArrayView | None:
    """Returns a view of `.npy` content, or None if its elements are neither numbers nor text."""
    with open(byte_range.path, "rb") as file:
        file.seek(byte_range.offset)
        header = NpyHeader.from_file(file)
        if header.dtype.kind == "O":  # pickled objects, such as string labels from pandas
            try:
                return context.save_array(read_pickled_arrays(file, byte_range.path)[""])
            except TfshardError, KeyError:
                return None
    if header.end_offset > byte_range.offset + byte_range.size:
        raise ValueError(f"it is too short for an array of shape {header.shape}")
    is_text = header.dtype.kind in "SU" and header.dtype.itemsize > 0
    if not (header.is_numeric or is_text):
        return None
    return ArrayView.from_contiguous(
        byte_range.path, header.data_offset, header.dtype, header.shape, header.fortran_order
    )
