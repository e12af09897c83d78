"""Builds a wheel of the installed code for a cluster's workers. Beam itself ships no code, and gives no warning.

`python -m beam_jobs.worker_package DIRECTORY` writes the wheel, for installation in a worker pool or an image.
"""

import base64
import hashlib
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

from beam_jobs.environment import CODEC_PACKAGES, compute_code_version, get_installed_versions, read_worker_modules

# All that workers import besides Beam. They get the launcher's versions, because the codecs decide the shards' bytes.
_PINNED_PACKAGES = (*CODEC_PACKAGES, "fastcrc", "msgspec", "python-calamine", "pyyaml", "tqdm", "xxhash")
_CLIENT_PACKAGES_BY_SCHEME = {"s3://": "boto3", "gs://": "google-cloud-storage"}


def build_wheel(output_directory: str, job_paths: Sequence[str]) -> str:
    """Writes the wheel and returns its path. It requires the client of each object store that `job_paths` use."""
    # The version changes with the code. Otherwise pip would keep an older wheel that a worker already has.
    version = compute_code_version()
    dist_info = f"tfshard_worker-{version}.dist-info"
    metadata_lines = ["Metadata-Version: 2.1", "Name: tfshard-worker", f"Version: {version}"]
    metadata_lines += [f"Requires-Dist: {requirement}" for requirement in _list_requirements(job_paths)]

    members = read_worker_modules()
    members[f"{dist_info}/METADATA"] = _encode_lines(metadata_lines)
    members[f"{dist_info}/WHEEL"] = _encode_lines(["Wheel-Version: 1.0", "Root-Is-Purelib: true", "Tag: py3-none-any"])
    record_lines = [_format_record_line(name, content) for name, content in members.items()]
    members[f"{dist_info}/RECORD"] = _encode_lines([*record_lines, f"{dist_info}/RECORD,,"])

    wheel_path = Path(output_directory, f"tfshard_worker-{version}-py3-none-any.whl")
    wheel_path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(wheel_path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, content in members.items():
            wheel.writestr(name, content)
    return str(wheel_path)


def _list_requirements(job_paths: Sequence[str]) -> list[str]:
    requirements = [f"{name}=={version}" for name, version in get_installed_versions(*_PINNED_PACKAGES).items()]
    for scheme, client in _CLIENT_PACKAGES_BY_SCHEME.items():
        if any(path.startswith(scheme) for path in job_paths):
            # Beam's image may have a client that is too old.
            min_version = get_installed_versions(client).get(client, "0")
            requirements.append(f"{client}>={min_version}")
    return requirements


def _encode_lines(lines: Sequence[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _format_record_line(name: str, content: bytes) -> str:
    """Returns a member's line in the wheel's RECORD file: its path, hash and size."""
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return f"{name},sha256={digest},{len(content)}"


if __name__ == "__main__":
    print(build_wheel(sys.argv[1], job_paths=list(_CLIENT_PACKAGES_BY_SCHEME)))
