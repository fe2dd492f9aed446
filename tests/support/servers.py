"""Real servers and launchers, on the loopback address only."""

import base64
import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request

import pytest

from support import ROOT, module

_NAME = "checkpoints"
BUCKET = f"s3://{_NAME}"


def program(name):
    return shutil.which(name, path=f"{ROOT / '.tools' / 'bin'}{os.pathsep}{os.environ['PATH']}")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class _Server:
    """An object store with one bucket, whose URL is `bucket`."""

    def __init__(self, folder):
        self._folder, self.port = folder, free_port()
        self.environment = self.environment_for(self.port)

    def _launch(self, command, settings, is_ready):
        self._process = subprocess.Popen(
            command, env={**os.environ, **settings}, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        for _ in range(1200):
            with contextlib.suppress(OSError), is_ready():
                return
            time.sleep(0.05)
        self.stop()
        raise TimeoutError(f"{type(self).__name__} did not start")

    def stop(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()


class Minio(_Server):
    bucket = BUCKET
    access_key, secret_key = "test-access-key", "test-secret-key"

    def environment_for(self, port):
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
        }

    def start(self):
        (self._folder / _NAME).mkdir(parents=True, exist_ok=True)
        settings = {"ROOT_USER": self.access_key, "ROOT_PASSWORD": self.secret_key}
        settings |= dict.fromkeys(("UPDATE", "BROWSER", "CALLHOME_ENABLE"), "off")
        self._launch(
            [program("minio"), "server", self._folder, "--address", f"127.0.0.1:{self.port}"],
            {f"MINIO_{key}": value for key, value in settings.items()},
            lambda: urllib.request.urlopen(f"http://127.0.0.1:{self.port}/minio/health/cluster"),
        )

    def client(self):
        """The store's own client, as an oracle."""
        return (
            module("boto3")
            .Session(self.access_key, self.secret_key, region_name="us-east-1")
            .client("s3", endpoint_url=f"http://127.0.0.1:{self.port}")
        )


class Azurite(_Server):
    bucket = f"az://{_NAME}"
    script = ROOT / ".tools/azurite/node_modules/azurite/dist/src/blob/main.js"
    secret_key = base64.b64encode(b"test-secret-key").decode()

    def environment_for(self, port):
        return {
            "AZURE_STORAGE_ENDPOINT": f"http://127.0.0.1:{port}/dummy",
            "AZURE_ALLOW_HTTP": "true",
            "AZURE_STORAGE_ACCOUNT_NAME": "dummy",
            "AZURE_STORAGE_ACCOUNT_KEY": self.secret_key,
        }

    def start(self):
        self._folder.mkdir(parents=True, exist_ok=True)
        address = ["--blobHost", "127.0.0.1", "--blobPort", str(self.port)]
        options = ["--location", self._folder, "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
        blobs = module("azure.storage.blob")
        self._launch(
            [program("node"), self.script, *address, *options],
            {"AZURITE_ACCOUNTS": f"dummy:{self.secret_key}"},
            lambda: socket.create_connection(("127.0.0.1", self.port)),
        )
        credential = {"account_name": "dummy", "account_key": self.secret_key}
        try:
            with blobs.BlobServiceClient(self.environment["AZURE_STORAGE_ENDPOINT"], credential) as service:
                service.create_container(_NAME)
        except BaseException:
            self.stop()
            raise


def only_on_minio(test):
    """For a test of what only S3 has."""
    return pytest.mark.parametrize("server", ["minio"], indirect=True)(pytest.mark.xdist_group("minio")(test))


def torchrun_options(ranks):
    return [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]


def torchrun(ranks, script, *args, **options):
    launcher = [sys.executable, "-m", "torch.distributed.run", *torchrun_options(ranks)]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run([*launcher, script, *map(str, args)], env=environment, text=True, **options)


def mpiexec(ranks, script, *args, **options):
    launcher = program("mpiexec")
    library = os.path.join(os.path.dirname(os.path.dirname(launcher)), "lib")
    environment = {**os.environ, "MPI4PY_LIBMPI": library, "UCX_TLS": "self,sm", "FI_PROVIDER": "shm"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT / ".tools" / "python"), os.environ.get("PYTHONPATH", "")])
    command = [launcher, "-hosts", "127.0.0.1", "-n", str(ranks), sys.executable, script, *map(str, args)]
    return subprocess.run(command, env=environment, text=True, **options)
