"""How make creates, keeps and replaces `.venv`, with the real uv and a miniature project that needs no network."""

import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.helpers import ROOT, run_process

BUILD_BACKEND = """
import shutil

def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    shutil.copy("tfshard-1-py3-none-any.whl", wheel_directory)
    return "tfshard-1-py3-none-any.whl"
"""
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


def write_wheel(directory, name, scripts, metadata=""):
    files = {f"{name}-1.data/scripts/{script_name}": content for script_name, content in scripts.items()}
    files[f"{name}-1.dist-info/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n{metadata}"
    files[f"{name}-1.dist-info/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    files[f"{name}-1.dist-info/RECORD"] = "".join(f"{path},,\n" for path in files)
    with zipfile.ZipFile(directory / f"{name}-1-py3-none-any.whl", "w") as wheel:
        for path, content in files.items():
            member = zipfile.ZipInfo(path)
            member.external_attr = 0o100755 << 16
            wheel.writestr(member, content)


@pytest.fixture
def clone(tmp_path):
    """A project whose `tfshard` prints its Python version, and whose `s3` extra cannot be resolved."""
    clone = tmp_path / "clone"
    shutil.copytree(ROOT / "scripts", clone / "scripts")
    for name in ("Makefile", ".python-version"):
        shutil.copy(ROOT / name, clone)
    (clone / "setup.py").touch()
    (clone / "backend.py").write_text(BUILD_BACKEND)
    (clone / "pyproject.toml").write_text(PYPROJECT)
    command = "#!python\nimport sys\nprint(*sys.version_info[:2], sep='.')\n"
    extras = "Provides-Extra: heic\nProvides-Extra: s3\nRequires-Dist: absent; extra == 's3'\n"
    write_wheel(clone, "tfshard", {"tfshard": command}, extras)
    write_wheel(clone, "pip", {})
    write_wheel(clone, "uv", {"uv": f'#!/bin/sh\nexec "{find_uv_bin()}" "$@"\n'})
    (clone / "uv.toml").write_text('no-index = true\nfind-links = ["."]\n')
    return clone


@pytest.fixture
def run_make(clone, tmp_path):
    """Runs `make convert` with a PATH that has `python3` and the standard utilities, but no uv."""
    bin_directory = tmp_path / "bin"
    bin_directory.mkdir()
    for name in ("make", "sh", "rm", "mkdir", "touch", "tr"):
        (bin_directory / name).symlink_to(shutil.which(name))
    (bin_directory / "python3").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    (bin_directory / "python3").chmod(0o755)
    (bin_directory / "python3.14").symlink_to(Path(sys.executable).resolve())
    environment = {
        "PATH": str(bin_directory),
        "HOME": tmp_path,
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": clone,
        "UV_OFFLINE": "1",
        "UV_PYTHON_DOWNLOADS": "never",
    }
    return lambda *variables: run_process("make", "convert", *variables, cwd=clone, env=environment)


def test_first_run_bootstraps_uv_and_second_run_installs_nothing(clone, run_make):
    first_run = run_make()
    assert first_run.stdout == "3.14\n", first_run.stderr
    assert (clone / ".cache/uv/bin/uv").exists()
    second_run = run_make()
    assert second_run.stdout == "3.14\n"
    assert second_run.stderr == ""


def replace_interpreter(venv):
    (venv / "bin/python").unlink()
    (venv / "bin/python").write_text("#!/bin/sh\nexit 1\n")
    (venv / "bin/python").chmod(0o755)


@pytest.mark.parametrize(
    "damage_venv",
    [
        pytest.param(replace_interpreter, id="wrong_interpreter"),
        pytest.param(lambda venv: (venv / "bin/tfshard").unlink(), id="pip_did_not_finish"),
        pytest.param(lambda venv: (venv / "install-in-progress").touch(), id="make_was_killed"),
    ],
)
def test_unusable_venv_is_replaced(clone, run_make, damage_venv):
    run_make()
    (clone / ".venv/stale_file").touch()
    damage_venv(clone / ".venv")
    assert run_make().stdout == "3.14\n"
    assert not (clone / ".venv/stale_file").exists()


def test_failed_resolution_of_an_extra_keeps_the_venv(run_make):
    run_make()
    assert run_make("OUTPUT=s3://bucket").returncode == 2
    next_run = run_make()
    assert next_run.stdout == "3.14\n"
    assert next_run.stderr == ""


def test_changed_requirements_are_installed_into_the_same_venv(clone, run_make):
    run_make()
    os.utime(clone / ".venv/with-heic", (0, 0))
    assert run_make().stderr == "Installing tfshard[heic] into .venv.\n"


def test_python_variable_selects_the_interpreter(clone, run_make):
    assert run_make(f"PYTHON={sys.executable}").stdout == "3.14\n"
    assert (clone / ".venv/bin/python").resolve() == Path(sys.executable).resolve()
    assert "PYTHON must be a Python 3.14 interpreter, got 'absent'" in run_make("PYTHON=absent").stderr


def test_missing_interpreter_gives_one_message(clone, run_make):
    (clone / ".python-version").write_text("3.99\n")
    message, make_error = run_make().stderr.splitlines()
    assert message.startswith("tfshard needs Python 3.99, which is not installed and could not be downloaded")
    assert make_error.startswith("make: ***")
    assert not (clone / ".venv").exists()
