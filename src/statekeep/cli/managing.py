"""The commands that manage a run's folder: prune and copy."""

from typing import Annotated, Any

import typer

from statekeep.cli import arguments, output
from statekeep.cli.arguments import Json, KeyFile, StepChoice
from statekeep.cli.output import counted, say
from statekeep.native import steps
from statekeep.native.steps import StoredStep, is_run
from statekeep.run import copying, pruning
from statekeep.run.history import check_template
from statekeep.run.retention import Keep


def prune(
    run: Annotated[str, typer.Argument(help="A run's folder, or its URL.")],
    last: Annotated[int | None, typer.Option(min=0, help="Keep this many of the newest steps.")] = None,
    best: Annotated[int | None, typer.Option(min=0, help="Keep this many of the best steps.")] = None,
    every: Annotated[int | None, typer.Option(min=1, help="Keep each step that is a multiple of this.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be removed, and remove nothing.")] = False,
    metric: Annotated[
        str | None, typer.Option(help="What --best ranks by, if not the metric that the run did.")
    ] = None,
    mode: Annotated[
        str | None, typer.Option(metavar="min|max", help="Whether a lower or a higher value is best.")
    ] = None,
    name: Annotated[
        str,
        typer.Option(
            help="The run's name template. Only steps from early releases, which do not record it, need this."
        ),
    ] = steps.DEFAULT_TEMPLATE,
    as_json: Json = False,
    key_file: KeyFile = None,
) -> None:
    """Remove the steps that no rule keeps. The latest step, the newest without NaN, and your links and copies stay."""
    with output.reporting(as_json):
        if last is None and best is None and every is None:
            raise ValueError("Say what to keep, with --last, --best or --every.")
        check_template(name)

        def make_keep(found: list[StoredStep]) -> Keep:
            ranking: Any = _ranking(found, metric, mode) if best else (None, "min")
            return Keep(last=last, best=best, every=every, metric=ranking[0], mode=ranking[1])

        removed, kept = pruning.prune(
            arguments.path(run), arguments.decryption_key(key_file), make_keep, name, dry_run=dry_run
        )
        if as_json:
            numbers = {"removed": [step.number for step in removed], "kept": [step.number for step in kept]}
            output.print_json({"ok": True, "source": run, "dry_run": dry_run, **numbers})
            return
        for step in removed:
            say(("would remove " if dry_run else "removed ", "red"), f"{step.place}: step {step.number}")
        for step in kept:
            say(("kept ", "green"), f"{step.place}: step {step.number}{_why_it_is_not_pruned(step)}")


def _why_it_is_not_pruned(step: StoredStep) -> str:
    if not step.is_users:
        return ""
    if step.record.folder is None and not step.place.is_link():
        return ", which is a copy, unless the run had a name template: pass that as --name"
    return ", which is a link or a copy"


def _ranking(found: list[StoredStep], metric: str | None, mode: str | None) -> tuple[str, str]:
    """Nothing is guessed here, since a wrong metric or mode would remove the best step."""
    recorded_metric, recorded_mode = steps.recorded_ranking(found) or (None, None)
    metric = metric or recorded_metric
    mode = mode or (recorded_mode if metric == recorded_metric else None)
    reported = sorted({key for step in found for key in step.metrics})
    if metric is None or metric not in reported:
        raise ValueError(f"--best needs a --metric that the steps have. They have: {', '.join(reported) or 'none'}.")
    if mode not in ("min", "max"):
        raise ValueError(f"Say whether a lower or a higher {metric} is best, with --mode min or --mode max.")
    return metric, mode


def copy(
    source: Annotated[str, typer.Argument(help="A run, a step or another statekeep checkpoint: a path or a URL.")],
    dest: Annotated[str, typer.Argument(help="The folder, file or URL that is to hold the copy.")],
    step: StepChoice = None,
    as_json: Json = False,
    key_file: KeyFile = None,
) -> None:
    """Copy between disks and buckets, checking every block, and skipping what is there already."""
    with output.reporting(as_json):
        origin, which, key = arguments.path(source), arguments.step_choice(step), arguments.decryption_key(key_file)
        results = []
        with output.progress("Copying", lambda: _size(source, step, key)):
            for result in copying.copy(origin, arguments.path(dest), which, key):
                results.append(result)
                if not as_json:
                    _show_copied(result)
        damage = [result.damage for result in results if result.damage]
        if as_json:
            summary = output.error_facts(damage[0]) if damage else {"ok": True}
            output.print_json({**summary, "source": source, "dest": dest, "steps": list(map(_facts, results))})
        elif damage:
            say(f"{counted(len(damage), 'damaged step')} of {len(results)} not copied")
        raise typer.Exit(output.DAMAGED_OR_DIFFERENT if damage else 0)


def _size(source: str, step: str | None, key: bytes | None) -> int:
    place = arguments.chosen(source, step, key)
    if is_run(place):
        return sum(found.record.nbytes or 0 for found in steps.scan(place, None, needs_key=False).steps)
    return arguments.nbytes(place, key)


def _facts(result: copying.Copied) -> dict[str, Any]:
    outcomes = {"damaged": result.damage, "skipped": result.was_there, "set aside": result.was_set_aside}
    outcome = next((name for name, applies in outcomes.items() if applies), "copied")
    facts = {"step": result.step, "path": str(result.dest), "outcome": outcome, "nbytes": result.nbytes}
    return {**facts, "message": str(result.damage)} if result.damage else facts


def _show_copied(result: copying.Copied) -> None:
    what = str(result.source) if result.step is None else f"step {result.step}"
    if result.damage:
        output.say_lines(("damaged ", "bold red"), f"{what}: {result.damage}")
    elif result.was_set_aside:
        say(("set aside ", "yellow"), f"{what} at {result.dest}: the run has gone back to an earlier step")
    elif result.was_there:
        say(("skipped ", "dim"), f"{what}: it is at {result.dest} already")
    else:
        say(("copied ", "green"), f"{what} to {result.dest}: {output.size(result.nbytes)}")
