"""PyTorch's optimizers."""

from statekeep.adapters.torch.optimizer.branch import Groups, as_branch
from statekeep.adapters.torch.optimizer.live import parameters_of

__all__ = ["Groups", "as_branch", "parameters_of"]
