"""Identifies the installed tfshard and codecs, and checks that a cluster's workers have the launcher's versions."""

import functools
import hashlib
import importlib.metadata
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from beam_jobs.pipeline import error_transport
from schemas.errors import TfshardError

# The packages whose versions can change a shard's bytes.
CODEC_PACKAGES = ("numpy", "pillow", "simplejpeg", "cykooz.resizer", "pillow-heif", "imagecodecs")
WORKER_INSTALL_HINT = (
    "Run `python -m beam_jobs.worker_package dist/worker` here, and install that wheel in every worker pool or image."
)


@functools.cache
def get_installed_versions(*packages: str) -> dict[str, str]:
    """Returns the version of each of `packages` that is installed, by its name."""
    versions = {}
    for package in packages:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def read_worker_modules() -> dict[str, bytes]:
    """Returns the content of each source file that workers import, by its path in a wheel, sorted by path."""
    root = Path(__file__).parents[1]
    paths = (path for package in ("beam_jobs", "schemas") for path in (root / package).rglob("*.py"))
    return dict(sorted((path.relative_to(root).as_posix(), path.read_bytes()) for path in paths))


@functools.cache
def compute_code_version() -> str:
    """Returns a PEP 440 version that contains a hash of the workers' source files."""
    code_hash = hashlib.sha256(b"".join(read_worker_modules().values())).hexdigest()
    return f"0+{code_hash[:12]}x"  # with a letter in it, the hash is never normalized as a number


@dataclass(frozen=True)
class EnvironmentVersions:
    """The launcher's versions of tfshard and the codecs, which are pickled with a job.

    Unpickling raises an error in a process with other versions, because that could write different shard bytes.
    """

    versions: Mapping[str, str]

    @classmethod
    def from_this_process(cls) -> EnvironmentVersions:
        return cls({"tfshard": compute_code_version(), **get_installed_versions(*CODEC_PACKAGES)})

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_and_check_versions, (self.versions,)


def _unpickle_and_check_versions(launcher_versions: Mapping[str, str]) -> EnvironmentVersions:
    worker_versions = EnvironmentVersions.from_this_process().versions
    with error_transport.encode_user_errors():
        for package, launcher_version in launcher_versions.items():
            worker_version = worker_versions.get(package, "not installed")
            if worker_version != launcher_version:
                raise TfshardError(
                    f"A worker has {package} {worker_version}, but the job was built with {launcher_version}. "
                    + WORKER_INSTALL_HINT,
                    "worker_version_mismatch",
                )
    return EnvironmentVersions(launcher_versions)
