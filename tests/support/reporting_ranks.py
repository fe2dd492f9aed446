"""Jobs that report at the top of an item. Each is launched twice, and checks its steps and its resume."""

import pathlib
import sys
import warnings

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import statekeep as sk


def whole(weight):
    return weight.full_tensor() if isinstance(weight, DTensor) else weight.detach().clone()


def launch(folder, *, is_sharded, reporters, stop_at=None):
    """Every item adds 1 to each weight. The metric is their value."""
    model = torch.nn.ParameterDict()
    for name in "abcd":
        zeros = torch.zeros(4, 2)
        model[name] = distribute_tensor(zeros, init_device_mesh("cpu", (2,)), [Shard(0)]) if is_sharded else zeros
    keep = sk.Keep(best=9, metric="value")
    with sk.Run(folder, {"model": model}, group=dist.group.WORLD, keep=keep) as run:
        for step in run.steps(5):
            if step == stop_at:
                break
            if step % 2 and dist.get_rank() in reporters:
                run.report(value=step)
            with torch.no_grad():
                for weight in model.parameters():
                    weight += 1
    assert all(whole(weight).eq(stop_at or 5).all() for weight in model.parameters())
    values = {
        step.step: {x for w in sk.load(step)["model"].values() for x in w.flatten().tolist()}
        for step in run.checkpoints
    }
    assert values == {step: {step} for step in values}
    return {step.step: step.metrics for step in run.checkpoints}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    root = pathlib.Path(sys.argv[1])
    warnings.simplefilter("error", sk.CheckpointWarning)
    warnings.filterwarnings("ignore", "The run has spent")  # It saves far more often than it trains.
    for name, options in {"replicas": (False, {0}), "shards": (True, {0, 1})}.items():
        launch(root / name, is_sharded=options[0], reporters=options[1], stop_at=2)
        found = launch(root / name, is_sharded=options[0], reporters=options[1])
        assert found == {1: {"value": 1}, 3: {"value": 3}, 5: {}}, found
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = launch(root / "half a copy", is_sharded=True, reporters={0})
    assert not any(found.values())
    assert dist.get_rank() or any("so it is left out" in str(each.message) for each in caught)
    dist.destroy_process_group()
