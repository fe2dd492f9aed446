"""Files from real frameworks with their right answers: the full set when it is beside the checkout."""

import hashlib
import json
import math
from pathlib import Path, PurePath

import statekeep as sk
from support import ROOT

SHARED = ROOT.parent / "shared" / "corpus"
SAMPLES = ROOT / "tests" / "formats" / "samples"
CORPUS = SHARED if SHARED.is_dir() else SAMPLES


def cases(root=None):
    """By default, each format's from the full set if that has the format."""
    folders = {folder.name: folder for each in ([root] if root else [SAMPLES, CORPUS]) for folder in each.iterdir()}
    answers = (path for folder in folders.values() for path in folder.glob("*.expected.json"))
    return sorted(Path(str(path).removesuffix(".expected.json")) for path in answers)


def extra_for(path):
    """The module that reading it needs, if any."""
    if path.name.endswith((".h5", ".keras", ".weights.json")):
        return "h5py"
    by_format = {"tensorflow": "google_crc32c", "orbax": "tensorstore"}
    return "cryptography" if path.name.startswith("aes") else by_format.get(path.parent.name)


def label(path):
    return f"{path.parent.name}/{path.name}"


def expected(path):
    return json.loads(Path(f"{path}.expected.json").read_text("utf-8"))


def key(path):
    return bytes.fromhex(expected(path).get("key_hex", "")) or None


def _as_json(value):
    if isinstance(value, set | frozenset):
        return sorted(value)
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    return str(value) if isinstance(value, PurePath) else value


def answer(source, key=None):
    """What statekeep reads, in the form of an expected answer."""
    with sk.open(source, decryption_key=key) as found:
        arrays = {
            name: [str(info.dtype), list(info.shape), hashlib.sha256(found[name].tobytes()).hexdigest()]
            for name, info in found.arrays.items()
        }
        return arrays, {name: _as_json(value) for name, value in found.values.items()}, found.metadata


def listed_part(path, found):
    """Of a partial answer's checkpoint, only the model is listed."""
    is_partial = expected(path).get("partial")
    return {name: item for name, item in found.items() if not is_partial or name.startswith("model/")}


def expected_arrays(path):
    return {item["name"]: [item["dtype"], item["shape"], item["sha256"]] for item in expected(path)["arrays"]}
