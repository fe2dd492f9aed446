import functools

import numpy as np
import pytest

import statekeep as sk
from support import module

jax, optax, flax = module("jax"), module("optax"), module("flax")
nnx, jnp = module("flax.nnx"), jax.numpy
TrainState = module("flax.training.train_state").TrainState
P = jax.sharding.PartitionSpec


def assert_equal(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        assert x.dtype == y.dtype
        assert bool((x == y).all())


MODEL, OPTIMIZER = module("flax.linen").Dense(3, param_dtype=jnp.bfloat16), optax.adamw(0.1)


def fresh(seed):
    key = jax.random.key(seed)
    parameters = MODEL.init(key, jnp.ones((1, 4)))
    return {"train": TrainState.create(apply_fn=MODEL.apply, params=parameters, tx=OPTIMIZER), "key": key}


@functools.partial(jax.jit, donate_argnums=0)
def step(state):
    key, sub = jax.random.split(state["key"])
    gradients = jax.grad(lambda p: MODEL.apply(p, jax.random.normal(sub, (8, 4))).var())(state["train"].params)
    return {"train": state["train"].apply_gradients(grads=gradients), "key": key}


def test_like_brings_back_optax_state_typed_keys_and_bfloat16(path):
    state = step(fresh(0))
    sk.save(state, path)
    assert_equal(sk.load(path, like=fresh(1)), state)
    assert_equal(sk.load(path, like=jax.eval_shape(lambda: fresh(1))), state)
    assert_equal(sk.load(path)["key"], state["key"])


def test_a_run_with_donated_buffers_resumes_exactly(tmp_path):
    def train(folder, steps):
        state = fresh(0)
        with sk.Run(tmp_path / folder, state, every=1) as run:
            for _ in run.steps(steps):
                state.update(step(state))
        return state

    train("broken", 3)
    assert_equal(train("broken", 8), train("whole", 8))
    assert_equal(sk.load(tmp_path / "whole" / "step_00000003", like=fresh(1)), train("short", 3))


def test_a_donated_array_is_refused_by_name(path):
    old = step(fresh(0))
    step(old)
    with pytest.raises(sk.UnsupportedValueError, match="donated"):
        sk.save({"parameters": old["train"].params}, path)


@pytest.mark.parametrize("background", [False, True])
def test_arrays_return_to_the_templates_sharding(background, path):
    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
    values = np.arange(2048 * 1024, dtype="f4").reshape(2048, 1024)
    future = sk.save({"w": jax.device_put(values, jax.NamedSharding(mesh, P("x", "y")))}, path, background=background)
    future and future.result()
    sharding = jax.NamedSharding(mesh, P(None, "x"))
    made = sk.load(path, like={"w": jax.ShapeDtypeStruct(values.shape, values.dtype, sharding=sharding)})["w"]
    assert made.sharding == sharding
    assert np.array_equal(made, values)
    assert sk.load(path, device=jax.devices()[3])["w"].devices() == {jax.devices()[3]}


def test_nnx_modules_and_optimizers_are_filled_in_place(path):
    def make(seed):
        rngs = nnx.Rngs(seed)
        model = nnx.Sequential(nnx.Linear(4, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        return {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)}

    def train(model, optimizer):
        gradients = nnx.grad(lambda m: m(jnp.ones((2, 4))).sum())(model)
        holds_model = hasattr(optimizer, "model")  # As it did before Flax 0.11.
        optimizer.update(gradients) if holds_model else optimizer.update(model, gradients)

    saved, target = make(0), make(1)
    train(**saved)
    sk.save(saved, path)
    sk.restore(target, path)
    train(**saved)
    train(**target)
    assert_equal(nnx.state(target["model"]), nnx.state(saved["model"]))


@pytest.mark.skipif(not hasattr(jax, "set_mesh"), reason="This JAX has no set_mesh")
def test_a_template_from_under_set_mesh_gets_that_meshs_devices(path):
    sk.save({"w": np.arange(8, dtype="f4")}, path)
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        made = sk.load(path, like=jax.eval_shape(lambda: {"w": jnp.zeros(8, out_sharding=P("x"))}))["w"]
        pending = jax.jit(lambda w: jnp.dot(w, w, out_sharding=P(unreduced={"x"})))(made)
    assert (made.sharding, made.tolist()) == (jax.NamedSharding(mesh, P("x")), list(range(8)))
    with pytest.raises(sk.UnsupportedValueError, match="loss is a JAX array with a pending reduction"):
        sk.save({"loss": pending}, path)


def test_narrowing_warns_only_if_it_changes_values(path):
    sk.save({"exact": np.arange(3), "large": np.array([1 << 40])}, path)
    assert sk.load(path, into="jax", include="exact")["exact"].tolist() == [0, 1, 2]
    with pytest.warns(sk.CheckpointWarning, match="narrowed a int64"):
        sk.load(path, into="jax")


def test_one_process_is_a_group_too(tmp_path):
    sk.save({"w": jnp.arange(3)}, tmp_path / "saved", group="jax")
    sk.convert(tmp_path / "saved", tmp_path / "copy.npz", group="jax")
    assert np.load(tmp_path / "copy.npz")["w"].tolist() == [0, 1, 2]
    with pytest.raises(TypeError, match="""or "jax", not 'JAX'"""):
        sk.load(tmp_path / "saved", group="JAX")
