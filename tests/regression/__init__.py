"""Compares the current code with release 0.3.0.

This package uses only the documented interface and the stored format, and imports no other test package, so it runs
on both versions of the code. `python -m tests.regression.record` writes `snapshots/` with the release's code.
"""
