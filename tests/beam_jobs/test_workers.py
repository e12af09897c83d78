"""The process pool of a large local run. Most tests force it on a small source."""

import _thread
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

import readers
from beam_jobs import executor, process_pool
from schemas.errors import RejectionCode
from schemas.storage import files
from tests.beam_jobs.annotation_helpers import write_annotated_source
from tests.helpers import (
    convert_quietly,
    get_convert_error,
    make_image,
    read_files,
    read_rejection_codes,
    run_process,
    run_python,
    wait_until,
    write_cifar,
    write_pets,
    write_tree,
)

IMAGE_COUNT = 2400
UNREACHABLE_COST = 1 << 60

# Every new interpreter runs this as `sitecustomize`. A worker logs each image that it opens and each socket that it
# binds, and executes the code in ON_IMAGE for each image.
AUDIT_SCRIPT = """
import os, signal, sys, time
def audit_event(event, arguments):
    if event == "socket.bind":
        os.write(log, b"0 bind\\n")
    if event == "open" and str(arguments[0]).endswith(".jpg") and arguments[1] is None:
        name = os.path.basename(arguments[0])
        os.write(log, f"{os.getpid()} {name}\\n".encode())
        exec(os.environ.get("ON_IMAGE", ""))
log = os.open(os.environ["AUDIT_LOG"], os.O_WRONLY | os.O_APPEND)
if "--process-name" in sys.orig_argv:
    sys.addaudithook(audit_event)
"""
# Keeps the first worker from doing everything before the second has started.
WAIT_FOR_SECOND_WORKER = """
marker = os.environ["AUDIT_LOG"] + ".two-workers"
while not os.path.exists(marker):
    if len({line.split()[0] for line in open(os.environ["AUDIT_LOG"])}) == 2:
        open(marker, "w").close()
    time.sleep(0.01)
"""
FORCE_PROCESSES = "import beam_jobs.executor; beam_jobs.executor.MIN_PROCESS_POOL_COST = 0"
COMMAND_WITH_PROCESSES = [sys.executable, "-P", "-c", f"{FORCE_PROCESSES}; from beam_jobs.cli import main; main.main()"]


@pytest.fixture
def force_processes(monkeypatch):
    monkeypatch.setattr(executor, "MIN_PROCESS_POOL_COST", 0)


@pytest.fixture
def read_opened_images(tmp_path, monkeypatch):
    """A function that returns the names of the images that each worker has opened, by its process id."""
    directory = write_tree(tmp_path / "audit", {"sitecustomize.py": AUDIT_SCRIPT, "log": ""})
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)
    monkeypatch.setenv("AUDIT_LOG", str(directory / "log"))

    def read_log():
        names_by_process = defaultdict(list)
        for process_id, name in map(str.split, (directory / "log").read_text().splitlines()):
            names_by_process[int(process_id)].append(name)
        return names_by_process

    return read_log


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Enough images for several Preprocess tasks, and one file that is rejected."""
    images = {f"{index % 3}/{index}.jpg": make_image(index, (8 + index % 5, 8)) for index in range(IMAGE_COUNT)}
    return write_tree(tmp_path_factory.mktemp("source"), images, {"0/bad.jpg": "text"})


def list_running(process_ids):
    running_ids = []
    for process_id in process_ids:
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE:
                running_ids.append(process_id)
    return running_ids


def convert_on_threads(source, output, **options):
    """Returns the dataset's files."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(executor, "MIN_PROCESS_POOL_COST", UNREACHABLE_COST)
        convert_quietly(source, output=output, name="set", **options)
    return read_files(output)


@pytest.mark.parametrize(
    "options",
    [pytest.param({}, id="source-splits"), pytest.param({"validation": 0.2, "size": 8}, id="sampled-splits")],
)
def test_one_shard_occupies_two_workers_and_has_the_same_bytes(
    force_processes, read_opened_images, source, tmp_path, monkeypatch, options
):
    monkeypatch.setenv("ON_IMAGE", WAIT_FOR_SECOND_WORKER)

    report = convert_quietly(source, output=tmp_path / "out", name="set", workers=2, shards=1, **options)

    first_names, second_names = read_opened_images().values()  # a bound socket would be a third entry
    valid_names = [name for name in first_names + second_names if name != "bad.jpg"]
    assert sorted(valid_names) == sorted(f"{index}.jpg" for index in range(IMAGE_COUNT))
    assert min(len(first_names), len(second_names)) > 200
    assert list(read_rejection_codes(report)) == ["0/bad.jpg"]
    assert read_files(tmp_path / "out") == convert_on_threads(source, tmp_path / "threads", shards=1, **options)
    assert list_running(read_opened_images()) == []


def test_update_in_processes_equals_update_on_threads(force_processes, source, tmp_path):
    source = shutil.copytree(source, tmp_path / "src")
    options = {"size": 8, "validation": 0.2, "shards": 1}
    convert_on_threads(source, tmp_path / "out", **options)
    shutil.copytree(tmp_path / "out", tmp_path / "threads")
    write_tree(source, "1/new.jpg")

    report = convert_quietly(source, output=tmp_path / "out", name="set", workers=3, **options)

    assert report["update"]["added"] == 1
    assert read_files(tmp_path / "out") == convert_on_threads(source, tmp_path / "threads", **options)


def test_array_rows_have_the_same_bytes_in_processes(force_processes, tmp_path):
    expected = write_cifar(tmp_path / "src", [("data_batch_1.bin", 6000), ("test_batch.bin", 10)])

    convert_quietly(tmp_path / "src", output=tmp_path / "out", name="set", workers=2, shards=1)

    assert read_files(tmp_path / "out") == convert_on_threads(tmp_path / "src", tmp_path / "threads", shards=1)
    for image, label, record_id in readers.records(tmp_path / "out"):
        expected_image, expected_label = expected[record_id]
        assert np.array_equal(image, expected_image)
        assert label == expected_label


@pytest.mark.parametrize("target_kind", ["boxes", "masks"])
def test_spatial_targets_have_the_same_bytes_in_processes(force_processes, tmp_path, target_kind):
    write_annotated_source(tmp_path / "src", target_kind)

    convert_quietly(tmp_path / "src", output=tmp_path / "out", name="set", workers=2, size=16)

    assert read_files(tmp_path / "out") == convert_on_threads(tmp_path / "src", tmp_path / "threads", size=16)


def test_scan_in_processes_rejects_a_broken_link(force_processes, tmp_path):
    write_pets(tmp_path / "src", images_per_class=60)
    (tmp_path / "src/cat/gone.jpg").symlink_to("nowhere")

    assert read_rejection_codes(convert_quietly(tmp_path / "src")) == {"cat/gone.jpg": RejectionCode.BROKEN_LINK}


def test_workers_report_their_progress_and_their_kept_shards(force_processes, source, tmp_path, monkeypatch):
    bars = []

    class RecordingBar:
        def __init__(self, description, total, unit, quiet):
            self.total = total
            self.count = 0
            bars.append(self)

        def update(self, count):
            self.count += count

        def close(self):
            pass

    monkeypatch.setattr("beam_jobs.progress_bars.create_progress_bar", RecordingBar)
    options = {"output": tmp_path / "out", "workers": 2, "shards": 3}

    assert convert_quietly(source, **options)["kept_shards"] == 0
    assert [(bar.count, bar.total) for bar in bars] == [(IMAGE_COUNT + 1, IMAGE_COUNT + 1)] * 2
    assert convert_quietly(source, **options)["kept_shards"] == 3


def test_small_run_starts_no_process(read_opened_images, source):
    assert convert_quietly(source, workers=2)["splits"] == {"train": IMAGE_COUNT}
    assert not read_opened_images()


def test_worker_count_is_limited(monkeypatch):
    requested_counts = []
    monkeypatch.setattr(process_pool, "create_process_pool", requested_counts.append)

    with executor.allow_process_pool(1000):
        executor.start_process_pool(UNREACHABLE_COST)

    assert requested_counts == [256]


def test_daemon_process_converts_on_threads(force_processes, read_opened_images, tmp_path, monkeypatch):
    """A worker of `multiprocessing.Pool` is a daemon process, which may not have children."""
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)

    assert convert_quietly(write_pets(tmp_path / "src"))["splits"] == {"train": 12}
    assert not read_opened_images()


@pytest.mark.parametrize("signal_name", ["SIGSEGV", "SIGKILL"])
def test_crashed_worker_names_its_file(
    force_processes, read_opened_images, source, tmp_path, monkeypatch, capfd, signal_name
):
    crash = f"os.write(2, b'decoder output'); os.kill(os.getpid(), signal.{signal_name})"
    monkeypatch.setenv("ON_IMAGE", f"if name == '1234.jpg': {crash}")
    options = {"output": tmp_path / "out", "workers": 2}

    error = get_convert_error(source, **options)

    assert error.code == "worker_crashed"
    assert [word for word in str(error).split() if ".jpg" in word] == ["1/1234.jpg."]
    assert signal.strsignal(getattr(signal, signal_name)) in str(error)
    assert "decoder output" in str(error)
    assert capfd.readouterr().err == ""
    assert list_running(read_opened_images()) == []
    assert convert_quietly(source, exclude=["1/1234.jpg"], **options)["splits"] == {"train": IMAGE_COUNT - 1}


def test_disk_error_in_a_worker_is_one_message_and_leaves_no_partial_shard(
    force_processes, read_opened_images, source, tmp_path, monkeypatch
):
    monkeypatch.setenv("ON_IMAGE", "if name == '7.jpg': raise OSError(5, 'Input/output error', arguments[0])")

    error = get_convert_error(source, output=tmp_path / "out", workers=1, shards=1)

    assert error.code == "io_error"
    assert str(error).startswith(f"{source}/1/7.jpg: Input/output error")
    assert "\n" not in str(error)
    assert not (tmp_path / "out").exists()


def test_failed_preprocessing_leaves_no_partial_cache_file(
    force_processes, read_opened_images, source, tmp_path, monkeypatch
):
    monkeypatch.setenv("ON_IMAGE", "if name == '7.jpg': raise OSError(5, 'Input/output error', arguments[0])")

    error = get_convert_error(source, output=tmp_path / "out", workers=2, shards=1)

    assert error.code == "io_error"
    assert not read_files(tmp_path / "out", "*.part")
    assert not read_files(tmp_path / "out", "*.tfrecord*")


@pytest.mark.skipif(sys.platform != "linux", reason="looks into /dev/shm")
@pytest.mark.parametrize(
    "signal_number", [pytest.param(signal.SIGKILL, id="killed"), pytest.param(signal.SIGINT, id="interrupted")]
)
def test_nothing_outlives_the_launcher(read_opened_images, source, tmp_path, monkeypatch, signal_number):
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary_directory))
    monkeypatch.setenv("ON_IMAGE", "time.sleep(600)")
    command = [*COMMAND_WITH_PROCESSES, "convert", source, "--output", tmp_path / "out", "--workers=2"]
    launcher = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0)
    wait_until(lambda: len(read_opened_images()) == 2)
    child_ids = [child.pid for child in psutil.Process(launcher.pid).children(recursive=True)]

    if signal_number == signal.SIGINT:
        os.killpg(launcher.pid, signal_number)  # as a terminal does
    else:
        launcher.kill()
    _, *messages = launcher.communicate(timeout=60)[1].splitlines()  # the first line announces the conversion

    wait_until(lambda: not list_running(child_ids), timeout_seconds=20)
    assert read_files(temporary_directory) == {}
    assert list(temporary_directory.glob("tfshard*")) == []  # a kill leaves an empty directory of Beam's own
    assert list(Path("/dev/shm").glob(f"sem.loky-{launcher.pid}-*")) == []
    if signal_number == signal.SIGINT:
        assert launcher.returncode == 130
        assert len(messages) == 1
    else:
        assert messages == []


def test_workers_import_nothing_from_the_working_directory(tmp_path):
    write_tree(tmp_path, {f"{module}.py": "open('imported', 'w')" for module in ("json", "signal", "loky")})

    result = run_process(*COMMAND_WITH_PROCESSES, "convert", write_pets(tmp_path / "pets"), cwd=tmp_path)

    assert result.returncode == 0, result.stderr
    assert not (tmp_path / "imported").exists()


def test_script_needs_no_main_guard_and_may_have_loaded_tensorflow(read_opened_images, tmp_path):
    script = f"""
import os, tensorflow as tf
{FORCE_PROCESSES}
print(int(tf.reduce_sum(tf.ones(3))))
os.chdir("/")
print(beam_jobs.convert({str(write_pets(tmp_path / "pets"))!r}, workers=2)["splits"])
"""
    write_tree(tmp_path, {"train.py": script})

    assert run_process(sys.executable, tmp_path / "train.py").stdout == "3\n{'train': 12}\n"
    assert sum(map(len, read_opened_images().values())) == 12


def test_notebook_needs_no_script_no_main_thread_and_no_real_streams(read_opened_images, source):
    cell = f"""
import io, sys, threading
{FORCE_PROCESSES}
sys.stdin = sys.stdout = sys.stderr = io.StringIO()
thread = threading.Thread(target=lambda: print(beam_jobs.convert({str(source)!r})["splits"], file=sys.__stdout__))
thread.start()
thread.join()
"""
    assert run_python(cell) == f"{{'train': {IMAGE_COUNT}}}\n"
    assert read_opened_images()


def test_process_pool_leaves_the_callers_settings_unchanged(tmp_path):
    script = f"""
import gc, multiprocessing, os, signal, sys, warnings
import apache_beam.runners.portability.fn_api_runner, beam_jobs.api
{FORCE_PROCESSES}

def get_settings():
    signal_state = signal.getsignal(signal.SIGINT), signal.pthread_sigmask(signal.SIG_BLOCK, [])
    start_method = multiprocessing.get_start_method(allow_none=True)
    return signal_state, start_method, dict(os.environ), gc.get_threshold(), list(sys.path), list(warnings.filters)

initial_settings = get_settings()
beam_jobs.convert(sys.argv[1], quiet=True, workers=2)
assert get_settings() == initial_settings
assert not multiprocessing.active_children()
"""
    result = run_process(sys.executable, "-c", script, write_pets(tmp_path / "pets"))

    assert result.returncode == 0, result.stderr
    assert "resource_tracker" not in result.stderr


# Makes a worker log when it holds a memory reservation, and hold it long enough for another to overlap.
LOG_RESERVATIONS = """
def install_logging():
    import contextlib
    from beam_jobs.worker_process import SharedMemoryLimiter
    reserve_units = SharedMemoryLimiter._reserve_units

    @contextlib.contextmanager
    def reserve_and_log(limiter, unit_count):
        with reserve_units(limiter, unit_count), open(os.environ["RESERVATION_LOG"], "a", buffering=1) as file:
            file.write("acquired\\n")
            time.sleep(0.2)
            yield
            file.write("released\\n")

    if reserve_units.__name__ != reserve_and_log.__name__:
        SharedMemoryLimiter._reserve_units = reserve_and_log
install_logging()
"""


def test_huge_images_are_decoded_one_at_a_time_across_workers(
    force_processes, read_opened_images, tmp_path, monkeypatch
):
    monkeypatch.setattr(process_pool, "MEMORY_BYTES_PER_WORKER", 150 << 20)
    monkeypatch.setenv("RESERVATION_LOG", str(tmp_path / "reservations"))
    monkeypatch.setenv("ON_IMAGE", LOG_RESERVATIONS + WAIT_FOR_SECOND_WORKER)
    huge_images = dict.fromkeys(["a/1.jpg", "a/2.jpg", "b/3.jpg", "b/4.jpg"], make_image(0, (5000, 5000)))

    report = convert_quietly(write_tree(tmp_path / "src", huge_images), size=32, workers=2, shards=4)

    assert report["splits"] == {"train": 4}
    assert (tmp_path / "reservations").read_text().split() == ["acquired", "released"] * 4


@pytest.mark.parametrize(
    "min_process_pool_cost", [pytest.param(0, id="processes"), pytest.param(UNREACHABLE_COST, id="threads")]
)
def test_keyboard_interrupt_cancels_blocked_tasks(read_opened_images, source, monkeypatch, min_process_pool_cost):
    """`interrupt_main` acts as Ctrl-C does on Windows: it ends no wait, and takes effect at the next line of Python."""
    thread_is_blocked = threading.Event()
    cancelled = threading.Event()
    shutdown = executor.TaskThreadPool.shutdown

    def block_until_cancelled(path, size):
        thread_is_blocked.set()
        cancelled.wait()
        return b""

    def unblock_and_shut_down(pool, **options):
        if options.get("cancel_futures"):
            cancelled.set()
        shutdown(pool, **options)

    def interrupt_when_blocked():
        wait_until(lambda: thread_is_blocked.is_set() or read_opened_images())
        _thread.interrupt_main()

    monkeypatch.setattr(executor, "MIN_PROCESS_POOL_COST", min_process_pool_cost)
    monkeypatch.setattr(executor.TaskThreadPool, "shutdown", unblock_and_shut_down)
    monkeypatch.setattr(files, "read_scanned_file", block_until_cancelled)
    monkeypatch.setenv("ON_IMAGE", "time.sleep(600)")
    threading.Thread(target=interrupt_when_blocked).start()

    with pytest.raises(KeyboardInterrupt):
        convert_quietly(source, workers=2)

    assert list_running(read_opened_images()) == []
