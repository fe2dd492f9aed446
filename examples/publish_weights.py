"""A trainer publishes its weights as a patch after every step, and a second process keeps its own copy up to date.

    python examples/publish_weights.py s3://bucket/policy

The folder may also be a local one. For a MinIO server, set AWS_ENDPOINT_URL, AWS_ALLOW_HTTP=true and its two keys.
"""

import multiprocessing
import sys
import time

import torch

import statekeep as sk

STEPS = 8


def make_model():
    return torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 256))


def describe(model):
    return sum(parameter.detach().bfloat16().double().abs().sum().item() for parameter in model.parameters())


def train(folder):
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    for step in range(STEPS):
        model(torch.randn(16, 256)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        base = f"{step - 1}.safetensors" if step else None
        sk.save(model, f"{folder}/{step}.safetensors", base=base, dtype="bfloat16", overwrite=False)
    print(f"The trainer ends with weights that add up to {describe(model)}", flush=True)


def serve(folder):
    """It holds each patch's base already, so it downloads the patch and nothing else."""
    model = make_model().bfloat16()
    for step in range(STEPS):
        while True:
            try:
                sk.restore(model, f"{folder}/{step}.safetensors")
                break
            except FileNotFoundError:
                time.sleep(0.1)
    print(f"The server ends with weights that add up to {describe(model)}", flush=True)


if __name__ == "__main__":
    server = multiprocessing.get_context("spawn").Process(target=serve, args=(sys.argv[1],), daemon=True)
    server.start()
    train(sys.argv[1])
    server.join()
    sys.exit(server.exitcode)
