"""Where the parts of a JAX array lie."""

import contextlib
from typing import Any

import jax

from statekeep.snapshot.boxes import Box, Shape


def box_of(index: tuple[slice, ...], shape: Shape) -> Box:
    spans = [range(*axis.indices(extent)) for axis, extent in zip(index, shape, strict=True)]
    return Box(tuple(span.start for span in spans), tuple(map(len, spans)))


def concrete(sharding: Any) -> Any:
    """Under `jax.set_mesh`, `jax.eval_shape` gives shardings that name the mesh's axes but not its devices."""
    if not isinstance(getattr(sharding, "mesh", None), getattr(jax.sharding, "AbstractMesh", ())):
        return sharding
    return None if (mesh := _current_mesh()) is None else jax.NamedSharding(mesh, sharding.spec)


def is_sharded_across_processes(sharding: Any) -> bool:
    """Every process gets the same answer."""
    if (sharding := concrete(sharding)) is None or sharding.is_fully_replicated:
        return False
    return len({device.process_index for device in sharding.device_set}) > 1


def without_current_mesh() -> contextlib.AbstractContextManager[Any]:
    """Under `jax.set_mesh`, JAX refuses to compute on other devices than all of that mesh's."""
    return contextlib.nullcontext() if _current_mesh() is None else jax.set_mesh(None)


def _current_mesh() -> Any:
    mesh = jax.sharding.get_mesh() if hasattr(jax.sharding, "get_mesh") else None
    return None if mesh is None or mesh.empty else mesh
