"""An S3 server on loopback, and buckets in it behind a proxy that logs requests and injects faults.

    with s3_server() as server, Bucket(server) as bucket:
        bucket.put("data/a.jsonl", b"...")
        bucket.fail("cut", key="a.jsonl", times=2)
        ...  # use bucket.url and bucket.storage, then read bucket.log

The server is moto's, which takes any keys. With PLANFEED_TEST_S3=seaweedfs it is SeaweedFS, which checks.
"""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from support.proxy import Proxy

REGION, KEY_ID, SECRET = "us-east-1", "made-up-key-id", "made-up-secret-7f3a9c"
# For tests of stalls. A busy machine's answers may be late too, and these retries outlast minutes of that.
IMPATIENT = {"timeout": 0.5, "retries": 40}
IS_REAL = os.environ.get("PLANFEED_TEST_S3") == "seaweedfs"


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def moto_command(port, folder):
    # Naming the service spares each request a search through all of moto's services.
    program = (
        "from moto.moto_server.werkzeug_app import create_backend_app; from werkzeug import run_simple;"
        f"run_simple('127.0.0.1', {port}, create_backend_app('s3'), threaded=True)"
    )
    return [sys.executable, "-c", program]


def seaweedfs_command(port, folder):
    login = {"accessKey": KEY_ID, "secretKey": SECRET}
    user = {"name": "tests", "credentials": [login], "actions": ["Admin", "Read", "Write", "List"]}
    Path(folder, "users.json").write_text(json.dumps({"identities": [user]}))
    others = [f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
    options = {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 64,
        "master.raftHashicorp": "true",  # elects itself in a second, not in fifteen
        "master.electionTimeout": "1s",
        "volume.max": 10_000,
        "volume.minFreeSpace": 0,
        "filer.localSocket": f"{folder}/filer.sock",
        "s3": "true",
        "s3.config": f"{folder}/users.json",
        "s3.ip.bind": "127.0.0.1",
        "s3.localSocket": f"{folder}/s3.sock",
        "s3.port": port,
        "s3.port.iceberg": 0,
        **dict(zip([*others, "s3.port.grpc"], free_ports(7), strict=True)),
    }
    return ["weed", "server", *(f"-{name}={value}" for name, value in options.items())]


class Server:
    """Where the server listens, and a client that reaches it directly."""

    def __init__(self, port):
        self.port = port
        self.client = botocore.session.get_session().create_client(
            "s3",
            endpoint_url=f"http://127.0.0.1:{port}",
            region_name=REGION,
            aws_access_key_id=KEY_ID,
            aws_secret_access_key=SECRET,
            config=Config(
                retries={"total_max_attempts": 1}, request_checksum_calculation="when_required", proxies={}
            ),
        )

    def takes_objects(self):
        try:
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket="ready")
            return bool(self.client.put_object(Bucket="ready", Key="ready", Body=b"ready"))
        except (BotoCoreError, ClientError):
            return False


@contextmanager
def s3_server():
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w") as log:
        server = Server(*free_ports(1))
        command = (seaweedfs_command if IS_REAL else moto_command)(server.port, folder)
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 120
            while not server.takes_objects():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"The S3 server did not start:\n{Path(log.name).read_text()[-4000:]}")
                time.sleep(0.1)
            yield server
        finally:
            process.kill()
            process.wait()
            for option in command:  # SeaweedFS puts a socket there for each gRPC port
                if found := re.fullmatch(r"-(\w+)\.port\.grpc=(\d+)", option):
                    Path("/tmp/seaweedfs-{}-grpc-{}.sock".format(*found.groups())).unlink(missing_ok=True)


class Bucket(Proxy):
    """A new bucket. `storage` reaches it through the proxy; the methods here go straight to the server."""

    def __init__(self, server):
        self.name = f"bucket-{uuid.uuid4().hex[:12]}"
        super().__init__(server.port, prefix=f"/{self.name}")
        self.client = server.client
        self.client.create_bucket(Bucket=self.name)
        self.url = f"s3://{self.name}"
        if IS_REAL:  # a first write makes volumes, which can take longer than a test's timeout
            self.put("first", b"first")
            self.delete("first")
        self.storage = {
            "base_url": self.base_url,
            "region": REGION,
            "access_key_id": KEY_ID,
            "secret_access_key": SECRET,
        }

    def put(self, key, data):
        """Returns the object's URL."""
        self.client.put_object(Bucket=self.name, Key=key, Body=data)
        return f"{self.url}/{key}"

    def upload(self, folder, prefix):
        """Returns the folder's URL."""
        for path in Path(folder).rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"{self.url}/{prefix}"

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def etag(self, key):
        return self.client.head_object(Bucket=self.name, Key=key)["ETag"].strip('"')

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return sorted(item["Key"] for page in pages for item in page.get("Contents", []))

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)
