"""The optimizers, quantized layers and metrics that the first release stored, against the same from `torch.save`."""

import io
import json
import shutil

import pytest
import torch

import statekeep as sk
from support import ROOT, assert_same
from support.golden_objects import OPTIMIZERS, STATES, STEP, write
from support.optimizers import as_data, load_with_torch, train

GOLDEN = ROOT / "tests" / "formats" / "golden" / "v1"


def resumed(name, folder):
    shutil.copytree(GOLDEN / f"objects-{name}", folder / f"step_{STEP:08d}")
    with sk.Run(folder, state := STATES[name](1)) as run:
        assert run.resumed.step == STEP
    return state


def restored(name, _):
    sk.restore(state := STATES[name](1), GOLDEN / f"objects-{name}")
    return state


BOTH_WAYS = pytest.mark.parametrize("bring_back", [resumed, restored])


@BOTH_WAYS
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_trains_on(name, bring_back, tmp_path):
    load_with_torch(reference := STATES[name](1), io.BytesIO((GOLDEN / f"objects-{name}.pt").read_bytes()))
    state = bring_back(name, tmp_path)
    for each in (reference, state):
        train(each, 3, start=STEP)
    assert as_data(state) == as_data(reference)


@BOTH_WAYS
def test_quantized_layers_get_their_weights_and_scales(bring_back, tmp_path):
    state = bring_back("bitsandbytes", tmp_path)
    assert as_data(state) == as_data(torch.load(GOLDEN / "objects-bitsandbytes.pt"))


@BOTH_WAYS
def test_a_metric_gets_what_was_stored_and_the_rest_is_a_warning(bring_back, tmp_path):
    with pytest.warns(sk.CheckpointWarning, match=r"no running values.*\n +model/lost$"):
        state = bring_back("metrics", tmp_path)
    assert as_data(state) == as_data(torch.load(GOLDEN / "objects-metrics.pt"))
    assert_same(state["model"].lost.compute(), STATES["metrics"](1)["model"].lost.compute())


def outline(step):
    """What that release reads of a step's tree, with the arrays' places and the floats left out."""
    known = ("_metadata", "parameters", "type", "boxed", "shared", "maxlen", "factory")

    def of(node):
        if type(node) is not list or node[0] == "array":
            return type(node) if type(node) in (float, list) else node
        if len(node) < 3:
            return node[0]
        children = {str(key): of(child) for key, child in zip(node[1], node[2], strict=True)}
        return node[0], children, {key: item for attrs in node[3:] for key, item in attrs.items() if key in known}

    _, children, _ = of(json.loads((step / "manifest.json").read_text())["statekeep.manifest"]["tree"])
    return {key: child for key, child in children.items() if key in ("model", "optimizer", "scheduler")}


@pytest.mark.parametrize("name", [*OPTIMIZERS, "bitsandbytes"])
def test_a_step_of_today_has_the_tree_that_that_release_reads(name, tmp_path):
    write(name, tmp_path)
    assert outline(tmp_path / f"objects-{name}") == outline(GOLDEN / f"objects-{name}")
