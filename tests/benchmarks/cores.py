"""What limits a run on many cores: the launcher's fraction of the CPU time, and each worker's memory."""

import json
from typing import NamedTuple

from tests.benchmarks.harness import (
    PYTHON,
    Harness,
    Measurement,
    compare_commands,
    format_seconds,
    format_speedup,
    print_header,
    print_row,
)

# The input's name, and then the flags.
CASES = {
    "36,700 flowers to 192": ("flowers10x", "--size=192"),
    "36,700 flowers kept": ("flowers10x",),
    "36,700 flowers to 192, one shard": ("flowers10x", "--size=192", "--shards=1"),
    "600,000 CIFAR records": ("cifar10x",),
    "600,000 tiny files": ("tiny600k",),
}
# The command, which prints its `ProcessUsage` as it exits. The workers' peaks are read just before they are killed.
REPORTING_SCRIPT = """
import json, multiprocessing, os, re
from beam_jobs.cli import main, process
from beam_jobs.process_pool import ProcessPool

def read_peak_megabytes(process_id):
    return int(re.search(r"VmHWM:\\s*(\\d+)", open(f"/proc/{process_id}/status").read())[1]) >> 10

def record_peaks_and_shut_down(pool, shutdown=ProcessPool.shutdown):
    worker_peaks.extend(read_peak_megabytes(worker.pid) for worker in multiprocessing.active_children())
    shutdown(pool)

def print_usage_and_exit(exit_status, exit_process=process.leave):
    times = os.times()
    seconds = [times.user + times.system, times.children_user + times.children_system]
    print("PROCESS_USAGE", json.dumps([*seconds, read_peak_megabytes("self"), max(worker_peaks)]))
    exit_process(exit_status)

worker_peaks = [0]
ProcessPool.shutdown = record_peaks_and_shut_down
process.leave = print_usage_and_exit
main.main()
"""


class ProcessUsage(NamedTuple):
    launcher_cpu_seconds: float
    worker_cpu_seconds: float  # of all workers together
    launcher_peak_megabytes: int
    worker_peak_megabytes: int  # of the largest worker


def parse_usage(measurement: Measurement):
    """Returns the usage of the measurement's last round."""
    usage_json = measurement.stdout.rpartition("PROCESS_USAGE")[2].splitlines()[0]
    return ProcessUsage(*json.loads(usage_json))


def run(harness: Harness):
    def build_command(input_name, *flags):
        _, *arguments = harness.build_convert_command(harness.inputs[input_name], *flags)
        return [PYTHON, "-c", REPORTING_SCRIPT, *arguments]

    (small_run,) = compare_commands({"small": build_command("fifty")}, 2, harness.output_directory).values()
    startup_seconds = parse_usage(small_run).launcher_cpu_seconds
    print_header("Job", "Launcher's CPU fraction", "Launcher's MB", "Each worker's MB", "One worker", "Two", "Ratio")
    for name, case in harness.select_cases(CASES):
        commands = {worker_count: build_command(*case, f"--workers={worker_count}") for worker_count in (1, 2)}
        one_worker, two_workers = harness.compare_commands(commands).values()
        usage = parse_usage(two_workers)
        launcher_seconds = usage.launcher_cpu_seconds - startup_seconds
        print_row(
            name,
            f"{launcher_seconds / (launcher_seconds + usage.worker_cpu_seconds):.1%}",
            usage.launcher_peak_megabytes,
            usage.worker_peak_megabytes,
            format_seconds(one_worker, decimals=1),
            format_seconds(two_workers, decimals=1),
            format_speedup(two_workers, one_worker),
        )
