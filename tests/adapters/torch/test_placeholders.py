"""Parameters as DeepSpeed's ZeRO stage 3 leaves them: empty, with the values in `ds_tensor`.

tests/support/deepspeed_job.py has the real engine.
"""

import sys
import types

import pytest

import statekeep as sk
from support import module

torch = module("torch")


class Detaching(torch.nn.Linear):
    def state_dict(self):
        return super().state_dict()


def partitioned(cls=torch.nn.Linear, *, is_gathered=False):
    layer = cls(3, 2, bias=False)
    weight = layer.weight
    weight.ds_shape, weight.ds_tensor = weight.shape, weight.detach().flatten()[:3].clone()
    if not is_gathered:
        weight.data = torch.empty(0)
    return layer


@pytest.mark.parametrize("cls", [torch.nn.Linear, Detaching])
def test_a_placeholder_is_neither_saved_nor_passed_over(cls, tmp_path):
    refusal = r"model/weight is an empty placeholder .* \(2, 3\).*GatheredParameters"
    with pytest.raises(sk.UnsupportedValueError, match=refusal):
        sk.save({"model": partitioned(cls)}, tmp_path / "a")
    for stored in (torch.ones(2, 3), torch.empty(0)):
        sk.save({"model": {"weight": stored}}, tmp_path / "a")
        with pytest.raises(sk.UnsupportedValueError, match=refusal):
            sk.restore({"model": partitioned(cls)}, tmp_path / "a", strict=False)


def test_a_placeholder_is_known_in_a_state_dict_too(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", types.ModuleType("deepspeed"))
    layer = partitioned()
    with pytest.raises(sk.UnsupportedValueError, match=r"weight is an empty placeholder .* \(2, 3\)"):
        sk.save(layer.state_dict(), tmp_path / "a")
    sk.save({"really empty": torch.empty(0)}, tmp_path / "a")


def test_a_gathered_parameter_is_saved_and_a_restore_into_it_warns(tmp_path):
    sk.save(layer := partitioned(is_gathered=True), tmp_path / "a")
    assert torch.equal(sk.load(tmp_path / "a")["weight"], layer.weight)
    with pytest.warns(sk.CheckpointWarning, match="before deepspeed.initialize"):
        sk.restore(layer, tmp_path / "a")
