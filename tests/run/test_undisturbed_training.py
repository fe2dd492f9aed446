"""A run leaves alone what PyTorch and the program rely on."""

import pytest

import statekeep as sk
from support import assert_same, module
from support.relaunching import assert_resumes_exactly

torch = module("torch")
models = module("support.small_models")


@pytest.mark.parametrize("saved_at", [2, 3], ids=["used", "pending"])
def test_gradients_that_are_views_of_a_buffer_are_filled_in_place(saved_at, tmp_path):
    def program(folder, tick):
        model, buffer = torch.nn.Linear(2, 1), torch.zeros(3)
        model.weight.grad, model.bias.grad = buffer[:2].view(1, 2), buffer[2:]
        state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}
        with sk.Run(folder, state) as run:
            for step in run.steps(6):
                tick()
                models.backward(model)
                if step % 2:
                    state["optimizer"].step()
                    buffer.zero_()
                if step + 1 == saved_at:
                    run.report(loss=0)
        assert model.weight.grad.data_ptr() == buffer.data_ptr()
        return models.values(state)

    assert_resumes_exactly(program, tmp_path, saved_at)


def test_a_compiled_optimizer_step_compiles_no_more_often_than_without_a_run(tmp_path):
    def train(folder):
        torch.compiler.reset()
        torch.manual_seed(0)
        model, graphs, calls = torch.nn.Linear(2, 1, bias=False), [], []
        optimizer = torch.optim.Adam(model.parameters())

        def backend(graph, _inputs):
            graphs.append(graph)
            return lambda *inputs: calls.append(graph) or graph(*inputs)

        def loop(steps):
            update, held = torch.compile(optimizer.step, backend=backend), []
            for _ in steps:
                optimizer.zero_grad()
                models.backward(model)
                held.append(model.weight.grad)  # So that no two have one address.
                update()

        if folder is None:
            loop(range(4))
        else:
            with sk.Run(folder, {"model": model, "optimizer": optimizer}, every=2) as run:
                loop(run.steps(4))
        return len(graphs), len(calls), model.weight.detach()

    bare = train(None)
    assert bare[1] >= 4
    assert_same(train(tmp_path), bare)
    assert [step.step for step in sk.Run(tmp_path).checkpoints] == [2, 4]
