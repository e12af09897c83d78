"""Runs the `tfshard` command as `python -m beam_jobs`."""

from beam_jobs.cli.main import main

main()
