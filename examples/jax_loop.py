"""JAX and Optax in a run. JAX's arrays cannot change, so each step's results go back into the state's dict.

python examples/jax_loop.py FOLDER
"""

import functools
import sys

import jax
import jax.numpy as jnp
import optax

import statekeep as sk

optimizer = optax.adam(0.1)


@functools.partial(jax.jit, donate_argnums=0)
def step(state):
    key, data_key = jax.random.split(state["key"])
    x = jax.random.normal(data_key, (32, 3))
    gradients = jax.grad(lambda w: jnp.mean((x @ w - x @ jnp.arange(3.0)) ** 2))(state["weights"])
    updates, slots = optimizer.update(gradients, state["slots"])
    return {"weights": optax.apply_updates(state["weights"], updates), "slots": slots, "key": key}


state = {"weights": jnp.zeros(3), "slots": optimizer.init(jnp.zeros(3)), "key": jax.random.key(0)}
with sk.Run(sys.argv[1], state, every=50, keep=sk.Keep(last=2)) as run:
    for _ in run.steps(200):
        state.update(step(state))

print("Weights:", abs(sk.load(sys.argv[1], like=state)["weights"].round(2)))
