"""Simulate the planning and the manifest of a 70B-parameter model with Adam, sharded over many ranks.

The real planner runs on every rank's real messages; no array is written and no network is involved.
"""

import time

import common
import msgspec
import numpy as np

from statekeep.adapters import table as adapters
from statekeep.adapters.registered import PerRank
from statekeep.distributed.messages import Offer, Report
from statekeep.distributed.parts import Leader, Part
from statekeep.native import folder, folder_reader, folder_writer
from statekeep.native.manifest import FileRecord
from statekeep.objects.capture import capture
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array, Piece
from statekeep.snapshot.boxes import Box
from statekeep.snapshot.selection import NameFilter
from statekeep.storage.locating import locate

WIDTH, HIDDEN, WORDS, LAYERS = 8192, 28672, 128256, 80
LAYER = [(WIDTH, WIDTH), (1024, WIDTH), (1024, WIDTH), (WIDTH, WIDTH), (HIDDEN, WIDTH), (HIDDEN, WIDTH)]
LAYER += [(WIDTH, HIDDEN), (WIDTH,), (WIDTH,)]
SHAPES = [(WORDS, WIDTH), *LAYER * LAYERS, (WIDTH,), (WORDS, WIDTH)]
SAVE = "0" * 16


def shard(shape, rank, ranks):
    rows = -(-shape[0] // ranks)
    start, piece = min(rank * rows, shape[0]), Piece()
    piece.box = Box((start, 0)[: len(shape)], (min(rows, shape[0] - start), *shape[1:]))
    return Array(np.dtype("f4"), shape, (piece,), "torch")


def part_of(rank, ranks):
    snapshot = capture({"generators": PerRank(adapters.generator_states())}, NameFilter(), rank)
    weights = {f"layers.{i}.weight": shard(shape, rank, ranks) for i, shape in enumerate(SHAPES)}
    slots = {
        i: {"step": np.zeros((), "f4"), **{slot: shard(shape, rank, ranks) for slot in ("exp_avg", "exp_avg_sq")}}
        for i, shape in enumerate(SHAPES)
    }
    snapshot.tree.items.update(trees.from_containers({"model": weights, "optimizer": {"state": slots}}).items)
    return Part(snapshot, trees.arrays(snapshot.tree))


def report_of(part, rank, order):
    files = {}
    for name in sorted(part.names_to_write(order)):
        files.setdefault(name.partition("/")[0], []).append(name)
    records = (FileRecord(f"{stem}-rank{rank}-{SAVE}.safetensors", "0" * 32) for stem in files)
    return part.report([folder_writer.WrittenFile(*pair) for pair in zip(records, files.values(), strict=True)], [])


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def simulate(ranks, path):
    encode, decode = msgspec.msgpack.encode, msgspec.msgpack.decode
    first = part_of(0, ranks)
    offers = [encode(part_of(rank, ranks).offer()) for rank in range(ranks)]
    leader, planning = timed(lambda: Leader(first, [decode(offer, type=Offer) for offer in offers], None))
    orders = leader.orders(SAVE)
    reports = [encode(report_of(part_of(rank, ranks), rank, orders[rank])) for rank in range(ranks)]
    data, joining = timed(
        lambda: folder.encode(leader.manifest([decode(r, type=Report) for r in reports], SAVE, None), path)
    )
    (path / folder.MANIFEST).write_bytes(data)
    snapshot, opening = timed(lambda: folder_reader.read(locate(path), True))
    wanted = [
        (array, shard(array.shape, 1, ranks).shard) for array in trees.arrays(snapshot.tree) if array.nbytes > 9999
    ]
    _, finding = timed(lambda: [list(array.pieces_in(box)) for array, box in wanted])
    traffic = [
        len(offer) + len(report) + len(encode(order))
        for offer, report, order in zip(offers, reports, orders, strict=True)
    ]
    times = (f"{seconds:.2f} s" for seconds in (planning, joining, opening + finding))
    return [ranks, *times, f"{len(data) / 1e6:.1f} MB", f"{max(traffic) / 1e3:.0f} kB", f"{sum(traffic) / 1e6:.1f} MB"]


def main():
    options = common.arguments(rounds=1)
    print(f"{sum(map(np.prod, SHAPES)) / 1e9:.1f}B parameters in {len(SHAPES)} tensors\n")
    header = [
        "ranks",
        "plan",
        "make the manifest",
        "open and find one rank's pieces",
        "manifest",
        "a rank's traffic",
        "rank 0's traffic",
    ]
    common.table(header, [simulate(ranks, options.folder) for ranks in (64, 256, 1024)])
    common.remove(options.folder)


if __name__ == "__main__":
    main()
