"""JAX and Flax. Only `private` can be imported without JAX."""
