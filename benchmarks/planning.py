"""Simulate rank 0's work in saving a trillion-parameter expert model with Adam from up to 16,384 ranks.

The real planner runs on encoded messages; no array is written and no network is involved. One rank of each pipeline
stage and expert group is a real `Part`. The others send its messages, with their own boxes.
"""

import gc
import itertools
import math
import time

import common
import msgspec
import numpy as np

from statekeep.adapters import table as adapters
from statekeep.adapters.registered import PerRank
from statekeep.distributed import messages
from statekeep.distributed.leader import Leader
from statekeep.distributed.part import Part
from statekeep.native import folder, reading
from statekeep.native.manifest import FileRecord
from statekeep.objects.capture import capture
from statekeep.run.record import RankRecord
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array, LivePiece
from statekeep.snapshot.boxes import Box
from statekeep.snapshot.selection import NameFilter
from statekeep.snapshot.tree import Branch
from statekeep.storage.locating import locate

WIDTH, HIDDEN, LAYERS, EXPERTS = 7168, 2048, 64, 384
DENSE = [(1536, WIDTH), (12288, 1536), (576, WIDTH), (16384, 512), (WIDTH, 8192), (EXPERTS, WIDTH), (WIDTH,), (WIDTH,)]
EXPERT = [(HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)]
STAGES, EXPERT_GROUPS = 16, 64
FLOAT, SAVE = np.dtype("f4"), "0" * 16
STEMS = ("model", "optimizer", "state")
encode = msgspec.msgpack.encode


class OnDevice(LivePiece):
    is_on_device = True

    def __init__(self, box, content):
        self.box, self.content = box, content

    def start_fingerprint(self):
        return lambda: self.content


def rows_of(shape, index, count):
    rows = -(-shape[0] // count)
    start = min(index * rows, shape[0])
    return Box((start, 0, 0)[: len(shape)], (min(rows, shape[0] - start), *shape[1:]))


def box_of(shape, group, shard, shards):
    """FSDP cuts an expert over the ranks of its group, and the rest over all of the stage."""
    if len(shape) == 3:
        experts, rows = rows_of(shape, group, EXPERT_GROUPS), rows_of(shape[1:], shard, shards)
        return Box((experts.start[0], *rows.start), (experts.shape[0], *rows.shape))
    return (
        rows_of(shape, shard, shards)
        if shape in EXPERT
        else rows_of(shape, group * shards + shard, EXPERT_GROUPS * shards)
    )


def shapes_of(naming, stage, group):
    local, shapes = EXPERTS // EXPERT_GROUPS, {}
    for layer in range(stage * LAYERS // STAGES, (stage + 1) * LAYERS // STAGES):
        shapes |= {f"layers.{layer}.dense.{at}.weight": shape for at, shape in enumerate(DENSE)}
        for at, shape in enumerate(EXPERT):
            if naming == "stacked":
                shapes[f"layers.{layer}.experts.w{at}"] = (EXPERTS, *shape)
            else:
                first = group * local if naming == "by number" else 0
                shapes |= {f"layers.{layer}.experts.{first + n}.w{at}.weight": shape for n in range(local)}
    return shapes


def part_of(naming, stage, group, shards, own_state):
    def array(shape):
        content = bytes([group]) if shape in EXPERT else b""
        return Array(FLOAT, shape, (OnDevice(box_of(shape, group, 0, shards) if shape else None, content),), "torch")

    shapes = shapes_of(naming, stage, group)
    slots = {i: {"step": array(()), "exp_avg": array(s), "exp_avg_sq": array(s)} for i, s in enumerate(shapes.values())}
    optimizer = trees.from_containers({"state": slots})
    optimizer.items["param_groups"] = Branch("list", {0: Branch("dict", {"lr": 1e-4, "params": list(slots)})})
    forms = [["float32", *shape] for shape in shapes.values()]
    optimizer.attrs = {"parameters": [f"model/{name}" for name in shapes], "forms": forms}
    model = Branch("ordered", {name: array(shape) for name, shape in shapes.items()})
    return Part(trees.Snapshot(Branch("dict", {"model": model, "optimizer": optimizer, **own_state.items})))


class Job:
    """The ranks. Rank 0's own part comes first."""

    def __init__(self, naming, shards):
        record = RankRecord(adapters.generator_states()).to_state()
        own_state = capture({"__run__": {"step": 1, "ranks": PerRank(record)}}, NameFilter(), 0).tree
        places = list(itertools.product(range(STAGES), range(EXPERT_GROUPS)))
        self.parts = [part_of(naming, *place, shards, own_state) for place in places]
        self.groups, self.shards = [group for _, group in places], shards

    def replies(self, answers):
        for number, part in enumerate(self.parts):
            known = {}
            for shard in range(self.shards):
                answer = answers[number * self.shards + shard] if answers else b""
                if answer not in known:
                    known[answer] = (
                        part.reply(msgspec.msgpack.decode(answer, type=messages.Answer)) if answer else part.offer()
                    )
                reply = known[answer]
                yield encode(self.offer(number, shard, reply) if type(reply) is messages.Offer else reply)

    def offer(self, number, shard, offer):
        arrays = list(self.parts[number].contents.shared)
        firsts = np.unique(np.frombuffer(offer.cut_of, np.uint32), return_index=True)[1]
        boxes = [
            None if cut is None else box_of(arrays[at].shape, self.groups[number], shard, self.shards)
            for at, cut in zip(firsts, offer.cuts, strict=True)
        ]
        return msgspec.structs.replace(offer, cuts=[box and (box,) * bool(box.size) for box in boxes])

    def reports(self, orders):
        for number, part in enumerate(self.parts):
            stems = np.array([STEMS.index(name.partition("/")[0]) for name in part.contents.shared.values()], np.int16)
            for shard in range(self.shards):
                rank = number * self.shards + shard
                order = msgspec.msgpack.decode(orders[rank], type=messages.Order)
                receipt = part.follow(msgspec.structs.replace(order, writes=bytes(len(order.writes))))[0]
                for array in receipt.per_rank_arrays:
                    array.name = array.name.replace("/0/", f"/{rank}/")
                yield encode(
                    messages.Report(
                        [FileRecord(f"{stem}-rank{rank}-{SAVE}.safetensors", "0" * 32) for stem in STEMS],
                        np.where(np.frombuffer(order.writes, np.uint8), stems, -1).astype(np.int16).tobytes(),
                        receipt.per_rank_trees,
                        receipt.per_rank_arrays,
                        [2] * len(receipt.per_rank_arrays),
                        receipt.values * order.sends_values,
                        receipt.in_objects * order.sends_values,
                        [],
                        False,
                    )
                )


def timed(work, *arguments):
    start = time.perf_counter()
    return work(*arguments), time.perf_counter() - start


def simulate(naming, shards, path):
    job, leader, talk, answers, planning = Job(naming, shards), Leader(None), None, None, 0
    traffic, decode = np.zeros(len(job.parts) * shards), msgspec.msgpack.Decoder(messages.Reply).decode

    def answer(replies):
        nonlocal talk
        decoded = list(map(decode, replies))
        if talk is None:
            talk = leader.lead(job.parts[0], decoded, lambda: SAVE)
            return list(map(encode, next(talk)))
        return list(map(encode, talk.send(decoded)))

    def join(reports):
        decoded = list(map(msgspec.msgpack.Decoder(messages.Report).decode, reports))
        return folder.encode(leader.plan.manifest(decoded, SAVE, None, None), path, None)

    while leader.plan is None:
        answers, seconds = timed(answer, replies := list(job.replies(answers)))
        planning += seconds
        traffic += np.add([*map(len, replies)], [*map(len, answers)])
    data, joining = timed(join, reports := list(job.reports(answers)))
    traffic += [*map(len, reports)]
    (path / folder.MANIFEST).write_bytes(data)
    snapshot, opening = timed(reading.read_folder, locate(path), True, None)
    assert len(snapshot.tree.items["__run__"].items["ranks"].items) == len(traffic)
    sizes = f"{len(data) / 1e6:.1f} MB", f"{traffic[1:].max() / 1e3:.0f} kB", f"{traffic.sum() / 1e6:.0f} MB"
    return len(traffic), (planning, joining, opening), sizes


def row(naming, shards, options):
    rounds = []
    for _ in range(options.rounds):
        ranks, times, sizes = simulate(naming, shards, options.folder)
        rounds.append(times)
        gc.collect()
    return [naming, f"{ranks:,}", *(f"{seconds:.1f} s" for seconds in np.median(rounds, axis=0)), *sizes]


def main():
    options = common.arguments(rounds=5)
    gc.disable()  # As it is during a save.
    size = LAYERS * (sum(map(math.prod, DENSE)) + EXPERTS * sum(map(math.prod, EXPERT)))
    print(f"{size / 1e12:.2f} trillion parameters\n")
    header = ["experts", "ranks", "plan", "make the manifest", "open", "manifest", "most traffic of a rank", "rank 0's"]
    jobs = [("stacked", 16), ("by number", 2), ("by number", 16), ("named alike", 16)]
    common.table(header, [row(*job, options) for job in jobs])
    common.remove(options.folder)


if __name__ == "__main__":
    main()
