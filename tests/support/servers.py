"""Real servers on the loopback interface with dummy credentials, for tests and benchmarks."""

import base64
import itertools
import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock
from urllib.parse import quote

import programs

USER = "tester"
# Contains characters that are reserved in URLs.
PASSWORD = "hunter2@pass/word#1"
AZURE_KEY = base64.b64encode(b"hunter2, a made-up key for the emulator ???").decode()
_BUCKET = "checkpoints"
_prefix_numbers = itertools.count()


@dataclass
class Server:
    template: str
    port: int
    password: str = PASSWORD
    node_ports: tuple[int, ...] = ()  # of a cluster

    def make_prefix(self):
        return f"prefix{os.getpid()}-{next(_prefix_numbers)}"

    def make_url(self, prefix=None, port=None, password=None):
        """Return the URL of a remote in this server, by default with an unused prefix."""
        return self.template.format(
            prefix=prefix or self.make_prefix(),
            port=port or self.port,
            password=password or self.password,
        )


@contextmanager
def run_minio():
    import boto3

    port = _reserve_port()
    variables = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD}
    variables |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "MINIO_CALLHOME_ENABLE": "off"}
    executable = programs.install_minio() / "bin/minio"
    with _create_directory() as directory:
        command = [executable, "server", "--address", f"127.0.0.1:{port}", directory / "data"]
        with _run_process(command, directory, port, variables):
            client = boto3.client(
                "s3",
                endpoint_url=f"http://127.0.0.1:{port}",
                aws_access_key_id=USER,
                aws_secret_access_key=PASSWORD,
                region_name="us-east-1",
            )
            for bucket in (_BUCKET, "open"):
                _retry_until_success(lambda bucket=bucket: client.create_bucket(Bucket=bucket))
            statement = {"Effect": "Allow", "Principal": "*", "Action": "s3:*"}
            statement["Resource"] = ["arn:aws:s3:::open", "arn:aws:s3:::open/*"]
            policy = {"Version": "2012-10-17", "Statement": [statement]}
            client.put_bucket_policy(Bucket="open", Policy=json.dumps(policy))
            endpoint = "endpoint=http://127.0.0.1:{port}"
            yield Server(f"s3://{USER}:{{password}}@{_BUCKET}/{{prefix}}?{endpoint}", port)


def make_gcs_server(minio_server):
    """Return a GCS endpoint that `minio_server` serves.

    obstore uses the XML API of GCS, which no emulator implements and which differs from S3 only in
    request signing.
    """
    account = dict.fromkeys(["private_key", "private_key_id", "client_email"], "")
    key = quote(json.dumps(account | {"disable_oauth": True}))
    options = f"base_url=http://127.0.0.1:{{port}}&skip_signature=true&service_account_key={key}"
    return Server(f"gs://open/{{prefix}}?{options}", minio_server.port)


@contextmanager
def run_azurite():
    from azure.storage.blob import ContainerClient

    port = _reserve_port()
    binaries = programs.install_azurite() / "bin"
    command = [binaries / "node", binaries / "azurite-blob", "--blobHost", "127.0.0.1"]
    command += ["--blobPort", port, "--inMemoryPersistence", "--disableTelemetry", "--silent"]
    command += ["--skipApiVersionCheck"]
    accounts = {"AZURITE_ACCOUNTS": f"{USER}:{AZURE_KEY}"}
    with _create_directory() as directory, _run_process(command, directory, port, accounts):
        credential = {"account_name": USER, "account_key": AZURE_KEY}
        ContainerClient(f"http://127.0.0.1:{port}/{USER}", _BUCKET, credential).create_container()
        endpoint = f"endpoint=http://127.0.0.1:{{port}}/{USER}"
        yield Server(f"az://{USER}:{{password}}@{_BUCKET}/{{prefix}}?{endpoint}", port, AZURE_KEY)


@contextmanager
def run_postgresql():
    import psycopg

    binaries = programs.install_postgresql() / "bin"
    user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
    port = _reserve_port()
    with _create_directory(user) as directory:
        (directory / "password").write_text(PASSWORD)
        subprocess.run(
            [binaries / "initdb", "-D", "data", "-U", USER, "--pwfile=password", "-NA", "md5"],
            cwd=directory,
            user=user,
            check=True,
            capture_output=True,
        )
        command = [binaries / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", port, "-k", ""]
        with _run_process([*command, "-N", "300"], directory, port, user=user):
            connection_options = {
                "host": "127.0.0.1",
                "port": port,
                "user": USER,
                "password": PASSWORD,
            }
            _retry_until_success(
                lambda: psycopg.connect(dbname="postgres", **connection_options).close()
            )
            address = "127.0.0.1:{port}/postgres?prefix={prefix}"
            yield Server(f"postgresql://{USER}:{{password}}@{address}", port)


@contextmanager
def run_redis(*options, install=programs.install_redis):
    port = _reserve_port()
    command = [install() / "bin/redis-server", "--bind", "127.0.0.1"]
    command += ["--port", port, "--requirepass", PASSWORD, "--save", "", *options]
    with _create_directory() as directory, _run_process(command, directory, port):
        yield Server("redis://:{password}@127.0.0.1:{port}/0?prefix={prefix}", port)


def run_redis_7():
    return run_redis(install=programs.install_redis_7)


@contextmanager
def run_redis_cluster():
    """Run two nodes, each with half of the slots."""
    import redis

    with ExitStack() as stack:
        nodes = []
        for first_slot in (0, 8192):
            bus_port = _reserve_port()
            options = ("--cluster-enabled", "yes", "--cluster-port", bus_port)
            node = stack.enter_context(run_redis(*options))
            client = stack.enter_context(redis.Redis("127.0.0.1", node.port, password=PASSWORD))
            client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", first_slot + 1)
            client.execute_command("CLUSTER", "ADDSLOTSRANGE", first_slot, first_slot + 8191)
            nodes.append((node, client))
        nodes[0][1].execute_command("CLUSTER", "MEET", "127.0.0.1", node.port, bus_port)

        def check_ready():
            for _, client in nodes:
                assert client.execute_command("CLUSTER INFO")["cluster_state"] == "ok"

        _retry_until_success(check_ready)
        yield replace(node, node_ports=tuple(node.port for node, _ in nodes))


@contextmanager
def run_dynalite():
    """Run a DynamoDB emulator that has one empty table. It accepts any credentials."""
    from nbcheckpoint.remote.backends.registry import create_backend, resolve_remote_url

    port = _reserve_port()
    command = [
        programs.install_azurite() / "bin/node",
        programs.install_dynalite() / "bin/dynalite",
    ]
    command += ["--host", "127.0.0.1", "--port", port, "--createTableMs", 0]
    with _create_directory() as directory, _run_process(command, directory, port):
        options = "region=us-east-1&endpoint=http://127.0.0.1:{port}"
        server = Server(f"dynamodb://{USER}:{{password}}@{_BUCKET}/{{prefix}}?{options}", port)
        with isolate_aws_configuration(directory):
            backend = create_backend(resolve_remote_url(server.make_url()))
            backend.put_object("a/b", b"")
            backend.delete_object("a/b")
        yield server


def isolate_aws_configuration(home):
    """Return a context manager in which clients see neither `AWS_*` variables nor a real account."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    variables |= {"HOME": str(home), "AWS_EC2_METADATA_DISABLED": "true"}
    return mock.patch.dict(os.environ, variables, clear=True)


class TcpProxy:
    """A proxy for `port` that counts bytes. Its `state` is "up", "down" or "silent"."""

    def __init__(self, port):
        self.state = "up"
        self.byte_count = 0
        self._target_port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = []
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def drop_connections(self):
        while self._sockets:
            with suppress(OSError), self._sockets.pop() as connection:
                connection.shutdown(socket.SHUT_RDWR)

    def close(self):
        """Drop all connections, but keep the port bound so that late requests reach no other
        server.
        """
        self.state = "down"
        self.drop_connections()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                if self.state == "down":
                    client.close()
                    continue
                pair = client, socket.create_connection(("127.0.0.1", self._target_port))
                self._sockets += pair
                for sockets in (pair, pair[::-1]):
                    sockets[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._forward_data, args=sockets, daemon=True).start()

    def _forward_data(self, source, target):
        with suppress(OSError):
            while (data := source.recv(1 << 20)) and self.state != "down":
                if self.state == "up":
                    self.byte_count += len(data)
                    target.sendall(data)
        for connection in (source, target):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


@contextmanager
def _create_directory(owner=None):
    with tempfile.TemporaryDirectory() as directory:
        if owner:
            shutil.chown(directory, owner)
        yield Path(directory)


@contextmanager
def _run_process(command, directory, port, variables=None, user=None):
    environment = {"PATH": os.environ["PATH"], "HOME": str(directory), **(variables or {})}
    with ExitStack() as stack:
        log = stack.enter_context(open(directory / "log", "wb"))
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=directory,
            env=environment,
            user=user,
            stdout=log,
            stderr=log,
        )
        stack.callback(process.wait)
        stack.callback(process.send_signal, 2)

        def check_listening():
            if process.poll() is not None:
                raise SystemExit(f"{command[0]} exited: {(directory / 'log').read_text()}")
            socket.create_connection(("127.0.0.1", port)).close()

        _retry_until_success(check_listening)
        yield


def _retry_until_success(operation):
    deadline = time.monotonic() + 60
    while True:
        try:
            return operation()
        except Exception:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def _reserve_port():
    """Return a port in TIME_WAIT, which the system does not assign to another socket."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()):
            listener.accept()[0].close()
        return listener.getsockname()[1]
