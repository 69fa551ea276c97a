"""Reading a run's own record and its manifests."""

from demo_optax.sites import _format, _records
from demo_optax.sites._blobs import Gone
from demo_optax.sites._objects import NoRunError
from demo_optax.sites._records import Manifest, Run
from demo_optax.sites._store import Store

FORMAT_1_LIMITS = (
    "It has format 1, and so keeps no recipe, length, milestones, tokens, scores or places in the "
    "data, takes no amendments, counts no late payload and sends payloads whole. For those, start "
    "a run in a new store from the weights that demo_optax.sites.load gives."
)


def read_run(store: Store) -> Run | None:
    data = store.get("run.json", _format.LONGEST_RECORD)
    return None if data is None else _records.read(Run, data, "run.json")


def require_run(store: Store) -> Run:
    if (run := read_run(store)) is None:
        raise NoRunError(f"store {store.label} holds no run. Give the one that the sites joined.")
    return run


def require_format_2(store: Store, run: Run, what: str) -> None:
    if run.format == 1:
        raise ValueError(f"The store {store.label} cannot {what}. {FORMAT_1_LIMITS}")


def read_manifest(store: Store, number: int) -> Manifest | None:
    key = f"c/{number}"
    data = store.get(key, _format.LONGEST_RECORD)
    if data is None:
        return None
    manifest = _records.read(Manifest, data, key)
    if manifest.round != number:
        raise ValueError(f"The store's object {key!r} is not round {number}'s. Put it back.")
    return manifest


def after(store: Store, run: Run, rounds: int) -> Manifest:
    """The run's state once that many rounds are sealed, which they must be."""
    if not rounds:
        return run.before_the_first_round()
    while (manifest := read_manifest(store, rounds - 1)) is None:
        store.wait_until_there()
        if not store.has(f"c/{rounds - 1}"):
            raise Gone(f"'c/{rounds - 1}' is missing")
    return manifest


def numbered(store: Store, folder: str) -> list[int]:
    found = map(_format.number_in_key, store.listing(folder))
    return sorted(number for number in found if number is not None)


def latest(store: Store, run: Run, known: int = 0) -> Manifest:
    """A snapshot shows where to look, so the cost does not grow with the run's age."""
    store.wait_until_there()
    if not known:
        known = max([0, *numbered(store, "s")])
        known = known if known and store.has(f"c/{known - 1}") else 0
    return after(store, run, store.count("c", known))


def step_after(run: Run, manifest: Manifest) -> int:
    step = (manifest.round + 1) * run.every
    return min(step, manifest.course.steps) if manifest.last else step
