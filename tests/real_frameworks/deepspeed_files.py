"""Run by torchrun with DeepSpeed: train at each stage, save, and note the weights and moments that it reports.

Adam's betas are zero, so its moments are the last gradient and its square.
"""

import sys

import deepspeed
import torch
from deepspeed.utils import safe_get_full_grad
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It takes long to compile.
deepspeed.init_distributed("gloo")
for stage, has_bf16 in ((1, True), (2, False), (3, True)):
    torch.manual_seed(0)
    sizes = [(3, 7), (7, 7), (7, 7), (7, 1)]
    model = torch.nn.Sequential(*(torch.nn.Linear(*size) for size in sizes))
    model[2].weight = model[1].weight
    model[0].bias.requires_grad_(False)
    model.register_buffer("count", torch.tensor(5))
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    groups = [{"params": [each for each in trained.values() if each.ndim == ndim]} for ndim in (1, 2)]
    settings = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "sub_group_size": 10}
    config = {"train_micro_batch_size_per_gpu": 2, "bf16": {"enabled": has_bf16}, "zero_optimization": settings}
    optimizer = torch.optim.AdamW(groups, betas=(0.0, 0.0))
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config | {"gradient_clipping": 0.0})
    for _ in range(2):
        engine.backward(engine(torch.randn(2, 3, dtype=torch.bfloat16 if has_bf16 else None)).sum())
        grads = {name: safe_get_full_grad(each) for name, each in trained.items()}
        engine.step()
    engine.save_checkpoint(folder := f"{sys.argv[1]}/stage{stage}")
    moments = {name: {"exp_avg": grad, "exp_avg_sq": grad * grad} for name, grad in grads.items()}
    if engine.global_rank == 0:
        torch.save({"model": get_fp32_state_dict_from_zero_checkpoint(folder), "moments": moments}, f"{folder}.pt")

model = torch.nn.Sequential(torch.nn.Linear(3, 7), torch.nn.Linear(7, 1))
optimizer, config["bf16"] = torch.optim.AdamW(model.parameters(), lr=0.1, betas=(0.8, 0.9)), {"enabled": False}
settings["sub_group_size"] = 10**9
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config | {"gradient_clipping": 0.0})
for folder in ("earlier", "moving", "later"):
    engine.backward(engine(torch.randn(2, 3)).square().sum())
    grads = {name: safe_get_full_grad(each) for name, each in model.named_parameters()}
    engine.step()
    engine.save_checkpoint(f"{sys.argv[1]}/{folder}")
if engine.global_rank == 0:
    later = get_fp32_state_dict_from_zero_checkpoint(f"{sys.argv[1]}/later")
    torch.save({"model": later, "grads": grads}, f"{sys.argv[1]}/moving.pt")
