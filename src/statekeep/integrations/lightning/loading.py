"""`load_from_checkpoint`."""

import inspect
import os
from typing import TYPE_CHECKING, Any, TypeVar

from statekeep.adapters.configs import omegaconf
from statekeep.errors import CheckpointError, listing, parsing, warn
from statekeep.integrations.lightning import names, private
from statekeep.integrations.lightning.hyperparameters import MODULE_KEY, RECIPES_KEY, Recipe
from statekeep.integrations.lightning.rebuilding import Rebuilder
from statekeep.run.checkpointer import FileCheckpointer

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule, LightningModule

_M = TypeVar("_M", bound="LightningModule | LightningDataModule")

_CONFIG_CLASS = "omegaconf.dictconfig.DictConfig"


def load_from_checkpoint(
    cls: type[_M],
    path: str | os.PathLike[str],
    *,
    map_location: Any = None,
    strict: bool | None = None,
    **hyperparameters: Any,
) -> _M:
    """What `cls.load_from_checkpoint(path)` does. That method bypasses plug-ins, so it cannot read our files.

    Nothing that the file names is imported or run. So a hyperparameter that is a function or an arbitrary object must
    be passed again, as a keyword, and the error says which.

    Args:
        cls: A `LightningModule` or a `LightningDataModule`.
        path: A path or a URL, in any format.
        map_location: The device to move the module to.
        strict: Whether the weights' names must match. By default the module's `strict_loading` decides.
        **hyperparameters: Arguments for `cls`, in place of the stored ones.

    Returns:
        A new instance of `cls`, with the checkpoint's state.

    Raises:
        CheckpointError: The checkpoint is damaged or cannot be read, or a hyperparameter must be passed.
        FileNotFoundError: There is no checkpoint at `path`.

    Example:
        ```python
        import lightning
        from statekeep.integrations.lightning import load_from_checkpoint


        class Net(lightning.LightningModule):
            pass


        sk.save({"state_dict": {}, "pytorch-lightning_version": lightning.__version__}, "last.ckpt", format="statekeep")
        net = load_from_checkpoint(Net, "last.ckpt")
        ```
    """
    stored = FileCheckpointer(background=False, compression=False).load(path, find_class=names.allowed_class)
    checkpoint = private.migrate(cls, stored, str(path))
    arguments = _prepare(cls, checkpoint, hyperparameters, str(path))
    made = private.instantiate(cls, checkpoint, strict, arguments)
    return made if map_location is None else made.to(map_location)  # type: ignore[no-any-return]


def _prepare(cls: Any, checkpoint: dict[str, Any], given: dict[str, Any], where: str) -> dict[str, Any]:
    """Put the real hyperparameters in the checkpoint, and return the arguments to pass besides."""
    key, parameters = cls.CHECKPOINT_HYPER_PARAMS_KEY, inspect.signature(cls.__init__).parameters
    named = [name for name, parameter in parameters.items() if parameter.kind is not parameter.VAR_KEYWORD]
    stored_name = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_NAME)
    whole = stored_name if stored_name in named else None  # The one argument that takes them all.
    recipes = checkpoint.pop(RECIPES_KEY, {})
    was_config = checkpoint.pop(cls.CHECKPOINT_HYPER_PARAMS_TYPE, None) == _CONFIG_CLASS  # Lightning would call it.
    recipe: Recipe = recipes.get(key) or ({"kind": "omegaconf"} if was_config else None)
    data = checkpoint.get(key, {})
    for past in reversed(private.PAST_HYPERPARAMETER_KEYS if key == MODULE_KEY else ()):
        if past in checkpoint:
            data = {**checkpoint[past], **data}
    rebuilder = Rebuilder(names.defaults_of(cls))
    with parsing(where):
        values = rebuilder.make_all(data, recipe)

    takes_any = whole or len(named) < len(parameters)

    def still_needed(reasons: dict[Any, str]) -> dict[str, str]:
        """Less those that the caller has passed, and those that the constructor does not take."""
        taken = (name for name in reasons if takes_any or name in parameters)
        return {} if whole in given else {str(name): reasons[name] for name in taken if name not in given}

    _check_instantiator(cls, data, where)
    unknown = names.unknown_to_cli(cls, data) if private.INSTANTIATOR_KEY in data else {}
    _report(where, still_needed(rebuilder.lost | unknown), still_needed(rebuilder.changed))
    if not omegaconf.is_config(values):
        checkpoint[key] = {**values, **given}
        return given
    omegaconf.override(values, {name: value for name, value in given.items() if name != whole})
    plain = omegaconf.to_data(values)
    checkpoint[key] = {name: values[name] if isinstance(item, dict | list) else item for name, item in plain.items()}
    return {whole: values, **given} if whole else given


def _check_instantiator(cls: type, data: dict[str, Any], where: str) -> None:
    """`LightningCLI` stores the names of a function and a class, which Lightning 2.5 imports and calls unchecked."""
    function, subclass = data.get(private.INSTANTIATOR_KEY), data.get(private.CLASS_KEY)
    if function is not None and function not in private.INSTANTIATORS:
        raise CheckpointError(
            f"{where} asks for {function} to make the module, and statekeep runs nothing that a file names. "
            'Make the module yourself, and call statekeep.restore(module, path, root="state_dict").'
        )
    if function is not None and subclass is not None and not names.is_imported_subclass(subclass, cls):
        raise CheckpointError(
            f"{where} was saved from {subclass}, which is not an imported subclass of {cls.__name__}. "
            "Import that class, and pass it as cls."
        )


def _report(where: str, lost: dict[str, str], changed: dict[str, str]) -> None:
    def advice(reasons: dict[str, str]) -> str:
        keywords = ", ".join(f"{name}=..." for name in reasons)
        return f"{listing(list(reasons.items()))}\nPass them again: load_from_checkpoint(cls, path, {keywords})."

    if lost:
        raise CheckpointError(f"{where} has hyperparameters that cannot be made from a file:\n{advice(lost)}")
    if changed:
        warn(f"{where} has hyperparameters that come back as plain data:\n{advice(changed)}")
