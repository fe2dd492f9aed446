"""A state that is saved on one seeded layout is that of the unsharded model on any other."""

from support import module

module("torch")
from support.layouts.campaign import try_seeds  # noqa: E402
from support.layouts.cases import KINDS, case_of  # noqa: E402

SEEDS = [*range(24), 80, 192]
"""The last two move local experts to fewer ranks, and drop a key that held None."""


def test_the_seeds_have_every_kind_of_stage_and_every_size():
    layouts = [layout for case in map(case_of, SEEDS) for layout in (case.source, case.target)]
    assert {stage.kind for layout in layouts for stage in layout.stages} == set().union(*KINDS.values())
    assert {layout.size for layout in layouts} == {len(layout.stages) for layout in layouts} == {1, 2, 3, 4}


def test_any_layout_restores_as_any_other():
    failures, passed = try_seeds(SEEDS)
    assert not failures, "\n".join(failures)
    assert passed["moves_between_layouts: a restore on the other layout"] == len(SEEDS)
    assert passed["keeps_experts_that_are_named_alike: a restore on another layout"]
