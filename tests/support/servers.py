"""Real servers and launchers, on the loopback address only."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request

from support import ROOT

BUCKET = "s3://checkpoints"


def program(name):
    return shutil.which(name, path=f"{ROOT / '.tools' / 'bin'}{os.pathsep}{os.environ['PATH']}")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Minio:
    def __init__(self, folder):
        self._folder, self._address = folder, f"127.0.0.1:{free_port()}"
        (folder / BUCKET[5:]).mkdir(parents=True, exist_ok=True)
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://{self._address}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "test-access-key",
            "AWS_SECRET_ACCESS_KEY": "test-secret-key",
        }

    def start(self):
        settings = {"ROOT_USER": "test-access-key", "ROOT_PASSWORD": "test-secret-key"}
        settings |= dict.fromkeys(("UPDATE", "BROWSER", "CALLHOME_ENABLE"), "off")
        self._process = subprocess.Popen(
            [program("minio"), "server", self._folder, "--address", self._address],
            env={**os.environ, **{f"MINIO_{key}": value for key, value in settings.items()}},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        for _ in range(600):
            with contextlib.suppress(OSError), urllib.request.urlopen(f"http://{self._address}/minio/health/cluster"):
                return self
            time.sleep(0.05)
        self.stop()
        raise TimeoutError("MinIO did not start")

    def stop(self, *_):
        self._process.kill()
        self._process.wait()

    __enter__, __exit__ = start, stop


def torchrun(ranks, script, *args, **options):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run([*launcher, *address, script, *map(str, args)], env=environment, text=True, **options)


def mpiexec(ranks, script, *args, **options):
    launcher = program("mpiexec")
    library = os.path.join(os.path.dirname(os.path.dirname(launcher)), "lib")
    environment = {**os.environ, "MPI4PY_LIBMPI": library, "UCX_TLS": "self,sm", "FI_PROVIDER": "shm"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT / ".tools" / "python"), os.environ.get("PYTHONPATH", "")])
    command = [launcher, "-hosts", "127.0.0.1", "-n", str(ranks), sys.executable, script, *map(str, args)]
    return subprocess.run(command, env=environment, text=True, **options)
