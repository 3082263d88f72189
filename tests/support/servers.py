"""Real servers for tests, on loopback or on the test bed's own bridge."""

import contextlib
import functools
import itertools
import os
import random
import shutil
import signal
import socket
import subprocess
import time
import urllib.request
import uuid

import pytest

CONDA_PACKAGES = {
    "etcd": "etcd",
    "etcdctl": "etcd",
    "minio": "minio-server",
    "kube-apiserver": "kubernetes-server",
    "kubectl": "kubernetes-client",
}


def require(program):
    path = shutil.which(program)
    if not path:
        pytest.skip(f"needs {program}: install micromamba and run `make tools`, or get {CONDA_PACKAGES[program]}")
    return path


def _own_ports():
    """Each of pytest's workers has its own, and all are below the range of outgoing connections."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = list(range(10000 + worker, 30000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))))
    random.Random().shuffle(ports)  # For runs side by side.
    return itertools.cycle(ports)


_ports = _own_ports()


def unused_port():
    """A port stays free until its server starts, so none is given out twice."""
    for port in _ports:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("", port))
            return port


def wait_for(condition, what, timeout=120):
    """For events that another process has no way to announce. Gives the condition's value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what() if callable(what) else what}"
        time.sleep(0.02)
    return value


def answers(url, context=None):
    try:
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        )
        return opener.open(url, timeout=2).status == 200
    except OSError:
        return False


class Server:
    def __init__(self, command, log, env=None):
        self.command, self.log, self.env = command, log, env
        self.start()

    def start(self):
        with open(self.log, "ab") as log:
            self.process = subprocess.Popen(
                self.command, stdout=log, stderr=log, env={**os.environ, **(self.env or {})}
            )

    def wait_until(self, ready):
        def check():
            assert self.process.poll() is None, self.log.read_text()[-3000:]
            return ready()

        wait_for(check, lambda: f"{self.command[0]}:\n{self.log.read_text()[-3000:]}")

    def kill(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


class Etcd:
    """`members` real etcd servers. With `flags` that ask for TLS, pass `scheme="https"`."""

    def __init__(self, folder, members=1, host="127.0.0.1", scheme="http", flags=()):
        program = require("etcd")
        self.endpoints = [f"{host}:{unused_port()}" for _ in range(members)]
        peers = [f"http://127.0.0.1:{unused_port()}" for _ in range(members)]
        health = [f"http://127.0.0.1:{unused_port()}" for _ in range(members)]
        self.health = health
        self.members = [
            Server(
                [
                    *(program, f"--name=m{i}", f"--data-dir={folder}/etcd-{i}", "--unsafe-no-fsync", *flags),
                    f"--listen-client-urls={scheme}://{self.endpoints[i]}",
                    f"--advertise-client-urls={scheme}://{self.endpoints[i]}",
                    f"--listen-peer-urls={peers[i]}",
                    f"--initial-advertise-peer-urls={peers[i]}",
                    f"--listen-metrics-urls={health[i]}",
                    "--initial-cluster=" + ",".join(f"m{j}={peer}" for j, peer in enumerate(peers)),
                ],
                folder / f"etcd-{i}.log",
            )
            for i in range(members)
        ]
        self.wait_until_healthy()

    def wait_until_healthy(self):
        for member, url in zip(self.members, self.health, strict=True):
            member.wait_until(lambda url=url: answers(f"{url}/health"))

    def ctl(self, *arguments):
        command = [require("etcdctl"), f"--endpoints={','.join(self.endpoints)}", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True, timeout=60).stdout

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for member in self.members:
            member.kill()


class Minio(Server):
    KEY, SECRET = "test-key", "test-secret"

    def __init__(self, folder, host="127.0.0.1"):
        address = f"{host}:{unused_port()}"
        self.url = f"http://{address}"
        command = [require("minio"), "server", "--quiet", f"--address={address}", f"--certs-dir={folder}/certs"]
        env = {
            "MINIO_ROOT_USER": self.KEY,
            "MINIO_ROOT_PASSWORD": self.SECRET,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
        }
        super().__init__([*command, str(folder / "data")], folder / "minio.log", env)
        self.wait_until_ready()

    def wait_until_ready(self):
        self.wait_until(lambda: answers(f"{self.url}/minio/health/cluster"))

    @property
    def flyte_env(self):
        return {
            "FLYTE_AWS_ENDPOINT": self.url,
            "FLYTE_AWS_ACCESS_KEY_ID": self.KEY,
            "FLYTE_AWS_SECRET_ACCESS_KEY": self.SECRET,
        }

    def filesystem(self, **options):
        import s3fs

        return s3fs.S3FileSystem(
            endpoint_url=self.url, key=self.KEY, secret=self.SECRET, use_listings_cache=False, **options
        )

    @functools.cache  # noqa: B019 - Tests make few servers.
    def client(self):
        import botocore.session

        keys = {"aws_access_key_id": self.KEY, "aws_secret_access_key": self.SECRET}
        return botocore.session.get_session().create_client("s3", "us-east-1", endpoint_url=self.url, **keys)

    def read(self, prefix):
        """Every object under an s3:// prefix, by the rest of its name."""
        client, (bucket, _, start) = self.client(), prefix.removeprefix("s3://").partition("/")
        keys = [entry["Key"] for entry in client.list_objects_v2(Bucket=bucket, Prefix=start).get("Contents", [])]
        return {key.removeprefix(start): client.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys}

    def new_bucket(self):
        """Not through s3fs, whose thread may be in another network namespace."""
        name = f"b{uuid.uuid4().hex[:12]}"
        self.client().create_bucket(Bucket=name)
        return f"s3://{name}"
