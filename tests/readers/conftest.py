"""Datasets that the reader tests share. Each fixture returns the dataset's directory, and tests must not modify it."""

import pytest

from tests.helpers import convert_quietly, make_image, write_cifar, write_tree
from tests.readers.shapes import convert_shapes_dataset


@pytest.fixture(scope="session")
def uniform(tmp_path_factory):
    """100 train and 25 validation JPEGs of 12 x 16 pixels, in two classes."""
    root = tmp_path_factory.mktemp("uniform")
    source = write_tree(root / "src", *(f"{'cat' if index < 50 else 'dog'}/{index}.jpg" for index in range(125)))
    return convert_quietly(source, size="12x16", validation=0.2, shards=3, output=root / "out")["output"]


@pytest.fixture(scope="session")
def varied(tmp_path_factory):
    """20 JPEGs and PNGs of different sizes. Their source is the sibling directory `src`."""
    root = tmp_path_factory.mktemp("varied")
    files = {}
    for index in range(20):
        size = (40 + 9 * index, 200 - 7 * index)
        files[f"{index % 3}/{index}"] = make_image(index, size, "PNG" if index % 2 else "JPEG")
    return convert_quietly(write_tree(root / "src", files), shards=2, output=root / "out")["output"]


@pytest.fixture(scope="session")
def raw(tmp_path_factory):
    """1,500 train and 10 test records of raw CIFAR pixels, so that each train shard has several blocks."""
    root = tmp_path_factory.mktemp("raw")
    write_cifar(root / "src", [("data_batch_1.bin", 1500), ("test_batch.bin", 10)])
    return convert_quietly(root / "src", shards=2, output=root / "out")["output"]


@pytest.fixture(scope="session")
def masks(tmp_path_factory):
    """A segmentation dataset of 24 images of different sizes."""
    return convert_shapes_dataset(tmp_path_factory.mktemp("masks"), "masks")


@pytest.fixture(scope="session")
def boxes(tmp_path_factory):
    """A detection dataset of 24 images of different sizes."""
    return convert_shapes_dataset(tmp_path_factory.mktemp("boxes"), "boxes")


@pytest.fixture(scope="session")
def tags(tmp_path_factory):
    """A multi-label dataset in which the labels of image n are its divisors among 2, 3 and 5."""
    return _convert_table(tmp_path_factory.mktemp("tags"), multi_label=True, label_column="tags")


@pytest.fixture(scope="session")
def numbers(tmp_path_factory):
    """A regression dataset in which the targets of image n are n / 2 and -n."""
    return _convert_table(tmp_path_factory.mktemp("numbers"), target=["half", "minus"])


def _convert_table(root, **options):
    """Converts 12 train images and an unlabelled test image, all with the columns `age` and `site`."""
    train_rows = ["file,tags,half,minus,age,site"]
    for index in range(12):
        divisor_tags = "|".join(f"by{divisor}" for divisor in (2, 3, 5) if index % divisor == 0)
        train_rows.append(f"{index}.jpg,{divisor_tags},{index / 2},{-index},{20 + index},s{index}")
    tables = {"train.csv": "\n".join(train_rows), "test.csv": "file,age,site\nt.jpg,99,far"}
    write_tree(root, tables)
    source = write_tree(root / "src", *(f"train/{index}.jpg" for index in range(12)), "test/t.jpg")
    table_paths = [root / name for name in tables]
    return convert_quietly(source, labels=table_paths, columns="age,site", output=root / "out", **options)["output"]
