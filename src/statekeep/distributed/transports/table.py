"""Every kind of group."""

from statekeep.distributed.transports import jax, mpi, torch
from statekeep.distributed.transports.base import Transport

TRANSPORTS = {
    "a torch process group, such as torch.distributed.group.WORLD": torch.connect,
    "an mpi4py communicator": mpi.connect,
    '"jax"': jax.connect,
}


def transport_for(group: object) -> Transport:
    """A transport counts its messages, so a group must keep the same one."""
    transport = next(filter(None, (connect(group) for connect in TRANSPORTS.values())), None)
    if transport is None:
        found = repr(group) if isinstance(group, str) else f"a {type(group).__name__}"
        raise TypeError(f"group must be {', or '.join(TRANSPORTS)}, not {found}.")
    return transport
