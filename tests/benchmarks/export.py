"""The suite `export`: `tfshard export` against TensorFlow scripts, and its peak memory as a shard grows."""

from tests.benchmarks.harness import (
    TFSHARD,
    Harness,
    build_script_command,
    format_memory,
    format_seconds,
    measure_command,
    print_header,
    print_row,
)

SPEED_INPUTS = {
    "exporting 50 flowers": "fifty",
    "exporting 3,670 flowers": "flowers",
    "exporting 36,700 flowers": "flowers10x",
    "exporting 100,000 tiny JPEGs": "tiny",
    "exporting 60,000 raw CIFAR records": "cifar",
}
MEMORY_INPUTS = {"memory for 3,670 flowers": "flowers", "memory for 36,700 flowers": "flowers10x"}


def build_export_command(harness: Harness, dataset):
    return [TFSHARD, "export", dataset, "--output", harness.output_directory]


def run_suite(harness: Harness):
    print_header("Job", "tfshard", "tf.data script", "Pool script", "Against the faster", "Peak MB")
    for name, input_name in harness.select_cases(SPEED_INPUTS):
        dataset = harness.create_dataset(input_name)
        commands = {"tfshard": build_export_command(harness, dataset)}
        for peer in ("tfdata", "pool"):
            commands[peer] = build_script_command("export_peers.py", peer, dataset, harness.output_directory)
        tfshard, tfdata, pool = harness.compare_commands(commands).values()
        speedup = min(tfdata.seconds, pool.seconds) / tfshard.seconds
        print_row(name, *map(format_seconds, (tfshard, tfdata, pool)), f"{speedup:.1f}x", format_memory(tfshard))

    print_header("In one shard", "File MB", "Peak MB")
    for name, input_name in harness.select_cases(MEMORY_INPUTS):
        command = build_export_command(harness, harness.create_dataset(input_name, "--shards=1"))
        measurement = measure_command(command, harness.output_directory)
        file_sizes = [f"{path.stat().st_size / 2**20:.0f}" for path in harness.output_directory.glob("*.tfrecord")]
        print_row(name, *file_sizes, format_memory(measurement))
