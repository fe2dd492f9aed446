"""An object keeps its class in a restore, and there is a warning if another was saved."""

import dataclasses

import pytest

import statekeep as sk


def rule(name, lr):
    return dataclasses.make_dataclass(name, ["lr"])(lr)


def test_another_dataclass_with_the_same_fields_warns(path):
    sk.save({"rule": rule("SGD", 0.5)}, path)
    with pytest.warns(sk.CheckpointWarning, match="rule +class SGD in the file, Adam in the target"):
        sk.restore(target := {"rule": rule("Adam", 0.1)}, path)
    assert target["rule"].lr == 0.5


@pytest.mark.parametrize("saved", [rule("SGD", 0.5), {"lr": 0.5}])
def test_a_class_of_the_same_name_or_a_dict_does_not(saved, path):
    sk.save(saved, path)
    assert sk.load(path, like=rule("SGD", 0.1)).lr == sk.load(path, like={"lr": 0.1})["lr"] == 0.5
