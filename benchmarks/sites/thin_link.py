"""Two real sites send 35 MB each through SeaweedFS at 5 Mbit/s. Run it as root on Linux."""

import logging
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import optax

import demo_optax as dx
from benchmarks import measure
from benchmarks.sites import network, stores

PAYLOAD_BYTES, MEGABITS = 35 * 10**6, 5


def one_round(store: str, name: str) -> None:
    """The weights start as zeros, which are one piece to send."""
    tx, params = (
        dx.local_steps(optax.sgd(1.0), optax.sgd(1.0), every=1),
        jnp.zeros(PAYLOAD_BYTES // 4),
    )
    grads = [jax.random.normal(jax.random.key(i), params.shape) for i in (0, 1)]
    with dx.sites.join(store, tx, name=name, quorum=2) as site:
        params, state = site.sync(params, site.tx.init(params))
        updates, state = site.tx.update(grads[int(name)], state, params)
        start = time.monotonic()
        params, state = site.sync(params + updates, state)
        assert jnp.allclose(params, -sum(grads) / 2, atol=1e-6)
        print(time.monotonic() - start)


def sent_bytes(host: list[str]) -> int:
    counter = f"/sys/class/net/{network.INTERFACE}/statistics/tx_bytes"
    return int(subprocess.check_output([*host, "cat", counter]))


def main() -> None:
    args = measure.parser(__doc__, "site_thin_link").parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        network.far_apart(0.1) as link,
        stores.seaweed(Path(folder), network.ADDRESSES[2], link.hosts[2]) as server,
    ):
        bucket = stores.Bucket(server, "run")
        variables = stores.without_proxies() | bucket.variables | {"JAX_PLATFORMS": "cpu"}
        wait = [sys.executable, "-m", "benchmarks.sites.stores", stores.Bucket(server, "ready").url]
        subprocess.run([*link.hosts[2], *wait], env=variables, check=True)
        link.megabits, command = (
            MEGABITS,
            [sys.executable, "-m", "benchmarks.sites.thin_link", bucket.url],
        )
        sites = [
            subprocess.Popen([*host, *command, str(i)], env=variables, stdout=subprocess.PIPE)
            for i, host in enumerate(link.hosts[:2])
        ]
        seconds = max(float(site.communicate()[0]) for site in sites)
        sent = max(map(sent_bytes, link.hosts[:2]))
    # One upload, and then the server sends both payloads over its one link.
    floor = 3 * 8 * PAYLOAD_BYTES / MEGABITS / 1e6
    row = {"payload, MB": PAYLOAD_BYTES / 1e6, "Mbit/s": MEGABITS, "seconds a round": seconds}
    row |= {"the links' floor": floor, "MB that a site sent in all": sent / 1e6}
    measure.record(args.out, {"A large payload on a thin link": [row]})


if __name__ == "__main__":
    if len(sys.argv) == 3 and sys.argv[1].startswith("s3://"):
        logging.basicConfig(format="%(message)s")
        logging.getLogger("demo_optax.sites").setLevel(logging.INFO)
        one_round(*sys.argv[1:])
    else:
        main()
