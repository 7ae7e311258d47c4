"""One attempt to read a shard's bytes, for each kind of address. Whether to try again is for `download` to decide."""

import asyncio
import os
import re
import string
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import TYPE_CHECKING, Protocol
from urllib.parse import quote, urlsplit

import psutil

from swinvit.data.remote.addresses import is_pipe, is_remote
from swinvit.data.remote.fetch_errors import FetchError, Outlook, from_command

if TYPE_CHECKING:
    from aiohttp import ClientResponse, ClientSession
    from fsspec import AbstractFileSystem
    from yarl import URL

STALL_SECONDS = 60.0  # of silence on a connection; there is no limit on a download that keeps moving
FIRST_REDIRECT = HTTPStatus.MULTIPLE_CHOICES  # one that is still there was not followed
HEAD_REFUSALS = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.FORBIDDEN,
    HTTPStatus.METHOD_NOT_ALLOWED,
    HTTPStatus.NOT_IMPLEMENTED,
)
CHUNK_BYTES = 1 << 20
STORE_RANGE_BYTES = 1 << 22
STORE_RANGES_AT_ONCE = 8  # one connection to an object store gives under 100 MB/s


@dataclass(frozen=True)
class Position:
    """A place in one version of a remote file."""

    offset: int = 0
    size: int | None = None  # of the whole file, if the other side tells
    version: str | None = None  # changes whenever the file does. Without one, a download cannot be continued


class Receiver(Protocol):
    """Where the bytes go. Once the attempt has been given up, `begin` and `write` raise."""

    def begin(self, position: Position) -> None:
        """Says where the bytes that follow belong: at the position asked for, or at 0."""

    def write(self, data: bytes) -> None: ...

    def when_over(self, clean_up: Callable[[], None]) -> None: ...


def _escaped(text: str) -> str:
    """Escapes only what a request cannot carry, such as spaces. A signature covers the escapes as they were given."""
    text = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", text)
    return quote(text, safe=string.punctuation, errors="surrogateescape")


def _exact_url(address: str) -> "URL":
    from yarl import URL

    parts = urlsplit(address)
    authority = URL(address).raw_authority
    path = _escaped(parts.path)
    query = _escaped(parts.query)
    return URL.build(scheme=parts.scheme, authority=authority, path=path, query_string=query, encoded=True)


def _version_of(response: "ClientResponse") -> str | None:
    """What If-Range may carry (RFC 9110, 13.1.5): a strong ETag, or a time in whose second no change can follow."""
    if tag := response.headers.get("ETag"):
        return None if tag.startswith("W/") else tag
    with suppress(KeyError, ValueError, TypeError):
        modified = response.headers["Last-Modified"]
        if parsedate_to_datetime(modified) < parsedate_to_datetime(response.headers["Date"]):
            return modified
    return None


def _position_of(response: "ClientResponse") -> Position | None:
    """Returns where the body begins, or None if it is a part that does not say."""
    if response.status != HTTPStatus.PARTIAL_CONTENT:
        # aiohttp undoes a Content-Encoding, and the headers then describe other bytes than we get.
        encoded = response.headers.get("Content-Encoding", "identity") != "identity"
        return Position() if encoded else Position(0, response.content_length, _version_of(response))
    if found := re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", "")):
        return Position(int(found[1]), int(found[2]), _version_of(response))
    return None


def _session(address: str, authorization: str | None) -> "ClientSession":
    import aiohttp

    url = _exact_url(address)

    async def prepare(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> "ClientResponse":
        """Sees each request, also those that follow a redirect."""
        request.url = _exact_url(str(request.url))
        if authorization and request.url.origin() == url.origin():
            request.headers["Authorization"] = authorization
        return await send(request)

    timeout = aiohttp.ClientTimeout(total=None, connect=STALL_SECONDS, sock_read=STALL_SECONDS)
    return aiohttp.ClientSession(
        timeout=timeout, trust_env=True, requote_redirect_url=False, middlewares=[prepare], read_bufsize=CHUNK_BYTES
    )


async def _get(address: str, wanted: Position, receiver: Receiver, authorization: str | None) -> None:
    headers = {"Accept-Encoding": "identity"}
    if wanted.offset and wanted.version:
        headers |= {"Range": f"bytes={wanted.offset}-", "If-Range": wanted.version}
    async with (
        _session(address, authorization) as session,
        session.get(_exact_url(address), headers=headers) as response,
    ):
        position = _position_of(response)
        # Some servers ignore If-Range, so a part is checked to be of the same file.
        other_part = response.status == HTTPStatus.PARTIAL_CONTENT and position != wanted
        if "Range" in headers and (other_part or response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE):
            response.close()
            return await _get(address, Position(), receiver, authorization)
        response.raise_for_status()
        if position is None or position.offset not in (0, wanted.offset) or response.status >= FIRST_REDIRECT:
            raise FetchError(f"HTTP {response.status}, which is not the file that was asked for", Outlook.FINAL)
        receiver.begin(position)
        async for data in response.content.iter_any():
            receiver.write(data)


def _read_http(address: str, wanted: Position, receiver: Receiver) -> None:
    asyncio.run(_get(address, wanted, receiver, None))


def _hub_url(address: str) -> tuple[str, str | None]:
    """A plain URL and its authorization, since the hub's file system neither continues nor leaves the waiting to us."""
    from huggingface_hub import HfFileSystem
    from huggingface_hub.utils import build_hf_headers

    hub = HfFileSystem(skip_instance_cache=True)  # a shared one would remember an outage's answers
    hub.info(address)
    return hub.url(address), build_hf_headers().get("authorization")


def _read_hub(address: str, wanted: Position, receiver: Receiver) -> None:
    url, authorization = _hub_url(address)
    asyncio.run(_get(url, wanted, receiver, authorization))


def _store_of(address: str) -> "AbstractFileSystem":
    import fsspec

    # Not fsspec.open(): it reads `::` and `*` in an address as chains and globs.
    return fsspec.filesystem(urlsplit(address).scheme)


def _stored_position(store: "AbstractFileSystem", address: str) -> Position:
    store.invalidate_cache(address)
    facts = store.info(address)
    if facts["type"] != "file":
        raise FetchError("it is a folder", Outlook.FINAL)
    return Position(0, facts["size"], facts.get("ETag") or facts.get("generation"))  # S3's name, and Google's


def _read_store(address: str, wanted: Position, receiver: Receiver) -> None:
    store = _store_of(address)
    whole = _stored_position(store, address)
    unchanged = whole.version and (wanted.size, wanted.version) == (whole.size, whole.version)
    position = wanted if unchanged else whole
    receiver.begin(position)
    size = whole.size or 0
    all_starts = range(position.offset, size, STORE_RANGE_BYTES)
    for first in range(0, len(all_starts), STORE_RANGES_AT_ONCE):
        starts = list(all_starts[first : first + STORE_RANGES_AT_ONCE])
        ends = [min(start + STORE_RANGE_BYTES, size) for start in starts]
        for data in store.cat_ranges([address] * len(starts), starts, ends):
            if isinstance(data, Exception):
                raise data
            receiver.write(data)
    if _stored_position(store, address) != whole:
        raise FetchError("it was replaced during the download", Outlook.PASSING)


def _end_command(process: subprocess.Popen[bytes]) -> None:
    """Kills the shell, and all that it started."""
    if process.poll() is None:
        with suppress(psutil.Error):
            shell = psutil.Process(process.pid)
            for member in [shell, *shell.children(recursive=True)]:
                with suppress(psutil.Error):
                    member.kill()


def _read_command(address: str, _: Position, receiver: Receiver) -> None:
    command = address.removeprefix("pipe:")
    length = 0
    with (
        tempfile.TemporaryFile() as messages,
        subprocess.Popen(command, shell=True, stdout=subprocess.PIPE, stderr=messages) as process,
    ):
        receiver.when_over(lambda: _end_command(process))
        receiver.begin(Position())
        assert process.stdout
        while data := os.read(process.stdout.fileno(), CHUNK_BYTES):
            receiver.write(data)
            length += len(data)
        # No output is a failure too: webdataset's users end their commands with `|| true`.
        if process.wait() or not length:
            messages.seek(0)
            raise from_command(process.returncode, messages.read().decode(errors="replace"))


def _read_local(address: str, _: Position, receiver: Receiver) -> None:
    with open(address, "rb", buffering=0) as file:
        receiver.begin(Position(0, os.fstat(file.fileno()).st_size))
        while data := file.read(CHUNK_BYTES):
            receiver.write(data)


def read(address: str, wanted: Position, receiver: Receiver) -> None:
    """Sends the file's bytes to `receiver`: from `wanted` on where that is safe, or else from the start."""
    if is_pipe(address):
        _read_command(address, wanted, receiver)
    elif not is_remote(address):
        _read_local(address, wanted, receiver)
    elif address.startswith("http"):
        _read_http(address, wanted, receiver)
    elif address.startswith("hf:"):
        _read_hub(address, wanted, receiver)
    else:
        _read_store(address, wanted, receiver)


async def _describe_http(address: str, authorization: str | None) -> Position:
    """A signed URL is good for GET alone, so where HEAD is refused this asks for one byte."""
    headers = {"Accept-Encoding": "identity"}
    async with _session(address, authorization) as session:
        response = await session.head(_exact_url(address), headers=headers, allow_redirects=True)
        if response.status in HEAD_REFUSALS:
            response = await session.get(_exact_url(address), headers=headers | {"Range": "bytes=0-0"})
        response.close()
    response.raise_for_status()
    position = _position_of(response) or Position()
    return Position(0, position.size, response.headers.get("ETag") or response.headers.get("Last-Modified"))


def describe(address: str) -> Position:
    """Returns a remote file's size and version, as far as its server tells them. A command tells neither."""
    if is_pipe(address):
        return Position()
    if address.startswith("http"):
        return asyncio.run(_describe_http(address, None))
    if address.startswith("hf:"):
        return asyncio.run(_describe_http(*_hub_url(address)))
    return _stored_position(_store_of(address), address)
