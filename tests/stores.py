"""Runs emulators of S3 and Google Cloud Storage on loopback, behind a proxy that records, delays or fails requests."""

import http.client
import http.server
import json
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from schemas.storage import client
from tests.helpers import find_free_port, is_listening, wait_until

BUCKET = "bucket"
SECRET = "not-a-real-secret-7f3a"

# What `Proxy.fault` can return, besides an HTTP status and None.
TRUNCATED_BODY = "truncated body"  # close the connection after half of the response's body
LOST_RESPONSE = "lost response"  # forward the request, but respond with 503

_EMULATOR_COMMANDS = {
    "s3": "moto.server -H 127.0.0.1 -p {port}",
    "gs": "gcp_storage_emulator start -H 127.0.0.1 --port {port} --in-memory --default-bucket {bucket} -q",
}


class Response(NamedTuple):
    status: int
    headers: dict[str, str]  # with lower-case names
    body: bytes


def make_error_response(status):
    """Returns an error whose body quotes the secret, as a real store's can."""
    return Response(status, {}, f"<Error><Message>{SECRET}</Message></Error>".encode())


class Proxy(http.server.ThreadingHTTPServer):
    """Forwards requests to an emulator's port. Tests set its attributes to change its behaviour."""

    request_queue_size = 256

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), ProxyHandler)
        self.upstream_port = port
        self.upstream_semaphore = threading.Semaphore(3)  # the emulators drop requests under load
        self.delay_seconds = 0  # seconds added to each request
        self.requests = []  # the method and the path of each request so far
        self.connection_count = 0
        self.root = None  # the bucket's URL
        self.environment = {}  # the variables that direct a client to this proxy
        self.reset_faults()

    def reset_faults(self):
        self.fault = lambda method, path: None  # returns an HTTP status, TRUNCATED_BODY, LOST_RESPONSE or None
        self.is_allowed = lambda is_signed, is_write, key: True  # the key of a list request is its prefix
        self.hides_missing_keys = False  # responds with 403 for 404, as S3 does without permission to list the bucket
        self.page_size = None  # the maximum number of results of a list request
        self.upload_bytes_per_second = None

    def server_bind(self):
        # With a small receive buffer, a throttled upload blocks the sender.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        super().server_bind()

    def handle_error(self, request, address):
        """Prints no traceback, because clients close the connection when they time out."""


class ProxyHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.server.connection_count += 1

    def read_body(self):
        remaining_size = int(self.headers.get("Content-Length", 0))
        chunks = []
        while remaining_size and (chunk := self.rfile.read(min(remaining_size, 1 << 18))):
            chunks.append(chunk)
            remaining_size -= len(chunk)
            if self.server.upload_bytes_per_second:
                time.sleep(len(chunk) / self.server.upload_bytes_per_second)
        return b"".join(chunks)

    def get_denial_status(self):
        """Returns the HTTP status with which the store denies the request, or None if it is allowed."""
        url = urlsplit(self.path)
        query = parse_qs(url.query)
        if "prefix" in query:
            key = query["prefix"][0]
        else:
            key = unquote(re.sub(rf".*?/{BUCKET}(/o\b)?/?", "", url.path, count=1))
        is_signed = "Authorization" in self.headers
        if self.server.is_allowed(is_signed, self.command not in ("GET", "HEAD"), key):
            return None
        is_cloud_storage = "/storage/" in url.path
        return 401 if is_cloud_storage and not is_signed else 403

    def forward_request(self, method, path, body):
        if "/moveTo/" in path:  # the Cloud Storage emulator does not implement it
            response = self.forward_request("POST", path.replace("/moveTo/", f"/copyTo/b/{BUCKET}/"), body)
            self.forward_request("DELETE", path.partition("/moveTo/")[0], b"")
            return response
        request_headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        with (
            self.server.upstream_semaphore,
            closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)) as connection,
        ):
            connection.request(method, path, body, request_headers)
            upstream_response = connection.getresponse()
            headers = {name.lower(): value for name, value in upstream_response.getheaders()}
            response_body = upstream_response.read()
        if "location" in headers:  # the chunks of a resumable upload must also pass through the proxy
            headers["location"] = headers["location"].replace(
                f":{self.server.upstream_port}/", f":{self.server.server_port}/"
            )
        return Response(upstream_response.status, headers, response_body)

    def forward_list_request(self):
        """Returns one page of results. The Cloud Storage emulator does not paginate, so its response is sliced."""
        page_size = self.server.page_size
        if "list-type" in self.path:  # S3
            return self.forward_request("GET", f"{self.path}&max-keys={page_size}", b"")
        response = self.forward_request("GET", self.path, b"")
        results = json.loads(response.body)
        start = int(parse_qs(urlsplit(self.path).query).get("pageToken", [0])[0])
        stop = start + page_size
        page = {key: results[key][start:stop] for key in ("items", "prefixes")}
        if any(results[key][stop:] for key in page):
            page["nextPageToken"] = str(stop)
        return Response(response.status, {}, json.dumps(page).encode())

    def build_response(self, body, fault):
        if isinstance(fault, int):
            return make_error_response(fault)
        if self.server.page_size and "prefix=" in self.path:
            response = self.forward_list_request()
        else:
            response = self.forward_request(self.command, self.path, body)
        if fault == LOST_RESPONSE:
            return make_error_response(503)
        if response.status == 404 and self.server.hides_missing_keys:
            return make_error_response(403)
        return response

    def write_response(self, response, is_truncated):
        self.send_response_only(response.status)
        for name, value in ({"content-length": len(response.body)} | response.headers).items():
            if name not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(response.body[: len(response.body) // 2] if is_truncated else response.body)
        self.close_connection = is_truncated

    def proxy_request(self):
        body = self.read_body()
        self.server.requests.append((self.command, self.path))
        time.sleep(self.server.delay_seconds)
        fault = self.get_denial_status() or self.server.fault(self.command, self.path)
        self.write_response(self.build_response(body, fault), is_truncated=fault == TRUNCATED_BODY)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do_PATCH = proxy_request

    def log_message(self, *arguments):
        pass


def build_client_environment(scheme, endpoint_url):
    """Returns the variables that direct a client to `endpoint_url` and disable its metadata server lookup."""
    if scheme == "gs":
        return {"STORAGE_EMULATOR_HOST": endpoint_url, "NO_GCE_CHECK": "true"}
    return {
        "AWS_ENDPOINT_URL": endpoint_url,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "3",
    }


def create_s3_bucket(port):
    """Creates a bucket that allows every request, so that only the proxy denies any."""
    statement = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": f"arn:aws:s3:::{BUCKET}/*"}
    for path, body in ((f"/{BUCKET}", None), (f"/{BUCKET}?policy", json.dumps({"Statement": [statement]}))):
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("PUT", path, body, {"Content-Type": "application/json"})
            assert connection.getresponse().status < 300


@contextmanager
def start_emulator(scheme):
    """Starts the emulator for `s3` or `gs` with one empty bucket, and yields its `Proxy`."""
    port = find_free_port()
    arguments = _EMULATOR_COMMANDS[scheme].format(port=port, bucket=BUCKET).split()
    process = subprocess.Popen([sys.executable, "-m", *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    proxy = Proxy(port)
    proxy.root = f"{scheme}://{BUCKET}"
    proxy.environment = build_client_environment(scheme, f"http://127.0.0.1:{proxy.server_port}")
    threading.Thread(target=proxy.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
    try:
        wait_until(lambda: is_listening(port))
        if scheme == "s3":
            create_s3_bucket(port)
        yield proxy
    finally:
        proxy.shutdown()
        process.kill()
        process.wait()


@contextmanager
def use_emulator(scheme):
    """Like `start_emulator`, and also directs the clients of this process and its children to the proxy."""
    with start_emulator(scheme) as proxy, pytest.MonkeyPatch.context() as patch:
        for variable, value in proxy.environment.items():
            patch.setenv(variable, value)
        client.clear_sessions()
        yield proxy
    client.clear_sessions()
