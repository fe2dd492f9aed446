"""Credentials come from where the store's own tools find them, and reach no error."""

import base64
import hashlib
import http.server
import json
import sys
import threading
import traceback

import pytest

import statekeep as sk
from statekeep.storage.bucket import client
from support import module, python
from support.servers import only_on_minio


@pytest.fixture
def write_profile(url, server, proxy, monkeypatch, tmp_path):
    """Leaves the files as the only way to the server. The proxy shows that their endpoint was used."""
    module("boto3")
    for name in server.environment:
        monkeypatch.delenv(name)

    def write_profile(name, config="", credentials=""):
        section = name if name == "default" else f"profile {name}"
        location = f"region = eu-north-1\nendpoint_url = http://127.0.0.1:{proxy.port}"
        (tmp_path / "config").write_text(f"[{section}]\n{location}\n{config}\n")
        (tmp_path / "credentials").write_text(f"[{name}]\n{credentials}\n")
        if name != "default":
            monkeypatch.setenv("AWS_PROFILE", name)

    return write_profile


def keys(access, secret):
    return f"aws_access_key_id = {access}\naws_secret_access_key = {secret}"


def assert_works(url, proxy, region="eu-north-1"):
    sk.save({"n": 1}, f"{url}/a/")
    assert sk.load(f"{url}/a") == {"n": 1}
    assert proxy.requests and all(f"/{region}/s3/" in head for head in proxy.requests)


@only_on_minio
@pytest.mark.parametrize("name", ["default", "training"])
def test_a_profile_gives_the_keys_the_region_and_the_endpoint(name, write_profile, url, server, proxy):
    write_profile(name, credentials=keys(server.access_key, server.secret_key))
    assert_works(url, proxy)


@only_on_minio
def test_variables_override_a_profile(write_profile, url, server, proxy, monkeypatch):
    write_profile("training", credentials=keys("wrong-access", "wrong-secret"))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"):
        monkeypatch.setenv(name, server.environment[name])
    assert_works(url, proxy, "us-east-1")


@only_on_minio
def test_a_profile_can_name_a_credential_process(write_profile, url, server, proxy, tmp_path):
    found = {"Version": 1, "AccessKeyId": server.access_key, "SecretAccessKey": server.secret_key}
    (script := tmp_path / "keys.py").write_text(f"print({json.dumps(found)!r})")
    write_profile("training", f"credential_process = {sys.executable} {script}")
    assert_works(url, proxy)


@only_on_minio
def test_a_profile_can_name_an_sso_session(write_profile, url, server, proxy, monkeypatch, tmp_path):
    """The token is where `aws sso login` leaves it. No SSO service runs locally, so a stand-in trades it for keys."""

    class Portal(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            found = {"accessKeyId": server.access_key, "secretAccessKey": server.secret_key, "sessionToken": ""}
            self.send_response(200 if self.headers["x-amz-sso_bearer_token"] == "token" else 401)
            self.end_headers()
            self.wfile.write(json.dumps({"roleCredentials": {**found, "expiration": 4_000_000_000_000}}).encode())

    (cache := tmp_path / ".aws/sso/cache").mkdir(parents=True)
    token = {"accessToken": "token", "expiresAt": "2099-01-01T00:00:00Z"}
    (cache / f"{hashlib.sha1(b'work').hexdigest()}.json").write_text(json.dumps(token))
    session = "[sso-session work]\nsso_start_url = http://127.0.0.1/\nsso_region = eu-north-1"
    write_profile("training", f"sso_session = work\nsso_account_id = 1\nsso_role_name = role\n{session}")
    with http.server.HTTPServer(("127.0.0.1", 0), Portal) as portal:
        threading.Thread(target=portal.serve_forever, daemon=True).start()
        monkeypatch.setenv("HOME", str(tmp_path))  # botocore reads it on import, so the save needs a new process.
        for service in ("SSO", "SSO_OIDC"):
            monkeypatch.setenv(f"AWS_ENDPOINT_URL_{service}", f"http://127.0.0.1:{portal.server_port}")
        code = "import sys, statekeep as sk; sk.save({'n': 1}, sys.argv[1]); print(sk.load(sys.argv[1]))"
        assert python(code, f"{url}/a").stdout == "{'n': 1}\n"
        portal.shutdown()
    assert proxy.requests


@only_on_minio
@pytest.mark.parametrize("fault", ["missing", "failing process", "not logged in"])
def test_a_profile_that_gives_nothing_is_an_error_that_says_what_to_do(
    fault, write_profile, url, proxy, monkeypatch, tmp_path
):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.port}")
    login = "sso_start_url = http://127.0.0.1/\nsso_region = eu-north-1\nsso_account_id = 1\nsso_role_name = role"
    write_profile(
        "training", login if fault == "not logged in" else f"credential_process = {sys.executable} -c exit(1)"
    )
    if fault == "missing":
        monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(sk.CheckpointError, match="profile gives no credentials.*aws sso login"):
        sk.save({}, f"{url}/a")
    assert not proxy.requests


@only_on_minio
def test_no_credentials_at_all_is_an_error_that_says_so(url, proxy, monkeypatch):
    monkeypatch.setattr(client, "_QUIET_FOR", 0.1)
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", f"http://127.0.0.1:{proxy.port}")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    proxy.go_down()
    with pytest.raises(PermissionError, match="No credentials were found"):
        sk.save({}, f"{url}/a")


def assert_refused_without_secrets(url, *secrets):
    with pytest.raises(OSError, match=url) as caught:
        sk.save({}, f"{url}/a")
    text = "".join(traceback.format_exception(caught.value))
    assert not any(secret in text for secret in (*secrets, "test-secret-key", "test-access-key", "Signature="))


WRONG = base64.b64encode(b"hunter-two").decode()


@only_on_minio
@pytest.mark.parametrize("variable", ["AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN"])
def test_aws_variables_never_reach_an_error(variable, url, monkeypatch):
    monkeypatch.setenv(variable, WRONG)
    assert_refused_without_secrets(url, WRONG)


@only_on_minio
def test_a_profiles_keys_never_reach_an_error(write_profile, url):
    write_profile("training", credentials=keys(WRONG, WRONG))
    assert_refused_without_secrets(url, WRONG)


@pytest.mark.xdist_group("azurite")
@pytest.mark.parametrize("variable", ["AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS_KEY"])
def test_azure_variables_never_reach_an_error(variable, azurite, url_on, monkeypatch):
    url = url_on(azurite)
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
    monkeypatch.setenv(variable, f"sv=2020-01-01&sig={WRONG}" if "SAS" in variable else WRONG)
    assert_refused_without_secrets(url, WRONG.rstrip("="))
