"""Helpers that several test files share."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
SUPPORT = Path(__file__).parent


def needs(condition, what):
    """Skip without something optional. In CI, where everything is installed, fail instead."""
    if not condition:
        if os.environ.get("STATEKEEP_NO_SKIPS"):
            pytest.fail(f"{what} is missing")
        pytest.skip(f"{what} is missing", allow_module_level=True)


def module(name):
    needs(importlib.util.find_spec(name.partition(".")[0]), name)
    return importlib.import_module(name)


def python(code, *args, check=True, **options):
    """Run code, or a script, in a new interpreter."""
    program = [str(code)] if isinstance(code, Path) else ["-c", code]
    done = subprocess.run([sys.executable, *program, *map(str, args)], capture_output=True, text=True, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def flip(path, offset, bit=0):
    with open(path, "r+b") as file:
        file.seek(offset, os.SEEK_SET if offset >= 0 else os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1 << bit]))


def assert_same(a, b, where="state"):
    """The same types, structure and bits."""
    assert type(a) is type(b), f"{where}: {type(a)} and {type(b)}"
    if isinstance(a, dict):
        assert list(a) == list(b), where
        for key in a:
            assert_same(a[key], b[key], f"{where}/{key}")
    elif isinstance(a, list | tuple):
        assert len(a) == len(b), where
        for index, pair in enumerate(zip(a, b, strict=True)):
            assert_same(*pair, f"{where}/{index}")
    elif isinstance(a, np.ndarray | np.generic):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()), where
    elif hasattr(a, "resolve_conj"):
        assert (a.dtype, a.shape) == (b.dtype, b.shape), where
        assert _tensor_bytes(a) == _tensor_bytes(b), where
    elif isinstance(a, float | complex):
        assert repr(a) == repr(b), where
    else:
        assert a == b, where


def _tensor_bytes(tensor):
    torch = sys.modules["torch"]
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return dense.reshape(-1).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""
