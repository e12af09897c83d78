"""The suites that have no peer: how time and memory grow with the source, the label table and a store's latency."""

from functools import partial

from tests.benchmarks.harness import (
    PYTHON,
    TFSHARD,
    Harness,
    format_memory,
    format_seconds,
    measure_command,
    print_header,
    print_row,
)
from tests.helpers import write_tree
from tests.stores import start_emulator

LARGE_INPUTS = {"100,000 tiny files": "tiny", "1,000,000 tiny files": "million", "4 GB `.npz`": "huge.npz"}
TABLE_ROW_COUNTS = (30_000, 300_000)
TABLE_PATH_FORMATS = {  # each formats the image path of a row index
    "names": lambda index: f"{index:07d}.jpg",
    "paths that end alike": lambda index: f"patient{index // 3}/study{index % 3}/view1.png",
}
UPLOAD_SCRIPT = "import sys; from schemas.storage import files; files.copy_tree(*sys.argv[1:])"


def run_large_source_suite(harness: Harness):
    print_header("Job", "Time", "Peak MB")
    dataset = harness.output_directory
    for name, input_name in harness.select_cases(LARGE_INPUTS):
        conversion = measure_command(harness.build_convert_command(harness.inputs[input_name]), dataset)
        print_row(name, format_seconds(conversion, 1), format_memory(conversion))
        inspection = measure_command([TFSHARD, "inspect", dataset, "--html", harness.directory / "page.html"])
        print_row("its `inspect --html`", format_seconds(inspection, 1), format_memory(inspection))


def write_table_source(directory, format_path, row_count):
    """Writes a label table and its image files. They can be empty, because `--preview` does not decode them."""
    paths = [format_path(index) for index in range(row_count)]
    rows = [f"{index},{path},{index % 14},{index % 5},{index / 7:.3f}" for index, path in enumerate(paths)]
    write_tree(directory / "images", dict.fromkeys(paths, ""))
    write_tree(directory, {"labels.csv": "\n".join(["id,path,label,fold,score", *rows])})


def run_table_suite(harness: Harness):
    """Times `--preview`, which reads a label table and matches its rows to files."""
    print_header("Table of", *(f"{count:,} rows" for count in TABLE_ROW_COUNTS), "Growth", "Peak MB")
    for name, format_path in harness.select_cases(TABLE_PATH_FORMATS):
        commands = {}
        for row_count in TABLE_ROW_COUNTS:
            write_source = partial(write_table_source, format_path=format_path, row_count=row_count)
            directory = harness.inputs.build_once(f"table-{name.split()[0]}-{row_count}", write_source)
            flags = ["--labels", directory / "labels.csv", "--preview"]
            commands[row_count] = harness.build_convert_command(directory / "images", *flags)
        small, large = harness.compare_commands(commands).values()
        growth = large.seconds / small.seconds
        print_row(name, format_seconds(small, 1), format_seconds(large, 1), f"{growth:.1f}", format_memory(large))


def run_store_latency_suite(harness: Harness):
    """Uses only S3, because the emulator of Cloud Storage cannot handle thousands of objects."""
    print_header("3,670 flowers to 192", "No delay", "20 ms on each request", "Rate kept")
    measurements = []
    with start_emulator("s3") as proxy:
        source = f"{proxy.root}/src"
        measure_command([PYTHON, "-c", UPLOAD_SCRIPT, harness.inputs["flowers"], source], **proxy.environment)
        for delay_seconds in (0, 0.02):
            proxy.delay_seconds = delay_seconds
            command = harness.build_convert_command(source, "--size=192", output=f"{proxy.root}/{delay_seconds}")
            measurements.append(measure_command(command, **proxy.environment))
    undelayed, delayed = measurements
    relative_rate = undelayed.seconds / delayed.seconds
    print_row("`s3://` to `s3://`", format_seconds(undelayed, 1), format_seconds(delayed, 1), f"{relative_rate:.0%}")
