"""Progress output on stderr: a bar on a terminal, and periodic log lines in a pipe or a file."""

import sys
import threading
from typing import Any, override

from tqdm import tqdm

# The description of the bar for writing shards. It follows that for preprocessing, so its start is not logged.
WRITING_DESCRIPTION = "Writing"
_LOG_INTERVAL_SECONDS = 5
_LOG_LINE_FORMAT = "{n:,} of {total:,}{unit}, {rate_noinv_fmt}, {remaining} left"
_MAX_UNSCALED_TOTAL = 10**7  # a larger total is shown with an SI prefix


class _ProgressBar(tqdm):
    """A tqdm bar that leaves no state behind in the calling program."""

    monitor_interval = 0  # disables tqdm's monitor thread


# Creating tqdm's default lock would set the multiprocessing start method for the whole program.
_ProgressBar.set_lock(threading.RLock())


class _ProgressLog(_ProgressBar):
    """Prints each update on a new line, without cursor movement."""

    @override
    def display(self, *arguments: Any, **options: Any) -> None:
        if self.n:
            print(self, file=sys.stderr, flush=True)
        elif self.desc != WRITING_DESCRIPTION:
            print(f"{self.desc} {self.total:,}{self.unit}", file=sys.stderr, flush=True)

    @override
    def close(self) -> None:
        self.disable = True  # there is no bar to erase


def create_progress_bar(description: str, total: int, unit: str, quiet: bool) -> tqdm:
    """Returns a progress display that suits stderr. With `quiet`, it prints nothing."""
    options = {"desc": description, "total": total, "unit": f" {unit}", "leave": False, "disable": quiet}
    if sys.stderr.isatty():
        return _ProgressBar(**options, unit_scale=total > _MAX_UNSCALED_TOTAL)
    return _ProgressLog(**options, bar_format=_LOG_LINE_FORMAT, mininterval=_LOG_INTERVAL_SECONDS, miniters=1)
