"""Parses and validates Beam's flags with Beam's own parser. Beam is imported only if there are any flags."""

import argparse
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from schemas.errors import UsageError

# Beam's runner classes, without the suffix "Runner".
LOCAL_RUNNER_NAMES = ("Direct", "FnApi", "BundleBasedDirect", "Prism")
_RUNNER_NAMES = (*LOCAL_RUNNER_NAMES, "Flink", "Dataflow", "Spark", "Portable", "Dask")

# The Flink options that only Beam's Java side declares. Python learns them from the job server and drops a misspelt
# one with a warning, so they are listed here to be validated before that server starts.
# `attached_mode` is omitted: with it, Beam reports a job as done as soon as it is submitted.
FLINK_BOOLEAN_OPTIONS = """
    allow_non_restored_state auto_balance_write_files_sharding_enabled disable_metrics enable_heap_dumps
    enable_stable_input_drain externalized_checkpoints_enabled fail_on_checkpointing_errors faster_copy
    finish_bundle_before_checkpointing force_slot_sharing_group force_unaligned_checkpoint_enabled load_balance_bundles
    object_reuse operator_chaining re_iterable_group_by_key_result retain_externalized_checkpoints_on_cancellation
    unaligned_checkpoint_enabled use_data_stream_for_batch
""".split()  # noqa: SIM905
FLINK_INTEGER_OPTIONS = """
    auto_watermark_interval checkpoint_timeout_millis checkpointing_interval environment_expiration_millis
    execution_retry_delay file_input_split_max_size_m_b job_check_interval_in_secs latency_tracking_interval
    max_bundle_size max_bundle_time_mills min_pause_between_checkpoints num_concurrent_checkpoints
    number_of_execution_retries shutdown_sources_after_idle_ms source_static_split_threshold_mb
""".split()  # noqa: SIM905
FLINK_STRING_OPTIONS = {  # each with its allowed values, or None if it takes any
    "checkpointing_mode": ("EXACTLY_ONCE", "AT_LEAST_ONCE"),
    "execution_mode_for_batch": ("PIPELINED", "PIPELINED_FORCED", "BATCH", "BATCH_FORCED"),
    "flink_conf_dir": None,
    "report_checkpoint_duration": None,
    "savepoint_path": None,
    "state_backend": None,
    "state_backend_factory": None,
    "state_backend_storage_path": None,
}


@contextmanager
def suppress_beam_logging() -> Iterator[None]:
    """Adds a null handler to the root logger for the duration of the block.

    Beam logs to the root logger, which would otherwise install a permanent handler in the caller's process.
    """
    handler = logging.NullHandler()
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)


def parse_runner_name(flags: Sequence[str]) -> str:
    """Returns the canonical name of the runner that `flags` select, such as "Flink", without importing Beam."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--runner", nargs="?", default="direct", const="")
    arguments, _ = parser.parse_known_args(flags)
    for name in _RUNNER_NAMES:
        if name.lower() == arguments.runner.lower().removesuffix("runner"):
            return name
    raise UsageError(
        f"--runner must be direct, flink, dataflow or another Beam runner, got {arguments.runner!r}.", "unknown_runner"
    )


@dataclass(frozen=True)
class BeamOptions:
    """Beam's flags as the user passed them, and their parsed values."""

    flags: Sequence[str]
    runner_name: str  # one of `_RUNNER_NAMES`
    values: Mapping[str, Any]  # only the options that `flags` set, by Beam's attribute name

    @classmethod
    def from_flags(cls, flags: Sequence[str]) -> BeamOptions:
        """Parses `flags`. Raises `UsageError` for an invalid value, or for an unknown flag, which Beam would ignore."""
        runner_name = parse_runner_name(flags)
        if not flags:
            return cls(flags, runner_name, {})
        parser = _create_beam_parser()
        if runner_name in ("Flink", "Portable"):
            _add_flink_options(parser)
        arguments, unknown_arguments = parser.parse_known_args(flags)
        if unknown_arguments:
            unknown_flag = unknown_arguments[0].partition("=")[0]
            raise UsageError(
                f"{unknown_flag} is an option of neither tfshard nor Beam. See the command's --help.", "unknown_option"
            )
        defaults = vars(parser.parse_args([]))
        flag_names = _list_flag_names(flags)
        values = {
            name: value
            for name, value in vars(arguments).items()
            if value != defaults.get(name) or f"--{name}" in flag_names
        }
        return cls(flags, runner_name, values)

    def get_flag(self, option_name: str) -> str:
        """Returns the flag that set `values[option_name]` as the user wrote it, which may be an abbreviation."""
        for flag in _list_flag_names(self.flags):
            if option_name.startswith(flag.removeprefix("--")):
                return flag
        return f"--{option_name}"

    def get_options_declared_by(self, *class_names: str) -> set[str]:
        """Returns the keys of `values` that the named `PipelineOptions` subclasses declare."""
        if not self.values:
            return set()
        from apache_beam.options import pipeline_options

        declared_names: set[str] = set()
        with suppress_beam_logging():
            for class_name in class_names:
                options_class = getattr(pipeline_options, class_name)
                declared_names.update(dir(options_class([])))
        return self.values.keys() & declared_names


def _list_flag_names(flags: Sequence[str]) -> list[str]:
    """Returns each `--name` in a command line, without its value."""
    return [argument.partition("=")[0] for argument in flags if argument.startswith("--")]


def _create_beam_parser() -> argparse.ArgumentParser:
    """Returns Beam's parser for all its options, set to raise `UsageError` where it would exit."""

    def raise_usage_error(message: str) -> NoReturn:
        raise UsageError(f"Invalid Beam options: {message}", "invalid_beam_option")

    parsers: list[argparse.ArgumentParser] = []
    with suppress_beam_logging():
        from apache_beam.options.pipeline_options import PipelineOptions

        # This callback is the only public access to the parser.
        PipelineOptions([]).get_all_options(add_extra_args_fn=parsers.append)
    parser = parsers[0]
    parser.error = raise_usage_error  # type: ignore[method-assign]
    return parser


def _add_flink_options(parser: argparse.ArgumentParser) -> None:
    for name in FLINK_BOOLEAN_OPTIONS:
        parser.add_argument(f"--{name}", action="store_true")
    for name in FLINK_INTEGER_OPTIONS:
        parser.add_argument(f"--{name}", type=int)
    for name, choices in FLINK_STRING_OPTIONS.items():
        parser.add_argument(f"--{name}", choices=choices)
