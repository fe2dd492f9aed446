"""A function in a pytree class is stored as its name, and comes from the template."""

import dataclasses
import functools

import pytest

import statekeep as sk
from support import module
from support.relaunching import assert_resumes_exactly

jax, eqx, optax = module("jax"), module("equinox"), module("optax")


class Net(eqx.Module):
    layers: list
    heads: dict

    def __init__(self, seed, slope=0.1):
        key = jax.random.key(seed)
        leaky = functools.partial(jax.nn.leaky_relu, negative_slope=slope)
        self.layers = [eqx.nn.MLP(2, 2, 2, 1, key=key), jax.nn.relu, leaky, lambda x: x, eqx.nn.Lambda(jax.numpy.tanh)]
        self.heads = {"z": (jax.jit(jax.nn.gelu), jax.random.normal(key, (2,))), "a": seed}

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.heads["z"][0](x) @ self.heads["z"][1]


def arrays(tree):
    return [leaf.tolist() for leaf in jax.tree.leaves(eqx.filter(tree, eqx.is_array))]


def test_the_arrays_come_from_the_file_and_the_functions_from_the_template(tmp_path):
    model, template = Net(0, slope=0.5), Net(1)
    sk.save(model, tmp_path / "a")
    for like in (template, eqx.filter_eval_shape(Net, 1)):
        made = sk.load(tmp_path / "a", like=like)
        assert (arrays(made), made.heads["a"], made.layers[2].keywords) == (arrays(model), 0, {"negative_slope": 0.5})
        assert made.layers[3] is like.layers[3]
    assert arrays(template) == arrays(Net(1))
    state = {"model": template}
    sk.restore(state, tmp_path / "a", rename={"^": "model/"})
    assert arrays(state["model"]) == arrays(model)
    assert sk.load(tmp_path / "a")["layers"][1] == "relu"


def test_another_function_is_a_mismatch(tmp_path):
    sk.save(eqx.nn.Lambda(jax.nn.relu), tmp_path / "a")
    with pytest.raises(sk.MismatchError, match="relu in the file, tanh in the target"):
        sk.load(tmp_path / "a", like=eqx.nn.Lambda(jax.numpy.tanh))


def test_a_step_that_left_the_functions_out_still_loads(tmp_path):
    model, template = (eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(seed)) for seed in (0, 1))
    sk.save(model, tmp_path / "a", exclude="*activation")
    assert eqx.tree_equal(sk.load(tmp_path / "a", like=template), model)


@dataclasses.dataclass
class NoPytree:
    function: object


@pytest.mark.parametrize("state", [{"f": jax.nn.relu}, [functools.partial(print)], NoPytree(print)])
def test_elsewhere_a_function_stays_refused(state, tmp_path):
    with pytest.raises(sk.UnsupportedValueError):
        sk.save(state, tmp_path / "a")


def test_a_run_resumes(tmp_path):
    optimizer = optax.adam(0.1)

    def program(folder, tick):
        model = Net(0)
        state = {"model": model, "optimizer": optimizer.init(eqx.filter(model, eqx.is_array))}
        with sk.Run(folder, state, every=1) as run:
            for step in run.batches(range(4)):
                tick()
                gradients = eqx.filter_grad(lambda net, x: net(x) ** 2)(state["model"], jax.numpy.ones(2) + step)
                updates, state["optimizer"] = optimizer.update(gradients, state["optimizer"])
                state["model"] = eqx.apply_updates(state["model"], updates)
        return arrays(state)

    assert_resumes_exactly(program, tmp_path, 2)


class Block(eqx.Module):
    norm: eqx.nn.LayerNorm
    option: object = eqx.field(static=True)


def test_another_static_field_warns_by_its_name(tmp_path):
    sk.save(Block(eqx.nn.LayerNorm(2, eps=0.5), None), tmp_path / "a")
    with pytest.warns(sk.CheckpointWarning, match="norm/eps +0.5 in the file, 0.25 in the target"):
        assert sk.load(tmp_path / "a", like=Block(eqx.nn.LayerNorm(2, eps=0.25), None)).norm.eps == 0.25


@pytest.mark.parametrize(
    ("saved", "same", "other"),
    [
        (1, 1.0, 2),
        (lambda: 1, lambda: 1, jax.nn.relu),
        (object(), object(), None),
        ({"a": 1, "b": {2, 3}}, {"b": {3, 2}, "a": 1}, {"a": 1, "b": {2}}),
        (functools.partial(print, end=""), functools.partial(print, end=""), functools.partial(print, end="!")),
        ((*range(99), 1), [*range(99), 1], (*range(99), 2)),
        (NoPytree(1), NoPytree(1), NoPytree(2)),
    ],
)
def test_static_fields_are_compared_by_what_a_new_process_would_have_too(saved, same, other, tmp_path):
    norm = eqx.nn.LayerNorm(2)
    sk.save(Block(norm, saved), tmp_path / "a")
    assert sk.load(tmp_path / "a", like=Block(norm, same)).option is same
    with pytest.warns(sk.CheckpointWarning, match="option .* in the file"):
        sk.load(tmp_path / "a", like=Block(norm, other))


def test_a_partial_with_code_of_its_own_is_refused(tmp_path):
    class Doubling(functools.partial):
        def __call__(self, x):
            return 2 * super().__call__(x)

    with pytest.raises(sk.UnsupportedValueError, match="Doubling"):
        sk.save(eqx.nn.Lambda(Doubling(jax.nn.relu)), tmp_path / "a")
