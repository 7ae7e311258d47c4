"""Telling from each storage library's errors whether waiting will help, in words that hold no credentials."""

import errno
import os
import re
import socket
import ssl
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from enum import Enum, auto
from http import HTTPStatus
from http.client import responses
from typing import Any
from urllib.parse import unquote, urlsplit

from swinvit.data.remote.addresses import is_pipe, redact
from swinvit.errors import causes

CHECK_ADDRESS = "Check the address."
CHECK_CREDENTIALS = "Check the credentials: a token or a signed URL may have expired."
CHECK_COMMAND = "Run the command by hand to see its messages, which are hidden because they may hold credentials."
SHELL_CANNOT_RUN = (126, 127)  # not executable, not found
BUSY_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)

# By name, since most of these libraries are optional.
NETWORK_ERRORS = {
    "ConnectionError",  # Python's, botocore's, and that of requests, which gcsfs raises
    "TimeoutError",
    "ClientConnectionError",  # aiohttp
    "ClientPayloadError",
    "HTTPClientError",  # botocore
    "IncompleteReadError",
    "ResponseParserError",
    "TransportError",  # the hub's HTTP library, and google-auth
}
SHARED_DISK_ERRORS = (errno.EIO, errno.ESTALE)

# What curl, wget, aws, gsutil, ssh and cat say. Only the phrase that matches is ever shown.
PASSING_MESSAGES = re.compile(
    r"error:? \(?(408|429|5\d\d)\b|Too Many Requests|Service ?Unavailable|SlowDown"
    r"|Connection (refused|reset)|Failed to connect|timed out|transfer closed",
    re.IGNORECASE,
)
FINAL_MESSAGES = re.compile(
    r"error:? \(?(401|403|404)\b|Not Found|Forbidden|AccessDenied|NoSuchKey|No such file|Permission denied",
    re.IGNORECASE,
)


class Outlook(Enum):
    PASSING = auto()  # the storage is down or busy
    UNLESS_MISTYPED = auto()  # the same, provided that this address has worked before
    DOUBTFUL = auto()  # worth a few more tries, and then taken as final
    FINAL = auto()


class FetchError(Exception):
    """Why one attempt failed."""

    def __init__(self, reason: str, outlook: Outlook, remedy: str = CHECK_ADDRESS, retry_after: float = 0.0) -> None:
        super().__init__(reason)
        self.reason = reason
        self.outlook = outlook
        self.remedy = remedy
        self.retry_after = retry_after  # seconds for which the server asked to be left alone


def _retry_after(headers: Mapping[str, str]) -> float:
    lowered = {name.lower(): value.strip() for name, value in headers.items()}
    value = lowered.get("retry-after", "")
    if re.fullmatch(r"\d+(\.\d+)?", value):
        return float(value)
    with suppress(ValueError, OverflowError):
        if until := parsedate_tz(value):
            server_time = parsedate_tz(lowered.get("date", ""))  # its own clock counts, where it tells
            now = mktime_tz(server_time) if server_time else time.time()
            return max(0.0, mktime_tz(until) - now)
    return 0.0


def _from_status(status: int, headers: Mapping[str, str]) -> FetchError:
    reason = f"HTTP {status} {responses.get(status, '')}".strip()
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in BUSY_STATUSES:
        return FetchError(reason, Outlook.PASSING, retry_after=_retry_after(headers))
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.PROXY_AUTHENTICATION_REQUIRED):
        return FetchError(reason, Outlook.FINAL, CHECK_CREDENTIALS)
    return FetchError(reason, Outlook.FINAL)


def _http_answer(error: Any) -> tuple[object, Mapping[str, str]]:
    """Returns the status, or None, and the headers, wherever the error's library keeps them."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        facts = response.get("ResponseMetadata", {})
        return facts.get("HTTPStatusCode"), facts.get("HTTPHeaders", {})
    if response is not None and hasattr(response, "status_code"):  # the hub
        return response.status_code, response.headers
    if hasattr(error, "status"):  # aiohttp
        return error.status, getattr(error, "headers", None) or {}
    if type(error).__name__ == "HttpError":  # gcsfs. The `code` of aiohttp's own parser is no answer of the server
        return error.code, {}
    return None, {}


def _is_network_error(error: BaseException) -> bool:
    return any(kind.__name__ in NETWORK_ERRORS for kind in type(error).__mro__)


def _network_reason(chain: list[BaseException]) -> str:
    for error in chain:
        if isinstance(error, TimeoutError):
            return "the connection stalled"
        if isinstance(error, OSError) and error.errno and not isinstance(error, ssl.SSLError):  # whose numbers differ
            return os.strerror(error.errno)
    return f"the connection broke: {type(chain[0]).__name__}"


def _own_words(error: BaseException, address: str) -> str:
    """Returns the library's message, unless it may repeat a secret."""
    name = type(error).__name__
    if is_pipe(address) or address.startswith("http"):
        return name
    parts = urlsplit(address)
    for secret in (parts.query, parts.password, parts.username):
        if secret and (secret in str(error) or unquote(secret) in str(error)):
            return name
    return redact(f"{name}: {error}".splitlines()[0])


def from_library(error: Exception, address: str) -> FetchError:
    if isinstance(error, ImportError):
        extra = urlsplit(address).scheme
        return FetchError(str(error), Outlook.FINAL, f"Run: pip install 'swinvit[{extra}]'")
    chain = list(causes(error))
    for cause in chain:
        status, headers = _http_answer(cause)
        if isinstance(status, int) and status >= HTTPStatus.BAD_REQUEST:
            return _from_status(status, headers)
        if isinstance(cause, ssl.SSLCertVerificationError):
            remedy = "Check the host's name, or point SSL_CERT_FILE at your site's certificates."
            return FetchError("its certificate is not trusted", Outlook.FINAL, remedy)
        if isinstance(cause, socket.gaierror):
            remedy = "Check the address, and that this machine can reach the network or has its proxy set."
            return FetchError("the host's name is not known", Outlook.UNLESS_MISTYPED, remedy)
    if any(map(_is_network_error, chain)):
        return FetchError(_network_reason(chain), Outlook.PASSING)
    if isinstance(error, OSError) and error.errno in SHARED_DISK_ERRORS:
        return FetchError(_own_words(error, address), Outlook.UNLESS_MISTYPED)
    if isinstance(error, FileNotFoundError):
        return FetchError(_own_words(error, address), Outlook.FINAL, "Check the address, or restore the shard.")
    return FetchError(_own_words(error, address), Outlook.FINAL, "Check the address and the credentials.")


def from_command(status: int, messages: str) -> FetchError:
    reason = f"the command ended with status {status}" if status else "the command wrote nothing"
    if status in SHELL_CANNOT_RUN:
        return FetchError(f"{reason}, so the shell cannot find or run it", Outlook.FINAL, CHECK_COMMAND)
    for phrases, outlook in ((PASSING_MESSAGES, Outlook.PASSING), (FINAL_MESSAGES, Outlook.FINAL)):
        if phrase := phrases.search(messages):
            return FetchError(f"{reason}, saying '{phrase[0]}'", outlook, CHECK_COMMAND)
    return FetchError(reason, Outlook.UNLESS_MISTYPED, CHECK_COMMAND)
