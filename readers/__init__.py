"""Reads tfshard datasets. The import loads neither TensorFlow nor Beam; `load` imports TensorFlow when called."""

from readers.dataset import Info, info
from readers.inspection.inspect_dataset import inspect
from readers.inspection.verification import verify
from readers.loading import cifar10, cifar100, fashion_mnist, flowers, load, mnist, sample
from readers.numpy_reader import Record, Records, ids, preprocess, records
from readers.visualization import show
from schemas.errors import BadImage, DatasetError, UsageError

__all__ = [
    "BadImage",
    "DatasetError",
    "Info",
    "Record",
    "Records",
    "UsageError",
    "cifar10",
    "cifar100",
    "fashion_mnist",
    "flowers",
    "ids",
    "info",
    "inspect",
    "load",
    "mnist",
    "preprocess",
    "records",
    "sample",
    "show",
    "verify",
]
