"""What the golden files hold. They are written once for each format version, and never again."""

import collections
import datetime
import pathlib

import ml_dtypes
import numpy as np

import statekeep as sk


def state():
    weight = np.linspace(-1, 1, 2048, dtype=np.float32).reshape(32, 64)
    return {
        "model": collections.OrderedDict(weight=weight, tied=weight, half=weight[0].astype(ml_dtypes.bfloat16)),
        "slots": {0: {"step": np.array(3), "empty": np.zeros((0, 2)), "wide": np.array([1 + 2j])}},
        "scalar": np.float32(0.5),
        "numbers": [None, True, 1, -(2**70), 0.1, float("nan"), float("-inf"), "é"],
        "bytes": b"\x00\xff",
        "blob": bytes(70_000),
        "others": (1j, {1, 2}, frozenset("a"), bytearray(b"x"), range(3), pathlib.Path("a/b"), np.dtype("f2")),
        "times": [datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3), datetime.timedelta(1, 2, 3)],
        "counter": collections.Counter({(1, 2): 3}),
    }


def train(folder, until, **options):
    np.random.seed(0)
    state = {"w": np.zeros(3)}
    with sk.Run(folder, state, keep=sk.Keep(last=1), **options) as run:
        for item in run.batches([1, 2, 3, 4, 5], until=until):
            state["w"] = 0.5 * state["w"] + item * np.random.rand(3)
    return state


KEY = bytes(range(32))


def patched_state():
    """Against `base_state`, each coding is used, and arrays are added, removed and reshaped."""
    old = base_state()
    sparse = old["sparse"].copy()
    sparse[[0, 5, 700, 1999]] += np.array([1, -1, 300, -2]).astype("u2")
    new = {"same": old["same"], "sparse": sparse, "dense": old["dense"] - 3, "alone": np.zeros(2000, "u2")}
    return new | {"reshaped": old["reshaped"].reshape(40, 50), "added": np.arange(500.0), "step": 1}


def base_state():
    names = ("same", "sparse", "dense", "alone", "reshaped", "removed")
    return {name: (np.arange(2000) ** 3 * 40503 % 65521 + at).astype("u2") for at, name in enumerate(names)} | {
        "step": 0
    }
