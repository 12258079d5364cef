"""An S3 server on loopback, and a fresh bucket in it: import the fixtures by name.

The server is moto, or a real MinIO if MESHSTORE_TEST_MINIO names its program. With no keys, a
client would ask the cloud's metadata address for some. So a test must take its URLs from `bucket`,
which sets static keys and the endpoint first. `proxy` stands before the server, to record requests
and to make them fail: `proxy.fault = cut_replies(0.1, seed=0)`.
"""

import contextlib
import http.client
import os
import random
import socket
import struct
import subprocess
import sys
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest

MINIO = os.environ.get("MESHSTORE_TEST_MINIO")
KEY_ID, SECRET = "meshstore-tests", "not-a-real-secret-0123456789"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class S3Server:
    """The server's process, and ways to look at its objects without meshstore's code."""

    def __init__(self, folder):
        self.port = free_port()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.variables = {
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(folder / "no-config"),
            "AWS_SHARED_CREDENTIALS_FILE": str(folder / "no-credentials"),
        }
        if MINIO:
            command = [MINIO, "server", "--quiet", "--address", f"127.0.0.1:{self.port}", folder]
            command += ["--certs-dir", folder.with_name("minio-certs")]
        else:
            command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", self.port]
        own = {"MINIO_ROOT_USER": KEY_ID, "MINIO_ROOT_PASSWORD": SECRET}
        quiet = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
        self._log = folder.with_name("s3-server.log")
        with open(self._log, "w") as log:
            self._process = subprocess.Popen(
                list(map(str, command)),
                env={**os.environ, **self.variables, **own, **quiet},
                stdout=log,
                stderr=log,
            )

    def connect(self):
        """Wait until the server answers. `client` is boto3's, which shares no code with ours."""
        import boto3

        while True:
            assert self._process.poll() is None, self._log.read_text()
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                break
            time.sleep(0.05)
        self.client = boto3.client(
            "s3", "us-east-1", None, False, None, self.endpoint, KEY_ID, SECRET
        )
        while True:  # MinIO listens before it is ready
            with contextlib.suppress(self.client.exceptions.ClientError):
                return self.client.list_buckets()
            time.sleep(0.05)

    def stop(self):
        self._process.kill()
        self._process.wait()

    def sizes(self, url):
        """Return the size of every object below a URL, by its name relative to that URL."""
        name, prefix = _split(url + "/")
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=name, Prefix=prefix)
        listed = (each for page in pages for each in page.get("Contents", ()))
        return {each["Key"][len(prefix) :]: each["Size"] for each in listed}

    def read(self, url):
        name, key = _split(url)
        return self.client.get_object(Bucket=name, Key=key)["Body"].read()

    def write(self, url, data):
        name, key = _split(url)
        self.client.put_object(Bucket=name, Key=key, Body=data)

    def upload(self, folder, url):
        for file in filter(Path.is_file, folder.rglob("*")):
            self.write(f"{url}/{file.relative_to(folder)}", file.read_bytes())

    def download(self, url, folder):
        for name in self.sizes(url):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(self.read(f"{url}/{name}"))
        return folder


def _split(url):
    name, _, key = url.removeprefix("s3://").partition("/")
    return name, key


_servers = []  # each module that imports the fixture gets a copy of it, and they share one server


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if _servers:
        yield _servers[0]
        return
    _servers.append(server := S3Server(tmp_path_factory.mktemp("s3")))
    try:
        server.connect()
        yield server
    finally:
        _servers.pop().stop()


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """The URL of an empty bucket. This process, and those that it starts, have its keys."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
        monkeypatch.delenv(name)
    for name, value in s3_server.variables.items():
        monkeypatch.setenv(name, value)
    name = f"test-{uuid.uuid4().hex[:12]}"
    s3_server.client.create_bucket(Bucket=name)
    return f"s3://{name}"


# What the proxy can do to a request. After all but the first, the request has taken effect.
DROP, LOSE_REPLY, CUT_REPLY, RESET = "drop", "lose the reply", "cut the reply short", "reset"
CODES = {403: "AccessDenied", 500: "InternalError", 501: "NotImplemented", 503: "SlowDown"}


def cut_replies(share, seed):
    """Return a `Proxy.fault` that breaks the connection for a share of all replies."""
    generator = random.Random(seed)

    def fault(request):
        if generator.random() < share:
            return generator.choice([LOSE_REPLY, CUT_REPLY, RESET])
        return None

    return fault


class Request(NamedTuple):
    method: str
    path: str
    headers: dict
    nbytes: int


class Proxy(ThreadingHTTPServer):
    """`fault` is asked about each request, and may give a status or one of the faults above.

    It serves as an endpoint, and as the kind of proxy that HTTP_PROXY names.
    """

    request_queue_size = 128

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), Forwarder)
        self.upstream, self.requests, self.fault = port, [], lambda request: None
        self.faults = 0

    def handle_error(self, *args):
        """Clients that give up close their connections."""


class Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        path = urlsplit(self.path)._replace(scheme="", netloc="").geturl()
        request = Request(self.command, path, headers, len(body))
        self.server.requests.append(request)
        fault = self.server.fault(request)
        self.server.faults += bool(fault)
        if not MINIO and f"={KEY_ID}/" not in headers["authorization"]:
            fault = 403  # moto takes any keys
        if fault in CODES:  # as S3 does, it repeats the request
            text = f"<Error><Code>{CODES[fault]}</Code><Request>{headers}</Request></Error>"
            return self.reply(fault, [("Content-Length", len(text))], text.encode())
        if fault:
            self.close_connection = True
        if fault == DROP:
            return
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        upstream.request(self.command, path, body, headers)
        with upstream.getresponse() as reply:
            data = reply.read()
        upstream.close()
        length = reply.getheader("Content-Length", 0) if self.command == "HEAD" else len(data)
        framing = "content-length", "transfer-encoding", "connection"
        kept = [header for header in reply.getheaders() if header[0].lower() not in framing]
        kept.append(("Content-Length", length))
        if not fault:
            self.reply(reply.status, kept, data)
        elif fault == CUT_REPLY and data:
            self.reply(reply.status, kept, data[: len(data) // 2])
        elif fault == RESET:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()

    def reply(self, status, headers, data):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


@pytest.fixture
def proxy(s3_server, bucket, monkeypatch):
    with Proxy(s3_server.port) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()
