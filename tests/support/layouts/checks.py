"""What must hold for a case. Every process runs each check, and yields wherever they should all compare notes."""

import contextlib
import dataclasses
import random
import warnings

import pytest
import torch
import torch.distributed as dist

import statekeep as sk
from support import assert_same
from support.layouts.cases import Layout, Stage
from support.layouts.held import held


def _save(case, whole, path, **options):
    if source := held(case.program, case.source, whole, is_filled=True, **options):
        sk.save(source.state, path, group=source.group)
    return source


def _restored(case, layout, whole, path, **options):
    if target := held(case.program, layout, whole, is_filled=False, **options):
        sk.restore(target.state, path, group=target.group)
    return target


def moves_between_layouts(case, whole, path):
    """BatchNorm's statistics differ between ranks, as they do in training."""
    options = {"is_unique": lambda name: "running" in name}
    source = _save(case, whole, path, **options)
    yield "the save"
    if again := _restored(case, case.source, whole, path, **options):
        assert_same(again.contents(), source.contents())
        again.check()
    yield "a restore on the same layout"

    def saver_of(name):
        holders = next(stage.ranks for stage in case.source.stages if name.partition(".")[0] in stage.layers)
        is_own = case.source.size == case.target.size and dist.get_rank() in holders
        return dist.get_rank() if is_own else holders[0]

    if target := _restored(case, case.target, whole, path, **options):
        target.check(saver_of)
    yield "a restore on the other layout"
    if dist.get_rank() == 0:
        sk.convert(path, f"{path}.one")
    yield "the conversion"
    alone = Layout((Stage(tuple(case.program.layers), (0,), "plain"),), False, False, False)
    if target := held(case.program, alone, whole, is_filled=False, **options):
        sk.restore(target.state, f"{path}.one")
        target.check(lambda name: next(s.ranks[0] for s in case.source.stages if name.partition(".")[0] in s.layers))
    yield "a restore of the converted file in one process"


def moves_in_a_run(case, whole, path):
    if source := held(case.program, case.source, whole, is_filled=True):
        with sk.Run(path, source.state, group=source.group, background=False) as run:
            run.save(step=1)
    yield "the save"
    for name, layout in ("the same", case.source), ("the other", case.target):
        if target := held(case.program, layout, whole, is_filled=False):
            with warnings.catch_warnings():
                if layout != case.source:
                    warnings.filterwarnings(
                        "ignore", ".*(no longer bit-identical|and 0 are found)", sk.CheckpointWarning
                    )
                with sk.Run(path, target.state, group=target.group) as run:
                    assert run.step == 1
            target.check()
        yield f"a resume on {name} layout"


def is_strict_over_all_ranks(case, whole, path):
    _save(case, whole, path)
    yield "the save"
    rng = random.Random(case.seed)
    layer, rank = rng.choice(case.program.layers[1:-1]), rng.randrange(case.target.size)
    stages = [dataclasses.replace(s, layers=tuple(n for n in s.layers if n != layer)) for s in case.target.stages]
    if all(stage.layers for stage in stages):
        if target := held(case.program, dataclasses.replace(case.target, stages=tuple(stages)), whole, is_filled=False):
            if case.program.by_layer:
                target.state["model"].pop(layer, None)  # None would take it.
            _refuses(target, path, layer)
        yield "a restore in which no rank wants a layer"
    if target := held(case.program, case.target, whole, is_filled=False):
        if dist.get_rank() == rank:
            target.state["surplus"] = torch.zeros(2)
        _refuses(target, path, "surplus")
    yield "a restore in which one rank wants more"


def _refuses(target, path, name):
    before = target.contents()
    with pytest.raises(sk.MismatchError, match=name):
        sk.restore(target.state, path, group=target.group)
    assert_same(target.contents(), before)


def keeps_experts_that_are_named_alike(case, whole, path):
    """Each rank of a stage has other values under the same names."""
    stages = [s for s in case.source.stages if len(s.ranks) > 1 and s.kind in ("tensor", "replicas")]
    layers = [name for stage in stages for name in stage.layers if name.startswith("block")]
    if not (layers and case.program.has_experts):
        return
    options = {"is_unique": lambda name: "experts" in name and name.partition(".")[0] in layers}
    _save(case, whole, path, **options)
    yield "the save"
    if again := _restored(case, case.source, whole, path, **options):
        again.check()
    yield "a restore on the same layout"

    def holders(layout):
        return [next(stage.ranks for stage in layout.stages if name in stage.layers) for name in layers]

    if holders(case.source) != holders(case.target):
        if target := held(case.program, case.target, whole, is_filled=False):
            _refuses(target, path, r"different values(?s:.*)experts\.\d\.weight")
        yield "a restore on another layout"
    if dist.get_rank() == 0:
        key = f"{layers[0]}.experts.0.weight"
        name = "model/" + key.replace(".", "/", case.program.by_layer)
        with _warns():
            sk.convert(path, f"{path}.one")
        with _warns():
            loaded = sk.load(path, root="model")
        with _warns(), sk.open(path) as opened:
            shown = torch.as_tensor(opened[name])
        loaded = loaded[layers[0]]["experts.0.weight"] if case.program.by_layer else loaded[key]
        for found in loaded, shown, sk.load(f"{path}.one", root=name):
            assert torch.equal(found, whole.tensors[key] + holders(case.source)[0][0])
    yield "the readers of one process"


@contextlib.contextmanager
def _warns():
    with pytest.warns(sk.CheckpointWarning, match=r"experts\.\d\.weight"):
        yield


CHECKS = moves_between_layouts, moves_in_a_run, is_strict_over_all_ranks, keeps_experts_that_are_named_alike
