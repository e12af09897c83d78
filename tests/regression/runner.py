"""Runs a case with whichever version of tfshard is importable."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import beam_jobs
from tests.regression import snapshot
from tests.regression.cases import Case
from tests.regression.formats import Files, to_bytes

OUTPUT_DIRECTORY = "output"
_CLASS_LIST = "class_list.txt"
_COMMAND_TIMEOUT_SECONDS = 300


def write_source(files: Files, directory: Path) -> None:
    for relative_path, content in files.items():
        path = directory / "source" / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(to_bytes(content))


def prepare_case(case: Case, directory: Path) -> None:
    """Writes the inputs of `case` into its working directory."""
    directory.mkdir(parents=True, exist_ok=True)
    write_source(case.create_files(), directory)
    if case.class_list is not None:
        (directory / _CLASS_LIST).write_bytes(case.class_list.encode())
    with contextlib.chdir(directory):
        if case.upstream_options is not None:
            beam_jobs.convert("source", output="upstream", **case.upstream_options)
        if case.exports_upstream:
            beam_jobs.export(directory / "upstream", output="exported")


def _call_function(command: str, source: str, options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the outcome and the report. After a failure, the report has the key `error`, as with `--json`."""
    try:
        return {"raises": None}, getattr(beam_jobs, command)(source, **options)
    except beam_jobs.UsageError as error:
        return {"raises": "UsageError"}, {"error": str(error)}
    except beam_jobs.TfshardError as error:
        return {"raises": "TfshardError"}, {"error": str(error)}


def _run_command_line(command: str, source: str, options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the outcome and the report of `python -m beam_jobs`, with the same code that this process imported."""
    arguments = [sys.executable, "-m", "beam_jobs", command, source, "--json"]
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        arguments += [flag] if value is True else [flag, str(value)]
    process = subprocess.run(
        arguments,
        env=os.environ | {"PYTHONPATH": str(Path(beam_jobs.__file__).parents[1])},
        stdout=subprocess.PIPE,
        timeout=_COMMAND_TIMEOUT_SECONDS,
    )
    return {"exit_status": process.returncode}, json.loads(process.stdout)


def run_case(case: Case, directory: Path) -> dict[str, Any]:
    """Runs `case` in the directory that `prepare_case` wrote, and returns the snapshot of the result."""
    options = case.options | {"output": OUTPUT_DIRECTORY}
    if case.class_list is not None:
        options["classes"] = _CLASS_LIST
    source = str(directory / case.source) if case.command == "export" else case.source
    run_command = _run_command_line if case.uses_command_line else _call_function
    with contextlib.chdir(directory):
        outcome, report = run_command(case.command, source, options)
    report = snapshot.remove_directory_prefix(report, directory)

    output_directory = directory / OUTPUT_DIRECTORY
    result = {"outcome": outcome, "has_manifest": (output_directory / "manifest.json").exists()}
    if "error" in report:
        return result | snapshot.describe_failure(report)
    if case.command == "export":
        return result | snapshot.describe_export(report, output_directory)
    if case.options.get("preview"):
        return result | {"report": snapshot.normalize_report(report)}
    return result | snapshot.describe_dataset(report, output_directory, is_resized="size" in case.options)
