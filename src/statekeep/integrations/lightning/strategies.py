"""Have the strategies that pass a checkpoint plug-in by, or call it on rank 0 alone, go through statekeep's.

Lightning has no hook for that, and never tells a plug-in its strategy. So their methods are wrapped, and each wrapper
calls the stock method unless the strategy has statekeep's plug-in.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from statekeep.integrations.lightning import fabric, fsdp, model_parallel, packages, private
from statekeep.integrations.lightning.plugin import CheckpointIO

_FABRICS = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}


def extend() -> None:
    for package in packages.INSTALLED:
        if of_trainer := getattr(package.strategies, "ModelParallelStrategy", None):  # Early versions lack it.
            for name in "optimizer_state", "save_checkpoint", "load_checkpoint", "teardown":
                _wrap(of_trainer, name, getattr(model_parallel, name))
        _wrap(package.strategies.FSDPStrategy, "load_checkpoint", fsdp.load_checkpoint)
        _wrap(package.strategies.FSDPStrategy, "teardown", model_parallel.teardown)
        of_fabric = sys.modules[f"{_FABRICS[package.__name__]}.strategies"]
        _wrap(of_fabric.DDPStrategy, "save_checkpoint", fabric.save_under_ddp)
        _wrap(of_fabric.DDPStrategy, "load_checkpoint", fabric.load_under_ddp)
        if sharding := getattr(of_fabric, "ModelParallelStrategy", None):
            _wrap(sharding, "save_checkpoint", fabric.save_sharded)
            _wrap(sharding, "load_checkpoint", fabric.load_sharded)
            _accept_plugin(sharding)


def _plugin_of(strategy: Any) -> CheckpointIO | None:
    return found if isinstance(found := private.plugin_of(strategy), CheckpointIO) else None


def _wrap(cls: type, name: str, ours: Callable[..., Any]) -> None:
    stock = getattr(cls, name)

    @functools.wraps(stock)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (plugin := _plugin_of(self)) is None:
            return stock(self, *args, **kwargs)
        return ours(plugin, functools.partial(stock, self), self, *args, **kwargs)

    setattr(cls, name, method)


def _accept_plugin(cls: Any) -> None:
    """Fabric's `ModelParallelStrategy` refuses every plug-in."""
    stock = cls.checkpoint_io

    def set_plugin(strategy: Any, plugin: Any) -> None:
        (private.set_plugin if isinstance(plugin, CheckpointIO) else stock.fset)(strategy, plugin)

    cls.checkpoint_io = property(lambda strategy: _plugin_of(strategy) or stock.fget(strategy), set_plugin)
