"""Make obstore's client for a bucket or a server, from the usual variables and profiles.

`Requests` calls `connect` under its lock, at the first request to each bucket or server.
"""

import datetime
import functools
import os
from typing import Any

from hpcload.errors import ArgumentError
from hpcload.extras import require
from hpcload.store.storage import urls

SILENCE_SECONDS = 20.0  # after which a request is given up, and made again
_WHOLE_SECONDS = 600.0  # obstore's own 30 would end a large body on a slow line
_RENEWAL = datetime.timedelta(minutes=10)  # botocore renews credentials 15 minutes before they end


def _options(is_plain_http: bool) -> dict[str, Any]:
    options = {
        "allow_http": is_plain_http,
        "read_timeout": datetime.timedelta(seconds=SILENCE_SECONDS),
        "timeout": datetime.timedelta(seconds=_WHOLE_SECONDS),
    }
    # Requests are repeated in one place, which also sees a body that breaks off.
    return {"client_options": options, "retry_config": {"max_retries": 0}}


def _s3_endpoint(session: Any) -> str | None:
    for name in "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT":
        if os.environ.get(name):
            return os.environ[name]
    profile = session.get_scoped_config()
    services = session.full_config.get("services", {}).get(profile.get("services"), {})
    endpoint: str | None = services.get("s3", {}).get("endpoint_url", profile.get("endpoint_url"))
    return endpoint


def _s3(bucket: str) -> Any:
    """obstore reads no profiles, so botocore finds the keys. With none, nothing is signed."""
    session = require("botocore.session", "cloud").Session()
    endpoint = _s3_endpoint(session)
    settings = _options(bool(endpoint and endpoint.startswith("http://")))
    region = os.environ.get("AWS_REGION") or session.get_config_variable("region")
    if region:
        settings["region"] = region
    if endpoint:
        settings["endpoint"] = endpoint.rstrip("/")
    is_unsigned = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true", "yes", "on")
    if is_unsigned or session.get_credentials() is None:
        settings["skip_signature"] = True
    else:
        provider = require("obstore.auth.boto3", "cloud").Boto3CredentialProvider
        settings["credential_provider"] = provider(session, ttl=_RENEWAL)
    return require("obstore.store", "cloud").S3Store(bucket, **settings)


@functools.cache
def _first_user() -> int:
    return os.getpid()


def connect(root: str, secret: urls.Secret | None) -> Any:
    """Return a client whose keys lie below `root`. It makes no request of that server."""
    if _first_user() != os.getpid():
        raise ArgumentError(
            "A forked process cannot open a URL once its parent has, since obstore would wait for "
            'ever. Start the process with "spawn".'
        )
    stores = require("obstore.store", "cloud")
    scheme, _, rest = root.partition("://")
    if scheme == "s3":
        return _s3(rest)
    if urls.is_web(root):
        user, query = secret or ("", "")
        return stores.HTTPStore(f"{scheme}://{user}{rest}{query}", **_options(scheme == "http"))
    return stores.from_url(root, **_options(is_plain_http=True))  # such as an emulator's endpoint
