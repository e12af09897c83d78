"""The suite `reading`: `readers.load` and `readers.records` against the input pipelines that a user would write.

If TFSHARD_EARLIER names the unpacked source of an earlier release, its `load` is a further peer.
"""

import json
import os
import re
import statistics
from typing import NamedTuple

from tests.benchmarks.harness import (
    PYTHON,
    Harness,
    Measurement,
    build_script_command,
    compare_commands,
    format_memory,
    measure_command,
    print_header,
    print_row,
)

EARLIER_RELEASE_DIRECTORY = os.environ.get("TFSHARD_EARLIER")
EARLIER_PREFIX = "earlier "  # before the name of a reader that is run from that release


class Case(NamedTuple):
    input_name: str
    convert_flags: list[str]
    read_size: int | None
    reader_name: str  # the READER argument of measure_reader.py
    target_speedups: dict[str, float | None]  # by the name of each peer; None where there is no target


LOAD_CASES = {
    "CIFAR, in memory": Case("cifar", [], None, "load", {"tfds": 5}),
    "CIFAR, streamed": Case("cifar", [], None, "uncached", {"raw": 1}),
    "3,670 flowers at 192, in memory": Case("flowers", ["--size=192"], None, "load", {"tfds": 2, "files": None}),
    "36,700 flowers at 192, streamed": Case("flowers10x", ["--size=192"], None, "load", {"jpeg": 1}),
    "3,670 kept flowers, crop and flip to 224": Case(
        "flowers", [], 224, "augment", {"window": 1, "transform": None, "earlier transform": 2}
    ),
    "3,670 kept flowers, `size=224`, streamed": Case(
        "flowers", [], 224, "uncached", {"full": None, "earlier uncached": None}
    ),
    "400 kept camera photos, `size=256`, streamed": Case(
        "camera", [], 256, "uncached", {"full": 2, "earlier uncached": None}
    ),
}
RECORDS_CASES = {
    "`records`, CIFAR": Case("cifar", [], None, "records", {}),
    "`records`, 3,670 flowers at 192": Case("flowers", ["--size=192"], None, "records", {}),
}
MEMORY_CASES = {"100 datasets, each dropped: 50 flowers at 640": Case("fifty", [], 640, "trials", {})}


def build_reader_command(harness: Harness, case: Case, dataset, reader_name):
    if reader_name == "files":
        return build_script_command("measure_reader.py", reader_name, harness.inputs[case.input_name], 192)
    environment_prefix = []
    if reader_name.startswith(EARLIER_PREFIX):
        # A release may be unable to read the datasets of a later one, so it converts its own.
        environment_prefix = ["env", f"PYTHONPATH={EARLIER_RELEASE_DIRECTORY}"]
        dataset = f"{dataset}-earlier"
        convert_command = [PYTHON, "-P", "-m", "beam_jobs", "convert", harness.inputs[case.input_name]]
        measure_command(
            [*environment_prefix, *convert_command, *case.convert_flags, "--overwrite", "--output", dataset]
        )
    arguments = [reader_name.removeprefix(EARLIER_PREFIX), dataset]
    if case.read_size:
        arguments.append(case.read_size)
    return [*environment_prefix, *build_script_command("measure_reader.py", *arguments)]


def compute_median(measurement: Measurement, key):
    """Returns the median, over the rounds, of a value that measure_reader.py printed."""
    return statistics.median(json.loads(line)[key] for line in re.findall(r"\{.*\}", measurement.stdout))


def format_peer_rate(peer_name, peer_rate, tfshard_rate, target_speedup):
    """Formats a peer's rate and tfshard's speedup, which is bold if it misses the target."""
    speedup_text = f"{tfshard_rate / peer_rate:.2f}"
    if target_speedup:
        if tfshard_rate < target_speedup * peer_rate:
            speedup_text = f"**{speedup_text}**"
        speedup_text += f", target {target_speedup}"
    return f"{peer_name} {peer_rate:,.0f} ({speedup_text})"


def run_load_case(harness: Harness, name, case: Case):
    dataset = harness.create_dataset(case.input_name, *case.convert_flags)
    peer_names = [
        peer for peer in case.target_speedups if EARLIER_RELEASE_DIRECTORY or not peer.startswith(EARLIER_PREFIX)
    ]
    commands = {
        reader_name: build_reader_command(harness, case, dataset, reader_name)
        for reader_name in (case.reader_name, *peer_names)
    }
    measurements = compare_commands(commands, harness.rounds)
    tfshard = measurements[case.reader_name]
    rate = compute_median(tfshard, "rate")
    peer_texts = [
        format_peer_rate(peer, compute_median(measurements[peer], "rate"), rate, case.target_speedups[peer])
        for peer in peer_names
    ]
    first_batch_seconds = compute_median(tfshard, "first_batch_seconds")
    print_row(name, f"{rate:,.0f}", ", ".join(peer_texts), f"{first_batch_seconds:.1f} s", format_memory(tfshard))


def run_cases_once(harness: Harness, cases, *column_names):
    """Prints a table of the values that measure_reader.py reports for one run of each case."""
    if harness.select_cases(cases):
        print_header("Case", *column_names)
    for name, case in harness.select_runnable_cases(cases):
        dataset = harness.create_dataset(case.input_name, *case.convert_flags)
        measurement = measure_command(build_reader_command(harness, case, dataset, case.reader_name))
        print_row(name, *(f"{value:,.0f}" for value in json.loads(measurement.stdout).values()))


def run_suite(harness: Harness):
    print_header("Case", "`load`", "Peers (ratio)", "First batch", "Peak MB")
    for name, case in harness.select_runnable_cases(LOAD_CASES):
        run_load_case(harness, name, case)
    run_cases_once(harness, RECORDS_CASES, "In order", "At random")
    run_cases_once(harness, MEMORY_CASES, "Peak MB after 10", "After 100")
