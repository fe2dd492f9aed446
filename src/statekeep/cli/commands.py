"""The commands and their options."""

import dataclasses
import os
import pathlib
import warnings
from typing import Annotated

import typer

import statekeep as sk
from statekeep.cli import inspecting, output
from statekeep.cli.output import counted, say
from statekeep.formats.opening import open_snapshot
from statekeep.native import folder as folders
from statekeep.native import steps
from statekeep.snapshot import selection
from statekeep.snapshot import tree as trees
from statekeep.storage.base import Path
from statekeep.storage.locating import locate

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Source = Annotated[str, typer.Argument(help="A checkpoint: a file, a folder, or an s3://, gs:// or az:// URL.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
KeyFile = Annotated[
    pathlib.Path | None,
    typer.Option(help="A file with the decryption key. Otherwise STATEKEEP_KEY or STATEKEEP_KEY_HEX is used."),
]
Globs = list[str] | None


def _version(wanted: bool) -> None:
    if wanted:
        print(f"statekeep {sk.__version__}")
        raise typer.Exit


@app.callback()
def _statekeep(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Inspect, verify, compare and convert the checkpoints of any framework.

    Exits with 0 for success, 1 for damage or a difference, and 2 for a wrong call or an unreadable file.
    """


def _key(file: pathlib.Path | None) -> bytes | None:
    if file is not None:
        key = file.expanduser().read_bytes()
        return key if len(key) in (16, 24, 32) else key.removeprefix(b"\xef\xbb\xbf").rstrip(b"\r\n")
    try:
        return (
            os.environ.get("STATEKEEP_KEY", "").encode()
            or bytes.fromhex(os.environ.get("STATEKEEP_KEY_HEX", ""))
            or None
        )
    except ValueError:
        raise ValueError("STATEKEEP_KEY_HEX must hold pairs of hex digits.") from None


def _nbytes(
    source: str, key: bytes | None, root: str | None = None, name_filter: selection.NameFilter | None = None
) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The work itself is about to give the same ones.
        with open_snapshot(locate(source), key=key) as snapshot:
            return sum(array.nbytes for array in trees.arrays(selection.select(snapshot, root, name_filter).tree))


@app.command()
def inspect(
    source: Source,
    stats: Annotated[bool, typer.Option("--stats", help="Read the arrays, for min, max, mean and NaN counts.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="List every entry, with nothing folded.")] = False,
    as_json: Json = False,
    key_file: KeyFile = None,
) -> None:
    """Show what a checkpoint holds, or the steps of a run. With --stats, a run means its latest step."""
    with output.reporting(as_json):
        place = locate(source)
        if (
            isinstance(place, Path)
            and not stats
            and place.kind() == "folder"
            and not folders.is_checkpoint(place, place.names())
        ):
            scan = steps.scan(place)
            if not scan.is_empty:
                facts = inspecting.describe_run(place, scan)
                output.print_json(facts) if as_json else inspecting.show_run(facts, everything=everything)
                raise typer.Exit(output.DAMAGED_OR_DIFFERENT if scan.damaged else 0)
        with open_snapshot(place, key=_key(key_file)) as snapshot:
            facts = inspecting.describe(snapshot, stats=stats)
        if as_json:
            output.print_json(facts)
        else:
            inspecting.show(facts, list(trees.leaves(snapshot.tree)), everything=everything)


@app.command()
def verify(source: Source, as_json: Json = False, key_file: KeyFile = None) -> None:
    """Read everything, and name each damaged entry. A run's folder means its latest step."""
    with output.reporting(as_json):
        key = _key(key_file)
        with output.progress("Verifying", lambda: _nbytes(source, key)):
            result = sk.verify(source, decryption_key=key)
        if as_json:
            output.print_json({"ok": True, "source": source, **dataclasses.asdict(result)})
            return
        checked = (
            "every checksum matches" if result.checksummed else "it has no checksums, so only its structure was checked"
        )
        say(
            ("ok ", "green"),
            f"{source}: {result.format}, {counted(result.arrays, 'array')}, {output.size(result.nbytes)}; {checked}",
        )


@app.command()
def diff(
    a: Source,
    b: Source,
    rtol: Annotated[float, typer.Option(help="The relative difference to allow.")] = 0,
    atol: Annotated[float, typer.Option(help="The absolute difference to allow.")] = 0,
    as_json: Json = False,
    key_file: KeyFile = None,
) -> None:
    """Show what was added, removed, reshaped or changed from A to B."""
    with output.reporting(as_json):
        key = _key(key_file)
        with output.progress("Comparing", lambda: _nbytes(a, key)):
            found = sk.diff(a, b, rtol=rtol, atol=atol, decryption_key=key)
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


@app.command()
def convert(
    source: Source,
    dest: Annotated[str, typer.Argument(help="What to write. Its extension selects the format.")],
    format: Annotated[
        str | None,
        typer.Option(
            help="statekeep, safetensors, torch, espnet, npz, hdf5, mindspore, singa, singa-snapshot, caffe or pickle."
        ),
    ] = None,
    root: Annotated[str | None, typer.Option(help="Take this subtree as the whole, such as model.")] = None,
    include: Annotated[Globs, typer.Option(help="Keep only names that match this glob. May repeat.")] = None,
    exclude: Annotated[Globs, typer.Option(help="Leave out names that match this glob. May repeat.")] = None,
    rename: Annotated[Globs, typer.Option(metavar="REGEX=NEW", help="Rewrite names. May repeat.")] = None,
    dtype: Annotated[str | None, typer.Option(help="Cast floating-point arrays, such as to bfloat16.")] = None,
    compression: Annotated[bool, typer.Option("--compression", help="Use the format's own lossless codec.")] = False,
    shard_size: Annotated[str | None, typer.Option(help="Write sharded safetensors, such as 5GB each.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace DEST if it exists.")] = False,
    as_json: Json = False,
    key_file: KeyFile = None,
) -> None:
    """Copy a checkpoint into another format. The container changes; a layer's layout does not."""
    with output.reporting(as_json):
        key = _key(key_file)
        if bad := [rule for rule in rename or () if "=" not in rule]:
            raise ValueError(f"--rename takes REGEX=NEW, and {bad[0]!r} has no =.")
        rules = {rule.rpartition("=")[0]: rule.rpartition("=")[2] for rule in rename or ()}
        with output.progress(
            "Converting", lambda: _nbytes(source, key, root, selection.NameFilter(include or None, exclude))
        ):
            sk.convert(
                source,
                dest,
                format=format,
                root=root,
                include=include or None,
                exclude=exclude,
                rename=rules,
                dtype=dtype,
                compression=compression,
                shard_size=shard_size,
                overwrite=overwrite,
                decryption_key=key,
            )
        output.print_json({"ok": True, "source": source, "dest": dest}) if as_json else say(f"Wrote {dest}")
