"""How long a background save of GPT-2 with AdamW holds up training."""

import importlib.util

import common
import peers
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import statekeep as sk

COPY = "one memory copy"


def reused_stager():
    return DefaultStager(StagingOptions(False, False, False, False))  # No pinning, sharing or GPU streams here.


def finish_dcp(response):
    getattr(response, "upload_completion", response).result()


def main():
    options = common.arguments(rounds=9)
    state = common.gpt2_with_adamw()
    tensors, path = common.flat_tensors(state), options.folder / "checkpoint"
    spare = [torch.zeros_like(tensor) for tensor in tensors.values()]
    stager = reused_stager()

    def case(start, finish):
        def run():
            pending = []
            stall = common.seconds(lambda: pending.append(start()))
            finish(pending[0])
            common.remove(path)
            return {"stall": stall}

        return run

    cases = {
        COPY: case(lambda: [to.copy_(tensor) for to, tensor in zip(spare, tensors.values(), strict=True)], len),
        "statekeep": case(lambda: sk.save(state, path, background=True), lambda future: future.result()),
        "DCP async_save": case(lambda: dcp.async_save(tensors, checkpoint_id=path), finish_dcp),
        "DCP, reused DefaultStager": case(
            lambda: dcp.async_save(tensors, checkpoint_id=path, async_stager=stager), finish_dcp
        ),
    }
    if importlib.util.find_spec("orbax"):
        ocp, handler = peers.orbax_handler()
        orbax = ocp.AsyncCheckpointer(handler)
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        cases["Orbax"] = case(lambda: orbax.save(path, arrays), lambda _: orbax.wait_until_finished())
    common.ratio_table(common.interleaved(cases, options.rounds), COPY)


if __name__ == "__main__":
    main()
