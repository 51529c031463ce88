"""Real object stores on loopback: moto's server, and SeaweedFS's if `weed` is on PATH."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

from support.daemons import wait_until

SERVERS = ["moto", *["seaweedfs"] * bool(shutil.which("weed"))]
BUCKET = "checkpoints"
KEY_ID, SECRET = "dummy-key-id", "dummy-secret"


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


def environment_for(endpoint):
    """With all of these, no client looks for a metadata service."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "NO_PROXY": ",".join(filter(None, [urlsplit(endpoint).hostname, os.getenv("NO_PROXY")])),
    }


def point_at(endpoint, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in environment_for(endpoint).items():
        monkeypatch.setenv(name, value)


class Server:
    def __init__(self, kind, folder, host="127.0.0.1"):
        # Imported here, since conftest.py needs this module where there is no boto3.
        import boto3
        import botocore

        port, *others = free_ports(8)
        self.endpoint = f"http://{host}:{port}"
        command = [sys.executable, "-m", "moto.server", "-H", host, "-p", port]
        if kind == "seaweedfs":
            command = _seaweedfs(folder, host, port, others)
        with open(folder / "server.log", "w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, cwd=folder
            )
        self.client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=self.endpoint,
            aws_access_key_id=KEY_ID,
            aws_secret_access_key=SECRET,
            config=botocore.config.Config(retries={"total_max_attempts": 1}, proxies={}),
        )
        try:
            wait_until(self._takes_objects, 60)
        except BaseException:
            self.stop()
            raise

    @property
    def environment(self):
        return environment_for(self.endpoint)

    def point_at(self, monkeypatch):
        point_at(self.endpoint, monkeypatch)

    def keys(self, url):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=BUCKET, Prefix=f"{key_of(url)}/"
        )
        return sorted(
            each["Key"].removeprefix(f"{key_of(url)}/")
            for page in pages
            for each in page.get("Contents", ())
        )

    def flip(self, url, position):
        data = bytearray(self.client.get_object(Bucket=BUCKET, Key=key_of(url))["Body"].read())
        data[position] ^= 1
        self.client.put_object(Bucket=BUCKET, Key=key_of(url), Body=bytes(data))

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _takes_objects(self):
        from botocore.exceptions import BotoCoreError, ClientError

        assert self.process.poll() is None
        errors = (BotoCoreError, ClientError)
        with suppress(*errors):
            self.client.create_bucket(Bucket=BUCKET)
        with suppress(*errors):
            return self.client.put_object(Bucket=BUCKET, Key="ready", Body=b"x" * 5000)
        return False


def key_of(url):
    return str(url).removeprefix(f"s3://{BUCKET}/")


def _seaweedfs(folder, host, port, others):
    credentials = [{"accessKey": KEY_ID, "secretKey": SECRET}]
    user = {
        "name": "test",
        "credentials": credentials,
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    names = [
        "s3.port.grpc",
        *(f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")),
    ]
    return [
        *("weed", "server", "-s3", f"-dir={folder}", f"-ip={host}", f"-ip.bind={host}"),
        *(f"-s3.port={port}", f"-s3.config={folder / 's3.json'}", "-s3.port.iceberg=0"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=1024", "-volume.max=40"),
        *(f"-{name}={each}" for name, each in zip(names, others, strict=True)),
    ]
