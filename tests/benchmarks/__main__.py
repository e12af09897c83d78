"""The command line of `make bench`."""

import argparse
import subprocess
import sys
from pathlib import Path

from tests.benchmarks import conversion, cores, export, reading, scaling, spatial, splits, tfrecords
from tests.benchmarks.harness import PYTHON, Harness
from tests.benchmarks.inputs import Inputs
from tests.helpers import ROOT

SUITES = {
    "converting": conversion.run_main_suite,
    "reading": reading.run_suite,
    "others": conversion.run_other_jobs_suite,
    "scale": scaling.run_large_source_suite,
    "splits": splits.run_suite,
    "stores": scaling.run_store_latency_suite,
    "tables": scaling.run_table_suite,
    "spatial": spatial.run_suite,
    "cores": cores.run,
    "export": export.run_suite,
    "tfrecords": tfrecords.run_suite,
}
DEFAULT_SUITES = ["converting", "reading", "others"]


def parse_arguments():
    parser = argparse.ArgumentParser(prog="make bench", description="Needs Linux and 20 GB of disk.")
    parser.add_argument("suites", nargs="*", default=DEFAULT_SUITES, help=f"any of {', '.join(SUITES)}")
    parser.add_argument(
        "--photos", type=Path, metavar="DIR", help="JPEGs in class directories; by default the flowers download"
    )
    parser.add_argument(
        "--camera-photos", type=Path, metavar="DIR", help="JPEGs of several megapixels, for the cases that need them"
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the cases whose name contains TEXT")
    parser.add_argument("--rounds", type=int, default=3, help="how many times each command is timed")
    parser.add_argument("--all-peers", action="store_true", help="run every peer once, then compare with the fastest")
    parser.add_argument(
        "--directory", type=Path, default=ROOT / ".cache/bench", help="for outputs and for the cached inputs"
    )
    arguments = parser.parse_args()
    if unknown_suites := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suite {unknown_suites.pop()!r}; choose from {', '.join(SUITES)}")
    return arguments


def compile_bytecode():
    """Where PYTHONDONTWRITEBYTECODE is set, every timed process would otherwise compile its modules."""
    directories = [ROOT / "beam_jobs", ROOT / "readers", ROOT / "schemas", Path(sys.prefix, "lib")]
    subprocess.run([PYTHON, "-m", "compileall", "-qq", "-j0", *directories], capture_output=True)


def main():
    arguments = parse_arguments()
    directory = arguments.directory.absolute()
    inputs = Inputs(directory / "inputs", arguments.photos, arguments.camera_photos)
    harness = Harness(directory, inputs, arguments.rounds, arguments.only, arguments.all_peers)
    compile_bytecode()
    for suite_name in arguments.suites:
        SUITES[suite_name](harness)


if __name__ == "__main__":
    main()
