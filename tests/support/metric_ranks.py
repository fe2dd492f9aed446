"""A DDP job whose metrics count other values on each rank. It is launched twice, and checks what they have counted."""

import sys

import torch
import torch.distributed as dist
import torchmetrics

import statekeep as sk


def launch(folder, until):
    model = torch.nn.Linear(1, 1)
    model.seen, mean = torchmetrics.CatMetric(), torchmetrics.MeanMetric()
    state = {"model": torch.nn.parallel.DistributedDataParallel(model), "mean": mean}
    with sk.Run(folder, state, group=dist.group.WORLD) as run:
        for step in run.steps(until):
            mean.update(10.0 * dist.get_rank() + step)
            for _ in range(1 + dist.get_rank()):
                model.seen.update(float(step))
    return model.seen, mean


if __name__ == "__main__":
    dist.init_process_group("gloo")
    launch(sys.argv[1], 2)
    seen, mean = launch(sys.argv[1], 4)
    assert [float(each) for each in seen.value] == sorted([0.0, 1.0, 2.0, 3.0] * (1 + dist.get_rank()))
    assert mean.compute() == 6.5
    dist.destroy_process_group()
