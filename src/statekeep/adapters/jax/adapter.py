"""JAX's arrays, typed random keys and pytrees, and Flax's NNX objects."""

import sys
from collections.abc import Callable
from typing import Any

import jax

from statekeep.adapters import functions, static_fields
from statekeep.adapters.base import Adapter, ArrayType, Attrs, Items, LiveBranch, ReadTarget, Role
from statekeep.adapters.jax import arrays
from statekeep.adapters.stand_ins import with_stand_ins
from statekeep.adapters.versions import FLAX, JAX
from statekeep.snapshot.arrays import Array


class JaxAdapter(Adapter):
    def array_type(self, value: Any) -> ArrayType | None:
        return arrays.JAX_ARRAY if _is_array(value) and not _is_random_key(value) else None

    def as_branch(self, value: Any) -> LiveBranch | None:
        if _is_array(value):
            return _random_key_branch(value)
        return _nnx_branch(value) or _pytree_branch(value)

    def new_array(self, array: Array, device: Any) -> ReadTarget | None:
        return arrays.new_array(array, device)

    def from_branch(self, state: Any, attrs: Attrs) -> Callable[[], Any] | None:
        if "prng" in attrs and isinstance(state, dict) and "key_data" in state:
            return lambda: _random_key(state, attrs["prng"])
        return None


def _is_array(value: object) -> bool:
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct)


def _is_random_key(value: Any) -> bool:
    return bool(jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key))


def _random_key_branch(key: Any) -> LiveBranch:
    JAX.require("A typed random key")  # Earlier versions give a name for its algorithm that they do not take back.
    algorithms: list[str] = []

    def take_apart(concrete_or_traced: Any) -> Any:
        algorithms.append(str(jax.random.key_impl(concrete_or_traced)))
        return jax.random.key_data(concrete_or_traced)

    if isinstance(key, jax.Array):
        data = take_apart(key)
    else:  # A template has no values, and `key_impl` takes it only as a tracer.
        data = jax.eval_shape(take_apart, key)
        data = jax.ShapeDtypeStruct(data.shape, data.dtype, sharding=key.sharding)  # type: ignore[no-untyped-call]
    (algorithm,) = algorithms
    return LiveBranch(
        "object",
        {"key_data": data},
        attrs={"prng": algorithm},
        rebuild=lambda items: _random_key(items, algorithm),
        is_one_array_elsewhere=True,
    )


def _random_key(items: Items, algorithm: str) -> Any:
    return jax.random.wrap_key_data(items["key_data"], impl=algorithm)


def _nnx_branch(value: Any) -> LiveBranch | None:
    nnx: Any = sys.modules.get("flax.nnx")
    if not nnx or not isinstance(value, getattr(nnx, "Pytree", None) or nnx.Object):
        return None
    with FLAX.needed_for("An NNX object"):
        to_pure_dict = nnx.to_pure_dict
    state = nnx.state(value)

    def load(items: Items, _: Attrs) -> None:
        nnx.replace_by_pure_dict(state, items)
        nnx.update(value, state)

    return LiveBranch("dict", to_pure_dict(state), Role.MODEL, load=load)


def _pytree_branch(value: Any) -> LiveBranch | None:
    if isinstance(value, tuple):  # A named tuple is a pytree too, but needs nothing of JAX.
        return None
    structure: Any
    children, structure = jax.tree_util.tree_flatten_with_path(value, is_leaf=lambda node: node is not value)
    if children and not children[0][0]:  # It is a leaf to JAX.
        return None
    items = {_child_key(path[0]): child for path, child in children}
    attrs = static_fields.attrs_of(value, items)
    live = LiveBranch(
        "object", items, attrs=attrs, rebuild=lambda new: structure.unflatten([new[key] for key in items])
    )
    return with_stand_ins(live, _function_branch)


def _function_branch(value: Any) -> LiveBranch | None:
    """A callable that is a pytree itself, as a layer is, is taken apart as one."""
    return functions.as_branch(value) if callable(value) and jax.tree_util.all_leaves([value]) else None


def _child_key(step: Any) -> Any:
    return next((getattr(step, name) for name in ("key", "name", "idx") if hasattr(step, name)), str(step))
