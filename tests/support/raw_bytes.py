"""The judge of an exact resume: a state's bytes as its own frameworks give them, with statekeep taking no part."""

import pickle
from pathlib import Path

import numpy as np


def of(value, name="state"):
    """Each leaf's type and bytes, by name."""
    if hasattr(value, "state_dict"):
        return of(value.state_dict(), name)
    if hasattr(value, "bit_generator"):
        return of(value.bit_generator.state, name)
    if type(value).__name__ == "PerRank":
        return of(value.value, name)
    if isinstance(value, dict | list | tuple) and value:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {leaf: data for key, item in items for leaf, data in of(item, f"{name}/{key}").items()}
    if hasattr(value, "detach"):
        value = (value.to_local() if hasattr(value, "to_local") else value).detach().numpy()
    if isinstance(value, np.ndarray | np.generic):
        return {name: (str(value.dtype), value.shape, value.tobytes())}
    assert isinstance(value, bool | int | float | str | dict | list | tuple | None), f"{name} is a {type(value)}"
    return {name: value.hex() if isinstance(value, float) else repr(value)}


def write(state, stem):
    Path(f"{stem}.raw").write_bytes(pickle.dumps(of(state)))


def read(stem):
    return pickle.loads(Path(f"{stem}.raw").read_bytes())
