import os

import pytest

from support import module, needs
from support.proxy import Proxy
from support.servers import Azurite, Minio, program


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    module("obstore")
    needs(program("minio"), "MinIO (`make tools`)")
    with Minio(tmp_path_factory.mktemp("minio")) as running:
        yield running


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    module("obstore")
    module("azure.storage.blob")
    needs(program("node") and Azurite.script.exists(), "Azurite (`make tools`)")
    with Azurite(tmp_path_factory.mktemp("azurite")) as running:
        yield running


@pytest.fixture
def url_on(monkeypatch, tmp_path):
    """Gives a new folder on a server, and hides this machine's own credentials and metadata service."""

    def url_on(server):
        for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_"))]:
            monkeypatch.delenv(name)
        isolation = {
            "AWS_CONFIG_FILE": str(tmp_path / "config"),
            "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials"),
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_METADATA_ENDPOINT": f"http://127.0.0.1:{server.port}",
            "AZURE_MSI_ENDPOINT": f"http://127.0.0.1:{server.port}",
        }
        for name, value in (isolation | server.environment).items():
            monkeypatch.setenv(name, value)
        return f"{server.bucket}/{tmp_path.name}"

    return url_on


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("minio", "azurite")])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def url(server, url_on):
    return url_on(server)


@pytest.fixture
def proxy(server, url, monkeypatch):
    """Requests for `url` go through it."""
    with Proxy(server.port) as running:
        for name, value in server.environment_for(running.port).items():
            monkeypatch.setenv(name, value)
        yield running
