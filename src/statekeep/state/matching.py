"""Relate stored names to a target's when they differ by more than chance."""

import collections
import re
from collections.abc import Collection

_WRAPPERS = re.compile(r"(?<![^./])(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def unwrap(stored: Collection[str], wanted: Collection[str]) -> dict[str, str]:
    """New names for the stored entries that a wrapper, such as DDP or `torch.compile`, renamed.

    A `module.` prefix goes only if the entries of its branch then fit the target better, which is how a
    real child called `module` survives.
    """
    siblings = collections.defaultdict(list)
    for name in stored:
        parent, slash, key = name.rpartition("/")
        siblings[parent + slash].append(key)
    renames: dict[str, str] = {}
    for parent, keys in siblings.items():
        variants = [keys, [_WRAPPERS.sub("", key) if "._" in key or key[:1] == "_" else key for key in keys]]
        while any(key.startswith("module.") for key in variants[-1]):
            variants.append([key.removeprefix("module.") for key in variants[-1]])
        best = max(
            (variant for variant in variants if len(set(variant)) == len(keys)),
            key=lambda variant: sum(parent + key in wanted for key in variant),
        )
        renames.update({parent + old: parent + new for old, new in zip(keys, best, strict=True) if old != new})
    return renames


def suggest(stored: Collection[str], missing: Collection[str]) -> str | None:
    """The `root` or `rename` arguments under which most of the missing names would be found."""
    by_ending = collections.defaultdict(list)
    for name in stored:
        for cut in _cuts(name):
            by_ending[name[cut:]].append(name[:cut])
    sample = list(missing)[:: len(missing) // 200 + 1]
    votes: collections.Counter[tuple[str, str]] = collections.Counter()
    for name in sample:
        votes.update((old, name[:cut]) for cut in _cuts(name) for old in by_ending.get(name[cut:], ())[:50])
    best = max(votes, key=lambda pair: (votes[pair], -len(pair[0]) - len(pair[1])), default=None)
    if best is None or votes[best] * 2 <= len(sample) or best[0] == best[1]:
        return None
    old, new = best
    root, slash, rest = old.rpartition("/")
    if not slash or "/" in new:
        return _rename(old, new)
    return f'root="{root}"' + (f", {_rename(rest, new)}" if rest != new else "")


def _cuts(name: str) -> list[int]:
    return [0, *(match.end() for match in re.finditer(r"[./]", name))]


def _rename(old: str, new: str) -> str:
    return f'rename={{r"^{re.escape(old)}": "{new}"}}'
