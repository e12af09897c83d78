"""Runs a pipeline that was staged for Dataflow in this process. As a script, it takes the path of `pipeline.pb`."""

import sys
from pathlib import Path

from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability import python_urns
from apache_beam.portability.api import beam_runner_api_pb2
from apache_beam.runners.portability.fn_api_runner import FnApiRunner


def run_staged_pipeline(serialized_pipeline):
    pipeline = beam_runner_api_pb2.Pipeline.FromString(serialized_pipeline)
    for environment in pipeline.components.environments.values():
        environment.urn = python_urns.EMBEDDED_PYTHON
        environment.payload = b""
    FnApiRunner().run_via_runner_api(pipeline, PipelineOptions([])).wait_until_finish()


if __name__ == "__main__":
    run_staged_pipeline(Path(sys.argv[1]).read_bytes())
