"""Every interpreter that a test starts runs this, since conftest.py puts its folder on PYTHONPATH.

A framework takes twice as long to import and unload when the garbage collector keeps searching its modules, so they are
kept out of the collector's way. Whatever a program makes after the import is collected as usual.
"""

import gc
import sys
from importlib.machinery import PathFinder

_LARGE = {"torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor", "jax", "flax", "lightning"}
_LARGE |= {"transformers", "transformers.modeling_utils", "transformers.trainer"}


class _UncollectedImports:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in _LARGE or not (spec := PathFinder.find_spec(name, path)) or not spec.loader:
            return None
        execute = spec.loader.exec_module

        def execute_uncollected(module):
            if not gc.isenabled():
                return execute(module)
            gc.disable()
            try:
                return execute(module)
            finally:
                gc.freeze()
                gc.enable()

        spec.loader.exec_module = execute_uncollected
        return spec


sys.meta_path.insert(sys.meta_path.index(PathFinder), _UncollectedImports)
