"""The `Source` whose images are records of TFRecord files."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from posixpath import basename

import numpy as np

from beam_jobs.annotations.context import AnnotationFiles
from beam_jobs.diagnostics import Diagnostics
from beam_jobs.executor import map_in_workers
from beam_jobs.sample_table import SampleTable, split_by_cost
from beam_jobs.source_scan import PixelFormat, SourceScan
from beam_jobs.sources.arrays.source import check_storable, get_array_pixel_format
from beam_jobs.sources.base import ImageData, Source
from beam_jobs.sources.tfrecords import keys
from beam_jobs.sources.tfrecords.image_field import ImageField, get_image_bytes
from beam_jobs.sources.tfrecords.record_parser import RecordFileSet, RecordParser
from beam_jobs.sources.tfrecords.record_table import (
    KeySelection,
    RecordTable,
    create_changed_file_error,
    hash_bytes,
    scan_file,
)
from schemas import concurrency, tfrecord
from schemas.errors import BadImage
from schemas.example import Example
from schemas.storage import files

_OPENING_COST_BYTES = 2 << 10
_VALUE_RANGE_BATCH_BYTES = 16 << 20


@dataclass(frozen=True)
class TfrecordSource(Source):
    root: str
    file_set: RecordFileSet
    image_field: ImageField
    parser: RecordParser
    diagnostics: Diagnostics  # from detecting the source

    def scan_samples(self, annotation_files: AnnotationFiles) -> SourceScan:
        table = self._scan_files()
        diagnostics = self.diagnostics + Diagnostics(rejected=tuple(table.rejected))
        scan = SourceScan(table.samples, self._get_pixel_format(table), diagnostics)
        return self.parser.parse_records(scan, table, self.file_set, annotation_files)

    def _scan_files(self) -> RecordTable:
        record_files = self.file_set.record_files
        scan_one_file = functools.partial(self._scan_file, self.parser.select_keys())
        file_indices = range(len(record_files))
        if files.is_remote(self.root):  # threads hide an object store's latency, on a cluster too
            thread_pool = concurrency.get_thread_pool(self.parser.settings.workers)
            tables = list(concurrency.map_ordered(thread_pool, scan_one_file, file_indices))
        else:
            tables = map_in_workers(scan_one_file, file_indices, sum(file.size for file in record_files))
        return RecordTable.concatenate_tables(tables)

    def _scan_file(self, selection: KeySelection, file_index: int) -> RecordTable:
        file = self.file_set.record_files[file_index]
        return scan_file(file, file_index, selection, self.parser.metadata.shards.get(basename(file.name)))

    def _get_pixel_format(self, table: RecordTable) -> PixelFormat:
        settings = self.parser.settings
        declared_format = self.parser.metadata.image_format
        layout = self.image_field.raw_layout
        if not layout:
            is_gray = declared_format.shape[2] == 1 or set(table.get_first_present_column(keys.CHANNEL_KEYS)) == {(1,)}
            return PixelFormat(
                is_encoded=True,
                dtype="uint16" if declared_format.dtype == "uint16" else "uint8",
                opening_cost=_OPENING_COST_BYTES,
                color="gray" if is_gray else None,
            )
        source_name = settings.source_path or settings.source
        shape = layout.height or 1, layout.width or 1, layout.channels
        check_storable(source_name, shape, layout.dtype, settings.image_options)
        if declared_format.from_files and layout.dtype == "uint16":
            dtype = "uint8" if settings.encoding == "jpeg" else layout.dtype
            return PixelFormat(is_encoded=False, dtype=dtype, intensity_range=(0, 65535), decoded_from_files=True)
        pixel_format = get_array_pixel_format(
            source_name,
            layout.dtype,
            settings.image_options,
            lambda: declared_format.value_range or self._compute_value_range(table.samples),
        )
        return replace(pixel_format, decoded_from_files=declared_format.from_files)

    def _compute_value_range(self, samples: SampleTable) -> tuple[float, float]:
        """Returns the lowest and the highest raw pixel value, ignoring images that will be rejected."""
        min_value = np.inf
        max_value = -np.inf
        for batch in split_by_cost(samples.rows["size"], _VALUE_RANGE_BATCH_BYTES):
            for pixels in self.read_images(samples[batch]):
                if isinstance(pixels, np.ndarray) and np.isfinite(pixels).all():
                    min_value = min(min_value, float(pixels.min()))
                    max_value = max(max_value, float(pixels.max()))
        return min_value, max_value

    def read_images(self, samples: SampleTable) -> Iterable[ImageData]:
        # `map_paths` reads concurrently if the path is in an object store, so each record gets a path of its own.
        locations = {
            f"{self.file_set.record_files[file_index].path}@{offset}": (file_index, offset, size, image_hash)
            for file_index, offset, size, image_hash in samples.rows[
                ["file_index", "offset", "size", "version_hash"]
            ].tolist()
        }
        return files.map_paths(lambda path: self._read_image(*locations[path]), list(locations))

    def _read_image(self, file_index: int, offset: int, size: int, image_hash: int) -> ImageData:
        """The scan has checked the record's CRC, so the image's hash suffices to detect a change since then."""
        file = self.file_set.record_files[file_index]
        payload_size = size - tfrecord.HEADER_BYTES - tfrecord.FOOTER_BYTES
        record = Example.from_bytes(files.read_bytes(file.path, offset + tfrecord.HEADER_BYTES, payload_size))
        data = get_image_bytes(record, self.image_field.key)
        if not data or hash_bytes(data) != image_hash:
            raise create_changed_file_error(file.name)
        if not self.image_field.raw_layout:
            return data
        try:
            return self.image_field.raw_layout.decode_pixels(record, self.image_field.key, data)
        except BadImage as error:
            return error

    def relocate_paths(self, relocate_path: Callable[[str], str]) -> TfrecordSource:
        """Workers on other machines read an object store's files in place, and not this machine's downloads."""
        old_files = self.file_set
        new_root = relocate_path(self.root)
        is_single_file = files.join_path(self.root, old_files.record_files[0].name) == self.parser.settings.source_path

        def relocate_file(name: str, path: str) -> str:
            """A directory is shared as a whole. A single file is shared by itself, as is each class list beside it."""
            is_in_shared_directory = path == files.join_path(self.root, name) and not is_single_file
            return files.join_path(new_root, name) if is_in_shared_directory else relocate_path(path)

        file_set = RecordFileSet(
            root=new_root,
            metadata_directory=new_root + old_files.metadata_directory.removeprefix(self.root),
            record_files=[
                replace(file, path=file.download_url or relocate_file(file.name, file.path), download_url=None)
                for file in old_files.record_files
            ],
            class_list_paths={name: relocate_file(name, path) for name, path in old_files.class_list_paths.items()},
        )
        return replace(self, root=new_root, file_set=file_set)
