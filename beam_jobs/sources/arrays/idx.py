"""Parses MNIST's idx files, plain or gzipped. A file has a type code, the dimensions and then big-endian values."""

import gzip
import math
import os
import re
import struct
import zlib
from contextlib import suppress

import numpy as np

from beam_jobs.diagnostics import Diagnostics
from beam_jobs.sources import archive
from beam_jobs.sources.arrays.model import ArrayContext, ArrayDataset, ArrayView
from beam_jobs.sources.arrays.pairing import NamedArray, pair_arrays
from schemas.errors import TfshardError
from schemas.storage import files

_DTYPES_BY_TYPE_CODE = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
# Two zero bytes, the type code, a rank from 1 to 4, and the high byte of the first dimension.
_HEADER_PATTERN = re.compile(rb"\0\0[\x08\x09\x0b-\x0e][\x01-\x04]\0")
_GZIP_WBITS = 16 + zlib.MAX_WBITS


def is_idx_file(name: str, head: bytes) -> bool:
    """A `.bin` file is never idx: it is a CIFAR batch, which may start with any bytes."""
    if head.startswith(archive.GZIP_SIGNATURE):
        with suppress(zlib.error):
            head = zlib.decompressobj(_GZIP_WBITS).decompress(head, 8)
    return not name.lower().endswith(".bin") and _HEADER_PATTERN.match(head) is not None


def parse_idx_files(names: list[str], context: ArrayContext) -> ArrayDataset:
    # If the source is a single file of images, its labels are in the sibling file that MNIST's naming implies.
    label_file_names = {name.replace("images", "labels").replace("idx3", "idx1") for name in names}
    arrays = []
    duplicate_names = []
    first_views: dict[str, ArrayView] = {}
    for name in sorted({*names, *label_file_names.intersection(context.file_names)}):
        view = _parse_idx_file(name, context)
        # Extraction often leaves the .gz file beside the plain file, or puts the file in a directory of the same name.
        canonical_name = os.path.basename(name).removesuffix(".gz").replace(".", "-")
        first_view = first_views.setdefault(canonical_name, view)
        if first_view is not view and np.array_equal(first_view.map_array(), view.map_array()):
            duplicate_names.append(name)
        else:
            arrays.append(NamedArray(name, "", view))
    diagnostics = Diagnostics.from_ignored_paths({"second copy of an array": duplicate_names})
    return pair_arrays(arrays, context, "idx files").with_diagnostics(diagnostics)


def _parse_idx_file(name: str, context: ArrayContext) -> ArrayView:
    """Returns a view of the file's values. A gzipped file is decompressed into a scratch file."""
    path = context.use_file(name)
    local_path = context.fetch_file(name)
    is_gzipped = files.read_bytes(local_path, 0, 2) == archive.GZIP_SIGNATURE
    try:
        with gzip.open(local_path) if is_gzipped else open(local_path, "rb") as file:
            _, type_code, rank = struct.unpack(">HBB", file.read(4))
            shape = struct.unpack(f">{rank}I", file.read(4 * rank))
            dtype = np.dtype(_DTYPES_BY_TYPE_CODE[type_code])
            expected_size = math.prod(shape) * dtype.itemsize
            if is_gzipped:
                archive.check_expansion(path, os.path.getsize(local_path), expected_size)
                view = ArrayView.from_contiguous(context.allocate_scratch_path(), 0, dtype, shape)
                with open(view.path, "wb") as scratch_file:
                    while scratch_file.tell() <= expected_size and (data := file.read(archive.COPY_BUFFER_BYTES)):
                        scratch_file.write(data)
            else:
                view = ArrayView.from_contiguous(local_path, file.tell(), dtype, shape)
    except (EOFError, KeyError, struct.error, zlib.error, gzip.BadGzipFile) as error:
        raise TfshardError(
            f"{path} is damaged or truncated ({error}). Download it again.", "damaged_array_file"
        ) from None
    actual_size = os.path.getsize(view.path) - view.offset
    if actual_size != expected_size or not expected_size:
        raise TfshardError(
            f"{path} has {actual_size:,} bytes of values, which do not match its shape {shape}. Download it again.",
            "damaged_array_file",
        )
    return view
