import contextlib
import itertools
import json
import pathlib
import re
import shutil
import threading

import numpy as np
import pytest

import statekeep as sk
from statekeep.runtime import threads
from statekeep.storage.bucket import path as bucket_path
from statekeep.storage.locating import locate
from support import ROOT, assert_same, corpus, module, python
from support.command import run
from support.servers import only_on_minio


def state(number, size=3_000_000):
    return {"model": {"w": np.arange(size) + number}, "b": np.full(3, number)}


@pytest.mark.parametrize(
    ("name", "options"),
    [("é 1%", {}), ("z", {"compression": True}), ("f/", {}), ("a.pt", {}), ("a.h5", {}), ("s", {"shard_size": 1000})],
)
def test_round_trips(name, options, url):
    sk.save(state(1), f"{url}/{name}", **options)
    target = state(0)
    sk.restore(target, f"{url}/{name}")
    assert_same(target, state(1))
    with pytest.raises(FileNotFoundError):
        sk.load(f"{url}/absent")


def test_opening_fetches_only_the_header_and_the_command_takes_urls(url, proxy):
    sk.save(state(1), f"{url}/a")
    proxy.requests.clear()
    assert sk.open(f"{url}/a").arrays["model/w"].nbytes == 24_000_000
    spans = [re.search(r"range: bytes=(\d+)-(\d+)", head) for head in proxy.requests if head.startswith("GET")]
    assert 0 < sum(int(span[2]) - int(span[1]) for span in spans) < 8192
    shown = python("from statekeep.cli import main; main()", "inspect", f"{url}/a", "--json")
    assert json.loads(shown.stdout)["totals"]["arrays"] == 2


def test_a_reader_never_mixes_two_versions(url):
    sk.save(state(1), f"{url}/a")
    with sk.open(f"{url}/a") as old:
        sk.save(state(2), f"{url}/a")
        with pytest.raises(sk.CheckpointError, match="replaced by another save"):
            old["b"]


@pytest.mark.parametrize("overwrite", [True, False])
@pytest.mark.parametrize("slash", ["", "/"])
def test_racing_writers_leave_one_whole_winner(overwrite, slash, url):
    winners, start = [], threading.Barrier(5)

    def write(number):
        start.wait()
        with contextlib.suppress(FileExistsError):
            sk.save(state(number, 1000), f"{url}/a{slash}", overwrite=overwrite)
            winners.append(number)

    threads.for_each(range(5), write, 5)
    found = sk.load(f"{url}/a")
    assert len(winners) == (5 if overwrite else 1)
    assert found["b"][0] in winners
    assert_same(found, state(found["b"][0], 1000))
    assert len(locate(f"{url}/a").names()) == (3 if slash else 0)


def test_a_large_file_cannot_be_conditional_and_a_folder_can(url):
    with pytest.raises(sk.CheckpointError, match="Save a folder instead"):
        sk.save(state(1, 9_000_000), f"{url}/a", overwrite=False)
    sk.save(state(1, 9_000_000), f"{url}/a/", overwrite=False)
    assert sk.verify(f"{url}/a").arrays == 2


def train(url, steps):
    current = {"frozen": np.ones(10_000), "n": 0}
    with sk.Run(url, current, every=1, keep=sk.Keep(last=2), link_unchanged=True) as run:
        for _ in run.steps(steps):
            current["n"] += 1
    return run, current["n"]


@only_on_minio
def test_a_run_finds_its_steps_past_a_thousand_keys(url):
    threads.for_each(range(1100), lambda n: locate(f"{url}/log-{n}").write_bytes(b""), 8)
    train(url, 1)
    assert [step.path for step in train(url, 3)[0].checkpoints] == [f"{url}/step_0000000{n}" for n in (2, 3)]
    assert len(locate(url).names()) == 1102


def test_a_run_resumes_prunes_and_links(url):
    train(url, 2)
    run, count = train(url, 5)
    assert (count, [step.path for step in run.checkpoints]) == (5, [f"{url}/step_0000000{n}" for n in (4, 5)])
    assert locate(url).names() == ["step_00000004", "step_00000005"]
    assert sk.load(run.latest.path)["frozen"].all()


def test_leftovers_are_cleared_only_after_a_day(url, monkeypatch):
    leftovers = [".statekeep-0123456789abcdef-01234567.intent", "state-0123456789abcdef.safetensors"]
    for name in leftovers:
        locate(f"{url}/{name}").write_bytes(b"")
    sk.save({}, f"{url}/")
    assert set(leftovers) < set(locate(url).names())
    monkeypatch.setattr(bucket_path, "DAY", -5)
    sk.save({}, f"{url}/")
    assert locate(url).names() == ["manifest.json"]


@pytest.mark.parametrize("how", ["at exit", "in the background"])
def test_a_save_ends_though_the_program_is_exiting(how, url):
    save = "sk.save({'w': np.arange(3_000_000)}, sys.argv[1], background=%s)"
    last_line = save % True if how == "in the background" else f"atexit.register(lambda: {save % False})"
    python(f"import atexit, sys, numpy as np, statekeep as sk; {last_line}", f"{url}/a")
    assert_same(sk.load(f"{url}/a"), {"w": np.arange(3_000_000)})


def test_a_url_with_credentials_or_another_scheme_is_refused_without_echo():
    for address in ("s3://user:hunter@bucket/key", "az://container/key?sig=hunter", "ftp://hunter/x"):
        with pytest.raises(ValueError, match="URL") as caught:
            sk.load(address)
        assert "hunter" not in str(caught.value)


def test_a_run_is_copied_up_across_and_down_and_pruned_there(url, tmp_path):
    def files(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.glob("*/*")}

    held = state(0, 1_200_000)
    with sk.Run(tmp_path / "run", held, every=1) as job:
        for _ in job.steps(2):
            held["model"]["w"] += 1
    places = [tmp_path / "run", f"{url}/first", f"{url}/second", tmp_path / "back"]
    for source, dest in itertools.pairwise(places):
        run("copy", source, dest)
    assert files(tmp_path / "back") == files(tmp_path / "run")
    assert [row["outcome"] for row in run("copy", *places[:2], "--json")["steps"]] == ["skipped"] * 2
    assert run("prune", places[1], "--last", "1", "--json")["removed"] == [1]
    assert [row["step"] for row in run("verify", places[1], "--json")["steps"]] == [2]
    assert_same(sk.load(sk.Run(places[1]).latest), held)


def test_a_run_with_a_local_tier_trains_through_an_outage_and_resumes_with_no_download(url, proxy, tmp_path):
    def train(last, *, outage_at=None):
        state = {"w": np.zeros(2_000_000)}
        with sk.Run(url, state, every=1, local=tmp_path / "fast") as run:
            for step in run.steps(last):
                if step == outage_at:
                    run.wait()
                    proxy.go_down()
                state["w"] += 1
            proxy.come_back()
        return state["w"][0]

    assert train(6, outage_at=2) == 6
    assert sk.load(url)["w"][0] == 6
    assert 4 not in [step.step for step in sk.Run(url).checkpoints]
    proxy.requests.clear()
    assert train(6) == 6
    assert not [request for request in proxy.requests if ".safetensors" in request.splitlines()[0]]
    shutil.rmtree(tmp_path / "fast")
    assert train(7) == 7


@only_on_minio
@pytest.mark.parametrize("name", ["standard_ocdbt", "zarr3_plain"])
def test_an_orbax_checkpoint_is_read_where_it_lies(name, url):
    module("tensorstore")
    sample = corpus.SAMPLES / "orbax" / name
    for file in filter(pathlib.Path.is_file, sample.rglob("*")):
        locate(f"{url}/7/{file.relative_to(sample)}").write_bytes(file.read_bytes())
    assert corpus.answer(url)[0] == corpus.expected_arrays(sample)


@pytest.mark.parametrize("ending", ["", "/"])
@pytest.mark.parametrize("key", [None, bytes(32)], ids=["plain", "encrypted"])
def test_patches_and_encryption(ending, key, url):
    new = state(0)
    sk.save(new, f"{url}/0{ending}", encryption_key=key)
    for step in (1, 2):
        new["model"]["w"][step::5000] += 1
        sk.save(new, f"{url}/{step}{ending}", base=f"{url}/{step - 1}", encryption_key=key, background=True).result()
    assert_same(sk.load(f"{url}/2", decryption_key=key), new)


@only_on_minio
def test_the_example_publishes_patches_to_a_second_process(url, minio):
    module("torch")
    first, second = python(ROOT / "examples" / "publish_weights.py", url).stdout.splitlines()
    assert first.split()[-1] == second.split()[-1]
    bucket, prefix = url.split("/")[2:]
    whole, *patches = (each["Size"] for each in minio.client().list_objects(Bucket=bucket, Prefix=prefix)["Contents"])
    assert (len(patches), max(patches) < whole / 30) == (7, True)
