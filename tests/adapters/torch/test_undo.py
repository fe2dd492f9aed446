"""An error from a module's own loading code leaves the whole target as it was."""

import copy
import sys

import numpy as np
import pytest

import statekeep as sk
from statekeep.objects import undo
from support import assert_same, module

torch = module("torch")
nn = torch.nn


class Refusal(Exception):
    pass


def refuse(*_):
    raise Refusal


class Noted(nn.Linear):
    set_extra_state = refuse

    def get_extra_state(self):
        return {"seen": 1}


def with_pre_hook(hook=refuse):
    (layer := nn.Linear(2, 2)).register_load_state_dict_pre_hook(hook)
    return layer


def with_post_hook():
    (layer := nn.Linear(2, 2)).register_load_state_dict_post_hook(refuse)
    return layer


def whole_state(make_last, seed):
    torch.manual_seed(seed)
    model, other = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), make_last()), nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1 + seed)
    model(torch.rand(3, 2)).square().sum().backward()
    optimizer.step()
    arrays = [np.full((2, 3), seed).T, torch.rand(2), np.zeros(0)]
    return {"log": {"epoch": seed}, "optimizer": optimizer, "other": other, "model": model, "arrays": arrays}


def values(state):
    return copy.deepcopy({key: getattr(item, "state_dict", lambda i=item: i)() for key, item in state.items()})


@pytest.mark.parametrize("make_last", [with_pre_hook, with_post_hook, lambda: Noted(2, 2)])
def test_nothing_in_the_target_has_changed(make_last, path):
    sk.save(whole_state(make_last, 1), path)
    before = values(target := whole_state(make_last, 2))
    with pytest.raises(Refusal):
        sk.restore(target, path)
    assert_same(values(target), before)


def test_what_the_hook_did_before_it_raised_is_undone(path):
    def meddle(layer, *_):
        layer.weight.data = torch.ones(5)
        layer.bias.data.zero_()
        layer.log["calls"].append(1)
        layer.tags.add("loaded")
        layer.counts += 1
        layer.extra = nn.ReLU()
        raise Refusal

    sk.save(nn.Linear(2, 2), path)
    target = with_pre_hook(meddle)
    target.log, target.tags, target.counts = {"calls": (calls := [])}, set(), np.zeros(1)
    before, address = copy.deepcopy(target.state_dict()), target.weight.data_ptr()
    with pytest.raises(Refusal):
        sk.restore(target, path)
    assert_same(target.state_dict(), before)
    assert (calls, target.tags, target.counts, list(target.children())) == ([], set(), 0, [])
    assert target.log["calls"] is calls and target.weight.data_ptr() == address


def test_lazy_and_meta_layers_stay_so_and_can_be_restored_later(path):
    sk.save(saved := nn.Sequential(*(nn.Linear(2, 2) for _ in range(3))), path)
    target = nn.Sequential(nn.LazyLinear(2), nn.Linear(2, 2, device="meta"), nn.Linear(2, 2))
    hook = target[2].register_load_state_dict_pre_hook(refuse)
    with pytest.raises(Refusal):
        sk.restore(target, path)
    assert nn.parameter.is_lazy(target[0].weight)
    assert target[1].weight.is_meta and type(target[1].weight) is nn.Parameter
    hook.remove()
    sk.restore(target, path)
    assert_same(target.state_dict(), saved.state_dict())


@pytest.mark.parametrize(("limit", "note"), [(48, "put back as it was"), (47, "may be partly filled")])
def test_the_error_says_whether_there_was_room_for_a_backup(limit, note, path, monkeypatch):
    monkeypatch.setattr(undo, "MOST_TO_BACK_UP", limit)
    sk.save([nn.Linear(2, 2), nn.Linear(2, 2)], path)
    with pytest.raises(Refusal) as caught:
        sk.restore([nn.Linear(2, 2), with_pre_hook()], path)
    assert sys.version_info < (3, 11) or note in caught.value.__notes__[0]
