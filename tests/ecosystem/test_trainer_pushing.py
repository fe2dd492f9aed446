"""`push_to_hub=True`, against a stand-in for the Hub that takes each file inline."""

import base64
import http.server
import json
import os
import threading

import huggingface_hub
import pytest
import transformers

import statekeep as sk
from support import assert_same, trainers


class Hub(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        answer = json.dumps(self.answer(self.rfile.read(int(self.headers["Content-Length"])))).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(answer))
        self.end_headers()
        self.wfile.write(answer)

    def answer(self, body):
        url = f"http://127.0.0.1:{self.server.server_port}/org/model"
        if "/preupload/" in self.path:
            inline = {"uploadMode": "regular", "shouldIgnore": False}
            return {"files": [{"path": file["path"], **inline} for file in json.loads(body)["files"]]}
        if "/commit/" in self.path:
            for file in (line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"):
                (path := self.server.folder / file["path"]).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(base64.b64decode(file["content"]))
        return {"url": url, "commitUrl": f"{url}/commit/{'a' * 40}", "commitOid": "a" * 40}

    def log_message(self, *_):
        pass


@pytest.fixture
def repository(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, endpoint = tmp_path / "hub", f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr("transformers.utils.hub._hf_api", huggingface_hub.HfApi(endpoint))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.folder
        server.shutdown()


def test_each_checkpoint_arrives_whole_and_resumes_from_there(repository, tmp_path):
    hub = {"hub_model_id": "org/model", "hub_token": "none", "hub_strategy": "all_checkpoints", "hub_always_push": True}
    pushed = trainers.train(tmp_path / "out", max_steps=2, push_to_hub=True, **hub)
    for job in pushed.push_in_progress.jobs:
        job.result()
    assert [name for name in os.listdir(repository) if name.startswith("_")] == []
    assert [sk.verify(repository / f"checkpoint-{step}").checksummed for step in (1, 2)] == [True, True]
    published = transformers.GPT2LMHeadModel.from_pretrained(repository)
    assert_same(dict(published.state_dict()), dict(pushed.model.state_dict()))
    resumed = trainers.trainer(tmp_path / "elsewhere", max_steps=2)
    resumed.train(str(repository / "checkpoint-1"))
    assert_same(trainers.outcome(resumed), trainers.outcome(pushed))
