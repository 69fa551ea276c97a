"""What a round costs as the sites grow in number."""

import concurrent.futures
import functools
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from flax import nnx

import demo_optax as dx
from benchmarks import measure
from benchmarks.sites import stores
from demo_optax._base import _trees
from demo_optax.sites import _format, _learner, _parts, _runner, _store, _tx
from demo_optax.sites._ledger import Ledger, Terms
from demo_optax.sites._presence import Lease
from examples.lm.model import LanguageModel

TX = dx.local_demo(1e-3, every=16, top_k=168, delay=1)


def round_cost(place: Any, sites: int, programs: Any, state: Any, rounds: int) -> measure.Row:
    """All sites are threads here. They agree on a round together, and one applies it."""
    learner, runtime = _learner.JaxLearner(programs, state), _store.Runtime()
    body, ledgers = learner.encode(), []
    sizes = _format.HEADER_BYTES + len(body), _trees.size_in_bytes(learner.shared)
    terms = Terms(learner.recipe.timing, *sizes, programs.norm)
    for i in range(sites):
        store = _store.Store(place.store(), runtime)
        ledgers.append(Ledger(store, Lease(store, f"{i:02}", 60).sender, terms, sites, 60))
    agreeing = []
    with concurrent.futures.ThreadPoolExecutor(sites) as pool:
        for number in range(rounds):
            headers = (_format.Header(number, 16, 0.0, (1.0, i, 0.0)) for i in range(sites))
            payloads, start = [header.write() + body for header in headers], time.perf_counter()
            sealed = list(pool.map(Ledger.settle, ledgers, [number] * sites, payloads))[0]
            agreeing.append(1000 * (time.perf_counter() - start))
    runtime.stop("done")

    def compute() -> Any:
        learner.outbox = _format.Header(0, 16, 0.0, learner.check()).write() + learner.encode()
        learner.land(sealed.payloads, [16] * sites)
        learner.settle(learner.outbox)
        return learner.state()

    return {
        "sites": sites,
        "agreeing, ms": statistics.median(agreeing),
        "computing, ms": measure.interleaved({"": compute}, rounds)[""],
        "kB up": ledgers[0].store.uploaded / rounds / 1e3,
        "kB down": ledgers[0].store.downloaded / rounds / 1e3,
    }


def main() -> None:
    parser = measure.parser(__doc__, "site_scale")
    parser.add_argument("--sites", type=int, nargs="+", default=[2, 8, 32])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--width", type=int, default=256)
    args = parser.parse_args()

    params = nnx.state(LanguageModel(width=args.width, layers=4, rngs=nnx.Rngs(0)))
    state = _tx.site_tx(TX.recipe, {}).init(params)._replace(progress=params)
    cost = functools.partial(
        round_cost,
        programs=_parts.choose(
            TX.recipe(params), _tx.whole_tensors(params), _runner.Runner(), False
        ),
    )
    with tempfile.TemporaryDirectory() as folder, stores.seaweed(Path(folder)) as server:
        rows = [
            cost(stores.Bucket(server, str(n)), n, state=state, rounds=args.rounds)
            for n in args.sites
        ]
    measure.record(args.out, {"A round": rows})


if __name__ == "__main__":
    main()
