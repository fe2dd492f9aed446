import json
import shutil

import statekeep as sk
from support import SUPPORT, flip, forking, module

torch = module("torch")


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_three_ranks_export_what_one_process_does_and_fail_together(tmp_path):
    from support.export_ranks import INDEX, OPTIONS

    generator = torch.Generator().manual_seed(0)
    weights = {f"layer{number}": torch.randn(20 + 3 * number, 30, generator=generator) for number in range(9)}
    sk.save({"model": {**weights, "tied": weights["layer0"]}, "epoch": 3}, tmp_path / "source")
    flip(shutil.copy(tmp_path / "source", tmp_path / "damaged"), -1)
    sk.convert(tmp_path / "source", tmp_path / "alone", **OPTIONS)

    done = forking.torchrun(3, SUPPORT / "export_ranks.py", "exports", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr

    assert files_in(tmp_path / "joint") == files_in(tmp_path / "failed") == files_in(tmp_path / "alone")
    load_file = module("safetensors.torch").load_file
    weight_map = json.loads((tmp_path / "joint" / INDEX).read_text())["weight_map"]
    assert list(weight_map) == list(weights)
    for name, values in weights.items():
        for path in (tmp_path / "joint" / weight_map[name], tmp_path / "one.safetensors"):
            assert torch.equal(load_file(path)[name], values.bfloat16())
