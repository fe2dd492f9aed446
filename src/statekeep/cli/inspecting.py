"""What `statekeep inspect` finds and shows."""

import datetime
import math
from typing import Any

import numpy as np

from statekeep.api.inspect import Checkpoint
from statekeep.cli import outline, output
from statekeep.cli.output import counted, say
from statekeep.errors import printable
from statekeep.native import steps
from statekeep.native.steps import RUN_KEY
from statekeep.run.step import public_step
from statekeep.snapshot import dtypes
from statekeep.snapshot import tree as trees
from statekeep.snapshot.arrays import Array
from statekeep.snapshot.tree import Snapshot

_BARS = "▁▂▃▄▅▆▇█"
_SPARK_WIDTH = 60
_MOST_STEPS = 20


def statistics(array: Array) -> dict[str, Any]:
    """Of the values that are not NaN; of their magnitudes, for complex ones."""
    if not (dtypes.is_float(array.dtype) or array.dtype.kind in "biuc"):
        return {}
    low, high, total, count, nans = math.inf, -math.inf, 0.0, 0, 0
    with np.errstate(all="ignore"):
        for block in array.blocks():
            values = np.frombuffer(block, array.dtype)
            if array.dtype.kind == "c":
                values = np.abs(values)
            elif array.dtype.kind not in "biu" and array.dtype.itemsize < 4:
                values = values.astype(np.float32)
            if missing := int(np.isnan(values).sum()):
                values = values[~np.isnan(values)]
            nans, count = nans + missing, count + len(values)
            if len(values):
                low, high = min(low, values.min().item()), max(high, values.max().item())
                total += float(values.sum(dtype=np.float64))
    return {"min": low, "max": high, "mean": total / count, "nan": nans} if count else {"nan": nans}


def describe(snapshot: Snapshot, *, stats: bool) -> dict[str, Any]:
    checkpoint, distinct = Checkpoint(snapshot), trees.arrays(snapshot.tree)
    nbytes = sum(array.nbytes for array in distinct)
    found: dict[Array, dict[str, Any]] = {}
    if stats:
        snapshot.check()
        with output.progress("Reading", lambda: nbytes):
            found = {array: statistics(array) for array in distinct}
    arrays = {}
    for name, leaf in trees.leaves(snapshot.tree).items():
        if name in checkpoint.arrays:
            arrays[name] = {"dtype": dtypes.name_of(leaf.dtype), "shape": leaf.shape, "nbytes": leaf.nbytes}
            arrays[name] |= {"tied_to": distinct[leaf]} if distinct[leaf] != name else {}
            arrays[name] |= found.get(leaf, {})
    totals = {
        "arrays": len(distinct),
        "elements": sum(math.prod(a.shape) for a in distinct),
        "nbytes": nbytes,
    }
    return {
        "source": snapshot.source,
        "format": snapshot.format,
        "checksummed": snapshot.checksummed,
        "encrypted": snapshot.is_encrypted,
        "bases": snapshot.bases,
        "step": snapshot.step,
        "other_steps": snapshot.other_steps,
        "metadata": snapshot.metadata,
        "totals": totals,
        "arrays": arrays,
        "values": dict(checkpoint.values),
    }


def show(facts: dict[str, Any], names: list[str], *, everything: bool) -> None:
    totals = facts["totals"]
    say(
        (facts["source"], "bold"),
        f"  {facts['format']}, {'with' if facts['checksummed'] else 'without'} checksums",
        ", encrypted" * facts["encrypted"],
        "".join(f", a patch of {name}" for name in facts["bases"][:1]),
    )
    sums = (
        counted(totals["arrays"], "array"),
        counted(totals["elements"], "element"),
        output.size(totals["nbytes"]),
    )
    say(", ".join((*sums, counted(len(facts["values"]), "plain value"))))
    if facts["other_steps"]:
        say(f"step {facts['step']}; --step chooses one of the others: {output.short(facts['other_steps'])}")
    for key, value in facts["metadata"].items():
        say(("metadata ", "dim"), f"{key} = {output.short(value)}")
    entries = {}
    for name in names:
        if name.startswith(f"{RUN_KEY}/ranks") and not everything:
            continue
        if (array := facts["arrays"].get(name)) is None:
            text = f"= {output.short(facts['values'][name])}"
            entries[name] = outline.Leaf(text)
            continue
        text = f"{array['dtype']} {list(array['shape'])}"
        text += "".join(f"  {key} {array[key]:.4g}" for key in ("min", "max", "mean") if key in array)
        text += f"  NaN {array['nan']:,}" if "nan" in array else ""
        tied = array.get("tied_to")
        text += f"  tied to {tied}" if tied is not None else ""
        entries[name] = outline.Leaf(text, 0 if tied is not None else array["nbytes"])
    rows = [(printable(label), text) for label, text in outline.lines(entries, fold=not everything)]
    width = min(60, max((len(label) for label, _ in rows), default=0))
    output.table([[(label.ljust(width), ""), (text, "cyan")] for label, text in rows])


def describe_run(folder: object, scan: steps.Scan) -> dict[str, Any]:
    best = next(iter(steps.ranked(scan.steps)), None)
    metric, mode = steps.recorded_ranking(scan.steps) or (None, None)
    return {
        "source": str(folder),
        "format": "run",
        "steps": [{**vars(step), "time": step.time.isoformat()} for step in map(public_step, scan.steps)],
        "latest": scan.steps[-1].number if scan.steps else None,
        "best": best and best.number,
        "metric": metric,
        "mode": mode,
        "damaged": [str(place) for place, _ in scan.damaged],
        "set_aside": [str(place) for place in scan.set_aside],
    }


def show_run(facts: dict[str, Any], *, everything: bool) -> None:
    found = facts["steps"]
    say((facts["source"], "bold"), f"  a run of {counted(len(found), 'step')}")
    metrics = list(dict.fromkeys(name for step in found for name in step["metrics"]))
    shown = [
        s for s in found if everything or s["step"] == facts["best"] or s["step"] >= found[-_MOST_STEPS:][0]["step"]
    ]
    rows = [["step", "epoch", "time", "size", "folder", *metrics, ""]]
    for step in shown:
        numbers = (f"{step['metrics'][name]:.6g}" if name in step["metrics"] else "" for name in metrics)
        marks = [mark for mark in ("best", "latest") if facts[mark] == step["step"]] + ["NaN"] * step["has_nan"]
        time = f"{datetime.datetime.fromisoformat(step['time']).astimezone():%Y-%m-%d %H:%M:%S}"
        folder = str(step["path"]).replace("\\", "/").rpartition("/")[2]
        rows.append(
            [
                str(step["step"]),
                str(step["epoch"]),
                time,
                output.size(step["nbytes"]),
                folder,
                *numbers,
                ", ".join(marks),
            ]
        )
    widths = [max(len(printable(cell)) for cell in column) for column in zip(*rows, strict=True)]
    output.table(
        [
            [(printable(cell).ljust(width), "" if number else "bold") for cell, width in zip(row, widths, strict=True)]
            for number, row in enumerate(rows)
        ]
    )
    if len(shown) < len(found):
        say(f"... and {len(found) - len(shown):,} earlier; --all lists them")
    for name in metrics:
        rule = f"  best ({facts['mode']}) at step {facts['best']}" if name == facts["metric"] else ""
        say(
            f"{name}  ",
            (sparkline([s["metrics"][name] for s in found if name in s["metrics"]]), "cyan"),
            rule,
        )
    for state in ("damaged", "set_aside"):
        for path in facts[state]:
            say((f"{state.replace('_', ' ')}: ", "red"), path)


def sparkline(values: list[float]) -> str:
    values = values[:: -(-len(values) // _SPARK_WIDTH) or 1]
    finite = [value / 2 for value in values if math.isfinite(value)]
    low, span = min(finite, default=0), max(finite, default=0) - min(finite, default=0)
    return "".join(_BARS[round((v / 2 - low) / (span or 1) * 7)] if math.isfinite(v) else "?" for v in values)
