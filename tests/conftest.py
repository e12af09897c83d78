"""Isolates every test from the network and from the user's data directories, and makes Hypothesis deterministic."""

import os
import signal
import socket

import pytest
from hypothesis import HealthCheck, settings

# Set before any client is imported. TFDS and the cloud clients would otherwise contact outside addresses.
os.environ.update(
    NO_GCE_CHECK="true",
    AWS_EC2_METADATA_DISABLED="true",
    TFDS_DISABLE_GCS="1",
    TF_CPP_MIN_LOG_LEVEL="2",
    NO_PROXY="127.0.0.1,localhost",
)
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C would then never be interrupted.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def isolate_data_directories(tmp_path, monkeypatch):
    for variable in ("TFSHARD_DATA_DIR", "KERAS_HOME", "TFDS_DATA_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / variable.lower()))


@pytest.fixture(autouse=True)
def forbid_remote_hosts(monkeypatch):
    """Fails a test that resolves any host but the loopback interface."""
    getaddrinfo = socket.getaddrinfo

    def resolve_loopback_only(host, *arguments, **options):
        if host not in (None, "localhost", "127.0.0.1", "::1"):
            pytest.fail(f"a test tried to reach {host}")
        return getaddrinfo(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
