"""How long a background save holds up its caller, and the CPU time that its write then takes."""

import importlib.util
import time

import common
import numpy as np
import peers
import torch
import torch.distributed.checkpoint as dcp
import xxhash

import statekeep as sk
from statekeep.runtime import buffers

FLOOR = "one copy; one pass of XXH3"


def floor(tensors):
    """PyTorch's own copy, on all its threads, and the hash of as many bytes on one."""
    spare = [torch.zeros_like(tensor) for tensor in tensors.values()]
    flat = buffers.allocate(sum(tensor.nbytes for tensor in spare))
    np.frombuffer(flat, np.uint8)[:] = 1
    return lambda: {
        "stall": common.seconds(lambda: [to.copy_(one) for to, one in zip(spare, tensors.values(), strict=True)]),
        "background CPU": common.seconds_and_cpu(lambda: xxhash.xxh3_128_digest(flat))[1],
    }


def case(start, finish, tidy):
    def run():
        pending = []
        stall, cpu = common.seconds(lambda: pending.append(start())), time.process_time()
        finish(pending[0])
        cpu = time.process_time() - cpu
        tidy()
        return {"stall": stall, "background CPU": cpu}

    return run


def compare(state, tensors, options, *, with_peers):
    path, stager = options.folder / "checkpoint", peers.reused_stager()

    def tidy():
        common.remove(path)

    with sk.Run(options.folder / "run", state, keep=sk.Keep(last=1)) as run:
        cases = {
            FLOOR: floor(tensors),
            "statekeep": case(lambda: sk.save(state, path, background=True), lambda write: write.result(), tidy),
        }
        in_a_run = {
            FLOOR: cases[FLOOR],
            "statekeep, a run's step": case(lambda: run.save(run.step + 1), lambda _: run.wait(), tidy),
        }
        if with_peers:
            cases["DCP async_save"] = case(lambda: dcp.async_save(tensors, checkpoint_id=path), peers.finish_dcp, tidy)
            cases["DCP, reused DefaultStager"] = case(
                lambda: dcp.async_save(tensors, checkpoint_id=path, async_stager=stager), peers.finish_dcp, tidy
            )
        if with_peers and importlib.util.find_spec("orbax"):
            ocp, handler = peers.orbax_handler()
            orbax = ocp.AsyncCheckpointer(handler)
            arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
            cases["Orbax"] = case(lambda: orbax.save(path, arrays), lambda _: orbax.wait_until_finished(), tidy)
        for each in (cases, in_a_run):  # Apart, since a staging buffer keeps only its last plan.
            common.ratio_table(common.interleaved(each, options.rounds), FLOOR)
    common.remove(options.folder / "run")


def main():
    options = common.arguments(rounds=5, peers=1)
    print("20,000 tensors of 64 KiB\n")
    compare(*[common.small_tensors()] * 2, options, with_peers=False)
    print("GPT-2 with AdamW\n")
    state = common.gpt2_with_adamw()
    compare(state, common.flat_tensors(state), options, with_peers=options.peers)


if __name__ == "__main__":
    main()
