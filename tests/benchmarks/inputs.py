"""The inputs that the suites share. Each is built from real photos on first use, and then cached on disk."""

import gzip
import io
import itertools
import os
import shutil
import struct
import subprocess
import sys
import tarfile
from functools import partial

import numpy as np
from PIL import Image

from beam_jobs.sources.catalog import entries
from tests.helpers import write_tree

CIFAR_FILE_NAMES = [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]
CIFAR_RECORD_COUNT = 60_000
CIFAR_RECORD_BYTES = 1 + 3 * 32 * 32  # the label, then one plane for each channel


def list_jpegs(directory):
    paths = sorted(path for path in directory.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not paths:
        sys.exit(f"{directory} contains no JPEG files.")
    return paths


def warm_file_cache(path):
    """Reads every file below `path`, so that the first timed command does not pay for the disk. Returns `path`."""
    subprocess.run(["find", path, "-type", "f", "-exec", "cat", "{}", "+"], stdout=subprocess.DEVNULL, check=True)
    return path


def write_unique_copies(photos, count, directory, get_class_name):
    """Writes `count` files, cycling through `photos`. Each gets its own JPEG comment, so that no two are equal."""
    for index, photo in zip(range(count), itertools.cycle(photos)):
        data = photo.read_bytes()
        comment_segment = b"\xff\xfe\x00\x0a%08d" % index
        first_segment_end = 4 + int.from_bytes(data[4:6])
        content = data[:first_segment_end] + comment_segment + data[first_segment_end:]
        write_tree(directory, {f"{get_class_name(index, photo)}/{index:06d}.jpg": content})


def cut_cifar_tiles(photo):
    """Returns 56 tiles of 32 x 32 pixels, each flattened in CIFAR's planar order."""
    pixels = np.array(Image.open(photo).convert("RGB").resize((256, 224)))
    return pixels.reshape(7, 32, 8, 32, 3).transpose(0, 2, 4, 1, 3).reshape(-1, 3 * 32 * 32)


class Inputs:
    """Maps the name of an input to its path, as in `inputs["flowers.zip"]`."""

    def __init__(self, directory, photo_directory, camera_directory):
        self._directory = directory
        self._photo_directory = photo_directory
        self._camera_directory = camera_directory
        self._writers = {
            "download": self._download_flowers,
            "flowers": partial(self._write_flowers, count=3_670),
            "flowers10x": partial(self._write_flowers, count=36_700),
            "camera": self._write_camera_photos,
            "png": self._write_pngs,
            "classes": partial(self._write_regrouped_flowers, class_count=1000),
            "fifty": partial(self._write_regrouped_flowers, class_count=5, max_count=50),
            "flowers.zip": self._write_zip,
            "flowers.tgz": self._write_tgz,
            "cifar": self._write_cifar,
            "cifar10x": self._write_tenfold_cifar,
            "tiny": partial(self._write_tiny_jpegs, count=100_000),
            "tiny600k": partial(self._write_tiny_jpegs, count=600_000),
            "million": partial(self._write_tiny_jpegs, count=1_000_000),
            "stored.npz": partial(self._write_npz, save=np.savez),
            "compressed.npz": partial(self._write_npz, save=np.savez_compressed),
            "huge.npz": partial(self._write_npz, save=np.savez, repeat_count=22),
            "idx": self._write_idx,
        }

    def __getitem__(self, name):
        return warm_file_cache(self.build_once(name, self._writers[name]))

    def build_once(self, name, write_input):
        """Returns the path of the input `name`. If it is not cached, `write_input(path)` must first create it."""
        path = self._directory / name
        if not path.exists():
            self._directory.mkdir(parents=True, exist_ok=True)
            partial_path = self._directory / f"partial-{os.getpid()}-{name}"
            write_input(partial_path)
            partial_path.rename(path)
        return path

    def is_available(self, name):
        return name != "camera" or bool(self._camera_directory) or (self._directory / name).exists()

    def list_original_photos(self):
        return list_jpegs(self._photo_directory or self["download"])

    def _list_flowers(self):
        return sorted(self["flowers"].glob("*/*"))

    def _download_flowers(self, path):
        archive_path, _ = entries.fetch_dataset("flowers", str(self._directory), quiet=False)
        with tarfile.open(archive_path) as archive:
            archive.extractall(path, filter="data")

    def _write_flowers(self, path, count):
        write_unique_copies(self.list_original_photos(), count, path, lambda index, photo: photo.parent.name)

    def _write_camera_photos(self, path):
        write_unique_copies(list_jpegs(self._camera_directory), 400, path, lambda index, photo: f"class{index % 3}")

    def _write_pngs(self, path):
        for photo in self._list_flowers()[::3]:
            class_directory = path / photo.parent.name
            class_directory.mkdir(parents=True, exist_ok=True)
            Image.open(photo).save(class_directory / f"{photo.stem}.png")

    def _write_regrouped_flowers(self, path, class_count, max_count=None):
        for index, photo in enumerate(self._list_flowers()[:max_count]):
            write_tree(path, {f"{index % class_count}/{photo.name}": photo.read_bytes()})

    def _write_zip(self, path):
        shutil.make_archive(path.with_suffix(""), "zip", self["flowers"])

    def _write_tgz(self, path):
        shutil.move(shutil.make_archive(path, "gztar", self["flowers"]), path)

    def _write_cifar(self, path):
        """Writes tiles of the photos, with random labels, in the binary layout of CIFAR-10."""
        rng = np.random.default_rng(0)
        photos = itertools.islice(itertools.cycle(self.list_original_photos()), 1100)
        tiles = np.concatenate([cut_cifar_tiles(photo) for photo in photos])
        pixels = rng.permutation(tiles)[:CIFAR_RECORD_COUNT]
        labels = rng.integers(0, 10, (CIFAR_RECORD_COUNT, 1), np.uint8)
        batches = np.split(np.hstack([labels, pixels]), len(CIFAR_FILE_NAMES))
        for name, batch in zip(CIFAR_FILE_NAMES, batches, strict=True):
            write_tree(path, {name: batch.tobytes()})
        write_tree(path, {"batches.meta.txt": "".join(f"class{index}\n" for index in range(10))})

    def _write_tenfold_cifar(self, path):
        """Writes ten copies of each record, which differ in their first pixel."""
        cifar_directory = self["cifar"]
        write_tree(path, {"batches.meta.txt": (cifar_directory / "batches.meta.txt").read_text()})
        for name in CIFAR_FILE_NAMES:
            records = np.fromfile(cifar_directory / name, np.uint8).reshape(-1, CIFAR_RECORD_BYTES)
            copies = np.tile(records, (10, 1))
            copies[:, 1] = np.arange(len(copies)) // len(records)
            copies.tofile(path / name)

    def _read_cifar(self):
        """Returns the images, in NHWC order, and the labels."""
        data = np.concatenate([np.fromfile(path, np.uint8) for path in sorted(self["cifar"].glob("*.bin"))])
        records = data.reshape(-1, CIFAR_RECORD_BYTES)
        images = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1).copy()
        return images, records[:, 0]

    def _write_tiny_jpegs(self, path, count):
        images, _ = self._read_cifar()
        jpegs = []
        for pixels in images[:5000]:
            buffer = io.BytesIO()
            Image.fromarray(pixels).save(buffer, "JPEG")
            jpegs.append(buffer.getvalue())
        for label in range(10):
            write_tree(path, {f"{label}/{index}.jpg": jpegs[index % len(jpegs)] for index in range(label, count, 10)})

    def _write_npz(self, path, save, repeat_count=1):
        images, labels = self._read_cifar()
        save(path, np.tile(images, (repeat_count, 1, 1, 1)), np.tile(labels, repeat_count))

    def _write_idx(self, path):
        """Writes the center of each CIFAR image's green channel in the format of MNIST."""
        images, labels = self._read_cifar()
        image_data = struct.pack(">4I", 0x803, len(labels), 28, 28) + images[:, 2:30, 2:30, 1].tobytes()
        label_data = struct.pack(">2I", 0x801, len(labels)) + labels.tobytes()
        write_tree(path, {"train-images-idx3-ubyte.gz": gzip.compress(image_data, 6)})
        write_tree(path, {"train-labels-idx1-ubyte.gz": gzip.compress(label_data, 6)})
