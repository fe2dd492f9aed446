"""Explain a mismatch, with a way out that the call which was made really has."""

from statekeep.errors import listing, printable
from statekeep.objects import advice
from statekeep.objects.advice import Swap, quoted
from statekeep.objects.ledger import Findings
from statekeep.objects.match import Match
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.origin import Origin

_MOST_GLOBS = 6


def misfits(found: Findings) -> list[list[tuple[str, str]]]:
    """A table of names and reasons for each way in which an entry may not fit."""
    return [
        list(found.mismatched.items()),
        [(name, "missing from the file") for name in found.missing],
        [(name, "in the file, not in the target") for name in found.unexpected],
    ]


def explain_for_run(match: Match) -> str:
    """A run has no `root`, and its `exclude` would leave the entries out of every later step too."""
    found, shapes = match.findings, _stored_shapes(match)
    way_out = "To resume with what fits, pass strict=False to Run; the rest then starts afresh."
    if not advice.fills_most(found):
        way_out = (
            "Build the state as it was when the step was saved, or give the run another folder. With strict=False, "
            "most of the state would start afresh."
        )
    if swap := advice.find_swap(found, shapes):
        way_out = f"If entries were renamed, pass {swap.as_rename} to Run. {way_out}"
    return f"{match.snapshot.source} does not fit the run's state; no step was changed.\n{_rows(found)}\n{way_out}"


def explain(match: Match) -> str:
    way_out = _by_other_names(match) or _by_leaving_out(match)
    return f"{match.snapshot.source} does not fit the target; nothing was changed.\n{_rows(match.findings)}\n{way_out}"


def explain_nothing_restored(match: Match) -> str:
    """Every entry of the target was left out, by this call or by the save."""
    found, snapshot = match.findings, match.snapshot
    rows = listing([(name or "the target", "left out") for name in found.left_out], 8)
    if not found.name_filter:
        return f"{snapshot.source} was saved without all that the target holds; nothing was changed.\n{rows}"
    stored = [snapshot.origin.earlier_name(name) for name in (*trees.leaves(snapshot.tree), *snapshot.excluded)]
    example = f", such as {printable(stored[0])}" if stored else ""
    return (
        f"{snapshot.source} would put nothing into the target; nothing was changed.\n{rows}\n"
        f"Check the filter's globs. They are matched with the stored names{example}, after root and before rename."
    )


def warning_of_nothing_restored(match: Match) -> str:
    """For a restore that is not strict. The text follows the file's name."""
    found = match.findings
    rows = _rows(found) or listing([(name or "the target", "left out") for name in found.left_out], 8)
    way_out = _by_other_names(match) or "Check root and the filters, and that the target is built as the saved one was."
    return f"put nothing into the target.\n{rows}\n{way_out}"


def _stored_shapes(match: Match) -> advice.Shapes:
    return {name: leaf.shape for name, leaf in trees.leaves(match.snapshot.tree).items() if type(leaf) is Array}


def _rows(found: Findings) -> str:
    return "\n".join(listing(table, 8) for table in misfits(found) if table)


def _by_other_names(match: Match) -> str | None:
    found, origin, shapes = match.findings, match.snapshot.origin, _stored_shapes(match)
    # Another root would change the names that the call's filter and its rename are written for.
    may_change_root = not found.name_filter and not origin.is_renamed_by_user
    if may_change_root and (swap := advice.find_swap(found, shapes, as_root=True)):
        root, _, rest = _as_stored(swap, found, origin).old.rpartition("/")
        arguments = f"root={quoted(f'{origin.root}/{root}' if origin.root else root)}"
        needs_rename = swap.old.rpartition("/")[2] != swap.new
        arguments += f", {swap._replace(old=rest).as_rename}" * needs_rename
    elif swap := advice.find_swap(found, shapes):
        needs_rename, arguments = True, _as_stored(swap, found, origin).as_rename
        arguments += ", after the rules that rename has now" * origin.is_renamed_by_user
    else:
        return None
    call = "restore, which takes " if match.copy and needs_rename else ""
    return f"{'The' if swap.fixes_all else 'More of the'} names would fit with {call}{arguments}."


def _as_stored(swap: Swap, found: Findings, origin: Origin) -> Swap:
    """`rename` sees a wrapper's prefix, which the match has taken off."""
    if origin.is_renamed_by_user:
        return swap
    name = next(name for name in found.unused if name.startswith(swap.old))
    earlier, rest = origin.earlier_name(name), name.removeprefix(swap.old)
    return swap._replace(old=earlier.removesuffix(rest)) if earlier.endswith(rest) else swap


def _by_leaving_out(match: Match) -> str:
    """That is no advice where it would leave out the weights that the call is for."""
    found = match.findings
    check = "Check that this is the right checkpoint, and that the target is built as the saved one was."
    if advice.may_be_renamed(found, _stored_shapes(match)):
        way_out = f"{check} If the same weights have other names, map them with restore's rename."
        may_be_new = advice.fills_most(found) and not found.mismatched and not match.copy
        return way_out + " If they are new, as a new head is, pass strict=False." * may_be_new
    if not advice.fills_most(found):
        return check
    globs = [*found.name_filter.exclusions, *advice.exclusions(found, match.snapshot.origin)]
    if len(globs) > _MOST_GLOBS and not match.copy:
        return "To restore the rest, pass strict=False."
    exclude = quoted(globs[0]) if len(globs) == 1 else f"[{', '.join(map(quoted, globs))}]"
    return f"To restore the rest, pass exclude={exclude}{'' if match.copy else ' or strict=False'}."
