"""Outages, lost answers and failed uploads, made by a proxy in front of each real server."""

import errno
import importlib.metadata
import re
import types

import numpy as np
import pytest

import statekeep as sk
from statekeep.runtime import threads
from statekeep.storage.base import impatiently
from statekeep.storage.bucket import client
from statekeep.storage.locating import locate
from support import assert_same
from support.servers import only_on_minio

PART = "^PUT .*(partNumber=|comp=block&)"
COMPLETION = r"^POST .*uploadId=|^PUT .*comp=blocklist"
LARGE = 2_500_000
"""Elements enough for three parts."""


def state(number, size=1000):
    return {"w": np.arange(size) + number}


def unfinished_uploads(server, url):
    _, _, bucket, prefix = url.split("/", 3)
    uploads = server.client().list_multipart_uploads(Bucket=bucket).get("Uploads", [])
    return [upload["Key"] for upload in uploads if upload["Key"].startswith(prefix)]


@pytest.mark.parametrize("action", ["reset", "close", 500, 503, 429, 408, "lose answer", "cut answer"])
def test_a_request_that_fails_in_passing_is_tried_again(action, url, proxy):
    faults = [proxy.on(pattern, action) for pattern in ("^PUT .*safetensors", r"^GET \S*\?", "^POST|^DELETE")]
    sk.save(state(1), f"{url}/a/")
    faults.append(proxy.on("^GET .*safetensors", action))
    assert_same(sk.load(f"{url}/a"), state(1))
    assert [fault.hits for fault in faults] == [1] * 4
    assert len(locate(f"{url}/a").names()) == 2


@pytest.mark.parametrize(("action", "limit"), [("hang", "TIMEOUT"), ("stall answer", "READ_TIMEOUT")])
def test_a_request_that_stalls_is_tried_again_after_the_users_time_limit(action, limit, url, proxy, monkeypatch):
    sk.save(state(1), f"{url}/a")
    for prefix in ("AWS", "AZURE"):
        monkeypatch.setenv(f"{prefix}_{limit}", "500ms")
    fault = proxy.on("^GET .*/a ", action)
    assert_same(sk.load(f"{url}/a"), state(1))
    assert fault.hits == 1


def test_a_refusal_is_not_tried_again(url, proxy):
    fault = proxy.on("^PUT", 400, times=2)
    with pytest.raises(OSError, match="400 Bad Request"):
        sk.save(state(1), f"{url}/a")
    assert fault.hits == 1


def test_an_outage_that_lasts_is_an_error_that_gives_its_cause(url, proxy):
    proxy.go_down()
    with impatiently(0.2), pytest.raises(OSError, match=f"Connection refused.*{url}/a") as caught:
        sk.load(f"{url}/a")
    assert caught.value.errno == errno.EIO


def test_plain_http_that_was_not_allowed_is_an_error_that_says_how_to_allow_it(url, monkeypatch):
    for prefix in ("AWS", "AZURE"):
        monkeypatch.delenv(f"{prefix}_ALLOW_HTTP", raising=False)
    with pytest.raises(OSError, match="AWS_ALLOW_HTTP" if url.startswith("s3") else "AZURE_ALLOW_HTTP"):
        sk.load(f"{url}/a")


def test_a_save_and_a_load_ride_out_an_outage(url, proxy):
    faults = [proxy.on(PART, lambda: proxy.go_down(0.5), skip=1)]
    sk.save(state(1, LARGE), f"{url}/a")
    faults.append(proxy.on("^GET .*/a ", lambda: proxy.go_down(0.5), skip=3))
    assert_same(sk.load(f"{url}/a"), state(1, LARGE))
    assert [fault.hits for fault in faults] == [1, 1]


def test_a_save_is_still_trying_after_two_minutes(url, proxy, monkeypatch):
    """The outage is real, and the pauses between the tries pass on a clock of the test's own."""
    pauses = [1.0]

    def pause(seconds):
        pauses.append(seconds)
        if sum(pauses) > 125:
            proxy.come_back()

    monkeypatch.setattr(client, "time", types.SimpleNamespace(monotonic=lambda: sum(pauses)))
    monkeypatch.setattr(threads, "sleep", pause)
    proxy.go_down()
    sk.save(state(1), f"{url}/a/")
    assert sum(pauses) > 125
    assert_same(sk.load(f"{url}/a"), state(1))


@only_on_minio
def test_at_ten_megabits_no_part_runs_out_of_time(url, proxy):
    """Six parts share the link, so each takes about 40 s, which is over obstore's own limit of 30."""
    large = state(1, 6_200_000)
    proxy.bytes_per_second = 10e6 / 8
    sk.save(large, f"{url}/a")
    proxy.bytes_per_second = None
    assert sum(bool(re.match(PART, head)) for head in proxy.requests) == 6
    assert_same(sk.load(f"{url}/a"), large)


def test_a_run_rides_out_outages_in_saving_committing_and_pruning(url, proxy):
    moments = ("^PUT .*step_0+1/state", "^PUT .*step_0+2/manifest", "^PUT .*step_0+1/.statekeep")
    faults = [proxy.on(moment, lambda: proxy.go_down(0.3), skip="statekeep" in moment) for moment in moments]
    current = state(0)
    with sk.Run(url, current, every=1, keep=sk.Keep(last=1)) as run:
        for _ in run.steps(3):
            current["w"] += 1
    assert [fault.hits for fault in faults] == [1, 1, 1]
    assert locate(url).names() == ["step_00000003"]
    assert_same(sk.load(run.latest.path)["w"], state(3)["w"])


@pytest.mark.parametrize(("is_first", "overwrite"), [(True, True), (True, False), (False, True)])
def test_a_manifest_put_whose_answer_is_lost_commits_once(is_first, overwrite, url, proxy):
    if not is_first:
        sk.save(state(1), f"{url}/a/")
    proxy.requests.clear()
    proxy.on("^PUT .*manifest.json", "lose answer")
    sk.save(state(2), f"{url}/a/", overwrite=overwrite)
    puts = [head for head in proxy.requests if re.match("PUT .*manifest.json", head)]
    conditions = [re.search("if-(none-)?match: .*", head)[0].strip() for head in puts]
    assert conditions == conditions[:1] * 2  # Under one condition, only one of them can have landed.
    assert_same(sk.load(f"{url}/a"), state(2))
    assert len(locate(f"{url}/a").names()) == 2


def test_a_lost_answer_does_not_hide_that_a_file_was_there_already(url, proxy):
    sk.save(state(1), f"{url}/a")
    proxy.on("^PUT", "lose answer")
    with pytest.raises(FileExistsError):
        locate(f"{url}/a").write_bytes(b"other", overwrite=False)
    assert_same(sk.load(f"{url}/a"), state(1))


@pytest.mark.parametrize("slash", ["", "/"])
def test_an_upload_whose_last_answer_is_lost_is_saved(slash, url, proxy):
    fault = proxy.on(COMPLETION, "lose answer")
    sk.save(state(1, LARGE), f"{url}/a{slash}")
    assert fault.hits == 1
    assert_same(sk.load(f"{url}/a"), state(1, LARGE))


@only_on_minio
@pytest.mark.parametrize("slash", ["", "/"])
def test_an_upload_that_was_dropped_is_not_taken_for_the_file_before_it(slash, url, proxy):
    sk.save(state(1, LARGE), f"{url}/a{slash}")
    proxy.on(COMPLETION, 404)
    with pytest.raises(OSError, match=url):
        sk.save(state(2, LARGE), f"{url}/a{slash}")
    assert_same(sk.load(f"{url}/a"), state(1, LARGE))


@pytest.mark.parametrize("slash", ["", "/"])
def test_an_upload_that_an_outage_defeats_leaves_the_checkpoint_before_it(slash, url, proxy):
    sk.save(state(1), f"{url}/a{slash}")
    proxy.on(PART, lambda: proxy.go_down(0.5), skip=1)
    with impatiently(0), pytest.raises(OSError, match=url):
        sk.save(state(2, LARGE), f"{url}/a{slash}")
    proxy.come_back()
    assert_same(sk.load(f"{url}/a"), state(1))


@only_on_minio
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_upload_whose_writer_fails_is_aborted(error, url, server):
    with pytest.raises(error), locate(f"{url}/a").create() as writer:
        for _ in range(3):
            writer.stream.write(bytes(8 << 20))
        assert len(unfinished_uploads(server, url)) == 1
        raise error
    assert (unfinished_uploads(server, url), locate(url).names()) == ([], [])


@only_on_minio
@pytest.mark.parametrize(
    ("refused", "size"), [("partNumber=1&", 4 * LARGE), ("partNumber=3&", LARGE), (COMPLETION, LARGE)]
)
def test_an_upload_that_the_store_refuses_is_aborted(refused, size, url, server, proxy):
    if refused == "partNumber=3&" and importlib.metadata.version("obstore").startswith("0.11."):
        pytest.skip("obstore 0.11 aborts nothing once it has been given the last part")
    proxy.on(refused, 400, times=100)
    with pytest.raises(OSError, match="400 Bad Request"):
        sk.save(state(1, size), f"{url}/a")
    assert (unfinished_uploads(server, url), locate(url).names()) == ([], [])


def test_an_upload_needs_no_new_thread(url, monkeypatch):
    """Python 3.12 starts none once the program is exiting."""

    def refuse(*_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threads, "_thread", types.SimpleNamespace(start_new_thread=refuse))
    sk.save(state(1, LARGE), f"{url}/a")
    assert_same(sk.load(f"{url}/a"), state(1, LARGE))
