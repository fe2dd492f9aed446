"""The commands that only read: inspect, verify and diff."""

import contextlib
import dataclasses
import warnings
from collections.abc import Sequence
from typing import Annotated, Any, TypeAlias

import typer

import statekeep as sk
from statekeep.api.diff import diff_selection
from statekeep.cli import arguments, inspecting, output
from statekeep.cli.arguments import Exclude, Include, Json, KeyFile, Renames, Root, Source, StepChoice
from statekeep.cli.output import counted, say
from statekeep.errors import missing_file
from statekeep.formats.opening import foreign_steps, open_snapshot
from statekeep.native import folder as folders
from statekeep.native import steps
from statekeep.native.steps import is_run
from statekeep.snapshot import tree as trees
from statekeep.storage.base import Path

_Damage: TypeAlias = list[tuple[int | None, Path, Exception]]
"""Each row has a step's number if that is known, its folder and the error."""


def inspect(
    source: Source,
    stats: Annotated[bool, typer.Option("--stats", help="Read the arrays, for min, max, mean and NaN counts.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="List every entry, with nothing folded.")] = False,
    as_json: Json = False,
    key_file: KeyFile = None,
    step: StepChoice = None,
) -> None:
    """Show what a checkpoint holds, or the steps of a run. With --stats, a run means its latest step."""
    with output.reporting(as_json):
        place = arguments.chosen(source, step, key := arguments.decryption_key(key_file))
        if not stats and is_run(place):
            facts = inspecting.describe_run(place, scan := steps.scan(place, key))
            output.print_json(facts) if as_json else inspecting.show_run(facts, everything=everything)
            raise typer.Exit(output.DAMAGED_OR_DIFFERENT if scan.damaged else 0)
        with open_snapshot(place, key=key) as snapshot:
            facts = inspecting.describe(snapshot, stats=stats)
        if as_json:
            output.print_json(facts)
        else:
            inspecting.show(facts, list(trees.leaves(snapshot.tree)), everything=everything)


def verify(source: Source, as_json: Json = False, key_file: KeyFile = None, step: StepChoice = None) -> None:
    """Read everything, and name each damaged entry. In a run, check every step that is not set aside."""
    with output.reporting(as_json):
        place = arguments.chosen(source, step, key := arguments.decryption_key(key_file))
        if is_run(place):
            _verify_run(source, place, as_json, key)
            return
        if others := _other_tools_steps(place, key):
            nbytes = sum(arguments.nbytes(folder, key) for folder in others.values())
            _verify_steps(source, list(others.items()), key, as_json, nbytes=nbytes)
            return
        with output.progress("Verifying", lambda: arguments.nbytes(place, key)):
            result = sk.verify(place.for_users(), decryption_key=key)
        if as_json:
            output.print_json({"ok": True, "source": source, **dataclasses.asdict(result)})
        else:
            _show_verified(source if step is None else place, result)


def _show_verified(where: object, result: sk.Verification) -> None:
    checked = (
        "every checksum matches" if result.checksummed else "it has no checksums, so only its structure was checked"
    )
    what = result.format if result.step is None else f"step {result.step}, {result.format}"
    say(
        ("ok ", "green"), f"{where}: {what}, {counted(result.arrays, 'array')}, {output.size(result.nbytes)}; {checked}"
    )


def _other_tools_steps(place: Path, key: bytes | None) -> dict[int, Path]:
    """A Trainer's output folder that has a final model stands for that model."""
    found = foreign_steps(place)
    with contextlib.suppress(sk.CheckpointError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if found:
            with open_snapshot(place, key=key) as snapshot:
                return found if snapshot.step is not None else {}
    return found


def _verify_run(source: str, folder: Path, as_json: bool, key: bytes | None) -> None:
    found = steps.scan(folder, key)
    damage: _Damage = [(None, place, error) for place, error in found.damaged]
    damage += [(None, place, missing_file(str(place), folders.MANIFEST)) for place in found.without_manifest]
    places, nbytes = [(step.number, step.place) for step in found.steps], sum(s.record.nbytes or 0 for s in found.steps)
    _verify_steps(source, places, key, as_json, nbytes=nbytes, damage=damage, set_aside=found.set_aside)


def _verify_steps(
    source: str,
    places: Sequence[tuple[int, Path]],
    key: bytes | None,
    as_json: bool,
    *,
    nbytes: int,
    damage: _Damage | None = None,
    set_aside: Sequence[Path] = (),
) -> None:
    damage = damage or []
    sound: list[tuple[Path, sk.Verification]] = []
    with output.progress("Verifying", lambda: nbytes):
        for number, place in places:
            try:
                result = sk.verify(place.for_users(), decryption_key=key)
                sound.append((place, dataclasses.replace(result, step=number)))
            except sk.CorruptCheckpointError as error:
                damage.append((number, place, error))
            except FileNotFoundError:  # A live job has pruned it meanwhile.
                continue
    if not sound and not damage:
        raise sk.CheckpointError(f"{source} has no step that is not set aside. Name a step's own folder.")
    if as_json:
        rows: list[dict[str, Any]] = [{"ok": True, "path": str(p), **dataclasses.asdict(result)} for p, result in sound]
        rows += [{"ok": False, "path": str(place), "step": n, "message": str(why)} for n, place, why in damage]
        rows.sort(key=lambda row: (row["step"] is None, row["step"] or 0))
        summary = output.error_facts(damage[0][2]) if damage else {"ok": True, **dataclasses.asdict(sound[-1][1])}
        output.print_json({**summary, "source": source, "steps": rows, "set_aside": list(map(str, set_aside))})
    else:
        for place, result in sound:
            _show_verified(place, result)
        for step, place, why in damage:
            output.say_lines(("damaged ", "bold red"), f"{place}{'' if step is None else f': step {step}'}: {why}")
        for place in set_aside:
            say(("not read ", "dim"), f"{place}: it is set aside")
    raise typer.Exit(output.DAMAGED_OR_DIFFERENT if damage else 0)


def diff(
    a: Source,
    b: Source,
    rtol: Annotated[float, typer.Option(help="The relative difference to allow.")] = 0,
    atol: Annotated[float, typer.Option(help="The absolute difference to allow.")] = 0,
    as_json: Json = False,
    key_file: KeyFile = None,
    root: Root = None,
    include: Include = None,
    exclude: Exclude = None,
    rename: Renames = None,
) -> None:
    """Show what was added, removed, reshaped or changed from A to B. --root and --rename apply where they fit."""
    with output.reporting(as_json):
        key, selection = arguments.decryption_key(key_file), arguments.selection(root, include, exclude, rename)
        first, second = arguments.path(a), arguments.path(b)
        with output.progress("Comparing", lambda: arguments.nbytes(first, key, root, selection.name_filter)):
            found = diff_selection(first, second, selection, rtol, atol, key)
        if as_json:
            output.print_json({"same": not found, **dataclasses.asdict(found)})
        elif found:
            _show_diff(found)
        else:
            say("No differences.")
        raise typer.Exit(output.DAMAGED_OR_DIFFERENT if found else 0)


def _show_diff(found: sk.Diff) -> None:
    rows = [[("+", "green"), (name, "")] for name in found.added] + [
        [("-", "red"), (name, "")] for name in found.removed
    ]
    rows += [[("~", "yellow"), (name, ""), (f"shape {a} -> {b}", "cyan")] for name, (a, b) in found.reshaped.items()]
    for name, change in found.changed.items():
        notes = [f"{output.short(change.before, 40)} -> {output.short(change.after, 40)}"] * (
            change.before != change.after
        )
        if change.count and (change.count > 1 or change.before == change.after):
            notes.append(f"{counted(change.count, 'element')} changed")
            notes += [] if change.max_abs is None else [f"by up to {change.max_abs:.3g}"]
        rows.append([("~", "yellow"), (name, ""), (", ".join(notes), "cyan")])
    output.table(rows)
    say(", ".join(f"{len(names):,} {kind}" for kind, names in vars(found).items() if names))
