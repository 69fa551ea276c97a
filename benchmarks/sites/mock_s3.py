"""A small S3 on loopback with GCS's and R2's limits, and with the faults that a test asks for."""

import collections
import contextlib
import datetime
import email.utils
import http.server
import re
import socket
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any
from xml.sax.saxutils import escape

from benchmarks.sites import stores

_CHUNK = 2**14


class Mock(http.server.ThreadingHTTPServer):
    """It takes one write of a key in a second, and no upload in several parts.

    Attributes:
        fault: From a request's method, key and access key, the status and code to fail with.
        rate: The bytes a second of each direction, over all connections.
        cuts_after: A transfer that gets this far has its connection cut.
        latency: The seconds that it adds to each request.
        requests: How many came of each method.
        moved: The bytes of objects that went "up" and "down".
    """

    daemon_threads, request_queue_size = True, 128

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.objects: dict[str, tuple[bytes, float]] = {}
        self.fault: Callable[[str, str, str], tuple[int, str] | None] = lambda *request: None
        self.rate, self.cuts_after, self.latency = float("inf"), float("inf"), 0.0
        self.requests: collections.Counter[str] = collections.Counter()
        self.moved: collections.Counter[str] = collections.Counter()
        self.lock, self._free = threading.Lock(), {"up": 0.0, "down": 0.0}

    def carry(self, direction: str, size: int) -> None:
        with self.lock:
            done = self._free[direction] = (
                max(self._free[direction], time.monotonic()) + size / self.rate
            )
            self.moved[direction] += size
        time.sleep(max(0, done - time.monotonic()))

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Clients that are killed break their connections."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    server: Mock

    def log_message(self, *_: Any) -> None:
        pass

    def _cut_if_due(self, done: int) -> None:
        if done >= self.server.cuts_after:
            self.connection.shutdown(socket.SHUT_RDWR)
            raise ConnectionError

    def _reply(
        self, status: int, body: bytes = b"", is_object: bool = False, **headers: str
    ) -> None:
        self.send_response(status)
        for name, value in {"Content_Length": str(len(body)), "ETag": '"0"', **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        for start in range(0, len(body) * (self.command != "HEAD"), _CHUNK):
            if is_object:
                self._cut_if_due(start)
                self.server.carry("down", len(body[start : start + _CHUNK]))
            self.wfile.write(body[start : start + _CHUNK])

    def _fail(self, status: int, code: str) -> None:
        self._reply(status, f"<Error><Code>{code}</Code><Message>No.</Message></Error>".encode())

    def _body(self) -> bytes:
        body, size = bytearray(), int(self.headers.get("Content-Length", 0))
        while len(body) < size:
            self._cut_if_due(len(body))
            if not (chunk := self.rfile.read(min(_CHUNK, size - len(body)))):
                raise ConnectionError
            self.server.carry("up", len(chunk))
            body += chunk
        return bytes(body)

    def _serve(self) -> None:
        url, body = urllib.parse.urlsplit(self.path), self._body()
        query = dict(urllib.parse.parse_qsl(url.query, keep_blank_values=True))
        key = urllib.parse.unquote(url.path).removeprefix(f"/{stores.BUCKET}").lstrip("/")
        method = "LIST" if "list-type" in query else "DELETE" if "delete" in query else self.command
        user = re.search(r"Credential=([^/]*)", self.headers["Authorization"])[1]
        self.server.requests[method] += 1
        time.sleep(self.server.latency)
        if failure := self.server.fault(method, key or query.get("prefix", ""), user):
            self._fail(*failure)
        elif method == "LIST":
            self._list(query.get("prefix", ""))
        elif method == "DELETE":
            self._delete(re.findall("<Key>(.*?)</Key>", body.decode()) or [key])
        elif method == "PUT":
            self._put(key, body)
        elif method == "POST":
            self._fail(403, "AccessDenied")
        else:
            self._get(key)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _put(self, key: str, body: bytes) -> None:
        with self.server.lock:
            _, written = self.server.objects.get(key, (b"", 0.0))
            failure = (
                (412, "PreconditionFailed") if written and "If-None-Match" in self.headers else None
            )
            failure = (429, "TooManyRequests") if time.time() < written + 1 else failure
            if not failure:
                self.server.objects[key] = body, time.time()
        self._fail(*failure) if failure else self._reply(200)

    def _get(self, key: str) -> None:
        if key not in self.server.objects:
            return self._fail(404, "NoSuchKey")
        data, written = self.server.objects[key]
        headers = {"Last_Modified": email.utils.formatdate(written, usegmt=True)}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, end = int(wanted[1]), min(int(wanted[2] or len(data)) + 1, len(data))
            headers["Content_Range"] = f"bytes {start}-{end - 1}/{len(data)}"
            return self._reply(206, data[start:end], True, **headers)
        return self._reply(200, data, True, **headers)

    def _list(self, prefix: str) -> None:
        def entry(key: str, data: bytes, written: float) -> str:
            date = datetime.datetime.fromtimestamp(written, datetime.UTC).isoformat()
            facts = f"<Size>{len(data)}</Size><LastModified>{date}</LastModified>"
            return f"<Contents><Key>{escape(key)}</Key>{facts}</Contents>"

        found = [(k, *x) for k, x in self.server.objects.copy().items() if k.startswith(prefix)]
        listed = "".join(entry(*x) for x in sorted(found))
        self._reply(200, f"<ListBucketResult>{listed}</ListBucketResult>".encode())

    def _delete(self, keys: list[str]) -> None:
        for key in keys:
            self.server.objects.pop(key, None)
        deleted = "".join(f"<Deleted><Key>{key}</Key></Deleted>" for key in keys)
        self._reply(200, f"<DeleteResult>{deleted}</DeleteResult>".encode())


@contextlib.contextmanager
def serving() -> Iterator[Mock]:
    with Mock() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
