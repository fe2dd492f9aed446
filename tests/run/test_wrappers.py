"""A wrapper is known by what it does, whatever its base class and the names of its methods and attributes."""

import pytest

import statekeep as sk
from support import module
from support.relaunching import assert_resumes_exactly

torch = module("torch")


class Holder:
    def __init__(self, inner):
        self.held = inner

    def state_dict(self):
        return self.held.state_dict()

    def load_state_dict(self, state):
        self.held.load_state_dict(state)

    def __iter__(self):
        return iter(self.held)


class NeverInitialised(Holder, torch.optim.Optimizer):
    state = property(lambda self: self.held.state)
    param_groups = property(lambda self: self.held.param_groups)
    defaults = property(lambda self: self.held.defaults)


@pytest.mark.parametrize("wrap", [Holder, NeverInitialised])
def test_a_save_waits_for_the_update_of_a_wrapped_optimizer(wrap, tmp_path):
    def program(folder, tick):
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        with sk.Run(folder, {"model": model, "optimizer": wrap(optimizer)}, every=1) as run:
            for step in run.steps(6):
                tick()
                model(torch.randn(2)).square().backward()
                if step % 2:
                    optimizer.step()
                    optimizer.zero_grad()
        return model.state_dict(), [step.step for step in run.checkpoints]

    assert assert_resumes_exactly(program, tmp_path, 3)[1] == [2, 4, 6]


def test_a_loader_whose_state_dict_has_nothing_behind_it_is_read_again(tmp_path, caplog):
    def program(folder, tick):
        state, loader = {"seen": []}, Holder(torch.utils.data.DataLoader(range(8), 2, shuffle=True))
        with sk.Run(folder, state, every=1) as run:
            for _ in run.epochs(2):
                for batch in run.batches(loader):
                    tick()
                    state["seen"] += batch.tolist()
        return state["seen"]

    assert_resumes_exactly(program, tmp_path, 2, 2, 1)
    assert "state_dict does not work" in caplog.text
