"""The entry point of the `tfshard` command: runs one command, prints its report or error, and sets the exit status.

Each command imports its implementation only after its options are validated, so that `--help` and usage errors wait
for neither NumPy nor Beam.
"""

import enum
import json
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from beam_jobs.cli import process, reports
from beam_jobs.cli.arguments import Command, parse_arguments
from beam_jobs.settings import ExportSettings, Settings
from schemas import naming
from schemas.errors import AmbiguousInputError, DatasetError, TfshardError, UsageError, is_user_error, to_tfshard_error

if TYPE_CHECKING:
    from beam_jobs.runners.flags import BeamOptions

_DEFAULT_INTERRUPT_ADVICE = "Run the same command again to resume."


class ExitStatus(enum.IntEnum):
    SUCCESS = 0
    FAILURE = 1
    USAGE_ERROR = 2
    INTERRUPTED = 130


class _CommandResult(NamedTuple):
    report: Mapping[str, Any]  # printed with `--json`
    lines: Iterable[str]  # printed otherwise
    exit_status: ExitStatus = ExitStatus.SUCCESS


def main() -> NoReturn:
    """Runs the command in `sys.argv`. It reconfigures and then exits the process, so no other program may call it."""
    process.configure_process(_report_interrupt)
    try:
        command = parse_arguments(sys.argv[1:])
        result = _COMMAND_FUNCTIONS[command.name](command)
        print(json.dumps(result.report) if command.as_json else _join_printable_lines(result.lines))
        exit_status = result.exit_status
    except BaseException as error:
        if process.was_interrupted():  # a library may have replaced the KeyboardInterrupt with any other exception
            exit_status = _report_interrupt(str(error) if isinstance(error, KeyboardInterrupt) else "")
        elif is_user_error(error):
            exit_status = ExitStatus.USAGE_ERROR if isinstance(error, UsageError) else ExitStatus.FAILURE
            _print_error(to_tfshard_error(error), status="failed")
        else:
            raise
    process.exit_process(exit_status)


def _join_printable_lines(lines: Iterable[str]) -> str:
    """Escapes control characters, so that a file name cannot send commands to the terminal."""
    return "\n".join(map(naming.escape_control_characters, lines))


def _report_interrupt(advice: str = "") -> ExitStatus:
    error = TfshardError(f"Interrupted. {advice or _DEFAULT_INTERRUPT_ADVICE}", "interrupted")
    _print_error(error, status="interrupted")
    return ExitStatus.INTERRUPTED


def _print_error(error: TfshardError, status: str) -> None:
    """Prints the message on stderr and, with `--json`, a `FailureReport` on stdout."""
    print("tfshard:", _join_printable_lines(str(error).split("\n")), file=sys.stderr)
    if "--json" not in sys.argv:  # there is no parsed command line if parsing is what failed
        return
    report = reports.FailureReport(status=status, error=str(error), code=error.code)
    if isinstance(error, AmbiguousInputError):
        report["interpretations"] = [
            {"description": interpretation.description, "arguments": list(interpretation.arguments)}
            for interpretation in error.interpretations
        ]
    print(json.dumps(report))


def _prepare_beam(command: Command) -> BeamOptions:
    """Parses the Beam flags. That may import Beam, so a process that runs the job itself is tuned first."""
    from beam_jobs.runners import flags

    if flags.parse_runner_name(command.beam_flags) in flags.LOCAL_RUNNER_NAMES:
        process.tune_for_local_run(bool(command.beam_flags))
    return flags.BeamOptions.from_flags(command.beam_flags)


def _run_convert(command: Command) -> _CommandResult:
    settings = Settings(**command.options)
    beam_options = _prepare_beam(command)
    from beam_jobs import api

    report = api.run_conversion(settings, beam_options)
    return _CommandResult(report, reports.format_convert_report(report))


def _run_export(command: Command) -> _CommandResult:
    settings = ExportSettings(**command.options)
    beam_options = _prepare_beam(command)
    from beam_jobs.exports.run import run_export

    report = run_export(settings, beam_options)
    return _CommandResult(report, reports.format_export_report(report))


def _run_verify(command: Command) -> _CommandResult:
    from readers.inspection.verification import build_verify_report

    report = build_verify_report(**command.options)
    exit_status = ExitStatus.SUCCESS if report["ok"] else ExitStatus.FAILURE
    return _CommandResult(report, reports.format_verify_report(report), exit_status)


def _run_inspect(command: Command) -> _CommandResult:
    from readers.inspection.inspect_dataset import build_inspect_report

    report = build_inspect_report(**command.options, survey=command.as_json)
    has_damaged_files = "ok" in report and not report["ok"]
    exit_status = ExitStatus.FAILURE if has_damaged_files else ExitStatus.SUCCESS
    return _CommandResult(report, reports.format_inspect_report(report), exit_status)


def _run_list(command: Command) -> _CommandResult:
    from readers.dataset import list_dataset_directories

    datasets = [_describe_dataset(directory) for directory in list_dataset_directories()]
    report = reports.ListReport(root=naming.get_data_root(), datasets=datasets)
    return _CommandResult(report, reports.format_list_report(report))


def _describe_dataset(directory: str) -> reports.ListedDataset | reports.UnreadableDataset:
    from readers.dataset import Dataset

    try:
        summary = Dataset.open(directory).manifest.to_summary()
    except DatasetError as error:
        return reports.UnreadableDataset(path=directory, error=str(error))
    return reports.ListedDataset(
        path=directory,
        name=summary["name"],
        splits=summary["splits"],
        target=summary["target"],
        shape=summary["shape"],
        dtype=summary["dtype"],
        bytes=summary["bytes"],
    )


_COMMAND_FUNCTIONS: dict[str, Callable[[Command], _CommandResult]] = {
    "convert": _run_convert,
    "export": _run_export,
    "verify": _run_verify,
    "inspect": _run_inspect,
    "list": _run_list,
}
