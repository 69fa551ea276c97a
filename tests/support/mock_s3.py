"""A small S3 on loopback with GCS's and R2's limits, and with the faults that a test asks for.

It answers as S3 does: a batch delete that is refused gets a 200, with an error for each key.
"""

import collections
import contextlib
import datetime
import email.utils
import hashlib
import http.server
import re
import socket
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any
from xml.sax.saxutils import escape

from tests.support import stores

_CHUNK = 2**14
# S3 reports these for each key of a batch, and other errors for the whole request.
_OF_ONE_KEY = ("AccessDenied", "InternalError")


class Mock(http.server.ThreadingHTTPServer):
    """It takes one write of a key in a second, and no upload in several parts.

    Attributes:
        fault: From a request's method, key and access key, the status and code to fail with.
            As on GCS, a write that would replace an object also needs the right to delete it.
        loses_the_answer: From a key, whether a write that has happened is answered with a 503.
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
        self.loses_the_answer: Callable[[str], bool] = lambda key: False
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
        for name, value in {"Content_Length": str(len(body)), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        for start in range(0, len(body) * (self.command != "HEAD"), _CHUNK):
            if is_object:
                self._cut_if_due(start)
                self.server.carry("down", len(body[start : start + _CHUNK]))
            self.wfile.write(body[start : start + _CHUNK])

    def _fail(self, status: int, code: str) -> None:
        error = f"<Error><Code>{code}</Code><Message>No.</Message></Error>"
        self._reply(status, f'<?xml version="1.0" encoding="UTF-8"?>\n{error}'.encode())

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
        if "Authorization" not in self.headers:
            return self._fail(403, "AccessDenied")
        user = re.search(r"Credential=([^/]*)", self.headers["Authorization"])[1]
        self.server.requests[method] += 1
        time.sleep(self.server.latency)
        if method == "DELETE":
            self._delete(re.findall("<Key>(.*?)</Key>", body.decode()) or [key], user)
        elif failure := self.server.fault(method, key or query.get("prefix", ""), user):
            self._fail(*failure)
        elif method == "LIST":
            self._list(query.get("prefix", ""))
        elif method == "PUT":
            self._put(key, body, user)
        elif method == "POST":
            self._fail(403, "AccessDenied")
        else:
            self._get(key)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _put(self, key: str, body: bytes, user: str) -> None:
        with self.server.lock:
            failure = self._refusal_to_replace(key, user) if key in self.server.objects else None
            if failure is None:
                self.server.objects[key] = body, time.time()
        if failure is None and self.server.loses_the_answer(key):
            failure = 503, "ServiceUnavailable"
        if failure is None:
            self._reply(200, ETag=_etag(body))
        else:
            self._fail(*failure)

    def _refusal_to_replace(self, key: str, user: str) -> tuple[int, str] | None:
        denied = self.server.fault("DELETE", key, user)
        if denied and denied[0] == 403:
            return denied
        if time.time() < self.server.objects[key][1] + 1:
            return 429, "TooManyRequests"
        return (412, "PreconditionFailed") if "If-None-Match" in self.headers else None

    def _get(self, key: str) -> None:
        if key not in self.server.objects:
            return self._fail(404, "NoSuchKey")
        data, written = self.server.objects[key]
        headers = {
            "Last_Modified": email.utils.formatdate(written, usegmt=True),
            "ETag": _etag(data),
        }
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

    def _delete(self, keys: list[str], user: str) -> None:
        results = []
        for key in keys:
            failure = self.server.fault("DELETE", key, user)
            if failure is None:
                self.server.objects.pop(key, None)
                results.append(f"<Deleted><Key>{key}</Key></Deleted>")
            elif failure[1] in _OF_ONE_KEY:
                error = f"<Key>{key}</Key><Code>{failure[1]}</Code><Message>No.</Message>"
                results.append(f"<Error>{error}</Error>")
            else:
                return self._fail(*failure)
        return self._reply(200, f"<DeleteResult>{''.join(results)}</DeleteResult>".encode())


def _etag(data: bytes) -> str:
    return f'"{hashlib.md5(data).hexdigest()}"'


@contextlib.contextmanager
def serving() -> Iterator[Mock]:
    with Mock() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
