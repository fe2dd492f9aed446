"""What a seed decides: a model with its optimizer, and two ways to spread them over the ranks."""

import dataclasses
import itertools
import random

WORLD = 4
EXPERTS = 3

_ON_SEVERAL = ["ddp", "replicas", "zero", "fsdp", "tensor", "experts", "fsdp and experts"]
KINDS = {
    1: ["plain", "plain", "plain", "fsdp"],
    2: _ON_SEVERAL,
    3: _ON_SEVERAL,
    4: [*_ON_SEVERAL, *["hybrid", "fsdp and tensor"] * 3],
}
"""By the number of a stage's ranks."""


@dataclasses.dataclass(frozen=True)
class Program:
    """What stays the same from one layout to the next."""

    blocks: int
    width: int
    hidden: int
    is_tied: bool
    has_norms: bool
    has_experts: bool
    frozen: tuple[str, ...]
    optimizes_frozen: bool
    optimizer: str
    grouping: str
    scheduler: str | None
    steps: int
    by_layer: bool
    """Whether the state has each layer under a key of its own, rather than one model."""

    @property
    def layers(self):
        return ["embed", *(f"block{number}" for number in range(self.blocks)), "head"]


@dataclasses.dataclass(frozen=True)
class Stage:
    layers: tuple[str, ...]
    ranks: tuple[int, ...]
    kind: str


@dataclasses.dataclass(frozen=True)
class Layout:
    stages: tuple[Stage, ...]
    has_placeholders: bool
    """Whether a rank has None for what only others hold, or no such key."""
    keeps_empty_groups: bool
    reverses_groups: bool

    @property
    def size(self):
        return sum(len(stage.ranks) for stage in self.stages)

    def stage_of(self, rank):
        return next((stage for stage in self.stages if rank in stage.ranks), None)


@dataclasses.dataclass(frozen=True)
class Case:
    seed: int
    program: Program
    source: Layout
    target: Layout


def case_of(seed):
    rng = random.Random(seed)
    blocks = rng.randint(2, 4)
    program = Program(
        blocks=blocks,
        width=rng.choice([2, 4, 5]),
        hidden=rng.choice([3, 7, 8]),
        is_tied=rng.random() < 0.4,
        has_norms=rng.random() < 0.5,
        has_experts=rng.random() < 0.5,
        frozen=tuple(f"block{number}" for number in range(blocks) if rng.random() < 0.25),
        optimizes_frozen=rng.random() < 0.5,
        optimizer=rng.choice(["AdamW", "AdamW", "SGD"]),
        grouping=rng.choice(["one", "decay", "layer", "layer", "kind"]),
        scheduler=rng.choice([None, "cosine", "lambda", "plateau", "sequence", "cyclic"]),
        steps=rng.choice([0, 3, 3, 3, 3]),
        by_layer=rng.random() < 0.3,
    )
    return Case(seed, program, _layout(rng, program), _layout(rng, program))


def _layout(rng, program):
    size = rng.choice([1, 2, 3, WORLD, WORLD])
    count = rng.randint(1, size)
    layers, ranks = _split(rng, program.layers, count), _split(rng, range(size), count)
    if rng.random() < 0.2:  # Each stage has layers from all over the model, as in an interleaved schedule.
        layers = [tuple(program.layers[first::count]) for first in range(count)]
    if rng.random() < 0.2:
        layers.reverse()
    kinds = [rng.choice(KINDS[len(own)]) for own in ranks]
    if program.scheduler == "cyclic":  # PyTorch refuses it for ZeRO.
        kinds = ["replicas" if kind == "zero" else kind for kind in kinds]
    stages = map(Stage, layers, ranks, kinds)
    return Layout(tuple(stages), *(rng.random() < chance for chance in (0.5, 0.25, 0.2)))


def _split(rng, items, count):
    cuts = [0, *sorted(rng.sample(range(1, len(items)), count - 1)), len(items)]
    return [tuple(items[start:stop]) for start, stop in itertools.pairwise(cuts)]
