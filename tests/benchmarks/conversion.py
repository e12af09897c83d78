"""The suites `converting`, for the main conversions, and `others`, for every other option and command."""

import sys
from functools import partial
from typing import NamedTuple

from tests.benchmarks.harness import (
    PYTHON,
    TFSHARD,
    Harness,
    build_script_command,
    format_memory,
    format_seconds,
    format_speedup,
    measure_command,
    print_header,
    print_row,
)
from tests.benchmarks.peers import PEERS
from tests.helpers import ROOT

EMPTY_PIPELINE_SCRIPT = "import apache_beam as b\nwith b.Pipeline('FnApiRunner') as p: p | b.Impulse()"


class MainCase(NamedTuple):
    job: str  # the JOB argument of peers.py and limit.py
    input_name: str
    size: int | None
    fastest_peers: list[str]  # as measured with `--all-peers`


MAIN_CASES = {
    "3,670 flowers to 192": MainCase("resize", "flowers", 192, ["pool"]),
    "36,700 flowers to 192": MainCase("resize", "flowers10x", 192, ["pool"]),
    "3,670 flowers kept": MainCase("keep", "flowers", None, ["tfds", "pool"]),
    "36,700 flowers kept": MainCase("keep", "flowers10x", None, ["tfds"]),
    "400 camera photos to 256": MainCase("resize", "camera", 256, ["tfdata"]),
    "60,000 CIFAR records": MainCase("cifar", "cifar", None, ["loop", "pool"]),
}


def run_main_suite(harness: Harness):
    """Compares tfshard with the fastest peer, and with the lower bound that limit.py measures."""
    print_header("Job", "tfshard", "Fastest peer", "Ratio", "Limit", "Above it", "Cores busy", "Peak MB", "Peer's MB")
    for name, case in harness.select_runnable_cases(MAIN_CASES):
        source = harness.inputs[case.input_name]
        script_arguments = [case.job, source, harness.output_directory]
        flags = []
        if case.size:
            script_arguments.append(case.size)
            flags.append(f"--size={case.size}")
        peer_names = case.fastest_peers
        if harness.try_all_peers:
            peer_names = [find_fastest_peer(harness, name, script_arguments)]

        commands = {peer: build_script_command("peers.py", peer, *script_arguments) for peer in peer_names}
        commands["tfshard"] = harness.build_convert_command(source, *flags)
        commands["limit"] = build_script_command("limit.py", *script_arguments)
        measurements = harness.compare_commands(commands)
        tfshard = measurements.pop("tfshard")
        limit = measurements.pop("limit")
        peer_name, peer = min(measurements.items(), key=lambda item: item[1].seconds)
        print_row(
            name,
            format_seconds(tfshard),
            f"{peer_name} {format_seconds(peer)}",
            format_speedup(tfshard, peer),
            format_seconds(limit),
            f"{tfshard.seconds / limit.seconds - 1:.0%}",
            f"{tfshard.cpu_utilization:.0%}",
            format_memory(tfshard),
            format_memory(peer),
        )


def find_fastest_peer(harness: Harness, case_name, script_arguments):
    seconds_by_peer = {}
    for peer in PEERS:
        command = build_script_command("peers.py", peer, *script_arguments)
        seconds_by_peer[peer] = round(measure_command(command, harness.output_directory).seconds, 1)
    print(f"{case_name}: {seconds_by_peer}", file=sys.stderr)
    return min(seconds_by_peer, key=lambda peer: seconds_by_peer[peer])


class CommandPair(NamedTuple):
    tfshard: list
    baseline: list


def build_conversion_pair(plain_job, input_name, flags, harness: Harness):
    """`plain_job` is the JOB argument of plain.py, which accepts the same `flags` as tfshard."""
    source = harness.inputs[input_name]
    return CommandPair(
        harness.build_convert_command(source, *flags),
        build_script_command("plain.py", plain_job, source, harness.output_directory, *flags),
    )


def build_pool_command(harness: Harness):
    """Returns the command of the `pool` peer that resizes the flowers to 192."""
    return build_script_command("peers.py", "pool", "resize", harness.inputs["flowers"], harness.output_directory, 192)


def build_python_api_pair(harness: Harness):
    source = str(harness.inputs["flowers"])
    script = f"import beam_jobs; beam_jobs.convert({source!r}, size=192, output={str(harness.output_directory)!r})"
    return CommandPair([PYTHON, "-c", script], build_pool_command(harness))


def build_make_pair(harness: Harness):
    variables = [f"SOURCE={harness.inputs['flowers']}", "SIZE=192", f"OUTPUT={harness.output_directory}"]
    variables.append("ARGS=")  # make would otherwise inherit the ARGS of `make bench`
    return CommandPair(["make", "-C", ROOT, "convert", *variables], build_pool_command(harness))


def build_verify_pair(harness: Harness):
    dataset = harness.create_dataset("flowers10x", "--size=192")
    return CommandPair([TFSHARD, "verify", dataset], build_script_command("plain.py", "verify", dataset))


def build_inspect_pair(harness: Harness):
    dataset = harness.create_dataset("flowers10x", "--size=192")
    return CommandPair(
        [TFSHARD, "inspect", dataset, "--html", harness.output_directory / "page.html"],
        build_script_command("plain.py", "inspect", dataset),
    )


def build_startup_pair(harness: Harness):
    return CommandPair(harness.build_convert_command(harness.inputs["fifty"]), [PYTHON, "-c", EMPTY_PIPELINE_SCRIPT])


def build_help_pair(harness: Harness):
    return CommandPair([TFSHARD, "--help"], [PYTHON, "-c", ""])


def define_conversion(plain_job, input_name, *flags):
    return partial(build_conversion_pair, plain_job, input_name, flags)


# Each value is a function from the harness to a `CommandPair`, so that only the selected cases build their inputs.
OTHER_CASES = {
    "1,224 PNGs kept": define_conversion("directory", "png"),
    "1,224 PNGs to 192": define_conversion("directory", "png", "--size=192"),
    "gray": define_conversion("directory", "flowers", "--size=192", "--color=gray"),
    "fit crop": define_conversion("directory", "flowers", "--size=192", "--fit=crop"),
    "fit pad": define_conversion("directory", "flowers", "--size=192", "--fit=pad"),
    "fit shorter": define_conversion("directory", "flowers", "--size=192", "--fit=shorter"),
    "raw output": define_conversion("directory", "flowers", "--size=192", "--encoding=raw"),
    "png output": define_conversion("directory", "flowers", "--size=192", "--encoding=png"),
    "1,000 classes": define_conversion("directory", "classes", "--size=192"),
    "100,000 tiny files": define_conversion("directory", "tiny"),
    "`.npz`": define_conversion("npz", "stored.npz"),
    "compressed `.npz`": define_conversion("npz", "compressed.npz"),
    "gzipped idx": define_conversion("idx", "idx"),
    "`.zip`": define_conversion("archive", "flowers.zip", "--size=192"),
    "`.tgz`": define_conversion("archive", "flowers.tgz", "--size=192"),
    "`beam_jobs.convert`": build_python_api_pair,
    "`make convert`": build_make_pair,
    "`verify`, 36,700 flowers": build_verify_pair,
    "`inspect`, 36,700 flowers": build_inspect_pair,
    "50 images, beside an empty pipeline": build_startup_pair,
    "`--help`, beside bare Python": build_help_pair,
}


def run_other_jobs_suite(harness: Harness):
    print_header("Job", "tfshard", "Plain script", "Ratio", "Peak MB")
    for name, build_pair in harness.select_cases(OTHER_CASES):
        tfshard, baseline = harness.compare_commands(build_pair(harness)._asdict()).values()
        print_row(
            name,
            format_seconds(tfshard),
            format_seconds(baseline),
            format_speedup(tfshard, baseline),
            format_memory(tfshard),
        )
