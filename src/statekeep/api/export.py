"""Write sharded safetensors from several ranks: each writes some of the files, and rank 0 the index."""

import functools
import heapq
from collections.abc import Callable

from xxhash import xxh3_64_intdigest

from statekeep.distributed.exchange import GaveUp
from statekeep.distributed.group import Group
from statekeep.distributed.shared_folder import check_files_are_seen
from statekeep.formats.safetensors.sharded import Export
from statekeep.runtime import progress
from statekeep.storage.files import in_order_if_needed


def export_together(group: Group, plan: Callable[[], Export]) -> None:
    """Each rank makes the plan for itself, from the same source."""
    with group.together("plan the export") as exchange:
        export = plan()
        if (hashes := exchange.gather(_hash(export), int)) is not None:
            if differing := [rank for rank, found in enumerate(hashes) if found != hashes[0]]:
                raise ValueError(
                    f"Ranks 0 and {differing[0]} would write different files to {export.folder}. "
                    "Give convert the same arguments on every rank."
                )
            export.check_free()
    try:
        with group.together("write the export") as exchange:
            files = _shared_out(export, group.size)
            for name in files[group.rank]:
                with progress.storing():
                    in_order_if_needed(functools.partial(export.write_file, name))
            if exchange.gather(None, type(None)) is not None:
                check_files_are_seen(group, export.folder, files)
    except BaseException:
        export.discard()  # Rank 0 writes the index only once this rank has come to the next exchange.
        raise
    try:
        group.on_leader("write the export's index", export.write_index)
    except GaveUp:  # After any other error the index may be there.
        export.discard()
        raise


def _hash(export: Export) -> int:
    files = [
        (file_name, [(name, array.dtype.name, array.shape) for name, array in arrays.items()])
        for file_name, arrays in export.files.items()
    ]
    return xxh3_64_intdigest(ascii((files, export.metadata)).encode())


def _shared_out(export: Export, size: int) -> list[list[str]]:
    """Each rank's files. The largest goes first, and each to the rank that has least so far."""
    sizes = {name: sum(array.nbytes for array in arrays.values()) for name, arrays in export.files.items()}
    loads = [(0, rank) for rank in range(size)]
    files: list[list[str]] = [[] for _ in range(size)]
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        load, rank = loads[0]
        files[rank].append(name)
        heapq.heapreplace(loads, (load + sizes[name], rank))
    return files
