"""Kills and interrupts real runs at seeded moments. The environment variable TFSHARD_KILLS sets the number of kills."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest

import readers
from tests.helpers import TFSHARD, make_image, read_files, run_process, run_tfshard, wait_until, write_pets, write_tree

KILL_COUNT = int(os.environ.get("TFSHARD_KILLS", 16))
CHECKPOINT_PATTERN = ".tfshard-staging/receipts/*"

# The real command, killed just before its Nth change to the file system; the commit is too short to hit with a timer.
# The arguments are N, then "publishing" to count only from the start of the commit, and then the command's own.
KILL_AT_STEP_SCRIPT = """
import itertools, os, sys
from beam_jobs.cli import main
fatal_step = int(sys.argv.pop(1))
is_counting = sys.argv.pop(1) != "publishing"
steps = itertools.count(1)
def audit_event(event, arguments):
    global is_counting
    opens_for_writing = event == "open" and arguments[1] == "w"
    if opens_for_writing and str(arguments[0]).endswith("journal.json"):
        is_counting = True
    if is_counting and (opens_for_writing or event in ("os.rename", "os.remove", "os.rmdir")):
        if next(steps) == fatal_step:
            os.kill(os.getpid(), 9)
sys.addaudithook(audit_event)
main.main()
"""

# The real command, in which reading an image creates the file `blocked` and then never returns. Its exit handler
# creates the file `cleaned`.
BLOCKED_COMMAND = """
import atexit, threading
from beam_jobs.cli import main
from schemas.storage import files
def block_forever(path, size):
    atexit.register(open, "cleaned", "w")
    open("blocked", "w").close()
    threading.Event().wait()
files.read_scanned_file = block_forever
main.main()
"""


class Scenario(NamedTuple):
    """A command that turns the dataset in `root / "old"` into the one in `root / "new"`."""

    build_arguments: Callable[[Path], list]  # for an output directory
    root: Path
    duration_seconds: float  # of an undisturbed run


def create_scenario(build_arguments, root):
    start_time = time.monotonic()
    assert run_tfshard(*build_arguments(root / "new")).returncode == 0
    return Scenario(build_arguments, root, time.monotonic() - start_time)


@pytest.fixture(scope="module")
def overwrite_scenario(tmp_path_factory):
    """The old dataset has another image size and another number of shards."""
    root = tmp_path_factory.mktemp("overwrite")
    images = [make_image(seed, (400, 400)) for seed in range(30)]
    paths = {f"{index % 3}/{index}.jpg": images[index % 30] for index in range(1200)}
    source = write_tree(root / "src", paths, {"0/bad.jpg": ""})

    def build_arguments(output, size=32, shards=6):
        return ["convert", source, "--output", output, "--size", size, "--shards", shards, "--overwrite"]

    assert run_tfshard(*build_arguments(root / "old", size=16, shards=4)).returncode == 0
    return create_scenario(build_arguments, root)


@pytest.fixture(scope="module", params=[pytest.param(True, id="with-ledgers"), pytest.param(False, id="no-ledgers")])
def update_scenario(tmp_path_factory, request):
    """The source of sampled splits has gained, lost and moved files, so that sampling again would give other splits."""
    root = tmp_path_factory.mktemp("update")
    source = write_tree(root / "src", *(f"{index % 3}/{index}.jpg" for index in range(150)))

    def build_arguments(output):
        return [
            "convert",
            source,
            "--output",
            output,
            "--validation=0.3",
            "--folds=2",
            "--shards=2",
            "--allow-removals",
        ]

    assert run_tfshard(*build_arguments(root / "old")).returncode == 0
    if not request.param:
        shutil.rmtree(root / "old/ledgers")
    write_tree(source, *(f"{index % 2}/{index}.jpg" for index in range(150, 300)))
    os.remove(source / "0/0.jpg")
    os.rename(source / "1/1.jpg", source / "2/1.jpg")
    shutil.copytree(root / "old", root / "new")
    return create_scenario(build_arguments, root)


def start_command(arguments):
    command = [*TFSHARD, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def run_and_kill(scenario, output, trigger, step, rng):
    """Returns whether the run was killed before it ended. `trigger` is "timer", "step" or "publishing"."""
    arguments = scenario.build_arguments(output)
    if trigger == "timer":
        process = start_command(arguments)
        time.sleep(rng.uniform(0.2, 1) * scenario.duration_seconds)
        process.kill()
        process.communicate()
    else:
        process = run_process(sys.executable, "-c", KILL_AT_STEP_SCRIPT, step, trigger, *arguments)
    return process.returncode == -signal.SIGKILL


def identify_state(output, files_by_version):
    """Returns the version that `output` holds, or "unreadable". Fails if it is readable but is neither version."""
    try:
        readers.info(output)
    except readers.DatasetError:
        return "unreadable"
    published_files = {name: data for name, data in read_files(output).items() if not name.startswith(".")}
    (version,) = (version for version, files in files_by_version.items() if files == published_files)
    return version


def assert_rerun_finishes(scenario, output, expected_files):
    checkpoint_count = len([path for path in output.glob(CHECKPOINT_PATTERN) if path.stat().st_size])
    result = run_tfshard(*scenario.build_arguments(output), "--json")
    assert result.returncode == 0, result.stderr
    assert read_files(output) == expected_files
    assert not (output / ".tfshard-staging").exists()
    report = json.loads(result.stdout)
    if checkpoint_count and report["status"] != "up to date":
        assert report["kept_shards"] == checkpoint_count


def kill_and_rerun(scenario, output, min_kill_count, old_dataset_probability, first_trigger=None):
    """Checks that each rerun after a kill gives the bytes of an undisturbed run. Counts the states that kills left."""
    files_by_version = {version: read_files(scenario.root / version) for version in ("old", "new")}
    rng = random.Random(0)
    state_counts = Counter()
    for _ in range(4 * min_kill_count):
        if state_counts.total() >= min_kill_count:
            break
        shutil.rmtree(output, ignore_errors=True)
        if rng.random() < old_dataset_probability:
            shutil.copytree(scenario.root / "old", output)
        for _ in range(rng.choice([1, 1, 2])):  # the run that resumes may be killed too
            trigger = rng.choice(["timer", "step", "publishing"])
            if first_trigger and not state_counts.total():
                trigger, step = first_trigger, 9
            else:
                step = rng.randint(1, 45)
            was_killed = run_and_kill(scenario, output, trigger, step, rng)
            state_counts[identify_state(output, files_by_version)] += was_killed
        assert_rerun_finishes(scenario, output, files_by_version["new"])
    print(f"States after {state_counts.total()} kills: {dict(state_counts)}")
    assert state_counts.total() >= min_kill_count
    return state_counts


def test_killed_run_never_leaves_a_wrong_dataset(overwrite_scenario, tmp_path):
    state_counts = kill_and_rerun(overwrite_scenario, tmp_path / "out", KILL_COUNT, old_dataset_probability=0.7)

    assert state_counts["old"]
    assert state_counts["unreadable"]


def test_killed_update_keeps_the_split_of_every_record(update_scenario, tmp_path):
    state_counts = kill_and_rerun(
        update_scenario, tmp_path / "out", KILL_COUNT // 5, old_dataset_probability=1, first_trigger="publishing"
    )

    assert state_counts["unreadable"]


@pytest.mark.parametrize(
    "signal_number", [pytest.param(signal.SIGINT, id="SIGINT"), pytest.param(signal.SIGTERM, id="SIGTERM")]
)
def test_interrupt_exits_with_130_and_the_same_command_resumes(overwrite_scenario, tmp_path, signal_number):
    output = tmp_path / "out"
    arguments = overwrite_scenario.build_arguments(output)
    process = start_command(arguments)
    wait_until(lambda: list(output.glob(CHECKPOINT_PATTERN)))

    process.send_signal(signal_number)
    _, stderr = process.communicate()

    assert process.returncode == 130
    assert "Interrupted" in stderr
    assert "Traceback" not in stderr
    assert json.loads(run_tfshard(*arguments, "--json").stdout)["kept_shards"] > 0
    assert read_files(output) == read_files(overwrite_scenario.root / "new")


def test_interrupt_does_not_wait_for_a_blocked_thread_and_runs_exit_handlers(tmp_path):
    command = [sys.executable, "-c", BLOCKED_COMMAND, "convert", write_pets(tmp_path / "pets")]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=tmp_path)
    wait_until((tmp_path / "blocked").exists)

    process.send_signal(signal.SIGINT)
    _, stderr = process.communicate(timeout=20)

    assert process.returncode == 130
    assert stderr.count("Interrupted") == 1
    assert "Traceback" not in stderr
    assert (tmp_path / "cleaned").exists()
