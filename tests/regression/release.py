"""Runs cases with the code of release 0.3.0, which it extracts from the git history."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

RELEASE_COMMIT = "49749b4"
_PACKAGES = ("beam_jobs", "readers", "schemas")
_ROOT = Path(__file__).resolve().parents[2]  # the repository, or the extracted release in the subprocess
_RESULTS_FILE = "results.json"
_TIMEOUT_SECONDS = 900
# The recorder runs without tests/conftest.py, which sets these so that no client looks for an outside address.
_OFFLINE_ENVIRONMENT = {"NO_GCE_CHECK": "true", "AWS_EC2_METADATA_DISABLED": "true", "TFDS_DISABLE_GCS": "1"}


def has_release_commit() -> bool:
    if not shutil.which("git"):
        return False
    arguments = ["git", "cat-file", "-e", f"{RELEASE_COMMIT}^{{commit}}"]
    return subprocess.run(arguments, cwd=_ROOT, capture_output=True).returncode == 0


def _extract_release(code_directory: Path) -> None:
    """Extracts the release's packages, and copies this test package beside them."""
    archive = subprocess.check_output(["git", "archive", RELEASE_COMMIT, *_PACKAGES, "tests/__init__.py"], cwd=_ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(code_directory, filter="data")
    ignore = shutil.ignore_patterns("snapshots", "__pycache__")
    shutil.copytree(Path(__file__).parent, code_directory / "tests" / "regression", ignore=ignore)


def run_with_release(case_names: Iterable[str], directory: Path) -> dict[str, dict[str, Any]]:
    """Runs each case in `directory/NAME`, all in one subprocess, and returns the snapshots by name."""
    directory = directory.resolve()
    code_directory = directory / "release"
    _extract_release(code_directory)
    environment = os.environ | _OFFLINE_ENVIRONMENT | {"PYTHONPATH": str(code_directory)}
    for variable in ("TFSHARD_DATA_DIR", "KERAS_HOME", "TFDS_DATA_DIR"):
        environment[variable] = str(directory / variable.lower())
    subprocess.run(
        [sys.executable, "-m", "tests.regression.release", str(directory), *case_names],
        cwd=code_directory,
        env=environment,
        check=True,
        timeout=_TIMEOUT_SECONDS,
    )
    return json.loads((directory / _RESULTS_FILE).read_text())


def _assert_modules_loaded_from(code_directory: Path) -> None:
    """An installed tfshard must not supply any module in place of the release."""
    for name, module in list(sys.modules.items()):
        # The release loads a second copy of Pillow under a name in its own package.
        if name.partition(".")[0] in _PACKAGES and "PIL" not in name.split("."):
            path = Path(module.__file__).resolve()
            assert path.is_relative_to(code_directory), f"{name} was loaded from {path}, not from {code_directory}."


def main() -> None:
    """The entry point of the subprocess."""
    from tests.regression.cases import CASES
    from tests.regression.runner import prepare_case, run_case

    directory = Path(sys.argv[1])
    snapshots = {}
    for name in sys.argv[2:]:
        prepare_case(CASES[name], directory / name)
        snapshots[name] = run_case(CASES[name], directory / name)
    _assert_modules_loaded_from(directory / "release")
    (directory / _RESULTS_FILE).write_text(json.dumps(snapshots))


if __name__ == "__main__":
    main()
