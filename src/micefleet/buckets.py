"""Clients for object storage, their credentials, and what is done when a request fails.

Requests are repeated here and not by obstore, which repeats no truncated listing, conflict or conditional
write, cannot be interrupted while it waits, and would send a write again without a look at the lease.
"""

import logging
import os
import random
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from obstore.exceptions import BaseError
from obstore.store import from_url

from micefleet.errors import InputError

#: A request is tried again for this long. One that gets no byte for `STALL_SECONDS` has failed.
RETRY_SECONDS = 120.0
STALL_SECONDS = 20.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
# A server that has never answered is more often misnamed than down.
_UNKNOWN_SERVER_SECONDS = 3.0
_LARGE_BYTES = 8 << 20
_CLOUD_PREFIXES = ("AWS_", "AZURE_", "GOOGLE_")
_BUSY = re.compile(
    r"status code: (408|409|429|5(?!01)\d\d)|SlowDown|InternalError|<Code>RequestTimeout<"
    r"|invalid list response|response body|body error",
    re.IGNORECASE,
)
_UNREACHED = re.compile("HTTP error")
_TIMED_OUT = re.compile(r"TimedOut|timed out")
_NO_CONNECTION = re.compile(r"\bConnect\b")
_LOG = logging.getLogger(__name__)
_answered = set[str]()


@dataclass
class Attempts:
    """The tries at one request to a bucket, which sends `size` bytes."""

    url: str
    size: int = 0
    _began: float = field(default_factory=time.monotonic)
    _failures: int = 0
    _timeouts: int = 0

    def client(self) -> Any:
        # The library counts an upload's whole time as a stall, so a large or slow one is given longer.
        longer = (self.size > _LARGE_BYTES) + (self._timeouts if self.size > 1 << 16 else 0)
        return client(self.url, STALL_SECONDS * 4**longer, retrying=False)

    def succeeded(self) -> None:
        _answered.add(self.url)

    def waited_out(self, error: str) -> bool:
        """Whether to try again after this error. If so, it has paused."""
        timed_out, spent = bool(_TIMED_OUT.search(error)), time.monotonic() - self._began
        if _BUSY.search(error) or (timed_out and not _NO_CONNECTION.search(error)):
            limit = RETRY_SECONDS
        elif _UNREACHED.search(error):
            limit = RETRY_SECONDS if self.url in _answered else _UNKNOWN_SERVER_SECONDS
        else:
            self.succeeded()
            return False
        if spent >= limit:
            return False
        self._failures, self._timeouts = self._failures + 1, self._timeouts + timed_out
        if timed_out or self._failures > 6:
            _warn(self.url, time.monotonic() // 60)
        pause = min(_FIRST_PAUSE * 2 ** min(self._failures, 20), _LONGEST_PAUSE)
        time.sleep(random.SystemRandom().uniform(pause / 2, pause))
        return True


@lru_cache(maxsize=16)
def _warn(url: str, minute: float) -> None:
    _LOG.warning("%s is throttling requests or not answering them; trying again.", url)


def client(url: str, stall_seconds: float, retrying: bool) -> Any:
    environment = tuple((name, os.environ[name]) for name in os.environ if name.startswith(_CLOUD_PREFIXES))
    return _client(url, environment, stall_seconds, RETRY_SECONDS * retrying)


@lru_cache(maxsize=32)
def _client(url: str, environment: tuple[tuple[str, str], ...], stall: float, retry: float) -> Any:
    given = _aws_profile(environment) if url.startswith("s3") else {}
    # Someone who sets an http:// endpoint means it.
    endpoints = [
        value for name, value in (*environment, *given.items()) if re.search("(?i)endpoint|base_url", name)
    ]
    options: dict[str, Any] = {
        "client_options": {
            "allow_http": any(endpoint.startswith("http://") for endpoint in endpoints),
            "read_timeout": timedelta(seconds=stall),
            "timeout": timedelta(hours=1),
        },
        # Its pauses need not grow, so only the time may limit its tries.
        "retry_config": {
            "max_retries": 10_000 if retry else 0,
            "retry_timeout": timedelta(seconds=retry),
            "backoff": {"max_backoff": timedelta(seconds=_LONGEST_PAUSE), "base": 3},
        },
    }
    try:
        return from_url(url, **given, **options)
    except BaseError as error:
        # It reads only the files of service accounts and users.
        if not (url.startswith("gs") and "unknown variant" in str(error)):
            raise
    return from_url(url, credential_provider=_google_credentials(environment), **options)


@contextmanager
def _reading(subject: str, extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise InputError(f"Cannot use {subject} without the extra; install micefleet[{extra}].") from None
    except Exception as error:
        raise InputError(f"Cannot use {subject}: {str(error).rstrip('.')}; check it, or sign in.") from None


@lru_cache(maxsize=4)
def _aws_profile(environment: tuple[tuple[str, str], ...]) -> dict[str, Any]:
    """Keys and a workload's identity come first, as in AWS's own tools. Then a profile, if there is one."""
    given = dict(environment)
    if given.keys() & {"AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_SKIP_SIGNATURE"}:
        return {}
    files = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}
    found = any(Path(given.get(name, path)).expanduser().exists() for name, path in files.items())
    if not ((named := given.get("AWS_PROFILE")) or (found and find_spec("boto3"))):
        return {}
    with _reading(f"the AWS profile {named or 'default'!r}", "aws"):
        import boto3
        from obstore.auth.boto3 import Boto3CredentialProvider

        session = boto3.Session(region_name=given.get("AWS_REGION"))
        # boto3 renews keys 10 to 15 minutes before they expire.
        provider = Boto3CredentialProvider(session, ttl=timedelta(minutes=10))
        provider()
        endpoint = session.client("s3").meta.endpoint_url
    own_server = ".amazonaws." not in urlsplit(endpoint).netloc
    return {"credential_provider": provider} | ({"endpoint": endpoint} if own_server else {})


@lru_cache(maxsize=4)
def _google_credentials(environment: tuple[tuple[str, str], ...]) -> Any:
    with _reading("this kind of Google credentials file", "gcp"):
        from obstore.auth.google import GoogleCredentialProvider

        provider: Any = GoogleCredentialProvider()
        scopes = ["https://www.googleapis.com/auth/cloud-platform"]
        provider.credentials = provider.credentials.with_scopes(scopes)
    return provider
