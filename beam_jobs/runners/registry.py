"""Selects the `Runner` subclass for the value of `--runner`."""

from beam_jobs.runners.base import Runner
from beam_jobs.runners.cluster import ClusterRunner
from beam_jobs.runners.dataflow import DataflowRunner
from beam_jobs.runners.flags import BeamOptions
from beam_jobs.runners.flink import FlinkRunner
from beam_jobs.runners.local import LocalRunner, PrismRunner

_RUNNER_CLASSES: dict[str, type[Runner]] = {
    "Direct": LocalRunner,
    "FnApi": LocalRunner,
    "BundleBasedDirect": LocalRunner,
    "Prism": PrismRunner,
    "Flink": FlinkRunner,
    "Dataflow": DataflowRunner,
}


def create_runner(options: BeamOptions) -> Runner:
    """Returns the adapter for `options.runner`. A runner without one, such as Spark, gets the generic one."""
    return _RUNNER_CLASSES.get(options.runner_name, ClusterRunner)(options)
