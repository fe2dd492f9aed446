import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time

import numpy as np
import pytest

import statekeep as sk
from support import SUPPORT, forking, module
from support.servers import free_port

jax = module("jax")
module("optax"), module("flax")

pytestmark = pytest.mark.xdist_group("jax processes")

CHECKS = (
    "messages_arrive_in_order",
    "any_mesh_to_any_other",
    "only_own_shards_are_touched",
    "nnx_is_filled_in_place",
    "whole_arrays_leave_a_run_to_its_process",
)


def job(folder, *names):
    """The exit codes, and all that was printed. As a launcher would, it ends the job when a process fails."""
    environment = {**os.environ, "XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    filters = ["-W", "error::UserWarning", "-W", "ignore:The run has spent"]
    command, port = [sys.executable, *filters, SUPPORT / "jax_jobs.py"], str(free_port())
    with tempfile.TemporaryFile("a+") as output:
        processes = [
            subprocess.Popen([*command, rank, port, folder, *names], env=environment, stdout=output, stderr=output)
            for rank in "01"
        ]
        try:
            while None in (codes := [process.poll() for process in processes]):
                output.seek(0)
                if -signal.SIGKILL in codes or "Traceback" in output.read():  # JAX waits minutes for the other.
                    time.sleep(0.2)
                    break
                time.sleep(0.05)
        finally:
            for process in processes:
                process.kill()
        codes = [process.wait() for process in processes]
        output.seek(0)
        return codes, output.read()


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """The folder and the output of a job that ends with a kill."""
    folder = tmp_path_factory.mktemp("jax")
    return folder, job(folder, *CHECKS, "whole_run", "killed_run")[1]


@pytest.mark.parametrize("name", CHECKS)
def test_on_two_processes(name, first):
    assert first[1].count(f"{name} is done") == 2, first[1]


def test_one_process_reads_what_two_saved(first):
    from support.jax_jobs import VALUES

    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.sharding.PartitionSpec("x"))
    made = sk.load(first[0] / "layouts", device=sharding, group="jax")
    assert len(made) >= 6
    for arrays in made.values():
        assert {name: np.asarray(array).tobytes() for name, array in arrays.items()} == {
            name: values.tobytes() for name, values in VALUES.items()
        }


def test_a_run_resumes_bit_identically_and_checkpoints_pass_through_pytorch(first):
    torch, folder = module("torch"), first[0]
    model = torch.nn.ParameterDict({"matrix": torch.zeros(8, 12)})
    sk.restore(model, folder / "layouts", root="crossed", include="matrix")
    assert torch.equal(model["matrix"], torch.arange(96.0).reshape(8, 12))
    done = forking.torchrun(2, SUPPORT / "export_ranks.py", "doubles_jaxs", folder)
    assert done.returncode == 0, done.stdout + done.stderr

    assert sk.Run(folder / "broken").latest.step == 3
    codes, output = job(folder, "terminated_run")
    assert codes == [128 + signal.SIGTERM] * 2, output
    assert output.count("broken starts at 3") == 2
    codes, output = job(folder, "finished_run", "reads_pytorchs")
    assert codes == [0, 0], output
    assert output.count("broken starts at 7") == 2
    for rank in range(2):
        whole, broken = (pickle.loads((folder / f"{name}.rank{rank}").read_bytes()) for name in ("whole", "broken"))
        assert whole == broken
        assert whole["['rate']"][1]  # It is still weakly typed.
