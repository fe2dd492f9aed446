"""What the `LightningCLI` of either package needs to take a statekeep file as `--ckpt_path`."""

from typing import Any

from statekeep.errors import CheckpointError, listing
from statekeep.formats.opening import open_snapshot
from statekeep.integrations.lightning import names, private
from statekeep.integrations.lightning.hyperparameters import MODULE_KEY, RECIPES_KEY
from statekeep.native.manifest import FORMAT_NAME
from statekeep.run.checkpointer import FileCheckpointer
from statekeep.storage.locating import locate


class ReadsStatekeepFiles(private.ReadsHyperparameters):
    model_class: Any

    def _stored_hyperparameters(self, path: str) -> dict[str, Any] | None:
        """Those that are not plain data are left as the command line has them."""
        with open_snapshot(locate(path)) as snapshot:
            if snapshot.format != FORMAT_NAME:
                return None
        checkpoint = FileCheckpointer(background=False, compression=False).load(path, keys=(MODULE_KEY, RECIPES_KEY))
        recipes = (checkpoint.get(RECIPES_KEY, {}).get(MODULE_KEY) or {}).get("items", {})
        stored = {name: value for name, value in checkpoint.get(MODULE_KEY, {}).items() if name not in recipes}
        cls = self.model_class if isinstance(self.model_class, type) else object
        unknown = names.unknown_to_cli(cls, stored, trusted=str(self.config))
        subclass = stored.get(private.CLASS_KEY)
        if subclass is not None and names.allowed_class(subclass) is None:
            unknown["the model"] = f"names {subclass}"
        if unknown:
            raise CheckpointError(
                f"{path} has hyperparameters that name code, and statekeep runs nothing that only a file names:\n"
                f"{listing(list(unknown.items()))}\nGive the same names on the command line, or the run's --config."
            )
        return stored
