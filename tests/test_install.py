"""Installation with pip, from a wheel and from a git URL."""

import shutil
import sys
import sysconfig

import pytest

from tests.helpers import ROOT, run_process

IGNORED_FILES = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE_FLAGS = ["--no-deps", "--no-build-isolation", "--no-index"]


def test_pip_refuses_other_python_versions(tmp_path):
    required_version = (ROOT / ".python-version").read_text().strip()
    shutil.copytree(ROOT, tmp_path / "checkout", ignore=IGNORED_FILES)
    flags = [*OFFLINE_FLAGS, "--python-version=3.15"]
    result = run_process(sys.executable, "-m", "pip", "download", *flags, "./checkout", cwd=tmp_path)
    assert result.returncode == 1
    assert f"requires a different Python: 3.15.0 not in '=={required_version}.*'" in result.stderr


def run_checked(*command, cwd):
    """Runs `command`, asserts that it succeeds, and returns its output."""
    result = run_process(*command, cwd=cwd)
    assert result.returncode == 0, result.stderr
    return result.stdout


def create_git_url(checkout):
    identity_flags = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run_checked("git", "init", cwd=checkout)
    run_checked("git", "add", ".", cwd=checkout)
    run_checked("git", *identity_flags, "commit", "--message=copy", cwd=checkout)
    return f"git+file://{checkout}"


def build_wheel(checkout):
    run_checked(*PIP, "wheel", *OFFLINE_FLAGS, checkout, cwd=checkout.parent)
    (wheel_path,) = checkout.parent.glob("*.whl")
    return wheel_path


@pytest.mark.parametrize(
    "create_package", [pytest.param(build_wheel, id="wheel"), pytest.param(create_git_url, id="git")]
)
def test_installed_package_works_without_the_checkout(tmp_path, create_package):
    checkout = tmp_path / "checkout"
    site_directory = tmp_path / "site"
    shutil.copytree(ROOT, checkout, ignore=IGNORED_FILES)
    run_checked(*PIP, "install", *OFFLINE_FLAGS, "--target", site_directory, create_package(checkout), cwd=tmp_path)
    shutil.rmtree(checkout)

    def run_installed_python(*arguments):
        # The dependencies come from this environment. `-S` disables the hook through which it sees the checkout.
        python_path = f"{site_directory}:{sysconfig.get_path('purelib')}"
        return run_checked("env", f"PYTHONPATH={python_path}", sys.executable, "-S", *arguments, cwd=tmp_path)

    command_path = site_directory / "bin/tfshard"
    assert "400 records" in run_installed_python(command_path, "convert", "sample", "--size=16")
    assert "Wrote" in run_installed_python(command_path, "inspect", "sample", "--html=page.html")
    read_script = "import readers; print(readers.__file__, next(iter(readers.sample()))[0].shape)"
    assert run_installed_python("-c", read_script) == f"{site_directory}/readers/__init__.py (32, 16, 16, 3)\n"
    worker_wheel_path = run_installed_python("-m", "beam_jobs.worker_package", ".").strip()
    assert (tmp_path / worker_wheel_path).stat().st_size > 50_000
