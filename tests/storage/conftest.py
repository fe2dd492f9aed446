import os

import pytest

from support import module, needs
from support.servers import BUCKET, Minio, program


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    module("obstore")
    needs(program("minio"), "MinIO (`make tools`)")
    with Minio(tmp_path_factory.mktemp("minio")) as running:
        yield running


@pytest.fixture
def url(server, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    return f"{BUCKET}/{tmp_path.name}"
