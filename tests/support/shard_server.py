"""An HTTP server for shards on loopback, whose faults a test switches on and off while it runs.

with ShardServer(folder) as server:
    address = f"{server.url}/s-{{0..3}}.tar"
    server.status = 503  # every request fails, until
    server.recover()
"""

import http.server
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from pathlib import Path
from urllib.parse import unquote

import xxhash


@dataclass(frozen=True)
class Request:
    target: str  # the path and query, exactly as they were sent
    headers: Message
    at: float  # by time.monotonic()
    method: str


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):  # clients hang up
            super().handle()

    def answer(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()

    def do_GET(self):
        owner = self.server.owner
        owner.requests.append(Request(self.path, self.headers, time.monotonic(), self.command))
        name = self.path.partition("?")[0]
        file = owner.folder / unquote(name).lstrip("/")
        status = owner.next_statuses.popleft() if owner.next_statuses else owner.status
        if status and not owner.spares(self.command, name):
            self.answer(status, {"Retry-After": owner.retry_after, "Content-Length": 0})
        elif name in owner.redirects:
            self.answer(302, {"Location": owner.redirects[name], "Content-Length": 0})
        elif not file.is_file():
            self.answer(404, {"Content-Length": 0})
        else:
            self.send_file(owner, file.read_bytes())

    do_HEAD = do_GET

    def send_file(self, owner, data):
        tag = f'"{xxhash.xxh3_64_hexdigest(data)}"' if owner.etags else None
        status, headers = 200, {"ETag": tag}
        still_current = self.headers.get("If-Range", tag) == tag or not owner.if_range
        if owner.ranges and "Range" in self.headers and still_current:
            first, _, last = self.headers["Range"].removeprefix("bytes=").partition("-")
            first, last = int(first), int(last or len(data) - 1)
            if first >= len(data):
                return self.answer(416, {"Content-Length": 0})
            status = 206
            headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
            data = data[first : last + 1]
        stall_after, cut_after = owner.stall_after, owner.cut_after
        self.answer(status, headers | {"Content-Length": len(data)})
        if self.command == "HEAD":
            return
        data = data[:cut_after][:stall_after]
        for start in range(0, len(data), 1024):
            self.wfile.write(data[start : start + 1024])
            time.sleep(owner.seconds_per_kb)
        while stall_after is not None and owner.stall_after is not None:
            time.sleep(0.01)


class ShardServer:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.requests = []
        self.redirects = {}  # a path, and the Location that it leads to
        self.ranges = True  # whether Range is honoured
        self.if_range = True  # whether If-Range is
        self.etags = True
        self.port = 0
        self._httpd = None
        self._placeholder = None

    def __enter__(self):
        self.recover()
        return self

    def __exit__(self, *_):
        self.stall_after = None
        self.refuse()
        self._placeholder.close()

    @property
    def host(self):
        return f"127.0.0.1:{self.port}"

    @property
    def url(self):
        return f"http://{self.host}"

    @property
    def downloads(self):
        return [request for request in self.requests if request.method == "GET"]

    def recover(self):
        """Ends every fault. These attributes are the switches."""
        self.status = None  # answers every request with this
        self.next_statuses = deque()  # answers one request with each of these first
        self.spares = lambda method, path: False  # whether a request escapes those answers
        self.retry_after = None  # goes with those answers
        self.stall_after = None  # falls silent after this many bytes of each body
        self.cut_after = None  # hangs up after this many bytes of each body
        self.seconds_per_kb = 0
        if self._httpd is None:
            self._httpd = http.server.ThreadingHTTPServer(("127.0.0.1", self.port), _Handler)
            self._httpd.owner = self
            self.port = self._httpd.server_port
            if self._placeholder:
                self._placeholder.close()
            threading.Thread(target=self._httpd.serve_forever, args=(0.01,), daemon=True).start()

    def refuse(self):
        """Refuses new connections until `recover`."""
        if self._httpd:
            self._httpd.shutdown()
            self._httpd.socket.shutdown(socket.SHUT_RDWR)  # also for forked workers, which hold the socket too
            self._httpd.server_close()
            self._httpd = None
            # Bound but not listening, so that no other program is given the port.
            self._placeholder = socket.socket()
            self._placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._placeholder.bind(("127.0.0.1", self.port))
