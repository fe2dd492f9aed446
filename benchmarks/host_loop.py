"""What a background save costs a loop of tiny PyTorch calls, which is bound by the interpreter as a GPU's host loop is.

The loop runs from the end of the stall until the checkpoint is durable. It never sleeps, so whenever its thread
does not run, it is waiting for the GIL or for a core.
"""

import multiprocessing
import os
import pathlib
import time

import common
import peers
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import statekeep as sk
from support.servers import free_port


def cpu_of_children():
    fields = (
        pathlib.Path(f"/proc/{child.pid}/stat").read_text().split() for child in multiprocessing.active_children()
    )
    return sum(int(each[13]) + int(each[14]) for each in fields) / os.sysconf("SC_CLK_TCK")


def loop_until(is_done):
    """Returns the seconds that it lasted, for which it was held up, and of CPU that anything else took."""
    values = torch.ones(8)
    start, own, others = time.perf_counter(), time.thread_time(), time.process_time() + cpu_of_children()
    while not is_done():
        for _ in range(200):
            values = values.mul(0.5).add(1)
    lasted, own = time.perf_counter() - start, time.thread_time() - own
    return lasted, lasted - own, time.process_time() + cpu_of_children() - others - own


def case(save, path):
    def run():
        pending = []
        stall = common.seconds(lambda: pending.append(save()))
        write = getattr(pending[0], "upload_completion", pending[0])
        lasted, held_up, cpu = loop_until(write.done)
        write.result()
        common.remove(path)
        return {
            "stall": stall,
            "loop held up": held_up,
            "both": stall + held_up,
            "background CPU": cpu,
            "write": lasted,
        }

    return run


def compare(state, tensors, options):
    path, stager = options.folder / "checkpoint", peers.reused_stager()

    def dcp_in(kind, **more):
        return lambda: dcp.async_save(tensors, checkpoint_id=path, async_checkpointer_type=kind, **more)

    savers = {
        "statekeep": lambda: sk.save(state, path, background=True),
        "DCP, thread": dcp_in(AsyncCheckpointerType.THREAD, async_stager=stager),
        "DCP, process": dcp_in(AsyncCheckpointerType.PROCESS, async_stager=peers.reused_stager(is_shared=True)),
    }
    savers = {name: save for name, save in savers.items() if len(tensors) < 1000 or "process" not in name}
    common.ratio_table(
        common.interleaved({name: case(save, path) for name, save in savers.items()}, options.rounds), "statekeep"
    )


def main():
    options = common.arguments(rounds=5)
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    dist.init_process_group("gloo", rank=0, world_size=1)  # DCP's process needs one.
    deadline = time.perf_counter() + 2
    print(
        f"With no save, the loop is held up for {loop_until(lambda: time.perf_counter() > deadline)[1]:.3f} s in 2 s.\n"
    )
    print("GPT-2 with AdamW\n")
    state = common.gpt2_with_adamw()
    compare(state, common.flat_tensors(state), options)
    del state
    print("20,000 tensors of 64 KiB. DCP's process would need an open file for each.\n")
    compare(*[common.small_tensors()] * 2, options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
