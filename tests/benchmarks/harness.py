"""Builds commands, times them as whole processes, and prints the results as Markdown tables."""

import os
import shutil
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tests.benchmarks.inputs import Inputs, warm_file_cache

PYTHON = sys.executable
TFSHARD = Path(PYTHON).with_name("tfshard")
SCRIPT_DIRECTORY = Path(__file__).parent
COMMAND_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "NO_GCE_CHECK": "true",
    "PYTHONPATH": str(SCRIPT_DIRECTORY / "without_jax"),
}
# A child's peak memory starts at its parent's, so this small process spawns and measures the command.
TIMER_SCRIPT = """
import os, sys, time
start_time = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print("RESOURCE_USAGE", status, time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


class Measurement(NamedTuple):
    seconds: float
    cpu_utilization: float  # a fraction of all available cores
    peak_megabytes: float  # resident, of the largest process
    stdout: str


def measure_command(command, output_directory=None, **environment) -> Measurement:
    """Deletes `output_directory`, if given, and runs `command` once. Raises `RuntimeError` if it fails."""
    if output_directory:
        shutil.rmtree(output_directory, ignore_errors=True)
    os.sync()
    result = subprocess.run(
        [PYTHON, "-S", "-c", TIMER_SCRIPT, *map(str, command)],
        capture_output=True,
        text=True,
        env=os.environ | COMMAND_ENVIRONMENT | environment,
    )
    stdout, _, usage_text = result.stdout.rpartition("RESOURCE_USAGE")
    exit_status, seconds, cpu_seconds, peak_kilobytes = map(float, usage_text.split())
    if exit_status:
        raise RuntimeError(f"{command} failed:\n{result.stderr[-2000:]}")
    core_count = len(os.sched_getaffinity(0))
    return Measurement(seconds, cpu_seconds / seconds / core_count, peak_kilobytes / 1024, stdout)


def compare_commands[Name](commands: dict[Name, list], round_count, output_directory=None) -> dict[Name, Measurement]:
    """Runs the commands interleaved, so that a slow period of the machine affects all of them equally.

    Returns each command's median time and CPU utilization, its highest peak memory, and the output of all its rounds.
    """
    measurements_by_name = {name: [] for name in commands}
    for _ in range(round_count):
        for name, command in commands.items():
            measurements_by_name[name].append(measure_command(command, output_directory))
    return {
        name: Measurement(
            seconds=statistics.median(measurement.seconds for measurement in measurements),
            cpu_utilization=statistics.median(measurement.cpu_utilization for measurement in measurements),
            peak_megabytes=max(measurement.peak_megabytes for measurement in measurements),
            stdout=" ".join(measurement.stdout for measurement in measurements),
        )
        for name, measurements in measurements_by_name.items()
    }


def build_script_command(script_name, *arguments):
    """Returns the command that runs one of the scripts in this directory."""
    return [PYTHON, SCRIPT_DIRECTORY / script_name, *arguments]


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def format_seconds(measurement: Measurement, decimals=2):
    return f"{measurement.seconds:.{decimals}f} s"


def format_memory(measurement: Measurement):
    return f"{measurement.peak_megabytes:.0f}"


def format_speedup(measurement: Measurement, baseline: Measurement):
    return f"{baseline.seconds / measurement.seconds:.2f}"


@dataclass(frozen=True)
class Harness:
    """The options and the inputs of one `make bench`, which every suite receives."""

    directory: Path
    inputs: Inputs
    rounds: int
    name_filter: str
    try_all_peers: bool

    @property
    def output_directory(self):
        """Where a timed command writes. It is deleted before each run."""
        return self.directory / "out"

    def is_selected(self, case_name):
        return self.name_filter in case_name

    def select_cases(self, cases):
        """Returns the `(name, case)` items of `cases` that match `--only`."""
        return [(name, case) for name, case in cases.items() if self.is_selected(name)]

    def select_runnable_cases(self, cases):
        """Yields the selected cases whose `input_name` can be built, and prints a row for each of the others."""
        for name, case in self.select_cases(cases):
            if self.inputs.is_available(case.input_name):
                yield name, case
            else:
                print_row(name, "skipped: needs --camera-photos DIR")

    def build_convert_command(self, source, *flags, output=None):
        return [TFSHARD, "convert", source, *flags, "--output", output or self.output_directory]

    def compare_commands[Name](self, commands: dict[Name, list]) -> dict[Name, Measurement]:
        """Compares commands that write to `output_directory`."""
        return compare_commands(commands, self.rounds, self.output_directory)

    def create_dataset(self, input_name, *flags):
        """Converts an input outside the timed runs, and returns the dataset's directory."""
        directory = self.directory / "datasets" / "".join([input_name, *flags])
        measure_command(self.build_convert_command(self.inputs[input_name], *flags, "--overwrite", output=directory))
        return warm_file_cache(directory)
