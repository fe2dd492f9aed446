"""A tag, in the name of a temporary file or a marker, that says which process made it.

A free lock does not prove that its owner has stopped: on Lustre with `localflock`, NFS with `nolock` and many FUSE
mounts, a lock is seen only on its own machine or mount.
"""

import contextlib
import os
import pathlib
import re
import socket
import sys

import xxhash

PATTERN = r"-(?P<machine>[0-9a-f]{8})p(?P<pid>\d{1,9})"

_AT_END_OF_NAME = re.compile(rf"{PATTERN}\.\w+$")


def machine() -> str:
    """Equal for two processes only if a process id means the same to both."""
    facts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        facts += [os.readlink("/proc/self/ns/pid"), pathlib.Path("/proc/sys/kernel/random/boot_id").read_text()]
    return xxhash.xxh32_hexdigest(ascii(facts).encode())


def tag() -> str:
    return f"-{machine()}p{os.getpid()}"


def may_be_another_live_process(name: str) -> bool | None:
    """None if the name has no tag. What runs on another machine cannot be known, so there the answer is yes."""
    if (match := _AT_END_OF_NAME.search(name)) is None or sys.platform == "win32":  # Windows' locks reach all.
        return None
    if match["machine"] != machine():
        return True
    try:
        os.kill(int(match["pid"]), 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        return True
    return int(match["pid"]) != os.getpid()


def has_ended(text: str) -> bool:
    """Whether the text holds the tag of a process that ran on this machine, and no longer does."""
    match = re.search(PATTERN, text)
    is_own = match is not None and match[0] == tag()
    return match is not None and not is_own and may_be_another_live_process(f"{match[0]}.tag") is False
