"""A folder or a bucket on this machine, which can be taken away for a while."""

import contextlib
import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import obstore.exceptions
import obstore.store

BUCKET = "runs"
# Made up. Without keys, an S3 client would ask a cloud's metadata address for some.
KEY = "local"


@dataclasses.dataclass
class Folder:
    path: Path

    @property
    def url(self) -> str:
        return str(self.path)

    @property
    def variables(self) -> dict[str, str]:
        return {}

    def store(self) -> Any:
        return obstore.store.LocalStore(self.path, mkdir=True, automatic_cleanup=True)

    @contextlib.contextmanager
    def away(self) -> Iterator[None]:
        """As if it were unmounted: what is written meanwhile vanishes."""
        hidden = self.path.rename(self.path.with_suffix(".away"))
        self.path.mkdir(exist_ok=True)
        yield
        self.path.rename(self.path.with_suffix(".empty"))
        hidden.rename(self.path)


@dataclasses.dataclass
class Server:
    process: subprocess.Popen[bytes]
    endpoint: str


@dataclasses.dataclass
class Bucket:
    server: Server
    prefix: str

    @property
    def url(self) -> str:
        return f"s3://{BUCKET}/{self.prefix}"

    @property
    def variables(self) -> dict[str, str]:
        keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": KEY, "AWS_REGION": "us-east-1"}
        return keys | {"AWS_ENDPOINT": self.server.endpoint, "AWS_ALLOW_HTTP": "true"}

    def store(self) -> Any:
        settings: Any = self.variables
        direct = {"proxy_url": self.server.endpoint, "proxy_excludes": "127.0.0.1"}
        options: Any = {"allow_http": settings.pop("AWS_ALLOW_HTTP")} | direct
        return obstore.store.from_url(self.url, config=settings, client_options=options)

    @contextlib.contextmanager
    def away(self) -> Iterator[None]:
        self.server.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.server.process.send_signal(signal.SIGCONT)


def without_proxies() -> dict[str, str]:
    return {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [s.getsockname()[1] for s in sockets]


@contextlib.contextmanager
def seaweed(folder: Path, address: str = "127.0.0.1", host: Sequence[str] = ()) -> Iterator[Server]:
    """SeaweedFS as an S3 server. On another `host`, run this module there to wait for it."""
    identity = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": KEY}]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity | {"actions": ["Admin"]}]}))
    names = [
        f"{part}.port{kind}"
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    command = [*host, "weed", "server", "-s3", f"-dir={folder}", f"-s3.config={folder / 's3.json'}"]
    command += [f"-ip={address}", f"-ip.bind={address}", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=256", "-volume.max=64", "-s3.port.iceberg=0"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env=without_proxies(), cwd=folder
        )
    try:
        server = Server(process, f"http://{address}:{ports['s3.port']}")
        if not host:
            wait_for(Bucket(server, "ready").store())
        yield server
    finally:
        process.kill()
        process.wait()


def wait_for(store: Any, seconds: float = 120) -> None:
    """SeaweedFS fails uploads for a while after it starts. The first one makes the bucket."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            store.put("ready", b"ready")
            return
        except (obstore.exceptions.BaseError, OSError):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)


if __name__ == "__main__":
    wait_for(obstore.store.from_url(sys.argv[1]))
