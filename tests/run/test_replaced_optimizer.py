"""An optimizer that enters the state inside a loop is watched from then on."""

import statekeep as sk
from support import module

torch = module("torch")


def test_saves_wait_for_an_optimizer_over_other_weights_that_came_in_mid_loop(tmp_path):
    model = torch.nn.Linear(1, 1)
    state = {"model": model, "optimizer": torch.optim.SGD([model.weight], lr=0.1)}
    with sk.Run(tmp_path, state, every=1, background=False) as run:
        for step in run.steps(4):
            if step == 0:
                state["optimizer"] = torch.optim.SGD([model.bias], lr=0.1)
            model.bias.sum().backward()
            if step % 2:
                state["optimizer"].step()
                state["optimizer"].zero_grad()
    assert [step.step for step in run.checkpoints] == [2, 4]
