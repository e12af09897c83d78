"""The `tfshard` command: argument parsing, process setup and printed reports."""
