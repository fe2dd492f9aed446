"""Which elements of a `DTensor` this rank holds. Nothing here talks to another rank."""

import functools
import math
from typing import Any, NamedTuple

import torch

from statekeep.adapters.base import Refused
from statekeep.adapters.placements import Runs
from statekeep.adapters.torch import private
from statekeep.snapshot.boxes import Box, Shape


class Interleaved(NamedTuple):
    """What a strided shard holds, unless that is one box."""

    shape: Shape
    runs: list[Runs]


class _Cut(NamedTuple):
    """Split an axis into `factor` stretches, and each of those into `ranks` chunks. Keep chunk `rank` of each."""

    factor: int
    ranks: int
    rank: int


@functools.lru_cache(maxsize=256)
def held(shape: torch.Size, mesh: Any, placements: tuple[Any, ...], local_shape: Shape) -> Box | Interleaved:
    if (coordinate := mesh.get_coordinate()) is None:
        raise Refused("is a DTensor on a mesh that this rank is not in")
    meanings: list[Box | Interleaved]
    if all(private.split_factor(placement) == 1 for placement in placements):
        size, start = private.local_shape_and_offset(shape, mesh, placements)
        meanings = [Box(tuple(map(int, start)), tuple(map(int, size)))]
    else:
        cuts: list[list[_Cut]] = [[] for _ in shape]
        for placement, count, index in zip(placements, mesh.shape, coordinate, strict=True):
            if not placement.is_replicate() and count > 1:
                cuts[placement.dim].append(_Cut(private.split_factor(placement), count, index))
        meanings = _meanings(shape, cuts)
    fitting = [each for each in meanings if each.shape == local_shape or (0 in local_shape and 0 in each.shape)]
    if meanings and not fitting:
        raise Refused(f"is a DTensor whose local shape {local_shape} does not fit its placements")
    if not fitting or (fitting[0] != fitting[-1] and 0 not in local_shape):
        raise Refused(
            f"is a DTensor placed as {placements}, whose rows PyTorch's own functions disagree on. "
            "Shard another axis on one of the mesh's dimensions"
        )
    return fitting[0]


def _meanings(shape: torch.Size, cuts: list[list[_Cut]]) -> list[Box | Interleaved]:
    """`distribute_tensor` cuts in the mesh's order, and FSDP2 cuts last. Uneven sizes can tell the two apart."""
    nested = [found for axis in cuts if (found := _nested(axis)) is not None]
    return [_held_after(shape, each) for each in (cuts, nested)] if len(nested) == len(cuts) else []


def _held_after(shape: torch.Size, cuts: list[list[_Cut]]) -> Box | Interleaved:
    runs = [_runs_of(extent, axis) for extent, axis in zip(shape, cuts, strict=True)]
    local = tuple(sum(n for _, n in axis) for axis in runs)
    if all(len(axis) == 1 for axis in runs):
        return Box(tuple(axis[0][0] for axis in runs), local)
    return Interleaved(local, runs)


def _nested(cuts: list[_Cut]) -> list[_Cut] | None:
    """One axis's cuts in the order in which they were made, where a factor stands for the cuts before it.

    None if one does not. Only the last cut may have any factor, and then no other factor stands for it.
    """
    made: list[_Cut] = []
    for cut in reversed(cuts):
        sizes = [each.ranks if each.factor == 1 else 0 for each in made]
        before = [math.prod(sizes[:at]) for at in range(len(made) + 1)]
        if cut.factor in before:
            made.insert(before.index(cut.factor), cut._replace(factor=1))
        elif made:
            return None
        else:
            made.append(cut)
    return made


def _runs_of(extent: int, cuts: list[_Cut]) -> Runs:
    runs: Runs = [(0, extent)]
    for cut in cuts:
        stretches = [_chunk(runs, cut.factor, number) for number in range(cut.factor)]
        runs = _joined([run for stretch in stretches for run in _chunk(stretch, cut.ranks, cut.rank)])
    return runs


def _chunk(runs: Runs, count: int, index: int) -> Runs:
    """As `torch.chunk` cuts: every chunk is as long as the first, until the elements run out."""
    length = -(-sum(n for _, n in runs) // count)
    low, found = length * index, []
    for start, n in runs:
        if (first := max(low, 0)) < (end := min(low + length, n)):
            found.append((start + first, end - first))
        low -= n
    return found


def _joined(runs: Runs) -> Runs:
    joined: list[tuple[int, int]] = []
    for start, n in runs:
        if joined and sum(joined[-1]) == start:
            joined[-1] = joined[-1][0], joined[-1][1] + n
        else:
            joined.append((start, n))
    return joined
