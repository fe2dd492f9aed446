"""`LightningCLI`, for programs that import `pytorch_lightning`."""

from pytorch_lightning import cli

from statekeep.integrations.lightning.command_line import ReadsStatekeepFiles

__all__ = ["LightningCLI"]


class LightningCLI(ReadsStatekeepFiles, cli.LightningCLI):
    """Lightning's class, with the same arguments, whose `--ckpt_path` also takes a statekeep file."""
