import os
import sys

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, max_examples=100, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=4")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")]))

# Without bytecode, each of the hundreds of interpreters that the tests start would compile statekeep again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

QUICK_FOLDERS = {"adapters", "formats", "native", "objects", "snapshot"}


def pytest_collection_modifyitems(items):
    """The quick tests go last, so that no worker is left with a long one when the others have finished."""
    items.sort(key=lambda item: item.path.parent.name in QUICK_FOLDERS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


@pytest.fixture(autouse=True)
def no_warning_of_waiting(request):
    """Most tests save far more often than they train, and how long they wait is chance."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.name != "test_pace.py":
            patch.setattr("statekeep.run.pace._LEAST_TO_MENTION", float("inf"))
        yield
