"""How far a run has come: steps and tasks write to a `ProgressReporter`, and the launcher has a `ProgressMonitor`.

A reporter in the launcher's process calls the monitor, and one in a worker process updates its status file. On a
cluster it leaves an empty *marker file* in staging for each shard, whose name holds the count.
"""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from beam_jobs import executor, worker_process
from schemas.storage import files

if TYPE_CHECKING:
    from tqdm import tqdm

    from beam_jobs.process_pool import ProcessPool

# Names of the marker files that are not for a shard.
_TOTAL_MARKER = "total"
_CHANGE_MARKER_PREFIX = "change-"

_MARKER_POLL_SECONDS = 1.0
_STATUS_POLL_SECONDS = 0.2

_local_monitors: dict[str, ProgressMonitor] = {}  # by `ProgressReporter.directory`


@dataclass(frozen=True)
class ProgressReporter:
    directory: str  # for this run's marker files; also identifies the run
    is_remote: bool  # whether workers may run on other machines

    def start_preprocessing(self, image_count: int) -> None:
        monitor = _local_monitors.get(self.directory)
        if monitor and image_count:
            monitor.start_phase(image_count)

    def start_writing(self, image_count: int, changes: Mapping[str, int]) -> None:
        """`changes` has the record count of each kind of change that an update makes."""
        if self.is_remote:
            for change, record_count in changes.items():
                self._write_marker(_CHANGE_MARKER_PREFIX + change, record_count)
            self._write_marker(_TOTAL_MARKER, image_count)
        elif monitor := _local_monitors.get(self.directory):
            monitor.changes = dict(changes)
            monitor.start_phase(image_count)

    def add_progress(self, image_count: int, kept_shard_count: int = 0) -> None:
        if monitor := _local_monitors.get(self.directory):
            monitor.add_progress(image_count, kept_shard_count)
        else:
            worker_process.add_progress(image_count, kept_shard_count)

    def finish_shard(self, shard_name: str, image_count: int, was_kept: bool) -> None:
        """`was_kept` means that an earlier run wrote the shard, so that its images have not been counted yet."""
        if self.is_remote:
            self._write_marker(shard_name, image_count)
        elif was_kept:
            self.add_progress(image_count, kept_shard_count=1)

    def _write_marker(self, name: str, count: int) -> None:
        files.write_bytes(files.join_path(self.directory, f"{name} {count}"), b"", durable=False)


class ProgressMonitor:
    """Draws the progress bar, and collects the counts for the run's report."""

    def __init__(self, description: str, quiet: bool) -> None:
        self.kept_shard_count = 0
        self.changes: dict[str, int] = {}
        self._description = description
        self._quiet = quiet
        self._bar: tqdm | None = None
        self._process_pool: ProcessPool | None = None
        self._polled_image_count = 0  # the totals of the status or marker files that have been added already
        self._polled_kept_shard_count = 0
        self._lock = threading.RLock()

    def start_phase(self, image_count: int) -> None:
        """Starts a bar. If images were preprocessed, writing the shards is a second phase with a bar of its own."""
        from beam_jobs import progress_bars  # imports tqdm, which no worker needs

        with self._lock:
            self.poll_status_files()
            self._process_pool = executor.get_process_pool()
            description = self._description if self._bar is None else progress_bars.WRITING_DESCRIPTION
            self.close_bar()
            self._bar = progress_bars.create_progress_bar(description, image_count, "images", self._quiet)

    def add_progress(self, image_count: int, kept_shard_count: int) -> None:
        with self._lock:
            self.kept_shard_count += kept_shard_count
            if self._bar is not None and image_count:
                self._bar.update(image_count)

    def close_bar(self) -> None:
        with self._lock:
            if self._bar is not None:
                self._bar.close()

    def poll_status_files(self) -> None:
        with self._lock:
            if self._process_pool:
                statuses = self._process_pool.read_statuses()
                image_count = sum(status.image_count for status in statuses)
                self._set_polled_totals(image_count, sum(status.kept_shard_count for status in statuses))

    def poll_marker_files(self, directory: str) -> None:
        markers = (entry.name.split() for entry in files.walk_files(directory))
        counts = {name: int(count) for name, count in markers}
        total = counts.pop(_TOTAL_MARKER, 0)
        if not total:
            return
        change_markers = sorted(name for name in counts if name.startswith(_CHANGE_MARKER_PREFIX))
        self.changes |= {name.removeprefix(_CHANGE_MARKER_PREFIX): counts.pop(name) for name in change_markers}
        if self._bar is None:
            self.start_phase(total)
        self._set_polled_totals(sum(counts.values()), 0)

    def _set_polled_totals(self, image_count: int, kept_shard_count: int) -> None:
        """Ignores totals that have shrunk, as they do once the files are deleted at the end of the run."""
        added_images = max(0, image_count - self._polled_image_count)
        added_shards = max(0, kept_shard_count - self._polled_kept_shard_count)
        self._polled_image_count += added_images
        self._polled_kept_shard_count += added_shards
        self.add_progress(added_images, added_shards)


@contextmanager
def monitor_progress(reporter: ProgressReporter, description: str, quiet: bool) -> Iterator[ProgressMonitor]:
    """Follows what is written to `reporter` while the block runs. `description` is the bar's, such as "Converting"."""
    monitor = ProgressMonitor(description, quiet)
    stopped = threading.Event()

    def poll_until_stopped() -> None:
        while not stopped.wait(_MARKER_POLL_SECONDS if reporter.is_remote else _STATUS_POLL_SECONDS):
            with suppress(OSError):  # the job does not depend on being monitored
                if reporter.is_remote:
                    monitor.poll_marker_files(reporter.directory)
                else:
                    monitor.poll_status_files()

    threading.Thread(target=poll_until_stopped, daemon=True).start()
    if not reporter.is_remote:
        _local_monitors[reporter.directory] = monitor
    try:
        yield monitor
        monitor.poll_status_files()
    finally:
        stopped.set()
        monitor.close_bar()
        _local_monitors.pop(reporter.directory, None)
