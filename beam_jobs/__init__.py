"""Converts image directories, archives, arrays and other image datasets to sharded TFRecords with Apache Beam."""

import importlib
from typing import TYPE_CHECKING, Any

from schemas.errors import AmbiguousInputError, TfshardError, UsageError

if TYPE_CHECKING:
    from beam_jobs.api import convert, prepare
    from beam_jobs.exports.run import export
    from beam_jobs.pipeline.transforms import ConvertImages, ListImages, PlanShards, Publish, WriteShards

__all__ = [
    "AmbiguousInputError",
    "ConvertImages",
    "ListImages",
    "PlanShards",
    "Publish",
    "TfshardError",
    "UsageError",
    "WriteShards",
    "convert",
    "export",
    "prepare",
]

# Beam takes most of a second to import, which `--help` and a usage error should not wait for.
_LAZY_EXPORT_MODULES = {
    "convert": "beam_jobs.api",
    "export": "beam_jobs.exports.run",
    "prepare": "beam_jobs.api",
    "ConvertImages": "beam_jobs.pipeline.transforms",
    "ListImages": "beam_jobs.pipeline.transforms",
    "PlanShards": "beam_jobs.pipeline.transforms",
    "WriteShards": "beam_jobs.pipeline.transforms",
    "Publish": "beam_jobs.pipeline.transforms",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORT_MODULES:
        raise AttributeError(f"module 'beam_jobs' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY_EXPORT_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
