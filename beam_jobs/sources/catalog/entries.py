"""The catalog's datasets: the files that each is downloaded from, and the generator of the synthetic `sample`."""

import io
import math
import os
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from PIL import Image, ImageDraw

from beam_jobs.source_scan import AnnotatedSamples
from beam_jobs.sources.catalog import download
from beam_jobs.sources.catalog.download import PinnedFile
from schemas.errors import TfshardError
from schemas.hashing import Checksum
from schemas.storage import files

_KERAS_URL = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"
_MNIST_URL = "https://storage.googleapis.com/cvdf-datasets/mnist/"
_TORONTO_URL = "https://www.cs.toronto.edu/~kriz/"  # throttled, so it is tried last

# The files of one published form of a dataset, such as CIFAR's binary version or its Python version.
type Distribution = list[PinnedFile]


@dataclass(frozen=True)
class CatalogEntry:
    distributions: list[Distribution]  # the first that is cached is used; if none is, one is downloaded
    image_count: int
    class_count: int
    class_names: Sequence[str] = ()  # for a dataset whose files do not contain them


class LocalDataset(NamedTuple):
    """A catalog dataset on the local disk."""

    path: str
    content_version: str  # a hash that identifies the content


def _pin_single_file(url: str, size: int | None, sha256: str) -> Distribution:
    return [PinnedFile(url, size, sha256)]


def _pin_idx_files(base_url: str, *pins: tuple[int, str]) -> Distribution:
    """`pins` has the size and SHA-256 of the train images, train labels, test images and test labels."""
    names = [f"{split}-{role}-ubyte.gz" for split in ("train", "t10k") for role in ("images-idx3", "labels-idx1")]
    return [PinnedFile(base_url + name, size, sha256) for name, (size, sha256) in zip(names, pins, strict=True)]


ENTRIES = {
    "flowers": CatalogEntry(
        [
            _pin_single_file(
                "https://storage.googleapis.com/download.tensorflow.org/example_images/flower_photos.tgz",
                228813984,
                "4c54ace7911aaffe13a365c34f650e71dd5bf1be0a58b464e5a7183e3e595d9c",
            )
        ],
        image_count=3670,
        class_count=5,
    ),
    "cifar10": CatalogEntry(
        [
            _pin_single_file(
                _TORONTO_URL + "cifar-10-binary.tar.gz",
                170052171,
                "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
            ),
            _pin_single_file(
                _KERAS_URL + "cifar-10-python.tar.gz",
                None,
                "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce",
            ),
        ],
        image_count=60_000,
        class_count=10,
    ),
    "cifar100": CatalogEntry(
        [
            _pin_single_file(
                _TORONTO_URL + "cifar-100-binary.tar.gz",
                168513733,
                "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
            ),
            _pin_single_file(
                _KERAS_URL + "cifar-100-python.tar.gz",
                None,
                "85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7",
            ),
        ],
        image_count=60_000,
        class_count=100,
    ),
    "mnist": CatalogEntry(
        [
            _pin_single_file(
                _KERAS_URL + "mnist.npz", None, "731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1"
            ),
            _pin_idx_files(
                _MNIST_URL,
                (9912422, "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"),
                (28881, "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"),
                (1648877, "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"),
                (4542, "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"),
            ),
        ],
        image_count=70_000,
        class_count=10,
    ),
    "fashion_mnist": CatalogEntry(
        [
            _pin_idx_files(
                _KERAS_URL,
                (26421880, "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84"),
                (29515, "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845"),
                (4422102, "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073"),
                (5148, "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5"),
            )
        ],
        image_count=70_000,
        class_count=10,
        class_names=[
            "T-shirt/top",
            "Trouser",
            "Pullover",
            "Dress",
            "Coat",
            "Sandal",
            "Shirt",
            "Sneaker",
            "Bag",
            "Ankle boot",
        ],
    ),
}


def get_class_names(name: str) -> Sequence[str]:
    """Returns the class names that the catalog supplies for the dataset `name`, which may be any source."""
    return ENTRIES[name].class_names if name in ENTRIES else ()


def get_catalog_notes(name: str, annotated_samples: AnnotatedSamples, is_user_copy: bool) -> tuple[str, ...]:
    """Returns a warning if the dataset `name` is synthetic, or is a copy from `--from` that differs in its counts."""
    if name == "sample":
        return ("sample is synthetic: its images are generated shapes, not photos.",)
    entry = ENTRIES[name]
    image_count = len(annotated_samples.samples) + len(annotated_samples.diagnostics.rejected)
    class_count = len(annotated_samples.schema.target.classes)
    if not is_user_copy or (image_count, class_count) == (entry.image_count, entry.class_count):
        return ()
    return (
        f"This is NOT the catalog's {name}, which has {entry.image_count:,} images in {entry.class_count} classes. "
        f"The copy has {image_count:,} in {class_count:,}. Pass other data as SOURCE, so that it gets its own name.",
    )


def fetch_dataset(name: str, scratch_directory: str, quiet: bool) -> LocalDataset:
    """Finds the catalog dataset `name` in a cache, downloads it, or generates it."""
    directory = files.join_path(scratch_directory, name)
    if name == "sample":
        return _generate_sample_dataset(directory)
    distribution = _find_cached_distribution(name) or _download_distribution(name, quiet)
    paths = [download.fetch_file(pinned_file, quiet) for pinned_file in distribution]
    content_version = distribution[0].sha256
    is_archive = len(distribution) == 1 and not distribution[0].name.endswith(".npz")
    if is_archive:
        return LocalDataset(paths[0], content_version)
    # Splits and ids derive from the names of array files, and other tools rename what they download.
    for pinned_file, path in zip(distribution, paths, strict=True):
        files.copy_file(path, os.path.join(directory, pinned_file.name))
    return LocalDataset(directory, content_version)


def _find_cached_distribution(name: str) -> Distribution | None:
    for distribution in ENTRIES[name].distributions:
        if all(map(download.find_cached_file, distribution)):
            return distribution
    return None


def _download_distribution(name: str, quiet: bool) -> Distribution:
    """Downloads the files of one of the entry's distributions, and returns that distribution.

    It tries throttled servers last, and raises `TfshardError` if every download fails.
    """

    def is_throttled(distribution: Distribution) -> bool:
        return distribution[0].url.startswith(_TORONTO_URL)

    error_lines = []
    for distribution in sorted(ENTRIES[name].distributions, key=is_throttled):
        try:
            for pinned_file in distribution:
                download.fetch_file(pinned_file, quiet)
            return distribution
        except download.DownloadError as error:
            error_lines.append(f"{error}\n")
    raise TfshardError(
        f"{''.join(error_lines)}Run the command again to resume the download, or download it on another machine and "
        f"save it in {download.get_download_directory()}, or specify a copy, archived or extracted:\n"
        f"  make convert DATASET={name} SOURCE=PATH\n  tfshard convert {name} --from PATH",
        "download_failed",
    )


class _Polygon(NamedTuple):
    """The shape that the images of one class of `sample` show."""

    vertex_count: int
    inner_radius: float  # of every second vertex, as a fraction of the radius
    color: tuple[int, int, int]


_SAMPLE_IMAGES_PER_CLASS = 80
_SAMPLE_CLASSES = {
    "blue_square": _Polygon(4, 1.0, (50, 105, 225)),
    "green_triangle": _Polygon(3, 1.0, (45, 170, 85)),
    "purple_hexagon": _Polygon(6, 1.0, (150, 70, 200)),
    "red_circle": _Polygon(48, 1.0, (225, 60, 55)),
    "yellow_star": _Polygon(10, 0.45, (240, 190, 35)),
}
_SUPERSAMPLING_FACTOR = 2  # for antialiased edges


def _generate_sample_dataset(directory: str) -> LocalDataset:
    """Writes JPEG images of colored shapes, which a small model can learn, into one subdirectory for each class."""
    rng = random.Random(0)
    checksum = Checksum()
    for class_name, polygon in _SAMPLE_CLASSES.items():
        for index in range(_SAMPLE_IMAGES_PER_CLASS):
            buffer = io.BytesIO()
            _draw_polygon(polygon, rng).save(buffer, "JPEG", quality=90, subsampling=0)
            path = files.join_path(directory, class_name, f"{index:03d}.jpg")
            files.write_bytes(path, buffer.getvalue(), durable=False)
            checksum.update(buffer.getvalue())
    return LocalDataset(directory, checksum.hexdigest())


def _draw_polygon(polygon: _Polygon, rng: random.Random) -> Image.Image:
    """Returns an image of random size that shows `polygon` at a random position, scale and rotation."""

    def jitter_color(color: tuple[int, ...], max_offset: int) -> tuple[int, ...]:
        return tuple(value + round(rng.uniform(-max_offset, max_offset)) for value in color)

    width = _SUPERSAMPLING_FACTOR * round(rng.uniform(64, 128))
    height = _SUPERSAMPLING_FACTOR * round(rng.uniform(64, 128))
    image = Image.new("RGB", (width, height), jitter_color((225, 225, 225), 22))
    radius = min(width, height) * rng.uniform(0.28, 0.45)
    center_x = rng.uniform(radius, width - radius)
    center_y = rng.uniform(radius, height - radius)
    rotation = rng.uniform(0, math.tau)
    vertices = []
    for index in range(polygon.vertex_count):
        angle = rotation + math.tau * index / polygon.vertex_count
        distance = radius * polygon.inner_radius if index % 2 else radius
        vertices.append((center_x + distance * math.cos(angle), center_y + distance * math.sin(angle)))
    ImageDraw.Draw(image).polygon(vertices, jitter_color(polygon.color, 15))
    return image.reduce(_SUPERSAMPLING_FACTOR)
