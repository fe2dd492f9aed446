"""`hf://` sources: the real distilgpt2, and a server of our own for what one public model cannot show."""

import hashlib
import http.server
import json
import os
import re
import sys
import threading
import urllib.parse

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from typer.testing import CliRunner

import statekeep as sk
from statekeep.cli.commands import app
from support import assert_same, python

MODEL = "distilbert/distilgpt2"


def test_a_public_model_gives_what_from_pretrained_gives():
    expected = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    with torch.device("meta"):
        fresh = transformers.AutoModelForCausalLM.from_config(expected.config)
    sk.restore(fresh, f"hf://{MODEL}")
    assert_same(fresh.state_dict(), expected.state_dict())
    assert "transformer" in CliRunner().invoke(app, ["inspect", f"hf://{MODEL}@main/model.safetensors"]).stdout


def weights(value, name="w"):
    return safetensors.numpy.save({name: np.full(2, value, np.float32)})


NEW, OLD, PUSHED = "a" * 40, "b" * 40, "c" * 40
REVISIONS = {"main": NEW, NEW: NEW, "refs/pr/1": OLD, OLD: OLD, "busy": OLD}
AFTER_A_PUSH = {"busy": PUSHED}
FILES = {
    NEW: {
        "config.json": b"{}",
        "model.safetensors.index.json": json.dumps(
            {"weight_map": {"w": "1.safetensors", "v": "2.safetensors"}}
        ).encode(),
        "1.safetensors": weights(1),
        "2.safetensors": weights(2, "v"),
        "pytorch_model.bin": b"not needed",
        "unet/diffusion_pytorch_model.safetensors": weights(3),
        "vae/model.safetensors": weights(4),
    },
    OLD: {"model.safetensors": weights(5)},
    PUSHED: {"model.safetensors": weights(6)},
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.answer(urllib.parse.unquote(self.path.partition("?")[0]))
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def answer(self, path):
        if found := re.fullmatch("/api/models/org/model(?:/revision/(.+))?", path):
            if (commit := REVISIONS.get(found[1] or "main")) is None:
                return 404, {"X-Error-Code": "RevisionNotFound"}, b""
            siblings = [{"rfilename": name} for name in FILES[commit]]
            return 200, {}, json.dumps({"id": "org/model", "sha": commit, "siblings": siblings}).encode()
        if found := re.fullmatch(f"/org/model/resolve/({'|'.join(REVISIONS)})/(.+)", path):
            body = FILES[commit := (REVISIONS | AFTER_A_PUSH)[found[1]]][found[2]]
            self.server.downloaded += [found[2]] * (self.command == "GET")
            return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}, body
        return (
            (403, {"X-Error-Code": "GatedRepo"}, b"")
            if "gated" in path
            else (404, {"X-Error-Code": "RepoNotFound"}, b"")
        )

    def log_message(self, *_):
        pass


LOAD_EACH = """
import json, sys
import statekeep as sk
for url in sys.argv[1:]:
    try:
        print(json.dumps({name: array[0].item() for name, array in sk.load(url).items()}))
    except OSError as error:
        print(json.dumps(type(error).__name__))
"""


def test_only_the_files_that_are_needed_come_and_they_serve_offline(tmp_path):
    def check(answers, **variables):
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), **variables}
        others = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env = others | settings | {"HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
        assert list(map(json.loads, python(LOAD_EACH, *answers, env=env).stdout.splitlines())) == [*answers.values()]

    found = {
        "hf://org/model": {"w": 1, "v": 2},
        "hf://org/model/unet": {"w": 3},
        "hf://org/model@refs/pr/1": {"w": 5},
        f"hf://org/model@{OLD}/model.safetensors": {"w": 5},
    }
    absent = dict.fromkeys(
        ["hf://org/model/nothing", "hf://org/model@nothing", "hf://org/nothing"], "FileNotFoundError"
    )
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.downloaded = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            check(found | absent | {"hf://org/gated": "PermissionError", "hf://org/model@busy": {"w": 5}})
        finally:
            server.shutdown()
    needed = FILES[NEW].keys() - {"config.json", "pytorch_model.bin", "vae/model.safetensors"} | FILES[OLD].keys()
    assert sorted(server.downloaded) == sorted([*needed, *FILES[PUSHED]])
    check(found | {"hf://org/model/vae": "ConnectionError"}, HF_HUB_OFFLINE="1")
    check(found)  # The server is gone.


def test_writing_is_refused_and_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)  # So no request can be made.
    sk.save({"w": np.ones(2)}, local := tmp_path / "model.safetensors")
    url = "hf://org/model/model.safetensors"
    for write in (lambda: sk.save({}, url), lambda: sk.convert(local, url), lambda: sk.average([local], url)):
        with pytest.raises(ValueError, match="can only be read"):
            write()
    with pytest.raises(sk.FormatError, match="`hub` extra"):
        sk.load(url)
    for bad in ("hf://gpt2", "hf://org/model@", "hf://datasets/org/data"):
        with pytest.raises(ValueError, match="Write hf://org/model"):
            sk.load(bad)
