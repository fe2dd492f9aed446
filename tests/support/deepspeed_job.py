"""Real DeepSpeed engines on two ranks. It needs deepspeed, which the tests do not install:

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 tests/support/deepspeed_job.py FOLDER
"""

import os
import sys
import warnings
from pathlib import Path

os.environ.setdefault("DS_ACCELERATOR", "cpu")
import deepspeed
import pytest
import torch
import torch.distributed as dist

import statekeep as sk


def plain_model(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(40, 40), torch.nn.Linear(40, 4))


def build(stage, precision, model):
    zero = {"stage": stage, "reduce_bucket_size": 4000, "allgather_bucket_size": 4000}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "zero_allow_untested_optimizer": True}
    config |= {precision: {"enabled": True}} if precision else {}
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config, dist_init_required=False)[0]
    return engine, optimizer


def step(engine):
    output = engine(torch.ones(1, 40, dtype=next(engine.parameters()).dtype))
    engine.backward(output.float().square().sum())
    engine.step()
    return output.detach()


def assert_refused(value, words):
    sk.save({"x": {}}, path := FOLDER / "nothing", group=WORLD)
    with pytest.raises(sk.UnsupportedValueError, match=words):
        sk.save({"x": value}, path, group=WORLD)
    with pytest.raises(sk.UnsupportedValueError, match=words):
        sk.Run(FOLDER / "refused", {"x": value}).__enter__()
    return path


def restored_weights_outlast_a_step(stage, precision):
    for pick in (lambda engine: engine, lambda engine: engine.module)[: 2 if stage else 1]:
        (old, _), (new, _) = (build(stage, precision, plain_model(seed)) for seed in (0, 1))
        sk.save(pick(old), FOLDER / "weights", group=WORLD)
        sk.restore(pick(new), FOLDER / "weights", group=WORLD)
        for _ in range(2):
            assert torch.equal(step(new), step(old)), (stage, precision)
    if stage or precision:
        with pytest.raises(sk.UnsupportedValueError, match="save_checkpoint"):
            sk.restore({"x": old.optimizer}, assert_refused(old.optimizer, "save_checkpoint"), group=WORLD)


def stage_3_is_refused_with_advice_that_works():
    engine, handed = build(3, None, plain_model(0))
    for value in (engine, engine.module, engine.state_dict()):
        assert_refused(value, "placeholder")
    for value in (engine.optimizer, handed):
        assert_refused(value, "save_checkpoint")
    step(engine)
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        sk.save(engine, FOLDER / "gathered", group=WORLD)
    with pytest.raises(sk.UnsupportedValueError, match="placeholder"):
        sk.restore(build(3, None, plain_model(1))[0], FOLDER / "gathered", group=WORLD)
    sk.restore(model := plain_model(1), FOLDER / "gathered", group=WORLD)
    assert torch.equal(step(build(3, None, model)[0]), step(engine))


if __name__ == "__main__":
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It takes long to compile.
    dist.init_process_group("gloo")
    FOLDER, WORLD = Path(sys.argv[1]), dist.group.WORLD
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", sk.CheckpointWarning)
    warnings.filterwarnings("ignore", "The run has spent")  # It saves far more often than it trains.
    for options in ((0, None), (0, "bf16"), (1, None), (1, "bf16"), (2, None), (2, "bf16")):
        restored_weights_outlast_a_step(*options)
    stage_3_is_refused_with_advice_that_works()
    dist.barrier()
    dist.destroy_process_group()
