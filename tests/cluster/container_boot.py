"""Starts a worker as the boot program of Beam's Docker images does.

It first fetches every file that the job staged, and exits if one cannot be read. Their bytes are appended to
/tmp/fetched, where a test can inspect them.
"""

import argparse

import grpc
from apache_beam.portability.api import (
    beam_artifact_api_pb2,
    beam_artifact_api_pb2_grpc,
    beam_provision_api_pb2,
    beam_provision_api_pb2_grpc,
)
from apache_beam.runners.worker.sdk_worker import SdkHarness

parser = argparse.ArgumentParser()
for name in ("id", "provision_endpoint", "artifact_endpoint", "control_endpoint", "logging_endpoint"):
    parser.add_argument(f"--{name}")
arguments = parser.parse_args()
metadata = [("worker_id", arguments.id)]

provision_channel = grpc.insecure_channel(arguments.provision_endpoint)
provision_service = beam_provision_api_pb2_grpc.ProvisionServiceStub(provision_channel)
artifact_channel = grpc.insecure_channel(arguments.artifact_endpoint)
artifact_service = beam_artifact_api_pb2_grpc.ArtifactRetrievalServiceStub(artifact_channel)

response = provision_service.GetProvisionInfo(beam_provision_api_pb2.GetProvisionInfoRequest(), metadata=metadata)
for artifact in response.info.dependencies:
    request = beam_artifact_api_pb2.GetArtifactRequest(artifact=artifact)
    with open("/tmp/fetched", "ab") as file:
        file.writelines(chunk.data for chunk in artifact_service.GetArtifact(request, metadata=metadata))
SdkHarness(arguments.control_endpoint, worker_id=arguments.id).run()
