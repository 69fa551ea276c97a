"""What a round costs as the sites grow in number."""

import concurrent.futures
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

import demo_optax as dx
from benchmarks import measure
from benchmarks.sites import stores
from demo_optax._base import _trees
from demo_optax.sites import _format, _learner, _parts, _runtime, _store, _tx
from demo_optax.sites._ballot import Seat
from demo_optax.sites._ledger import Ledger
from demo_optax.sites._payloads import Downloads, Parcel
from demo_optax.sites._presence import Lease
from demo_optax.sites._records import Offer, Run, Snapshot
from examples.lm.model import LanguageModel

TX = dx.local_demo(1e-3, every=16, top_k=168, overlap=4)
RUN = Run(_format.VERSION, 1, 16, {}, Snapshot([]))


def round_cost(place: Any, sites: int, learner: _learner.JaxLearner, rounds: int) -> measure.Row:
    """All sites are threads here. They agree on a round together, and one applies it."""
    (body, norm), runtime, ledgers = learner.encode(0), _runtime.Runtime(), []
    terms = learner.programs.terms(_trees.size_in_bytes(learner.shared), lambda step: {})
    for i in range(sites):
        store = _store.Store(place.store(), runtime)
        own = Lease(store, f"{i:02}", 60).sender, Downloads(store, RUN, terms.payload_bytes)
        seat = Seat(store, RUN, terms, *own, quorum=sites, grace=60, keep_pace=False)
        ledgers.append(Ledger(seat, RUN.before_the_first_round(), 0))

    def agree(ledger: Ledger, number: int) -> Any:
        payload = _format.Header(number, 16, 0.0, (1.0, 0.0, 0.0)).write() + body
        ticket = _format.Ticket(ledger.seat.sender, _format.digest(payload), number)
        ledger.offer(ticket, Parcel(Offer(norm), payload), cut_short=False)
        ledger.end_round(number)
        return ledger.sealed(number)

    agreeing = []
    with concurrent.futures.ThreadPoolExecutor(sites) as pool:
        for number in range(rounds):
            start = time.perf_counter()
            sealed = list(pool.map(agree, ledgers, [number] * sites))[0]
            agreeing.append(1000 * (time.perf_counter() - start))
    runtime.stop(_runtime.Stopped())

    def compute() -> Any:
        learner.check(), learner.encode(0), learner.scores(sealed), learner.land(sealed)
        learner.settle(sealed.payloads[0], 0, 4)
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
    programs = _parts.Programs(TX.recipe(params), _tx.whole_tensors(params), False)
    learner = _learner.JaxLearner(programs, state, np.zeros(0, np.float32))
    with tempfile.TemporaryDirectory() as folder, stores.seaweed(Path(folder)) as server:
        rows = [
            round_cost(stores.Bucket(server, str(n)), n, learner, args.rounds) for n in args.sites
        ]
    measure.record(args.out, {"A round": rows})


if __name__ == "__main__":
    main()
