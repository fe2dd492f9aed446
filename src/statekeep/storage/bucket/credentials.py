"""Find the settings that a store's own tools would use, beyond the environment variables that obstore reads."""

import contextlib
import datetime
import functools
import importlib.util
import json
import os
import pathlib
import re
import shutil
from typing import Any

from statekeep.errors import CheckpointError, require

_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
_SETTINGS = (*_PREFIXES.values(), "SERVICE_ACCOUNT", "HOME")
_CLIENT_OPTIONS = (
    "allow_http",
    "allow_invalid_certificates",
    "connect_timeout",
    "default_content_type",
    "http1_only",
    "http2_keep_alive_interval",
    "http2_keep_alive_timeout",
    "http2_keep_alive_while_idle",
    "http2_max_frame_size",
    "http2_only",
    "pool_idle_timeout",
    "pool_max_idle_per_host",
    "proxy_ca_certificate",
    "proxy_excludes",
    "proxy_url",
    "randomize_addresses",
    "read_timeout",
    "timeout",
    "user_agent",
)
_SECRET = re.compile("KEY|SECRET|TOKEN|PASSWORD|SAS|SERVICE_ACCOUNT")

_REFRESH = datetime.timedelta(minutes=10)
"""boto3 renews credentials that have under 15 minutes left, so none that it gives expires sooner than this."""

_found_secrets: set[str] = set()


def environment() -> tuple[tuple[str, str], ...]:
    """The variables that a client's settings depend on."""
    return tuple(sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS)))


def secrets() -> list[str]:
    from_environment = (value for name, value in environment() if _SECRET.search(name))
    return [value for value in (*from_environment, *_found_secrets) if len(value) > 3]


def prefix(url: str) -> str:
    """How the names of the store's variables begin."""
    return _PREFIXES[url.partition(":")[0]]


def settings_for(bucket: str) -> dict[str, Any]:
    """Arguments for obstore's `from_url`. It finds gcloud's default credentials by itself."""
    scheme = bucket.partition(":")[0]
    finders = {"s3": _aws, "az": _azure}
    settings = finders[scheme](bucket) if scheme in finders else {}
    # Once obstore is given any client option, it forgets those that it has read from the environment.
    variables = {name: f"{prefix(bucket)}{name.upper()}" for name in _CLIENT_OPTIONS}
    given = {name: os.environ[variable] for name, variable in variables.items() if os.environ.get(variable)}
    return {**settings, "client_options": {**settings.get("client_options", {}), **given}}


def _aws(bucket: str) -> dict[str, Any]:
    """Profiles, with their SSO sessions, roles and credential processes. Variables override them."""
    files = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
    has_files = any(os.path.isfile(os.path.expanduser(os.environ.get(name, path))) for name, path in files.items())
    has_keys = bool(os.environ.get("AWS_ACCESS_KEY_ID"))
    is_anonymous = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true", "on", "yes", "y")
    needs_profile = bool(os.environ.get("AWS_PROFILE")) and not has_keys and not is_anonymous
    if not needs_profile and not (has_files and importlib.util.find_spec("boto3")):
        return {}
    boto3 = require("boto3", extra="buckets", purpose=f"{bucket}: reading the profile that AWS_PROFILE names")
    failures = require("botocore.exceptions", extra="buckets", purpose=bucket)
    try:
        session = boto3.Session()
        settings = _aws_location(session)
        if not has_keys and not is_anonymous and (found := session.get_credentials()) is not None:
            _current_keys(found)  # An expired login is best reported now.
            settings["credential_provider"] = functools.partial(_current_keys, found)
    except (failures.BotoCoreError, failures.ClientError) as error:
        if has_keys or is_anonymous:  # The variables are enough, so a broken profile need not matter.
            return {}
        raise CheckpointError(
            f"{bucket}: the AWS profile gives no credentials ({str(error).rstrip('.')}). "
            "Check AWS_PROFILE and ~/.aws, or log in again with `aws sso login`."
        ) from None
    return settings


def _aws_location(session: Any) -> dict[str, Any]:
    settings = {}
    if session.region_name and not os.environ.get("AWS_REGION"):
        settings["region"] = session.region_name
    if not os.environ.get("AWS_ENDPOINT_URL") and not os.environ.get("AWS_ENDPOINT"):
        # Only a client resolves the ways in which a profile can give an endpoint. This one sends nothing.
        endpoint = session.client("s3", aws_access_key_id="unused", aws_secret_access_key="unused").meta.endpoint_url
        if not re.fullmatch(r"https://s3[\w.-]*\.amazonaws\.com", endpoint):
            settings["endpoint"] = endpoint
            if endpoint.startswith("http://"):
                settings["client_options"] = {"allow_http": True}
    return settings


def _current_keys(credentials: Any) -> dict[str, Any]:
    """A credential provider for obstore. Its own for boto3 needs Python 3.11 in obstore 0.12."""
    keys = credentials.get_frozen_credentials()
    _found_secrets.update(filter(None, (keys.access_key, keys.secret_key, keys.token)))
    expiry = datetime.datetime.now(datetime.timezone.utc) + _REFRESH
    return {
        "access_key_id": keys.access_key,
        "secret_access_key": keys.secret_key,
        "token": keys.token,
        "expires_at": expiry,
    }


def _azure(bucket: str) -> dict[str, Any]:
    """The session of `az login`, if there is one and no variable names other credentials."""
    names = [name for name, _ in environment() if name.startswith("AZURE_")]
    if any(re.search("KEY|SECRET|TOKEN|SAS|CLIENT_ID|CREDENTIAL|EMULATOR|SIGNATURE", name) for name in names):
        return {}
    profile = pathlib.Path(os.environ.get("AZURE_CONFIG_DIR", "~/.azure")).expanduser() / "azureProfile.json"
    with contextlib.suppress(OSError, ValueError, KeyError):
        if shutil.which("az") and json.loads(profile.read_bytes())["subscriptions"]:
            return {"use_azure_cli": True}
    return {}
