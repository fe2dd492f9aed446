import numpy as np
import pytest

import statekeep as sk
from statekeep.adapters import table
from statekeep.adapters.base import Adapter, LiveBranch, Role


class Average:
    def __init__(self, value):
        self.total, self.count = np.full(2, float(value)), value


class AverageAdapter(Adapter):
    def as_branch(self, value):
        if isinstance(value, Average):
            return LiveBranch("dict", dict(vars(value)), Role.MODEL, load=lambda items, _: vars(value).update(items))
        return None


def test_a_kind_of_object_is_one_class_and_one_row(path, monkeypatch):
    with pytest.raises(sk.UnsupportedValueError):
        sk.save(Average(3), path)
    monkeypatch.setattr(table, "ADAPTERS", (table.Row(AverageAdapter), *table.ADAPTERS))
    sk.save(Average(3), path)
    sk.restore(restored := Average(0), path)
    for average in (restored, sk.load(path, like=Average(0))):
        assert (average.total.tolist(), average.count) == ([3, 3], 3)


def test_an_array_that_cannot_be_filled_is_replaced_under_all_its_tied_names(path):
    sk.save({"a": np.ones(2)}, path)
    read_only = np.broadcast_to(0.0, 2)
    sk.restore(target := {"a": read_only, "b": read_only}, path)
    assert target["a"] is target["b"]
    assert target["b"].tolist() == [1, 1]
