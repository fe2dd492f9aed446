"""The commands that write a new checkpoint: convert and average."""

from typing import Annotated

import typer

from statekeep.api.average import write_average
from statekeep.api.convert import Written, convert_selection, destination
from statekeep.cli import arguments, output
from statekeep.cli.arguments import Exclude, Include, Json, KeyFile, Overwrite, Renames, Root, Source, StepChoice
from statekeep.cli.output import counted, say
from statekeep.formats import table

Dest = Annotated[str, typer.Argument(help="What to write. Its extension selects the format.")]


def convert(
    source: Source,
    dest: Dest,
    format: Annotated[
        str | None, typer.Option(help=f"One of: {', '.join(row.name for row in table.FORMATS if row.write)}.")
    ] = None,
    root: Root = None,
    include: Include = None,
    exclude: Exclude = None,
    rename: Renames = None,
    dtype: Annotated[str | None, typer.Option(help="Cast floating-point arrays, such as to bfloat16.")] = None,
    compression: Annotated[bool, typer.Option("--compression", help="Use the format's own lossless codec.")] = False,
    shard_size: Annotated[str | None, typer.Option(help="Write sharded safetensors, such as 5GB each.")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    key_file: KeyFile = None,
    step: StepChoice = None,
    base: Annotated[str | None, typer.Option(help="Write a patch of this checkpoint, which is beside DEST.")] = None,
    encrypt: Annotated[bool, typer.Option("--encrypt", help="Encrypt DEST with the key.")] = False,
) -> None:
    """Copy a checkpoint into another format. The container changes; a layer's layout does not."""
    with output.reporting(as_json):
        key, selection = arguments.decryption_key(key_file), arguments.selection(root, include, exclude, rename)
        if encrypt and key is None:
            raise ValueError("--encrypt needs a key, from --key-file, STATEKEEP_KEY or STATEKEEP_KEY_HEX.")
        place = arguments.chosen(source, step, key)
        target = destination(arguments.path(dest), overwrite, compression, shard_size, base, key if encrypt else None)
        with output.progress("Converting", lambda: arguments.nbytes(place, key, root, selection.name_filter)):
            written = convert_selection(place, target, format, selection, dtype, key, may_be_plain=encrypt)
        if as_json:
            output.print_json({"ok": True, "source": source, "dest": dest, **written._asdict()})
        else:
            _show(dest, written, source if written.step is None else f"step {written.step} in {source}")


def average(
    sources: Annotated[list[str], typer.Argument(help="The checkpoints to average.")],
    dest: Dest,
    weights: Annotated[
        list[str] | None, typer.Option(metavar="W,W,...", help="A weight for each source. By default all are equal.")
    ] = None,
    root: Root = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    key_file: KeyFile = None,
) -> None:
    """Write the mean of the sources' floating-point arrays. All else comes from the last source."""
    with output.reporting(as_json):
        key = arguments.decryption_key(key_file)
        try:
            numbers = [float(part) for text in weights for part in text.split(",")] if weights else None
        except ValueError:
            raise ValueError(
                f"--weights takes numbers with commas between them, not {','.join(weights or ())!r}."
            ) from None
        with output.progress("Averaging", lambda: arguments.nbytes(arguments.path(sources[-1]), key, root)):
            written = write_average(sources, dest, numbers, root, overwrite, key)
        if as_json:
            output.print_json({"ok": True, "sources": sources, "dest": dest, **written._asdict()})
        else:
            _show(dest, written, f"the mean of {counted(len(sources), 'checkpoint')}")


def _show(dest: str, written: Written, origin: str) -> None:
    contents = (counted(written.arrays, "array"), output.size(written.nbytes), counted(written.values, "plain value"))
    say(f"Wrote {dest}: {written.format}, {', '.join(contents)}, from {origin}")
