"""Records the snapshots with release 0.3.0: `python -m tests.regression.record [CASE ...]`."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.regression.cases import CASES
from tests.regression.release import RELEASE_COMMIT, has_release_commit, run_with_release
from tests.regression.snapshot import SNAPSHOT_DIRECTORY, save_snapshot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case_names", nargs="*", metavar="CASE", help="the cases to record (default: all)")
    case_names = parser.parse_args().case_names or list(CASES)
    if unknown_names := [name for name in case_names if name not in CASES]:
        parser.error(f"unknown cases: {', '.join(unknown_names)}")
    if not has_release_commit():
        sys.exit(f"The git history lacks commit {RELEASE_COMMIT}. Fetch the full history.")

    with tempfile.TemporaryDirectory() as directory:
        snapshots = run_with_release(case_names, Path(directory))
    SNAPSHOT_DIRECTORY.mkdir(exist_ok=True)
    for name, snapshot in snapshots.items():
        save_snapshot(name, snapshot)
    print(f"Recorded {len(snapshots)} snapshots with commit {RELEASE_COMMIT}.")
    # A mistake in a source must not turn a case into a test of an error message.
    if mismatches := [name for name in snapshots if CASES[name].fails != ("error_options" in snapshots[name])]:
        sys.exit(f"The outcome of these cases contradicts their `fails` field: {', '.join(mismatches)}")


if __name__ == "__main__":
    main()
