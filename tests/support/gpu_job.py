"""`python gpu_job.py FOLDER DEVICE KIND [STEP]` trains with dropout on the device, and is killed at STEP."""

import os
import signal
import sys
import warnings

import torch

import statekeep as sk
from support import raw_bytes

folder, device, kind, *kill_at = sys.argv[1:]
warnings.simplefilter("error", sk.CheckpointWarning)
warnings.filterwarnings("ignore", "The run has spent")  # It saves far more often than it trains.
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)
torch.manual_seed(0)

model = torch.nn.Sequential(torch.nn.Linear(64, 512), torch.nn.Dropout(), torch.nn.Linear(512, 64)).to(device)
rate = torch.tensor(1e-3, device=device)
optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True, capturable=kind == "graph")
scaler = torch.amp.GradScaler(device, growth_interval=4, enabled=kind == "mixed")
batch = torch.zeros(32, 64, device=device)


def step():
    with torch.autocast(device, torch.float16, enabled=kind == "mixed"):
        loss = (model(batch) - batch).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=kind != "graph")


train = step
if kind == "graph":  # It is captured before the resume, which must then leave every tensor at its address.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    train = graph.replay

with sk.Run(folder, {"model": model, "optimizer": optimizer, "scaler": scaler}, every=3) as run:
    for number in run.steps(14):
        if [str(number)] == kill_at:
            run.wait()
            os.kill(os.getpid(), signal.SIGKILL)
        batch.normal_()
        optimizer.param_groups[0]["lr"].mul_(0.9)
        train()
ended = [*model.parameters(), *(slot for slots in optimizer.state.values() for slot in slots.values())]
raw_bytes.write({"tensors": [tensor.detach().cpu() for tensor in ended], "scale": scaler.get_scale()}, f"{folder}.end")
